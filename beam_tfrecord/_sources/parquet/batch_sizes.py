"""Chooses how many rows of a Parquet file to decode at a time, so that memory stays bounded."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_tfrecord._arrow.arrays import Indices, offsets_of
from beam_tfrecord._arrow.records import BATCH_BYTES
from beam_tfrecord._arrow.sizes import array_bytes, batch_bytes, estimated_bytes
from beam_tfrecord._files import storage

_MAX_BATCH_ROWS = 1 << 16
# A batch has at most this many times the rows of the one before it.
_GROWTH = 8
# Small row groups are read together, up to this size before compression.
_TOGETHER_BYTES = 32 << 20
# A column chunk or a page above this size may hide rows that are too large to read together.
LARGE_BYTES = 2 * BATCH_BYTES
# Such a chunk or page is skewed if its average value is this many times that of the rows so far.
_SKEW = 4
# How many rows of a skewed page are decoded at a time.
_FEW_ROWS = 4
# Enough for a page's header with its statistics, which writers limit to 4 KB a value.
_HEADER_BYTES = 16 << 10
_SIZE, _STORED_SIZE, _DATA, _DICTIONARY, _DATA_V2 = 2, 3, 5, 7, 8
_VALUES = 1
_ENCODING_FIELD = {_DATA: 2, _DATA_V2: 4}
_DICTIONARY_ENCODINGS = (2, 8)
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12

# Integers and nested structs, by field number. The file decides which of the two each field is.
_ThriftStruct: TypeAlias = dict[int, Any]


class _ColumnChunk(NamedTuple):
    """The values of one leaf column in one row group."""

    leaf: int
    size: int  # before compression
    range: tuple[int, int]


@dataclass(frozen=True)
class RowGroup:
    """What a file's footer says of the chosen columns in one row group."""

    index: int
    rows: int
    size: int  # decoded, but with each dictionary string counted once
    dictionary_bytes: int  # the most that the strings of one row can add up to
    ranges: list[tuple[int, int]]  # where its column chunks lie in the file
    large_chunks: list[_ColumnChunk]  # its large chunks of strings that have one value per row

    @classmethod
    def of(cls, metadata: pq.FileMetaData, index: int, leaves: Sequence[int]) -> "RowGroup":
        group = metadata.row_group(index)
        size = dictionary_bytes = 0
        ranges, large = [], []
        for leaf in leaves:
            chunk = group.column(leaf)
            chunk_size, start = chunk.total_uncompressed_size, chunk.data_page_offset
            size += max(chunk_size, 4 * chunk.num_values)
            if 0 < (chunk.dictionary_page_offset or 0) < start:
                start = chunk.dictionary_page_offset
            ranges.append((start, start + chunk.total_compressed_size))
            if chunk.physical_type.endswith("BYTE_ARRAY"):
                dictionary_bytes += chunk_size
                if chunk_size > LARGE_BYTES and chunk.num_values == group.num_rows:
                    large.append(_ColumnChunk(leaf, chunk_size, ranges[-1]))
        return cls(index, group.num_rows, size, dictionary_bytes, ranges, large)


def neighbouring_groups(groups: Iterable[RowGroup]) -> Iterator[list[RowGroup]]:
    """Yields lists of neighbouring row groups that are small enough to read together."""
    together: list[RowGroup] = []
    size = 0
    for group in groups:
        if together and (
            size + group.size > _TOGETHER_BYTES
            or group.index != together[-1].index + 1
            or group.large_chunks  # A `SkewWatch` follows only the first group of a list.
        ):
            yield together
            together, size = [], 0
        together.append(group)
        size += group.size
    if together:
        yield together


class SkewWatch:
    """Predicts large rows that follow small ones in a row group.

    If a column's rows so far are much smaller than the footer implies, the missing bytes must lie
    in later rows. Only then are its page headers read, since on an object store each costs a
    request.
    """

    def __init__(self, file: BinaryIO, group: RowGroup, columns: Sequence[str]) -> None:
        """`columns` has the name of the column that each leaf belongs to."""
        self._file, self._group, self._columns, self._rows = file, group, columns, 0
        self._measured = dict.fromkeys(group.large_chunks, 0)
        # For each skewed chunk: the rows before each page, and the bytes to assume for those rows.
        self._profiles: list[tuple[Indices, Indices]] = []

    def rows_allowed_after(self, batch: pa.RecordBatch) -> int:
        """Measures the batch just read, and returns the most rows that the next one may have."""
        self._rows += len(batch)
        for chunk in list(self._measured):
            column = batch.column(self._columns[chunk.leaf])
            self._measured[chunk] += array_bytes(column)
            expected = chunk.size * self._rows // self._group.rows
            is_small = self._rows > _GROWTH**2 and _SKEW * self._measured[chunk] < expected
            # A dictionary column's rows are only indices, and so are always small.
            if is_small and not pa.types.is_dictionary(column.type):
                self._profiles.append(self._profile(chunk, self._measured.pop(chunk) / self._rows))
        allowed = _MAX_BATCH_ROWS
        for rows, sizes in self._profiles:
            limit = np.interp(self._rows, rows, sizes) + BATCH_BYTES
            if limit < sizes[-1]:
                allowed = min(allowed, round(np.interp(limit, sizes, rows)) - self._rows)
        return max(1, allowed)

    def _profile(self, chunk: _ColumnChunk, row_bytes: float) -> tuple[Indices, Indices]:
        def hides_large_rows(page: Page | None) -> bool:
            return page is not None and page.size > max(
                LARGE_BYTES, _SKEW * row_bytes * page.values
            )

        pages = data_pages(self._file, *chunk.range)
        sizes = [
            page.values * BATCH_BYTES // _FEW_ROWS
            if hides_large_rows(page) or hides_large_rows(page.dictionary)
            else page.size
            for page in pages
        ]
        return offsets_of(np.array([page.values for page in pages], np.int64)), offsets_of(
            np.array(sizes, np.int64)
        )


def adaptive_batches(
    reader: Any, groups: list[RowGroup], leaves: list[int], row_overhead: int, watch: SkewWatch
) -> Iterator[pa.RecordBatch]:
    """Yields the rows of some row groups, in batches near `batch_bytes`.

    `row_overhead` is the bytes that a row takes beyond what the footer shows. The footer also
    counts a dictionary's strings once, however often rows repeat them. So the first batch is small
    enough for the worst case, and later batches grow according to what was measured.
    """
    budget = batch_bytes(len(leaves))
    row_bytes = max(1.0, row_overhead, *(group.size / max(1, group.rows) for group in groups))
    most = max(1, min(_MAX_BATCH_ROWS, int(budget / row_bytes)))
    worst_row = row_bytes + max(group.dictionary_bytes for group in groups)
    rows = max(1, min(most, int(budget / worst_row)))
    indices, left = [group.index for group in groups], sum(group.rows for group in groups)
    for batch in reader.iter_batches(rows, indices, column_indices=leaves, use_threads=False):
        left -= len(batch)
        if len(batch) and left > 0:
            rows = min(most, rows * _GROWTH, watch.rows_allowed_after(batch))
            rows = max(1, min(rows, budget * len(batch) // max(1, estimated_bytes(batch))))
            reader.set_batch_size(rows)
        if len(batch):
            yield batch


class Page(NamedTuple):
    """What a page's header says of its size."""

    values: int  # nulls included, so outside lists these are rows
    size: int  # before compression
    dictionary: "Page | None" = None  # the page that its values refer to, if any


def data_pages(file: BinaryIO, start: int, end: int) -> list[Page]:
    """Returns the pages of the chunk in this range, or none if a header cannot be understood.

    pyarrow does not expose pages. A header is a struct in Thrift's compact protocol, with numbered
    fields.
    """
    pages, dictionary = [], None
    try:
        while start < end:
            data = storage.read_range(file, start, min(_HEADER_BYTES, end - start))
            unread = iter(data)
            header = _read_struct(unread)
            start += len(data) - len(bytes(unread)) + max(0, header[_STORED_SIZE])
            if _DICTIONARY in header:
                dictionary = Page(header[_DICTIONARY][_VALUES], header[_SIZE])
            for kind in _ENCODING_FIELD.keys() & header:
                refers = header[kind][_ENCODING_FIELD[kind]] in _DICTIONARY_ENCODINGS
                pages.append(
                    Page(header[kind][_VALUES], header[_SIZE], dictionary if refers else None)
                )
    except (StopIteration, KeyError, TypeError, ValueError, RecursionError):
        return []  # If that is damage, pyarrow will report it.
    return pages


def _read_struct(data: Iterator[int]) -> _ThriftStruct:
    """Returns the integers and structs among a struct's fields, by their numbers."""
    fields: _ThriftStruct = {}
    number = 0
    while tag := next(data):
        step, kind = divmod(tag, 16)
        number = number + step if step else _read_signed(data)
        if kind in _INTEGERS:
            fields[number] = _read_signed(data)
        elif kind == _STRUCT:
            fields[number] = _read_struct(data)
        elif kind == _BINARY:
            bytes(islice(data, _read_varint(data)))
        elif kind not in _BOOLEANS:
            raise ValueError("no header has such a field")
    return fields


def _read_varint(data: Iterator[int]) -> int:
    value = shift = 0
    while (byte := next(data)) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _read_signed(data: Iterator[int]) -> int:
    value = _read_varint(data)
    return (value >> 1) ^ -(value & 1)
