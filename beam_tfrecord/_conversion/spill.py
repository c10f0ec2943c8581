"""Keeps a shuffle's buckets in files, so that only their places pass from task to task.

A task writes one spill file, in TFRecord's framing. Each time it has gathered enough records, it
scatters them and appends the pieces, bucket after bucket:

    | 0 | 1 | 2 | 0 | 1 | 2 | 0 | 1 | 2 |

The handle of bucket 1 then lists the three ranges that hold its records.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from beam_tfrecord._arrow.arrays import Indices, allocate, from_byte_strings
from beam_tfrecord._arrow.records import MAX_RECORD_BYTES, Records, framed_bytes, join
from beam_tfrecord._codecs import NONE
from beam_tfrecord._codecs.choice import Compression
from beam_tfrecord._errors import FileError
from beam_tfrecord._files import storage
from beam_tfrecord._files.staging import Staging
from beam_tfrecord._kernels import framing
from beam_tfrecord._output.destination import Output
from beam_tfrecord._tfrecord.writer import RecordFile

from .shuffle import scatter

_UNCOMPRESSED = Compression(NONE.name, NONE.default_level, threads=1)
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
    ranges: Indices  # a row for each range: its position, its size and its number of records

    @property
    def size(self) -> int:
        return int(self.ranges[:, 1].sum())

    @property
    def rows(self) -> int:
        return int(self.ranges[:, 2].sum())

    def read(self) -> Iterator[Records]:
        """Yields the records of each range, after checking their CRCs and their number."""
        with (
            _advising("Run the job again. All workers must see the shuffle's folder."),
            storage.open_for_reading(self.path) as file,
            storage.reporting(self.path, "read it"),
        ):
            for position, size, rows in self.ranges.tolist():
                data = storage.read_range(file, position, size)
                count, used, _, offsets, payloads = framing.unframe(
                    data, MAX_RECORD_BYTES, allocate
                )
                if (count, used) != (rows, size):
                    raise FileError(f"{self.path}: this file of the shuffle has changed.")
                yield from_byte_strings(offsets[: 8 * count + 8], payloads)


def spill(
    keyed: Iterable[tuple[str, Records]],
    buckets: int,
    random: np.random.Generator,
    folder: Staging,
    held_bytes: int,
) -> list[Handle]:
    """Scatters each key's records into a new file, holding about `held_bytes` at a time."""
    ranges: dict[tuple[str, int], list[tuple[int, int, int]]] = defaultdict(list)
    with _writing(folder):
        storage.make_folder(folder.folder, _OWNER_ONLY)
        file = RecordFile(folder.new_path(), folder.folder, _UNCOMPRESSED)
    try:
        for key, records in _gathered(keyed, held_bytes):
            with _writing(folder):
                for bucket, piece in scatter(records, buckets, random):
                    ranges[key, bucket].append((file.size, framed_bytes(piece), len(piece)))
                    file.write(piece)
        with _writing(folder):
            file.close()
    except BaseException:
        file.abandon()
        raise
    return [Handle(*place, file.path, np.array(found, np.int64)) for place, found in ranges.items()]


def _gathered(keyed: Iterable[tuple[str, Records]], limit: int) -> Iterator[tuple[str, Records]]:
    """Joins each key's batches until all hold `limit` bytes, so that the ranges are large."""
    held: dict[str, list[Records]] = defaultdict(list)
    size = 0
    for key, records in keyed:
        held[key].append(records)
        size += framed_bytes(records)
        if size >= limit:
            yield from ((key, join(held.pop(key))) for key in list(held))
            size = 0
    yield from ((key, join(held.pop(key))) for key in list(held))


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
