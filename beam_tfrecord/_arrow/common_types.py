"""Finds a type that holds the values of two other types, and rebuilds arrays as that type."""

import pyarrow as pa

from . import compat
from .arrays import validity
from .nested import (
    check_list_sizes,
    is_plain_list,
    item_field,
    list_array,
    offsets_and_items,
    struct_array,
)
from .types import is_bytes

_UNITS = ("s", "ms", "us", "ns")
_SIGNED = {16: pa.int16(), 32: pa.int32(), 64: pa.int64()}


def common_field(first: pa.Field, second: pa.Field) -> pa.Field | None:
    """Returns the first field, widened to hold the second's values too, or None if it cannot be."""
    data_type = common_type(first.type, second.type)
    if data_type is None:
        return None
    return first.with_type(data_type).with_nullable(first.nullable or second.nullable)


def with_common_metadata(first: pa.Field, second: pa.Field, kept: bytes = b"") -> pa.Field:
    """Returns the first field with only the metadata that both fields share.

    The key `kept` stays even if they differ in it. Other keys must go: class names that hold for
    only some of a column's rows would mislead.
    """
    ours, theirs = first.metadata or {}, second.metadata or {}
    common = {key: value for key, value in ours.items() if key == kept or theirs.get(key) == value}
    return first.with_metadata(common) if common else first.remove_metadata()


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Returns a type in which the values of both keep their meaning, or None if there is none."""
    types, pair = pa.types, (first, second)
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    if any(map(types.is_dictionary, pair)):
        return _common_dictionary(first, second)
    if all(map(types.is_struct, pair)):
        return _common_struct(first, second)
    if all(map(types.is_map, pair)):
        key = common_field(first.key_field, second.key_field)
        item = common_field(first.item_field, second.item_field)
        return None if key is None or item is None else pa.map_(key, item)
    if all(map(is_plain_list, pair)):
        if (item := common_field(first.value_field, second.value_field)) is None:
            return None
        if any(map(types.is_large_list, pair)):
            return pa.large_list(item)
        sizes = {getattr(each, "list_size", -1) for each in pair}
        return pa.list_(item, sizes.pop() if len(sizes) == 1 else -1)
    return _common_scalar(first, second)


def _common_dictionary(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    encoded = [each for each in (first, second) if pa.types.is_dictionary(each)]
    values = common_type(
        *(each.value_type if each in encoded else each for each in (first, second))
    )
    if values is None or len(encoded) == 1:
        return values
    indices = common_type(first.index_type, second.index_type) or pa.int64()
    return pa.dictionary(indices, values, first.ordered and second.ordered)


def _common_struct(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    ours, theirs = ({field.name: field for field in each} for each in (first, second))
    if len(ours) < len(first) or len(theirs) < len(second):  # A name is repeated.
        return None
    fields = [
        common_field(ours[name], field)
        if name in ours and name in theirs
        else field.with_nullable(True)
        for name, field in (ours | theirs).items()
    ]
    return None if any(field is None for field in fields) else pa.struct(fields)


def _common_scalar(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    types, pair = pa.types, (first, second)
    alike = (types.is_signed_integer, types.is_unsigned_integer, types.is_floating, types.is_date)
    if any(test(first) and test(second) for test in alike):
        return max(pair, key=lambda each: each.bit_width)
    if all(map(types.is_integer, pair)):
        bits = (each.bit_width * (1 + types.is_unsigned_integer(each)) for each in pair)
        return _SIGNED.get(max(bits))
    if all(map(types.is_decimal, pair)):
        scale = max(first.scale, second.scale)
        digits = scale + max(each.precision - each.scale for each in pair)
        return (
            None
            if digits > 76
            else (pa.decimal256 if digits > 38 else pa.decimal128)(digits, scale)
        )
    if all(map(is_bytes, pair)):
        is_large = pa.large_string() in pair or pa.large_binary() in pair
        if all(map(compat.is_text, pair)):
            return pa.large_string() if is_large else pa.string()
        return pa.large_binary() if is_large else pa.binary()
    if any(all(map(test, pair)) for test in (types.is_timestamp, types.is_time, types.is_duration)):
        finer = max(pair, key=lambda each: _UNITS.index(compat.unit_of(each)))
        if not types.is_timestamp(finer) or first.tz == second.tz:
            return finer
        return pa.timestamp(finer.unit, "UTC") if first.tz and second.tz else None
    return None


def widened(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Rebuilds an array as the type `target`. Arrow's own cast lacks most nested cases.

    `target` is a `common_type` of the array's type, or has fixed-size lists where the array was
    read with ordinary lists. Raises ArrowInvalid for a value that does not fit.
    """
    types = pa.types
    if array.type == target:
        return array
    if types.is_null(array.type):
        return pa.nulls(len(array), target)
    if isinstance(target, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(target, widened(array, target.storage_type))
    if types.is_dictionary(target):
        indices = array.indices.cast(target.index_type)
        values = widened(array.dictionary, target.value_type)
        return pa.DictionaryArray.from_arrays(indices, values, ordered=target.ordered)
    if types.is_dictionary(array.type):
        return widened(array.dictionary_decode(), target)
    if types.is_struct(target):
        return _widened_struct(array, target)
    if types.is_map(target) or is_plain_list(target):
        return _widened_list(array, target)
    return array.cast(target)


def _widened_struct(array: pa.Array, target: pa.DataType, by_position: bool = False) -> pa.Array:
    names, wanted = ([field.name for field in each] for each in (array.type, target))
    children = [array.field(index) for index in range(len(names))]
    if names != wanted and not by_position:
        named = dict(zip(names, children, strict=True))
        children = [named.get(name, pa.nulls(len(array))) for name in wanted]
    children = [widened(child, field.type) for child, field in zip(children, target, strict=True)]
    return struct_array(target, len(array), children, validity(array))


def _widened_list(array: pa.Array, target: pa.DataType) -> pa.Array:
    (offsets, items), present = offsets_and_items(array), validity(array)
    check_list_sizes(target, offsets, present)
    wanted = item_field(target).type
    if pa.types.is_map(target):  # Writers differ in the names of a map's key and value.
        return list_array(target, offsets, _widened_struct(items, wanted, True), present)
    return list_array(target, offsets, widened(items, wanted), present)


def without_fixed_sizes(data_type: pa.DataType) -> pa.DataType:
    """Returns the type with an ordinary list in place of each fixed-size one."""

    def relaxed(field: pa.Field) -> pa.Field:
        return field.with_type(without_fixed_sizes(field.type))

    if isinstance(data_type, pa.BaseExtensionType):
        storage = without_fixed_sizes(data_type.storage_type)
        return data_type if storage == data_type.storage_type else storage
    if not data_type.num_fields:
        return data_type
    if pa.types.is_struct(data_type):
        return pa.struct(map(relaxed, data_type))
    if pa.types.is_map(data_type):
        item = relaxed(data_type.item_field)
        return data_type if item == data_type.item_field else pa.map_(data_type.key_field, item)
    if is_plain_list(data_type):
        make = pa.large_list if pa.types.is_large_list(data_type) else pa.list_
        return make(relaxed(data_type.value_field))
    return data_type
