"""Many Parquet files as one input: checked against each other, and read by row group."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch, take_rows
from beam_tfrecord._arrow.origin import Origin
from beam_tfrecord._arrow.records import FRAMING_BYTES
from beam_tfrecord._arrow.sizing import FEATURE_OVERHEAD_BYTES, bounded_batches, estimated_bytes
from beam_tfrecord._conversion.tasks import Part
from beam_tfrecord._errors import DataError
from beam_tfrecord._example.features import Kind
from beam_tfrecord._example.leaves import Leaf, check_named_columns, column_paths, leaves_of
from beam_tfrecord._example.mapping import Mapping
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import Match, Patterns, match_files

from .parquet import ParquetFile, open_parquet
from .partitions import folder_values, partition_types

_REMOTE_THREADS = 16
_SAMPLES = 16

_A = TypeVar("_A")
_B = TypeVar("_B")


@dataclass(frozen=True)
class _Layout:
    """What all the files have together."""

    schema: pa.Schema
    selected: list[str]
    filtered: list[str]  # the columns that the filter uses


class _File(NamedTuple):
    size: int
    constants: dict[str, pa.Scalar]  # from folder names
    layout: _Layout


class _Footer(NamedTuple):
    schema: pa.Schema
    row_groups: list[tuple[int, int]]  # rows, and estimated bytes as records


@dataclass(frozen=True)
class ParquetSource:
    patterns: Patterns
    mapping: Mapping = field(default_factory=Mapping)
    filter: Any = None  # a pyarrow expression
    partitions: bool = True
    encodes: bool = False  # whatever cannot be encoded is an error here already
    all_columns: bool = False  # also those that the mapping leaves out
    with_index: bool = True  # a named index that pandas kept out of the columns
    descend: bool = True  # into the folders that a pattern matches
    check_leaves: Callable[[list[Leaf]], None] | None = None

    def files(self) -> list[Match]:
        return match_files(self.patterns, descend=self.descend)

    def parts(self, count_rows: bool) -> list[Part]:
        matches = self.files()
        footers = _in_parallel(self._footer, matches, matches[0].path)
        folders = [folder_values(match) if self.partitions else {} for match in matches]
        folder_types = partition_types(folders)
        schemas: dict[str, pa.Schema] = {}  # each different one, under the first file that has it
        seen = set()
        for match, footer, values in zip(matches, footers, folders, strict=True):
            schema = footer.schema
            for name in values.keys() - schema.names:
                schema = schema.append(pa.field(name, folder_types[name]))
            if (key := (tuple(schema), b"pandas" in (schema.metadata or {}))) not in seen:
                seen.add(key)
                schemas[match.path] = schema
        layout = self._layout(schemas, list(folder_types))

        def file_parts(index: int) -> list[Part]:
            match, footer = matches[index], footers[index]
            constants = {
                name: pa.scalar(value, pa.string()).cast(folder_types[name])
                for name, value in folders[index].items()
                if name not in footer.schema.names
            }
            file = _File(match.size, constants, layout)
            parts = [
                Part(match.path, (file, group), rows, size)
                for group, (rows, size) in enumerate(footer.row_groups)
                if rows
            ]
            if parts and self.filter is not None:
                return self._passing(parts, file, count_rows)
            return parts

        by_file = _in_parallel(file_parts, range(len(matches)), matches[0].path)
        return [part for parts in by_file for part in parts]

    def _footer(self, match: Match) -> _Footer:
        with open_parquet(match.path, match.size, self.with_index) as file:
            names = self._selected(file.schema)
            leaves = file.leaf_indices(set(names))
            keys = sum(len(name) + FEATURE_OVERHEAD_BYTES for name in names) + FRAMING_BYTES
            groups = [
                file.metadata.row_group(index) for index in range(file.metadata.num_row_groups)
            ]
            row_groups = []
            for group in groups:
                size = group.total_byte_size
                if len(leaves) < group.num_columns:
                    size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
                row_groups.append((group.num_rows, max(0, size) + keys * group.num_rows))
            return _Footer(file.schema, row_groups)

    def _selected(self, schema: pa.Schema) -> list[str]:
        if self.mapping.columns is None or self.all_columns:
            return list(schema.names)
        owners = {path: column.name for column in schema for path in column_paths([column])}
        owners.update(zip(schema.names, schema.names, strict=True))
        return list(dict.fromkeys(owners[name] for name in self.mapping.columns if name in owners))

    def _layout(self, schemas: dict[str, pa.Schema], folder_names: list[str]) -> _Layout:
        paths = {path: None for schema in schemas.values() for path in column_paths(schema)}
        check_named_columns(self.mapping, paths)
        self._check_kinds(schemas)
        fields: dict[str, pa.Field] = {}
        for schema in schemas.values():
            for column in schema:
                fields[column.name] = _wider(fields.get(column.name, column), column)
        for name in fields:
            if any(schema.get_field_index(name) < 0 for schema in schemas.values()):
                fields[name] = fields[name].with_nullable(True)
        order = [name for name in fields if name not in folder_names]
        schema = pa.schema([fields[name] for name in (*order, *folder_names) if name in fields])
        selected = {
            name: None for each in (schema, *schemas.values()) for name in self._selected(each)
        }
        filtered = []
        if self.filter is not None:
            from .row_filter import filtered_columns  # It loads pandas, which takes a while.

            filtered = filtered_columns(self.filter, schema)
        return _Layout(schema, list(selected), filtered)

    def _check_kinds(self, schemas: dict[str, pa.Schema]) -> None:
        kinds: dict[tuple[str, bool], tuple[Leaf, Kind, str]] = {}
        every_leaf = []
        for path, schema in schemas.items():
            repeated = [name for name in self._selected(schema) if schema.get_field_index(name) < 0]
            if repeated:
                raise DataError(
                    f'{path}: two columns are named "{repeated[0]}". Rename one in the file.'
                )
            for leaf in self._leaves(path, schema):
                every_leaf.append(leaf)
                for name, kind in leaf.features:
                    if kind is Kind.NONE:
                        continue
                    other, known, where = kinds.setdefault(
                        (name, leaf.is_sequence), (leaf, kind, path)
                    )
                    if known is not kind:
                        raise DataError(
                            f'The feature "{name}" would be {known.label} from {where} '
                            f"({other.type}) but {kind.label} from {path} ({leaf.type}).\n"
                            "Cast it to one kind (ParquetToTFRecord's cast, --cast), or "
                            "leave it out."
                        )
        if self.check_leaves is not None:
            self.check_leaves(every_leaf)

    def _leaves(self, path: str, schema: pa.Schema) -> list[Leaf]:
        if self.encodes:
            try:
                return leaves_of(schema, self.mapping)
            except DataError as error:
                raise DataError(f"{path}: {error}") from None
        leaves = []
        for column in schema:
            with suppress(DataError):  # A later step may yet rename or convert the column.
                leaves += leaves_of(pa.schema([column]), self.mapping)
        return leaves

    def _passing(self, parts: list[Part], file: _File, count_rows: bool) -> list[Part]:
        from .row_filter import possible_row_groups

        layout = file.layout
        with open_parquet(parts[0].path, file.size, self.with_index) as parquet:
            schema = pa.schema([layout.schema.field(name) for name in layout.filtered])
            possible = possible_row_groups(self.filter, parquet, schema, file.constants)
            parts = [part for part in parts if part.where[1] in possible]
            if not count_rows:
                return parts
            counting = file._replace(layout=replace(layout, selected=layout.filtered))
            counts = [
                sum(map(len, self._batches(parquet, counting, [part.where[1]]))) for part in parts
            ]
        return [part._replace(rows=rows) for part, rows in zip(parts, counts, strict=True)]

    def sampled_size(self, parts: Sequence[Part]) -> int:
        """The parts' size as records. Footers count a dictionary's strings once, so read rows."""
        size, spacing = 0, max(1, -(-len(parts) // _SAMPLES))
        for start in range(0, len(parts), spacing):
            batch = next(replace(self, filter=None).read([parts[start]]), None)
            row_bytes = 0 if batch is None else estimated_bytes(batch) // len(batch)
            size += sum(
                max(part.size, part.rows * row_bytes) for part in parts[start : start + spacing]
            )
        return size

    def read(self, parts: Sequence[Part]) -> Iterator[pa.RecordBatch]:
        for path, grouped in groupby(parts, key=lambda part: part.path):
            files, groups = zip(*(part.where for part in grouped), strict=True)
            with open_parquet(path, files[0].size, self.with_index) as parquet:
                yield from self._batches(parquet, files[0], groups)

    def _batches(
        self, parquet: ParquetFile, file: _File, groups: Sequence[int]
    ) -> Iterator[pa.RecordBatch]:
        layout, stored = file.layout, set(parquet.schema.names)
        added = [name for name in layout.selected if name not in stored]
        for first_row, batch in parquet.batches(groups, {*layout.selected, *layout.filtered}):
            rows, kept = _conform(batch, layout.selected, file, parquet.schema.metadata), None
            if self.filter is not None:
                from .row_filter import passing_rows

                kept = passing_rows(self.filter, _conform(batch, layout.filtered, file, None))
                rows = take_rows(rows, np.flatnonzero(kept))
            yield from bounded_batches(Origin(parquet.path, first_row, added, kept).attach(rows))


def _wider(first: pa.Field, second: pa.Field) -> pa.Field:
    """The second only where the first's values lose nothing in it."""
    wider = second if _widens(first.type, second.type) else first
    return wider.with_nullable(first.nullable or second.nullable)


def _widens(narrow: pa.DataType, wide: pa.DataType) -> bool:
    if pa.types.is_signed_integer(wide) and pa.types.is_integer(narrow):
        return bool(narrow.bit_width < wide.bit_width)
    pairs = [(pa.string(), pa.large_string()), (pa.binary(), pa.large_binary())]
    return narrow != wide and (pa.types.is_null(narrow) or (narrow, wide) in pairs)


def _conform(batch: pa.RecordBatch, names: list[str], file: _File, metadata: Any) -> pa.RecordBatch:
    """Gives a batch the columns, and where nothing is lost the types, that all files share."""
    columns, fields = [], []
    for name in names:
        shared, index = file.layout.schema.field(name), batch.schema.get_field_index(name)
        if index >= 0:
            column = batch.column(index)
        elif name in file.constants:
            column = pa.repeat(file.constants[name], len(batch))
        else:
            column = pa.nulls(len(batch))
        if _widens(column.type, shared.type):
            is_null = pa.types.is_null(column.type)
            column = pa.nulls(len(batch), shared.type) if is_null else column.cast(shared.type)
        columns.append(column)
        fields.append(shared if column.type == shared.type else shared.with_type(column.type))
    return record_batch(columns, pa.schema(fields, metadata), len(batch))


def _in_parallel(function: Callable[[_A], _B], items: Iterable[_A], path: str) -> list[_B]:
    """Footers on an object store cost waiting, not work."""
    if not storage.is_remote(path):
        return list(map(function, items))
    with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
        return list(pool.map(function, items))
