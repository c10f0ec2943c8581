"""Splits a TFRecord file into ranges, wherever record boundaries are known for certain."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from beam_tfrecord._arrow.records import FRAMING_BYTES
from beam_tfrecord._codecs import NONE, plain
from beam_tfrecord._codecs.byte_stream import ByteStream, file_chunks
from beam_tfrecord._codecs.choice import HEAD_BYTES, codec_for_reading, codec_of_bytes
from beam_tfrecord._codecs.codec import StreamError
from beam_tfrecord._codecs.seek_table import SeekTable
from beam_tfrecord._errors import DataError
from beam_tfrecord._files import storage
from beam_tfrecord._kernels import framing

from .index import find_index, index_entries

SPLIT_BYTES = 64 << 20
# Enough for a whole block of bzip2, whose blocks are the largest.
_SAMPLE_BYTES = 1 << 20

_LOG = logging.getLogger("beam_tfrecord")


@dataclass(frozen=True)
class FileRange:
    """A range of a file that holds whole records. With only a path, it is the whole file."""

    path: str
    codec: str | None = None  # set for a part of a file, whose first bytes do not show the codec
    start: int = 0
    end: int | None = None  # None: to the stream's end
    first_record: int = 0
    first_offset: int = 0  # after decompression
    records: int | None = None
    indexed: bool = False  # its bounds come from an index file
    checksum: int | None = None  # the CRC-32 of its contents, if its codec checks only whole files


def split_file(
    path: str, size: int, compression_type: str, split_bytes: int, use_index: bool = True
) -> list[FileRange]:
    """Splits a file into ranges of about `split_bytes`, counted after decompression.

    Only uncompressed files, and gzip and zstd files with our table, can be split. Any other
    file gives one range.
    """
    # Small files are not opened. The limit is low because a compressed file may hold far more than
    # its size. This also covers a pipe, which has no size and must not be read twice.
    if size <= split_bytes // 64:
        return [FileRange(path)]
    with storage.open_for_reading(path, size) as file, storage.reporting(path, "read it"):
        head = b"".join(file_chunks(file, HEAD_BYTES))
        codec = codec_for_reading(path, head, compression_type, warn=False)
        ranges: list[FileRange] = []
        if codec.read_seek_table and (table := codec.read_seek_table(file, size)):
            ranges = _frame_ranges(path, table, split_bytes)
        elif codec is NONE and size > split_bytes:
            starts = _indexed_starts(path, file, size, split_bytes) if use_index else None
            walked = starts or list(_walked_starts(path, file, size, split_bytes))
            ranges = _plain_ranges(path, walked, indexed=starts is not None)
        if len(ranges) < 2:
            return [FileRange(path)]
        # Warn now if the suffix contradicts the bytes, since reading a range does not check that.
        codec_for_reading(path, head, compression_type)
        return ranges


def stated_table(path: str, size: int) -> SeekTable | None:
    """Returns the table of frames and counts that ends our gzip and zstd files, or else None."""
    if not size:  # A pipe has no size, and must not be read twice.
        return None
    with storage.open_for_reading(path, size) as file, storage.reporting(path, "read it"):
        head = b"".join(file_chunks(file, HEAD_BYTES))
        codec = codec_of_bytes(head)
        table = codec.read_seek_table(file, size) if codec and codec.read_seek_table else None
    if table is not None:
        codec_for_reading(path, head, "auto")  # It warns if the suffix contradicts the bytes.
    return table


def compression_ratio(path: str, compression_type: str) -> float:
    """Estimates how many bytes of records each byte of a file holds, from the file's start."""
    with storage.open_for_reading(path) as file, storage.reporting(path, "read it"):
        sample = storage.read_range(file, 0, _SAMPLE_BYTES)
    codec = codec_for_reading(path, sample[:HEAD_BYTES], compression_type, warn=False)
    stored, size = ByteStream([sample]), 0
    with suppress(StreamError):  # The sample usually ends in the middle of the stream.
        for chunk in codec.decompress(stored, _SAMPLE_BYTES):
            size += len(chunk)
            if size >= 4 * _SAMPLE_BYTES:
                break
    return max(1.0, size / max(1, stored.position))


def _frame_ranges(path: str, table: SeekTable, split_bytes: int) -> list[FileRange]:
    frames = len(table.positions) - 1
    firsts = np.unique(table.offsets[:-1] // split_bytes, return_index=True)[1].tolist()
    return [frame_range(path, table, first, last) for first, last in pairwise([*firsts, frames])]


def frame_range(path: str, table: SeekTable, first: int, last: int) -> FileRange:
    """Returns the range of the frames from `first` up to, but not including, `last`."""
    return FileRange(
        path,
        table.codec,
        start=int(table.positions[first]),
        end=int(table.positions[last]),
        first_record=int(table.records[first]),
        first_offset=int(table.offsets[first]),
        records=int(table.records[last] - table.records[first]),
        checksum=table.checksum(first, last),
    )


def _plain_ranges(path: str, starts: list[tuple[int, int]], indexed: bool) -> list[FileRange]:
    """Returns the ranges of an uncompressed file, given each range's offset and first record.

    Each range must end exactly on the next one's start, so a false start cannot go unnoticed.
    """
    ranges = [
        FileRange(path, NONE.name, start, end, first, start, following - first, indexed)
        for (start, first), (end, following) in pairwise(starts)
    ]
    start, first = starts[-1]
    return [*ranges, FileRange(path, NONE.name, start, None, first, start, None, indexed)]


def _walked_starts(
    path: str, file: BinaryIO, size: int, split_bytes: int
) -> Iterator[tuple[int, int]]:
    """Yields an offset and a record number about every `split_bytes`, by following the headers.

    It stops at damage, which the reader of the last range then reports.
    """
    position = record = last_start = 0
    window = max(plain.HEADER_BYTES, min(storage.read_size(path), split_bytes // 4))
    yield 0, 0
    while position < size:
        if position - last_start >= split_bytes:
            yield position, record
            last_start = position
        data = storage.read_range(file, position, window)
        count, used, _ = framing.walk(data, 2**63)
        if count == 0:
            if not plain.starts_like(data):
                return
            count, used = 1, int.from_bytes(data[:8], "little") + FRAMING_BYTES
        position, record = position + used, record + count


def _indexed_starts(
    path: str, file: BinaryIO, size: int, split_bytes: int
) -> list[tuple[int, int]] | None:
    """Returns the starts of the ranges from the file's index, or None without a valid index."""
    index = find_index(path)
    if index is None:
        return None
    starts: dict[int, tuple[int, int, int]] = {}
    record = end = 0
    try:
        for offsets, lengths in index_entries(index):
            for slot, row in zip(
                *np.unique(offsets // split_bytes, return_index=True), strict=True
            ):
                starts.setdefault(
                    int(slot), (int(offsets[row]), record + int(row), int(lengths[row]))
                )
            record, end = record + len(offsets), int(offsets[-1] + lengths[-1])
            if end > size:
                break
        if end != size:
            raise DataError(f"{index}: it does not cover the {size:,} bytes of its file.")
        for offset, _, length in starts.values():
            header = storage.read_range(file, offset, plain.HEADER_BYTES)
            if (
                not plain.starts_like(header)
                or int.from_bytes(header[:8], "little") + FRAMING_BYTES != length
            ):
                raise DataError(f"{index}: its file has no such record at offset {offset}.")
    except DataError as error:
        _LOG.warning("%s The index is ignored.", error)
        return None
    return [(offset, record) for offset, record, _ in starts.values()]
