"""Puts keys in buckets by TFX's rule.

A key's bucket is its SHA-256, as a big-endian integer, modulo the number of buckets.
"""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from .buffers cimport Records, borrow_new, borrow_records

cdef extern from "sha256.h" nogil:
    void sha256_init()
    void sha256(const uint8_t* data, size_t size, uint32_t* digest, int portable)

sha256_init()


def buckets(offsets, data, uint32_t modulus, allocate, bint portable=False):
    if modulus == 0:
        raise ValueError("the modulus is zero")
    cdef list keep = []
    cdef Records keys = borrow_records(offsets, data, keep)
    result = allocate(8 * keys.count)
    cdef int64_t* out = <int64_t*>borrow_new(result, 8 * keys.count, keep)
    cdef uint32_t[8] digest
    cdef uint64_t remainder
    cdef int64_t i, word
    with nogil:
        for i in range(keys.count):
            sha256(keys.data + keys.offsets[i], keys.offsets[i + 1] - keys.offsets[i], digest, portable)
            remainder = 0
            for word in range(8):
                remainder = (remainder << 32 | digest[word]) % modulus
            out[i] = remainder
    return result
