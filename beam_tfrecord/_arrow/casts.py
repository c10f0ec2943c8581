"""Casts that Arrow lacks, or that it would make with a silent loss."""

import string
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from . import compat
from .arrays import (
    byte_strings,
    convert_or_locate,
    from_byte_strings,
    numbers,
    offsets_of,
    validity,
    view,
    widen,
)
from .compat import text_to_decimal
from .nested import (
    check_list_sizes,
    is_plain_list,
    item_field,
    list_array,
    offsets_and_items,
    spread,
    struct_array,
    tensor_array,
    tensor_order,
    unwrapped,
    wrap,
)
from .schemas import BASE64_TEXT
from .types import is_bytes, is_time, item_type, wrapped_type

_MAX_DIGITS = 76  # of a decimal256
_BASE64 = r"^[A-Za-z0-9+/]*={0,2}$"
_BASE64_BITS = np.zeros(256, np.uint8)
_BASE64_BITS[
    list(f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/".encode())
] = range(64)
_DECIMAL = (
    r"^[+-]?0*(?P<whole>[0-9]*)\.?(?P<fraction>[0-9]*)(?:[eE]\+?(?P<exponent>-?[0-9]{1,3}))?$"
)


def cast_bytes(values: pa.LargeBinaryArray, target: pa.DataType) -> pa.Array:
    """Casts to a string or binary type of varying size. Raises ArrowInvalid as Arrow does."""
    if compat.is_text(target):
        offsets, data = byte_strings(values)
        # Arrow checks UTF-8 value by value, which is slow if they are short. ASCII needs no check.
        is_ascii = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]].max(initial=0) < 0x80
        values = values.view(pa.large_string()) if is_ascii else values.cast(pa.large_string())
    return values.cast(target)


def as_large_binary(array: pa.Array) -> pa.LargeBinaryArray:
    """Returns any string or binary array as large_binary.

    Nulls may be lost, so the caller must take them from the original array.
    """
    if compat.is_binary_view(array.type):
        return array.view(pa.binary_view()).cast(pa.large_binary())
    if pa.types.is_fixed_size_binary(array.type):
        positions = np.arange(array.offset, array.offset + len(array) + 1, dtype=np.int64)
        offsets = positions * array.type.byte_width
    else:
        is_large = array.type in (pa.large_binary(), pa.large_string())
        offsets = view(array, np.int64 if is_large else np.int32, extra=1)
    return from_byte_strings(widen(offsets), array.buffers()[-1] or b"")


def narrow_floats(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Rounds numbers to a float type. Raises ValueError if a finite number becomes infinite."""
    wide = values.cast(pa.float64())
    narrow = wide.cast(target, safe=False)
    if pc.any(pc.and_(pc.is_inf(narrow.cast(pa.float64())), pc.is_finite(wide))).as_py():
        raise ValueError("too large")
    return narrow


def fixed_size(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Casts large_binary values to fixed-size binary. Raises ValueError for a wrong length.

    pyarrow 10 has no such cast.
    """
    offsets, data = byte_strings(values.drop_null())
    if (np.diff(offsets) != target.byte_width).any():
        raise ValueError("a wrong length")
    dense = pa.Array.from_buffers(target, len(offsets) - 1, [None, data[offsets[0] :]])
    valid = validity(values)
    return dense if valid is None else spread(dense, valid)


def time_array(times: NDArray[np.datetime64 | np.timedelta64]) -> pa.Array:
    """Returns NumPy datetimes or timedeltas as an Arrow array.

    Units longer than a second become seconds, because Arrow has no such units.
    """
    is_fine = np.datetime_data(times.dtype)[0].endswith("s")
    return pa.array(times if is_fine else times.astype(f"{times.dtype.char}8[s]"))


def cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Casts a flat array to another type, parsing text if the target is not text or bytes.

    Raises ValueError or TypeError where information would be lost, apart from rounding.
    """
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


def cast_exported(array: pa.Array, field: pa.Field) -> pa.Array:
    """Casts as `cast` does, but decodes the text in a BigQuery BYTES field as base64."""
    is_base64 = field.metadata == BASE64_TEXT and compat.is_text(array.type)
    return from_base64(array) if is_base64 else cast(array, field.type)


def cast_nested(
    array: pa.Array,
    field: pa.Field,
    cast_flat: Callable[[pa.Array, pa.Field], pa.Array],
    parent_nulls: int = 0,
) -> pa.Array:
    """Casts an array of any nesting to a field. `cast_flat` casts the innermost values.

    Raises ValueError or TypeError if the values do not fit. A struct's absent parts become null.
    `parent_nulls` is the number of nulls in the enclosing struct, which a field may have even if it
    is not nullable.
    """
    source, target, types = array.type, field.type, pa.types

    def as_type(values: pa.Array, inner: pa.DataType) -> pa.Array:
        return cast_nested(values, field.with_type(inner).with_nullable(True), cast_flat)

    if source == target:
        result = array
    elif array.null_count == len(array):
        result = pa.nulls(len(array), target)
    elif compat.is_tensor(source) and tensor_order(source) is not None:
        raise TypeError("its values are not in row-major order")
    elif wrapped_type(source) is not None:
        result = as_type(unwrapped(array), target)
    elif compat.is_tensor(target):
        lists = as_type(array, target.storage_type)
        result = tensor_array(target, *offsets_and_items(lists), validity(lists))
    elif (inner := wrapped_type(target)) is not None:
        result = wrap(as_type(array, inner), target)
    elif types.is_struct(source) and types.is_struct(target):
        given = dict(zip((child.name for child in source), array.flatten(), strict=True))
        if unknown := given.keys() - {child.name for child in target}:
            raise ValueError(f'its part "{min(unknown)}" is not in the schema')
        nulls, absent = array.null_count, pa.nulls(len(array))
        parts = [
            cast_nested(given.get(child.name, absent), child, cast_flat, nulls) for child in target
        ]
        result = struct_array(target, len(array), parts, validity(array))
    elif (is_plain_list(source) or types.is_map(source)) and item_type(target) is not None:
        offsets, items = offsets_and_items(array)
        check_list_sizes(target, offsets, validity(array))
        items = cast_nested(
            items, item_field(target).with_metadata(field.metadata or {}), cast_flat
        )
        result = list_array(target, offsets, items, validity(array))
    elif source.num_fields or target.num_fields:
        raise TypeError(f"it is {source}")
    else:
        result = cast_flat(array, field)
    if not field.nullable and result.null_count > parent_nulls:
        raise ValueError("the schema requires a value")
    return result


def _cast_time(array: pa.Array, target: pa.DataType) -> pa.Array:
    if pa.types.is_integer(array.type):
        return array.cast(pa.int32() if target.bit_width == 32 else pa.int64()).view(target)
    result = array.cast(target)
    if not result.cast(array.type).equals(array):  # Arrow drops the time of day silently.
        raise ValueError("not a whole date")
    return result


def _parse(text: pa.Array, target: pa.DataType) -> pa.Array:
    """Parses text in the forms that CSV and BigQuery's JSON exports use. Blank text is a null."""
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
    if pa.types.is_integer(target):
        with suppress(pa.ArrowInvalid):
            return parse_integers(text, target)
        # Text such as 5.0 or 1e3 is parsed as a decimal, because a float would round long numbers.
        return parse_decimals(text, pa.decimal128(20)).cast(target)
    return parse_decimals(text, target) if pa.types.is_decimal(target) else text.cast(target)


def parse_integers(text: pa.Array, target: pa.DataType) -> pa.Array:
    """Parses text as integers. Raises ArrowInvalid for any other text.

    Hexadecimal numbers are refused too, because Arrow would let them wrap around.
    """
    offsets, data = byte_strings(as_large_binary(text))
    # This quick test also sees the arbitrary bytes under nulls, so an exact test follows it.
    has_letters = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]].max(initial=0) > ord("9")
    if has_letters and pc.any(pc.match_substring(text, "x", ignore_case=True)).as_py():
        raise pa.ArrowInvalid("not a whole number")
    return text.cast(target)


def parse_floats(text: pa.Array) -> pa.Array:
    """Parses text as float64. Raises ValueError if a finite number would become infinite."""
    values = text.cast(pa.float64())
    spelt_out = pc.match_substring(text, "inf", ignore_case=True)
    if pc.any(pc.and_not(pc.is_inf(values), spelt_out)).as_py():
        raise ValueError("too large")
    return values


def parse_decimals(text: pa.Array, target: pa.DataType) -> pa.Array:
    """Parses text as decimals. Raises ValueError for a value that does not fit `target`.

    The digits are counted first, because Arrow's cast wraps around when it has no room for them,
    and crashes on a large exponent.
    """
    parts = pc.extract_regex(text.drop_null().cast(pa.string()), _DECIMAL)
    if parts.null_count:
        raise ValueError("not a decimal")
    if len(parts):
        whole, fraction = (numbers(pc.binary_length(parts.field(index))) for index in (0, 1))
        exponent = numbers(
            pc.if_else(pc.equal(parts.field(2), ""), "0", parts.field(2)).cast(pa.int32())
        )
        needed = (
            whole + fraction,
            whole + exponent + max(0, target.scale),
            fraction - exponent - min(0, target.scale),
        )
        if max(digits.max() for digits in needed) > _MAX_DIGITS:
            raise ValueError("too many digits")
    return text_to_decimal(text, pa.decimal256(_MAX_DIGITS, target.scale)).cast(target)


def from_base64(text: pa.Array) -> pa.Array:
    """Returns the bytes that each string encodes. Raises ValueError if any is not base64."""
    valid, present = validity(text), text.drop_null().cast(pa.large_string())
    offsets, data = byte_strings(as_large_binary(present))
    lengths = np.diff(offsets)
    if (lengths % 4).any() or not pc.all(
        pc.match_substring_regex(present, _BASE64), min_count=0
    ).as_py():
        raise ValueError("text in a BYTES field must be base64")
    # Every string is whole groups of four letters, so all can be decoded as one.
    letters = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]].reshape(-1, 4)
    bits = _BASE64_BITS[letters]
    decoded = bits[:, :3] << np.array([2, 4, 6], np.uint8) | bits[:, 1:] >> np.array(
        [4, 2, 0], np.uint8
    )
    is_data = letters[:, 1:] != ord("=")
    ends = offsets_of(is_data.sum(axis=1))[(offsets - offsets[0]) // 4]
    values = from_byte_strings(ends, decoded[is_data])
    return (values if valid is None else spread(values, valid)).cast(pa.binary())


def decoded_base64(text: pa.Array) -> pa.Array:
    """Decodes as `from_base64` does, but raises BadValue, which says which string is bad."""
    return convert_or_locate(
        text,
        from_base64,
        lambda index, cause: (
            f"{text[index].as_buffer()[:60].to_pybytes().decode(errors='replace')!r}: {cause}.\n"
            "For plain text, make the field a STRING."
        ),
    )
