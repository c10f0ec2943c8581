"""Converts old dates from Spark 2 and Hive, which used the Julian calendar before 1582-10-15."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import Indices, bitmap, numbers, record_batch, validity
from beam_tfrecord._arrow.nested import flat_parts, with_flat_parts
from beam_tfrecord._errors import DataError
from beam_tfrecord._example.mapping import NANOSECONDS

_FIRST_GREGORIAN_DAY = -141_427  # 1582-10-15
# 1900-01-01. Before then, the two calendars also differ in their time zones' offsets.
_FIRST_AGREED_DAY = -25_567
_DAY_NANOSECONDS = 86_400 * 10**9
_FIRST_JULIAN_MARCH = -719_470  # 0000-03-01
_UTC = (b"UTC", b"GMT", b"Etc/UTC", b"Z", b"+00:00")
_REWRITE = (
    "Write the file again with spark.sql.parquet.datetimeRebaseModeInWrite and "
    "int96RebaseModeInWrite set to CORRECTED, or leave the column out (exclude, --exclude)."
)


@dataclass(frozen=True)
class SparkCalendar:
    """Gives a Parquet file's old dates and times the values that Spark shows for them."""

    path: str
    has_old_dates: bool
    has_old_times: bool
    is_utc: bool

    @classmethod
    def of(cls, path: str, metadata: Mapping[bytes, bytes]) -> "SparkCalendar":
        version = metadata.get(b"org.apache.spark.version", b"")
        dates = b"org.apache.spark.legacyDateTime" in metadata or version.startswith((b"1.", b"2."))
        # INT96, Spark's usual timestamp, changed calendars a release later.
        times = dates or b"org.apache.spark.legacyINT96" in metadata or version.startswith(b"3.0.")
        return cls(path, dates, times, metadata.get(b"org.apache.spark.timeZone") in _UTC)

    def rebase(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Returns the batch with its old dates and times in Arrow's calendar, the Gregorian."""
        if not self.has_old_times:
            return batch
        columns = [
            with_flat_parts(column, self._rebaser(name))
            if any(map(self._is_affected, flat_parts(column)))
            else column
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
        ]
        return record_batch(columns, batch.schema, len(batch))

    def _is_affected(self, array: pa.Array) -> bool:
        if pa.types.is_timestamp(array.type):
            return is_before(array, _FIRST_AGREED_DAY)
        return self.has_old_dates and pa.types.is_date32(array.type) and is_julian(array)

    def _rebaser(self, name: str) -> Callable[[pa.Array], pa.Array]:
        def rebase_array(array: pa.Array) -> pa.Array:
            if not self._is_affected(array):
                return array
            # A timestamp's correction depends on its writer's time zone, and only UTC is handled.
            # And if only INT96 is in the old calendar, a file's other timestamps must not move, but
            # Arrow's type does not tell the two kinds apart.
            if pa.types.is_timestamp(array.type) and not (self.is_utc and self.has_old_dates):
                raise DataError(
                    f'{self.path}: column "{name}" has times before 1900 in Spark\'s legacy '
                    f"calendar, which may be days from what Spark shows.\n{_REWRITE}"
                )
            ticks = numbers(array)
            days = ticks // _day_ticks(array.type)
            moved = ticks + (_as_gregorian(days.astype(np.int64)) - days) * _day_ticks(array.type)
            valid = validity(array)
            buffers = [
                None if valid is None else bitmap(valid),
                pa.py_buffer(moved.astype(ticks.dtype)),
            ]
            return pa.Array.from_buffers(array.type, len(array), buffers)

        return rebase_array


def _day_ticks(data_type: pa.DataType) -> int:
    return 1 if pa.types.is_date32(data_type) else _DAY_NANOSECONDS // NANOSECONDS[data_type.unit]


def is_before(array: pa.Array, day: int) -> bool:
    """Returns whether any date or timestamp is before a day, counted from 1970-01-01."""
    return int(numbers(array.drop_null()).min(initial=0)) < day * _day_ticks(array.type)


def is_julian(array: pa.Array) -> bool:
    """Returns whether any date or timestamp is from before the Gregorian calendar began."""
    return is_before(array, _FIRST_GREGORIAN_DAY)


def _as_gregorian(days: Indices) -> Indices:
    """Renumbers days so that each keeps its Julian year, month and day as a Gregorian date.

    The calendars differ only in the leap days of centuries. As in Spark, a leap day that the
    Gregorian calendar lacks becomes March 1.
    """
    years = (4 * (days - _FIRST_JULIAN_MARCH) + 3) // 1461  # Years start in March here.
    shift = 2 - years // 100 + years // 400
    return np.where(days < _FIRST_GREGORIAN_DAY, days + shift, days)
