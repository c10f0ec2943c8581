"""Converts a column of Python scalars of one class to Arrow, refusing any cast that loses."""

import datetime
import decimal
import uuid
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import convert_or_locate
from beam_tfrecord._arrow.numeric_text import parse_decimals, parse_floats
from beam_tfrecord._example.leaves import is_bytes, is_time
from beam_tfrecord._example.values import fixed_size, narrow_floats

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


def scalar_array(
    values: list[Any], python_class: type, target: pa.DataType, parses: bool
) -> pa.Array:
    """`values` may hold None too. Only if it `parses` may text be a number, or a number a time."""
    return convert_or_locate(
        values,
        lambda part: _convert(part, python_class, target, parses),
        lambda i, _: does_not_fit(values[i], target),
    )


def does_not_fit(value: object, target: pa.DataType) -> str:
    return (
        f"{repr(value)[:60]} cannot be stored as {target} without loss.\n"
        "Correct the value or the schema."
    )


def _each(convert: Any, values: Sequence[Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in values]


def _convert(values: list[Any], python_class: type, target: pa.DataType, parses: bool) -> pa.Array:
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
        return _numpy_times(_each(attrgetter("asm8"), values), target)
    if issubclass(python_class, np.datetime64 | np.timedelta64):
        return _numpy_times(values, target)
    if (
        is_number
        and not is_bytes(target)
        and (types.is_decimal(source) or types.is_decimal(target))
    ):
        text = pa.array(_each(str, values), pa.string())
        return cast(
            parse_decimals(text, pa.decimal128(38, 0)) if types.is_integer(target) else text, target
        )
    if hasattr(python_class, "to_utc_datetime"):
        values = _each(attrgetter("micros"), values)
    elif issubclass(python_class, uuid.UUID):
        values = _each(str, values)
    elif issubclass(python_class, np.floating):
        values = _each(float, values)
    elif types.is_decimal(source) or (
        types.is_time(source) and any(_each(attrgetter("tzinfo"), values))
    ):
        raise TypeError("Arrow has no such cast, and no time with a zone")
    elif source == pa.int64() and target == pa.uint64():
        source = target
    return cast(pa.array(values, source), target)


def _numpy_times(values: list[Any], target: pa.DataType) -> pa.Array:
    dtypes = {value.dtype for value in values if value is not None}
    if len(dtypes) > 1:  # NumPy would take the finest unit for all, and overflow.
        return pa.concat_arrays([_numpy_times([value], target) for value in values])
    return (
        cast(time_array(np.array(values, *dtypes)), target)
        if dtypes
        else pa.nulls(len(values), target)
    )


def time_array(times: NDArray[Any]) -> pa.Array:
    """Arrow has no unit above the second."""
    is_fine = np.datetime_data(times.dtype)[0].endswith("s")
    return pa.array(times if is_fine else times.astype(f"{times.dtype.char}8[s]"))


def cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Raises ValueError or TypeError where information would be lost, apart from rounding."""
    source, types = array.type, pa.types
    if source == target:
        return array
    try:
        if is_bytes(target):
            if not is_bytes(source):
                raise TypeError("not text")
            if types.is_fixed_size_binary(target):
                return fixed_size(array.cast(pa.large_binary()), target)
            return array.cast(target)
        if compat.is_text(source):
            return _parse(array, target)
        if is_time(source) != is_time(target) and not types.is_integer(source):
            raise TypeError("a time is no number")
        if is_time(target):
            return _cast_time(array, target)
        if is_bytes(source):
            raise TypeError("bytes are no number")
        if types.is_floating(target):
            return narrow_floats(array, target)
        if types.is_decimal(target):
            return parse_decimals(array.cast(pa.string()), target)
        result = array.cast(target)
        if types.is_boolean(target) and not result.cast(source).equals(array):
            raise TypeError("neither 0 nor 1")
    except pa.ArrowNotImplementedError as error:
        raise TypeError(str(error)) from None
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
        ticks = pc.binary_join_element_wise(day, text, separator).cast(
            pa.timestamp(compat.unit_of(target))
        )
        return _cast_time(ticks.view(pa.int64()), target)
    if pa.types.is_floating(target):
        return narrow_floats(parse_floats(text), target)
    return parse_decimals(text, target) if pa.types.is_decimal(target) else text.cast(target)
