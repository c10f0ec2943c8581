"""Writes tf.Example and tf.SequenceExample records from columns. wire.pxd draws the layout.

The first pass measures every row, a column at a time. The second writes, a row at a time, so
a wide store may run past its field: the next field, or the slack at the end, takes the excess.
"""

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from .buffers cimport Span, borrow, borrow_new, borrow_offsets, copy_bytes, load64, store64
from .wire cimport *

cdef enum:
    WIDE_COPY = 32
    SLACK = 64
    # What stands between a key and its one value, when all lengths take one byte:
    # 12 length, kind length, 0A length.
    SHORT_HEADERS = 6
    MAX_RECORD_BYTES = 0x7FFFFFFF  # protobuf parses nothing larger


class RecordTooLarge(Exception):
    """Its arguments are the row and its size."""


# A cell is what becomes one Feature: a row or, in a feature list, a step.
cdef struct Column:
    int kind
    bint keep_nulls              # write a null as a feature of no kind, and not as nothing
    const uint8_t* present       # a byte for each row; NULL if all are
    const int64_t* steps         # row -> cells; NULL unless this is a feature list
    const int64_t* offsets       # cell -> values; NULL if each cell has one
    const int64_t* byte_offsets  # value -> bytes
    const uint8_t* values
    int64_t* payloads            # measured bytes of each cell's values; NULL for plain scalars
    const uint8_t* head          # the entry's tag, a byte for its length, and the key field
    int64_t key_size             # of the key field
    int64_t short_payload        # the largest value whose entry needs only one-byte lengths
    uint64_t short_headers       # SHORT_HEADERS for a value of no bytes


cdef int bind(Column* column, feature, int64_t rows, allocate, list keep) except -1:
    """Points a column at a feature's buffers, checking every size and offset."""
    name, column.kind, values, byte_offsets, offsets, present, steps, column.keep_nulls = feature
    if not NO_KIND <= column.kind <= INT64:
        raise ValueError("unknown kind")
    cdef Span span = borrow(values, keep)
    cdef int64_t count = span.size // (8 if column.kind == INT64 else 4)
    column.values = span.start
    if column.kind == BYTES:
        count = len(byte_offsets) - 1
        column.byte_offsets = borrow_offsets(byte_offsets, count, span.size, keep)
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
    cdef uint8_t* head = borrow(bytearray(2 + column.key_size + WIDE_COPY), keep).start
    head[0] = ENTRY_TAG
    memcpy(put_header(head + 2, KEY_TAG, len(name)), <const char*>name, len(name))
    column.head = head
    column.short_payload = 127 - column.key_size - SHORT_HEADERS
    column.short_headers = (
        VALUE_TAG | 4 << 8 | <uint64_t>kind_tag(column) << 16 | 2 << 24 | <uint64_t>LIST_TAG << 32
    )
    return 0


cdef inline uint8_t kind_tag(const Column* column) noexcept nogil:
    return column.kind << 3 | DELIMITED


cdef inline bint is_null(const Column* column, int64_t row) noexcept nogil:
    return column.present != NULL and not column.present[row]


# Measuring

cdef inline int64_t scalar_payload(const Column* column, int64_t value) noexcept nogil:
    if column.kind == INT64:
        return varint_size(load64(column.values + 8 * value))
    if column.kind == FLOAT:
        return 4
    return column.byte_offsets[value + 1] - column.byte_offsets[value]


cdef int64_t measure_varints(const uint8_t* values, int64_t count) noexcept nogil:
    cdef int64_t i, size = count
    cdef uint64_t value, bits = 0
    # Additions and shifts alone, so that the compiler vectorizes it. Right below 2**28.
    for i in range(count):
        value = load64(values + 8 * i)
        bits |= value
        size += (
            ((value + 0x0FFFFF80) >> 28) + ((value + 0x0FFFC000) >> 28) + ((value + 0x0FE00000) >> 28)
        )
    if bits >> 28:
        size = 0
        for i in range(count):
            size += varint_size(load64(values + 8 * i))
    return size


cdef int64_t measure_cell(Column* column, int64_t cell) noexcept nogil:
    """Notes the size of a cell's values, and returns that of its Feature."""
    cdef int64_t i, first = cell, last = cell + 1, payload = 0
    if column.offsets != NULL:
        first, last = column.offsets[cell], column.offsets[cell + 1]
    if column.kind == INT64:
        payload = measure_varints(column.values + 8 * first, last - first)
    elif column.kind == FLOAT:
        payload = 4 * (last - first)
    elif column.kind == BYTES:
        for i in range(first, last):
            payload += field_size(column.byte_offsets[i + 1] - column.byte_offsets[i])
    column.payloads[cell] = payload
    return feature_size(column, payload)


cdef inline int64_t list_size(const Column* column, int64_t payload) noexcept nogil:
    return payload if column.kind == BYTES or payload == 0 else field_size(payload)


cdef inline int64_t feature_size(const Column* column, int64_t payload) noexcept nogil:
    return 0 if column.kind == NO_KIND else field_size(list_size(column, payload))


cdef inline int64_t entry_size(const Column* column, int64_t value_size) noexcept nogil:
    return field_size(column.key_size + field_size(value_size))


cdef void measure_column(Column* shared, int64_t rows, int64_t* sizes) noexcept nogil:
    """Adds the size of the column's entry to that of each row."""
    cdef Column copy = shared[0]  # The compiler then knows that `sizes` cannot overlap it.
    cdef Column* column = &copy
    cdef int64_t row, step, size
    cdef int64_t null_size = entry_size(column, 0) if column.keep_nulls else 0
    cdef int64_t short_size = 2 + column.key_size + SHORT_HEADERS
    if column.payloads == NULL:
        for row in range(rows):
            size = scalar_payload(column, row)
            if size <= column.short_payload:
                size += short_size
            else:
                size = entry_size(column, field_size(field_size(size)))
            sizes[row] += null_size if is_null(column, row) else size
        return
    for row in range(rows):
        if is_null(column, row):
            sizes[row] += null_size
        elif column.steps == NULL:
            sizes[row] += entry_size(column, measure_cell(column, row))
        else:
            size = 0
            for step in range(column.steps[row], column.steps[row + 1]):
                size += field_size(measure_cell(column, step))
            sizes[row] += entry_size(column, size)


# Writing

cdef uint64_t[9] CONTINUATION_BITS = [
    0, 0, 0x80, 0x8080, 0x808080, 0x80808080, 0x8080808080, 0x808080808080, 0x80808080808080
]


cdef inline uint8_t* write_varint(uint8_t* out, uint64_t value) noexcept nogil:
    """Free of branches on the length, which real data makes unpredictable."""
    if value >> 56:
        return put_varint(out, value)
    cdef int64_t size = varint_size(value)
    if value >> 28:
        value = (value & 0x0FFFFFFFULL) | (value & 0x00FFFFFFF0000000ULL) << 4
    value += 3 * (value & 0x0FFFC0000FFFC000ULL)  # moves those bits up by two
    value += value & 0x3F803F803F803F80ULL        # and these by one
    store64(out, value | CONTINUATION_BITS[size])
    return out + size


cdef inline uint8_t* write_key(uint8_t* out, const Column* column, int64_t value_size) noexcept nogil:
    """Everything in an entry that comes before its value's body."""
    out = put_header(out, ENTRY_TAG, column.key_size + field_size(value_size))
    memcpy(out, column.head + 2, column.key_size)
    return put_header(out + column.key_size, VALUE_TAG, value_size)


cdef inline uint8_t* write_scalar(uint8_t* out, const Column* column, int64_t row) noexcept nogil:
    cdef int64_t payload = scalar_payload(column, row), key_size = column.key_size
    if payload <= column.short_payload:
        if key_size + 2 <= WIDE_COPY:
            memcpy(out, column.head, WIDE_COPY)
        else:
            memcpy(out, column.head, key_size + 2)
        out[1] = key_size + SHORT_HEADERS + payload
        # One multiplication adds the payload to all three lengths.
        store64(out + 2 + key_size, column.short_headers + payload * 0x010001000100ULL)
        out += 2 + key_size + SHORT_HEADERS
    else:
        out = write_key(out, column, field_size(field_size(payload)))
        out = put_header(out, kind_tag(column), field_size(payload))
        out = put_header(out, LIST_TAG, payload)
    if column.kind == INT64:
        if payload == 1:
            out[0] = column.values[8 * row]
        else:
            write_varint(out, load64(column.values + 8 * row))
    elif column.kind == FLOAT:
        memcpy(out, column.values + 4 * row, 4)
    else:
        copy_bytes(out, column.values + column.byte_offsets[row], payload)
    return out + payload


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
            size = column.byte_offsets[i + 1] - column.byte_offsets[i]
            out = put_header(out, LIST_TAG, size)
            memcpy(out, values + column.byte_offsets[i], size)
            out += size
    elif payload:
        out = put_header(out, LIST_TAG, payload)
        if column.kind == FLOAT:
            memcpy(out, values + 4 * first, payload)
            out += payload
        else:
            for i in range(first, last):
                out = write_varint(out, load64(values + 8 * i))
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


cdef uint8_t* write_entries(
    uint8_t* out, const Column* column, int64_t count, int64_t row
) noexcept nogil:
    cdef const Column* end = column + count
    while column < end:
        if is_null(column, row):
            if column.keep_nulls:
                out = write_key(out, column, 0)
        elif column.payloads == NULL:
            out = write_scalar(out, column, row)
        elif column.steps == NULL:
            out = write_key(out, column, feature_size(column, column.payloads[row]))
            out = write_feature(out, column, row)
        else:
            out = write_feature_list(out, column, row)
        column += 1
    return out


cdef class Columns:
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
            measure_column(&self.at[i], self.rows, self.sizes)

    cdef uint8_t* write(self, uint8_t* out, uint8_t tag, int64_t row) noexcept nogil:
        return write_entries(put_header(out, tag, self.sizes[row]), self.at, self.count, row)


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
    with nogil:
        for row in range(rows):
            out = context.write(out, FEATURES_TAG, row)
            if lists.count:
                out = lists.write(out, FEATURE_LISTS_TAG, row)
    return offsets_buffer, data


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
    return offsets_buffer, data
