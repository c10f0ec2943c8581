"""Converts a column of Python scalars of one class to Arrow, refusing any lossy cast."""

import datetime
import decimal
import uuid
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import convert_or_locate
from beam_tfrecord._arrow.casts import cast, parse_decimals, time_array
from beam_tfrecord._arrow.types import is_bytes, is_time

from .values import ValueGroup, as_objects

# Each class gets its widest type, so that later rows fit too. Order matters: a bool is an int.
_INFERRED: list[tuple[type | tuple[type, ...], pa.DataType]] = [
    ((bool, np.bool_), pa.bool_()),
    (np.uint64, pa.uint64()),
    ((datetime.timedelta, np.timedelta64), pa.duration("us")),
    ((int, np.integer), pa.int64()),
    ((float, np.floating), pa.float64()),
    (decimal.Decimal, pa.decimal256(76, 38)),
    ((str, uuid.UUID), pa.large_string()),
    ((bytes, bytearray, memoryview), pa.large_binary()),
    ((datetime.datetime, np.datetime64), pa.timestamp("us", "UTC")),
    (datetime.date, pa.date32()),
    (datetime.time, pa.time64("us")),
]


def natural_type(python_class: type) -> pa.DataType | None:
    """Returns the Arrow type inferred for scalars of this class, or None if it is not a scalar."""
    if hasattr(python_class, "to_utc_datetime"):  # Beam's Timestamp
        return pa.timestamp("us", "UTC")
    return next((found for known, found in _INFERRED if issubclass(python_class, known)), None)


def scalar_array(group: ValueGroup, target: pa.DataType, parses: bool) -> pa.Array:
    """Converts a group's values to an array of the type `target`.

    Text may stand for a number, or a number for a time, only if `parses` is true. Raises BadValue
    for a value that does not fit.
    """
    return convert_or_locate(
        group.held,
        lambda part: _convert(part, group.python_class, target, parses),
        lambda i, _: does_not_fit(group.objects[i], target),
    )


def does_not_fit(value: object, target: pa.DataType) -> str:
    """Returns the error text for a value that the type `target` cannot hold."""
    return (
        f"{repr(value)[:60]} cannot be stored as {target} without loss.\n"
        "Correct the value or the schema."
    )


def _convert(
    values: list[Any] | pa.Array, python_class: type, target: pa.DataType, parses: bool
) -> pa.Array:
    """Does the work of `scalar_array`, but raises errors that do not say which value failed."""
    source, types = natural_type(python_class), pa.types
    if source is None:
        raise TypeError("not a scalar")
    is_number = types.is_decimal(source) or types.is_integer(source) or types.is_floating(source)
    if (
        not parses
        and not is_bytes(target)
        and (is_bytes(source) or is_time(source) != is_time(target))
    ):
        raise TypeError("only a schema can say what this stands for")
    if hasattr(python_class, "asm8"):  # pandas' times, whose nanoseconds Arrow would drop.
        return _numpy_times(list(map(attrgetter("asm8"), values)), target)
    if issubclass(python_class, np.datetime64 | np.timedelta64):
        return _numpy_times(values, target)
    if (
        is_number
        and not is_bytes(target)
        and (types.is_decimal(source) or types.is_decimal(target))
    ):
        text = pa.array(map(str, as_objects(values)), pa.string())
        return cast(
            parse_decimals(text, pa.decimal128(38, 0)) if types.is_integer(target) else text, target
        )
    if not isinstance(values, list):
        return cast(values, target)
    if hasattr(python_class, "to_utc_datetime"):
        values = list(map(attrgetter("micros"), values))
    elif issubclass(python_class, uuid.UUID):
        values = list(map(str, values))
    elif issubclass(python_class, np.floating):
        values = list(map(float, values))
    elif types.is_decimal(source) or (
        types.is_time(source) and any(map(attrgetter("tzinfo"), values))
    ):
        raise TypeError("Arrow has no such cast, and no time with a zone")
    elif source == pa.int64() and target == pa.uint64():
        source = target
    return cast(pa.array(values, source), target)


def _numpy_times(values: list[object], target: pa.DataType) -> pa.Array:
    dtypes = set(map(attrgetter("dtype"), values))
    if len(dtypes) > 1:  # NumPy would take the finest unit for all, and overflow.
        return pa.concat_arrays([_numpy_times([value], target) for value in values])
    return cast(time_array(np.array(values, *dtypes)), target)
