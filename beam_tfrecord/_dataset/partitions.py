"""The columns that a data set's `key=value` folders hold: their types and their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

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
        overrides: MappingOptions = {}
        if folders:
            overrides = {"exclude": [name for name in excluded if name not in folders]}
            if given is not None:
                overrides["columns"] = [name for name in columns if name not in folders] or None
                if not overrides["columns"]:
                    overrides["exclude"] = [name for name in schema.names if name not in folders]
        self.options_for_records: MappingOptions = {**options, **overrides}

    def schema_with(self, decoded: pa.Schema) -> pa.Schema:
        """Returns the decoded schema with the folder columns added, in the original order."""
        if not self.fields:
            return decoded
        return pa.schema(sorted([*decoded, *self.fields], key=lambda item: self._order[item.name]))

    def added_to(self, rows: pa.RecordBatch, path: str) -> pa.RecordBatch:
        """Returns the rows with the folder columns added, whose values come from `path`."""
        if not self.fields:
            return rows
        texts = values_of(storage.absolute(path).split("/")[:-1])
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        for item in self.fields:
            columns[item.name] = folder_column(item, texts.get(item.name), len(rows), path)
        schema = self.schema_with(rows.schema)
        return record_batch([columns[name] for name in schema.names], schema, len(rows))


@dataclass(frozen=True)
class FolderChoice:
    """Whether `key=value` folders become columns, and of which types.

    It holds the options `partitions` and `partition_types`.
    """

    are_columns: bool = True
    types: Mapping[str, pa.DataType] = field(default_factory=dict)

    def fields(self, files: Sequence[Match], evidence: Evidence) -> list[pa.Field]:
        """Returns the columns that the files' folders give. A stated feature of that name wins."""
        if not self.are_columns:
            return []
        stated, held = evidence.partition_fields(), evidence.record_columns()
        keys = {key for file in files for key in folder_values(file)}
        types = folder_types(files, keys.difference(stated), self.types)
        fields = {
            key: pa.field(key, data_type) for key, data_type in types.items() if key not in held
        }
        fields |= {key: item for key, item in stated.items() if key not in self.types}
        return list(fields.values())

    def applied_to(self, stated: pa.Schema, fields: Sequence[pa.Field]) -> pa.Schema:
        """Returns a manifest's schema with these folder columns in place of its own.

        The columns may come from folders above the manifest too.
        """
        encoding, held = Encoding.of(stated), set(schema_of_records(stated).names)
        folders = {item.name: item for item in fields if item.name not in held}
        if set(folders) == set(encoding.folder_columns) and not self.types:
            return stated
        kept = {item.name: item for item in stated if item.name in held or item.name in folders}
        kept |= {key: item for key, item in folders.items() if key not in kept or key in self.types}
        return replace(encoding, folder_columns=list(folders)).attached_to(pa.schema(kept.values()))


def with_possible_partitions(
    found: FileSet, row_filter: RowFilter, folders: pa.Schema, known: pa.Schema
) -> FileSet:
    """Returns the file set without the files and flaws whose partitions a filter rules out.

    `folders` has the folder columns. `known` has those too, and any other columns whose types are
    known.
    """
    types = {item.name: wrapped_type(item.type) or item.type for item in folders}
    files = [*found.files, *(flaw.file for flaw in found.flaws)]
    by_folder = {storage.split(file.path)[0]: file for file in files}
    constants = [
        {
            key: folder_value(key, text, types[key], file.path)
            for key, text in folder_values(file).items()
            if key in types
        }
        for file in by_folder.values()
    ]
    schema = pa.schema(item.with_type(types.get(item.name, item.type)) for item in known)
    is_possible = dict(zip(by_folder, may_pass(row_filter, schema, constants), strict=True))
    return replace(
        found,
        files=[file for file in found.files if is_possible[storage.split(file.path)[0]]],
        flaws=[flaw for flaw in found.flaws if is_possible[storage.split(flaw.file.path)[0]]],
    )
