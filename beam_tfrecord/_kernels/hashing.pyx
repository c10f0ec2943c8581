"""Puts keys in buckets by TFX's rule.

A key's bucket is its SHA-256, as a big-endian integer, modulo the number of buckets.
"""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from .buffers cimport Records, borrow_new, borrow_records

cdef extern from "sha256.h" nogil:
    void sha256_init()
    void sha256_pair(const uint8_t** messages, const size_t* sizes, uint32_t* digests, int portable)

sha256_init()


def buckets(offsets, data, uint32_t modulus, allocate, bint portable=False):
    if modulus == 0:
        raise ValueError("the modulus is zero")
    cdef list keep = []
    cdef Records keys = borrow_records(offsets, data, keep)
    result = allocate(8 * keys.count)
    cdef int64_t* out = <int64_t*>borrow_new(result, 8 * keys.count, keep)
    cdef const uint8_t* messages[2]
    cdef size_t[2] sizes
    cdef uint32_t[16] digests
    cdef uint64_t remainder
    cdef int64_t pair, lane, word
    cdef int64_t[2] rows
    with nogil:
        for pair in range((keys.count + 1) // 2):
            for lane in range(2):
                rows[lane] = min(2 * pair + lane, keys.count - 1)  # An odd last key is hashed twice.
                messages[lane] = keys.data + keys.offsets[rows[lane]]
                sizes[lane] = keys.offsets[rows[lane] + 1] - keys.offsets[rows[lane]]
            sha256_pair(messages, sizes, digests, portable)
            for lane in range(2):
                remainder = 0
                for word in range(8):
                    remainder = (remainder << 32 | digests[8 * lane + word]) % modulus
                out[rows[lane]] = remainder
    return result
