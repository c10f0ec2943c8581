# Builds deflate's Huffman codes (RFC 1951, 3.2.2).

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset


cdef enum:
    MAX_SYMBOLS = 286
    MAX_CODE_BITS = 15


cdef struct Code:
    uint8_t[MAX_SYMBOLS] sizes  # in bits; 0 for a symbol that is not used
    uint32_t[MAX_SYMBOLS] bits  # reversed, since deflate writes a code from its highest bit


cdef inline void sort_by_count(uint64_t* ranked, int used) noexcept nogil:
    """A radix sort of the bits above the low 16. Comparing would take branches, and far longer."""
    cdef uint64_t[MAX_SYMBOLS] moved
    cdef uint32_t[65] starts
    cdef uint64_t bits = 0
    cdef int i, shift = 16
    for i in range(used):
        bits |= ranked[i]
    while bits >> shift:
        memset(starts, 0, sizeof(starts))
        for i in range(used):
            starts[(ranked[i] >> shift & 63) + 1] += 1
        for i in range(64):
            starts[i + 1] += starts[i]
        for i in range(used):
            moved[starts[ranked[i] >> shift & 63]] = ranked[i]
            starts[ranked[i] >> shift & 63] += 1
        memcpy(ranked, moved, used * sizeof(uint64_t))
        shift += 6


cdef inline int find_depths(uint64_t* weights, int leaves, int* depths) noexcept nogil:
    """Sets each leaf's depth in a Huffman tree, and returns the greatest.

    The leaves' weights rise. So do those of the inner nodes, which are put after them, so the
    lightest node is always the first that is left of one of the two kinds.
    """
    cdef int[2 * MAX_SYMBOLS] parents
    cdef int leaf = 0, inner = leaves, root = 2 * leaves - 2, node, child, deepest = 0
    for node in range(leaves, root + 1):
        weights[node] = 0
        for _ in range(2):
            if leaf < leaves and (inner == node or weights[leaf] <= weights[inner]):
                child, leaf = leaf, leaf + 1
            else:
                child, inner = inner, inner + 1
            weights[node] += weights[child]
            parents[child] = node
    depths[root] = 0
    for node in range(root - 1, -1, -1):
        depths[node] = depths[parents[node]] + 1
        deepest = max(deepest, depths[node])
    return deepest


cdef inline uint32_t reverse_bits(uint32_t bits, int size) noexcept nogil:
    bits = (bits & 0x5555) << 1 | bits >> 1 & 0x5555
    bits = (bits & 0x3333) << 2 | bits >> 2 & 0x3333
    bits = (bits & 0x0F0F) << 4 | bits >> 4 & 0x0F0F
    return ((bits & 0xFF) << 8 | bits >> 8) >> 16 - size


cdef inline void build_code(const uint32_t* counts, int symbols, int max_bits, Code* code) noexcept nogil:
    """Makes a code for symbols that occur so often, with no code longer than `max_bits`."""
    cdef uint64_t[MAX_SYMBOLS] ranked  # a count, and its symbol in the low 16 bits
    cdef uint64_t[2 * MAX_SYMBOLS] weights
    cdef int[2 * MAX_SYMBOLS] depths
    cdef uint32_t[MAX_CODE_BITS + 2] next_code
    cdef int used = 0, symbol, i, size
    for symbol in range(symbols):
        if counts[symbol] or symbol < 2:  # Decoders refuse some codes of fewer than two symbols.
            ranked[used] = <uint64_t>max(counts[symbol], 1U) << 16 | symbol
            used += 1
    sort_by_count(ranked, used)
    for i in range(used):
        weights[i] = ranked[i] >> 16
    while find_depths(weights, used, depths) > max_bits:
        for i in range(used):  # Weights that are more alike give a flatter tree.
            weights[i] = weights[i] // 2 + 1

    memset(code, 0, sizeof(Code))
    memset(next_code, 0, sizeof(next_code))
    for i in range(used):
        code.sizes[ranked[i] & 0xFFFF] = depths[i]
        next_code[depths[i] + 1] += 1
    for size in range(1, max_bits + 1):
        next_code[size] = (next_code[size] + next_code[size - 1]) << 1
    for symbol in range(symbols):
        size = code.sizes[symbol]
        if size:
            code.bits[symbol] = reverse_bits(next_code[size], size)
            next_code[size] += 1
