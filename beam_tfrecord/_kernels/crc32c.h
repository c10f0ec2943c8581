/* CRC32C, on the processor's instruction where it has one. Call crc32c_init() first. */
#include <stddef.h>

#include "unaligned.h"

#define CRC_POLYNOMIAL 0x82F63B78u
#define CRC_LANE 1024 /* bytes in each of three interleaved streams */

static uint32_t crc_tables[8][256];      /* the effect of a byte with 0 to 7 more after it */
static uint32_t crc_lane_tables[4][256]; /* the effect of CRC_LANE zero bytes on a state */
static int crc_has_hardware;

static uint32_t crc_update_portable(uint32_t state, const uint8_t *p, size_t size) {
    for (; size >= 8; p += 8, size -= 8) {
        uint64_t word = load64(p) ^ state;
        state = 0;
        for (int i = 0; i < 8; i++) state ^= crc_tables[7 - i][word >> 8 * i & 0xFF];
    }
    for (; size; p++, size--) state = crc_tables[0][(state ^ *p) & 0xFF] ^ state >> 8;
    return state;
}

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD(state, word) _mm_crc32_u64(state, word)
#define CRC_BYTE(state, byte) _mm_crc32_u8((uint32_t)(state), byte)
#define CRC_DETECT() __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define CRC_TARGET
#define CRC_WORD(state, word) __crc32cd((uint32_t)(state), word)
#define CRC_BYTE(state, byte) __crc32cb((uint32_t)(state), byte)
#define CRC_DETECT() 1
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#ifdef __clang__
#define CRC_TARGET __attribute__((target("crc")))
#define CRC_WORD(state, word) __builtin_arm_crc32cd((uint32_t)(state), word)
#define CRC_BYTE(state, byte) __builtin_arm_crc32cb((uint32_t)(state), byte)
#else
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_WORD(state, word) __builtin_aarch64_crc32cx((uint32_t)(state), word)
#define CRC_BYTE(state, byte) __builtin_aarch64_crc32cb((uint32_t)(state), byte)
#endif
#define CRC_DETECT() ((getauxval(AT_HWCAP) & HWCAP_CRC32) != 0)
#endif

#ifdef CRC_TARGET
static inline uint32_t crc_skip_lane(uint64_t state) {
    return crc_lane_tables[0][state & 0xFF] ^ crc_lane_tables[1][state >> 8 & 0xFF] ^
           crc_lane_tables[2][state >> 16 & 0xFF] ^ crc_lane_tables[3][state >> 24 & 0xFF];
}

CRC_TARGET static uint32_t crc_update_hardware(uint32_t start, const uint8_t *p, size_t size) {
    uint64_t state = start;
    /* The instruction takes three cycles but can start every cycle, so run three streams. */
    for (; size >= 3 * CRC_LANE; p += 3 * CRC_LANE, size -= 3 * CRC_LANE) {
        uint64_t second = 0, third = 0;
        for (int i = 0; i < CRC_LANE; i += 8) {
            state = CRC_WORD(state, load64(p + i));
            second = CRC_WORD(second, load64(p + CRC_LANE + i));
            third = CRC_WORD(third, load64(p + 2 * CRC_LANE + i));
        }
        state = crc_skip_lane(crc_skip_lane(state) ^ second) ^ third;
    }
    for (; size >= 8; p += 8, size -= 8) state = CRC_WORD(state, load64(p));
    for (; size; p++, size--) state = CRC_BYTE(state, *p);
    return (uint32_t)state;
}
#else
#define crc_update_hardware crc_update_portable
#define CRC_DETECT() 0
#endif

/* Returns the CRC of earlier bytes, `crc`, extended by these. Pass 0 to start. */
static inline uint32_t crc32c_extend(uint32_t crc, const uint8_t *p, size_t size) {
    return ~(crc_has_hardware ? crc_update_hardware(~crc, p, size)
                              : crc_update_portable(~crc, p, size));
}

static inline uint32_t crc32c_portable(const uint8_t *p, size_t size) {
    return ~crc_update_portable(~0u, p, size);
}

static void crc32c_init(void) {
    static const uint8_t zeros[CRC_LANE] = {0};
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 64; bit++) {
            state = state >> 1 ^ (state & 1 ? CRC_POLYNOMIAL : 0);
            if (bit % 8 == 7) crc_tables[bit / 8][byte] = state;
        }
    }
    for (int i = 0; i < 4; i++)
        for (uint32_t byte = 0; byte < 256; byte++)
            crc_lane_tables[i][byte] = crc_update_portable(byte << 8 * i, zeros, CRC_LANE);
    crc_has_hardware = CRC_DETECT() != 0;
}
