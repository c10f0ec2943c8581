"""Casts a batch to a user's schema by the rules for Python rows: no value may change."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import convert_or_locate, record_batch
from beam_tfrecord._arrow.casts import cast, cast_nested, from_base64
from beam_tfrecord._arrow.schemas import BASE64_TEXT
from beam_tfrecord._errors import BadValue, DataError, RowError
from beam_tfrecord._example.leaves import unnamed_index
from beam_tfrecord._options import suggest

_EXACT_FLOATS = 2**53  # A float from here up may be an integer that has lost digits.


def cast_to_schema(
    rows: pa.RecordBatch, schema: pa.Schema, is_written: Callable[[str], bool]
) -> pa.RecordBatch:
    """Returns the rows cast to the schema. A column that the rows lack is null.

    A column that is not in the schema is an error if it `is_written`, and otherwise stays as it is.
    pandas' unnamed index is dropped.
    """
    if rows.schema.equals(schema):
        return record_batch(rows.columns, schema, len(rows))
    given = dict(zip(rows.schema.names, rows.columns, strict=True))
    if len(given) < rows.num_columns:
        raise DataError("Two columns of a batch have the same name. Rename one.")
    fields, columns = list(schema), []
    for field in schema:
        column = given.pop(field.name) if field.name in given else pa.nulls(len(rows))
        try:
            explain = partial(_misfit_reason, column.type, field.type)
            fit = partial(cast_nested, field=field, cast_flat=_cast_flat)
            columns.append(convert_or_locate(column, fit, explain))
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


def _misfit_reason(source: pa.DataType, target: pa.DataType, row: int, cause: str) -> str:
    return f"this {source} does not fit {target}: {cause}.\nCorrect the row or the schema."


def _cast_flat(array: pa.Array, field: pa.Field) -> pa.Array:
    types, target = pa.types, field.type
    if field.metadata == BASE64_TEXT and compat.is_text(array.type):
        return from_base64(array)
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
