"""The columns that a data set's `key=value` folders hold: their types and their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.types import wrapped_type
from beam_tfrecord._example.field_metadata import Encoding, as_rows, schema_of_records
from beam_tfrecord._example.mapping import MappingOptions
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import (
    folder_column,
    folder_types,
    folder_value,
    folder_values,
    values_of,
)
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._files.splits import FileSet
from beam_tfrecord._options import name_list
from beam_tfrecord._sources.filters.row_filter import RowFilter, may_pass

from .evidence import Evidence


class FolderColumns:
    """Takes the folder columns out of a user's choice of columns, and adds them to decoded rows."""

    def __init__(self, schema: pa.Schema, options: MappingOptions) -> None:
        folders, given = Encoding.of(schema).folder_columns, options.get("columns")
        columns = schema.names if given is None else name_list(given)
        excluded = name_list(options.get("exclude") or ())
        self._order = {name: number for number, name in enumerate(schema.names)}
        kept = [name for name in folders if name in columns and name not in excluded]
        self.fields = list(as_rows(pa.schema(map(schema.field, kept))))
        own: dict[str, Any] = {}
        if folders:
            own = {"exclude": [name for name in excluded if name not in folders]}
            if given is not None:
                own["columns"] = [name for name in columns if name not in folders] or None
                if not own["columns"]:
                    own["exclude"] = [name for name in schema.names if name not in folders]
        self.options_for_records: MappingOptions = {**options, **own}  # type: ignore[typeddict-item]

    def schema_with(self, decoded: pa.Schema) -> pa.Schema:
        if not self.fields:
            return decoded
        return pa.schema(sorted([*decoded, *self.fields], key=lambda own: self._order[own.name]))

    def added_to(self, rows: pa.RecordBatch, path: str) -> pa.RecordBatch:
        if not self.fields:
            return rows
        texts = values_of(storage.absolute(path).split("/")[:-1])
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        for own in self.fields:
            columns[own.name] = folder_column(own, texts.get(own.name), len(rows), path)
        schema = self.schema_with(rows.schema)
        return record_batch([columns[name] for name in schema.names], schema, len(rows))


@dataclass(frozen=True)
class FolderChoice:
    """The options `partitions` and `partition_types`."""

    are_columns: bool = True
    types: Mapping[str, pa.DataType] = field(default_factory=dict)

    def fields(self, files: Sequence[Match], evidence: Evidence) -> list[pa.Field]:
        """Returns the columns that the files' folders give. A stated feature of that name wins."""
        if not self.are_columns:
            return []
        stated, held = evidence.partition_fields(), evidence.record_columns()
        keys = {key for file in files for key in folder_values(file)}
        types = folder_types(files, keys.difference(stated), self.types)
        fields = {key: pa.field(key, own) for key, own in types.items() if key not in held}
        fields |= {key: own for key, own in stated.items() if key not in self.types}
        return list(fields.values())

    def applied_to(self, stated: pa.Schema, fields: Sequence[pa.Field]) -> pa.Schema:
        """Gives a manifest's schema these folder columns, which may lie above the manifest too."""
        encoding, held = Encoding.of(stated), set(schema_of_records(stated).names)
        folders = {own.name: own for own in fields if own.name not in held}
        if set(folders) == set(encoding.folder_columns) and not self.types:
            return stated
        kept = {own.name: own for own in stated if own.name in held or own.name in folders}
        kept |= {key: own for key, own in folders.items() if key not in kept or key in self.types}
        return replace(encoding, folder_columns=list(folders)).attached_to(pa.schema(kept.values()))


def with_possible_partitions(
    found: FileSet, row_filter: RowFilter, folders: pa.Schema, known: pa.Schema
) -> FileSet:
    """Leaves out the files, and the flaws, whose values of the `folders` fail a filter.

    `known` has those columns, and any others whose types are known.
    """
    types = {item.name: wrapped_type(item.type) or item.type for item in folders}
    files = [*found.files, *(flaw.file for flaw in found.flaws)]
    places = {storage.split(file.path)[0]: file for file in files}
    constants = [
        {
            key: folder_value(key, text, types[key], file.path)
            for key, text in folder_values(file).items()
            if key in types
        }
        for file in places.values()
    ]
    schema = pa.schema(item.with_type(types.get(item.name, item.type)) for item in known)
    is_possible = dict(zip(places, may_pass(row_filter, schema, constants), strict=True))
    return replace(
        found,
        files=[file for file in found.files if is_possible[storage.split(file.path)[0]]],
        flaws=[flaw for flaw in found.flaws if is_possible[storage.split(flaw.file.path)[0]]],
    )
