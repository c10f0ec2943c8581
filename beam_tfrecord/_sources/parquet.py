"""Streams the row groups of one Parquet file, in batches of bounded size."""

import bisect
import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import from_numbers, record_batch
from beam_tfrecord._arrow.records import BATCH_BYTES
from beam_tfrecord._arrow.sizing import estimated_bytes
from beam_tfrecord._codecs import NONE
from beam_tfrecord._codecs.byte_stream import file_chunks
from beam_tfrecord._codecs.choice import HEAD_BYTES, codec_of_bytes, foreign_format
from beam_tfrecord._errors import DataError, Error, first_line
from beam_tfrecord._files import storage

_MAX_BATCH_ROWS = 1 << 16
_GROWTH = 8
# Small row groups are read together, up to this size before compression.
_STRETCH_BYTES = 32 << 20
# From an object store, this much is fetched at once; larger row groups are streamed by column.
_PREFETCH_BYTES = 128 << 20
_GAP_BYTES = 1 << 20  # cheaper to read past than to ask twice


class _RemoteFile(io.RawIOBase):
    """Serves Parquet's many small reads from a few large requests."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self._position = file, size, 0
        self._starts: list[int] = []
        self._fetched: list[bytes] = []

    def prefetch(self, ranges: list[tuple[int, int]]) -> None:
        self._starts, self._fetched = [], []
        merged: list[list[int]] = []
        for start, end in sorted(ranges):
            if merged and start - merged[-1][1] <= _GAP_BYTES:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        if sum(end - start for start, end in merged) <= _PREFETCH_BYTES:
            self._fetched = [self._fetch(start, end - start) for start, end in merged]
            self._starts = [start for start, _ in merged]

    def _fetch(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return b"".join(file_chunks(self._file, max(0, min(size, self._size - start)), size))

    def read(self, size: int = -1, /) -> bytes:
        size = self._size if size < 0 else size
        index = bisect.bisect_right(self._starts, self._position) - 1
        data = b""
        if index >= 0:
            start = self._position - self._starts[index]
            data = self._fetched[index][start : start + size]
        if len(data) < size:
            data += self._fetch(self._position + len(data), size - len(data))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


@dataclass(frozen=True)
class _RowGroup:
    """What the footer says of the chosen columns."""

    index: int
    size: int  # decoded, but with each dictionary string counted once
    row_bytes: float
    dictionary_bytes: int  # any row may repeat this much
    ranges: list[tuple[int, int]]


class ParquetFile:
    def __init__(self, path: str, source: Any, with_index: bool) -> None:
        self.path, self.source = path, source
        self._footer = self._open(None, 0)
        self.metadata = self._footer.metadata
        self.schema = self._footer.schema_arrow
        self.range_indexes = (
            _range_indexes(self.schema, self.metadata.num_rows) if with_index else {}
        )
        for name in self.range_indexes:
            self.schema = self.schema.append(pa.field(name, pa.int64()))

    def _open(self, metadata: Any, buffer_size: int) -> pq.ParquetFile:
        return pq.ParquetFile(
            self.source,
            metadata=metadata,
            buffer_size=buffer_size,
            pre_buffer=False,
            # As nanoseconds, Spark's timestamps overflow outside the years 1677 to 2262.
            coerce_int96_timestamp_unit="us",
            **compat.page_checksum_arguments(),
        )

    def leaf_indices(self, columns: Collection[str]) -> list[int]:
        """By index, since pyarrow takes a dot in a name for nesting."""
        paths = self._footer.reader.column_paths
        return [index for index, path in enumerate(paths) if path[0] in columns]

    def describe(self, index: int, leaves: Sequence[int]) -> _RowGroup:
        group = self.metadata.row_group(index)
        size = dictionary_bytes = 0
        ranges = []
        for leaf in leaves:
            chunk = group.column(leaf)
            size += max(chunk.total_uncompressed_size, 4 * chunk.num_values)
            start = chunk.data_page_offset
            if chunk.has_dictionary_page and 0 < (chunk.dictionary_page_offset or 0) < start:
                start = chunk.dictionary_page_offset
            if chunk.physical_type.endswith("BYTE_ARRAY"):
                dictionary_bytes += chunk.total_uncompressed_size
            ranges.append((start, start + chunk.total_compressed_size))
        return _RowGroup(index, size, size / max(1, group.num_rows), dictionary_bytes, ranges)

    def batches(
        self, row_groups: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each batch, with the number of its first row."""
        leaves = self.leaf_indices(columns)
        is_remote = isinstance(self.source, _RemoteFile)
        # Each column has a buffer, and from an object store each refill is a request.
        budget, most = (256 << 20, 16 << 20) if is_remote else (64 << 20, 1 << 20)
        reader = self._open(
            self.metadata, min(most, max(1 << 16, budget // max(1, len(leaves))))
        ).reader
        first_rows = [0]
        for index in range(max(row_groups, default=0) + 1):
            first_rows.append(first_rows[-1] + self.metadata.row_group(index).num_rows)
        for stretch in _stretches(self.describe(index, leaves) for index in row_groups):
            if is_remote:
                self.source.prefetch([span for group in stretch for span in group.ranges])
            row = first_rows[stretch[0].index]
            for batch in _adaptive_batches(reader, stretch, leaves):
                yield row, self._with_indexes(batch, row, columns)
                row += len(batch)
            if row != first_rows[stretch[-1].index + 1]:
                raise DataError(
                    f"{self.path}: its pages end at row {row}, which its footer contradicts.\n"
                    "The file is damaged. Restore it."
                )

    def _with_indexes(
        self, batch: pa.RecordBatch, row: int, columns: Collection[str]
    ) -> pa.RecordBatch:
        for name in self.range_indexes.keys() & columns:
            labels = self.range_indexes[name][row : row + len(batch)]
            values = from_numbers(np.arange(labels.start, labels.stop, labels.step, dtype=np.int64))
            schema = batch.schema.append(self.schema.field(name))
            batch = record_batch([*batch.columns, values], schema, len(batch))
        return batch


def _range_indexes(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas saves a named index of evenly spaced numbers in the metadata alone."""
    try:
        saved = [
            item
            for item in (schema.pandas_metadata or {}).get("index_columns", ())
            if isinstance(item, dict)
        ]
        found = {
            str(item["name"]): range(item["start"], item["stop"], item["step"])
            for item in saved
            if item["name"] is not None
        }
    except (AttributeError, KeyError, TypeError, ValueError):  # Another tool's metadata.
        return {}
    return {
        name: labels
        for name, labels in found.items()
        if len(labels) == rows and name not in schema.names
    }


def _stretches(groups: Iterator[_RowGroup]) -> Iterator[list[_RowGroup]]:
    stretch: list[_RowGroup] = []
    size = 0
    for group in groups:
        if stretch and (size + group.size > _STRETCH_BYTES or group.index != stretch[-1].index + 1):
            yield stretch
            stretch, size = [], 0
        stretch.append(group)
        size += group.size
    if stretch:
        yield stretch


def _adaptive_batches(
    reader: Any, stretch: list[_RowGroup], leaves: list[int]
) -> Iterator[pa.RecordBatch]:
    """A dictionary makes the footer understate rows without limit, so start small and measure."""
    row_bytes = max(1.0, *(group.row_bytes for group in stretch))
    most = max(1, min(_MAX_BATCH_ROWS, int(BATCH_BYTES / row_bytes)))
    worst_row = row_bytes + max(group.dictionary_bytes for group in stretch)
    rows = max(1, min(most, int(BATCH_BYTES / worst_row)))
    indices = [group.index for group in stretch]
    for batch in reader.iter_batches(rows, indices, column_indices=leaves, use_threads=False):
        if len(batch):
            fitting = BATCH_BYTES * len(batch) // max(1, estimated_bytes(batch))
            rows = max(1, min(most, fitting, rows * _GROWTH))
            reader.set_batch_size(rows)
            yield batch


@contextmanager
def open_parquet(path: str, size: int, with_index: bool) -> Iterator[ParquetFile]:
    """pyarrow's errors inside the block become ours, with the file's name."""
    with ExitStack() as stack:
        file = stack.enter_context(storage.open_for_reading(path))
        remote = storage.is_remote(path)
        parquet = None
        try:
            # Arrow's own file needs no GIL, but takes only names that are valid UTF-8.
            native = not remote and path.isprintable()
            source = stack.enter_context(pa.OSFile(path)) if native else _RemoteFile(file, size)
            parquet = ParquetFile(path, source, with_index)
            yield parquet
        except (Error, MemoryError):
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            problem = None if parquet else _explain_footer(path, file, size)
            problem = (
                problem
                or f"cannot read it as Parquet: {first_line(error)}.\nIf it is damaged, restore it."
            )
            raise DataError(f"{path}: {problem}") from None


def _explain_footer(path: str, file: BinaryIO, size: int) -> str | None:
    if not file.seekable():
        return "Parquet cannot be read from a pipe. Save it to a file first."
    with storage.reporting(path, "read it"):
        file.seek(max(0, size - 4))
        tail = file.read(4)
        file.seek(0)
        head = b"".join(file_chunks(file, HEAD_BYTES))
    if not head:
        return "it is empty, and so not a Parquet file. Write it again, or remove it."
    if b"PAR1".startswith(head[:4]):
        if tail == b"PAR1" and size > 8:
            return None
        return "the Parquet file has no footer, so it is cut. Write or copy it again."
    if codec := codec_of_bytes(head):
        looks = "a TFRecord file" if codec is NONE else f"a TFRecord or other file in {codec.name}"
    else:
        looks = foreign_format(path, head) or "neither Parquet nor TFRecord"
    return f"this is not a Parquet file: it looks like {looks}. Check the path."
