"""Infers an Arrow schema from Python rows.

A type that is known already never changes. Later rows only fill gaps: new keys, and types that are
still null.
"""

import dataclasses
import types
import typing
from collections import abc
from collections.abc import Iterator
from numbers import Number

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tfrecord._arrow import compat
from beam_tfrecord._errors import DataError
from beam_tfrecord._example.leaves import MAX_NESTING, natural_kind

from .python_scalars import natural_type
from .value_kinds import LISTS, dict_maker, is_list
from .values import ValueGroup, Values, items_of

# Keys are limited because each becomes a column, which takes room in every row.
MAX_INFERRED_KEYS = 5_000
# If one batch mixes types from the same tuple, the type that is listed later is chosen.
_WIDENING = (
    (pa.bool_(), pa.int64(), pa.uint64(), pa.float32(), pa.float64()),
    (pa.int64(), pa.decimal256(76, 38)),
    (pa.large_string(), pa.large_binary()),
)
_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable)


def infer_schema(rows: Values, known: pa.Schema) -> pa.Schema:
    """Returns the `known` schema with its gaps filled from these rows.

    A value that does not fit is ignored here. The conversion refuses it later, and can name its
    row.
    """
    return pa.schema(list(_infer(rows, pa.struct(list(known)), 0)))


def _infer(values: Values, known: pa.DataType, depth: int) -> pa.DataType:
    """Returns the type `known` with its gaps filled from these values."""
    if depth > MAX_NESTING or not _has_gaps(known):
        return known
    # In a column that is not all numbers, a NaN is pandas' missing value.
    if not all(issubclass(group.python_class, Number | np.bool_) for group in values.groups):
        values = values.without_nans()
    if not (groups := values.groups):
        return known
    is_unknown, first = pa.types.is_null(known), groups[0]
    if pa.types.is_struct(known) or (is_unknown and dict_maker(first.python_class)):
        rows = ValueGroup.join([group for group in groups if dict_maker(group.python_class)])
        return _infer_struct(rows, [] if is_unknown else list(known), depth)
    if pa.types.is_large_list(known) or (is_unknown and is_list(first.first)):
        return pa.large_list(
            _infer_items(groups, pa.null() if is_unknown else known.value_type, depth)
        )
    if issubclass(first.python_class, np.ndarray):
        return _dtype_type(first.first)
    found = [
        data_type for group in groups if (data_type := natural_type(group.python_class)) is not None
    ]
    return _widest(found) if found else known


def _has_gaps(known: pa.DataType) -> bool:
    """Returns whether more rows could add to a type: it is null or a struct, or lists of those."""
    while pa.types.is_large_list(known):
        known = known.value_type
    return bool(pa.types.is_null(known) or pa.types.is_struct(known))


def _is_name(key: object) -> bool:
    """Returns whether a key can name a column: it is a string that UTF-8 can encode."""
    return isinstance(key, str) and key.encode(errors="ignore").decode() == key


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufmM"


def _infer_struct(rows: ValueGroup, known: list[pa.Field], depth: int) -> pa.DataType:
    types = {field.name: field.type for field in known}
    columns = rows.columns(MAX_INFERRED_KEYS)
    if len(columns.keys() | types.keys()) > MAX_INFERRED_KEYS:
        raise DataError(
            f"The rows have over {MAX_INFERRED_KEYS:,} different keys in one dict.\n"
            "Pass a schema; if the keys are data, give that column a pyarrow map type."
        )
    for key, column in columns.items():
        if _is_name(key):
            types[key] = _infer(column, types.get(key, pa.null()), depth + 1)
    return pa.struct(list(types.items()))


def _infer_items(groups: list[ValueGroup], known: pa.DataType, depth: int) -> pa.DataType:
    """Returns the type of the items of these lists and arrays, given what is `known` of it."""
    groups = [group for group in groups if issubclass(group.python_class, (*LISTS, np.ndarray))]
    joined = ValueGroup.join(groups)
    if not any(issubclass(group.python_class, np.ndarray) for group in groups):
        return _infer(joined.items[1], known, depth + 1)
    others = lists = list(filter(is_list, joined.objects))
    if pa.types.is_null(known):
        others = [item for item in lists if not _is_numeric(item)]
    plain = (item.tolist() if isinstance(item, np.ndarray) else item for item in others)
    found = _infer(items_of(plain)[1], known, depth + 1)
    # np.array([]) is float64 whatever it stands for, so such an array is ignored.
    arrays = [item for item in lists if _is_numeric(item) and (item.size or item.dtype != float)]
    if not arrays or not pa.types.is_null(known):
        return found
    by_dtype = {item.dtype: item for item in arrays}
    item_type = _widest([*map(_dtype_type, by_dtype.values()), found])
    inner_shape = arrays[0].shape[1:]
    if not inner_shape:
        return item_type
    # The first axis may vary, as in a spectrogram. The values are flattened row-major.
    if compat.HAS_TENSORS:
        return pa.fixed_shape_tensor(item_type, inner_shape)
    for _ in inner_shape:
        item_type = pa.large_list(item_type)
    return item_type


def _dtype_type(array: NDArray[np.generic]) -> pa.DataType:
    if array.dtype.kind == "f" and array.dtype.itemsize <= 4:
        return pa.float32()
    found = natural_type(type(array.item()) if array.dtype == object else array.dtype.type)
    return pa.null() if found is None else found


def _widest(types: list[pa.DataType]) -> pa.DataType:
    widest = types[0]
    for other in types[1:]:
        for order in _WIDENING:
            if widest in order and other in order:
                widest = max(widest, other, key=order.index)
    return widest


def feature_forms(
    data_type: pa.DataType, path: str = "", lists: int = 0
) -> Iterator[tuple[str, str]]:
    """Yields (path, form) for each leaf whose type is known.

    The form describes its kind and nesting. Workers that infer schemas separately must agree on it.
    """
    if pa.types.is_struct(data_type):
        for child in data_type:
            yield from feature_forms(
                child.type, f"{path}/{child.name}" if path else child.name, lists
            )
    elif pa.types.is_large_list(data_type):
        yield from feature_forms(data_type.value_type, path, lists + 1)
    elif kind := natural_kind(data_type.value_type if compat.is_tensor(data_type) else data_type):
        yield path, kind.label + (f" in {lists} levels of lists" if lists > 1 else "")


def hinted_schema(element_type: object) -> pa.Schema:
    """Returns the schema of a NamedTuple, a dataclass or a row type of Beam's, or an empty one.

    Its types are those that inference gives. A hint that does not settle a type, such as `Any` or
    a dict, leaves a null type for inference to fill.
    """
    found = _arrow_type(element_type, ())
    return pa.schema(list(found) if pa.types.is_struct(found) else [])


def _arrow_type(hint: object, outer_rows: tuple[type, ...]) -> pa.DataType:
    """Returns the type for a hint. `outer_rows` are the enclosing classes, to stop recursion."""
    hint = getattr(hint, "user_type", hint)  # Beam's row type stands for a class.
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        choices = [item for item in arguments if item is not types.NoneType]
        found = {_arrow_type(item, outer_rows) for item in choices}
        if found == {pa.int64(), pa.float64()}:
            return pa.float64()
        return found.pop() if len(found) == 1 else pa.null()
    if (origin in _LISTS and arguments) or (origin is tuple and arguments[1:] == (...,)):
        return pa.large_list(_arrow_type(arguments[0], outer_rows))
    if origin is not None or not isinstance(hint, type) or hint in outer_rows:
        return pa.null()
    if fields := _field_hints(hint):
        inside = (*outer_rows, hint)
        return pa.struct([(name, _arrow_type(item, inside)) for name, item in fields.items()])
    return natural_type(hint) or pa.null()


def _field_hints(python_class: type) -> dict[str, object]:
    """Returns the hint of each field of a NamedTuple or dataclass, or {} for other classes."""
    if dataclasses.is_dataclass(python_class):
        names = [field.name for field in dataclasses.fields(python_class)]
    elif issubclass(python_class, tuple):
        names = getattr(python_class, "_fields", [])
    else:
        return {}
    try:
        hints = typing.get_type_hints(python_class)
    except (AttributeError, NameError, SyntaxError, TypeError):  # A quoted hint is unresolvable.
        hints = getattr(python_class, "__annotations__", {})
    return {name: hints.get(name) for name in names}
