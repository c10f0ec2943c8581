"""Works out the described schema of a conversion's records, and merges those of several jobs.

A described schema is one whose fields carry their `Encoding`: see field_metadata.py.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import pyarrow as pa

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.common_types import common_field, common_type, with_common_metadata
from beam_tfrecord._arrow.nested import item_field
from beam_tfrecord._arrow.types import is_bytes, is_time, item_type, wrapped_type
from beam_tfrecord._errors import BadValue, DataError

from .class_names import with_features_in_fields
from .features import Kind
from .field_metadata import Encoding, common_lengths, schema_of_records
from .leaves import Leaf, leaves_of, natural_kind
from .mapping import BY_COLUMN, NULL_ITEM_POLICIES, SHARED, ColumnMapping
from .values import from_values


def described_schema(
    schema: pa.Schema, mapping: ColumnMapping, file_leaves: Sequence[Leaf], folders: Sequence[str]
) -> pa.Schema:
    """Returns the columns that are written, to records or as `folders`, with their `Encoding`.

    `schema` is the merged schema of all the input. `file_leaves` are the leaves of the individual
    files, whose types may differ from it.
    """
    types: dict[str, set[pa.DataType]] = {}
    for leaf in file_leaves:
        types.setdefault(leaf.paths[-1], set()).add(leaf.type)
    schema = with_features_in_fields(schema)
    leaves = [leaf for leaf in leaves_of(schema, mapping) if leaf.paths[-1] in types]
    by_column = {index: list(group) for index, group in groupby(leaves, _column_index)}
    pruner = _Pruner(mapping, partial(_type_holding_all_values, mapping, types))
    fields = [
        field if field.name in folders else pruner.field(field, by_column[index], 1)
        for index, field in enumerate(schema)
        if index in by_column or field.name in folders
    ]
    types_with_nan = (pa.types.is_floating, is_time)
    with_nulls = {
        leaf.paths[0]
        for leaf in file_leaves
        if leaf.has_pandas_nulls and any(test(leaf.type) for test in types_with_nan)
    }
    fields = [item.with_nullable(True) if item.name in with_nulls else item for item in fields]
    options = {name: getattr(mapping, name) for name in (*SHARED, *BY_COLUMN, "column_options")}
    return Encoding(options, mapping.sequence_columns, folders).attached_to(pa.schema(fields))


def with_cast_types(described: pa.Schema) -> pa.Schema:
    """Returns a described schema in which a column that was cast has its new kind's type."""
    mapping = Encoding.of(described).mapping({})

    def type_of(leaf: Leaf) -> pa.DataType:
        is_cast = not leaf.is_raw and leaf.kind is not natural_kind(leaf.type)
        return _PLAIN_TYPES[leaf.kind] if is_cast else leaf.type

    pruner, by_column = (
        _Pruner(mapping, type_of),
        groupby(described_leaves(described), _column_index),
    )
    return pa.schema(pruner.field(described.field(i), list(group), 1) for i, group in by_column)


def _column_index(leaf: Leaf) -> int:
    return leaf.route[0]


class _Pruner:
    """Rebuilds a column's field with only the leaves that are written.

    `type_of` gives each leaf its new type.
    """

    def __init__(self, mapping: ColumnMapping, type_of: Callable[[Leaf], pa.DataType]) -> None:
        self._mapping, self._type_of = mapping, type_of

    def field(self, field: pa.Field, leaves: list[Leaf], structs: int) -> pa.Field:
        """Returns `field` with only these leaves. `structs` is the length of the route to it."""
        empty_lists = self._mapping.of_column(leaves[0].paths[0]).empty_lists
        loses_empty = empty_lists == "null" and any(leaf.depth for leaf in leaves)
        data_type = self._type(field.type, leaves, structs)
        return field.with_type(data_type).with_nullable(field.nullable or loses_empty)

    def _type(self, data_type: pa.DataType, leaves: list[Leaf], structs: int) -> pa.DataType:
        leaf = leaves[0]
        if compat.is_tensor(data_type):
            return data_type
        if (inner := wrapped_type(data_type)) is not None:
            new = self._type(inner, leaves, structs)
            return data_type if new == inner else new
        if (item := item_type(data_type)) is not None:
            new = self._type(item, leaves, structs)
            may_shrink = pa.types.is_fixed_size_list(data_type) and leaf.null_items == "drop"
            if new == item and not (may_shrink and not leaf.shape):
                return data_type
            return pa.list_(item_field(data_type).with_type(new))
        if not pa.types.is_struct(data_type):
            return self._type_of(leaf)
        if len(leaf.route) == structs:  # A vector.
            return data_type
        children = groupby(leaves, lambda leaf: leaf.route[structs])
        return pa.struct(
            self.field(data_type[i], list(group), structs + 1) for i, group in children
        )


def _type_holding_all_values(
    mapping: ColumnMapping, types: Mapping[str, set[pa.DataType]], leaf: Leaf
) -> pa.DataType:
    """Returns the leaf's type if that holds every value written, or else its kind's plain type.

    The leaf's type may not do: a cast can join files of different types, and a fill value may lie
    outside it, as -1 does for uint8.
    """
    if leaf.is_raw:
        return leaf.type
    plain = _PLAIN_TYPES[leaf.kind]
    if any(common_type(leaf.type, file_type) != leaf.type for file_type in types[leaf.paths[-1]]):
        return plain
    fill = leaf.null_fill if leaf.is_scalar else leaf.null_items
    if fill is None or fill in NULL_ITEM_POLICIES:
        return leaf.type
    if pa.types.is_null(leaf.type):
        return plain
    try:
        from_values(
            pa.array([fill], leaf.kind.arrow_type), leaf.type, mapping.of_column(leaf.paths[0])
        )
    except BadValue:
        return plain
    return leaf.type


def _type_of_kind(leaf: Leaf) -> pa.DataType:
    """Returns one type for all the types that encode as this leaf does, such as int64 for int8.

    A time keeps its type, because a timestamp, a date and a count mean different things by the same
    number.
    """
    if leaf.is_raw or is_time(leaf.type):
        return leaf.type
    is_binary = is_bytes(leaf.type) and not compat.is_text(leaf.type)
    return pa.string() if leaf.kind is Kind.BYTES and not is_binary else _PLAIN_TYPES[leaf.kind]


def _as_encoded(schema: pa.Schema, leaves: Sequence[Leaf], name: str) -> pa.Field:
    """Returns a column of a described schema with the `_type_of_kind` of each of its leaves."""
    column_leaves = [leaf for leaf in leaves if leaf.paths[0] == name]
    pruner = _Pruner(Encoding.of(schema).mapping({}), _type_of_kind)
    return (
        pruner.field(schema.field(name), column_leaves, 1) if column_leaves else schema.field(name)
    )


_PLAIN_TYPES = {**{kind: kind.arrow_type for kind in Kind}, Kind.BYTES: pa.binary()}


def merged_description(old: pa.Schema, new: pa.Schema) -> pa.Schema:
    """Returns the described schema that decodes the records of both schemas.

    Raises DataError if a feature would change its meaning. Its text is a clause that says what
    differs, for the caller to put in a sentence.
    """
    if old.equals(new, check_metadata=True):
        return new
    before, after = Encoding.of(old), Encoding.of(new)
    old_leaves, new_leaves = described_leaves(old), described_leaves(new)
    _check_features_agree(old_leaves, new_leaves)
    fields = {field.name: field.with_nullable(True) for field in (*old, *new)}
    for name in sorted(set(old.names) & set(new.names)):
        for option in ("time_unit", "separator", "uint64"):
            values = [each.shared_options(name)[option] for each in (before, after)]
            if values[0] != values[1]:
                raise DataError(f'{option} would change from "{values[0]}" to "{values[1]}"')
        common = common_field(old.field(name), new.field(name)) or common_field(
            _as_encoded(old, old_leaves, name), _as_encoded(new, new_leaves, name)
        )
        if common is None:
            types = old.field(name).type, new.field(name).type
            raise DataError(f'column "{name}" would change from {types[0]} to {types[1]}')
        fields[name] = with_common_metadata(common, new.field(name))
    shared = {name: before.shared_options(name) for name in old.names}
    shared |= {name: after.shared_options(name) for name in new.names}
    options: dict[str, object] = {"column_options": shared}
    for name in BY_COLUMN:
        options[name] = {**before.options.get(name, {}), **after.options.get(name, {})}
    encoding = replace(
        after,
        options=options,
        sequence_columns=list(dict.fromkeys([*before.sequence_columns, *after.sequence_columns])),
        complete_features=common_lengths(before.complete_features, after.complete_features) or {},
    )
    merged = encoding.attached_to(pa.schema(fields.values()))
    # An option from one schema must not change how a column of the other is read.
    _check_features_agree([*old_leaves, *new_leaves], described_leaves(merged))
    return merged


def described_leaves(schema: pa.Schema) -> list[Leaf]:
    """Returns the leaves that the records of a described schema hold."""
    return leaves_of(schema_of_records(schema), Encoding.of(schema).mapping({}))


def _check_features_agree(old: Sequence[Leaf], new: Sequence[Leaf]) -> None:
    """Raises DataError if a feature has another kind or `_form` in `new` than in `old`."""
    by_name = {(leaf.name, leaf.is_sequence): leaf for leaf in new if leaf.kind}
    by_path = {leaf.paths[-1]: leaf for leaf in new if leaf.kind}
    for leaf in (leaf for leaf in old if leaf.kind):
        other = by_name.get((leaf.name, leaf.is_sequence)) or by_path.get(leaf.paths[-1])
        if other and other.kind is not leaf.kind:
            kinds = f"from {leaf.kind.label} to {other.kind.label}"
            raise DataError(f'the feature "{leaf.name}" would change its kind {kinds}')
        if other and _form(other) != _form(leaf):
            raise DataError(f"{leaf.subject} would change its feature's name, nesting or shape")


def _form(leaf: Leaf) -> tuple[object, ...]:
    """Returns what, beside its kind, decides how a leaf's values lie in a record."""
    return (
        leaf.name,
        leaf.paths,
        leaf.depth,
        leaf.is_sequence,
        leaf.shape,
        leaf.is_raw and leaf.type,
    )
