"""Takes Arrow's nested and encoded arrays apart, and builds them from their parts."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._errors import DataError, first_line

from . import compat
from .arrays import (
    Indices,
    Mask,
    bitmap,
    byte_strings,
    from_numbers,
    numbers,
    offsets_of,
    validity,
    view,
    widen,
)
from .types import wrapped_type

_PLAIN_NUMBERS = (pa.int64(), pa.float32(), pa.float64())
_LARGE_BYTES = (pa.large_binary(), pa.large_string())


def is_plain_list(data_type: pa.DataType) -> bool:
    """Returns whether this is a list type whose items lie in order: neither a view nor a map."""
    types = pa.types
    return bool(
        types.is_list(data_type)
        or types.is_large_list(data_type)
        or types.is_fixed_size_list(data_type)
    )


def offsets_and_items(array: pa.Array) -> tuple[Indices, pa.Array]:
    """Returns the offsets, from 0, of any lists or maps, and the items in them."""
    if compat.is_list_view(array.type):
        return offsets_of(numbers(array.value_lengths().fill_null(0))), array.flatten()
    if pa.types.is_fixed_size_list(array.type):
        present = validity(array)
        counts = np.ones(len(array), np.int64) if present is None else present
        return offsets_of(counts) * array.type.list_size, array.flatten()
    offsets = view(array, np.int64 if compat.is_large_list(array.type) else np.int32, extra=1)
    return widen(offsets - offsets[0]), array.values[int(offsets[0]) : int(offsets[-1])]


def flat_parts(array: pa.Array) -> list[pa.Array]:
    """Returns the innermost arrays of an array's lists, maps, structs and extension types."""
    data_type = array.type
    if isinstance(data_type, pa.BaseExtensionType):
        inner = [array.storage]
    elif not data_type.num_fields:
        return [array]
    elif pa.types.is_struct(data_type):
        inner = [array.field(index) for index in range(data_type.num_fields)]
    elif pa.types.is_map(data_type) or is_plain_list(data_type):
        inner = [offsets_and_items(array)[1]]
    elif compat.is_list_view(data_type):
        inner = [array.flatten()]
    else:
        return [array]
    return [part for each in inner for part in flat_parts(each)]


def cannot_build(name: str, data_type: pa.DataType, error: Exception) -> DataError:
    """Returns the error to raise when Arrow fails to build a column of this type."""
    return DataError(
        f'column "{name}" cannot be built as {data_type}: {first_line(error)}.\n'
        "Use a plain or larger type in the schema."
    )


def spread(dense: pa.Array, present: Mask, positions: Indices | None = None) -> pa.Array:
    """Returns the items of `dense` where `present` is true, with nulls everywhere else.

    A caller that has the `offsets_of(present)` may pass them as `positions`.
    """
    if len(dense) == 0:
        return pa.nulls(len(present), dense.type)
    if positions is None:
        positions = offsets_of(present)
    if dense.type in _PLAIN_NUMBERS and dense.null_count == 0:
        # A null's slot gets its neighbour's value. That avoids the branch in Arrow's `take`.
        values = numbers(dense).take(positions[:-1], mode="clip")
        return pa.Array.from_buffers(
            dense.type, len(present), [bitmap(present), pa.py_buffer(values)]
        )
    if dense.type in _LARGE_BYTES and dense.null_count == 0:  # No need to copy bytes.
        offsets, data = byte_strings(dense)
        buffers = [bitmap(present), pa.py_buffer(offsets.take(positions)), data]
        return pa.Array.from_buffers(dense.type, len(present), buffers)
    buffers = [bitmap(present), pa.py_buffer(positions)]
    return dense.take(pa.Array.from_buffers(pa.int64(), len(present), buffers))


def item_field(list_type: pa.DataType) -> pa.Field:
    """Returns the field of a list's items. A map's items are structs of a key and a value."""
    if pa.types.is_map(list_type):
        return pa.field("entries", pa.struct([list_type.key_field, list_type.item_field]), False)
    return list_type.value_field


def check_list_sizes(list_type: pa.DataType, offsets: Indices, present: Mask | None) -> None:
    """Raises ArrowInvalid if the type has a fixed size, and any list has another length."""
    if pa.types.is_fixed_size_list(list_type):
        expected = list_type.list_size * (1 if present is None else present)
        if (np.diff(offsets) != expected).any():
            raise pa.ArrowInvalid(f"a list has the wrong length for {list_type}")


def list_array(
    list_type: pa.DataType, offsets: Indices, items: pa.Array, present: Mask | None
) -> pa.Array:
    """Returns an array of any list type, or of a map type, from its offsets and items.

    `items` holds nothing for a null list, even if the type has a fixed size.
    """
    buffers = [bitmap(present)]
    if pa.types.is_fixed_size_list(list_type):
        if present is not None and not present.all():
            items = spread(items, np.repeat(present, list_type.list_size))
    else:
        if not compat.is_large_list(list_type):
            offsets = numbers(from_numbers(offsets).cast(pa.int32()))
        buffers.append(pa.py_buffer(offsets))
        if compat.is_list_view(list_type):
            buffers.append(pa.py_buffer(np.diff(offsets)))
    return pa.Array.from_buffers(list_type, len(offsets) - 1, buffers, children=[items])


def struct_array(
    struct_type: pa.DataType, length: int, children: list[pa.Array], present: Mask | None
) -> pa.Array:
    return pa.Array.from_buffers(struct_type, length, [bitmap(present)], children=children)


def tensor_order(tensor: pa.DataType) -> Indices | None:
    """Returns the position at which a tensor type stores each of its values, in row-major order.

    Returns None if it stores them in row-major order already.
    """
    if not tensor.permutation or not tensor.storage_type.list_size:
        return None
    stored = np.arange(tensor.storage_type.list_size, dtype=np.int64).reshape(tensor.shape)
    return stored.transpose(tensor.permutation).ravel()


def tensor_array(
    tensor: pa.DataType, offsets: Indices, row_major: pa.Array, present: Mask | None
) -> pa.Array:
    """Returns an array of fixed-shape tensors, from their values in row-major order."""
    if (order := tensor_order(tensor)) is not None:
        stored = np.arange(len(row_major)).reshape(-1, len(order))[:, np.argsort(order)]
        row_major = row_major.take(from_numbers(stored.ravel()))
    storage = list_array(tensor.storage_type, offsets, row_major, present)
    return pa.ExtensionArray.from_storage(tensor, storage)


def wrap(plain: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Returns plain values as an array of a dictionary, run-end encoded or extension type."""
    if isinstance(data_type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(data_type, plain)
    if compat.is_run_end_encoded(data_type):
        return pc.run_end_encode(plain, run_end_type=data_type.run_end_type)
    encoded = plain.dictionary_encode()
    indices = encoded.indices.cast(data_type.index_type)
    return pa.DictionaryArray.from_arrays(indices, encoded.dictionary, ordered=data_type.ordered)


def unwrapped(array: pa.Array) -> pa.Array:
    """Returns the plain values of a dictionary, run-end encoded or extension array."""
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    if pa.types.is_dictionary(array.type):
        return array.dictionary_decode()
    return pc.run_end_decode(array)


def with_flat_parts(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Returns the array with `change` applied to the values inside its structs, lists and maps."""
    data_type = array.type
    if pa.types.is_struct(data_type):
        parts = [with_flat_parts(array.field(n), change) for n in range(data_type.num_fields)]
        return struct_array(data_type, len(array), parts, validity(array))
    if is_plain_list(data_type) or pa.types.is_map(data_type):
        offsets, items = offsets_and_items(array)
        return list_array(data_type, offsets, with_flat_parts(items, change), validity(array))
    if wrapped_type(data_type) is not None:
        return wrap(with_flat_parts(unwrapped(array), change), data_type)
    return change(array)
