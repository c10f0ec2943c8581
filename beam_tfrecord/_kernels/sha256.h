/* SHA-256 (FIPS 180-4), on x86's SHA instructions where they exist. Call sha256_init() first.
 * hashlib would cost a Python call for each record. */
#include <stddef.h>

#include "unaligned.h"

static const uint32_t SHA_START[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
static const uint32_t SHA_ROUNDS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};
static int sha_has_hardware;

static inline uint32_t sha_rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void sha_blocks_portable(uint32_t state[8], const uint8_t *p, size_t blocks) {
    for (; blocks; blocks--, p += 64) {
        uint32_t w[64];
        for (int t = 0; t < 16; t++) w[t] = __builtin_bswap32(load32(p + 4 * t));
        for (int t = 16; t < 64; t++) {
            uint32_t x = w[t - 15], y = w[t - 2];
            w[t] = w[t - 16] + (sha_rotate(x, 7) ^ sha_rotate(x, 18) ^ x >> 3) + w[t - 7] +
                   (sha_rotate(y, 17) ^ sha_rotate(y, 19) ^ y >> 10);
        }
        uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
        uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
        for (int t = 0; t < 64; t++) {
            uint32_t t1 = h + (sha_rotate(e, 6) ^ sha_rotate(e, 11) ^ sha_rotate(e, 25)) +
                          ((e & f) ^ (~e & g)) + SHA_ROUNDS[t] + w[t];
            uint32_t t2 = (sha_rotate(a, 2) ^ sha_rotate(a, 13) ^ sha_rotate(a, 22)) +
                          ((a & b) ^ (a & c) ^ (b & c));
            h = g, g = f, f = e, e = d + t1, d = c, c = b, b = a, a = t1 + t2;
        }
        state[0] += a, state[1] += b, state[2] += c, state[3] += d;
        state[4] += e, state[5] += f, state[6] += g, state[7] += h;
    }
}

static void sha_pair_portable(uint32_t *const states[2], const uint8_t *const messages[2],
                              const size_t blocks[2]) {
    for (int n = 0; n < 2; n++) sha_blocks_portable(states[n], messages[n], blocks[n]);
}

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define SHA_TARGET __attribute__((target("sha,sse4.1")))

/* Adds as many blocks of each of one or two messages. A round waits for the one before it, so two
 * messages take little longer than one. */
SHA_TARGET static inline __attribute__((always_inline))
void sha_lanes(int lanes, uint32_t *const states[], const uint8_t *const messages[], size_t blocks) {
    const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    __m128i abef[2], cdgh[2]; /* The instructions keep the eight words in these two groups. */
    for (int n = 0; n < lanes; n++) {
        abef[n] = _mm_set_epi32(states[n][0], states[n][1], states[n][4], states[n][5]);
        cdgh[n] = _mm_set_epi32(states[n][2], states[n][3], states[n][6], states[n][7]);
    }
    for (size_t at = 0; at < 64 * blocks; at += 64) {
        __m128i abef_before[2], cdgh_before[2], words[2][16];
        for (int n = 0; n < lanes; n++) abef_before[n] = abef[n], cdgh_before[n] = cdgh[n];
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) { /* four rounds each */
#pragma GCC unroll 2
            for (int n = 0; n < lanes; n++) {
                __m128i *w = words[n];
                if (i < 4) {
                    w[i] = _mm_loadu_si128((const __m128i *)(messages[n] + at + 16 * i));
                    w[i] = _mm_shuffle_epi8(w[i], big_endian);
                } else {
                    __m128i sum = _mm_add_epi32(_mm_sha256msg1_epu32(w[i - 4], w[i - 3]),
                                                _mm_alignr_epi8(w[i - 1], w[i - 2], 4));
                    w[i] = _mm_sha256msg2_epu32(sum, w[i - 1]);
                }
                __m128i input = _mm_add_epi32(w[i], _mm_loadu_si128((const __m128i *)(SHA_ROUNDS + 4 * i)));
                cdgh[n] = _mm_sha256rnds2_epu32(cdgh[n], abef[n], input);
                abef[n] = _mm_sha256rnds2_epu32(abef[n], cdgh[n], _mm_srli_si128(input, 8));
            }
        }
        for (int n = 0; n < lanes; n++) {
            abef[n] = _mm_add_epi32(abef[n], abef_before[n]);
            cdgh[n] = _mm_add_epi32(cdgh[n], cdgh_before[n]);
        }
    }
    for (int n = 0; n < lanes; n++) {
        uint32_t *state = states[n];
        state[0] = _mm_extract_epi32(abef[n], 3), state[1] = _mm_extract_epi32(abef[n], 2);
        state[4] = _mm_extract_epi32(abef[n], 1), state[5] = _mm_extract_epi32(abef[n], 0);
        state[2] = _mm_extract_epi32(cdgh[n], 3), state[3] = _mm_extract_epi32(cdgh[n], 2);
        state[6] = _mm_extract_epi32(cdgh[n], 1), state[7] = _mm_extract_epi32(cdgh[n], 0);
    }
}

/* Adds `blocks[n]` blocks of each of two messages. */
SHA_TARGET static void sha_pair_hardware(uint32_t *const states[2], const uint8_t *const messages[2],
                                         const size_t blocks[2]) {
    int longer = blocks[1] > blocks[0];
    size_t both = blocks[!longer];
    const uint8_t *rest = messages[longer] + 64 * both;
    if (both) sha_lanes(2, states, messages, both);
    if (blocks[longer] > both) sha_lanes(1, states + longer, &rest, blocks[longer] - both);
}

static void sha256_init(void) {
    unsigned a, b, c, d;
    sha_has_hardware = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_SHA) &&
                       __builtin_cpu_supports("sse4.1");
}
#else
#define sha_pair_hardware sha_pair_portable
static void sha256_init(void) {}
#endif

/* Writes the SHA-256 of two messages to `digests`: eight words each, the most significant first. */
static void sha256_pair(const uint8_t *messages[2], const size_t sizes[2], uint32_t digests[16],
                        int portable) {
    void (*add_blocks)(uint32_t *const[2], const uint8_t *const[2], const size_t[2]) =
        sha_has_hardware && !portable ? sha_pair_hardware : sha_pair_portable;
    uint8_t padded[2][128] = {{0}};
    uint32_t *const states[2] = {digests, digests + 8};
    const uint8_t *const tails[2] = {padded[0], padded[1]};
    size_t blocks[2], tail_blocks[2];
    for (int n = 0; n < 2; n++) {
        size_t rest = sizes[n] % 64;
        blocks[n] = sizes[n] / 64, tail_blocks[n] = rest < 56 ? 1 : 2;
        memcpy(padded[n], messages[n] + sizes[n] - rest, rest);
        padded[n][rest] = 0x80;
        store64(padded[n] + 64 * tail_blocks[n] - 8, __builtin_bswap64((uint64_t)sizes[n] * 8));
        memcpy(states[n], SHA_START, sizeof SHA_START);
    }
    add_blocks(states, messages, blocks);
    add_blocks(states, tails, tail_blocks);
}
