"""Reads the header of a CSV file, and refuses one that is likely to be something else."""

import csv
import logging
import re
from typing import NamedTuple

from beam_tfrecord._kernels import text_rows

from .text import ENCODING_ADVICE, Chunk, Text, TextFile, TextOptions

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
