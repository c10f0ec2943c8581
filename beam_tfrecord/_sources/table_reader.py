"""Opens the files of a table as one source, after reading and comparing their metadata."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice, takewhile
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.records import FRAMING_BYTES
from beam_tfrecord._arrow.schemas import as_type
from beam_tfrecord._arrow.sizes import key_bytes
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._example.class_names import with_features_in_fields
from beam_tfrecord._example.leaves import column_paths
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import folder_types, folder_value, folder_values, is_pair
from beam_tfrecord._files.patterns import Match

from .filters.conditions import Condition
from .filters.row_filter import RowFilter, as_expression, filtered_columns
from .filters.sample import Sample
from .options import FolderOptions
from .schemas import FileSchemas, merge_schemas
from .shares import Share, read_each, shared_out
from .table_file import FileOpener, KnownFile, OnBadLines, Request, Table, TextScan, log_bad_lines
from .table_source import DataFile, TableSection, TableSource


@dataclass(frozen=True)
class _SharedSchema:
    """A schema and what follows from it. Files share one instance, since it may be large."""

    key: tuple[object, ...]  # the only field that equality compares
    schema: pa.Schema = field(compare=False)  # including the columns from folder names
    selected: set[str] = field(compare=False)
    row_overhead: int = field(compare=False)  # the bytes that a row gains as a record
    # The filter in this schema's types, and the columns that it tests. None if there is no filter,
    # or if it does not fit this schema.
    pruning: tuple[pc.Expression, pa.Schema] | None = field(compare=False)


class _FileDescription(NamedTuple):
    """What one file's metadata says, and what its folder names add."""

    opener: FileOpener
    shared: _SharedSchema
    fingerprint: int
    constants: dict[str, pa.Scalar]  # its folders' values, except where the file has that column
    folder_names: Collection[str]
    # The number, the rows and the size as records of each section that may have rows.
    sections: tuple[tuple[int, int, int], ...]
    ruled_out: Collection[int]  # the sections with no row that passes, in this file's types


@dataclass(frozen=True)
class TableReader:
    """Says which rows and columns of a data set to read."""

    columns: Sequence[str] | None = None  # the names of columns, or of parts of structs
    condition: RowFilter | None = None
    partitions: bool = True  # whether `key=value` folder names become columns
    partition_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    excluded: Sequence[str] = ()
    needed: Sequence[str] = ()  # read if they exist, whatever `columns` and `excluded` say
    sample: Sample | None = None
    casts: Mapping[str, str] = field(default_factory=dict)  # the job's casts, by column
    encodes: bool = False  # whether the rows go straight to the encoder, which takes dictionaries

    def shares(self, table: Table) -> Iterator[Share]:
        """Divides the reading that `open` needs into shares for workers.

        Given their results as `table.findings`, `open` does not repeat that reading.
        """
        files, scan = table.files, table.scan
        if isinstance(scan, TextScan):
            for span, size in shared_out(files, reads_footers=False):
                yield Share(partial(scan.read, files[span], self._request), size)
            return
        openers = zip(scan(files, self._request), self._constants(table), strict=True)
        for span, size in shared_out(files, table.has_footers):
            share_openers = list(islice(openers, span.stop - span.start))
            describe = partial(
                self._describe_all, files[span], share_openers, table.schema, table.has_footers
            )
            yield Share(describe, size)

    def open(
        self,
        table: Table,
        check: Callable[[FileSchemas], object],
        on_bad_lines: OnBadLines = log_bad_lines,
    ) -> TableSource:
        """Returns the table as a source, after reading each file's metadata once.

        `check` may refuse the files by raising an error.
        """
        files, found = table.files, self._describe_table(table, on_bad_lines)
        first_paths: dict[_SharedSchema, str] = {}
        for match, described in zip(files, found, strict=True):
            first_paths.setdefault(described.shared, match.path)
        schemas = {path: shared.schema for shared, path in first_paths.items()}
        if table.schema is not None:  # A column that was added to the table may be in no file.
            known = {name for schema in schemas.values() for name in schema.names}
            unwritten = [column for column in table.schema if column.name not in known]
            if unwritten or not schemas:
                schemas[table.path] = pa.schema(unwritten)
        self._refuse_repeated_names(schemas)
        check(schemas)

        folders = dict.fromkeys(name for described in found for name in described.folder_names)
        merged = merge_schemas(schemas.values(), last=list(folders))
        selected = list(dict.fromkeys(self._selected(merged, *schemas.values())))
        absent = _absent_columns(schemas, set(selected))
        lacking = cache(lambda shared, *constants: (*absent[first_paths[shared]], *constants))
        # Sections were ruled out in each file's own types, but rows are tested in the merged types.
        # Arithmetic may differ between the two, so the pruning holds only where they are the same.
        rightly_pruned = {
            shared
            for shared in first_paths
            if shared.pruning
            and all(merged.field(column.name).type == column.type for column in shared.pruning[1])
        }
        sections: list[TableSection] = []
        names: Counter[str] = Counter()
        for match, described in zip(files, found, strict=True):
            name = ""
            if self.sample:
                names[name := _name_in_table(match)] += 1
                name = f"{names[name]}/{name}"
            not_stored = lacking(described.shared, *described.constants)
            file = DataFile(
                match.path,
                described.opener,
                described.fingerprint,
                described.constants,
                not_stored,
                match.size,
                name,
            )
            skipped = described.ruled_out if described.shared in rightly_pruned else ()
            sections += [
                TableSection(match.path, rows, size, file, number)
                for number, rows, size in described.sections
                if number not in skipped
            ]

        tested: list[str] = []
        if self.condition is not None:
            tested = filtered_columns(self.condition, merged)
            if isinstance(self.condition, Condition):
                self.condition.check_one_zone(schemas)
        source = TableSource(merged, sections, selected, self.condition, tested, self.sample)
        return table.finish(source) if table.finish else source

    @property
    def _request(self) -> Request:
        plain = None
        if self.encodes and not isinstance(self.condition, pc.Expression):
            used = [*self.needed, *self.casts, *(self.condition.names if self.condition else ())]
            plain = {*used, *(name.replace("/", ".") for name in used)}
        return Request(self._is_wanted, self.casts, self.named_columns, self.condition, plain)

    def _constants(self, table: Table) -> list[dict[str, pa.Scalar]]:
        wanted = None
        if self.columns is not None and self.condition is None:
            wanted = [*self.columns, *self.needed]
        return folder_columns(table, self.partitions, self.partition_types, wanted)

    def _describe_table(self, table: Table, on_bad_lines: OnBadLines) -> list[_FileDescription]:
        """Describes every file of the table, from its shares' findings if it has them."""
        files, scan, findings = table.files, table.scan, table.findings
        if findings is not None and not isinstance(scan, TextScan):
            return [described for share in findings for described in share]
        constants = self._constants(table)
        if isinstance(scan, TextScan):
            findings = findings or [scan.read(files, self._request)]
            openers = zip(
                scan.combine(findings, self._request, on_bad_lines), constants, strict=True
            )
            return list(map(partial(self._describe, table.schema, {}), openers))
        pairs = list(zip(scan(files, self._request), constants, strict=True))
        return self._describe_all(files, pairs, table.schema, table.has_footers)

    def _describe_all(
        self,
        files: Sequence[Match],
        openers: Sequence[tuple[FileOpener, dict[str, pa.Scalar]]],
        logged: pa.Schema | None,
        has_footers: bool,
    ) -> list[_FileDescription]:
        describe = partial(self._describe, logged, {})
        if has_footers:
            return storage.map_files(describe, openers, files[0].path) if files else []
        return list(read_each(lambda number: describe(openers[number]), files))

    @property
    def named_columns(self) -> list[str] | None:
        """The columns and parts of structs to read, or None if they cannot be listed by name."""
        if self.columns is None or isinstance(self.condition, pc.Expression):
            return None
        return [*self.columns, *self.needed, *(self.condition.names if self.condition else ())]

    def _is_wanted(self, path: str) -> bool:
        """Returns whether the job may read a column, or a part of a struct.

        It errs towards yes, since it knows only names.
        """
        used = list(self.needed)
        if isinstance(self.condition, Condition):
            used += self.condition.names
        elif self.condition is not None:
            return True
        if not any(f"{path}/".startswith(f"{name}/") for name in self.excluded):
            used += [path] if self.columns is None else self.columns
        return any(
            f"{name}/".startswith(f"{path}/")
            or path.startswith(f"{name}/")
            or name.replace("/", ".") == path
            for name in used
        )

    def _describe(
        self,
        logged: pa.Schema | None,
        shared_schemas: dict[object, _SharedSchema],
        file: tuple[FileOpener, dict[str, pa.Scalar]],
    ) -> _FileDescription:
        """Opens and describes one file, given as its opener and its folders' values.

        `logged` is the schema that the table's log or manifest states, if any. `shared_schemas`
        caches the schemas seen so far.
        """
        opener, folders = file
        with opener() as opened:
            schema, fingerprint = opened.schema, opened.fingerprint
            if schema is not logged:
                schema = with_features_in_fields(schema)
            # Files may have columns for bookkeeping, which are not the table's.
            if logged is not None and schema is not logged:
                schema = pa.schema(
                    item for item in schema if logged.get_field_index(item.name) >= 0
                )
            constants = {
                name: value
                for name, value in folders.items()
                if not schema.get_all_field_indices(name)
            }
            constants = folders if len(constants) == len(folders) else constants
            added = {name: value.type for name, value in constants.items()}
            # pandas' metadata decides whether a saved index becomes a feature.
            is_from_pandas = b"pandas" in (schema.metadata or {})
            key = (schema.remove_metadata().serialize().to_pybytes(), is_from_pandas, *added)
            shared = shared_schemas.get(key) or shared_schemas.setdefault(
                key, self._shared_schema(key, schema, added)
            )
            sections = opened.sections(shared.selected)
            possible: Collection[int] = range(len(sections))
            if shared.pruning and sections:
                possible = opened.possible_sections(*shared.pruning, constants)
            opener = opened.open if isinstance(opened, KnownFile) else opener
        kept = tuple(
            (number, rows or 0, size + shared.row_overhead * (rows or 0))
            for number, (rows, size) in enumerate(sections)
            if rows != 0
        )
        ruled_out = frozenset(range(len(sections))).difference(possible) or ()
        return _FileDescription(opener, shared, fingerprint, constants, folders, kept, ruled_out)

    def _shared_schema(
        self, key: tuple[object, ...], schema: pa.Schema, added: dict[str, pa.DataType]
    ) -> _SharedSchema:
        names = list(self._selected(schema))
        for name, data_type in added.items():
            schema = schema.append(pa.field(name, data_type))
        # A record also holds its features' names, which a table stores only once.
        overhead = key_bytes(names) + FRAMING_BYTES
        return _SharedSchema(key, schema, set(names), overhead, self._pruning(schema))

    def _pruning(self, schema: pa.Schema) -> tuple[pc.Expression, pa.Schema] | None:
        """Returns the filter in one file's types, and the columns that it tests, or None.

        A filter that does not fit one file may still fit the merged schema, so no error is raised
        here. `open` checks it against that schema.
        """
        if self.condition is None or len(set(schema.names)) < len(schema):
            return None
        try:
            tested = pa.schema(map(schema.field, filtered_columns(self.condition, schema)))
            return as_expression(self.condition, tested), tested
        except OptionError:
            return None

    def _selected(self, *schemas: pa.Schema) -> Iterable[str]:
        """Yields the names of each schema's columns that are wanted, in whole or in part."""
        for schema in schemas:
            if self.columns is None and not self.excluded:
                yield from schema.names
                continue
            owners = {path: column.name for column in schema for path in column_paths([column])}
            owners.update(zip(schema.names, schema.names, strict=True))
            chosen = schema.names if self.columns is None else self.columns
            kept = [name for name in chosen if owners.get(name) not in self.excluded]
            yield from dict.fromkeys(
                owners[name] for name in (*kept, *self.needed) if name in owners
            )

    def _refuse_repeated_names(self, schemas: FileSchemas) -> None:
        for path, schema in schemas.items():
            for name in self._selected(schema):
                if schema.get_field_index(name) < 0:
                    raise DataError(
                        f'{path}: two columns are named "{name}". Rename one in the file.'
                    )


def _name_in_table(file: Match) -> str:
    """Returns a file's path within its table's folder, even if a pattern named a partition."""
    partitions = list(takewhile(is_pair, reversed(file.root.split("/")[:-1])))
    return "/".join([*reversed(partitions), file.path[len(file.root) :]])


def _absent_columns(schemas: FileSchemas, selected: set[str]) -> dict[str, tuple[str, ...]]:
    """Returns, for each schema, the selected columns and struct parts that it lacks."""
    present = {
        path: dict.fromkeys(column_paths(column for column in schema if column.name in selected))
        for path, schema in schemas.items()
    }
    every = dict.fromkeys(name for names in present.values() for name in names)
    return {path: tuple(name for name in every if name not in present[path]) for path in schemas}


def given_types(options: FolderOptions) -> dict[str, pa.DataType]:
    """Checks a user's `partition_types`, and returns them as Arrow types."""
    given = options["partition_types"] or {}
    if not isinstance(given, Mapping):
        raise OptionError(f'partition_types must look like {{"month": "int64"}}, not {given!r}.')
    if given and not options["partitions"]:
        raise OptionError("partition_types has no effect without partitions=True.")
    return {name: as_type(name, data_type) for name, data_type in given.items()}


def folder_columns(
    table: Table, partitions: bool, given: Mapping[str, pa.DataType], wanted: Collection[str] | None
) -> list[dict[str, pa.Scalar]]:
    """Returns the columns that each file's folders, or the table's log, give it."""
    if not partitions and any(table.partition_values or ()):
        raise OptionError(
            f"{table.path}: its partition columns are the table's own, so partitions=False "
            "(--no-partitions) does not apply.\nLeave them out with exclude (--exclude)."
        )
    if not partitions:
        return [{}] * len(table.files)
    if table.partition_values is not None:
        if given:
            raise OptionError(f"{table.path}: its log gives the types. Leave partition_types out.")
        return list(table.partition_values)
    types = folder_types(table.files, wanted, given)
    by_folder: dict[tuple[str, str], dict[str, pa.Scalar]] = {}

    def of_file(file: Match) -> dict[str, pa.Scalar]:
        if (place := (storage.split(file.path)[0], file.root)) not in by_folder:
            by_folder[place] = {
                key: folder_value(key, text, types[key], file.path)
                for key, text in folder_values(file).items()
            }
        return by_folder[place]

    return list(map(of_file, table.files))
