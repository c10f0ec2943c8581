"""Finds the rows of JSON Lines, checks their grammar, and notes what each key holds.

pyarrow's parser then gets only sound rows and a schema. Its own inference stops at a key of two
types, rounds long numbers, and has no bound on its memory. json_rows.pyi describes the results.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy

from .buffers cimport Span, borrow, borrow_new, load64
from .row_table cimport (
    BACKSLASH, QUOTE, SPACE, TAB, Row, RowTable, append_row, ends_line, line_end, take_rows
)

cdef enum:
    KINDS = 5
    _BOOLEAN = 1
    _NUMBER = 2
    _STRING = 4
    _LIST = 8
    _OBJECT = 16
    _LONG = 32
    _HUGE = 64
    _POINT = 128
    _FRACTION = 256
    _IGNORED = 512
    _QUOTED = 1024

cdef enum:
    CUT = -1  # The text ends inside the row.
    _NO_OBJECT = 1
    _OPEN_STRING = 2
    _BAD_ESCAPE = 3
    _BAD_SYNTAX = 4
    _TOO_DEEP = 5
    _TOO_MANY_VALUES = 6
    _REPEATED_KEY = 7
    _WRONG_KIND = 8

cdef enum:
    NO_PATH = -2  # -1 tells of an exception.
    ITEMS = -1  # as the size of a key
    BUCKETS = 4096
    LONG_DIGITS = 16  # 2**53 has as many.

BOOLEAN, NUMBER, STRING, LIST, OBJECT = _BOOLEAN, _NUMBER, _STRING, _LIST, _OBJECT
LONG, HUGE, POINT, FRACTION, IGNORED, QUOTED = _LONG, _HUGE, _POINT, _FRACTION, _IGNORED, _QUOTED
NO_OBJECT, OPEN_STRING, BAD_ESCAPE, BAD_SYNTAX = _NO_OBJECT, _OPEN_STRING, _BAD_ESCAPE, _BAD_SYNTAX
TOO_DEEP, TOO_MANY_VALUES = _TOO_DEEP, _TOO_MANY_VALUES
REPEATED_KEY, WRONG_KIND = _REPEATED_KEY, _WRONG_KIND


cdef struct Path:
    const uint8_t* key
    int64_t key_size
    int32_t parent
    int32_t next_in_bucket  # or 0
    int32_t rule
    int32_t held
    int64_t last_object
    int64_t first[KINDS]


cdef inline bint is_space(uint8_t byte) noexcept nogil:
    return byte == SPACE or byte == TAB or ends_line(byte)


cdef inline bint is_plain(uint64_t word) noexcept nogil:
    """Returns whether none of eight bytes is a quote, a backslash or a control character."""
    cdef uint64_t ones = 0x0101010101010101ULL
    cdef uint64_t quotes = word ^ (ones * QUOTE), slashes = word ^ (ones * BACKSLASH)
    cdef uint64_t controls = (word - ones * SPACE) & ~word
    return not (((quotes - ones) & ~quotes) | ((slashes - ones) & ~slashes) | controls) & ones << 7


cdef inline int code_unit(const uint8_t* escape) noexcept nogil:
    """Returns the number of a six-byte escape, or -1 if it is none."""
    cdef int unit = 0, at, letter
    if escape[0] != BACKSLASH or escape[1] != b"u":
        return -1
    for at in range(2, 6):
        letter = escape[at] | 32
        if 48 <= escape[at] <= 57:
            unit = unit * 16 + escape[at] - 48
        elif 97 <= letter <= 102:
            unit = unit * 16 + letter - 87
        else:
            return -1
    return unit


@cython.final
cdef class Walker:
    """Each step moves `at` past what it reads, or sets `fault`."""

    cdef const uint8_t* text
    cdef int64_t size, at, fault, fault_path
    cdef int64_t max_depth, max_values, values, objects
    cdef bint has_whole_rows  # so that nothing need follow the last
    cdef Path* paths
    cdef int32_t path_count, max_paths
    cdef int32_t buckets[BUCKETS]
    cdef object rule_of
    cdef uint8_t* quoted
    cdef int64_t copied, quoted_size

    def __dealloc__(self):
        free(self.paths)

    cdef inline int next_byte(self) noexcept nogil:
        """Passes over space. At the text's end it returns -1."""
        while self.at < self.size and is_space(self.text[self.at]):
            self.at += 1
        return self.text[self.at] if self.at < self.size else -1

    cdef inline void refuse(self) noexcept nogil:
        self.fault = _BAD_SYNTAX if self.at < self.size else CUT

    cdef inline bint takes(self, uint8_t byte) noexcept nogil:
        cdef bint is_next = self.at < self.size and self.text[self.at] == byte
        self.at += is_next
        return is_next

    cdef inline bint takes_word(self, const char* word, int64_t size) noexcept nogil:
        cdef bint is_next = (
            self.at + size <= self.size and memcmp(self.text + self.at, word, size) == 0
        )
        self.at += size * is_next
        return is_next

    cdef inline int64_t digits(self) noexcept nogil:
        cdef int64_t start = self.at, at = self.at
        while at < self.size and 48 <= self.text[at] <= 57:
            at += 1
        self.at = at
        return at - start

    cdef void string(self) noexcept nogil:
        cdef const uint8_t* text = self.text
        cdef int64_t at = self.at + 1, size = self.size
        cdef uint8_t byte
        cdef int unit
        while True:
            while at + 8 <= size and is_plain(load64(text + at)):
                at += 8
            while at < size and text[at] >= SPACE and text[at] != QUOTE and text[at] != BACKSLASH:
                at += 1
            if at >= size:
                self.fault = CUT
                return
            byte = text[at]
            if byte == QUOTE:
                self.at = at + 1
                return
            if byte != BACKSLASH:
                self.fault = _OPEN_STRING if ends_line(byte) else _BAD_ESCAPE
                return
            if at + 1 < size and text[at + 1] in b'"\\/bfnrt':
                at += 2
                continue
            unit = code_unit(text + at) if at + 6 <= size else -1
            if unit >> 10 == 0x36 and at + 12 <= size and code_unit(text + at + 6) >> 10 == 0x37:
                at += 12
            elif unit >= 0 and unit >> 11 != 0x1B:  # Half a surrogate pair is no character.
                at += 6
            else:
                self.fault = _BAD_ESCAPE
                return

    cdef int number(self) noexcept nogil:
        cdef bint is_negative = self.takes(b"-")
        cdef const uint8_t* whole = self.text + self.at
        cdef const char* largest = b"9223372036854775807"
        cdef int64_t count = self.digits(), at
        cdef int held = _NUMBER
        if not count and (
            self.takes_word(b"Infinity", 8)
            or self.takes_word(b"Inf", 3)
            or self.takes_word(b"NaN", 3)
        ):
            return _NUMBER | _POINT | _FRACTION
        if not count or (count > 1 and whole[0] == b"0"):
            self.refuse()
            return 0
        if self.takes(b"."):
            held |= _POINT
            at = self.at
            if not self.digits():
                self.refuse()
            for at in range(at, self.at):
                if self.text[at] != b"0":
                    held |= _FRACTION
                    break
        if self.takes(b"e") or self.takes(b"E"):
            held |= _POINT | _FRACTION
            if not self.takes(b"-"):
                self.takes(b"+")
            if not self.digits():
                self.refuse()
        if count >= LONG_DIGITS and not held & _FRACTION:
            if is_negative:
                largest = b"9223372036854775808"
            held |= _LONG
            if count > 19 or (count == 19 and memcmp(whole, largest, 19) > 0):
                held |= _HUGE
        return held

    cdef int child(self, int parent, const uint8_t* key, int64_t key_size) except -1 nogil:
        """Returns the number of a path, and adds it if it is new."""
        cdef uint64_t mixed = parent
        cdef int64_t at
        for at in range(key_size):
            mixed = mixed * 31 + key[at]
        cdef int32_t* bucket = &self.buckets[mixed % BUCKETS]
        cdef int32_t number = bucket[0]
        cdef Path* path
        while number:
            path = &self.paths[number]
            if path.parent == parent and path.key_size == key_size and (
                key_size <= 0 or memcmp(path.key, key, key_size) == 0
            ):
                return number
            number = path.next_in_bucket
        with gil:
            if self.path_count == self.max_paths:
                raise OverflowError("too many paths")
            path = &self.paths[self.path_count]
            path.rule = self.rule_of(parent, None if key_size == ITEMS else key[:key_size])
        path.key, path.key_size, path.parent = key, key_size, parent
        path.next_in_bucket, bucket[0] = bucket[0], self.path_count
        self.path_count += 1
        return bucket[0]

    cdef int members(self, int path, int64_t depth) except -1 nogil:
        cdef int64_t start, end
        cdef int child = NO_PATH
        self.at += 1
        self.objects += 1
        cdef int64_t own = self.objects
        if self.next_byte() == c"}":
            self.at += 1
            return 0
        while True:
            if self.next_byte() != QUOTE:
                break
            start = self.at + 1
            self.string()
            end = self.at - 1
            if self.fault:
                return 0
            if self.next_byte() != c":":
                break
            self.at += 1
            if path != NO_PATH:
                child = self.child(path, self.text + start, end - start)
                if self.paths[child].last_object == own and not self.paths[child].rule & _IGNORED:
                    self.fault, self.fault_path = _REPEATED_KEY, child
                    return 0
                self.paths[child].last_object = own
            self.value(child, depth)
            self.next_byte()
            if self.fault or self.takes(b"}"):
                return 0
            if not self.takes(b","):
                break
        self.refuse()
        return 0

    cdef int items(self, int path, int64_t depth) except -1 nogil:
        self.at += 1
        if self.next_byte() == c"]":
            self.at += 1
            return 0
        if path != NO_PATH:
            path = self.child(path, NULL, ITEMS)
        while True:
            self.value(path, depth)
            self.next_byte()
            if self.fault or self.takes(b"]"):
                return 0
            if not self.takes(b","):
                self.refuse()
                return 0

    cdef int value(self, int number, int64_t depth) except -1 nogil:
        cdef int byte = self.next_byte(), held = 0, kind = 0
        cdef int64_t start = self.at
        cdef Path* path = NULL if number == NO_PATH else &self.paths[number]
        cdef int inner = NO_PATH if path == NULL or path.rule & (_IGNORED | _QUOTED) else number
        self.values += 1
        if self.values > self.max_values:
            self.fault = _TOO_MANY_VALUES
        elif byte == QUOTE:
            held = _STRING
            self.string()
        elif (byte == c"{" or byte == c"[") and depth == self.max_depth:
            self.fault = _TOO_DEEP
        elif byte == c"{":
            held = _OBJECT
            self.members(inner, depth + 1)
        elif byte == c"[":
            held = _LIST
            self.items(inner, depth + 1)
        elif byte < c"a":
            held = self.number()
        elif self.takes_word(b"true", 4) or self.takes_word(b"false", 5):
            held = _BOOLEAN
        elif not self.takes_word(b"null", 4):
            self.refuse()
        if path == NULL or self.fault or not held:
            return 0
        if held & path.rule:
            self.fault, self.fault_path = _WRONG_KIND, number
        elif held & ~path.held:
            while not held >> kind & 1:
                kind += 1
            if not path.held >> kind & 1:
                path.first[kind] = start
            path.held |= held
        if self.quoted != NULL and path.rule & _QUOTED and held != _STRING:
            self.quote(start)
        return 0

    cdef void copy_up_to(self, int64_t end) noexcept nogil:
        memcpy(self.quoted + self.quoted_size, self.text + self.copied, end - self.copied)
        self.quoted_size += end - self.copied
        self.copied = end

    cdef inline void put(self, uint8_t byte) noexcept nogil:
        self.quoted[self.quoted_size] = byte
        self.quoted_size += 1

    cdef void quote(self, int64_t start) noexcept nogil:
        """Writes the value that has just been read as a string."""
        cdef int64_t at
        cdef uint8_t byte
        if start < self.copied:  # A row with a fault has taken in this one, and passed it already.
            return
        self.copy_up_to(start)
        self.put(QUOTE)
        for at in range(start, self.at):
            byte = self.text[at]
            if byte == QUOTE or byte == BACKSLASH:
                self.put(BACKSLASH)
            self.put(max(byte, <uint8_t>SPACE))
        self.put(QUOTE)
        self.copied = self.at

    cdef int64_t row(self, int path) except -2 nogil:
        """Reads the row that starts at `at`. Returns its end, or -1 if the text ends first."""
        cdef int64_t start = self.at, end
        cdef bint is_cut
        self.fault = self.fault_path = self.values = 0
        if self.text[start] != b"{":
            self.fault = _NO_OBJECT
        else:
            self.value(path, 0)
        end = self.at
        if not self.fault:
            while self.at < self.size and self.text[self.at] in b" \t":
                self.at += 1
            if self.at == self.size and self.has_whole_rows:
                return end
            if self.at == self.size or self.text[self.at] not in b"{\r\n":
                self.refuse()
        if self.fault:
            # A word or an escape may look wrong only because the text ends inside it.
            is_cut = self.fault == CUT or line_end(self.text, self.at, self.size) < 0
            end = -1 if is_cut else line_end(self.text, start, self.size)
        elif ends_line(self.text[self.at]):
            end = self.at + 1
        return end


cdef Walker new_walker(Span text, int64_t max_depth, int64_t max_values):
    cdef Walker walker = Walker()
    walker.text, walker.size = text.start, text.size
    walker.max_depth, walker.max_values = max_depth, max_values
    return walker


def rows_end(data, int64_t max_depth, int64_t max_values, int64_t max_objects):
    cdef list keep = []
    cdef Walker walker = new_walker(borrow(data, keep), max_depth, max_values)
    cdef int64_t end = 0
    with nogil:
        while walker.objects < max_objects:
            if walker.next_byte() < 0:
                end = walker.size
                break
            end = walker.at
            walker.at = walker.row(NO_PATH)
            if walker.at < 0:
                break
            end = walker.at
    return end


def survey(data, int64_t max_depth, int64_t max_values, int max_paths, rule_of, quoted=None):
    cdef list keep = []
    cdef Walker walker = new_walker(borrow(data, keep), max_depth, max_values)
    cdef RowTable table = RowTable(NULL, 0, 0)
    cdef Row row
    walker.paths = <Path*>calloc(max(1, max_paths), sizeof(Path))
    if walker.paths == NULL:
        raise MemoryError
    walker.path_count, walker.max_paths, walker.rule_of = 1, max(1, max_paths), rule_of
    walker.has_whole_rows = True
    if quoted is not None:
        walker.quoted = borrow_new(quoted, 3 * walker.size, keep)
    try:
        with nogil:
            while walker.next_byte() >= 0:
                row.start = walker.at
                row.end = walker.row(0)
                row.fault, row.detail = walker.fault, walker.fault_path
                if row.end < 0:
                    row.end = line_end(walker.text, row.start, walker.size)
                    row.fault = _BAD_SYNTAX if row.fault == CUT else row.fault
                walker.at = row.end = walker.size if row.end < 0 else row.end
                append_row(&table, row)
            if walker.quoted != NULL:
                walker.copy_up_to(walker.size)
    finally:
        rows = take_rows(&table)
    paths = [(walker.paths[n].held, walker.paths[n].first) for n in range(walker.path_count)]
    return rows, paths, walker.quoted_size
