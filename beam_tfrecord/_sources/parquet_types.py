"""Finds the Parquet columns that pyarrow does not read as their writer meant them."""

import logging
from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from beam_tfrecord._arrow.arrays import numbers, record_batch
from beam_tfrecord._arrow.nested import flat_parts
from beam_tfrecord._arrow.widening import widened, without_fixed_sizes
from beam_tfrecord._example.mapping import NANOSECONDS

from .parquet_batches import LARGE_BYTES

_LOG = logging.getLogger("beam_tfrecord")
_FIRST_GREGORIAN_DAY = -141_427  # 1582-10-15
# 1900-01-01. Before then, the two calendars also differ in their time zones' offsets.
_FIRST_AGREED_SECOND = -2_208_988_800


def with_fixed_sizes(schema: pa.Schema, columns: Collection[str]) -> dict[str, pa.DataType]:
    """Returns the types of those of the columns that have a fixed-size list in them."""
    return {
        name: data_type
        for name, data_type in zip(schema.names, schema.types, strict=True)
        if name in columns and without_fixed_sizes(data_type) != data_type
    }


def large_dictionaries(
    schema: pa.Schema, metadata: pq.FileMetaData, groups: Sequence[int], owners: Mapping[int, str]
) -> dict[str, pa.DataType]:
    """Returns the plain types of the columns whose dictionary is too large to repeat.

    pyarrow copies a dictionary into every batch. `owners` has the column of each leaf to read.
    """
    plain = {
        name: data_type.value_type
        for name, data_type in zip(schema.names, schema.types, strict=True)
        if pa.types.is_dictionary(data_type)
    }
    return {
        name: plain[name]
        for leaf, name in owners.items()
        if name in plain
        for group in map(metadata.row_group, groups)
        if group.column(leaf).total_uncompressed_size > LARGE_BYTES
    }


def null_bytes(data_type: pa.DataType) -> int:
    """Returns what a null of this type takes in memory. In the file it takes nothing."""
    null = pa.nulls(1, getattr(data_type, "storage_type", data_type))
    return sum(buffer.size for buffer in null.buffers() if buffer is not None)


def retyped(schema: pa.Schema, types: dict[str, pa.DataType]) -> pa.Schema:
    return pa.schema(field.with_type(types.get(field.name, field.type)) for field in schema)


def as_types(batch: pa.RecordBatch, types: dict[str, pa.DataType]) -> pa.RecordBatch:
    if not types:
        return batch
    schema = retyped(batch.schema, types)
    return record_batch(list(map(widened, batch.columns, schema.types)), schema, len(batch))


class CalendarWatch:
    """Warns once for each column of a file with old dates that Spark wrote as Julian ones."""

    def __init__(self, path: str, metadata: Mapping[bytes, bytes]) -> None:
        self._path = path
        version = metadata.get(b"org.apache.spark.version", b"")
        self._has_old_dates = b"org.apache.spark.legacyDateTime" in metadata or version.startswith(
            (b"1.", b"2.")
        )
        # INT96, Spark's usual timestamp, changed calendars a release later.
        self._has_old_times = (
            self._has_old_dates
            or b"org.apache.spark.legacyINT96" in metadata
            or version.startswith(b"3.0.")
        )
        self._warned_of: set[str] = set()

    def check(self, batch: pa.RecordBatch) -> None:
        if not self._has_old_times:
            return
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if name not in self._warned_of and any(map(self._is_affected, flat_parts(column))):
                self._warned_of.add(name)
                _LOG.warning(
                    '%s: column "%s" has dates before 1582-10-15 or timestamps before 1900, and '
                    "Spark wrote the file in its legacy calendar. They are read as stored, and may "
                    "be days from what Spark shows. To mend that, write the file again with "
                    "spark.sql.parquet.datetimeRebaseModeInWrite and int96RebaseModeInWrite set to "
                    "CORRECTED.",
                    self._path,
                    name,
                )

    def _is_affected(self, array: pa.Array) -> bool:
        if pa.types.is_timestamp(array.type):
            limit = _FIRST_AGREED_SECOND * NANOSECONDS["s"] // NANOSECONDS[array.type.unit]
        elif pa.types.is_date32(array.type) and self._has_old_dates:
            limit = _FIRST_GREGORIAN_DAY
        else:
            return False
        return bool((numbers(array.drop_null()) < limit).any())
