"""A deflate encoder that knows where the features of framed Examples start.

zlib looks for a match at nearly every byte. In Examples, good matches start where a feature's
entry does, and copy an earlier entry of the same key. So this looks once for each entry:

    earlier   | header | age 31 | city Oslo | plan free | tip 0.50 | CRC |
    earlier   | header | age 57 | city Lima | plan gold | tip 2.25 | CRC |
    this one  | header | age 57 | city Oslo | plan free | tip 1.75 | CRC |
              '--- match ---------''--- match ---------------''literals--'

1. `walk_records` cuts the bytes into units: a record's header, or one entry.
2. `give_hints` finds for each the distance back to where the same three units stood in a row,
   or else the same two, or the same one, or else one of the same key and size.
3. `match_units` tries that hint for each unit that the last match did not cover to its end, and
   extends the match both ways, over as many units as agree.
4. `search` looks in what is left of a long unit, such as text, by a hash of every four bytes.

Where records repeat much, as with a few flags, matches are nearly all of the output, and their
length decides its size. There `longest_hint` tries the earlier places of the same three units too.

A hint is only a guess, and a match is made of bytes that were compared. So any input is encoded
rightly, and input that is not Examples is merely encoded less well.
"""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from .buffers cimport Span, borrow, borrow_new, load32, load64
from .deflate_blocks cimport (
    MAX_DISTANCE, MAX_LENGTH, Bits, Blocks, add_literals, add_match, finish_blocks, most_output
)
from .wire cimport (
    ENTRY_TAG, FEATURE_LISTS_TAG, FEATURES_TAG, Cursor, leading_zeros, take_field
)

cdef extern from "wide_bytes.h" nogil:
    int64_t equal_of_32(const uint8_t* a, const uint8_t* b)

cdef enum:
    HEADER = 12
    OVERHEAD = 16
    # No unit or match starts in the last bytes, so that wide loads need no check of their own.
    MARGIN = 32
    MIN_MATCH = 4
    MIN_SEARCH = 12
    CHEAP_LITERALS = 2  # So few take fewer bits than a match for them would.
    UNITS = 512
    HINT_BITS = 15
    POSITION_BITS = 23
    SEARCH_BITS = 14
    CHAIN_STEPS = 24
    TINY_RECORD = 128
    KEY_BYTES = 16  # of an entry's start, which holds most of its key
    WORTH_SEARCHING = 16  # A search should match a byte in so many.
    MOST_CREDIT = 1 << 12

# Half of what positions can hold, so that two with different tags are never close: see `swap_in`.
MAX_BYTES = 1 << POSITION_BITS - 1


cdef struct Unit:
    uint32_t start
    uint32_t end
    uint32_t key_hash
    uint32_t hash
    # Distances back from `start`, within the data; 0 if there is none.
    uint32_t hint      # to a like unit
    uint32_t run_hint  # to an equal unit that the same ones follow


cdef struct Deflater:
    const uint8_t* data
    int64_t size
    int64_t done  # The bytes before this are in `blocks`.
    int64_t unit_count
    Unit[UNITS + 2] units
    uint32_t[1 << HINT_BITS] seen_units
    uint16_t[1 << SEARCH_BITS] seen_words  # positions, modulo 2^16
    int32_t[256] credits  # by a hash of a key's start: how well searching its values has paid
    bint is_repetitive  # The last units took less than a token each.
    uint16_t[1 << 16] chain  # by a unit's start, modulo 2^16: the distance to the same three units
    Blocks blocks


cdef inline uint64_t mix(uint64_t word) noexcept nogil:
    return word * 0x9E3779B97F4A7C15ULL


cdef inline int64_t match_end(const uint8_t* data, int64_t at, int64_t distance, int64_t limit) noexcept nogil:
    """Returns where the bytes from `at` stop repeating. It may pass `limit` by MARGIN."""
    cdef int64_t step = 32
    while step == 32 and at <= limit:
        step = equal_of_32(data + at, data + at - distance)
        at += step
    return at


cdef inline bint try_match(Deflater* state, int64_t at, int64_t distance) noexcept nogil:
    """Adds the match at this distance that reaches or covers `at`, if it is long enough."""
    cdef const uint8_t* data = state.data
    cdef int64_t start = at, end = match_end(data, at, distance, state.size - MARGIN), step
    if at - distance >= 8:  # The 1 stops the count at seven bytes.
        step = leading_zeros(load64(data + at - 8) ^ load64(data + at - distance - 8) | 1) >> 3
        start = max(state.done, at - step)
    if end - start < MIN_MATCH:
        return False
    if state.is_repetitive and end - start > MAX_LENGTH:  # A new match beats a short rest of this.
        end -= (end - start) % MAX_LENGTH
    add_match(&state.blocks, data + state.done, start - state.done, end - start, distance)
    state.done = end
    return True


cdef int64_t search(Deflater* state, int64_t at, int64_t end) noexcept nogil:
    """Looks for matches byte by byte, and returns the bytes that they cover.

    Its steps grow while it finds none, as in an image. Calls must move forward through the data,
    so that no distance reaches before its start.
    """
    cdef const uint8_t* data = state.data
    cdef int64_t misses = 0, matched = 0, distance
    cdef uint16_t* slot
    at, end = max(at, state.done), min(end - MIN_MATCH, state.size - MARGIN)
    while at <= end:
        slot = &state.seen_words[mix(load32(data + at)) >> 64 - SEARCH_BITS]
        distance, slot[0] = <uint16_t>(at - slot[0]), <uint16_t>at
        if (
            load32(data + at - distance) == load32(data + at)
            and 0 < distance <= MAX_DISTANCE
            and try_match(state, at, distance)
        ):
            at, misses, matched = state.done, 0, matched + state.done - at
        else:
            at += 1 + (misses >> 5)
            misses += 1
    return matched


cdef void search_unit(Deflater* state, const Unit* unit, int64_t at) noexcept nogil:
    """Searches the rest of a unit. Where that seldom pays, as in floats, it does so only at times."""
    cdef const uint8_t* start = state.data + unit.start
    cdef int32_t* credit = &state.credits[mix(load32(start + 3 + (start[1] >> 7))) >> 56]
    cdef int64_t size = unit.end - at, gain
    if credit[0] >= 0:
        gain = WORTH_SEARCHING * search(state, at, unit.end) - size
    else:
        gain = size // 8
        if at < unit.start + 4:  # No hint has found the key.
            search(state, at, min(unit.start + KEY_BYTES, unit.end))
    credit[0] = max(-MOST_CREDIT, min(credit[0] + gain, <int64_t>MOST_CREDIT))


cdef inline uint32_t swap_in(uint32_t* seen, uint32_t hash, uint32_t at, uint32_t otherwise) noexcept nogil:
    """Notes `at` under a hash. Returns the distance to the position before it, or `otherwise`.

    More bits of the hash lie above the position, as a tag. So one subtraction gives the distance,
    and gives one that is too far if another hash has taken the slot.
    """
    cdef uint32_t* slot = &seen[hash & (1 << HINT_BITS) - 1]
    cdef uint32_t tagged = hash >> POSITION_BITS << POSITION_BITS | at
    cdef uint32_t distance = tagged - slot[0]
    slot[0] = tagged
    # Arithmetic, since a branch here would be unpredictable.
    return otherwise ^ ((otherwise ^ distance) & -<uint32_t>(distance - 1 < <uint32_t>MAX_DISTANCE))


cdef inline void give_hints(Deflater* state) noexcept nogil:
    """It is a loop of its own, so that no look-up has to wait for a hash."""
    cdef uint32_t* seen = state.seen_units
    cdef Unit* unit = state.units
    cdef uint32_t start, one, two, three, far
    for _ in range(state.unit_count):
        # The last two take in hashes that are left from earlier, which only makes poorer hints.
        start, one = unit.start, unit.hash
        two = 3 * one + unit[1].hash
        three = 3 * two + unit[2].hash
        unit.hint = swap_in(seen, one, start, swap_in(seen, unit.key_hash, start, 0))
        far = swap_in(seen, three, start, 0)
        unit.run_hint = far | swap_in(seen, two, start, 0) & -<uint32_t>(far == 0)
        if state.is_repetitive:
            state.chain[<uint16_t>start] = far
        unit += 1


cdef int64_t longest_hint(const Deflater* state, const Unit* unit, int64_t at) noexcept nogil:
    """Returns the distance of the longest match from `at`, among the unit's last few places."""
    cdef const uint8_t* data = state.data
    cdef int64_t best = unit.run_hint, distance = best, step, end
    cdef int64_t limit = min(at + MAX_LENGTH, state.size - 2 * MARGIN)
    cdef int64_t longest = match_end(data, at, best, limit)
    for _ in range(CHAIN_STEPS):
        # A link may be left from earlier bytes, which only makes a poorer hint.
        step = state.chain[<uint16_t>(unit.start - distance)]
        distance += step
        if not step or distance > min(<int64_t>MAX_DISTANCE, <int64_t>unit.start) or longest > limit:
            break
        if data[longest] == data[longest - distance] and (end := match_end(data, at, distance, limit)) > longest:
            best, longest = distance, end
    return best


cdef void match_units(Deflater* state) noexcept nogil:
    cdef const Unit* unit = state.units
    cdef const Unit* end = unit + state.unit_count
    cdef int64_t at, hint, tokens = state.blocks.count
    give_hints(state)
    while unit < end:
        if state.done < unit.end:
            at = max(state.done, <int64_t>unit.start)
            hint = unit.run_hint or (unit.hint if unit.end - at > CHEAP_LITERALS else 0)
            if state.is_repetitive and unit.run_hint:
                hint = longest_hint(state, unit, at)
            if hint and try_match(state, at, hint):
                at = state.done
            if unit.end - at >= MIN_SEARCH:
                search_unit(state, unit, at)
        unit += 1
    if state.blocks.count >= tokens:  # Or else a block has ended, and the count says nothing.
        state.is_repetitive = state.blocks.count - tokens < state.unit_count
    state.unit_count = 0


cdef inline void add_unit(Deflater* state, int64_t start, int64_t end, int64_t key_size) noexcept nogil:
    """Hashes a few words of the unit, of which the first `key_size` bytes say what it is."""
    cdef const uint8_t* at = state.data + start
    cdef uint64_t key, last = key_size - 8
    if key_size > 8:
        key = mix(load64(at)) + load64(at + last // 2) * 3 + load64(at + last)
    else:
        key = load64(at) << 64 - 8 * key_size
    key = mix(key ^ key >> 32)
    cdef uint64_t whole = key + load64(state.data + end - 8)
    cdef Unit* unit = &state.units[state.unit_count]
    unit.start, unit.end, unit.key_hash, unit.hash = start, end, key >> 32, mix(whole ^ whole >> 32) >> 32
    state.unit_count += 1
    if state.unit_count == UNITS:
        match_units(state)


cdef inline bint starts_example(const uint8_t* at, int64_t room) noexcept nogil:
    """Returns whether a whole framed record seems to start here, and to be an Example."""
    cdef Cursor record, features
    if room < OVERHEAD or load64(at) > <uint64_t>(room - OVERHEAD):
        return False
    record = Cursor(at + HEADER, at + HEADER + load64(at))
    if take_field(&record, &features) not in (FEATURES_TAG, FEATURE_LISTS_TAG):
        return False
    return (record.at == record.end or record.at[0] == FEATURE_LISTS_TAG) and (
        features.at == features.end or features.at[0] == ENTRY_TAG
    )


cdef int64_t find_example(const uint8_t* data, int64_t at, int64_t end) noexcept nogil:
    """Returns where the first Example from `at` starts that is whole before `end`, or -1."""
    while at + OVERHEAD <= end:
        if data[at + 7]:
            at += 4  # The upper half of a length is zeros, so four places are ruled out.
        elif starts_example(data + at, end - at):
            return at
        else:
            at += 1
    return -1


cdef void walk_records(Deflater* state) noexcept nogil:
    cdef const uint8_t* data = state.data
    cdef const uint8_t* first
    cdef Cursor record, entries, entry
    cdef int64_t at = 0, start
    while (start := find_example(data, at, state.size - MARGIN)) >= 0:
        if start > at:
            match_units(state)
            search(state, at, start)
        record = Cursor(data + start + HEADER, data + start + HEADER + load64(data + start))
        at = start + OVERHEAD + load64(data + start)
        add_unit(state, start, start + HEADER, 8)
        while take_field(&record, &entries) >= 0:
            first = entries.at
            while take_field(&entries, &entry) == ENTRY_TAG:
                add_unit(state, first - data, entry.end - data, min(entry.at + 2 + entry.at[1], entry.end) - first)
                first = entry.end
        # A tiny record may come again whole. A match that took in other values would end at its CRC.
        if at - start <= TINY_RECORD and state.unit_count:
            state.units[state.unit_count - 1].hash += load32(data + at - 4)
    match_units(state)
    search(state, at, state.size)


def first_example(data):
    cdef list keep = []
    cdef Span span = borrow(data, keep)
    cdef int64_t found
    with nogil:
        found = find_example(span.start, 0, span.size)
    return None if found < 0 else (found, found + OVERHEAD + load64(span.start + found))


def deflate(data, allocate):
    cdef list keep = []
    cdef Span span = borrow(data, keep)
    if span.size > MAX_BYTES:
        raise ValueError(f"deflate takes at most {MAX_BYTES} bytes at a time")
    blocks = allocate(most_output(span.size))
    cdef uint8_t* out = borrow_new(blocks, most_output(span.size), keep)
    cdef int64_t size
    cdef Deflater* state = <Deflater*>malloc(sizeof(Deflater))
    if not state:
        raise MemoryError
    with nogil:
        memset(state, 0, sizeof(Deflater) - sizeof(Blocks))
        state.data, state.size = span.start, span.size
        state.blocks.bits, state.blocks.count = Bits(out, 0, 0), 0
        walk_records(state)
        add_literals(&state.blocks, span.start + state.done, span.size - state.done)
        size = finish_blocks(&state.blocks) - out
        free(state)
    return memoryview(blocks).cast("B")[:size]
