"""Reads single records by their number, as Grain and PyTorch's map-style data sets do."""

import operator
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from beam_tfrecord._arrow.arrays import Indices, byte_strings, offsets_of
from beam_tfrecord._arrow.records import FRAMING_BYTES, Records, join
from beam_tfrecord._codecs import NONE, ZSTD, plain
from beam_tfrecord._codecs.choice import HEAD_BYTES, codec_for_reading
from beam_tfrecord._codecs.seek_table import SeekTable
from beam_tfrecord._dataset.opening import open_records
from beam_tfrecord._errors import Damage, DamageError, DataError
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import Match, Patterns
from beam_tfrecord._kernels import framing
from beam_tfrecord._tfrecord.index import find_index, index_entries
from beam_tfrecord._tfrecord.ranges import FileRange, frame_range, stated_table
from beam_tfrecord._tfrecord.reader import Reader, without_damage

_CACHED_FRAMES = 4


class _File(NamedTuple):
    path: str
    places: Indices | SeekTable  # where each record of an uncompressed file starts, and the end

    @property
    def records(self) -> int:
        places = self.places
        return int(places.records[-1]) if isinstance(places, SeekTable) else len(places) - 1


class RecordSource:
    """Gives `len()` and `[i]` over the records of uncompressed files, and of our zstd files.

    It pickles, and threads may share it, so it is a source for Grain. A random read of zstd
    decompresses a frame of 4 MiB. For that use uncompressed files, or `ExampleLoader`.

    Example:
      ```python
      dataset = grain.MapDataset.source(RecordSource("out/train")).shuffle(seed=0)
      ```

    Args:
      pattern: A file, glob, folder, comma list or `name@N.ext`, a list of them, or a `Dataset`. An
        uncompressed file is read once to find its records, unless it has an index.
      split: The split to read, or "all". It is needed if the input has several.
      allow_incomplete: Whether to read what is there of a data set that is not whole.
    """

    def __init__(
        self, pattern: Patterns, *, split: str | None = None, allow_incomplete: bool = False
    ) -> None:
        matches = open_records(pattern, split=split, allow_incomplete=allow_incomplete).matches
        self._files = storage.map_files(_opened, matches, matches[0].path) if matches else []
        self._firsts = offsets_of(np.array([file.records for file in self._files], np.int64))
        self._frame = lru_cache(_CACHED_FRAMES)(_read_frame)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: SupportsIndex) -> bytes:
        """Returns a record, after checking its CRCs. A negative index counts from the end."""
        if not -len(self) <= (position := operator.index(index)) < len(self):
            raise IndexError(f"There are {len(self):,} records, and none of the number {position}.")
        position %= len(self)
        number = int(self._firsts.searchsorted(position, "right")) - 1
        (path, places), row = self._files[number], position - int(self._firsts[number])
        if not isinstance(places, SeekTable):
            return _read_record(path, row, *places[row : row + 2].tolist())
        frame = int(places.records.searchsorted(row, "right")) - 1
        part = frame_range(path, ZSTD, places, frame, frame + 1)
        return bytes(self._frame(part)[row - part.first_record].as_py())

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[bytes]:
        """Returns several records, and decompresses each frame only once for them."""
        positions = list(map(operator.index, indices))
        found = {position: self[position] for position in sorted(positions)}
        return [found[position] for position in positions]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_frame"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _frame=lru_cache(_CACHED_FRAMES)(_read_frame))

    def __repr__(self) -> str:
        """Grain compares this when it restores a checkpoint, so it depends on the files alone."""
        facts = ascii([(storage.split(file.path)[1], file.records) for file in self._files])
        return f"RecordSource(records={len(self)}, files={zlib.crc32(facts.encode()):08x})"


def _opened(file: Match) -> _File:
    if table := stated_table(file.path, file.size):
        return _File(file.path, table)
    codec = codec_for_reading(file.path, storage.read_start(file.path, HEAD_BYTES), "auto")
    if codec is not NONE:
        what = "another writer's zstd, or a cut file" if codec is ZSTD else codec.name
        raise DataError(
            f"{file.path}: {what} cannot be read by a record's number.\n"
            "Convert it to an uncompressed or .zst file (beam-tfrecord convert)."
        )
    if index := find_index(file.path):
        with suppress(DataError):
            starts = offsets_of(_joined([lengths for _, lengths in index_entries(index)]))
            if starts[-1] == file.size:
                return _File(file.path, starts)
    batches = without_damage(Reader().read(FileRange(file.path)))
    lengths = _joined([np.diff(byte_strings(records)[0]) for records in batches])
    return _File(file.path, offsets_of(lengths + FRAMING_BYTES))


def _joined(lengths: list[Indices]) -> Indices:
    return np.concatenate([np.zeros(0, np.int64), *lengths])


def _read_frame(part: FileRange) -> Records:
    return join(list(without_damage(Reader().read(part))))


def _read_record(path: str, row: int, start: int, end: int) -> bytes:
    with storage.open_for_reading(path) as file, storage.reporting(path, "read it"):
        framed = storage.read_range(file, start, end - start)
    record = framed[plain.HEADER_BYTES : -4]
    is_whole = plain.starts_like(framed) and int.from_bytes(framed[:8], "little") == len(record)
    if not is_whole or framing.masked_crc(record) != int.from_bytes(framed[-4:], "little"):
        damage = Damage(path, row, start, "its length or a CRC is wrong")
        raise DamageError(
            f"{damage}.\nRestore the file, or delete its index if it is stale.", damage
        )
    return record
