"""Questions about Arrow types that `pyarrow.types` does not answer."""

import pyarrow as pa

from . import compat

_BYTES_IDS = {
    item.id
    for item in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.binary(1))
}


def is_bytes(data_type: pa.DataType) -> bool:
    """Returns whether this is any of Arrow's string or binary types."""
    return data_type.id in _BYTES_IDS or compat.is_binary_view(data_type)


def is_time(data_type: pa.DataType) -> bool:
    """Returns whether this is a timestamp, date, time or duration type."""
    return bool(pa.types.is_temporal(data_type) and not pa.types.is_interval(data_type))


def item_type(data_type: pa.DataType) -> pa.DataType | None:
    """Returns the type of a list's items, or None for other types. A map is a list of structs."""
    types = pa.types
    if not types.is_nested(data_type) and not types.is_fixed_size_list(data_type):
        return None
    if types.is_map(data_type):
        return pa.struct(
            [data_type.key_field.with_name("key"), data_type.item_field.with_name("value")]
        )
    if types.is_struct(data_type) or types.is_union(data_type):
        return None
    return None if compat.is_run_end_encoded(data_type) else data_type.value_type


def wrapped_type(data_type: pa.DataType) -> pa.DataType | None:
    """Returns the type inside a dictionary, run-end encoded or extension type, or else None."""
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.storage_type
    if pa.types.is_dictionary(data_type) or compat.is_run_end_encoded(data_type):
        return data_type.value_type
    return None


def cells_of_null(data_type: pa.DataType) -> int:
    """Returns how many cells a null of this type takes.

    Under a null, Arrow still keeps room for a struct's children, and for all of a fixed-size list
    or binary value.
    """
    if (inner := wrapped_type(data_type)) is not None:
        return cells_of_null(inner)
    if pa.types.is_struct(data_type):
        return sum(cells_of_null(child.type) for child in data_type)
    if pa.types.is_fixed_size_list(data_type):
        return int(data_type.list_size) * cells_of_null(data_type.value_type)
    if pa.types.is_fixed_size_binary(data_type):
        return max(1, int(data_type.byte_width) // 8)
    return 1
