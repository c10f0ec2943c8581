"""Writes tf.Example and tf.SequenceExample records from columns. wire.pxd draws the layout.

1. Measure the size of every row.
2. Write the rows in tiles: groups that are small enough to stay in the cache. A tile is written
   to a scratch buffer, with slack after each row, and then copied to the output.

Both passes go down one column at a time, so that their loops are short and predictable. A wide
store may run past its field: the next field overwrites the excess, or it lands in the slack.
"""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from .buffers cimport Span, borrow, borrow_new, borrow_offsets, load64, prefetch, store64
from .varints cimport measure_varints, write_varint, write_varints
from .wire cimport *

cdef enum:
    WIDE_COPY = 32
    SLACK = 192  # more than an entry with one-byte lengths, and a wide store after it
    TILE_ROWS = 128
    TILE_BYTES = 1 << 18
    MAX_TILED_ROW_BYTES = 1 << 15
    # What stands between a key and its one value, when all lengths take one byte:
    # 12 length, kind length, 0A length.
    SHORT_HEADERS = 6
    MAX_RECORD_BYTES = 0x7FFFFFFF  # protobuf parses nothing larger


class RecordTooLarge(Exception):
    """A record would be over protobuf's limit. The arguments are its row and its size."""


# A cell is what becomes one Feature: a row or, in a feature list, a step.
cdef struct Column:
    int kind
    bint keep_nulls              # write a null as a feature of no kind, instead of omitting it
    const uint8_t* present       # a byte for each row; NULL if all are
    const int64_t* steps         # row -> cells; NULL unless this is a feature list
    const int64_t* offsets       # cell -> values; NULL if each cell has one
    const uint32_t* picks        # value -> a dictionary's entry; NULL if each is its own
    const int64_t* byte_offsets  # entry -> bytes
    const uint8_t* values
    const uint8_t* values_end
    int64_t* payloads            # measured bytes of each cell's values; NULL for plain scalars
    const uint8_t* key           # the whole field, followed by WIDE_COPY spare bytes
    int64_t key_size
    int64_t short_payload        # the largest scalar that needs only one-byte lengths and a wide copy
    int64_t width                # the payload of every scalar, if they are alike; or else 0


cdef const uint32_t* borrow_picks(source, int64_t entries, list keep) except NULL:
    """Returns the indices into a dictionary, checked to lie among its entries."""
    cdef Span span = borrow(source, keep)
    cdef const uint32_t* picks = <const uint32_t*>span.start
    cdef uint32_t most = min(entries, 0xFFFFFFFFLL), is_outside = 0
    cdef int64_t i
    if span.size != 4 * len(source) or span.size and <uintptr_t>picks % 4:
        raise ValueError("the picks have the wrong size or alignment")
    with nogil:
        for i in range(span.size // 4):
            is_outside |= picks[i] >= most
    if is_outside:
        raise IndexError("an index lies outside its dictionary")
    return picks


cdef int bind(Column* column, feature, int64_t rows, allocate, list keep) except -1:
    """Points a column at a feature's buffers, checking every size and offset."""
    name, column.kind, values, byte_offsets, picks, offsets, present, steps, column.keep_nulls = feature
    if not NO_KIND <= column.kind <= INT64:
        raise ValueError("unknown kind")
    cdef Span span = borrow(values, keep)
    cdef int64_t count = span.size // (8 if column.kind == INT64 else 4)
    column.values, column.values_end = span.start, span.start + span.size
    if column.kind == BYTES:
        count = len(byte_offsets) - 1
        column.byte_offsets = borrow_offsets(byte_offsets, count, span.size, keep)
        if picks is not None:
            column.picks, count = borrow_picks(picks, count, keep), len(picks)
    if offsets is not None:
        column.offsets = borrow_offsets(offsets, len(offsets) - 1, count, keep)
        count = len(offsets) - 1
    elif column.kind == NO_KIND:
        raise ValueError("a feature of no kind needs offsets")
    if steps is not None:
        column.steps = borrow_offsets(steps, rows, count, keep)
    elif count != rows:
        raise ValueError("a feature has the wrong number of rows")
    if offsets is not None or steps is not None:
        column.payloads = <int64_t*>borrow_new(allocate(count * 8 + 8), count * 8 + 8, keep)
    if present is not None:
        span = borrow(present, keep)
        if span.size != rows:
            raise ValueError("a mask has the wrong number of rows")
        column.present = span.start

    column.key_size = field_size(len(name))
    cdef uint8_t* key = borrow(bytearray(column.key_size + WIDE_COPY), keep).start
    memcpy(put_header(key, KEY_TAG, len(name)), <const char*>name, len(name))
    column.key = key
    column.short_payload = (
        127 - column.key_size - SHORT_HEADERS if column.key_size <= WIDE_COPY else -1
    )
    return 0


cdef inline uint8_t kind_tag(const Column* column) noexcept nogil:
    return column.kind << 3 | DELIMITED


cdef inline bint is_null(const Column* column, int64_t row) noexcept nogil:
    return column.present != NULL and not column.present[row]


cdef inline const int64_t* bounds_of(const Column* column, int64_t value) noexcept nogil:
    return column.byte_offsets + (value if column.picks == NULL else column.picks[value])


cdef inline const uint8_t* bytes_of(const Column* column, int64_t value) noexcept nogil:
    return column.values + bounds_of(column, value)[0]


cdef inline int64_t bytes_size(const Column* column, int64_t value) noexcept nogil:
    return bounds_of(column, value)[1] - bounds_of(column, value)[0]


# Measuring

cdef inline int64_t scalar_payload(const Column* column, int64_t value) noexcept nogil:
    if column.kind == INT64:
        return varint_size(load64(column.values + 8 * value))
    if column.kind == FLOAT:
        return 4
    return bytes_size(column, value)


cdef int64_t measure_cell(Column* column, int64_t cell) noexcept nogil:
    """Saves the size of a cell's values in `payloads`, and returns the size of its Feature."""
    cdef int64_t i, first = cell, last = cell + 1, payload = 0
    if column.offsets != NULL:
        first, last = column.offsets[cell], column.offsets[cell + 1]
    if column.kind == INT64:
        payload = measure_varints(column.values + 8 * first, last - first)
    elif column.kind == FLOAT:
        payload = 4 * (last - first)
    elif column.kind == BYTES:
        for i in range(first, last):
            payload += field_size(bytes_size(column, i))
    column.payloads[cell] = payload
    return feature_size(column, payload)


cdef inline int64_t list_size(const Column* column, int64_t payload) noexcept nogil:
    return payload if column.kind == BYTES or payload == 0 else field_size(payload)


cdef inline int64_t feature_size(const Column* column, int64_t payload) noexcept nogil:
    return 0 if column.kind == NO_KIND else field_size(list_size(column, payload))


cdef inline int64_t entry_size(const Column* column, int64_t value_size) noexcept nogil:
    return field_size(column.key_size + field_size(value_size))


cdef int64_t common_width(const Column* column, int64_t rows) noexcept nogil:
    """Returns the bytes that every value of a scalar column takes, or 0 if that may vary.

    That is 4 for floats, and 1 for integers that are all from 0 to 127.
    """
    if column.kind != INT64:
        return 4 if column.kind == FLOAT else 0
    cdef uint64_t bits = 0
    cdef int64_t row, start = 0
    while start < rows and bits < 0x80:
        for row in range(start, min(start + TILE_ROWS, rows)):
            bits |= load64(column.values + 8 * row)
        start += TILE_ROWS
    return bits < 0x80


cdef inline int64_t scalar_entry_size(const Column* column, int64_t payload) noexcept nogil:
    if payload <= column.short_payload:
        return 2 + column.key_size + SHORT_HEADERS + payload
    return entry_size(column, field_size(field_size(payload)))


cdef void measure_scalars(Column column, int64_t rows, int64_t* sizes) noexcept nogil:
    """Adds the size of a scalar column's entry to each row's size.

    The column is passed by value, so that the compiler knows that no store changes it.
    """
    cdef int64_t row, size = scalar_entry_size(&column, column.width)
    cdef int64_t null_size = entry_size(&column, 0) if column.keep_nulls else 0
    for row in range(rows):
        if not column.width:
            size = scalar_entry_size(&column, scalar_payload(&column, row))
        sizes[row] += size + ((null_size - size) & -<int64_t>is_null(&column, row))


cdef void measure_lists(Column* column, int64_t rows, int64_t* sizes) noexcept nogil:
    cdef int64_t row, step, size
    for row in range(rows):
        if is_null(column, row):
            if column.keep_nulls:
                sizes[row] += entry_size(column, 0)
        elif column.steps == NULL:
            sizes[row] += entry_size(column, measure_cell(column, row))
        else:
            size = 0
            for step in range(column.steps[row], column.steps[row + 1]):
                size += field_size(measure_cell(column, step))
            sizes[row] += entry_size(column, size)


# Writing

# Rows that are being written, and where each has got to.
cdef struct Tile:
    int64_t first
    int64_t count
    uint8_t* ends[TILE_ROWS]


cdef inline uint8_t* write_key(uint8_t* out, const Column* column, int64_t value_size) noexcept nogil:
    """Writes everything in an entry that comes before its value's body, and returns the end."""
    out = put_header(out, ENTRY_TAG, column.key_size + field_size(value_size))
    memcpy(out, column.key, column.key_size)
    return put_header(out + column.key_size, VALUE_TAG, value_size)


cdef inline void write_value(
    uint8_t* out, const Column* column, int64_t row, int64_t payload
) noexcept nogil:
    if column.width == 1:
        out[0] = column.values[8 * row]
    elif column.kind == INT64:
        write_varint(out, load64(column.values + 8 * row), payload)
    elif column.kind == FLOAT:
        memcpy(out, column.values + 4 * row, 4)
    elif payload <= 16 and column.values_end - bytes_of(column, row) >= 16:
        memcpy(out, bytes_of(column, row), 16)  # A branch on the size would be unpredictable.
    else:
        memcpy(out, bytes_of(column, row), payload)


cdef uint8_t* write_any_scalar(uint8_t* out, const Column* column, int64_t row) noexcept nogil:
    if is_null(column, row):
        return write_key(out, column, 0) if column.keep_nulls else out
    cdef int64_t payload = scalar_payload(column, row)
    out = write_key(out, column, field_size(field_size(payload)))
    out = put_header(out, kind_tag(column), field_size(payload))
    out = put_header(out, LIST_TAG, payload)
    write_value(out, column, row, payload)
    return out + payload


cdef inline void write_scalars(const Column* shared, Tile* tile, int kind, int64_t width) noexcept nogil:
    """Writes a scalar column's entry for each row of the tile.

    Callers pass constants for `kind` and `width`, so that the compiler makes a loop without those
    branches.
    """
    cdef Column column = shared[0]
    column.kind, column.width = kind, width
    cdef uint8_t[WIDE_COPY] key
    memcpy(key, column.key, WIDE_COPY)
    cdef uint64_t empty_headers = (
        VALUE_TAG | 4 << 8 | <uint64_t>kind_tag(&column) << 16 | 2 << 24 | <uint64_t>LIST_TAG << 32
    )
    cdef int64_t i, row, payload, kept, first = tile.first, head = 2 + column.key_size + SHORT_HEADERS
    cdef uint8_t* out
    if kind == BYTES and column.picks != NULL:  # In a loop this short, cache misses overlap.
        for i in range(tile.count):
            prefetch(bytes_of(&column, first + i))
    for i in range(tile.count):
        out, row = tile.ends[i], first + i
        payload = width if width else scalar_payload(&column, row)
        if payload > column.short_payload or column.keep_nulls and is_null(&column, row):
            tile.ends[i] = write_any_scalar(out, shared, row)
            continue
        # A branch on nulls would be unpredictable. So a null is written like any value, but the
        # row's end does not move past it.
        kept = <int64_t>is_null(&column, row) - 1
        out[0], out[1] = ENTRY_TAG, head - 2 + payload
        memcpy(out + 2, key, WIDE_COPY)
        # One multiplication adds the payload to all three lengths.
        store64(out + head - SHORT_HEADERS, empty_headers + payload * 0x010001000100ULL)
        write_value(out + head, &column, row, payload)
        tile.ends[i] = out + ((head + payload) & kept)


cdef uint8_t* write_feature(uint8_t* out, const Column* column, int64_t cell) noexcept nogil:
    cdef int64_t i, size, first = cell, last = cell + 1, payload = column.payloads[cell]
    cdef const uint8_t* values = column.values
    if column.kind == NO_KIND:
        return out
    if column.offsets != NULL:
        first, last = column.offsets[cell], column.offsets[cell + 1]
    out = put_header(out, kind_tag(column), list_size(column, payload))
    if column.kind == BYTES:
        for i in range(first, last):
            size = bytes_size(column, i)
            out = put_header(out, LIST_TAG, size)
            memcpy(out, bytes_of(column, i), size)
            out += size
    elif payload:
        out = put_header(out, LIST_TAG, payload)
        if column.kind == FLOAT:
            memcpy(out, values + 4 * first, payload)
            out += payload
        else:
            out = write_varints(out, values + 8 * first, last - first)
    return out


cdef uint8_t* write_feature_list(uint8_t* out, const Column* column, int64_t row) noexcept nogil:
    cdef int64_t step, size = 0
    for step in range(column.steps[row], column.steps[row + 1]):
        size += field_size(feature_size(column, column.payloads[step]))
    out = write_key(out, column, size)
    for step in range(column.steps[row], column.steps[row + 1]):
        out = put_header(out, STEP_TAG, feature_size(column, column.payloads[step]))
        out = write_feature(out, column, step)
    return out


cdef void write_lists(const Column* column, Tile* tile) noexcept nogil:
    cdef int64_t i, row
    cdef uint8_t* out
    for i in range(tile.count):
        out, row = tile.ends[i], tile.first + i
        if is_null(column, row):
            if column.keep_nulls:
                out = write_key(out, column, 0)
        elif column.steps == NULL:
            out = write_key(out, column, feature_size(column, column.payloads[row]))
            out = write_feature(out, column, row)
        else:
            out = write_feature_list(out, column, row)
        tile.ends[i] = out


cdef void write_column(const Column* column, Tile* tile) noexcept nogil:
    if column.payloads != NULL:
        write_lists(column, tile)
    elif column.kind == BYTES:
        write_scalars(column, tile, BYTES, 0)
    elif column.kind == FLOAT:
        write_scalars(column, tile, FLOAT, 4)
    elif column.width:
        write_scalars(column, tile, INT64, 1)
    else:
        write_scalars(column, tile, INT64, 0)


cdef class Columns:
    """The features of a batch's context, or its feature lists, ready to measure and write."""

    cdef Column* at
    cdef int64_t count
    cdef int64_t rows
    cdef int64_t* sizes  # of each row's entries
    cdef list keep

    def __cinit__(self, list features, int64_t rows, allocate):
        if rows < 0:
            raise ValueError("the row count is negative")
        self.count, self.rows, self.keep = len(features), rows, []
        self.at = <Column*>calloc(self.count + 1, sizeof(Column))
        if self.at == NULL:
            raise MemoryError
        for i in range(self.count):
            bind(&self.at[i], features[i], rows, allocate, self.keep)
        self.sizes = <int64_t*>borrow_new(allocate(rows * 8 + 8), rows * 8 + 8, self.keep)

    def __dealloc__(self):
        free(self.at)

    cdef void measure(self) noexcept nogil:
        cdef int64_t i
        memset(self.sizes, 0, self.rows * 8)
        for i in range(self.count):
            if self.at[i].payloads == NULL:
                self.at[i].width = common_width(&self.at[i], self.rows)
                measure_scalars(self.at[i], self.rows, self.sizes)
            else:
                measure_lists(&self.at[i], self.rows, self.sizes)

    cdef void write(self, Tile* tile, uint8_t tag) noexcept nogil:
        cdef int64_t i
        for i in range(tile.count):
            tile.ends[i] = put_header(tile.ends[i], tag, self.sizes[tile.first + i])
        for i in range(self.count):
            write_column(&self.at[i], tile)


cdef void start_tile(Tile* tile, const int64_t* offsets, int64_t rows, uint8_t* scratch) noexcept nogil:
    """Fills the tile with the next rows that fit in the scratch, each with its slack.

    It stays empty if the next row is too large.
    """
    cdef int64_t row = tile.first, used = 0, size
    tile.count = 0
    while row < rows and tile.count < TILE_ROWS:
        size = offsets[row + 1] - offsets[row] + SLACK
        if used + size > TILE_BYTES or size > MAX_TILED_ROW_BYTES:
            break
        tile.ends[tile.count] = scratch + used
        tile.count += 1
        used += size
        row += 1


cdef void write_rows(
    Columns context, Columns lists, const int64_t* offsets, uint8_t* data, uint8_t* scratch
) noexcept nogil:
    cdef Tile tile
    cdef int64_t i, size
    cdef bint in_place
    tile.first = 0
    while tile.first < context.rows:
        start_tile(&tile, offsets, context.rows, scratch)
        in_place = tile.count == 0
        if in_place:  # A large row is not worth a copy, and the rows after it are its slack.
            tile.count, tile.ends[0] = 1, data + offsets[tile.first]
        context.write(&tile, FEATURES_TAG)
        if lists.count:
            lists.write(&tile, FEATURE_LISTS_TAG)
        for i in range(0 if in_place else tile.count):
            size = offsets[tile.first + i + 1] - offsets[tile.first + i]
            memcpy(data + offsets[tile.first + i], tile.ends[i] - size, size)
        tile.first += tile.count


def encode_records(int64_t rows, list features, list feature_lists, allocate):
    cdef Columns context = Columns(features, rows, allocate)
    cdef Columns lists = Columns(feature_lists, rows, allocate)
    cdef list keep = []
    cdef int64_t row, size
    offsets_buffer = allocate(rows * 8 + 8)
    cdef int64_t* offsets = <int64_t*>borrow_new(offsets_buffer, rows * 8 + 8, keep)
    with nogil:
        context.measure()
        lists.measure()
        offsets[0] = 0
        for row in range(rows):
            size = field_size(context.sizes[row])
            if lists.count:
                size += field_size(lists.sizes[row])
            if size > MAX_RECORD_BYTES:
                raise RecordTooLarge(row, size)
            offsets[row + 1] = offsets[row] + size

    data = allocate(offsets[rows] + SLACK)
    cdef uint8_t* out = borrow_new(data, offsets[rows] + SLACK, keep)
    cdef uint8_t* scratch = borrow_new(allocate(TILE_BYTES), TILE_BYTES, keep)
    with nogil:
        write_rows(context, lists, offsets, out, scratch)
    return offsets_buffer, data[:offsets[rows]]


def join_features(int64_t rows, list features, allocate):
    cdef Columns columns = Columns(features, rows, allocate)
    cdef list keep = []
    cdef int64_t row, i
    for i in range(columns.count):
        if columns.at[i].offsets == NULL or columns.at[i].steps != NULL:
            raise ValueError("every feature needs offsets, and no steps")
    offsets_buffer = allocate(rows * 8 + 8)
    cdef int64_t* offsets = <int64_t*>borrow_new(offsets_buffer, rows * 8 + 8, keep)
    with nogil:
        offsets[0] = 0
        for row in range(rows):
            offsets[row + 1] = offsets[row]
            for i in range(columns.count):
                offsets[row + 1] += measure_cell(&columns.at[i], row)

    data = allocate(offsets[rows] + SLACK)
    cdef uint8_t* out = borrow_new(data, offsets[rows] + SLACK, keep)
    with nogil:
        for row in range(rows):
            for i in range(columns.count):
                out = write_feature(out, &columns.at[i], row)
    return offsets_buffer, data[:offsets[rows]]
