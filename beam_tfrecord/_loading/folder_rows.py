"""Gives decoded rows back the columns that their files' folders hold."""

from typing import Any

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.nested import wrap
from beam_tfrecord._arrow.types import wrapped_type
from beam_tfrecord._example.described import Encoding
from beam_tfrecord._example.mapping import MappingOptions
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import folder_value, values_of
from beam_tfrecord._options import name_list


class FolderColumns:
    """Takes the folder columns of a schema from `describe` out of a user's choice of columns."""

    def __init__(self, schema: pa.Schema, options: MappingOptions) -> None:
        folders, given = Encoding.of(schema).folder_columns, options.get("columns")
        columns = schema.names if given is None else name_list(given)
        excluded = name_list(options.get("exclude") or ())
        self._order = {name: number for number, name in enumerate(schema.names)}
        self.fields = [
            schema.field(name) for name in folders if name in columns and name not in excluded
        ]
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
        return pa.schema(
            sorted([*decoded, *self.fields], key=lambda field: self._order[field.name])
        )

    def added_to(self, rows: pa.RecordBatch, path: str) -> pa.RecordBatch:
        if not self.fields:
            return rows
        texts = values_of(storage.absolute(path).split("/")[:-1])
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        for field in self.fields:
            inner = wrapped_type(field.type)
            value = folder_value(field.name, texts.get(field.name), inner or field.type, path)
            repeated = pa.repeat(value, len(rows))
            columns[field.name] = repeated if inner is None else wrap(repeated, field.type)
        schema = self.schema_with(rows.schema)
        return record_batch([columns[name] for name in schema.names], schema, len(rows))
