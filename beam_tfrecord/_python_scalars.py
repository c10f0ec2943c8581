"""Converts a column of Python scalars of one class to Arrow, refusing any cast that loses."""

import datetime
import decimal
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import _arrow_compat as compat
from ._arrays import convert_or_locate
from ._leaves import is_bytes, is_time

# The widest of each kind, so that later rows fit too. Order matters: a bool is an int.
_INFERRED: list[tuple[Any, pa.DataType]] = [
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
    if hasattr(python_class, "to_utc_datetime"):  # Beam's Timestamp
        return pa.timestamp("us", "UTC")
    return next((found for known, found in _INFERRED if issubclass(python_class, known)), None)


def scalar_array(values: list[Any], python_class: type, target: pa.DataType) -> pa.Array:
    """`values` may hold None too."""
    return convert_or_locate(
        values,
        lambda part: _convert(part, python_class, target),
        lambda i, _: does_not_fit(values[i], target),
    )


def does_not_fit(value: object, target: pa.DataType) -> str:
    return (
        f"{repr(value)[:60]} cannot be stored as {target} without loss.\n"
        "Correct the value or the schema."
    )


def _each(convert: Any, values: Sequence[Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in values]


def _convert(values: list[Any], python_class: type, target: pa.DataType) -> pa.Array:
    source = natural_type(python_class)
    if source is None:
        raise TypeError("not a scalar")
    if hasattr(python_class, "to_utc_datetime"):
        values = _each(lambda value: value.micros, values)
    elif issubclass(python_class, uuid.UUID):
        values = _each(str, values)
    elif issubclass(python_class, np.datetime64 | np.timedelta64):
        return cast(pa.array(np.array(values, f"{np.dtype(python_class).char}8")), target)
    elif pa.types.is_decimal(target) and (pa.types.is_decimal(source) or source == pa.int64()):
        return pa.array(
            _each(int, values) if issubclass(python_class, np.integer) else values, target
        )
    elif pa.types.is_decimal(source) and pa.types.is_integer(target):
        return pa.array(values, pa.decimal128(38, 0)).cast(target)
    elif pa.types.is_decimal(source) and pa.types.is_floating(target):
        values, source = _each(float, values), pa.float64()
    elif source == pa.int64() and target == pa.uint64():
        source = target
    elif pa.types.is_timestamp(source) and getattr(target, "unit", None) == "ns":
        source = pa.timestamp("ns", "UTC")
    elif issubclass(python_class, np.floating):
        values = _each(float, values)
    return cast(pa.array(values, source), target)


def cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Raises ValueError or TypeError where information would be lost, apart from rounding."""
    source, types = array.type, pa.types
    if source == target:
        return array
    try:
        if is_bytes(target):
            if not is_bytes(source):
                raise TypeError("not text")
            return array.cast(target)
        if compat.is_text(source):
            return _parse(array, target)
        if is_time(source) != is_time(target) and not types.is_integer(source):
            raise TypeError("a time is no number")
        if is_time(target):
            return _cast_time(array, target)
        if types.is_floating(target):
            return _cast_float(array, target)
        if types.is_decimal(target):
            return array.cast(pa.string()).cast(target)
        result = array.cast(target)
        if is_bytes(source) or (types.is_boolean(target) and not result.cast(source).equals(array)):
            raise TypeError("neither 0 nor 1")
    except pa.ArrowNotImplementedError as error:
        raise TypeError(str(error)) from None
    return result


def _cast_float(array: pa.Array, target: pa.DataType) -> pa.Array:
    if is_bytes(array.type):
        raise TypeError("bytes are no number")
    wide = array.cast(pa.float64())
    result = wide.cast(target, safe=False)
    if target != pa.float64():
        infinite = pc.is_inf(result if target == pa.float32() else result.cast(pa.float32()))
        if pc.any(pc.and_(infinite, pc.is_finite(wide))).as_py():
            raise ValueError("too large")
    return result


def _cast_time(array: pa.Array, target: pa.DataType) -> pa.Array:
    if pa.types.is_integer(array.type):
        return array.cast(pa.int32() if target.bit_width == 32 else pa.int64()).view(target)
    result = array.cast(target)
    if not result.cast(array.type).equals(array):  # Arrow drops the time of day silently.
        raise ValueError("not a whole date")
    return result


def _parse(text: pa.Array, target: pa.DataType) -> pa.Array:
    """Text, as CSV and BigQuery's JSON exports give it. An empty cell is a null."""
    text = pc.utf8_trim_whitespace(text)
    text = pc.if_else(pc.equal(pc.binary_length(text), 0), pa.scalar(None, text.type), text)
    if pa.types.is_timestamp(target):
        text = pc.replace_substring_regex(text, " ?UTC$", "Z")
        zoned = pc.match_substring_regex(text, r"[T ]\d\d.*(Z|[+-]\d\d(:?\d\d)?)$")
        nothing = pa.scalar(None, text.type)
        aware = pc.if_else(zoned, text, nothing).cast(pa.timestamp(target.unit, "UTC"))
        naive = pc.if_else(zoned, nothing, text).cast(pa.timestamp(target.unit))
        return pc.coalesce(aware.view(target), naive.view(target))
    if pa.types.is_date(target):
        return _cast_time(text.cast(pa.timestamp("us")), target)
    if pa.types.is_time(target):
        day, separator = (pa.scalar(item, text.type) for item in ("1970-01-01", "T"))
        ticks = pc.binary_join_element_wise(day, text, separator).cast(pa.timestamp(target.unit))
        return _cast_time(ticks.view(pa.int64()), target)
    if pa.types.is_floating(target):
        return _cast_float(text.cast(pa.float64()), target)
    return text.cast(target)
