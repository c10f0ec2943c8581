"""Presents a Parquet file with the names and types of a Delta log, and without deleted rows."""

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
    """A bitmap of a file's deleted rows. It is compressed, because tasks carry it."""

    bits: bytes

    @classmethod
    def of(cls, deleted: Mask) -> "Deletions":
        return cls(zlib.compress(np.packbits(deleted).data, 1))

    def mask(self) -> Mask:
        return np.unpackbits(np.frombuffer(zlib.decompress(self.bits), np.uint8)).view(np.bool_)


class _LoggedField(NamedTuple):
    """A column, or a part of a struct, that both the log and the file have."""

    field: pa.Field
    place: int  # its index among the file's columns, or among the stored struct's fields
    convert: Callable[[pa.Array], pa.Array]


@dataclass(frozen=True)
class LoggedColumns:
    """A table's columns as its log states them, except for the partition columns.

    The values of partition columns come from the log, and never from a file.
    """

    schema: pa.Schema
    mapping_mode: str  # "none", "name" or "id"

    def match_fields(
        self, stored: Sequence[pa.Field], logged: Sequence[pa.Field]
    ) -> list[_LoggedField]:
        """Finds the stored field for each logged field, and leaves out those that have none."""
        by_name = {item.name.lower(): index for index, item in enumerate(stored)}
        by_name |= {item.name: index for index, item in enumerate(stored)}
        by_id = {
            field_id: n
            for n, item in enumerate(stored)
            if (field_id := _metadata_value(item, _PARQUET_ID))
        }
        matched = []
        for item in logged:
            name = (
                self.mapping_mode != "none" and _metadata_value(item, _PHYSICAL_NAME)
            ) or item.name
            index = by_name.get(name, by_name.get(name.lower()))
            if self.mapping_mode == "id" and by_id:
                index = by_id.get(_metadata_value(item, _ID))
            if index is not None:
                data_type, convert = self._view(stored[index].type, item.type)
                matched.append(
                    _LoggedField(pa.field(item.name, data_type, item.nullable), index, convert)
                )
        return matched

    def _view(
        self, stored: pa.DataType, logged: pa.DataType
    ) -> tuple[pa.DataType, Callable[[pa.Array], pa.Array]]:
        """Returns the logged type without the fields that the file lacks, and a converter to it."""
        if (inner := wrapped_type(stored)) is not None:
            shown, convert = self._view(inner, logged)
            return shown, lambda array: convert(unwrapped(array))
        if pa.types.is_struct(stored) and pa.types.is_struct(logged):
            return _struct_view(self.match_fields(list(stored), list(logged)))
        if item_type(stored) is None or item_type(logged) is None:
            return logged, partial(_cast, logged)
        items, wanted = item_field(stored), item_field(logged)
        if pa.types.is_map(logged):  # Match key and value by position, as their names vary.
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


def _metadata_value(field: pa.Field, key: bytes) -> str:
    return str((field.metadata or {}).get(key, b""), "utf-8")


def _cast(data_type: pa.DataType, array: pa.Array) -> pa.Array:
    return (
        pa.nulls(len(array), data_type) if array.null_count == len(array) else array.cast(data_type)
    )


def _struct_view(fields: list[_LoggedField]) -> tuple[pa.DataType, Callable[[pa.Array], pa.Array]]:
    shown = pa.struct([logged.field for logged in fields])

    def to_struct(array: pa.Array) -> pa.Array:
        children = [logged.convert(array.field(logged.place)) for logged in fields]
        return struct_array(shown, len(array), children, validity(array))

    return shown, to_struct


def without_delta_metadata(field: pa.Field) -> pa.Field:
    """Returns a logged field without Delta's own metadata."""
    [logged] = LoggedColumns(pa.schema([]), "none").match_fields([field], [field])
    return logged.field


class DeltaFile:
    """A `TableFile` that wraps a Parquet file. Its row numbers do not count deleted rows."""

    def __init__(
        self, path: str, file: TableFile, columns: LoggedColumns, deletions: Deletions | None
    ) -> None:
        self._file, self.fingerprint = file, file.fingerprint
        self._fields = columns.match_fields(list(file.schema), list(columns.schema))
        self.schema = pa.schema([logged.field for logged in self._fields], file.schema.metadata)
        self._deleted = np.flatnonzero(deletions.mask()) if deletions else np.zeros(0, np.int64)
        if deletions and self._deleted.max(initial=-1) >= sum(
            section.rows or 0 for section in file.sections(())
        ):
            raise DataError(f"{path}: its deletion vector is for a longer file. Restore the table.")

    def _stored_name(self, logged: _LoggedField) -> str:
        return str(self._file.schema.field(logged.place).name)

    def sections(self, columns: Collection[str]) -> list[SectionSize]:
        names = {
            self._stored_name(logged) for logged in self._fields if logged.field.name in columns
        }
        sections = self._file.sections(names)
        starts = offsets_of(np.array([section.rows for section in sections], np.int64))
        left = np.diff(starts - np.searchsorted(self._deleted, starts)).tolist()
        return [section._replace(rows=rows) for section, rows in zip(sections, left, strict=True)]

    def possible_sections(
        self, condition: pc.Expression, schema: pa.Schema, constants: dict[str, pa.Scalar]
    ) -> Collection[int]:
        same = {
            logged.field.name
            for logged in self._fields
            if logged.field.name == self._stored_name(logged)
        }
        if set(schema.names).intersection(self._file.schema.names) - same:
            # The file stores a different column under a tested name, so its statistics mislead.
            return range(len(self._file.sections(())))
        return self._file.possible_sections(condition, schema, constants)

    def batches(
        self, sections: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        wanted = [logged for logged in self._fields if logged.field.name in columns]
        names, schema = (
            list(map(self._stored_name, wanted)),
            pa.schema(logged.field for logged in wanted),
        )
        for row, stored in self._file.batches(sections, set(names)):
            arrays = [
                logged.convert(stored[name]) for logged, name in zip(wanted, names, strict=True)
            ]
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
