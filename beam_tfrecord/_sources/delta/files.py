"""Shows a Parquet file as a Delta table's log has it: by its names and types, less deleted rows."""

import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.arrays import Mask, offsets_of, record_batch, take_rows, validity
from beam_tfrecord._arrow.nested import (
    item_field,
    list_array,
    offsets_and_items,
    struct_array,
    unwrapped,
)
from beam_tfrecord._arrow.types import item_type, wrapped_type
from beam_tfrecord._errors import DataError
from beam_tfrecord._sources.table_file import FileOpener, SectionSize, TableFile

_PHYSICAL_NAME, _ID = b"delta.columnMapping.physicalName", b"delta.columnMapping.id"
_PARQUET_ID = b"PARQUET:field_id"


class Deletions(NamedTuple):
    """Which rows of a file are deleted. Tasks carry it, so it is compressed."""

    bits: bytes

    @classmethod
    def of(cls, deleted: Mask) -> "Deletions":
        return cls(zlib.compress(np.packbits(deleted).data, 1))

    def mask(self) -> Mask:
        return np.unpackbits(np.frombuffer(zlib.decompress(self.bits), np.uint8)).view(np.bool_)


class _LoggedField(NamedTuple):
    """A column, or a part of a struct, that both the log and the file have."""

    field: pa.Field
    place: int  # among those that the file stores
    convert: Callable[[pa.Array], pa.Array]


@dataclass(frozen=True)
class LoggedColumns:
    """A table's columns, but for those of its partitions, whose values only the log decides."""

    schema: pa.Schema
    mapping_mode: str  # "none", "name" or "id"

    def parts(self, stored: Sequence[pa.Field], logged: Sequence[pa.Field]) -> list[_LoggedField]:
        by_name = {item.name.lower(): index for index, item in enumerate(stored)}
        by_name |= {item.name: index for index, item in enumerate(stored)}
        by_id = {own: n for n, item in enumerate(stored) if (own := _noted(item, _PARQUET_ID))}
        parts = []
        for item in logged:
            name = (self.mapping_mode != "none" and _noted(item, _PHYSICAL_NAME)) or item.name
            index = by_name.get(name, by_name.get(name.lower()))
            if self.mapping_mode == "id" and by_id:
                index = by_id.get(_noted(item, _ID))
            if index is not None:
                data_type, convert = self._view(stored[index].type, item.type)
                parts.append(
                    _LoggedField(pa.field(item.name, data_type, item.nullable), index, convert)
                )
        return parts

    def _view(
        self, stored: pa.DataType, logged: pa.DataType
    ) -> tuple[pa.DataType, Callable[[pa.Array], pa.Array]]:
        """Returns the logged type without the parts that the file lacks, and how to get to it."""
        if (inner := wrapped_type(stored)) is not None:
            shown, convert = self._view(inner, logged)
            return shown, lambda array: convert(unwrapped(array))
        if pa.types.is_struct(stored) and pa.types.is_struct(logged):
            return _struct_view(self.parts(list(stored), list(logged)))
        if item_type(stored) is None or item_type(logged) is None:
            return logged, partial(_cast, logged)
        items, wanted = item_field(stored), item_field(logged)
        if pa.types.is_map(logged):  # Writers differ in the names of its key and value.
            views = (
                self._view(a.type, b.type) for a, b in zip(items.type, wanted.type, strict=True)
            )
            (key, to_key), (value, to_value) = views
            shown = pa.map_(key, value)
            _, convert = _struct_view(
                [
                    _LoggedField(shown.key_field, 0, to_key),
                    _LoggedField(shown.item_field, 1, to_value),
                ]
            )
        else:
            item, convert = self._view(items.type, wanted.type)
            shown = pa.list_(pa.field(wanted.name, item, wanted.nullable))

        def to_list(array: pa.Array) -> pa.Array:
            offsets, values = offsets_and_items(array)
            return list_array(shown, offsets, convert(values), validity(array))

        return shown, to_list


def _noted(field: pa.Field, key: bytes) -> str:
    return str((field.metadata or {}).get(key, b""), "utf-8")


def _cast(data_type: pa.DataType, array: pa.Array) -> pa.Array:
    return (
        pa.nulls(len(array), data_type) if array.null_count == len(array) else array.cast(data_type)
    )


def _struct_view(parts: list[_LoggedField]) -> tuple[pa.DataType, Callable[[pa.Array], pa.Array]]:
    shown = pa.struct([part.field for part in parts])

    def to_struct(array: pa.Array) -> pa.Array:
        children = [part.convert(array.field(part.place)) for part in parts]
        return struct_array(shown, len(array), children, validity(array))

    return shown, to_struct


def without_notes(field: pa.Field) -> pa.Field:
    """Returns a logged field without Delta's own metadata."""
    [part] = LoggedColumns(pa.schema([]), "none").parts([field], [field])
    return part.field


class DeltaFile:
    """A `TableFile` around a Parquet one. Its rows are numbered without the deleted ones."""

    def __init__(
        self, path: str, file: TableFile, columns: LoggedColumns, deletions: Deletions | None
    ) -> None:
        self._file, self.fingerprint = file, file.fingerprint
        self._parts = columns.parts(list(file.schema), list(columns.schema))
        self.schema = pa.schema([part.field for part in self._parts], file.schema.metadata)
        self._deleted = np.flatnonzero(deletions.mask()) if deletions else np.zeros(0, np.int64)
        if deletions and self._deleted.max(initial=-1) >= sum(
            own.rows or 0 for own in file.sections(())
        ):
            raise DataError(f"{path}: its deletion vector is for a longer file. Restore the table.")

    def _stored_name(self, part: _LoggedField) -> str:
        return str(self._file.schema.field(part.place).name)

    def sections(self, columns: Collection[str]) -> list[SectionSize]:
        names = {self._stored_name(part) for part in self._parts if part.field.name in columns}
        sections = self._file.sections(names)
        starts = offsets_of(np.array([section.rows for section in sections], np.int64))
        left = np.diff(starts - np.searchsorted(self._deleted, starts)).tolist()
        return [section._replace(rows=rows) for section, rows in zip(sections, left, strict=True)]

    def possible_sections(
        self, condition: pc.Expression, schema: pa.Schema, constants: dict[str, pa.Scalar]
    ) -> Collection[int]:
        same = {own.field.name for own in self._parts if own.field.name == self._stored_name(own)}
        if set(schema.names).intersection(self._file.schema.names) - same:
            return range(len(self._file.sections(())))  # Its statistics are of another column.
        return self._file.possible_sections(condition, schema, constants)

    def batches(
        self, sections: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        parts = [part for part in self._parts if part.field.name in columns]
        names, schema = list(map(self._stored_name, parts)), pa.schema(own.field for own in parts)
        for row, stored in self._file.batches(sections, set(names)):
            arrays = [part.convert(stored[name]) for part, name in zip(parts, names, strict=True)]
            rows = record_batch(arrays, schema, len(stored))
            before, through = np.searchsorted(self._deleted, [row, row + len(rows)]).tolist()
            if through > before:
                rows = take_rows(
                    rows, np.delete(np.arange(len(rows)), self._deleted[before:through] - row)
                )
            if len(rows):
                yield row - before, rows


@contextmanager
def open_delta_file(
    path: str, open_parquet: FileOpener, columns: LoggedColumns, deletions: Deletions | None
) -> Iterator[TableFile]:
    with open_parquet() as file:
        yield DeltaFile(path, file, columns, deletions)
