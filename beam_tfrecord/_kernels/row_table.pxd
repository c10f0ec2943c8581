# The growing table in which the kernels for text describe rows.

from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free, realloc

cdef enum:
    QUOTE = 34
    BACKSLASH = 92
    LINE_FEED = 10
    RETURN = 13
    SPACE = 32
    TAB = 9


cdef struct Row:
    int64_t start
    int64_t end
    int64_t fault  # 0 for none
    int64_t detail


cdef struct RowTable:
    Row* rows
    int64_t count
    int64_t room


cdef inline bint ends_line(uint8_t byte) noexcept nogil:
    return byte == LINE_FEED or byte == RETURN


cdef inline int64_t line_end(const uint8_t* text, int64_t at, int64_t size) noexcept nogil:
    """Returns the position after the next line break, or -1."""
    while at < size:
        if ends_line(text[at]):
            return at + 1
        at += 1
    return -1


cdef inline int append_row(RowTable* table, Row row) except -1 nogil:
    cdef Row* larger
    if table.count == table.room:
        larger = <Row*>realloc(table.rows, (2 * table.room + 64) * sizeof(Row))
        if larger == NULL:
            with gil:
                raise MemoryError
        table.rows, table.room = larger, 2 * table.room + 64
    table.rows[table.count] = row
    table.count += 1
    return 0


cdef inline bytes take_rows(RowTable* table):
    """Returns the rows' bytes, and frees the table."""
    try:
        return (<char*>table.rows)[: table.count * sizeof(Row)] if table.count else b""
    finally:
        free(table.rows)
        table[0] = RowTable(NULL, 0, 0)
