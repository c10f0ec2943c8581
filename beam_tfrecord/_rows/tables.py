"""Casts a batch to a user's schema by the rules for Python rows: no value may change."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import convert_or_locate, record_batch, validity
from beam_tfrecord._arrow.casts import cast
from beam_tfrecord._arrow.nested import (
    item_field,
    list_array,
    struct_array,
    tensor_array,
    tensor_order,
    unwrapped,
    wrap,
)
from beam_tfrecord._arrow.parts import is_plain_list, offsets_and_items
from beam_tfrecord._arrow.schemas import BASE64_TEXT
from beam_tfrecord._arrow.types import item_type, wrapped_type
from beam_tfrecord._checks import suggest
from beam_tfrecord._errors import BadValue, DataError, RowError
from beam_tfrecord._example.leaves import unnamed_index

from .bigquery import from_base64

_EXACT_FLOATS = 2**53  # Larger ones may be integers that have lost digits.


def cast_to_schema(
    rows: pa.RecordBatch, schema: pa.Schema, is_written: Callable[[str], bool]
) -> pa.RecordBatch:
    """Returns the schema's columns, and any others that are not written. Missing ones are null."""
    if rows.schema.equals(schema) and not any(field.metadata == BASE64_TEXT for field in schema):
        return record_batch(rows.columns, schema, len(rows))
    given = dict(zip(rows.schema.names, rows.columns, strict=True))
    if len(given) < rows.num_columns:
        raise DataError("Two columns of a batch have the same name. Rename one.")
    fields, columns = list(schema), []
    for field in schema:
        column = given.pop(field.name) if field.name in given else pa.nulls(len(rows))
        try:
            explain = partial(_misfit, column.type, field.type)
            columns.append(convert_or_locate(column, partial(_fitted, field), explain))
        except BadValue as bad:
            raise RowError(bad.reason, bad.index, f'column "{field.name}"') from None
    for name in given.keys() - unnamed_index(rows.schema):
        if is_written(name):
            raise DataError(
                f'column "{name}" is not in the schema. {suggest(name, schema.names)}\n'
                "Add it to the schema, or leave it out (exclude)."
            )
        fields.append(pa.field(name, given[name].type))
        columns.append(given[name])
    return record_batch(columns, pa.schema(fields), len(rows))


def _misfit(source: pa.DataType, target: pa.DataType, row: int, cause: str) -> str:
    return f"this {source} does not fit {target}: {cause}.\nCorrect the row or the schema."


def _fitted(field: pa.Field, array: pa.Array, parent_nulls: int = 0) -> pa.Array:
    """Raises ValueError or TypeError if the values do not fit the field."""
    if field.metadata == BASE64_TEXT and compat.is_text(array.type):
        array = from_base64(array.to_pylist(), field.name)
    array = _cast(array, field.type)
    if not field.nullable and array.null_count > parent_nulls:
        raise ValueError("it is null or absent, but not nullable")
    return array


def _cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    source, types = array.type, pa.types
    if source == target:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if compat.is_tensor(source) and tensor_order(source) is not None:
        raise TypeError("its values are not in row-major order")
    if wrapped_type(source) is not None:
        return _cast(unwrapped(array), target)
    if compat.is_tensor(target):
        lists = _cast(array, target.storage_type)
        return tensor_array(target, *offsets_and_items(lists), validity(lists))
    if (inner := wrapped_type(target)) is not None:
        return wrap(_cast(array, inner), target)
    if types.is_struct(source) and types.is_struct(target):
        given = dict(zip((field.name for field in source), array.flatten(), strict=True))
        if unknown := given.keys() - {field.name for field in target}:
            raise ValueError(f'its part "{min(unknown)}" is not in the schema')
        nulls = pa.nulls(len(array))
        children = [_fitted(own, given.get(own.name, nulls), array.null_count) for own in target]
        return struct_array(target, len(array), children, validity(array))
    if (is_plain_list(source) or types.is_map(source)) and item_type(target) is not None:
        (offsets, items), present = offsets_and_items(array), validity(array)
        if types.is_fixed_size_list(target):
            sizes = target.list_size if present is None else target.list_size * present
            if (np.diff(offsets) != sizes).any():
                raise ValueError("a list has another length")
        return list_array(target, offsets, _fitted(item_field(target), items), present)
    if source.num_fields or target.num_fields:
        raise TypeError("the two are nested differently")
    return _cast_scalars(array, target)


def _cast_scalars(array: pa.Array, target: pa.DataType) -> pa.Array:
    types = pa.types
    if compat.is_binary_view(array.type):
        array = array.cast(pa.large_string() if compat.is_text(array.type) else pa.large_binary())
    if types.is_floating(array.type) and not types.is_floating(target):
        array = array.cast(pa.float64())
        array = pc.if_else(pc.is_nan(array), pa.scalar(None, array.type), array)
        if (pc.max(pc.abs(array)).as_py() or 0) >= _EXACT_FLOATS:
            raise ValueError("a float of this size may have lost digits")
    result = cast(array, target)
    is_rounded = types.is_integer(array.type) and types.is_floating(target)
    if is_rounded and not result.cast(array.type, safe=False).equals(array):
        raise ValueError("it would lose digits")
    return result
