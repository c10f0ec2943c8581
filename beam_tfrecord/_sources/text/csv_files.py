"""CSV and TSV files. A first pass over all of them finds their types and counts their rows."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.arrays import convert_or_locate, record_batch
from beam_tfrecord._codecs.lookalikes import WRITE_AGAIN
from beam_tfrecord._errors import BadValue, DataError, OptionError, RowError
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._sources.table_file import (
    FileOpener,
    OnBadLines,
    Request,
    ScannedFile,
    ScannedSection,
    TextScan,
)

from . import csv_types
from .chunks import Chunk, Text, TextFile
from .csv_cells import Cutter
from .csv_header import NAMES_ADVICE, SKIP_ADVICE, Header, read_header
from .csv_types import CellTypes
from .first_pass import FirstPass, check_values, scan_all
from .options import ENCODING_ADVICE, TextOptions


@dataclass(frozen=True)
class Convention:
    """The rules for a CSV file's header, types and values. TFX's rules are a subclass."""

    options: TextOptions
    is_tidy: bool = True  # whether to drop rows without data, and refuse doubtful quotes or headers

    def header(self, file: TextFile, text: Text) -> Header | None:
        return read_header(file, text, self.options)

    def cell_types(self, cells: pa.StringArray, path: str) -> CellTypes:
        return csv_types.cell_types_of(cells, self.options.decimal_point, path)

    def type_of(self, name: str, cell_types: CellTypes, cast: str | None) -> pa.DataType:
        return csv_types.type_of(name, cell_types, self.options.decimal_point, cast)

    def converted(self, field: pa.Field, cells: pa.BinaryArray) -> pa.Array:
        """Returns cells as values of a field's type. Raises BadValue for a misfit."""
        return csv_types.converted(cells, field, self.options.decimal_point)


@dataclass(frozen=True)
class CsvFile(ScannedFile):
    """A CSV file. A section's `start` and `end` are offsets in its text."""

    file: TextFile  # without its bad lines
    cutter: Cutter
    convention: Convention

    def read(self, section: ScannedSection, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(item for item in self.schema if item.name in columns)
        row = section.first_row
        with closing(self.file.opened(section)) as text:
            for cells, _, _ in map(self.cutter.cells, text.chunks(self.cutter.rows_end)):
                arrays = [self._column(cells, field, row) for field in schema]
                yield record_batch(arrays, schema, len(cells))
                row += len(cells)

    def _column(self, cells: pa.RecordBatch, field: pa.Field, row: int) -> pa.Array:
        try:
            return self.convention.converted(field, cells[field.name])
        except BadValue as bad:
            subject, path = f'column "{field.name}"', self.version.path
            raise RowError(bad.reason, row + bad.index, subject, path=path) from None


class _ScannedCsv(NamedTuple):
    """What the first pass found in one file."""

    first_pass: FirstPass
    cutter: Cutter
    columns: tuple[str, ...]  # An unnamed column is among them only if it has values.


# Some files, and the cell types of each of their columns.
_ShareFinding: TypeAlias = tuple[list[_ScannedCsv], dict[str, CellTypes]]


def scan_csv(convention: Convention) -> TextScan:
    return TextScan(partial(_read_share, convention), partial(_openers, convention))


def _read_share(convention: Convention, files: Sequence[Match], request: Request) -> _ShareFinding:
    """Runs the first pass over some files, and merges their columns' cell types."""
    for field in convention.options.schema:
        if pa.types.is_nested(field.type):
            raise OptionError(f'schema makes "{field.name}" {field.type}, which CSV cannot hold.')
    scanned: list[_ScannedCsv] = []
    cell_types: dict[str, CellTypes] = {}
    for item, of_file in scan_all(partial(_scan, convention, request), files):
        _add_cell_types(cell_types, of_file)
        # Files with the same header share one copy, since a million copies would fill the memory.
        last = scanned[-1] if scanned else item
        if (last.cutter.header, last.columns) == (item.cutter.header, item.columns):
            cutter = replace(item.cutter, header=last.cutter.header)
            item = _ScannedCsv(item.first_pass, cutter, last.columns)
        scanned.append(item)
    return scanned, cell_types


def _add_cell_types(cell_types: dict[str, CellTypes], later: dict[str, CellTypes]) -> None:
    cell_types |= {
        name: csv_types.merged([cell_types.get(name, {}), later[name]]) for name in later
    }


def _openers(
    convention: Convention,
    found: Sequence[_ShareFinding],
    request: Request,
    on_bad_lines: OnBadLines,
) -> Iterator[FileOpener]:
    """Decides the table's types from the findings of all shares, and yields each file's opener."""
    options, scanned = convention.options, [item for items, _ in found for item in items]
    headers = dict.fromkeys(item.columns for item in scanned)
    names, path = dict.fromkeys(chain(*headers)), scanned[0].first_pass.file.path
    if not names:
        raise DataError(f"{path}: it is empty, and has not even a header. {WRITE_AGAIN}")
    if convention.is_tidy:
        _refuse_false_headers([item for item in scanned if item.columns])
    options.check_schema(names, path)
    on_bad_lines([line for item in scanned for line in item.first_pass.bad_lines])
    fields = {field.name: field for field in options.schema}
    for name in (name for name in names if name not in fields):
        cell_types = csv_types.merged(of_share.get(name, {}) for _, of_share in found)
        fields[name] = pa.field(name, convention.type_of(name, cell_types, request.casts.get(name)))
    schemas = {columns: pa.schema(map(fields.get, columns)) for columns in headers}
    for first_pass, cutter, columns in scanned:
        yield CsvFile(
            first_pass.version,
            schemas[columns],
            first_pass.sections,
            first_pass.file,
            cutter,
            convention,
        ).open


def _refuse_false_headers(scanned: Sequence[_ScannedCsv]) -> None:
    """Refuses a file whose first line seems to be data or a title, and not a header."""
    first = set(scanned[0].columns)
    for item in scanned:
        header, path = item.cutter.header, item.first_pass.file.path
        if first.isdisjoint(item.columns):
            raise DataError(
                f"{path}: its first line shares no name with the header of "
                f"{scanned[0].first_pass.file.path}.\n{NAMES_ADVICE} Read unlike tables apart."
            )
        if len(item.columns) > 1 == len(header.names) - len(header.unnamed):  # as in a title
            raise DataError(
                f"{path}: only the first of its columns has a name in the header.\n"
                f"Name the others. {SKIP_ADVICE}"
            )


def _scan(
    convention: Convention, request: Request, match: Match, threads: int
) -> tuple[_ScannedCsv, dict[str, CellTypes]]:
    options = convention.options
    first_pass = FirstPass(match, options.encoding, options.skips_bad_lines)
    cell_types: dict[str, CellTypes] = {}
    with closing(first_pass.file.opened()) as text:
        header = convention.header(first_pass.file, text)
        cutter = Cutter(first_pass.file, header or Header([], ","), options, convention.is_tidy)
        examine = partial(_examine_chunk, cutter, convention, request)
        for found in (
            first_pass.examine_chunks(text, cutter.rows_end, examine, threads) if header else ()
        ):
            _add_cell_types(cell_types, found)
    names, unnamed = cutter.header.names, cutter.header.unnamed
    columns = tuple(name for name in names if name in cell_types or name not in unnamed)
    return _ScannedCsv(first_pass, cutter, columns), cell_types


def _examine_chunk(
    cutter: Cutter, convention: Convention, request: Request, chunk: Chunk
) -> tuple[int, dict[str, CellTypes]]:
    """Returns a chunk's number of rows and its columns' cell types, or raises BadRows."""
    cutter.check_quotes(chunk)
    cells, options = cutter.cells(chunk), convention.options
    found: dict[str, CellTypes] = {}
    places = partial(cutter.places, cells)
    for name, column in zip(cutter.header.names, cells.rows.columns, strict=True):
        if name in cutter.header.unnamed and not pc.sum(pc.binary_length(column)).as_py():
            continue
        found[name], given = {}, options.given_type(name)
        if not request.is_wanted(name):
            continue
        if given not in (pa.binary(), pa.large_binary()):
            text = check_values(column, _as_text, places, name)
        if given is None:
            found[name] = convention.cell_types(text, cutter.file.path)
        elif options.skips_bad_lines:  # Only the first pass can skip a value that does not fit.
            converted = partial(convention.converted, options.schema.field(name))
            check_values(column, converted, places, name)
    return len(cells.rows), found


def _as_text(cells: pa.BinaryArray) -> pa.StringArray:
    return convert_or_locate(
        cells,
        lambda some: some.cast(pa.string()),
        lambda *_: f"it is not UTF-8.\n{ENCODING_ADVICE}",
    )
