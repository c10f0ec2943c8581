"""Keeps a shuffle's buckets in files, so that tasks pass on file offsets and not records.

A task writes one spill file. Each time it has gathered enough records, it scatters them and
appends a range for each bucket:

    file     | 0 | 1 | 2 | 0 | 1 | 2 | 0 | 1 | 2 |
    a range  | each record's length, as a uint32 | the records' bytes |

The handle of bucket 1 then lists its three ranges, with their CRCs. Unlike TFRecord's framing,
this lets a bucket be read straight into the array that will hold it.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from beam_tfrecord._arrow.arrays import allocate, byte_strings, from_byte_strings, offsets_of
from beam_tfrecord._arrow.records import Records, framed_bytes
from beam_tfrecord._errors import FileError
from beam_tfrecord._files import storage
from beam_tfrecord._files.staging import Staging
from beam_tfrecord._kernels import framing
from beam_tfrecord._output.destination import Output

from .shuffle import scatter

_LENGTH = np.dtype("<u4")
_RANGE = np.dtype([(name, np.int64) for name in ("position", "rows", "payload_bytes", "crc")])
_OWNER_ONLY = 0o700  # The temporary folder is open to every user of the machine.


@dataclass(frozen=True)
class SpillFolder:
    """The folder of one job's spill files."""

    prefix: str  # the start of the folder's path, which every job for this output shares
    token: str

    @classmethod
    def of(cls, output: Output, parent: str) -> "SpillFolder":
        name = output.names.unsharded
        absolute = name if storage.is_remote(name) else os.path.abspath(name)
        digest = hashlib.sha256(os.fsencode(absolute)).hexdigest()[:8]
        return cls(Staging.beside(parent, f"shuffle-{digest}-").folder[:-1], output.token)

    @property
    def staging(self) -> Staging:
        return Staging(f"{self.prefix}{self.token}/")

    def discard_earlier_runs(self) -> None:
        """Deletes what a killed job for the same output left, which might fill the disk."""
        folders = {storage.split(file.path)[0] for file in storage.list_files(self.prefix)}
        for folder in folders - {self.staging.folder}:
            if folder.startswith(self.prefix):
                storage.delete_folder(folder)


@dataclass(frozen=True, eq=False)
class Handle:
    """The place of one bucket's records in one spill file."""

    key: str
    bucket: int
    path: str
    ranges: NDArray[np.void]  # of _RANGE

    @property
    def rows(self) -> int:
        return int(self.ranges["rows"].sum())

    @property
    def payload_bytes(self) -> int:
        return int(self.ranges["payload_bytes"].sum())

    def each_range(self) -> Iterator["Handle"]:
        return (replace(self, ranges=self.ranges[n : n + 1]) for n in range(len(self.ranges)))


def load(handles: Sequence[Handle]) -> Records:
    """Returns the records of the handles in one array, after checking their CRCs."""
    rows = offsets_of(np.array([handle.rows for handle in handles])).tolist()
    starts = offsets_of(np.array([handle.payload_bytes for handle in handles])).tolist()
    lengths, payloads = np.empty(rows[-1], _LENGTH), allocate(starts[-1])
    room = np.frombuffer(payloads, np.uint8)

    def fill(index: int) -> None:
        _read_into(handles[index], lengths[rows[index] :], room[starts[index] :])

    storage.map_files(fill, range(len(handles)), handles[0].path)
    return from_byte_strings(offsets_of(lengths), payloads)


def _read_into(handle: Handle, lengths: NDArray[np.uint32], payloads: NDArray[np.uint8]) -> None:
    """Fills the start of both arrays."""
    with (
        _advising("Run the job again. All workers must see the shuffle's folder."),
        storage.open_for_reading(handle.path) as file,
        storage.reporting(handle.path, "read it"),
    ):
        for position, rows, size, crc in handle.ranges.tolist():
            parts = lengths[:rows].data.cast("B"), payloads[:size].data
            file.seek(position)
            if not all(storage.fill(file, part) for part in parts) or _crc(*parts) != crc:
                raise FileError(f"{handle.path}: this file of the shuffle has changed.")
            lengths, payloads = lengths[rows:], payloads[size:]


def _crc(lengths: memoryview, payloads: memoryview) -> int:
    return framing.masked_crc(lengths) ^ framing.masked_crc(payloads)


def spill(
    keyed: Iterable[tuple[str, Records]],
    buckets: int,
    random: np.random.Generator,
    folder: Staging,
    held_bytes: int,
) -> list[Handle]:
    """Scatters each key's records into a new file, holding about `held_bytes` at a time."""
    ranges: dict[tuple[str, int], list[tuple[int, int, int, int]]] = defaultdict(list)
    path, position = folder.new_path(), 0
    with _writing(folder):
        storage.make_folder(folder.folder, _OWNER_ONLY)
        file = storage.create(path)
    try:
        for key, batches in _gathered(keyed, held_bytes):
            pieces = scatter(batches, buckets, random)
            batches.clear()  # Their memory is free for the next records, while these are written.
            with _writing(folder):
                for bucket, piece in pieces:
                    size, crc = _append(file, piece)
                    ranges[key, bucket].append((position, len(piece), size, crc))
                    position += len(piece) * _LENGTH.itemsize + size
            del pieces, piece  # Or they would stay in memory until the next are scattered.
        with _writing(folder):
            file.close()
    except BaseException:
        storage.abandon(file, path)
        raise
    return [Handle(*place, path, np.array(found, _RANGE)) for place, found in ranges.items()]


def _append(file: BinaryIO, records: Records) -> tuple[int, int]:
    """Writes a range, and returns the size of its payloads and its CRC."""
    offsets, data = byte_strings(records)
    lengths = np.diff(offsets).astype(_LENGTH).data.cast("B")
    payloads = memoryview(data)[offsets[0] : offsets[-1]].cast("B")
    file.write(lengths)
    file.write(payloads)
    return len(payloads), _crc(lengths, payloads)


def _gathered(
    keyed: Iterable[tuple[str, Records]], limit: int
) -> Iterator[tuple[str, list[Records]]]:
    """Collects each key's batches until all hold `limit` bytes, so that the ranges are large."""
    held: dict[str, list[Records]] = defaultdict(list)
    size = 0
    for key, records in keyed:
        held[key].append(records)
        size += framed_bytes(records)
        if size >= limit:
            yield from ((key, held.pop(key)) for key in list(held))
            size = 0
    yield from ((key, held.pop(key)) for key in list(held))


@contextmanager
def _writing(folder: Staging) -> Iterator[None]:
    advice = (
        "A shuffle needs room for all records, uncompressed. Make room, or choose another folder "
        "(shuffle_folder, --shuffle-folder)."
    )
    with _advising(advice), storage.reporting(folder.folder, "write it"):
        yield


@contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise FileError(f"{error}\n{advice}") from error
