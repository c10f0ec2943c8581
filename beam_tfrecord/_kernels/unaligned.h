/* Unaligned little-endian loads and stores, which compile to one instruction each. */
#ifndef BEAM_TFRECORD_UNALIGNED_H
#define BEAM_TFRECORD_UNALIGNED_H

#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "beam-tfrecord supports little-endian processors only"
#endif

static inline uint32_t load32(const uint8_t *p) { uint32_t v; memcpy(&v, p, 4); return v; }
static inline uint64_t load64(const uint8_t *p) { uint64_t v; memcpy(&v, p, 8); return v; }
static inline void store32(uint8_t *p, uint32_t v) { memcpy(p, &v, 4); }
static inline void store64(uint8_t *p, uint64_t v) { memcpy(p, &v, 8); }

/* memcpy, without the call for short values: two copies that overlap cover them. */
static inline void copy_bytes(uint8_t *to, const uint8_t *from, int64_t size) {
    if (size >= 8 && size <= 16) {
        store64(to, load64(from));
        store64(to + size - 8, load64(from + size - 8));
    } else if (size >= 4 && size < 8) {
        store32(to, load32(from));
        store32(to + size - 4, load32(from + size - 4));
    } else {
        memcpy(to, from, size);
    }
}

#endif
