"""Decodes tf.Example and tf.SequenceExample records to Arrow."""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from typing_extensions import Unpack

from beam_tfrecord._arrow.arrays import allocate, byte_strings, from_byte_strings, record_batch
from beam_tfrecord._arrow.nested import list_array
from beam_tfrecord._arrow.records import Records, as_records
from beam_tfrecord._errors import OptionError, RowError
from beam_tfrecord._kernels import decoder

from .assemble import assemble
from .encode import checked_leaves
from .features import Feature, Kind, Level
from .leaves import Leaf
from .mapping import ColumnMapping, MappingOptions
from .values import zeros

Wanted: TypeAlias = tuple[str, bool, Kind]  # name, is a feature list, kind or NONE for any


class KindConflict(RowError):
    """A feature's kind differs from the schema's, or from an earlier record's."""


class TooManyFeatures(RowError):
    """The batch has too many different names to give each a column."""


def decode_examples(
    records: pa.Array | pa.ChunkedArray | Iterable[bytes],
    schema: pa.Schema | None = None,
    **mapping: Unpack[MappingOptions],
) -> pa.RecordBatch:
    """Decodes serialized tf.Examples.

    Args:
      records: An Arrow binary array, or a list of bytes.
      schema: The Arrow schema to restore; other features are skipped. Without one, each
        feature is a `large_list` column, sorted by name, as in tfx-bsl.
      **mapping: The options that the records were encoded with: see `encode_examples`.
    """
    return decode(as_records(records), schema, ColumnMapping.of(mapping))


def decode_sequence_examples(
    records: pa.Array | pa.ChunkedArray | Iterable[bytes],
    schema: pa.Schema | None = None,
    **mapping: Unpack[MappingOptions],
) -> pa.RecordBatch:
    """Decodes serialized tf.SequenceExamples.

    Args:
      records: An Arrow binary array, or a list of bytes.
      schema: The Arrow schema to restore. A list column is read from the context or from the
        feature lists, wherever the records have it. Without a schema, a context feature is a
        `large_list` column and a feature list a `large_list` of those.
      **mapping: As for `decode_examples`.
    """
    return decode(as_records(records), schema, ColumnMapping.of(mapping), sequences=True)


def decode(
    records: Records, schema: pa.Schema | None, mapping: ColumnMapping, sequences: bool = False
) -> pa.RecordBatch:
    """Returns one row for each record. With `sequences`, they are read as SequenceExamples."""
    if schema is None:
        return _decode_as_lists(records, mapping, sequences)
    leaves = schema_leaves(schema, mapping)
    as_steps = [replace(leaf, is_sequence=True) for leaf in leaves if sequences]
    wanted = [
        (name, leaf.is_sequence, kind) for leaf in leaves + as_steps for name, kind in leaf.features
    ]
    found = {
        (item.name, item.steps is not None): item for item in parse(records, wanted, sequences)
    }
    in_steps = _choose_feature_lists(leaves, as_steps, found)
    leaves = [in_steps.get(leaf.route, leaf) for leaf in leaves]

    by_column: dict[int, list[Leaf]] = {}
    if mapping.columns is None:
        by_column = {index: [] for index in range(len(schema))}
    for leaf in leaves:
        by_column.setdefault(leaf.route[0], []).append(leaf)
    columns = [
        assemble(schema.field(index), parts, found, len(records), mapping)
        for index, parts in by_column.items()
    ]
    kept = pa.schema([schema.field(index) for index in by_column], schema.metadata)
    return record_batch(columns, kept, len(records))


def schema_leaves(schema: pa.Schema, mapping: ColumnMapping) -> list[Leaf]:
    """Returns the `checked_leaves` of a user's schema, after checking that it is one."""
    if not isinstance(schema, pa.Schema):
        raise OptionError(f"schema must be a pyarrow.Schema, not {type(schema).__name__}.")
    return checked_leaves(schema, mapping)


def _choose_feature_lists(
    leaves: list[Leaf], as_steps: list[Leaf], found: dict[tuple[str, bool], Feature]
) -> dict[tuple[int, ...], Leaf]:
    """Returns the leaves that these records hold as feature lists, by their routes."""

    def first_row(leaf: Leaf) -> int | None:
        present = found[leaf.features[0][0], leaf.is_sequence].rows.present
        return 0 if present is None else int(present.argmax()) if present.any() else None

    chosen = {leaf.route: leaf for leaf in as_steps if first_row(leaf) is not None}
    for leaf in leaves:
        if leaf.route in chosen and not leaf.depth:
            reason = "it is a feature list, but no list in the schema.\nCorrect the schema."
            row = first_row(chosen[leaf.route])
            raise RowError(reason, row or 0, f'feature "{leaf.name}"', "record")
        if leaf.route in chosen and (row := first_row(leaf)) is not None:
            reason = "it is both in the context and a feature list.\nDecode without a schema."
            raise RowError(reason, row, f'feature "{leaf.name}"', "record")
    return chosen


def _decode_as_lists(records: Records, mapping: ColumnMapping, sequences: bool) -> pa.RecordBatch:
    """Decodes without a schema: each feature becomes a list column, sorted by name."""
    wanted = None
    if mapping.columns is not None:
        names = [mapping.rename.get(name, name) for name in mapping.columns]
        wanted = [(name, is_list, Kind.NONE) for name in names for is_list in {False, sequences}]
    features = parse(records, wanted, sequences)
    if wanted and sequences:
        lists = {item.name for item in features if item.steps is not None and _occurs(item)}
        features = [
            item
            for item in features
            if _occurs(item) or (item.steps is None and item.name not in lists)
        ]
    original = {feature: column for column, feature in mapping.rename.items()}
    context = {item.name for item in features if item.steps is None}
    names = [column_name(item.name, item.steps is not None, context) for item in features]
    columns = sorted(
        (
            (original.get(name, name), as_list_array(item))
            for name, item in zip(names, features, strict=True)
        ),
        key=lambda column: column[0],
    )
    schema = pa.schema([(name, array.type) for name, array in columns])
    return record_batch([array for _, array in columns], schema, len(records))


def _occurs(feature: Feature) -> bool:
    return feature.rows.present is None or bool(feature.rows.present.any())


def column_name(name: str, is_list: bool, context_names: Container[str]) -> str:
    """Returns a feature's column name: its own, unless a feature list needs a prefix.

    It needs one if a context feature has the same name.
    """
    return f"feature_lists/{name}" if is_list and name in context_names else name


def as_list_array(feature: Feature) -> pa.Array:
    """Returns a feature as a large_list column, in the form that tfx-bsl gives.

    A row is null if its key is absent or has no kind. If no record gives a kind, the null type
    stands in for the list of values.
    """
    if feature.kind is Kind.NONE:
        array = pa.nulls(feature.cells.length)
    else:
        array = _large_list(feature.cells, feature.values)
    return array if feature.steps is None else _large_list(feature.steps, array)


def _large_list(level: Level, items: pa.Array) -> pa.Array:
    return list_array(pa.large_list(items.type), level.explicit_offsets(), items, level.present)


def parse(records: Records, wanted: list[Wanted] | None, sequences: bool) -> list[Feature]:
    """Runs the decoder kernel, and returns the `wanted` features or, if that is None, all.

    The kernel's errors are raised as RowError.
    """
    request = None
    if wanted is not None:
        request = [(name.encode(), is_list, int(kind)) for name, is_list, kind in wanted]
    try:
        columns = decoder.decode_records(*byte_strings(records), request, sequences, allocate)
    except decoder.Malformed as error:
        reason = (
            "the bytes are not a tf.Example or tf.SequenceExample.\nRead them as plain records."
        )
        raise RowError(reason, error.args[0], unit="record") from None
    except decoder.WrongKind as error:
        row, name, found, expected = error.args
        name = name.decode(errors="replace")
        declared = any(item[0] == name and item[2] for item in wanted or ())
        reason = f"it holds {Kind(found).label} values, but " + (
            f"the schema needs {Kind(expected).label}.\nCorrect the schema, or its cast."
            if declared
            else f"earlier records hold {Kind(expected).label}.\nLeave it out (columns, --columns)."
        )
        raise KindConflict(reason, row, f'feature "{name}"', "record") from None
    except decoder.HasFeatureLists as error:
        reason = (
            "it is a tf.SequenceExample, and its feature lists would be lost.\n"
            "Use decode_sequence_examples, or pass sequence_examples=True."
        )
        raise RowError(reason, error.args[0], unit="record") from None
    except decoder.TooManyFeatures as error:
        reason = (
            f"{error.args[1]:,} different feature names are too many to decode without a schema.\n"
            "Name the ones that you need (schema, columns)."
        )
        raise TooManyFeatures(reason, error.args[0], unit="record") from None
    return [_feature(*column) for column in columns]


def _feature(
    name: bytes,
    first_row: int,
    kind_number: int,
    count: int,
    data: memoryview,
    byte_offsets: memoryview,
    levels: list[tuple[int, memoryview | None, memoryview | None]],
) -> Feature:
    try:
        text = name.decode()
    except UnicodeDecodeError:
        reason = f"the feature name {name[:60]!r} is not UTF-8, so this is not a tf.Example."
        raise RowError(reason, first_row, unit="record") from None
    kind = Kind(kind_number)
    if count == 0:
        values = zeros(kind, 0)
    elif kind is Kind.BYTES:
        values = from_byte_strings(byte_offsets, data)
    else:
        values = pa.Array.from_buffers(kind.arrow_type, count, [None, pa.py_buffer(data)])
    *steps, cells = (
        Level(length)
        if offsets is None or present is None
        else Level(length, np.frombuffer(offsets, np.int64), np.frombuffer(present, np.bool_))
        for length, offsets, present in levels
    )
    return Feature(text, kind, values, cells, steps[0] if steps else None)
