"""A schema that carries, in its metadata, all else that decoding its records needs.

`describe` gives such a schema, so whatever takes a schema needs no options beside it.
"""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeAlias, cast

import numpy as np
import pyarrow as pa

from beam_tfrecord._errors import DataError
from beam_tfrecord._json_values import from_json, to_json

from .features import Feature, Kind
from .leaves import Leaf, column_paths
from .mapping import BY_COLUMN, EVERY_OTHER_COLUMN, ColumnMapping, MappingOptions

# For each feature that every record has: its number of values, or None if that varies.
Lengths: TypeAlias = Mapping[str, int | None]
_KEY = b"beam_tfrecord.description"
_MARK = b"beam_tfrecord.feature_list"  # Its value is the feature list's name.


def common_lengths(first: Lengths | None, second: Lengths | None) -> Lengths | None:
    """Returns what holds for the records of both. None stands for no records."""
    if first is None or second is None or first == second:
        return second if first is None else first
    return {
        name: length if length == second[name] else None
        for name, length in first.items()
        if name in second
    }


class Completeness:
    """An `OnFeatures` that keeps the `lengths` of all that it has been shown."""

    def __init__(self) -> None:
        self.lengths: Lengths | None = None

    def __call__(self, features: list[Feature]) -> None:
        lengths: dict[str, int | None] = {}
        for feature in features:
            cells = feature.cells
            if not feature.rows.length:
                return
            if feature.steps or feature.kind is Kind.NONE:
                continue
            if cells.present is None or cells.present.all():
                own = np.ones(1) if cells.offsets is None else np.diff(cells.offsets)
                lengths[feature.name] = int(own[0]) if (own == own[0]).all() else None
        self.lengths = common_lengths(self.lengths, lengths)


@dataclass(frozen=True)
class Encoding:
    """How rows became records."""

    options: Mapping[str, Any] = field(default_factory=dict)  # those of `MappingOptions`
    sequence_columns: Sequence[str] = ()
    folder_columns: Sequence[str] = ()  # which the files' folders give, and no record holds
    complete_features: Lengths = field(default_factory=dict)

    def attached_to(self, schema: pa.Schema) -> pa.Schema:
        return schema.with_metadata({_KEY: json.dumps(to_json(asdict(self)))})

    @classmethod
    def of(cls, schema: pa.Schema | None) -> "Encoding":
        """Returns what a schema carries. That is nothing, unless it comes from `describe`."""
        text = ((None if schema is None else schema.metadata) or {}).get(_KEY)
        return cls() if text is None else cls(**from_json(json.loads(text)))

    def within(self, schema: pa.Schema) -> "Encoding":
        """Returns what holds for these columns, without the promise that any is complete."""
        folders = [name for name in self.folder_columns if name in schema.names]
        paths = {
            EVERY_OTHER_COLUMN,
            *column_paths(item for item in schema if item.name not in folders),
        }
        options = {
            name: {path: value[path] for path in value if path in paths}
            if name in BY_COLUMN
            else value
            for name, value in self.options.items()
        }
        return Encoding(options, [name for name in self.sequence_columns if name in paths], folders)

    def may_lack(self, leaf: Leaf, name: str, is_nullable: bool) -> bool:
        """Returns whether a record may lack this feature of the leaf."""
        # A fill or a shape may be that of only one of the runs that wrote a data set.
        in_doubt = bool(self.options) and (bool(leaf.shape) or leaf.null_fill is not None)
        return (is_nullable or in_doubt) and name not in self.complete_features

    def with_complete(self, lengths: Lengths | None) -> "Encoding":
        return replace(self, complete_features=lengths or {})

    def mapping(self, given: MappingOptions) -> ColumnMapping:
        """Returns the mapping of these options, with the user's own on top."""
        options = dict(self.options)
        for name, value in given.items():
            if name in BY_COLUMN and isinstance(value, Mapping):
                options[name] = {**options.get(name, {}), **value}
            elif value is not None or name not in options:
                options[name] = value
        return ColumnMapping.of(cast(MappingOptions, options))


def schema_of_records(schema: pa.Schema) -> pa.Schema:
    """Returns a user's schema without what `Encoding` adds: its metadata and its folder columns."""
    if _KEY not in (schema.metadata or {}):
        return schema
    folders = Encoding.of(schema).folder_columns
    return pa.schema([column for column in schema if column.name not in folders])


def column_name(name: str, is_list: bool, context_names: Container[str]) -> str:
    """Returns a feature's column name: its own, unless a feature list needs a prefix.

    It needs one if a context feature has the same name.
    """
    return f"feature_lists/{name}" if is_list and name in context_names else name


def marked(field: pa.Field, feature_name: str) -> pa.Field:
    """Returns the field with a mark that says which feature list it holds.

    Its type cannot tell, so the mark is in its metadata, which Parquet keeps.
    """
    return field.with_metadata({_MARK: feature_name.encode()})


def with_marked_lists(mapping: ColumnMapping, *schemas: pa.Schema) -> ColumnMapping:
    """Returns the mapping with the marked columns as its sequence columns, unless it names any."""
    marks = {column: name for schema in schemas for column, name in _marks(schema, mapping).items()}
    if mapping.sequence_columns or not marks:
        return mapping
    prefixed = {
        column: name for column, name in marks.items() if column == column_name(name, True, [name])
    }
    return replace(mapping, sequence_columns=tuple(marks), rename={**prefixed, **mapping.rename})


def check_marks_agree(schemas: Mapping[str, pa.Schema], mapping: ColumnMapping) -> None:
    """Refuses files, given by path, that mark a column in one and not in another."""
    if mapping.sequence_columns:
        return
    marks = {path: _marks(schema, mapping) for path, schema in schemas.items()}
    for column, where in {column: path for path in marks for column in marks[path]}.items():
        for path, schema in schemas.items():
            if column not in marks[path] and schema.get_field_index(column) >= 0:
                raise DataError(
                    f'column "{column}" was a feature list in {where}, but not in {path}.\n'
                    "Convert them apart, or name it in sequence_columns (--sequence-columns)."
                )


def _marks(schema: pa.Schema, mapping: ColumnMapping) -> dict[str, str]:
    """Returns the feature list's name for each marked column that the mapping keeps."""
    return {
        field.name: field.metadata[_MARK].decode(errors="replace")
        for field in schema
        if _MARK in (field.metadata or ()) and mapping.selects([field.name])
    }
