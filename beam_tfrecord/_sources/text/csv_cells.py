"""Cuts the text of a CSV file into cells, and finds the rows that cannot be cut."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.arrays import Indices, Mask, take_rows, validity
from beam_tfrecord._codecs.byte_stream import Bytes
from beam_tfrecord._errors import first_line
from beam_tfrecord._kernels import csv_rows

from .chunks import Chunk, TextFile
from .csv_header import DELIMITER_ADVICE, SKIP_ADVICE, Header, dialect_of
from .first_pass import BadRows, RowFault, row_table
from .options import QUOTE_ADVICE, TextOptions

_NULL = b"\0\1\0"  # stands for a null value that has the escape character in it


class Cells(NamedTuple):
    """The cells of a chunk, as a binary column for each name in the header."""

    rows: pa.RecordBatch
    chunk: Chunk
    kept: Indices | slice  # which of the chunk's rows are in `rows`


@dataclass(frozen=True)
class Cutter:
    """Cuts the chunks of one file into cells.

    With `is_tidy`, it drops rows that hold no data, and refuses stray quotes.
    """

    file: TextFile
    header: Header
    options: TextOptions
    is_tidy: bool

    @property
    def _dialect(self) -> tuple[int, int, int, bool, bool]:
        return dialect_of(self.options, self.header.delimiter, self.is_tidy)

    def rows_end(self, chunk: Chunk) -> int:
        return csv_rows.rows_end(chunk.text, self._dialect)[0]

    def places(self, cells: Cells) -> Indices:
        """Returns the `row_table` of the rows in `cells`."""
        return row_table(csv_rows.rows(cells.chunk.text, self._dialect))[cells.kept]

    def check_quotes(self, chunk: Chunk) -> None:
        """Raises BadRows for a stray quote, which pyarrow would let swallow the next rows."""
        if csv_rows.rows_end(chunk.text, self._dialect) != (len(chunk.text), False):
            self._without_blank_lines(chunk)

    def cells(self, chunk: Chunk) -> Cells:
        try:
            columns = self._parse(chunk.text)
        except pa.ArrowInvalid:
            chunk = self._without_blank_lines(chunk)
            try:
                columns = self._parse(chunk.text)
            except pa.ArrowInvalid as error:
                raise self.file.error(chunk.start, f"from here on, {first_line(error)}.") from None
        is_data = np.ones(len(columns[0]), np.bool_)
        if self.is_tidy and len(columns) > 1:
            is_data = _has_value(columns) & ~self._repeats_header(columns)
        if self.options.null_values:
            columns = self._with_nulls(columns, chunk)
        rows = pa.RecordBatch.from_arrays(columns, self.header.names)
        if is_data.all():
            return Cells(rows, chunk, slice(None))
        return Cells(take_rows(rows, kept := np.flatnonzero(is_data)), chunk, kept)

    def _parse(self, text: Bytes) -> list[pa.Array]:
        from pyarrow import csv

        # pyarrow would strip a byte order mark that belongs to the first cell.
        if text[: len(codecs.BOM_UTF8)] == codecs.BOM_UTF8:
            text = b"\n" + text
        names = list(map(str, range(len(self.header.names))))
        table = csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
            csv.ParseOptions(
                delimiter=self.header.delimiter,
                quote_char=self.options.quote or False,
                escape_char=self.options.escape_char or False,
                newlines_in_values=True,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.binary()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=not self.is_tidy,
            ),
        )
        return [
            column.chunk(0)
            if column.num_chunks == 1
            else pa.concat_arrays([*column.chunks, pa.nulls(0, column.type)])
            for column in table.columns
        ]

    def _with_nulls(self, columns: list[pa.Array], chunk: Chunk) -> list[pa.Array]:
        """Returns the columns with a null for each cell that is among the `null_values`.

        pyarrow's own option would miss a null in quotes, and MySQL's `\\N` among escapes.
        """
        escape = self.options.escape_char.encode()
        given = [value.encode() for value in self.options.null_values]
        escaped = [value for value in given if escape and escape in value]
        plain = pa.array([value for value in given if value not in escaped], pa.binary())
        nulls = [pc.is_in(column, plain) for column in columns]
        if escaped:
            text = bytes(chunk.text).replace(2 * escape, b"__")
            for value in escaped:
                text = text.replace(value, _NULL)
            marked = (pc.is_in(column, pa.array([_NULL])) for column in self._parse(text))
            nulls = list(map(pc.or_, nulls, marked))
        nothing = pa.scalar(None, pa.binary())
        return [
            pc.if_else(null, nothing, column) for null, column in zip(nulls, columns, strict=True)
        ]

    def _repeats_header(self, columns: list[pa.Array]) -> Mask:
        """Returns which rows repeat the header, as happens when files are joined by `cat`."""
        is_same = np.full(len(columns[0]), len(self.header.cells) == len(columns))
        quote = self.options.quote
        for number, (column, cell) in enumerate(zip(columns, self.header.cells, strict=False)):
            spellings = (
                [cell, f"\ufeff{cell}", f"\ufeff{quote}{cell}{quote}"] if not number else [cell]
            )
            cells = column if cell else column.fill_null(b"")
            found = pc.is_in(
                cells, pa.array([spelling.encode() for spelling in spellings], pa.binary())
            )
            if not (is_same := is_same & found.to_numpy(zero_copy_only=False)).any():
                break
        return is_same

    def _without_blank_lines(self, chunk: Chunk) -> Chunk:
        """Returns the chunk without its blank rows that have the wrong number of cells.

        Raises BadRows for any other row that has a fault or the wrong number of cells. Unless
        `is_tidy`, it raises for the blank rows too.
        """
        rows = row_table(csv_rows.rows(chunk.text, self._dialect))
        odd = rows[(rows[:, 2] != 0) | (rows[:, 3] != len(self.header.names))]
        blank = []
        filler = f" \t\r\n{self.options.quote}{self.header.delimiter}".encode()
        for number, (start, end, fault, _) in enumerate(map(np.ndarray.tolist, odd)):
            if fault or not self.is_tidy or bytes(chunk.text[start:end]).strip(filler):
                raise BadRows(self._faults(chunk, odd[number:], filler))
            blank.append((start, end))
        return chunk.without(blank)

    def _faults(self, chunk: Chunk, rows: Indices, filler: bytes) -> Iterator[RowFault]:
        names = "column_names (--column-names)" if self.options.column_names else "the header"
        for start, end, fault, cells in map(np.ndarray.tolist, rows):
            text = bytes(chunk.text[start:end])
            if fault == csv_rows.HOLDS_ROWS:
                reason = (
                    "a value in quotes holds tabs and line breaks, and so may be several rows.\n"
                    f"{QUOTE_ADVICE} If it is one value, pass --quote-char '\"'."
                )
            elif fault:
                reason = (
                    "a value starts with a quote, and does not end with one.\nClose the quote, or "
                    f'quote the whole value and double those inside: "a ""b""". {QUOTE_ADVICE} '
                    "If a backslash protects them, pass that (escape_char, --escape-char)."
                )
            elif self.is_tidy and not text.strip(filler):
                continue
            else:
                shown = text.rstrip(b"\r\n")[:80].decode(errors="replace")
                reason = (
                    f"it has {cells:,} values, but {names} has {len(self.header.names):,}: "
                    f"{shown!r}.\nCorrect it. {SKIP_ADVICE} {DELIMITER_ADVICE}"
                )
            yield RowFault(start, end, reason, fault != csv_rows.HOLDS_ROWS)


def _has_value(columns: list[pa.Array]) -> Mask:
    """Returns which rows have a value in at least one column."""
    has_value = np.zeros(len(columns[0]), np.bool_)
    for column in columns:
        if (valid := validity(column)) is None or (has_value := has_value | valid).all():
            return np.ones(len(column), np.bool_)
    return has_value
