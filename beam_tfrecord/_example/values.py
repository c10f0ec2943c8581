"""Converts flat Arrow arrays to the three kinds of feature value, and back."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import (
    Indices,
    Mask,
    convert_or_locate,
    from_byte_strings,
    from_numbers,
    numbers,
    refuse_first,
    validity,
    view,
)
from beam_tfrecord._arrow.casts import (
    as_large_binary,
    cast_bytes,
    fixed_size,
    narrow_floats,
    parse_decimals,
    parse_floats,
    parse_integers,
)
from beam_tfrecord._arrow.types import is_bytes, is_time
from beam_tfrecord._errors import DataError

from .features import Kind
from .mapping import NANOSECONDS, ColumnMapping
from .rounding import is_small, tally_lost_digits

_MAX_INT64 = 2**63 - 1
_MILLISECONDS_PER_DAY = 86_400_000
_KEEP_AS_TEXT = 'Cast the column to "bytes" (cast, --cast) to keep it exactly.'


def zeros(kind: Kind, count: int) -> pa.Array:
    """Returns `count` values of a kind: zeros, empty byte strings or, for no kind, nulls."""
    if kind is Kind.NONE:
        return pa.nulls(count)
    if kind is Kind.BYTES:
        return from_byte_strings(np.zeros(count + 1, np.int64), b"")
    return from_numbers(np.zeros(count, np.int64 if kind is Kind.INT64 else np.float32))


def to_values(
    array: pa.Array,
    valid: Mask | None,
    kind: Kind,
    mapping: ColumnMapping,
    on_narrowing: Callable[[NDArray[np.number], NDArray[np.float32]], None] | None = None,
) -> pa.Array:
    """Converts a flat array to the values of a kind. Raises BadValue if a value does not fit.

    Items that are not `valid` become arbitrary. Strings must be large_binary already.

    If numbers are converted to float32, `on_narrowing` is called with them before and after.
    Passing it also turns on the tally of whole numbers that get rounded.
    """
    if array.type == kind.arrow_type:
        return array
    if pa.types.is_null(array.type):
        return zeros(kind, len(array))
    if pa.types.is_large_binary(array.type):
        array = _parse_numbers(array, valid, pa.int64() if kind is Kind.INT64 else pa.float64())
    elif is_time(array.type):
        ticks = _tick_nanoseconds(array.type, mapping.time_unit)
        array = from_numbers(_rescale(numbers(array), valid, *ticks))
    elif pa.types.is_boolean(array.type):
        array = array.cast(pa.int8())
    elif pa.types.is_float16(array.type):
        array = from_numbers(numbers(array).astype(np.float32))

    if kind is Kind.BYTES:
        return as_large_binary(_to_text(array))
    if pa.types.is_decimal(array.type):
        values = (
            _decimals_to_int64(array, valid) if kind is Kind.INT64 else _decimals_to_float64(array)
        )
    else:
        values = numbers(array)
    if kind is Kind.INT64:
        return from_numbers(_to_int64(values, valid, keep_bits=mapping.uint64 == "bits"))
    narrow = _to_float32(values, valid, tallies=on_narrowing is not None)
    if on_narrowing:
        on_narrowing(values, narrow)
    return from_numbers(narrow)


def _to_int64(values: NDArray[np.number], valid: Mask | None, keep_bits: bool) -> Indices:
    if values.dtype == np.uint64 and not keep_bits:
        refuse_first(
            values.view(np.int64) < 0,
            valid,
            lambda i: (
                f"{values[i]} is too large for int64.\n"
                'Pass uint64="bits" (--uint64 bits) to keep its bits, as a negative number.'
            ),
        )
    with np.errstate(invalid="ignore"):
        if values.dtype.kind == "f":
            whole = (values == np.trunc(values)) & (values >= -(2.0**63)) & (values < 2.0**63)
            refuse_first(~whole, valid, lambda i: f"{values[i]} is not an int64.\n{_KEEP_AS_TEXT}")
        return values.astype(np.int64, copy=False)


def _to_float32(
    values: NDArray[np.number], valid: Mask | None, tallies: bool
) -> NDArray[np.float32]:
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(np.float32, copy=False)
        if is_small(narrow):
            return narrow
    if values.dtype == np.float64 and (infinite := np.isinf(narrow)).any():
        refuse_first(
            infinite & np.isfinite(values),
            valid,
            lambda i: f"{values[i]} is too large for float32.\n{_KEEP_AS_TEXT}",
        )
    if tallies:
        tally_lost_digits(values, narrow, valid)
    return narrow


def _to_text(array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.large_string())
    except pa.ArrowNotImplementedError:
        raise DataError(
            f"pyarrow {pa.__version__} cannot cast {array.type} to bytes. Upgrade pyarrow."
        ) from None


def _parse_numbers(array: pa.Array, valid: Mask | None, target: pa.DataType) -> pa.Array:
    if valid is not None:
        array = pc.if_else(from_numbers(valid), array, pa.scalar(None, array.type))
    return convert_or_locate(
        array,
        lambda part: _parse(part.cast(pa.large_string()), target),
        lambda i, _: (
            f"{array[i].as_py()[:60]!r} cannot be read as {target}.\n"
            "Correct the value, or drop the column's cast."
        ),
    )


def _parse(text: pa.Array, target: pa.DataType) -> pa.Array:
    if pa.types.is_decimal(target):
        return parse_decimals(text, target)
    if pa.types.is_integer(target):
        return parse_integers(text, target)
    return parse_floats(text) if pa.types.is_floating(target) else text.cast(target)


def _tick_nanoseconds(data_type: pa.DataType, unit: str) -> tuple[int, int]:
    """Returns the length of a tick in the Arrow type, and in the feature.

    Both are in nanoseconds, except for dates, whose lengths are in the Arrow type's own ticks.
    """
    if pa.types.is_date(data_type):
        return (1, _MILLISECONDS_PER_DAY if pa.types.is_date64(data_type) else 1)
    return NANOSECONDS[compat.unit_of(data_type)], NANOSECONDS[unit]


def _rescale(ticks: NDArray[np.number], valid: Mask | None, old: int, new: int) -> Indices:
    """Converts ticks of length `old` to ticks of length `new`, rounding down."""
    wide: Indices = ticks.astype(np.int64, copy=False)
    if old <= new:
        return wide if old == new else wide // (new // old)
    limit = _MAX_INT64 // (old // new)
    refuse_first(
        (wide > limit) | (wide < -limit),
        valid,
        lambda i: (
            f"the time {wide[i]} overflows int64 in the finer unit.\n"
            "Use a coarser unit (time_unit, --time-unit)."
        ),
    )
    return wide * (old // new)


def _decimal_words(array: pa.Array) -> Indices:
    """Returns each decimal's unscaled value as a row of 64-bit words, the lowest first."""
    width = array.type.byte_width
    if width <= 8:
        return view(array, f"i{width}").astype(np.int64).reshape(-1, 1)
    return view(array, f"V{width}").view(np.int64).reshape(-1, width // 8)


def _decimals_to_int64(array: pa.Array, valid: Mask | None) -> Indices:
    def reason(index: int, _cause: str = "") -> str:
        return f"{array[index]} is not an int64.\n{_KEEP_AS_TEXT}"

    whole = array
    if array.type.scale:
        if valid is not None:
            whole = pc.if_else(from_numbers(valid), array, pa.scalar(None, array.type))
        whole = convert_or_locate(whole, lambda part: part.cast(pa.decimal256(76, 0)), reason)
    words = _decimal_words(whole)
    refuse_first(np.any(words[:, 1:] != words[:, :1] >> 63, axis=1), valid, reason)
    return words[:, 0]


def _decimals_to_float64(array: pa.Array) -> NDArray[np.float64]:
    """Returns the decimals as floats.

    Arrow's cast is avoided because its rounding differs between versions. That would change a
    record's bytes, and so the split that it is hashed to.
    """
    words = _decimal_words(array)
    negative = words[:, -1] < 0
    # Flipping a negative number's bits gives its magnitude minus one. All words are then
    # positive, so none cancels another in the sum.
    magnitude = np.where(negative[:, None], ~words, words).view(np.uint64)
    total = negative.astype(np.float64)
    for position in range(words.shape[1]):
        total += magnitude[:, position] * 2.0 ** (64 * position)
    scaled: NDArray[np.float64] = np.where(negative, -total, total) / 10.0**array.type.scale
    return scaled


def from_values(values: pa.Array, target: pa.DataType, mapping: ColumnMapping) -> pa.Array:
    """Converts a feature's values to the Arrow type `target`, undoing `to_values`.

    Nulls stay nulls. Raises BadValue for a value that does not fit.
    """
    if values.type == target:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    return convert_or_locate(
        values,
        lambda part: _restore(part, target, mapping),
        lambda i, _: (
            f"{repr(values[i].as_py())[:60]} does not fit {target}.\n"
            + (
                "Read it as binary."
                if compat.is_text(target)
                else "Use a wider type in the schema."
            )
        ),
    )


def _restore(values: pa.Array, target: pa.DataType, mapping: ColumnMapping) -> pa.Array:
    """Does the work of `from_values`, but raises errors that do not say which value failed."""
    types = pa.types
    if is_bytes(target):
        if not types.is_large_binary(values.type):
            values = values.cast(pa.large_string())
        if types.is_fixed_size_binary(target):
            return fixed_size(values, target)
        if types.is_large_binary(values.type):
            return cast_bytes(values, target)
        return values.cast(target)
    if types.is_large_binary(values.type):
        is_exact = types.is_decimal(target) or types.is_floating(target) or target == pa.uint64()
        values = _parse(values.cast(pa.large_string()), target if is_exact else pa.int64())
        if values.type == target:
            return values

    if is_time(target):
        return _restore_time(values.cast(pa.int64()), target, mapping.time_unit)
    if types.is_boolean(target):
        if pc.any(pc.and_(pc.not_equal(values, 0), pc.not_equal(values, 1))).as_py():
            raise ValueError("neither 0 nor 1")
    elif types.is_uint64(target) and types.is_int64(values.type) and mapping.uint64 == "bits":
        return values.view(target)
    elif types.is_decimal(target):
        if types.is_floating(values.type):
            return values.cast(pa.float64()).cast(target)
        values = values.cast(pa.decimal256(19, 0))
    return narrow_floats(values, target) if types.is_floating(target) else values.cast(target)


def _restore_time(values: pa.Array, target: pa.DataType, unit: str) -> pa.Array:
    valid = validity(values)
    arrow_tick, feature_tick = _tick_nanoseconds(target, unit)
    if (numbers(values.drop_null()) % max(1, arrow_tick // feature_tick)).any():
        raise ValueError("finer than the unit")
    ticks = from_numbers(_rescale(numbers(values), valid, feature_tick, arrow_tick))
    if valid is not None:
        ticks = pc.if_else(from_numbers(valid), ticks, pa.scalar(None, pa.int64()))
    return ticks.cast(pa.int32() if target.bit_width == 32 else pa.int64()).view(target)
