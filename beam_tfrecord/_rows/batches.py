"""Converts Python rows to a RecordBatch of a given schema, a column at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, repeat
from operator import is_not
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import (
    Indices,
    Mask,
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
from .shapes import dict_maker, is_nan, null_classes
from .sparse import sparse_columns


class _Place(NamedTuple):
    """The column or struct child that is being converted."""

    path: str
    parses: bool  # the schema is the user's, so text may stand for a number
    is_base64: bool = False  # text here stands for the bytes that it encodes

    def child(self, name: object) -> "_Place":
        return _Place(f"{self.path}/{name}" if self.path else str(name), self.parses)


def rows_to_batch(rows: list[Any], schema: pa.Schema, is_inferred: bool = False) -> pa.RecordBatch:
    """Returns the rows as a RecordBatch. Raises RowError for a row that does not fit the schema.

    If the schema `is_inferred`, text is not parsed as a number, nor a number taken for a time.
    """
    try:
        structs = _field(
            rows, pa.field("", pa.struct(list(schema)), nullable=False), _Place("", not is_inferred)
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


def _field(values: list[Any], field: pa.Field, place: _Place) -> pa.Array:
    if field.metadata == BASE64_TEXT:
        place = place._replace(is_base64=True)
    try:
        array = _array(values, field.type, place)
        if not field.nullable and (valid := validity(array)) is not None:
            refuse_first(
                ~valid,
                None,
                lambda _: "it is null or absent, but not nullable.\nCorrect the row or the schema.",
            )
    except _BadItem:
        raise
    except BadValue as bad:
        raise _BadItem(bad.index, bad.reason, place.path) from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise cannot_build(place.path, field.type, error) from None
    return array


def _array(values: list[Any], target: pa.DataType, place: _Place) -> pa.Array:
    if not compat.is_tensor(target) and (inner := wrapped_type(target)) is not None:
        return wrap(_array(values, inner, place), target)
    classes = set(map(type, values))
    has_nulls = NoneType in classes
    classes.discard(NoneType)
    if classes.issubset(null_classes()):
        return pa.nulls(len(values), target)
    if len(classes) > 1:
        return _by_group(values, list(map(type, values)), lambda part: _array(part, target, place))
    [python_class] = classes
    is_float = issubclass(python_class, float | np.floating)
    if is_float and not pa.types.is_floating(target) and any(map(is_nan, values)):
        return _array([None if is_nan(value) else value for value in values], target, place)
    is_nested = (
        compat.is_tensor(target) or pa.types.is_struct(target) or item_type(target) is not None
    )
    if not is_nested and not issubclass(python_class, np.ndarray):
        return _scalars(values, python_class, target, place)
    if not has_nulls:
        return _dense(values, python_class, target, place)
    present: Mask = np.fromiter(map(is_not, values, repeat(None)), np.bool_, len(values))
    with _renumbering(np.flatnonzero(present).__getitem__):
        dense = _dense(
            [value for value in values if value is not None], python_class, target, place
        )
    return spread(dense, present)


def _scalars(values: list[Any], python_class: type, target: pa.DataType, place: _Place) -> pa.Array:
    if place.is_base64 and issubclass(python_class, str) and pa.types.is_binary(target):
        return decoded_base64(pa.array(values, pa.large_string()))
    array = scalar_array(values, python_class, target, place.parses)
    if pa.types.is_float32(target) and not is_small(numbers(array)):
        wide = scalar_array(values, python_class, pa.float64(), place.parses)
        tally_lost_digits(numbers(wide), numbers(array), validity(array))
    return array


def _by_group(
    values: list[Any], keys: Sequence[Any], convert: Callable[[list[Any]], pa.Array]
) -> pa.Array:
    """Converts values of several classes, or dtypes, one group at a time."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    arrays = []
    for indices in groups.values():
        with _renumbering(indices.__getitem__):
            arrays.append(convert(list(map(values.__getitem__, indices))))
    order = np.argsort(np.concatenate(list(groups.values())))
    return pa.concat_arrays(arrays).take(from_numbers(order))


def _dense(values: list[Any], python_class: type, target: pa.DataType, place: _Place) -> pa.Array:
    """Converts values that all have one class, and none of which is None."""
    if issubclass(python_class, np.ndarray):
        return _from_numpy(values, target, place)
    to_dict = dict_maker(python_class)
    if pa.types.is_struct(target) and to_dict:
        return _structs(
            values if python_class is dict else list(map(to_dict, values)), target, place
        )
    if pa.types.is_map(target) and (to_dict or issubclass(python_class, list | tuple)):
        names = target.key_field.name, target.item_field.name
        entries = [
            [_entry(names, pair) for pair in (to_dict(value).items() if to_dict else value)]
            for value in values
        ]
        return _lists(entries, target, place)
    if pa.types.is_struct(target) or to_dict or not issubclass(python_class, list | tuple | range):
        needed = (
            "a dict, NamedTuple or beam.Row" if pa.types.is_struct(target) else "a list or an array"
        )
        raise BadValue(
            0, f"{repr(values[0])[:60]} is not {needed}.\nCorrect the row or the schema."
        )
    if compat.is_tensor(target):
        # As objects, or NumPy would round integers that stand beside floats.
        arrays = convert_or_locate(
            values,
            lambda part: [np.array(value, object) for value in part],
            lambda *_: "its lists have different lengths, so it is no tensor.",
        )
        return _from_numpy(arrays, target, place)
    return _lists(values, target, place)


def _entry(names: tuple[str, str], pair: Any) -> Any:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return dict(zip(names, pair, strict=True)) if is_pair else pair


def _structs(rows: list[Mapping[str, Any]], target: pa.DataType, place: _Place) -> pa.Array:
    names = [child.name for child in target]
    if unknown := set(chain.from_iterable(rows)).difference(names):
        index, key = next((i, key) for i, row in enumerate(rows) for key in row if key in unknown)
        problem = "it is not in the schema" if isinstance(key, str) else "a key must be a string"
        raise _BadItem(index, f"{problem}.\n{suggest(key, names)}", place.child(key).path)
    if (columns := sparse_columns(rows, names)) is not None:
        children = _sparse_children(rows, columns, target, place)
    else:
        children = [_child(rows, child, place) for child in target]
    return struct_array(target, len(rows), children, None)


def _child(rows: list[Mapping[str, Any]], field: pa.Field, parent: _Place) -> pa.Array:
    name = field.name
    return _field([row.get(name) for row in rows], field, parent.child(name))


def _sparse_children(
    rows: list[Mapping[str, Any]],
    columns: list[tuple[Indices, list[Any]]],
    target: pa.DataType,
    parent: _Place,
) -> list[pa.Array]:
    """Converts only the values that the rows have, and then puts nulls between them."""
    children, all_null = [], cache(partial(pa.nulls, len(rows)))
    for field, (owners, values) in zip(target, columns, strict=True):
        data_type = field.type
        # Arrow cannot spread every encoding, and a missing value may be an error.
        if not field.nullable or wrapped_type(data_type) or compat.is_binary_view(data_type):
            children.append(_child(rows, field, parent))
        elif values:
            present = np.zeros(len(rows), np.bool_)
            present[owners] = True
            with _renumbering(owners.__getitem__):
                children.append(spread(_field(values, field, parent.child(field.name)), present))
        else:
            children.append(
                pa.nulls(len(rows), data_type) if data_type.num_fields else all_null(data_type)
            )
    return children


def _lists(values: list[Any], target: pa.DataType, place: _Place) -> pa.Array:
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    offsets = _checked_offsets(lengths, target)
    with _renumbering(lambda index: outermost_index(index, [offsets])):
        items = _field(list(chain.from_iterable(values)), item_field(target), place)
    return list_array(target, offsets, items, None)


def _checked_offsets(lengths: Indices, target: pa.DataType) -> Indices:
    if pa.types.is_fixed_size_list(target):
        refuse_first(
            lengths != target.list_size,
            None,
            lambda i: (
                f"its length is {lengths[i]}, but the schema says {target.list_size}.\n"
                "Correct the row, or use a plain list."
            ),
        )
    return offsets_of(lengths)


def _from_numpy(arrays: list[NDArray[Any]], target: pa.DataType, place: _Place) -> pa.Array:
    forms = [(array.dtype, array.ndim) for array in arrays]
    dtype, rank = forms[0]
    if len(set(forms)) > 1:
        return _by_group(arrays, forms, lambda part: _from_numpy(part, target, place))
    # Strings, objects and masks have no buffer to share.
    holds_objects = dtype.kind not in "biufmM" or isinstance(arrays[0], np.ma.MaskedArray)
    if holds_objects and not compat.is_tensor(target):
        return _array([array.tolist() for array in arrays], target, place)
    if holds_objects:
        flat = np.array(
            list(chain.from_iterable(array.ravel().tolist() for array in arrays)), object
        )
    else:
        size = sum(array.size for array in arrays)
        flat = np.frombuffer(allocate(size * dtype.itemsize + 1), dtype.newbyteorder("="), size)
        np.concatenate([np.asarray(array).reshape(-1) for array in arrays], out=flat)
    shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), rank)
    return _shaped(flat, shapes, target, place)


def _shaped(
    flat: NDArray[Any], shapes: NDArray[np.int64], target: pa.DataType, place: _Place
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
            return tensor_array(target, offsets, _flat(flat, target.value_type, place), None)
    if (inner := wrapped_type(target)) is not None:
        return wrap(_shaped(flat, shapes, inner, place), target)
    items = item_type(target)
    if (items is None) != (shapes.shape[1] == 0) or pa.types.is_struct(target):
        raise BadValue(0, wrong_shape(0))
    if items is None:
        return _flat(flat, target, place)
    offsets = _checked_offsets(shapes[:, 0], target)
    with _renumbering(lambda index: outermost_index(index, [offsets])):
        inner_shapes = np.empty((offsets[-1], 0), np.int64)
        if shapes.shape[1] > 1:
            inner_shapes = np.repeat(shapes[:, 1:], shapes[:, 0], axis=0)
        values = _shaped(flat, inner_shapes, items, place) if offsets[-1] else pa.nulls(0, items)
    return list_array(target, offsets, values, None)


def _flat(values: NDArray[Any], target: pa.DataType, place: _Place) -> pa.Array:
    if values.dtype == object:
        return _array(values.tolist(), target, place._replace(parses=False))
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
