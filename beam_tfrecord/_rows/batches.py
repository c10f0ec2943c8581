"""Converts Python rows to a RecordBatch of a given schema, a column at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import (
    Indices,
    allocate,
    convert_or_locate,
    from_numbers,
    numbers,
    offsets_of,
    outermost_index,
    refuse_first,
    validity,
)
from beam_tfrecord._arrow.casts import cast, decoded_base64, time_array
from beam_tfrecord._arrow.nested import (
    cannot_build,
    item_field,
    list_array,
    spread,
    struct_array,
    tensor_array,
    wrap,
)
from beam_tfrecord._arrow.schemas import BASE64_TEXT
from beam_tfrecord._arrow.types import item_type, wrapped_type
from beam_tfrecord._errors import BadValue, RowError
from beam_tfrecord._example.rounding import is_small, tally_lost_digits
from beam_tfrecord._options import suggest

from .python_scalars import does_not_fit, scalar_array
from .value_kinds import LISTS, dict_maker
from .values import ValueGroup, Values, items_of


class _TargetField(NamedTuple):
    """The column or struct child that is being converted."""

    path: str
    parses: bool  # the schema is the user's, so text may be parsed as a number
    is_base64: bool = False  # text here stands for the bytes that it encodes

    def child(self, name: object) -> "_TargetField":
        return _TargetField(f"{self.path}/{name}" if self.path else str(name), self.parses)


def rows_to_batch(rows: Values, schema: pa.Schema, is_inferred: bool = False) -> pa.RecordBatch:
    """Returns the rows as a RecordBatch. Raises RowError for a row that does not fit the schema.

    If the schema `is_inferred`, text is not parsed as a number, nor a number taken for a time.
    """
    try:
        structs = _convert_field(
            rows,
            pa.field("", pa.struct(list(schema)), nullable=False),
            _TargetField("", not is_inferred),
        )
    except _BadItem as bad:
        raise RowError(bad.reason, bad.index, bad.path and f'feature "{bad.path}"') from None
    return pa.RecordBatch.from_struct_array(structs).replace_schema_metadata(schema.metadata)


class _BadItem(BadValue):
    """A BadValue that knows the path of its column."""

    def __init__(self, index: int, reason: str, path: str) -> None:
        super().__init__(index, reason)
        self.path = path


@contextmanager
def _renumbering(outer_index: Callable[[int], int]) -> Iterator[None]:
    """Maps the index of a BadValue that the block raises to its index in the enclosing values."""
    try:
        yield
    except BadValue as bad:
        bad.index = int(outer_index(bad.index))
        raise


def _convert_field(values: Values, field: pa.Field, target_field: _TargetField) -> pa.Array:
    """Converts a column to the field's type. Raises _BadItem, with its path, for a bad value."""
    if field.metadata == BASE64_TEXT:
        target_field = target_field._replace(is_base64=True)
    try:
        array = _convert_values(values, field.type, target_field)
        if not field.nullable and (valid := validity(array)) is not None:
            refuse_first(
                ~valid,
                None,
                lambda _: "it is null or absent, but not nullable.\nCorrect the row or the schema.",
            )
    except _BadItem:
        raise
    except BadValue as bad:
        raise _BadItem(bad.index, bad.reason, target_field.path) from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise cannot_build(target_field.path, field.type, error) from None
    return array


def _convert_values(values: Values, target: pa.DataType, target_field: _TargetField) -> pa.Array:
    if not compat.is_tensor(target) and (inner := wrapped_type(target)) is not None:
        return wrap(_convert_values(values, inner, target_field), target)
    if compat.is_binary_view(target):  # Arrow cannot put nulls between views.
        plain = pa.large_string() if compat.is_text(target) else pa.large_binary()
        try:
            return _convert_values(values, plain, target_field).cast(target)
        except BadValue as bad:
            raise BadValue(bad.index, bad.reason.replace(f" {plain}", f" {target}")) from None
    if not pa.types.is_floating(target) and any(group.has_floats for group in values.groups):
        values = values.without_nans()
    return _convert_by_group(
        values, target, lambda group: _convert_group(group, target, target_field)
    )


def _convert_by_group(
    values: Values, target: pa.DataType, convert: Callable[[ValueGroup], pa.Array]
) -> pa.Array:
    """Converts each group by itself, and puts its values at their positions, with nulls between."""
    arrays = []
    for group in values.groups:
        with _renumbering(group.positions.__getitem__):
            arrays.append(convert(group))
    if not arrays:
        return pa.nulls(values.length, target)
    dense, positions = arrays[0], values.groups[0].positions
    if len(arrays) > 1:
        positions = np.concatenate([group.positions for group in values.groups])
        dense = pa.concat_arrays(arrays).take(from_numbers(positions.argsort()))
    if len(dense) == values.length:
        return dense
    present = np.zeros(values.length, np.bool_)
    present[positions] = True
    return spread(dense, present)


def _convert_scalars(
    group: ValueGroup, target: pa.DataType, target_field: _TargetField
) -> pa.Array:
    if (
        target_field.is_base64
        and issubclass(group.python_class, str)
        and pa.types.is_binary(target)
    ):
        return decoded_base64(scalar_array(group, pa.large_string(), target_field.parses))
    array = scalar_array(group, target, target_field.parses)
    if pa.types.is_float32(target) and not is_small(numbers(array)):
        wide = scalar_array(group, pa.float64(), target_field.parses)
        tally_lost_digits(numbers(wide), numbers(array), validity(array))
    return array


def _convert_group(group: ValueGroup, target: pa.DataType, target_field: _TargetField) -> pa.Array:
    """Converts the values of one class to an array with one item for each of them."""
    python_class, is_struct = group.python_class, pa.types.is_struct(target)
    if issubclass(python_class, np.ndarray):
        return _convert_ndarrays(group.objects, target, target_field)
    if not (is_struct or compat.is_tensor(target) or item_type(target) is not None):
        return _convert_scalars(group, target, target_field)
    to_dict = dict_maker(group.python_class)
    if is_struct and to_dict:
        return _convert_structs(group, target, target_field)
    if pa.types.is_map(target) and (to_dict or issubclass(python_class, list | tuple)):
        entry = partial(_map_entry, (target.key_field.name, target.item_field.name))
        pairs = (to_dict(value).items() if to_dict else value for value in group.objects)
        return _convert_lists(
            *items_of(map(entry, entries) for entries in pairs), target, target_field
        )
    if is_struct or to_dict or not issubclass(python_class, LISTS):
        needed = "a dict, NamedTuple or beam.Row" if is_struct else "a list or an array"
        raise BadValue(
            0, f"{repr(group.first)[:60]} is not {needed}.\nCorrect the row or the schema."
        )
    if compat.is_tensor(target):
        # With the dtype object, because NumPy would round integers that are mixed with floats.
        arrays = convert_or_locate(
            group.objects,
            lambda part: [np.array(value, object) for value in part],
            lambda *_: "its lists have different lengths, so it is no tensor.",
        )
        return _convert_ndarrays(arrays, target, target_field)
    return _convert_lists(*group.items, target, target_field)


def _map_entry(names: tuple[str, str], pair: object) -> object:
    """Returns a (key, value) pair as a dict with these names, and anything else unchanged."""
    if isinstance(pair, list | tuple) and len(pair) == 2:
        return dict(zip(names, pair, strict=True))
    return pair


def _convert_structs(rows: ValueGroup, target: pa.DataType, target_field: _TargetField) -> pa.Array:
    names = dict.fromkeys(child.name for child in target)
    columns = rows.columns(len(names))
    for key, column in columns.items():
        if key not in names:
            problem = (
                "it is not in the schema" if isinstance(key, str) else "a key must be a string"
            )
            reason = f"{problem}.\n{suggest(str(key), names)}"
            raise _BadItem(column.first_row, reason, target_field.child(key).path)
    children, absent = [], Values(len(rows))
    all_null = cache(partial(pa.nulls, len(rows)))  # Sparse rows may lack thousands of columns.
    for field in target:
        column, data_type = columns.get(field.name, absent), field.type
        if column.groups or not field.nullable or data_type.num_fields or wrapped_type(data_type):
            children.append(_convert_field(column, field, target_field.child(field.name)))
        else:
            children.append(all_null(data_type))
    return struct_array(target, len(rows), children, None)


def _convert_lists(
    offsets: Indices, items: Values, target: pa.DataType, target_field: _TargetField
) -> pa.Array:
    _check_lengths(np.diff(offsets), target)
    with _renumbering(lambda index: outermost_index(index, [offsets])):
        converted = _convert_field(items, item_field(target), target_field)
    return list_array(target, offsets, converted, None)


def _check_lengths(lengths: Indices, target: pa.DataType) -> None:
    if pa.types.is_fixed_size_list(target):
        refuse_first(
            lengths != target.list_size,
            None,
            lambda i: (
                f"its length is {lengths[i]}, but the schema says {target.list_size}.\n"
                "Correct the row, or use a plain list."
            ),
        )


def _convert_ndarrays(
    arrays: list[NDArray[np.generic]], target: pa.DataType, target_field: _TargetField
) -> pa.Array:
    """Converts NumPy arrays to an array of `target`, with one item for each of them."""
    forms = defaultdict(list)
    for index, array in enumerate(arrays):
        forms[array.dtype, array.ndim].append(index)
    if len(forms) > 1:
        whole = ValueGroup(np.ndarray, np.arange(len(arrays)), arrays)
        values = Values(len(arrays), (whole.take(np.array(indices)) for indices in forms.values()))
        return _convert_by_group(
            values, target, lambda group: _convert_ndarrays(group.objects, target, target_field)
        )
    [(dtype, rank)] = forms
    # Arrow cannot use the buffer of strings, objects or a masked array, so they go through Python.
    holds_objects = dtype.kind not in "biufmM" or isinstance(arrays[0], np.ma.MaskedArray)
    if holds_objects and not compat.is_tensor(target):
        return _convert_values(Values.of(array.tolist() for array in arrays), target, target_field)
    if holds_objects:
        flat = np.array(
            list(chain.from_iterable(array.ravel().tolist() for array in arrays)), object
        )
    else:
        size = sum(array.size for array in arrays)
        flat = np.frombuffer(allocate(size * dtype.itemsize + 1), dtype.newbyteorder("="), size)
        np.concatenate([np.asarray(array).reshape(-1) for array in arrays], out=flat)
    shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), rank)
    return _nest_by_shapes(flat, shapes, target, target_field)


def _nest_by_shapes(
    flat: NDArray[np.generic],
    shapes: NDArray[np.int64],
    target: pa.DataType,
    target_field: _TargetField,
) -> pa.Array:
    """Returns an array of `target` with an item for each row of `shapes`, cut from `flat`."""

    def wrong_shape(index: int) -> str:
        shape = tuple(shapes[index].tolist())
        return f"an array of shape {shape} does not fit {target}.\nCorrect the row or the schema."

    if compat.is_tensor(target):
        expected = np.array(target.shape)[target.permutation or slice(None)]
        if shapes.shape[1] != len(expected):
            raise BadValue(0, wrong_shape(0))
        refuse_first(np.any(shapes != expected, axis=1), None, wrong_shape)
        offsets = offsets_of(shapes.prod(axis=1))
        with _renumbering(lambda index: outermost_index(index, [offsets])):
            return tensor_array(
                target, offsets, _convert_flat(flat, target.value_type, target_field), None
            )
    if (inner := wrapped_type(target)) is not None:
        return wrap(_nest_by_shapes(flat, shapes, inner, target_field), target)
    items = item_type(target)
    if (items is None) != (shapes.shape[1] == 0) or pa.types.is_struct(target):
        raise BadValue(0, wrong_shape(0))
    if items is None:
        return _convert_flat(flat, target, target_field)
    _check_lengths(shapes[:, 0], target)
    offsets = offsets_of(shapes[:, 0])
    with _renumbering(lambda index: outermost_index(index, [offsets])):
        inner_shapes = np.empty((offsets[-1], 0), np.int64)
        if shapes.shape[1] > 1:
            inner_shapes = np.repeat(shapes[:, 1:], shapes[:, 0], axis=0)
        values = (
            _nest_by_shapes(flat, inner_shapes, items, target_field)
            if offsets[-1]
            else pa.nulls(0, items)
        )
    return list_array(target, offsets, values, None)


def _convert_flat(
    values: NDArray[Any], target: pa.DataType, target_field: _TargetField
) -> pa.Array:
    if values.dtype == object:
        return _convert_values(
            Values.of(values.tolist()), target, target_field._replace(parses=False)
        )
    if values.dtype in (np.float16, np.longdouble) and target != pa.float16():
        values = values.astype(np.float64)
    array = convert_or_locate(
        values,
        lambda part: cast(
            time_array(part) if part.dtype.kind in "mM" else from_numbers(part), target
        ),
        lambda i, _: does_not_fit(values[i].item(), target),
    )
    if pa.types.is_float32(target) and values.dtype != np.float32 and not is_small(numbers(array)):
        tally_lost_digits(values, numbers(array), validity(array))
    return array
