"""Writes and reads the trailer of our zstd files, which lets a reader split them.

The trailer is two skippable frames, whose layout is in docs/formats.md. The second is the table of
the standard seekable format. The first adds what splitting needs: the promise that each frame holds
whole records, their counts, and a CRC over both frames.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from beam_tfrecord._arrow.arrays import Indices, offsets_of
from beam_tfrecord._kernels import framing

from .byte_stream import Bytes, ByteStream, file_chunks, read_range

COUNTS_MAGIC = 0x184D2A5B
MAX_FRAMES = 1 << 24  # 64 TiB of records

_TABLE_MAGIC = 0x184D2A5E
_SEEKABLE_MAGIC = 0x8F92EAB1
_NAME = b"TFRecord"
# How many entries the table has for each frame of records, by the layout's version. In version 2, a
# frame of the records' lengths follows each frame of records.
_ENTRIES = {1: 1, 2: 2}
_COUNTS_HEADER = struct.Struct("<II8sII")  # magic, size, name, version, CRC of what follows
_FRAME_HEADER = struct.Struct("<II")
_FOOTER = struct.Struct("<IBI")  # entries, flags, magic


@dataclass(frozen=True)
class SeekTable:
    """Where each zstd frame or gzip block of a file starts, and where the last one ends."""

    codec: str
    positions: Indices  # in the file
    offsets: Indices  # after decompression
    records: Indices  # as a record number
    lengths_sizes: Indices | None = None  # the size of the frame of lengths that ends each frame
    checksums: Indices | None = None  # each gzip block's CRC-32; a zstd frame holds its own

    def checksum(self, first: int, last: int) -> int | None:
        """Returns the CRC-32 of the contents of blocks `first` to `last - 1`, or None for zstd."""
        if self.checksums is None:
            return None
        total, sizes = 0, np.diff(self.offsets[first : last + 1]).tolist()
        for crc, size in zip(self.checksums[first:last].tolist(), sizes, strict=True):
            total = zlib_ng.crc32_combine(total, crc, size)
        return total


def build(frames: Sequence[Sequence[int]], padding: int = 0) -> bytes:
    """Returns the trailer for frames given as (compressed size, size, record count).

    In version 2 each also has the size of its frame of lengths. `padding` is the number of zero
    bytes to add to the trailer's first frame.
    """
    columns = np.array(frames, "<u4")
    version, listed = 1, columns[:, :2]
    if columns.shape[1] > 3:
        version, listed = 2, np.column_stack([listed, columns[:, 3], np.zeros(len(columns), "<u4")])
    counts = columns[:, 2].tobytes() + bytes(padding)
    counts_size = _COUNTS_HEADER.size + len(counts)
    entries = listed.tobytes() + struct.pack("<II", counts_size, 0)
    entries += _FOOTER.pack(len(frames) * _ENTRIES[version] + 1, 0, _SEEKABLE_MAGIC)
    checked = counts + _FRAME_HEADER.pack(_TABLE_MAGIC, len(entries)) + entries
    size = counts_size - _FRAME_HEADER.size
    return (
        _COUNTS_HEADER.pack(COUNTS_MAGIC, size, _NAME, version, framing.masked_crc(checked))
        + checked
    )


def counts_frame_size(frames: int) -> int:
    """Returns the size of the trailer's first frame, without padding."""
    return _COUNTS_HEADER.size + 4 * frames


def _table_size(entries: int) -> int:
    return _FRAME_HEADER.size + 8 * (entries + 1) + _FOOTER.size


def _entries_for_each_frame(source: ByteStream) -> int:
    """Returns the `_ENTRIES` of the trailer that comes next, or 0 if its version is unknown."""
    return _ENTRIES.get(int.from_bytes(source.peek(_COUNTS_HEADER.size)[16:20], "little"), 0)


def take(source: ByteStream, frames: int) -> SeekTable | None:
    """Reads the trailer that follows this many frames. Returns None if any byte of it is wrong."""
    header, each = source.peek(_FRAME_HEADER.size), _entries_for_each_frame(source)
    padding = int.from_bytes(header[4:8], "little") + _FRAME_HEADER.size - counts_frame_size(frames)
    if padding not in (0, 1) or not each:
        return None
    size = counts_frame_size(frames) + padding + _table_size(each * frames)
    trailer = source.read(size)
    if len(trailer) < size or frames == 0:
        return None
    counts = _words(trailer, _COUNTS_HEADER.size, frames)
    start = size - _table_size(each * frames) + _FRAME_HEADER.size
    listed = _words(trailer, start, 2 * each * frames).reshape(frames, -1).astype(np.int64)
    stored, sizes, lengths_sizes = listed[:, 0], listed[:, 1], listed[:, 2:3]
    if build(np.column_stack([stored, sizes, counts, lengths_sizes]).tolist(), padding) != trailer:
        return None
    positions = offsets_of(stored + lengths_sizes.sum(axis=1))
    lengths_column = lengths_sizes[:, 0] if each > 1 else None
    return SeekTable("zstd", positions, offsets_of(sizes), offsets_of(counts), lengths_column)


def _words(data: Bytes, start: int, count: int) -> NDArray[np.uint32]:
    return np.frombuffer(data, "<u4", count, start)


def read(file: BinaryIO, size: int) -> SeekTable | None:
    """Returns a file's seek table, or None unless we wrote the file and it is intact at its end.

    A file that was cut, or joined to another, gives None.
    """
    tail_size = _FOOTER.size + 8
    if size < tail_size:
        return None
    tail = read_range(file, size - tail_size, tail_size)
    if len(tail) < tail_size:
        return None
    entries, _, magic = _FOOTER.unpack(tail[8:])
    if magic != _SEEKABLE_MAGIC or not 1 < entries <= 2 * MAX_FRAMES:
        return None
    start = size - _table_size(entries - 1) - int.from_bytes(tail[:4], "little")
    if start < 0:
        return None
    file.seek(start)
    source = ByteStream(file_chunks(file, size - start))
    table = take(source, (entries - 1) // (_entries_for_each_frame(source) or 1))
    return table if table is not None and table.positions[-1] == start and source.at_end() else None
