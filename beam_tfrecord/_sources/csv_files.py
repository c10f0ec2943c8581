"""CSV and TSV files. A first pass over all of them finds their types and counts their rows."""

import csv
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import convert_or_locate, record_batch, take_rows, validity
from beam_tfrecord._errors import BadValue, DataError, OptionError, RowError, first_line
from beam_tfrecord._files.matching import Match
from beam_tfrecord._kernels import text_rows
from beam_tfrecord._read_ahead import map_ahead

from . import csv_types
from .changes import Version
from .csv_types import Forms
from .table_file import FileOpener, IsWanted, ScannedFile, Stretch, grown
from .text import ENCODING_ADVICE, Chunk, Text, TextFile, TextOptions, scan_all

MAX_COLUMNS = 100_000
SKIP_ADVICE = "If lines come before the header, pass their number (skip_rows, --skip-rows)."
DELIMITER_ADVICE = "If another character separates the columns, pass it (delimiter, --delimiter)."
# As pandas calls the index that it saved.
UNNAMED_INDEX = "Unnamed: 0"
NAMELESS = "\0"  # stands for a column that has no name, and so must be empty

_LOG = logging.getLogger("beam_tfrecord")
_DELIMITERS = "\t;,|"  # A name may well hold a comma, and hardly a tab.
_LINE = re.compile(rb"[^\r\n]*(\r\n|\r(?=.)|\n)", re.DOTALL)
_EMPTY_ROW = re.compile(rb'[\s,;|"]*')
_NUMBER = re.compile(r"-?[0-9]+([.,][0-9]+)?")
_LINE_BYTES = 1 << 12
_SAMPLE_BYTES = 1 << 16


class Header(NamedTuple):
    names: list[str]
    delimiter: str

    @property
    def columns(self) -> list[str]:
        return [name for name in self.names if name != NAMELESS]


def take_line(text: Text) -> Chunk | None:
    return text.take(
        lambda chunk: ((line := _LINE.match(chunk.text)) and line.end()) or 0, _LINE_BYTES
    )


def read_header(file: TextFile, text: Text, options: TextOptions) -> Header | None:
    """Consumes the text up to the first row. Returns None if the file is empty."""
    text.skip_mark()
    for _ in range(options.skip_rows):
        if not take_line(text) and text.position:
            raise file.error(text.position, "skip_rows (--skip-rows) leaves no header. Lower it.")
    while (line := _LINE.match(text.peek(_SAMPLE_BYTES))) and _EMPTY_ROW.fullmatch(line[0]):
        text.skip(line.end())
    sample, start = bytes(text.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]), text.position
    if _EMPTY_ROW.fullmatch(sample):
        return None
    delimiter = options.delimiter or _delimiter(sample)
    row = text.take(
        lambda chunk: text_rows.csv_rows(chunk.text, ord(delimiter), True)[0], _LINE_BYTES
    )
    assert row is not None
    try:
        [cells] = csv.reader([str(row.text, "utf-8")], delimiter=delimiter, skipinitialspace=True)
    except UnicodeError:
        raise file.error(start, f"the header is not UTF-8. {ENCODING_ADVICE}") from None
    except csv.Error as error:
        raise file.error(start, f"this is no header: {error}. {SKIP_ADVICE}") from None
    names = [cell.strip() for cell in cells]
    if len(names) > MAX_COLUMNS:
        raise file.error(start, f"the header has over {MAX_COLUMNS:,} columns. {DELIMITER_ADVICE}")
    if len(names) == 1 and options.delimiter is None:
        if found := re.search(rb"[;\t|]", sample):
            reason = f"the header has one column, but {found[0].decode()!r} comes after it."
            raise file.error(start, f"{reason}\n{SKIP_ADVICE} {DELIMITER_ADVICE}")
        if not names[0].isidentifier():
            _LOG.warning(
                '%s has only the column "%s". %s', file.path, names[0][:60], DELIMITER_ADVICE
            )
    if delimiter != " " and 0 < len(names) - 1 == bytes(row.text).count(f"{delimiter} ".encode()):
        _LOG.warning("%s has a space after each delimiter, which stays part of text.", file.path)
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    if numbers and numbers != list(map(str, range(len(numbers)))):  # pandas counts so.
        _LOG.warning(
            '%s has a column named "%s". If its first line is a row of data, add a header.',
            *(file.path, numbers[0]),
        )
    if len(names) > 1 and not names[0]:
        names[0] = UNNAMED_INDEX
    return Header([name or NAMELESS for name in names], delimiter)


def _delimiter(sample: bytes) -> str:
    """Returns the first of `_DELIMITERS` that the header has outside quotes."""
    header = re.sub(rb'"[^"]*"', b"x", sample).splitlines()[0]
    return next((sign for sign in _DELIMITERS if sign.encode() in header), ",")


@dataclass(frozen=True)
class Convention:
    """What the text of a CSV file means. TFX has a convention of its own."""

    options: TextOptions
    is_tidy: bool = True  # whether rows of empty cells are dropped, and stray quotes refused

    def header(self, file: TextFile, text: Text) -> Header | None:
        return read_header(file, text, self.options)

    def forms(self, cells: pa.StringArray, path: str) -> Forms:
        return csv_types.forms_of(cells, self.options.decimal_point, path)

    def type_of(self, name: str, forms: Forms) -> pa.DataType:
        return csv_types.type_of(name, forms, self.options.decimal_point)

    def converted(self, cells: pa.BinaryArray, data_type: pa.DataType) -> pa.Array:
        return csv_types.converted(cells, data_type, self.options.decimal_point)


@dataclass(frozen=True)
class _Cells:
    """Cuts one file's text into cells."""

    file: TextFile
    header: Header
    is_tidy: bool

    def rows_end(self, chunk: Chunk) -> int:
        end, stray = text_rows.csv_rows(chunk.text, ord(self.header.delimiter))
        if stray >= 0 and self.is_tidy:
            raise self.file.error(
                chunk.start + stray,
                "a value starts with a quote, and goes on after the next one.\n"
                'Close the quote, or quote the whole value and double those inside: "a ""b""".',
            )
        return end

    def of(self, chunk: Chunk) -> pa.RecordBatch:
        """Returns a column of bytes for each of the header's. An empty cell is a null."""
        misfits: list[Any] = []

        def on_misfit(row: Any) -> str:
            if self.is_tidy and not row.text.strip(f' \t"{self.header.delimiter}'):
                return "skip"
            misfits.append(row)
            return "error"

        try:
            table = self._parsed(chunk, None)
        except pa.ArrowInvalid:
            self.file.check_utf8(chunk)  # pyarrow decodes a row for the handler.
            try:
                table = self._parsed(chunk, on_misfit)
            except pa.ArrowInvalid as error:
                raise self._misfit(chunk, misfits, error) from None
        columns = [
            own.chunk(0) if own.num_chunks == 1 else own.combine_chunks() for own in table.columns
        ]
        rows = pa.RecordBatch.from_arrays(columns, self.header.names)
        return _without_empty_rows(rows) if self.is_tidy and len(columns) > 1 else rows

    def _parsed(self, chunk: Chunk, on_misfit: Callable[[Any], str] | None) -> pa.Table:
        from pyarrow import csv

        names = list(map(str, range(len(self.header.names))))
        return csv.read_csv(
            pa.BufferReader(chunk.text),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(chunk.text) + 1),
            csv.ParseOptions(
                delimiter=self.header.delimiter,
                newlines_in_values=True,
                invalid_row_handler=on_misfit,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.binary()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )

    def _misfit(self, chunk: Chunk, misfits: list[Any], error: Exception) -> DataError:
        if not misfits:
            return self.file.error(chunk.start, f"from here on, {first_line(error)}. {SKIP_ADVICE}")
        [row], text = misfits, b"\n" + bytes(chunk.text).replace(b"\r", b"\n")
        place = text.find(b"\n" + row.text.encode().replace(b"\r", b"\n") + b"\n")
        return self.file.error(
            chunk.start + max(0, place),
            f"it has {row.actual_columns:,} values, but the header has {row.expected_columns:,}: "
            f"{row.text[:80]!r}.\nCorrect or remove it. {SKIP_ADVICE} {DELIMITER_ADVICE}",
        )


def _without_empty_rows(rows: pa.RecordBatch) -> pa.RecordBatch:
    has_value = np.zeros(len(rows), np.bool_)
    for column in rows.columns:
        if (valid := validity(column)) is None or (has_value := has_value | valid).all():
            return rows
    return take_rows(rows, np.flatnonzero(has_value))


@dataclass(frozen=True)
class CsvFile(ScannedFile):
    cells: _Cells
    convention: Convention

    def read(self, stretch: Stretch, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(item for item in self.schema if item.name in columns)
        row = stretch.first_row
        with closing(self.cells.file.opened(stretch)) as text:
            for cells in map(self.cells.of, text.chunks(self.cells.rows_end)):
                arrays = [self._column(cells, field, row) for field in schema]
                yield record_batch(arrays, schema, len(cells))
                row += len(cells)

    def _column(self, cells: pa.RecordBatch, field: pa.Field, row: int) -> pa.Array:
        try:
            column = self.convention.converted(cells[field.name], field.type)
            if column.null_count and not field.nullable:
                first = column.is_null().index(True).as_py()
                raise BadValue(first, "it is empty, but the schema requires it.\nCorrect one.")
        except BadValue as bad:
            subject, path = f'column "{field.name}"', self.version.path
            raise RowError(bad.reason, row + bad.index, subject, path=path) from None
        return column


class _Scanned(NamedTuple):
    file: CsvFile  # with no columns yet
    forms: dict[str, Forms]


def scan_csv(
    convention: Convention, files: Sequence[Match], is_wanted: IsWanted
) -> list[FileOpener]:
    options = convention.options
    for field in options.schema:
        if pa.types.is_nested(field.type):
            raise OptionError(f'schema makes "{field.name}" {field.type}, which CSV cannot hold.')
    scanned = scan_all(partial(_scan, convention, is_wanted), files)
    names = dict.fromkeys(name for item in scanned for name in item.file.cells.header.columns)
    if not names:
        raise DataError(f"{files[0].path}: it is empty, and has not even a header. Check the path.")
    options.check_schema(names, files[0].path)
    fields = {field.name: field for field in options.schema}
    for name in (name for name in names if name not in fields):
        forms = csv_types.merged(item.forms.get(name, {}) for item in scanned)
        fields[name] = pa.field(name, convention.type_of(name, forms))
    return [
        replace(file, schema=pa.schema(map(fields.get, file.cells.header.columns))).open
        for file, _ in scanned
    ]


def _scan(convention: Convention, is_wanted: IsWanted, match: Match, threads: int) -> _Scanned:
    version = Version(match.path, match.size).with_checksum()
    file = TextFile.of(match.path, convention.options.encoding)
    stretches: list[Stretch] = []
    forms: dict[str, Forms] = {}
    with closing(file.opened()) as text:
        header = convention.header(file, text)
        cells = _Cells(file, header or Header([], ","), convention.is_tidy)
        chunks = text.chunks(cells.rows_end) if header else ()
        look = partial(_look_at, cells, convention, is_wanted)
        for start, size, rows, found in map_ahead(look, chunks, threads):
            grown(stretches, start, start + size, rows, size, file.piece_bytes)
            forms = {name: csv_types.merged([forms.get(name, {}), found[name]]) for name in found}
    return _Scanned(CsvFile(version, pa.schema([]), stretches, cells, convention), forms)


def _look_at(
    cells: _Cells, convention: Convention, is_wanted: IsWanted, chunk: Chunk
) -> tuple[int, int, int, dict[str, Forms]]:
    """Returns the chunk's start and size, its number of rows, and its columns' forms."""
    rows, path, found = cells.of(chunk), cells.file.path, {}
    for number, (name, column) in enumerate(zip(cells.header.names, rows.columns, strict=True)):
        if name == NAMELESS and column.null_count < len(column):
            raise DataError(
                f"{path}: column {number + 1} has values, but no name in the header.\n"
                f"Name it. {SKIP_ADVICE}"
            )
        given = convention.options.given_type(name)
        if name != NAMELESS and is_wanted(name) and given not in (pa.binary(), pa.large_binary()):
            text = _as_text(column, chunk, cells.file, name)
            found[name] = convention.forms(text, path) if given is None else {}
    return chunk.start, len(chunk.text), len(rows), found


def _as_text(column: pa.BinaryArray, chunk: Chunk, file: TextFile, name: str) -> pa.StringArray:
    try:
        return convert_or_locate(column, lambda cells: cells.cast(pa.string()), lambda *_: "")
    except BadValue as bad:
        place = bytes(chunk.text).find(column[bad.index].as_py().split(b'"')[0])
        reason = f'column "{name}" is not UTF-8.\n{ENCODING_ADVICE}'
        raise file.error(chunk.start + max(0, place), reason) from None
