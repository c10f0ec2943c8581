"""The start of a CSV file: its delimiter and its columns' names."""

import csv
import logging
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from beam_tfrecord._kernels import csv_rows

from .chunks import Chunk, Text, TextFile
from .options import ENCODING_ADVICE, TextOptions

MAX_COLUMNS = 100_000
SKIP_ADVICE = "If lines come before the header, pass their number (skip_rows, --skip-rows)."
DELIMITER_ADVICE = "If another character separates the columns, pass it (delimiter, --delimiter)."
NAMES_ADVICE = "If the file has no header, pass the columns' names (column_names, --column-names)."

_LOG = logging.getLogger("beam_tfrecord")
_DELIMITERS = "\t;,|"  # in order of preference: a name may hold a comma, but hardly a tab
_LINE = re.compile(rb"[^\r\n]*(\r\n|\r(?=.)|\n)", re.DOTALL)
_EMPTY_ROW = re.compile(rb'[\s,;|"]*')
_EXCELS_HINT = re.compile(rb'"?sep=([\t -~])"?[,;\t]*(\r\n?|\n)', re.IGNORECASE)
_VALUE = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?|[0-9]{4}-[0-9]{2}-[0-9]{2}([T ].*)?")
_YEARS = range(1900, 2100)
_LINE_BYTES = 1 << 12
_SAMPLE_BYTES = 1 << 16


class Header(NamedTuple):
    """A file's column names and delimiter."""

    names: list[str]
    delimiter: str
    unnamed: frozenset[str] = (
        frozenset()
    )  # made-up names, which are columns only if they have values
    cells: Sequence[str] = ()  # the cells by which to recognize a row that repeats the header


def dialect_of(
    options: TextOptions, delimiter: str, is_strict: bool
) -> tuple[int, int, int, bool, bool]:
    """Returns the dialect of a file, as the tuple that the `csv_rows` kernel takes."""
    quote, escape = (ord(sign) if sign else -1 for sign in (options.quote, options.escape_char))
    # Many writers of TSV never quote. So unless the user named a quote, a quoted value with tabs
    # and line breaks may really be several rows, and the last item makes that a fault.
    return (
        ord(delimiter),
        quote,
        escape,
        is_strict,
        delimiter == "\t" and options.quote_char is None,
    )


def take_line(text: Text) -> Chunk | None:
    return text.take(
        lambda chunk: ((line := _LINE.match(chunk.text)) and line.end()) or 0, _LINE_BYTES
    )


def read_header(file: TextFile, text: Text, options: TextOptions) -> Header | None:
    """Consumes the text up to the first row, and returns the header, or None if it is empty."""
    text.skip_mark()
    for _ in range(options.skip_rows or 0):
        if not take_line(text) and text.position and not options.column_names:
            raise file.error(text.position, "skip_rows (--skip-rows) leaves no header. Lower it.")
    delimiter = options.delimiter
    if hint := _EXCELS_HINT.match(text.peek(_LINE_BYTES)):
        delimiter = delimiter or hint[1].decode()
        text.skip(hint.end())
    while (line := _LINE.match(text.peek(_SAMPLE_BYTES))) and _EMPTY_ROW.fullmatch(line[0]):
        if options.column_names and line[0].strip():
            break
        text.skip(line.end())
    sample, start = bytes(text.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]), text.position
    if names := list(options.column_names):
        return Header(names, delimiter or _delimiter(sample, options), cells=names)
    if _EMPTY_ROW.fullmatch(sample):
        return None
    is_chosen, delimiter = delimiter is not None, delimiter or _delimiter(sample, options)
    line_of_names, names, cells = _take_names(file, text, options, delimiter)
    if len(names) > MAX_COLUMNS:
        raise file.error(start, f"the header has over {MAX_COLUMNS:,} columns. {DELIMITER_ADVICE}")
    if len(names) == 1 and not is_chosen and (sign := _other_delimiter(sample)):
        raise file.error(
            start,
            f"the header has one column, but the lines have {sign!r} in them.\n"
            f'{SKIP_ADVICE} {DELIMITER_ADVICE} For one column, pass ",".',
        )
    if delimiter != " " and 0 < len(names) - 1 == line_of_names.count(f"{delimiter} "):
        _LOG.warning("%s has a space after each delimiter, which stays part of text.", file.path)
    values = [name for name in names if _VALUE.fullmatch(name) and options.given_type(name) is None]
    if values and options.skip_rows is None and not _are_labels(values, not names[0]):
        raise file.error(
            start,
            f'it has "{values[0][:60]}", and so may be a row of data and no header.\n'
            f"{NAMES_ADVICE} If it is the header, pass skip_rows=0 (--skip-rows 0).",
        )
    unnamed = {number: f"Unnamed: {number}" for number, name in enumerate(names) if not name}
    return Header(
        [unnamed.get(number, name) for number, name in enumerate(names)],  # as pandas calls them
        delimiter,
        frozenset(name for number, name in unnamed.items() if number),
        () if len(values) == len(names) else cells,
    )


def _take_names(
    file: TextFile, text: Text, options: TextOptions, delimiter: str
) -> tuple[str, list[str], list[str]]:
    """Returns the header's text, the names in it, and its cells as they would be in a row."""
    start, dialect = text.position, dialect_of(options, delimiter, is_strict=False)
    row = text.take(lambda chunk: csv_rows.rows_end(chunk.text, dialect, True)[0], _LINE_BYTES)
    assert row is not None

    def cells(line: str, trims: bool) -> list[str]:
        [found] = csv.reader(
            [line],
            delimiter=delimiter,
            quotechar=options.quote or None,
            quoting=csv.QUOTE_MINIMAL if options.quote else csv.QUOTE_NONE,
            escapechar=options.escape_char or None,
            skipinitialspace=trims,
        )
        return found

    try:
        line = str(row.text, "utf-8")
        return line, [cell.strip() for cell in cells(line, True)], cells(line, False)
    except UnicodeError:
        raise file.error(start, f"the header is not UTF-8. {ENCODING_ADVICE}") from None
    except csv.Error as error:
        raise file.error(start, f"this is no header: {error}. {SKIP_ADVICE}") from None


def _delimiter(sample: bytes, options: TextOptions) -> str:
    """Returns the first of `_DELIMITERS` that the first line has outside quotes."""
    if quote := re.escape(options.quote.encode()):
        sample = re.sub(b"(?<![^\t;,| ])%s[^%s]*%s" % (quote, quote, quote), b"x", sample)
    line = next(iter(sample.splitlines()), b"")
    return next((sign for sign in _DELIMITERS if sign.encode() in line), ",")


def _other_delimiter(sample: bytes) -> str | None:
    """Returns what seems to separate the columns of a file that would have only one."""
    if found := re.search(rb"[;\t|]", sample):
        return found[0].decode()
    lines = [
        line for line in sample.splitlines()[: -1 if len(sample) == _SAMPLE_BYTES else None] if line
    ]
    for sign in " :^~\x01\x1f" if len(lines) > 1 else "":
        counts = {len(line.split(None if sign == " " else sign.encode())) for line in lines}
        if len(counts) == 1 and counts != {1} and not lines[0].startswith(b'"'):
            return sign
    return None


def _are_labels(values: Sequence[str], has_index: bool) -> bool:
    """Returns whether header names that look like data are column numbers, years or days."""
    if not all(value.isdecimal() and len(value) < 10 for value in values):
        is_of_days = all(value.count("-") == 2 for value in values)
        return is_of_days and len(values) > 2 and all(a < b for a, b in pairwise(values))
    numbers = list(map(int, values))
    if numbers == list(range(len(numbers))):  # as pandas writes them
        return has_index or len(numbers) > 2
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    return all(number in _YEARS for number in numbers) and steps in ({1}, {5}, {10}, {-1})
