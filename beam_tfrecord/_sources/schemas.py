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
    """Returns a schema with the columns of all `schemas`, and the `last` columns at its end."""
    fields: dict[str, pa.Field] = {}
    for schema in schemas:
        for column in schema:
            known = fields.setdefault(column.name, column)
            if known != column:
                known = _wider(known, column)
            # The first encoding is kept. `check_carried_agree` checks that the files agree.
            fields[column.name] = with_common_metadata(known, column, kept=ENCODING_KEY)
    for name, count in Counter(name for schema in schemas for name in set(schema.names)).items():
        if count < len(schemas):
            fields[name] = fields[name].with_nullable(True)
    order = [name for name in fields if name not in last]
    return pa.schema([fields[name] for name in (*order, *last) if name in fields])


def _wider(first: pa.Field, second: pa.Field) -> pa.Field:
    """Returns a field that can hold the values of both fields, or else the first field."""
    return common_field(first, second) or first.with_nullable(first.nullable or second.nullable)


def _widens(narrow: pa.DataType, wide: pa.DataType) -> bool:
    """Returns whether a cast from `narrow` to `wide` can neither fail nor change a feature.

    Other widening casts can: a float32 gets more digits as text, and a time may overflow.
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
    """Returns a file's batch with the columns of the `merged` schema.

    A column gets its merged type only if the cast cannot change its feature. A column that the
    batch lacks is filled with its value in `constants`, or else with nulls.
    """
    stored, columns, fields = batch.schema, [], []
    if len(stored) and stored.equals(merged):
        return batch.replace_schema_metadata(metadata)
    for wanted in merged:
        if (index := stored.get_field_index(wanted.name)) >= 0:
            column = batch.column(index)
        elif wanted.name in constants:
            column = pa.repeat(constants[wanted.name], len(batch))
        else:
            column = pa.nulls(len(batch))
        if _widens(column.type, wanted.type):
            is_null = pa.types.is_null(column.type)
            column = pa.nulls(len(batch), wanted.type) if is_null else column.cast(wanted.type)
        columns.append(column)
        fields.append(wanted if column.type == wanted.type else wanted.with_type(column.type))
    return record_batch(columns, pa.schema(fields, metadata), len(batch))


def with_common_types(batch: pa.RecordBatch, merged: pa.Schema) -> pa.RecordBatch:
    """Casts the columns that `conform` left in their own types, wherever the values fit."""
    if batch.schema.equals(merged):
        return batch
    columns, fields = [], []
    for stored, wanted in zip(batch.columns, merged, strict=True):
        column = stored
        if common_type(wanted.type, stored.type) == wanted.type:
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                column = widened(stored, wanted.type)
        columns.append(column)
        fields.append(wanted.with_type(column.type))
    return record_batch(columns, pa.schema(fields, batch.schema.metadata), len(batch))


def check_encodable(schemas: FileSchemas, mapping: ColumnMapping) -> list[Leaf]:
    """Returns the leaves of all files, after checking that the mapping encodes them alike."""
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
    """Refuses a mapping that names an unknown column, or excludes only a part of a column."""
    _check_names(schemas, mapping)
    for name in set(mapping.exclude).difference(*(schema.names for schema in schemas.values())):
        raise OptionError(
            f'exclude names "{name}", a part of a column. Leave it out when encoding.'
        )


def _check_names(schemas: FileSchemas, mapping: ColumnMapping) -> None:
    known = dict.fromkeys(name for schema in schemas.values() for name in column_paths(schema))
    check_named_columns(mapping, known)


def _check_kinds(leaves: Mapping[str, list[Leaf]]) -> None:
    """Refuses a feature that has different kinds, or different raw types, in two files."""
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
    """Refuses a feature whose times would mean different things in two files."""
    first_seen: dict[tuple[str, bool], tuple[str, str]] = {}
    for path, leaf in ((file, leaf) for file in leaves for leaf in leaves[file]):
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
