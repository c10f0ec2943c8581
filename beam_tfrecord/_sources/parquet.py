"""The Parquet format: streams a file's row groups, in batches of bounded size."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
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

from .prefetch import PrefetchingFile
from .table_file import Piece

_MAX_BATCH_ROWS = 1 << 16
# A batch has at most this many times the rows of the one before it.
_GROWTH = 8
# Small row groups are read together, up to this size before compression.
_STRETCH_BYTES = 32 << 20


@dataclass(frozen=True)
class _RowGroup:
    """What a file's footer says of the chosen columns in one row group."""

    index: int
    size: int  # decoded, but with each dictionary string counted once
    row_bytes: float
    dictionary_bytes: int  # the most that the strings of one row can add up to
    ranges: list[tuple[int, int]]  # where its column chunks lie in the file


class ParquetFile:
    """A `TableFile` whose pieces are row groups."""

    def __init__(
        self, path: str, source: pa.NativeFile | PrefetchingFile, with_index: bool
    ) -> None:
        self.path, self.source = path, source
        self._footer = self._open(None, 0)
        self.metadata = self._footer.metadata
        self.schema = self._footer.schema_arrow
        self.range_indexes = (
            _range_indexes(self.schema, self.metadata.num_rows) if with_index else {}
        )
        for name in self.range_indexes:
            self.schema = self.schema.append(pa.field(name, pa.int64()))

    def _open(self, metadata: pq.FileMetaData | None, buffer_size: int) -> pq.ParquetFile:
        return pq.ParquetFile(
            self.source,
            metadata=metadata,
            buffer_size=buffer_size,
            pre_buffer=False,
            # As nanoseconds, Spark's timestamps overflow outside the years 1677 to 2262.
            coerce_int96_timestamp_unit="us",
            **compat.page_checksum_arguments(),
        )

    def _leaf_indices(self, columns: Collection[str]) -> list[int]:
        """Returns the numbers of these columns' chunks in a row group.

        pyarrow takes names too, but mistakes a dot in a name for nesting.
        """
        paths = self._footer.reader.column_paths
        return [index for index, path in enumerate(paths) if path[0] in columns]

    def pieces(self, columns: Collection[str]) -> list[Piece]:
        leaves, pieces = self._leaf_indices(columns), []
        for group in map(self.metadata.row_group, range(self.metadata.num_row_groups)):
            size = group.total_byte_size
            if len(leaves) < group.num_columns:
                size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
            pieces.append(Piece(group.num_rows, max(0, size)))
        return pieces

    def possible_pieces(
        self, condition: pc.Expression, schema: pa.Schema, constants: dict[str, pa.Scalar]
    ) -> Collection[int]:
        """Returns the row groups that neither statistics nor folder names rule out."""
        from pyarrow import dataset  # It loads pandas, which is slow.

        if not all(map(self._has_exact_statistics, schema)):
            return range(self.metadata.num_row_groups)
        known = pc.scalar(True)
        for name, value in constants.items():
            if name in schema.names:
                known &= pc.field(name) == value if value.is_valid else pc.field(name).is_null()
        file = dataset.ParquetFileFormat().make_fragment(self.source, partition_expression=known)
        return {group.id for group in file.subset(condition, schema).row_groups}

    def _has_exact_statistics(self, field: pa.Field) -> bool:
        """Returns whether a column's minimum and maximum can be trusted to rule rows out.

        Statistics leave out NaN, and have no agreed order for INT96 and decimals.
        """
        tests = (pa.types.is_integer, pa.types.is_date, compat.is_text)
        return (
            any(test(field.type) for test in tests)
            and field.name not in self.range_indexes
            and (
                field.name not in self.schema.names
                or self.schema.field(field.name).type == field.type
            )
        )

    def _describe(self, index: int, leaves: Sequence[int]) -> _RowGroup:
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
        self, pieces: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        leaves = self._leaf_indices(columns)
        is_remote = isinstance(self.source, PrefetchingFile)
        # Each column has a buffer, and from an object store each refill is a request.
        budget, most = (256 << 20, 16 << 20) if is_remote else (64 << 20, 1 << 20)
        reader = self._open(
            self.metadata, min(most, max(1 << 16, budget // max(1, len(leaves))))
        ).reader
        first_rows = [0]
        for index in range(max(pieces, default=0) + 1):
            first_rows.append(first_rows[-1] + self.metadata.row_group(index).num_rows)
        for stretch in _stretches(self._describe(index, leaves) for index in pieces):
            if isinstance(self.source, PrefetchingFile):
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
    """Returns the named indexes of evenly spaced numbers, which pandas saves as metadata alone."""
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
    """Yields runs of neighbouring row groups that are small enough to read together."""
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
    """Yields batches near BATCH_BYTES.

    The footer counts a dictionary's strings once, however often rows repeat them. So the first
    batch is small enough for the worst case, and the next ones grow by what was measured.
    """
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
def open_parquet(path: str, size: int, with_index: bool = True) -> Iterator[ParquetFile]:
    """Opens a Parquet file. Inside the block, pyarrow's errors become ours and name the file."""
    with ExitStack() as stack:
        file = stack.enter_context(storage.open_for_reading(path))
        remote = storage.is_remote(path)
        parquet = None
        try:
            # Arrow's own file needs no GIL, but takes only names that are valid UTF-8.
            native = not remote and path.isprintable()
            source = stack.enter_context(pa.OSFile(path)) if native else PrefetchingFile(file, size)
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
    """Returns why a file has no Parquet footer, or None if it seems to have one."""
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
