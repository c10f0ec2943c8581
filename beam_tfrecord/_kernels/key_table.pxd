# A hash table from a batch's feature names to their column numbers. It points to the names' bytes,
# and does not copy them.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp

from .buffers cimport load32, load64


cdef struct Key:
    const uint8_t* name
    int64_t size
    bint is_list  # a feature and a feature list may share a name


cdef struct Slot:
    Key key  # a NULL name marks a free slot
    int32_t number


cdef struct KeyTable:
    Slot* slots
    int64_t capacity  # zero or a power of two
    int64_t count
    uint64_t seed     # random, so that no file can be made to collide


cdef inline bint same_key(const Key* a, const Key* b) noexcept nogil:
    cdef int64_t size = a.size
    if size != b.size or a.is_list != b.is_list:
        return False
    # Two overlapping loads cover a short name, at a fraction of the cost of a call.
    if size > 16 or size == 0:
        return memcmp(a.name, b.name, size) == 0
    if size >= 8:
        return load64(a.name) == load64(b.name) and load64(a.name + size - 8) == load64(b.name + size - 8)
    if size >= 4:
        return load32(a.name) == load32(b.name) and load32(a.name + size - 4) == load32(b.name + size - 4)
    return (
        a.name[0] == b.name[0]
        and a.name[size >> 1] == b.name[size >> 1]
        and a.name[size - 1] == b.name[size - 1]
    )


cdef inline Slot* find_slot(const KeyTable* table, const Key* key) noexcept nogil:
    """Returns the key's slot, or the free one where it belongs."""
    cdef uint64_t digest = table.seed ^ key.size
    cdef int64_t i = 0
    while i < key.size:
        if i + 8 <= key.size:
            digest ^= load64(key.name + i)
            i += 8
        else:
            digest ^= key.name[i]
            i += 1
        digest *= 0x9E3779B97F4A7C15ULL
        digest ^= digest >> 29
    i = (digest * 0x9E3779B97F4A7C15ULL) >> 32 & (table.capacity - 1)
    while table.slots[i].key.name != NULL and not same_key(&table.slots[i].key, key):
        i = (i + 1) & (table.capacity - 1)
    return &table.slots[i]


cdef inline bint make_room(KeyTable* table) noexcept nogil:
    """Grows the table if one more key would make it over a quarter full. False if out of memory."""
    if 4 * (table.count + 1) <= table.capacity:
        return True
    cdef KeyTable old = table[0]
    cdef int64_t i
    table.capacity = max(256, 2 * old.capacity)
    table.slots = <Slot*>calloc(table.capacity, sizeof(Slot))
    if table.slots == NULL:
        table[0] = old
        return False
    for i in range(old.capacity):
        if old.slots[i].key.name != NULL:
            find_slot(table, &old.slots[i].key)[0] = old.slots[i]
    free(old.slots)
    return True
