# Finds the entries of many records at once, when they keep their keys in one order.
#
# Each record of a tile has a cursor. For each key in turn, every cursor that stands at that key
# moves past its entry, and the others stay: their records lack the key.
#
#               age        city         tip
#   record 0  | age 31   | city Oslo  | tip 0.50 |    at its end
#   record 1  | age 57                | tip 2.25 |    at its end
#   record 2             | city Lima  > age 19   |    stuck: it has another order
#
# That takes no look-up and no branch on a null, and no record waits for the one before it.

from libc.stdint cimport int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from .buffers cimport load64, prefetch
from .key_table cimport Key, same_key
from .wire cimport *


cdef extern from "wide_bytes.h" nogil:
    int64_t equal_of_32(const uint8_t* a, const uint8_t* b)


cdef enum:
    TILE_ROWS = 64
    # The bytes that must be readable after a tile's last record, for loads that are not checked.
    TILE_MARGIN = 192
    MAX_SHORT_KEY = 123  # A longer one leaves no room in an entry whose length takes one byte.
    MAX_SKIPPED_KEY = 11  # With the bytes around it, it fits in two words.


cdef struct Tile:
    int64_t count
    # The processor cannot foresee 64 cursors, so each step fetches a little of the next tile.
    uintptr_t ahead
    int64_t stride
    Cursor[TILE_ROWS] rest


# One key's values in a tile.
cdef struct Found:
    uint64_t rows  # a bit for each record that has the key
    Cursor[TILE_ROWS + 1] values  # of those records alone


cdef inline bint add_to_tile(Tile* tile, Cursor record) noexcept nogil:
    """Returns False, and adds nothing, unless the record is just one Features field."""
    if take_field(&record, &tile.rest[tile.count]) != FEATURES_TAG or record.at < record.end:
        return False
    tile.count += 1
    return True


cdef inline bint take_tagged(Cursor* cursor, uint8_t tag, Cursor* body) noexcept nogil:
    return cursor.at < cursor.end and cursor.at[0] == tag and take_field(cursor, body) == tag


cdef inline bint take_long_entry(Cursor* rest, const Key* key, Cursor* value) noexcept nogil:
    """Takes only a key and then a value. A stuck cursor is tried for every key, so it must be quick."""
    cdef Cursor after = rest[0], entry, name
    if not (take_tagged(&after, ENTRY_TAG, &entry) and take_tagged(&entry, KEY_TAG, &name)):
        return False
    cdef Key found = Key(name.at, name.end - name.at, key.is_list)
    if not (same_key(&found, key) and take_tagged(&entry, VALUE_TAG, value)) or entry.at < entry.end:
        return False
    rest[0] = after
    return True


cdef inline void take_key(Tile* tile, const Key* key, Found* found) noexcept nogil:
    """Moves the cursors that stand at this key, and notes their values."""
    # What stands between an entry's length and its value's: 0A, the key's size, the key, 12.
    cdef uint8_t[128] expected
    cdef int64_t size = min(key.size, <int64_t>MAX_SHORT_KEY + 1), row, length, checked
    memset(expected, 0, sizeof(expected))
    expected[0], expected[1], expected[size + 2] = KEY_TAG, size, VALUE_TAG
    memcpy(expected + 2, key.name, size)
    cdef Cursor* value = found.values
    cdef const uint8_t* at
    cdef uint64_t has, rows = 0
    cdef uintptr_t ahead = tile.ahead, stride = tile.stride
    for row in range(tile.count):
        prefetch(<const void*>ahead)
        ahead += stride
        at = tile.rest[row].at
        length = at[1]
        if length >= 0x80:
            has = take_long_entry(&tile.rest[row], key, value)
        else:
            has = (at[0] == ENTRY_TAG) & (length + 2 <= tile.rest[row].end - at) & (at[size + 5] == length - size - 4)
            checked = 0
            while checked + 32 < size + 3:
                has &= equal_of_32(at + 2 + checked, expected + checked) == 32
                checked += 32
            has &= checked + equal_of_32(at + 2 + checked, expected + checked) >= size + 3
            value[0] = Cursor(at + size + 6, at + 2 + length)
            tile.rest[row].at = at + ((2 + length) & -has)
        rows |= has << row
        value += has
    found.rows, tile.ahead = rows, ahead


cdef inline void skip_key(Tile* tile, const Key* key, Found* spare) noexcept nogil:
    """Does as `take_key` for a key that is not wanted, and notes nothing if it is short."""
    cdef int64_t size = key.size, row, length
    if size > MAX_SKIPPED_KEY:
        take_key(tile, key, spare)
        return
    # An entry's first 16 bytes: 0A, its length, 0A, the key's size, the key, 12, and any others.
    cdef uint8_t[16] expected, known
    memset(expected, 0, 16)
    memset(known, 0, 16)
    memset(known, 0xFF, size + 5)
    expected[0], expected[2], expected[3], expected[size + 4] = ENTRY_TAG, KEY_TAG, size, VALUE_TAG
    memcpy(expected + 4, key.name, size)
    known[1] = 0x80  # The length must take one byte.
    cdef uint64_t first = load64(expected), second = load64(expected + 8)
    cdef uint64_t first_known = load64(known), second_known = load64(known + 8), differs
    cdef const uint8_t* at
    cdef uintptr_t ahead = tile.ahead, stride = tile.stride
    for row in range(tile.count):
        prefetch(<const void*>ahead)
        ahead += stride
        at = tile.rest[row].at
        length = at[1]
        if length >= 0x80:
            take_long_entry(&tile.rest[row], key, spare.values)
            continue
        differs = (load64(at) ^ first) & first_known | (load64(at + 8) ^ second) & second_known
        differs |= at[size + 5] ^ (length - size - 4)
        differs |= <uint64_t>(tile.rest[row].end - at - length - 2) >> 63
        tile.rest[row].at = at + ((2 + length) & -<int64_t>(differs == 0))
    tile.ahead = ahead


cdef inline int64_t finished_rows(const Tile* tile) noexcept nogil:
    """Returns how many of the first records have had all their entries taken."""
    cdef int64_t row = 0
    while row < tile.count and tile.rest[row].at == tile.rest[row].end:
        row += 1
    return row
