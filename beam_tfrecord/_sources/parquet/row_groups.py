"""The Parquet format: streams a file's row groups, in batches of bounded size."""

import os
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import BinaryIO, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import from_numbers, record_batch
from beam_tfrecord._arrow.common_types import without_fixed_sizes
from beam_tfrecord._arrow.sizes import cluster_small_batches, joined, key_bytes
from beam_tfrecord._errors import DataError, Error
from beam_tfrecord._files import storage
from beam_tfrecord._files.stores.downloads import RemoteFile
from beam_tfrecord._sources.calendars import SparkCalendar
from beam_tfrecord._sources.file_access import ArrowInput, for_arrow
from beam_tfrecord._sources.file_versions import changed_error, current_size
from beam_tfrecord._sources.filters.row_filter import known_values
from beam_tfrecord._sources.table_file import SectionSize

from . import column_types
from . import footer as footer
from .batch_sizes import RowGroup, SkewWatch, adaptive_batches, neighbouring_groups


class ParquetFile:
    """A `TableFile` whose sections are row groups."""

    def __init__(
        self,
        path: str,
        source: ArrowInput,
        with_index: bool,
        keeps_dictionaries: bool = False,
        plain_columns: Collection[str] | None = None,  # as in `Request`
    ) -> None:
        self._plain_columns = plain_columns
        self.path, self.source, self._keeps_dictionaries = path, source, keeps_dictionaries
        self._file = cast(BinaryIO, source)
        self._size = source.seek(0, os.SEEK_END)
        self._tail = footer.read_tail(self._file, self._size)
        self.fingerprint = zlib.crc32(self._tail, self._size % 2**32)
        self._footer = _open(pa.BufferReader(self._tail))
        self.metadata = self._footer.metadata
        self._is_encrypted = footer.is_signed(self._tail, self.metadata.serialized_size)
        self.schema = self._stored_schema = self._footer.schema_arrow
        self.range_indexes = (
            _range_indexes(self.schema, self.metadata.num_rows) if with_index else {}
        )
        for name in self.range_indexes:
            self.schema = self.schema.append(pa.field(name, pa.int64()))
        self.has_given_rows = False
        self._calendar = SparkCalendar.of(path, self.metadata.metadata or {})

    def refuse_change(self) -> None:
        """Raises an error if the file was written over since it was opened."""
        end = self._tail[-footer.TAIL_BYTES :]
        with storage.reporting(self.path, "read it"):
            if storage.read_range(self._file, self._size - len(end), len(end)) != end:
                raise changed_error(self.path)

    @cached_property
    def _owners(self) -> list[str]:
        """The name of the column that each chunk of a row group belongs to."""
        return [path[0] for path in self._footer.reader.column_paths]

    def _leaf_indices(self, columns: Collection[str]) -> list[int]:
        """Returns the numbers of these columns' chunks in a row group.

        pyarrow also selects by name, but mistakes a dot in a name for nesting.
        """
        leaves = [index for index, name in enumerate(self._owners) if name in columns]
        if self._is_encrypted and self.metadata.num_row_groups:
            # Asking for an encrypted chunk's metadata aborts the process. A read only raises.
            try:
                reader = _open(self.source, self.metadata, 1 << 16).reader
                next(reader.iter_batches(1, [0], column_indices=leaves, use_threads=False), None)
            except (pa.ArrowException, OSError):
                raise DataError(f"{self.path}: {footer.ENCRYPTED}") from None
        return leaves

    def sections(self, columns: Collection[str]) -> list[SectionSize]:
        leaves, sections = self._leaf_indices(columns), []
        for group in map(self.metadata.row_group, range(self.metadata.num_row_groups)):
            size = group.total_byte_size
            if len(leaves) < group.num_columns:
                size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
            sections.append(SectionSize(group.num_rows, max(0, size)))
        return sections

    def possible_sections(
        self, condition: pc.Expression, schema: pa.Schema, constants: dict[str, pa.Scalar]
    ) -> Collection[int]:
        """Returns the row groups that neither statistics nor folder names rule out."""
        from pyarrow import dataset  # It loads pandas, which is slow.

        if self._is_encrypted or not all(map(self._has_exact_statistics, schema)):
            return range(self.metadata.num_row_groups)
        known = known_values({name: constants[name] for name in schema.names if name in constants})
        tail = pa.BufferReader(self._tail)
        file = dataset.ParquetFileFormat().make_fragment(tail, partition_expression=known)
        try:
            possible = {group.id for group in file.subset(condition, schema).row_groups}
        except pa.ArrowInvalid:  # Arithmetic may overflow in this file's types, not the merged.
            return range(self.metadata.num_row_groups)
        texts = self._leaf_indices({field.name for field in schema if compat.is_text(field.type)})
        return {
            index
            for index in range(self.metadata.num_row_groups)
            if index in possible or any(self._lacks_maximum(index, leaf) for leaf in texts)
        }

    def _lacks_maximum(self, index: int, leaf: int) -> bool:
        """Returns whether a chunk of text has statistics with an empty maximum.

        Writers leave out a maximum of over 4 KB, and older pyarrow reports it as empty.
        """
        statistics = self.metadata.row_group(index).column(leaf).statistics
        return statistics is not None and statistics.has_min_max and not statistics.max_raw

    def _has_exact_statistics(self, field: pa.Field) -> bool:
        """Returns whether a column's minimum and maximum can be trusted to rule rows out.

        Statistics leave out NaN, and have no agreed order for INT96 and decimals.
        """
        tests = (pa.types.is_integer, pa.types.is_date, compat.is_text)
        return (
            any(test(field.type) for test in tests)
            and field.name not in self.range_indexes
            and not (self._calendar.has_old_dates and pa.types.is_date(field.type))
            and (
                not self.schema.get_all_field_indices(field.name)
                or self.schema.field(field.name).type == field.type
            )
        )

    def batches(
        self, sections: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        leaves = self._leaf_indices(columns)
        is_remote = isinstance(self.source, RemoteFile)
        # Each column has a buffer, and from an object store each refill is a request.
        budget, most = (256 << 20, 16 << 20) if is_remote else (64 << 20, 1 << 20)
        buffer_size = min(most, max(1 << 16, budget // max(1, len(leaves))))
        fixed = column_types.fixed_size_types(self._stored_schema, columns)
        # pyarrow can write a null in a column of fixed-size lists, but reads it back only if the
        # column is read as ordinary lists.
        types = {name: without_fixed_sizes(data_type) for name, data_type in fixed.items()}
        owners = {leaf: self._owners[leaf] for leaf in leaves}
        if not self._keeps_dictionaries:
            types |= column_types.large_dictionaries(
                self._stored_schema, self.metadata, sections, owners
            )
        encoded = []
        if self._plain_columns is not None:
            free = {leaf: name for leaf, name in owners.items() if name not in self._plain_columns}
            encoded = column_types.quick_dictionaries(
                self._stored_schema, self.metadata, sections, free
            )
        reader = _open(self.source, self._metadata_with(types), buffer_size, encoded).reader
        row_overhead = key_bytes([self._owners[leaf] for leaf in leaves])
        row_overhead += sum(map(column_types.null_bytes, fixed.values()))
        first_rows = [0]
        for index in range(max(sections, default=0) + 1):
            first_rows.append(first_rows[-1] + self.metadata.row_group(index).num_rows)
        self.has_given_rows = True
        for groups in neighbouring_groups(
            RowGroup.of(self.metadata, index, leaves) for index in sections
        ):
            if isinstance(self.source, RemoteFile):
                self.source.prefetch([span for group in groups for span in group.ranges])
            row = first_rows[groups[0].index]
            watch = SkewWatch(self._file, groups[0], self._owners)
            decoded = adaptive_batches(reader, groups, leaves, row_overhead, watch)
            # Batches with fixed-size lists are not joined: their nulls will grow when they get
            # their real types, so a small batch may not stay small.
            for batch in decoded if fixed else _join_small_batches(decoded):
                batch = self._calendar.rebase(batch)
                yield row, self._with_indexes(column_types.as_types(batch, fixed), row, columns)
                row += len(batch)
            if row != first_rows[groups[-1].index + 1]:
                self.refuse_change()
                raise DataError(
                    f"{self.path}: its pages end at row {row}, which its footer contradicts.\n"
                    "The file is damaged. Restore it."
                )

    def _metadata_with(self, types: dict[str, pa.DataType]) -> pq.FileMetaData:
        """Returns metadata that makes pyarrow read these columns as these types."""
        if not types or not (stored := (self.metadata.metadata or {}).get(b"ARROW:schema")):
            return self.metadata
        tail = footer.with_arrow_schema(
            self._tail, stored, column_types.retyped(self._stored_schema, types)
        )
        return _open(pa.BufferReader(tail)).metadata

    def _with_indexes(
        self, batch: pa.RecordBatch, row: int, columns: Collection[str]
    ) -> pa.RecordBatch:
        """Appends the wanted pandas range indexes to a batch that starts at `row`."""
        for name in self.range_indexes.keys() & columns:
            labels = self.range_indexes[name][row : row + len(batch)]
            values = from_numbers(np.arange(labels.start, labels.stop, labels.step, dtype=np.int64))
            schema = batch.schema.append(self.schema.field(name))
            batch = record_batch([*batch.columns, values], schema, len(batch))
        return batch


def _range_indexes(schema: pa.Schema, rows: int) -> dict[str, range]:
    """Returns the file's named `RangeIndex`es, which pandas saves only as metadata."""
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


def _join_small_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for neighbours in cluster_small_batches(batches, lambda batch: batch):
        whole = joined(neighbours)
        yield from neighbours if whole is None else [whole]


def _open(
    source: ArrowInput,
    metadata: pq.FileMetaData | None = None,
    buffer_size: int = 0,
    as_dictionaries: Sequence[int] = (),
) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=metadata,
        buffer_size=buffer_size,
        pre_buffer=False,
        read_dictionary=as_dictionaries,
        # As nanoseconds, Spark's timestamps overflow outside the years 1677 to 2262.
        coerce_int96_timestamp_unit="us",
        **compat.page_checksum_arguments(),
    )


@contextmanager
def open_parquet(
    path: str,
    listed_size: int,
    with_index: bool = True,
    keeps_dictionaries: bool = False,
    plain_columns: Collection[str] | None = None,
) -> Iterator[ParquetFile]:
    """Opens a Parquet file. Inside the block, pyarrow's errors become ours and name the file.

    It does not trust `listed_size`, because the file may have been replaced since it was listed.
    """
    with ExitStack() as stack:
        file = stack.enter_context(storage.open_for_reading(path, listed_size))
        size, parquet = current_size(path, file), None
        try:
            source = stack.enter_context(for_arrow(path, file))
            parquet = ParquetFile(path, source, with_index, keeps_dictionaries, plain_columns)
            yield parquet
        except (Error, MemoryError):
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if parquet:
                parquet.refuse_change()
            elif size != listed_size:
                raise changed_error(path) from None
            raise DataError(f"{path}: {footer.explain(path, file, size, error)}") from None
        if parquet.has_given_rows:
            parquet.refuse_change()
