"""Checks and merges the schemas of a data set's files, and fits their batches to the result."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.common_types import (
    common_field,
    common_type,
    widened,
    with_common_metadata,
)
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._example.features import Kind
from beam_tfrecord._example.field_metadata import ENCODING_KEY, check_carried_agree
from beam_tfrecord._example.leaves import Leaf, check_named_columns, column_paths, leaves_of
from beam_tfrecord._example.mapping import ColumnMapping

# Each different schema of a data set, under the path of the first file that has it.
FileSchemas: TypeAlias = Mapping[str, pa.Schema]


def merge_schemas(schemas: Collection[pa.Schema], last: Sequence[str]) -> pa.Schema:
    """Returns a schema with every column of the given ones, and the `last` columns at its end."""
    fields: dict[str, pa.Field] = {}
    for schema in schemas:
        for column in schema:
            known = fields.setdefault(column.name, column)
            if known != column:
                known = _wider(known, column)
            # `check_carried_agree` compares what the columns carry.
            fields[column.name] = with_common_metadata(known, column, kept=ENCODING_KEY)
    for name, count in Counter(name for schema in schemas for name in set(schema.names)).items():
        if count < len(schemas):
            fields[name] = fields[name].with_nullable(True)
    order = [name for name in fields if name not in last]
    return pa.schema([fields[name] for name in (*order, *last) if name in fields])


def _wider(first: pa.Field, second: pa.Field) -> pa.Field:
    """Returns a field that holds the values of both or, if there is none, the first."""
    return common_field(first, second) or first.with_nullable(first.nullable or second.nullable)


def _widens(narrow: pa.DataType, wide: pa.DataType) -> bool:
    """Returns whether this cast can neither fail nor change a feature.

    Others can: a float32 that is widened gets more digits as text, and a time may overflow.
    """
    if pa.types.is_signed_integer(wide) and pa.types.is_integer(narrow):
        return bool(narrow.bit_width < wide.bit_width)
    pairs = [(pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())]
    return narrow != wide and (pa.types.is_null(narrow) or (narrow, wide) in pairs)


def conform(
    batch: pa.RecordBatch,
    merged: pa.Schema,
    constants: Mapping[str, pa.Scalar],
    metadata: dict[bytes, bytes] | None = None,
) -> pa.RecordBatch:
    """Returns a file's batch with the `merged` columns, and their types where no feature changes.

    A column that the batch lacks is filled with its value in `constants`, or else with nulls.
    """
    own, columns, fields = batch.schema, [], []
    if len(own) and own.equals(merged):
        return batch.replace_schema_metadata(metadata)
    for shared in merged:
        if (index := own.get_field_index(shared.name)) >= 0:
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


def with_common_types(batch: pa.RecordBatch, merged: pa.Schema) -> pa.RecordBatch:
    """Gives a conformed batch the rest of the merged types, in each column whose values fit."""
    if batch.schema.equals(merged):
        return batch
    columns, fields = [], []
    for own, shared in zip(batch.columns, merged, strict=True):
        column = own
        if common_type(shared.type, own.type) == shared.type:
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                column = widened(own, shared.type)
        columns.append(column)
        fields.append(shared.with_type(column.type))
    return record_batch(columns, pa.schema(fields, batch.schema.metadata), len(batch))


def check_encodable(schemas: FileSchemas, mapping: ColumnMapping) -> list[Leaf]:
    """Refuses files that the mapping cannot encode, or encodes unalike. Returns their leaves."""
    _check_names(schemas, mapping)
    leaves = {}
    for path, schema in schemas.items():
        try:
            leaves[path] = leaves_of(schema, mapping)
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
    _check_kinds(leaves)
    _check_times(leaves)
    return [leaf for file_leaves in leaves.values() for leaf in file_leaves]


def check_alike(schemas: FileSchemas, mapping: ColumnMapping) -> None:
    """Refuses files that disagree on a column's kind.

    A column that cannot be encoded at all may pass, because a later step may convert it.
    """
    check_whole_columns(schemas, mapping)
    check_carried_agree(schemas, mapping)
    leaves: dict[str, list[Leaf]] = {path: [] for path in schemas}
    for path, schema in schemas.items():
        for column in schema:
            with suppress(DataError):
                leaves[path] += leaves_of(pa.schema([column]), mapping)
    _check_kinds(leaves)
    _check_times(leaves)


def check_whole_columns(schemas: FileSchemas, mapping: ColumnMapping) -> None:
    """Refuses a choice of columns that names an unknown one, or leaves out only a part of one."""
    _check_names(schemas, mapping)
    for name in set(mapping.exclude).difference(*(schema.names for schema in schemas.values())):
        raise OptionError(
            f'exclude names "{name}", a part of a column. Leave it out when encoding.'
        )


def _check_names(schemas: FileSchemas, mapping: ColumnMapping) -> None:
    known = dict.fromkeys(name for schema in schemas.values() for name in column_paths(schema))
    check_named_columns(mapping, known)


def _check_kinds(leaves: Mapping[str, list[Leaf]]) -> None:
    first_seen: dict[tuple[str, bool], tuple[Leaf, Kind, str]] = {}
    features = (
        (name, kind, leaf, path)
        for path, file_leaves in leaves.items()
        for leaf in file_leaves
        for name, kind in leaf.features
        if kind is not Kind.NONE
    )
    for name, kind, leaf, path in features:
        other, known, where = first_seen.setdefault((name, leaf.is_sequence), (leaf, kind, path))
        if leaf.is_raw and other.is_raw and _differ(leaf.type, other.type):
            raise DataError(
                f'The raw feature "{name}" would hold {other.type} from {where} but {leaf.type} '
                f"from {path}.\nGive the files one type, or drop its cast."
            )
        if known is not kind:
            raise DataError(
                f'The feature "{name}" would be {known.label} from {where} ({other.type}) but '
                f"{kind.label} from {path} ({leaf.type}).\n"
                "Cast it to one kind (ParquetToTFRecord's cast, --cast), or leave it out."
            )


def _check_times(leaves: Mapping[str, list[Leaf]]) -> None:
    first_seen: dict[tuple[str, bool], tuple[str, str]] = {}
    for path, leaf in ((file, own) for file in leaves for own in leaves[file]):
        if meaning := leaf.time_meaning:
            known, where = first_seen.setdefault((leaf.name, leaf.is_sequence), (meaning, path))
            if known != meaning:
                raise DataError(
                    f'The feature "{leaf.name}" would be {known} from {where} but {meaning} from '
                    f"{path}, and their numbers mean different things.\n"
                    "Give the files one type, or leave it out (exclude, --exclude)."
                )


def _differ(first: pa.DataType, second: pa.DataType) -> bool:
    return first != second and pa.null() not in (first, second)
