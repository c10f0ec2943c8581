"""Stores in each Arrow field's metadata the options that decode and encode its features.

A field is said to "carry" these options, and a schema of such fields is "described". `describe`
returns such a schema, so code that takes it, or only some of its fields, needs no other options.
Each field has one JSON object, its "facts", which leaves out any default value:

    column            the field's name, to notice that a user has changed it
    rename, cast, ... its options. A `BY_COLUMN` option is keyed by "" for the column, or "/child"
    folder            whether the column comes from folders' names, and is in no record
    complete          the `Lengths` of its features
    in_sequences      whether its records are SequenceExamples

The last three are true only of the files that were described, so decoded rows omit them.
"""

import json
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from beam_tfrecord._errors import DataError
from beam_tfrecord._json_values import from_json, to_json

from .features import Feature, Kind
from .leaves import Leaf, column_paths, leaves_of
from .mapping import BY_COLUMN, EVERY_OTHER_COLUMN, SHARED, ColumnMapping, MappingOptions
from .rounding import Rounding

# For each feature that every record has: its number of values, or None if that varies.
Lengths: TypeAlias = Mapping[str, int | None]
_Facts: TypeAlias = Mapping[str, Any]  # one field's JSON object

ENCODING_KEY = b"beam_tfrecord.encoding"
# How release 0.2.0 marked a feature list in Parquet files. The value is the list's name.
_LIST_KEY = b"beam_tfrecord.feature_list"
_FILE_FACTS = ("folder", "complete", "in_sequences")
# Decoded rows omit these options too. They already hold the filled values, and any null in them
# was a null in its record as well.
_FILLS = ("fill_nulls", "null_items")


def common_lengths(first: Lengths | None, second: Lengths | None) -> Lengths | None:
    """Returns the `Lengths` of two sets of records together. None stands for no records."""
    if first is None or second is None or first == second:
        return second if first is None else first
    return {
        name: length if length == second[name] else None
        for name, length in first.items()
        if name in second
    }


class FeatureWatch:
    """An `OnFeatures` callback that accumulates the `rounding` of the encoded features.

    With `tracks_lengths`, it also accumulates their `lengths`.
    """

    def __init__(self, tracks_lengths: bool = False) -> None:
        self._tracks_lengths = tracks_lengths
        self.lengths: Lengths | None = None
        self.rounding = Rounding()

    def __call__(self, features: list[Feature]) -> None:
        roundings = [feature.rounding for feature in features if feature.rounding]
        self.rounding |= Rounding(
            frozenset(path for seen in roundings for path in seen.fractional),
            {path: value for seen in roundings for path, value in seen.rounded.items()},
        )
        if self._tracks_lengths:
            self._track_lengths(features)

    def _track_lengths(self, features: list[Feature]) -> None:
        lengths: dict[str, int | None] = {}
        for feature in features:
            cells = feature.cells
            if not feature.rows.length:
                return
            if feature.steps or feature.kind is Kind.NONE:
                continue
            if cells.present is None or cells.present.all():
                counts = np.ones(1) if cells.offsets is None else np.diff(cells.offsets)
                lengths[feature.name] = int(counts[0]) if (counts == counts[0]).all() else None
        self.lengths = common_lengths(self.lengths, lengths)


@dataclass(frozen=True)
class Encoding:
    """How rows became records: what all the fields of a schema carry, taken together."""

    # Keyed as `MappingOptions` is. If columns differ in a `SHARED` option, `column_options` too.
    options: Mapping[str, Any] = field(default_factory=dict)
    sequence_columns: Sequence[str] = ()
    folder_columns: Sequence[str] = ()
    complete_features: Lengths = field(default_factory=dict)
    sequence_example_columns: Collection[str] = ()

    @classmethod
    def of(cls, schema: pa.Schema | None) -> "Encoding":
        """Returns what a schema carries. A renamed field still stands for its original feature."""
        return _combine_facts({item.name: _facts_of(item) for item in schema or ()})

    def attached_to(self, schema: pa.Schema) -> pa.Schema:
        """Returns the schema with this encoding in its fields, in place of what they carried."""
        complete: dict[str, dict[str, int | None]] = {}
        if self.complete_features:
            in_records = pa.schema(item for item in schema if item.name not in self.folder_columns)
            for leaf in leaves_of(in_records, self.mapping({})):
                complete.setdefault(leaf.paths[0], {}).update(
                    (name, self.complete_features[name])
                    for name, _ in leaf.features
                    if name in self.complete_features and not leaf.is_sequence
                )
        lists = set(self.sequence_columns)
        fields = [
            _with_facts(item, self._facts(item, lists, complete.get(item.name))) for item in schema
        ]
        return pa.schema(fields, schema.metadata)

    def _facts(self, column: pa.Field, lists: set[str], complete: Lengths | None) -> _Facts:
        """Returns the part of this encoding that one column carries."""
        parts = {path: path[len(column.name) :] for path in column_paths([column])}
        shared = self.shared_options(column.name)
        facts: dict[str, object] = {
            name: value for name, value in shared.items() if value != SHARED[name]
        }
        for name in BY_COLUMN:
            values = self.options.get(name) or {}
            by_part = {part: values[path] for path, part in parts.items() if path in values}
            if name == "null_items" and values.get(EVERY_OTHER_COLUMN, "error") != "error":
                by_part[EVERY_OTHER_COLUMN] = values[EVERY_OTHER_COLUMN]
            facts[name] = by_part
        facts |= {
            "sequence_columns": [part for path, part in parts.items() if path in lists],
            "folder": column.name in self.folder_columns,
            "complete": complete,
            "in_sequences": bool(lists or self.sequence_example_columns),
        }
        return {"column": column.name, **{name: value for name, value in facts.items() if value}}

    def shared_options(self, column: str) -> dict[str, str]:
        """Returns a column's value of each `SHARED` option."""
        overrides = self.options.get("column_options", {}).get(column, {})
        return {
            name: overrides.get(name) or self.options.get(name) or SHARED[name] for name in SHARED
        }

    def may_lack(self, leaf: Leaf, name: str, is_nullable: bool) -> bool:
        """Returns whether a record may lack this feature of the leaf."""
        # A fill value or a shape does not prove that the feature is always there. If several jobs
        # wrote the data set, only one of them may have had that option.
        in_doubt = bool(self.options) and (bool(leaf.shape) or leaf.null_fill is not None)
        return (is_nullable or in_doubt) and name not in self.complete_features

    def with_complete(self, lengths: Lengths | None) -> "Encoding":
        return replace(self, complete_features=lengths or {})

    def mapping(self, given: MappingOptions) -> ColumnMapping:
        """Returns the mapping of these options, overridden by the user's `given` options."""
        return self.as_defaults_for(ColumnMapping.of(given))

    def as_defaults_for(self, mapping: ColumnMapping) -> ColumnMapping:
        """Returns a user's mapping, with these options wherever the user has given none."""
        changes: dict[str, Any] = {
            name: self.options[name]
            for name in SHARED
            if self.options.get(name) and name not in mapping.stated
        }
        carried = set(mapping.carried)
        for name in BY_COLUMN:
            given = getattr(mapping, name)
            inherited = {
                path: tuple(value) if name == "shapes" else value
                for path, value in (self.options.get(name) or {}).items()
                if name not in mapping.stated or given.keys().isdisjoint(_covering_names(path))
            }
            changes[name] = {**given, **inherited}
            carried.update((name, path) for path in inherited)
        if not mapping.sequence_columns:
            changes["sequence_columns"] = tuple(self.sequence_columns)
            carried.update(("sequence_columns", path) for path in self.sequence_columns)
        column_options = {
            column: {name: value for name, value in shared.items() if name not in mapping.stated}
            for column, shared in self.options.get("column_options", {}).items()
        }
        return replace(
            mapping, **changes, column_options=column_options, carried=frozenset(carried)
        )


def _covering_names(path: str) -> list[str]:
    """Returns the keys under which an option applies to a path: "*", "a" and "a/b" for "a/b"."""
    return [EVERY_OTHER_COLUMN, *accumulate(path.split("/"), "{}/{}".format)]


def _combine_facts(columns: Mapping[str, _Facts]) -> Encoding:
    """Returns the encoding that these columns' facts make up. A column's facts may be empty."""
    if not any(columns.values()):
        return Encoding()
    options: dict[str, Any] = {name: {} for name in BY_COLUMN}
    for name, default in SHARED.items():
        values = {column: facts.get(name, default) for column, facts in columns.items()}
        options[name] = next(iter(values.values())) if len({*values.values()}) == 1 else default
        for column in (column for column in values if values[column] != options[name]):
            options.setdefault("column_options", {}).setdefault(column, {})[name] = values[column]
    wildcards = {
        column: facts.get("null_items", {}).get(EVERY_OTHER_COLUMN, "error")
        for column, facts in columns.items()
    }
    wildcards_agree = len({*wildcards.values()}) == 1
    options["null_items"] = (
        {EVERY_OTHER_COLUMN: wildcards.popitem()[1]} if wildcards_agree else wildcards
    )
    lists, complete = [], {}
    for column, facts in columns.items():
        if facts.get("column", column) != column:
            old_name = facts["column"].replace("/", facts.get("separator", "/"))
            options["rename"][column] = old_name
        for name in BY_COLUMN:
            parts = facts.get(name, {}).items()
            options[name].update(
                (column + part, value) for part, value in parts if part != EVERY_OTHER_COLUMN
            )
        lists += [column + part for part in facts.get("sequence_columns", ())]
        complete.update(facts.get("complete", {}))
    folders, in_sequences = (
        [column for column, facts in columns.items() if facts.get(name)]
        for name in ("folder", "in_sequences")
    )
    return Encoding(options, lists, folders, complete, in_sequences)


def _facts_of(column: pa.Field) -> _Facts:
    """Returns the facts that a field carries, also in the form that release 0.2.0 wrote."""
    metadata = column.metadata or {}
    if ENCODING_KEY in metadata:
        return _parse_facts(metadata[ENCODING_KEY], column.name)
    if _LIST_KEY not in metadata:
        return {}
    name = metadata[_LIST_KEY].decode(errors="replace")
    is_prefixed = column.name == column_name(name, True, [name])
    return {"sequence_columns": [""], **({"rename": {"": name}} if is_prefixed else {})}


@lru_cache(maxsize=4096)  # Every batch has the same metadata.
def _parse_facts(text: bytes, column: str) -> _Facts:
    """Parses and checks a field's facts, which may come from a file."""
    try:
        facts = dict(from_json(json.loads(text)))
        ColumnMapping.of({name: facts.get(name) for name in (*SHARED, *BY_COLUMN)})  # type: ignore[arg-type]
        # This raises TypeError unless all the names are strings.
        "".join([facts["column"], *facts.get("sequence_columns", ()), *facts.get("complete", {})])
    except (KeyError, TypeError, ValueError):
        raise DataError(
            f'column "{column}" has broken metadata under "{ENCODING_KEY.decode()}".\n'
            "Remove that from its field."
        ) from None
    return facts


def _with_facts(column: pa.Field, facts: _Facts) -> pa.Field:
    metadata = {
        key: value
        for key, value in (column.metadata or {}).items()
        if key not in (ENCODING_KEY, _LIST_KEY)
    }
    if facts:
        metadata[ENCODING_KEY] = json.dumps(to_json(facts), sort_keys=True)
    return column.with_metadata(metadata) if metadata else column.remove_metadata()


def is_described(column: pa.Field) -> bool:
    return bool(_facts_of(column))


def without_encoding(schema: pa.Schema) -> pa.Schema:
    return pa.schema([_with_facts(item, {}) for item in schema])


def schema_of_records(schema: pa.Schema) -> pa.Schema:
    """Returns a schema without the columns that folders give."""
    in_records = [item for item in schema if not _facts_of(item).get("folder")]
    return schema if len(in_records) == len(schema) else pa.schema(in_records, schema.metadata)


def as_rows(schema: pa.Schema) -> pa.Schema:
    """Returns the schema that decoded rows have, given a described schema.

    Its fields keep only the facts that are needed to encode the rows again.
    """

    def row_field(column: pa.Field, facts: _Facts) -> pa.Field:
        kept = {
            name: facts[name] for name in facts if name not in (*_FILE_FACTS, *_FILLS, "column")
        }
        if facts.get("column", column.name) != column.name:
            kept["rename"] = {**kept.get("rename", {}), "": renamed[column.name]}
        return _with_facts(column, kept and {"column": column.name, **kept})

    all_facts = list(map(_facts_of, schema))
    if not any(all_facts):
        return schema
    renamed = Encoding.of(schema).options["rename"]
    return pa.schema(map(row_field, schema, all_facts), schema.metadata)


def column_name(name: str, is_list: bool, context_names: Container[str]) -> str:
    """Returns the name of a feature's column.

    That is the feature's name, with a prefix if it is a feature list and a context feature has the
    same name.
    """
    return f"feature_lists/{name}" if is_list and name in context_names else name


def with_carried(mapping: ColumnMapping, *schemas: pa.Schema) -> ColumnMapping:
    """Returns the user's mapping, completed with the options that these schemas' fields carry."""
    columns = {item.name: _facts_to_encode_by(item) for schema in schemas for item in schema}
    return _combine_facts(columns).as_defaults_for(mapping) if any(columns.values()) else mapping


def _facts_to_encode_by(column: pa.Field) -> _Facts:
    """Returns the facts of a column that apply when it is encoded again.

    If the user has renamed the column, its `rename` is dropped, so that the feature gets the new
    name.
    """
    if not (facts := _facts_of(column)):
        return facts
    dropped = (*_FILE_FACTS, *_FILLS, "column")
    is_renamed = facts.get("column", column.name) != column.name
    return {k: facts[k] for k in facts if k not in dropped and not (is_renamed and k == "rename")}


def check_carried_agree(schemas: Mapping[str, pa.Schema], mapping: ColumnMapping) -> None:
    """Refuses files, given by path, in which one column carries different options."""
    first_seen: dict[str, tuple[pa.Field, str]] = {}
    for path, schema in schemas.items():
        for column in schema:
            other, where = first_seen.setdefault(column.name, (column, path))
            if _facts_to_encode_by(other) == _facts_to_encode_by(column) or not _is_kept(
                column, mapping
            ):
                continue
            ours, theirs = (with_carried(mapping, pa.schema([item])) for item in (other, column))
            if ours.sequence_columns != theirs.sequence_columns:
                marked, plain = (where, path) if ours.sequence_columns else (path, where)
                raise DataError(
                    f'column "{column.name}" was a feature list in {marked}, but not in {plain}.\n'
                    "Convert them apart, or name it in sequence_columns (--sequence-columns)."
                )
            for name in _differing_options(ours, theirs):
                raise DataError(
                    f'column "{column.name}" was decoded from records with one {name} in {where}, '
                    f"and has another in {path}.\nConvert them apart, or pass {name} to choose."
                )


def _is_kept(column: pa.Field, mapping: ColumnMapping) -> bool:
    return any(mapping.selects([column.name, path]) for path in column_paths([column]))


def _differing_options(first: ColumnMapping, second: ColumnMapping) -> Iterable[str]:
    return (name for name in (*SHARED, *BY_COLUMN) if getattr(first, name) != getattr(second, name))
