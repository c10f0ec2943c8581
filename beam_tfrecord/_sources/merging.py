"""Merges the schemas of a data set's files, and fits each file's batches to the result."""

from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch


def merge_schemas(schemas: Collection[pa.Schema], last: Sequence[str]) -> pa.Schema:
    """Returns a schema with every column of the given ones, and the `last` columns at its end."""
    fields: dict[str, pa.Field] = {}
    for schema in schemas:
        for column in schema:
            fields[column.name] = _wider(fields.get(column.name, column), column)
    for name in fields:
        if any(schema.get_field_index(name) < 0 for schema in schemas):
            fields[name] = fields[name].with_nullable(True)
    order = [name for name in fields if name not in last]
    return pa.schema([fields[name] for name in (*order, *last) if name in fields])


def _wider(first: pa.Field, second: pa.Field) -> pa.Field:
    """Returns the second field if it is wider and holds the first's values, else the first."""
    wider = second if _widens(first.type, second.type) else first
    return wider.with_nullable(first.nullable or second.nullable)


def _widens(narrow: pa.DataType, wide: pa.DataType) -> bool:
    if pa.types.is_signed_integer(wide) and pa.types.is_integer(narrow):
        return bool(narrow.bit_width < wide.bit_width)
    pairs = [(pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())]
    return narrow != wide and (pa.types.is_null(narrow) or (narrow, wide) in pairs)


def conform(
    batch: pa.RecordBatch,
    merged: Sequence[pa.Field],
    constants: Mapping[str, pa.Scalar],
    metadata: dict[bytes, bytes] | None = None,
) -> pa.RecordBatch:
    """Returns a file's batch with the `merged` columns, and their types where nothing is lost.

    A column that the batch lacks is filled with its value in `constants`, or else with nulls.
    """
    columns, fields = [], []
    for shared in merged:
        if (index := batch.schema.get_field_index(shared.name)) >= 0:
            column = batch.column(index)
        elif shared.name in constants:
            column = pa.repeat(constants[shared.name], len(batch))
        else:
            column = pa.nulls(len(batch))
        if _widens(column.type, shared.type):
            is_null = pa.types.is_null(column.type)
            column = pa.nulls(len(batch), shared.type) if is_null else column.cast(shared.type)
        columns.append(column)
        fields.append(shared if column.type == shared.type else shared.with_type(column.type))
    return record_batch(columns, pa.schema(fields, metadata), len(batch))
