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
from beam_tfrecord._errors import BadValue, DataError, OptionError, RowError
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._sources.table_file import (
    FileOpener,
    OnBadLines,
    Request,
    ScannedFile,
    Stretch,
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
    """What the text of a CSV file means. TFX has a convention of its own."""

    options: TextOptions
    is_tidy: bool = True

    def header(self, file: TextFile, text: Text) -> Header | None:
        return read_header(file, text, self.options)

    def forms(self, cells: pa.StringArray, path: str) -> CellTypes:
        return csv_types.forms_of(cells, self.options.decimal_point, path)

    def type_of(self, name: str, forms: CellTypes, cast: str | None) -> pa.DataType:
        return csv_types.type_of(name, forms, self.options.decimal_point, cast)

    def converted(self, field: pa.Field, cells: pa.BinaryArray) -> pa.Array:
        """Raises BadValue for a cell that does not fit."""
        return csv_types.converted(cells, field, self.options.decimal_point)


@dataclass(frozen=True)
class CsvFile(ScannedFile):
    file: TextFile  # without its bad lines
    cutter: Cutter
    convention: Convention

    def read(self, stretch: Stretch, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(item for item in self.schema if item.name in columns)
        row = stretch.first_row
        with closing(self.file.opened(stretch)) as text:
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


class _Scanned(NamedTuple):
    first_pass: FirstPass
    cutter: Cutter
    columns: tuple[str, ...]  # An unnamed column is among them only if it has values.


_Found: TypeAlias = tuple[
    list[_Scanned], dict[str, CellTypes]
]  # some files, and their columns' forms


def scan_csv(convention: Convention) -> TextScan:
    return TextScan(partial(_read, convention), partial(_openers, convention))


def _read(convention: Convention, files: Sequence[Match], request: Request) -> _Found:
    for field in convention.options.schema:
        if pa.types.is_nested(field.type):
            raise OptionError(f'schema makes "{field.name}" {field.type}, which CSV cannot hold.')
    scanned: list[_Scanned] = []
    forms: dict[str, CellTypes] = {}
    for item, own in scan_all(partial(_scan, convention, request), files):
        _add_forms(forms, own)
        # Files share their names, of which a million copies would fill the memory.
        last = scanned[-1] if scanned else item
        if (last.cutter.header, last.columns) == (item.cutter.header, item.columns):
            cutter = replace(item.cutter, header=last.cutter.header)
            item = _Scanned(item.first_pass, cutter, last.columns)
        scanned.append(item)
    return scanned, forms


def _add_forms(forms: dict[str, CellTypes], later: dict[str, CellTypes]) -> None:
    forms |= {name: csv_types.merged([forms.get(name, {}), later[name]]) for name in later}


def _openers(
    convention: Convention, found: Sequence[_Found], request: Request, on_bad_lines: OnBadLines
) -> Iterator[FileOpener]:
    options, scanned = convention.options, [item for items, _ in found for item in items]
    headers = dict.fromkeys(item.columns for item in scanned)
    names, path = dict.fromkeys(chain(*headers)), scanned[0].first_pass.file.path
    if not names:
        raise DataError(f"{path}: it is empty, and has not even a header. Check the path.")
    if convention.is_tidy:
        _refuse_false_headers([item for item in scanned if item.columns])
    options.check_schema(names, path)
    on_bad_lines([line for item in scanned for line in item.first_pass.bad_lines])
    fields = {field.name: field for field in options.schema}
    for name in (name for name in names if name not in fields):
        forms = csv_types.merged(own.get(name, {}) for _, own in found)
        fields[name] = pa.field(name, convention.type_of(name, forms, request.casts.get(name)))
    schemas = {columns: pa.schema(map(fields.get, columns)) for columns in headers}
    for own, cutter, columns in scanned:
        yield CsvFile(
            own.version, schemas[columns], own.stretches, own.file, cutter, convention
        ).open


def _refuse_false_headers(scanned: Sequence[_Scanned]) -> None:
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
) -> tuple[_Scanned, dict[str, CellTypes]]:
    options = convention.options
    first_pass = FirstPass(match, options.encoding, options.skips_bad_lines)
    forms: dict[str, CellTypes] = {}
    with closing(first_pass.file.opened()) as text:
        header = convention.header(first_pass.file, text)
        cutter = Cutter(first_pass.file, header or Header([], ","), options, convention.is_tidy)
        look = partial(_look_at, cutter, convention, request)
        for found in first_pass.over(text, cutter.rows_end, look, threads) if header else ():
            _add_forms(forms, found)
    names, unnamed = cutter.header.names, cutter.header.unnamed
    columns = tuple(name for name in names if name in forms or name not in unnamed)
    return _Scanned(first_pass, cutter, columns), forms


def _look_at(
    cutter: Cutter, convention: Convention, request: Request, chunk: Chunk
) -> tuple[int, dict[str, CellTypes]]:
    """Returns the chunk's number of rows, and its columns' forms."""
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
            found[name] = convention.forms(text, cutter.file.path)
        elif options.skips_bad_lines:  # Later it is too late to skip a misfit.
            converted = partial(convention.converted, options.schema.field(name))
            check_values(column, converted, places, name)
    return len(cells.rows), found


def _as_text(cells: pa.BinaryArray) -> pa.StringArray:
    return convert_or_locate(
        cells,
        lambda some: some.cast(pa.string()),
        lambda *_: f"it is not UTF-8.\n{ENCODING_ADVICE}",
    )
