"""Opens the files of a table format as one source: reads their metadata, and compares it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.records import FRAMING_BYTES
from beam_tfrecord._arrow.sizing import FEATURE_OVERHEAD_BYTES
from beam_tfrecord._errors import DataError
from beam_tfrecord._example.leaves import column_paths
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import Match

from .merging import merge_schemas
from .partitions import folder_values, partition_types
from .row_filter import filtered_columns
from .schema_checks import FileSchemas
from .table import DataFile, TablePart, TableSource
from .table_file import Piece, TableFormat


class _Metadata(NamedTuple):
    """What one file says of itself, and what its folder names add."""

    schema: pa.Schema
    pieces: list[Piece]  # with their sizes as records
    constants: dict[str, pa.Scalar]


@dataclass(frozen=True)
class TableReader:
    """Says which rows and columns of a data set to read."""

    format: TableFormat
    columns: Sequence[str] | None = None  # the names of columns, or of parts of structs
    condition: pc.Expression | None = None
    partitions: bool = True  # whether `key=value` folder names become columns

    def open(self, files: Sequence[Match], check: Callable[[FileSchemas], object]) -> TableSource:
        """Reads each file's metadata once. `check` may refuse the files by raising an error."""
        folders = [folder_values(file) if self.partitions else {} for file in files]
        folder_types = partition_types(folders)
        describe = partial(self._describe, folder_types)
        found = storage.map_files(describe, zip(files, folders, strict=True), files[0].path)
        schemas, examples = _different_schemas(files, found)
        self._refuse_repeated_names(schemas)
        check(schemas)

        merged = merge_schemas(schemas.values(), last=list(folder_types))
        selected = list(dict.fromkeys(self._selected(merged, *schemas.values())))
        absent = _absent_columns(schemas, set(selected))
        by_file = []
        for match, metadata, example in zip(files, found, examples, strict=True):
            lacking = (*absent[example], *metadata.constants)
            file = DataFile(match.path, match.size, metadata.constants, lacking)
            parts = [
                TablePart(match.path, rows, size, file, number)
                for number, (rows, size) in enumerate(metadata.pieces)
                if rows
            ]
            by_file += [parts] if parts else []

        tested: list[str] = []
        if self.condition is not None:
            tested = filtered_columns(self.condition, merged)
            prune = partial(self._possible_parts, pa.schema(map(merged.field, tested)))
            by_file = storage.map_files(prune, by_file, files[0].path)
        parts = [part for parts in by_file for part in parts]
        return TableSource(self.format, merged, parts, selected, self.condition, tested)

    def _describe(
        self, folder_types: dict[str, pa.DataType], file: tuple[Match, dict[str, str | None]]
    ) -> _Metadata:
        match, folders = file
        with self.format.open(match.path, match.size) as table:
            schema, names = table.schema, list(self._selected(table.schema))
            pieces = table.pieces(set(names))
        # A record also holds its features' names, which a table stores only once.
        overhead = sum(len(name) + FEATURE_OVERHEAD_BYTES for name in names) + FRAMING_BYTES
        pieces = [Piece(rows, size + overhead * rows) for rows, size in pieces]
        constants = {
            name: pa.scalar(value, pa.string()).cast(folder_types[name])
            for name, value in folders.items()
            if name not in schema.names
        }
        for name in constants:
            schema = schema.append(pa.field(name, folder_types[name]))
        return _Metadata(schema, pieces, constants)

    def _selected(self, *schemas: pa.Schema) -> Iterable[str]:
        """Yields the names of each schema's columns that are wanted, in whole or in part."""
        for schema in schemas:
            if self.columns is None:
                yield from schema.names
                continue
            owners = {path: column.name for column in schema for path in column_paths([column])}
            owners.update(zip(schema.names, schema.names, strict=True))
            yield from dict.fromkeys(owners[name] for name in self.columns if name in owners)

    def _refuse_repeated_names(self, schemas: FileSchemas) -> None:
        for path, schema in schemas.items():
            for name in self._selected(schema):
                if schema.get_field_index(name) < 0:
                    raise DataError(
                        f'{path}: two columns are named "{name}". Rename one in the file.'
                    )

    def _possible_parts(self, tested: pa.Schema, parts: list[TablePart]) -> list[TablePart]:
        file = parts[0].file
        with self.format.open(file.path, file.size) as table:
            possible = table.possible_pieces(self.condition, tested, file.constants)
        return [part for part in parts if part.piece in possible]


def _different_schemas(
    files: Sequence[Match], found: Sequence[_Metadata]
) -> tuple[FileSchemas, list[str]]:
    """Returns the different schemas, and for each file the first that has the same schema."""
    first_paths: dict[tuple[tuple[pa.Field, ...], bool], str] = {}
    schemas: dict[str, pa.Schema] = {}
    examples = []
    for file, (schema, _, _) in zip(files, found, strict=True):
        # pandas' metadata decides whether a saved index becomes a feature.
        key = (tuple(schema), b"pandas" in (schema.metadata or {}))
        examples.append(first_paths.setdefault(key, file.path))
        schemas.setdefault(examples[-1], schema)
    return schemas, examples


def _absent_columns(schemas: FileSchemas, selected: set[str]) -> dict[str, tuple[str, ...]]:
    """Returns, for each schema, the selected columns and struct parts that only others have."""
    own = {
        path: dict.fromkeys(column_paths(column for column in schema if column.name in selected))
        for path, schema in schemas.items()
    }
    every = dict.fromkeys(name for names in own.values() for name in names)
    return {path: tuple(name for name in every if name not in own[path]) for path in schemas}
