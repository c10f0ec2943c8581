"""Numbers that tell one data set's files from another's, wherever they lie."""

import zlib
from collections.abc import Sequence

from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import Match

_SAMPLED_FILES = 64
_SAMPLED_BYTES = 8 << 10
_SAMPLES_IN_FILE = 4


def checksum_of(facts: object) -> int:
    return zlib.crc32(ascii(facts).encode())


def listed_checksum(data: Dataset) -> int:
    """Returns a checksum of all the files' bytes, if manifests give it, or else 0."""
    listed = [data.evidence.catalog.listed.get(file.path) for file in data.matches]
    return checksum_of([entry[1].crc32 for entry in listed if entry]) if all(listed) else 0


def sampled_checksum(files: Sequence[Match]) -> int:
    """Returns a checksum of a few places in some of the files.

    A file's end is always among the places, and in gzip it holds a CRC of all the contents.
    """

    def of_file(file: Match) -> int:
        with (
            storage.open_for_reading(file.path, file.size) as opened,
            storage.reporting(file.path, "read it"),
        ):
            last = max(0, file.size - _SAMPLED_BYTES)
            starts = sorted({last * n // (_SAMPLES_IN_FILE - 1) for n in range(_SAMPLES_IN_FILE)})
            samples = (storage.read_range(opened, start, _SAMPLED_BYTES) for start in starts)
            return zlib.crc32(b"".join(samples))

    sample = files[:: -(-len(files) // _SAMPLED_FILES) or 1]
    return checksum_of(storage.map_files(of_file, sample, sample[0].path) if sample else [])
