"""Reads single records by their number, as Grain and PyTorch's map-style data sets do."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import SupportsIndex

import numpy as np
from zlib_ng import zlib_ng

from beam_tfrecord._arrow.arrays import Indices, byte_strings, offsets_of
from beam_tfrecord._arrow.records import FRAMING_BYTES, MAX_RECORD_BYTES, join
from beam_tfrecord._codecs import CODECS, NONE, plain
from beam_tfrecord._codecs.choice import HEAD_BYTES, codec_for_reading
from beam_tfrecord._codecs.seek_table import SeekTable
from beam_tfrecord._dataset.finder import open_records
from beam_tfrecord._errors import Damage, DamageError, DataError
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import Match, Patterns
from beam_tfrecord._kernels import framing
from beam_tfrecord._tfrecord.index import find_index, index_entries
from beam_tfrecord._tfrecord.ranges import FileRange, frame_range, stated_table
from beam_tfrecord._tfrecord.reader import Reader, without_damage

from .identity import checksum_of, listed_checksum, sampled_checksum

_CACHED_FRAMES = 4


@dataclass(frozen=True, eq=False)
class _IndexedFile:
    """A file, and what finds a record in it by number."""

    path: str
    # A compressed file's table of blocks, or where each uncompressed record starts, and the end.
    places: Indices | SeekTable

    @property
    def records(self) -> int:
        places = self.places
        return int(places.records[-1]) if isinstance(places, SeekTable) else len(places) - 1


class RecordSource:
    """Gives `len()` and `[i]` over the records of uncompressed files, and of our gzip and zstd.

    It pickles, and threads may share it, so it is a source for Grain. A random read decompresses a
    whole block, by default of 4 MiB. For quick reads, write the files with `block_bytes=64 << 10`.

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
        data = open_records(pattern, split=split, allow_incomplete=allow_incomplete)
        matches = data.matches
        self._checksum = listed_checksum(data) or sampled_checksum(matches)
        self._files = storage.map_files(_index_file, matches, matches[0].path) if matches else []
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
        file, row = self._files[number], position - int(self._firsts[number])
        path, places = file.path, file.places
        if not isinstance(places, SeekTable):
            return _read_record(path, row, *places[row : row + 2].tolist())
        frame = int(places.records.searchsorted(row, "right")) - 1
        offsets, payloads = self._frame(file, frame)
        row -= int(places.records[frame])
        return bytes(payloads[offsets[row] : offsets[row + 1]])

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[bytes]:
        """Returns several records, and decompresses each frame only once for them."""
        positions = list(map(operator.index, indices))
        found = {position: self[position] for position in sorted(positions)}
        return [found[position] for position in positions]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_frame"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _frame=lru_cache(_CACHED_FRAMES)(_read_frame))

    def __repr__(self) -> str:
        """Depends only on the files, because Grain compares it when it restores a checkpoint."""
        facts = [(storage.split(file.path)[1], file.records) for file in self._files]
        return (
            f"RecordSource(records={len(self)}, files={checksum_of((facts, self._checksum)):08x})"
        )


def _index_file(file: Match) -> _IndexedFile:
    """Finds a file's records: by its table of blocks, by its index, or else by reading it."""
    if table := stated_table(file.path, file.size):
        return _IndexedFile(file.path, table)
    codec = codec_for_reading(file.path, storage.read_start(file.path, HEAD_BYTES), "auto")
    if codec is not NONE:
        what = f"{codec.name} without our table of blocks" if codec.read_seek_table else codec.name
        raise DataError(
            f"{file.path}: {what} cannot be read by a record's number.\n"
            "If it is cut, restore it. Otherwise convert it to an uncompressed, .zst or .gz file "
            "(beam-tfrecord convert)."
        )
    if index := find_index(file.path):
        with suppress(DataError):
            starts = offsets_of(_joined([lengths for _, lengths in index_entries(index)]))
            if starts[-1] == file.size:
                return _IndexedFile(file.path, starts)
    batches = without_damage(Reader().read(FileRange(file.path)))
    lengths = _joined([np.diff(byte_strings(records)[0]) for records in batches])
    return _IndexedFile(file.path, offsets_of(lengths + FRAMING_BYTES))


def _joined(lengths: list[Indices]) -> Indices:
    return np.concatenate([np.zeros(0, np.int64), *lengths])


def _read_frame(file: _IndexedFile, frame: int) -> tuple[Indices, memoryview]:
    """Returns the offsets and the bytes of one block's records."""
    table = file.places
    assert isinstance(table, SeekTable)
    start, end = table.positions[frame : frame + 2].tolist()
    size, count = (
        int(bounds[frame + 1] - bounds[frame]) for bounds in (table.offsets, table.records)
    )
    with storage.open_for_reading(file.path) as stored, storage.reporting(file.path, "read it"):
        data = storage.read_range(stored, start, end - start)
    decompress = CODECS[table.codec].decompress_block
    contents = decompress(data, size) if decompress else None
    if contents and (table.checksums is None or zlib_ng.crc32(contents) == table.checksums[frame]):
        found, used, _, offsets, payloads = framing.unframe(contents, MAX_RECORD_BYTES, bytearray)
        if (found, used) == (count, len(contents)):
            return np.frombuffer(offsets, np.int64, count + 1), memoryview(payloads)
    # The quick way has failed. The usual reader is slower, but says what is wrong.
    file_range = frame_range(file.path, table, frame, frame + 1)
    ends, records = byte_strings(join(list(without_damage(Reader().read(file_range)))))
    return ends, memoryview(records)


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
