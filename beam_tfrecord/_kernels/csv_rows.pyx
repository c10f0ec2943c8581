"""Finds the rows of CSV text, so that pyarrow can parse it a chunk at a time.

csv_rows.pyi describes the results.
"""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memchr

from .buffers cimport Span, borrow
from .row_table cimport (
    SPACE, Row, RowTable, append_row, ends_line, line_end, take_rows
)

cdef enum:
    _OPEN_QUOTE = 1
    _HOLDS_ROWS = 2

OPEN_QUOTE, HOLDS_ROWS = _OPEN_QUOTE, _HOLDS_ROWS


cdef struct Dialect:
    int delimiter
    int quote  # -1 for none
    int escape  # likewise
    bint is_strict
    bint doubts_quotes


cdef inline int64_t find(Span text, int byte, int64_t start, int64_t end) noexcept nogil:
    cdef const uint8_t* found = NULL
    if byte >= 0 and start < end:
        found = <const uint8_t*>memchr(text.start + start, byte, end - start)
    return end if found == NULL else found - text.start


cdef int64_t closing_quote(Span text, Dialect dialect, int64_t at) noexcept nogil:
    """Returns where the quoted value that goes on from `at` is closed, or the text's size."""
    cdef int64_t quote = -1, escape
    while True:
        if quote < at:
            quote = find(text, dialect.quote, at, text.size)
        escape = find(text, dialect.escape, at, quote)
        if escape < quote:
            at = escape + 2
        elif quote + 1 < text.size and text.start[quote + 1] == dialect.quote:
            at = quote + 2
        else:
            return quote


cdef Row row_at(Span text, Dialect dialect, int64_t start) noexcept nogil:
    """Returns the row that starts here. Its end is -1 if the text ends first."""
    cdef Row row = Row(start, -1, 0, 1)
    cdef int64_t at = start, cell = start, after
    cdef uint8_t byte
    while at < text.size:
        byte = text.start[at]
        at += 1
        if byte == dialect.delimiter:
            row.detail += 1
            cell = at
        elif ends_line(byte):
            row.end = at
            break
        elif byte == dialect.escape:
            at += 1
        elif byte == dialect.quote and at == cell + 1:  # Elsewhere it is plain, as in: 5" disk.
            after = at = closing_quote(text, dialect, at) + 1
            while after < text.size and text.start[after] == SPACE and dialect.delimiter != SPACE:
                after += 1
            if not dialect.is_strict or after >= text.size:
                continue
            if not (text.start[after] == dialect.delimiter or ends_line(text.start[after])):
                return Row(start, line_end(text.start, cell, text.size), _OPEN_QUOTE, 0)
            if (
                dialect.doubts_quotes
                and find(text, dialect.delimiter, cell, at) < at
                and line_end(text.start, cell, at) >= 0
            ):
                row.fault = _HOLDS_ROWS
    return row


def rows_end(data, given, bint only_first=False):
    cdef list keep = []
    cdef Span text = borrow(data, keep)
    cdef Dialect dialect = Dialect(given[0], given[1], given[2], given[3], given[4])
    cdef int64_t end = 0, quote = -1, escape = -1, at
    cdef bint has_fault = False
    cdef Row row
    with nogil:
        while end < text.size:
            if not only_first:  # Up to the next quote or escape, each line is a row.
                if quote < end:
                    quote = find(text, dialect.quote, end, text.size)
                if escape < end:
                    escape = find(text, dialect.escape, end, text.size)
                at = min(quote, escape)
                while at > end and not ends_line(text.start[at - 1]):
                    at -= 1
                end = at
            row = row_at(text, dialect, end)
            if row.end < 0:
                break
            end, has_fault = row.end, has_fault or row.fault != 0
            if only_first:
                break
    return end, has_fault


def rows(data, given):
    cdef list keep = []
    cdef Span text = borrow(data, keep)
    cdef Dialect dialect = Dialect(given[0], given[1], given[2], given[3], given[4])
    cdef RowTable table = RowTable(NULL, 0, 0)
    cdef int64_t at = 0
    cdef Row row
    try:
        with nogil:
            while at < text.size:
                if ends_line(text.start[at]):
                    at += 1
                    continue
                row = row_at(text, dialect, at)
                if row.end < 0:
                    row = Row(at, line_end(text.start, at, text.size), _OPEN_QUOTE, 0)
                at = row.end = text.size if row.end < 0 else row.end
                append_row(&table, row)
    finally:
        found = take_rows(&table)
    return found
