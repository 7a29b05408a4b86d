/* CRC-32 on the host: by carry-less multiplication where x86 has that, and otherwise by tables.
 * zlib's is several times slower than memory, and would need a call from Python for each piece. */
#include "host_crc32.h"

#include <endian.h>
#include <pthread.h>
#include <stddef.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

static Crc32Tables tables;
static uint32_t slices[8][256]; /* [i][n] is n, shifted by i + 1 bytes. */

/* Returns the CRC's register after these bytes. The caller makes the standard's inversions. */
static uint32_t update_by_tables(uint32_t crc, const unsigned char *bytes, size_t nbytes) {
    for (uint64_t word; nbytes >= sizeof word; bytes += sizeof word, nbytes -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        word = le64toh(word) ^ crc;
        crc = 0;
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) crc ^= slices[7 - i][word >> 8 * i & 255];
    }
    for (; nbytes; nbytes--) crc = slices[0][(crc ^ *bytes++) & 255] ^ crc >> 8;
    return crc;
}

#ifdef __x86_64__

/* A block of several vectors is folded at once, which hides the latency of a multiplication. To
 * *fold* is to shift the sums onto the next block and add that block, which keeps the remainder. */
enum { NARROW_VECTORS = 8, WIDE_VECTORS = 4, PREFETCH_BYTES = 2048 };
enum {
    NARROW_BYTES = NARROW_VECTORS * sizeof(__m128i),
    WIDE_BYTES = WIDE_VECTORS * sizeof(__m512i),
};

/* These shift a 128-bit vector by one such vector, by NARROW_BYTES and by WIDE_BYTES. */
static __m128i vector_factors, narrow_factors, wide_factors;

/* A vector's first half is 8 bytes further from the end than its second. The product of a half and
 * a 33-bit factor lands 4 bytes before the end of its vector, so each factor is that much less. */
static __m128i factors_for(size_t nbytes) {
    return _mm_set_epi64x((uint64_t)crc32_shift(&tables, CRC32_ONE, nbytes - 4) << 1,
                          (uint64_t)crc32_shift(&tables, CRC32_ONE, nbytes + 4) << 1);
}

__attribute__((target("pclmul"))) static inline __m128i shift_vector(__m128i sum, __m128i factors) {
    return _mm_clmulepi64_si128(sum, factors, 0x00) ^ _mm_clmulepi64_si128(sum, factors, 0x11);
}

/* Returns the CRC's register, given the sums after the last block. */
__attribute__((target("pclmul"))) static inline uint32_t reduce(const __m128i *sums, int count) {
    __m128i sum = sums[0];
    for (int i = 1; i < count; i++) sum = shift_vector(sum, vector_factors) ^ sums[i];
    return update_by_tables(0, (const unsigned char *)&sum, sizeof sum);
}

/* Does what `update_by_tables` does, for whole blocks of NARROW_BYTES. */
__attribute__((target("pclmul"))) static uint32_t fold_narrow(uint32_t crc, const __m128i *vectors,
                                                              size_t blocks) {
    const __m128i factors = narrow_factors;
    __m128i sums[NARROW_VECTORS];
    for (int i = 0; i < NARROW_VECTORS; i++) sums[i] = _mm_loadu_si128(vectors + i);
    sums[0] ^= _mm_cvtsi32_si128(crc);
    while (--blocks) {
        vectors += NARROW_VECTORS;
        __builtin_prefetch((const char *)vectors + PREFETCH_BYTES);
        __builtin_prefetch((const char *)vectors + PREFETCH_BYTES + NARROW_BYTES / 2);
#pragma GCC unroll 8
        for (int i = 0; i < NARROW_VECTORS; i++)
            sums[i] = shift_vector(sums[i], factors) ^ _mm_loadu_si128(vectors + i);
    }
    return reduce(sums, NARROW_VECTORS);
}

/* Does the same for whole blocks of WIDE_BYTES, with four 128-bit vectors in each register. */
__attribute__((target("pclmul,avx512f,vpclmulqdq"))) static uint32_t
fold_wide(uint32_t crc, const __m512i *vectors, size_t blocks) {
    const __m512i factors = _mm512_broadcast_i32x4(wide_factors);
    __m512i sums[WIDE_VECTORS];
    for (int i = 0; i < WIDE_VECTORS; i++) sums[i] = _mm512_loadu_si512(vectors + i);
    sums[0] ^= _mm512_maskz_set1_epi32(1, crc);
    while (--blocks) {
        vectors += WIDE_VECTORS;
#pragma GCC unroll 4
        for (int i = 0; i < WIDE_VECTORS; i++) {
            __builtin_prefetch((const char *)(vectors + i) + PREFETCH_BYTES);
            sums[i] = _mm512_clmulepi64_epi128(sums[i], factors, 0x00) ^
                      _mm512_clmulepi64_epi128(sums[i], factors, 0x11) ^
                      _mm512_loadu_si512(vectors + i);
        }
    }
    _Alignas(__m512i) __m128i last[WIDE_BYTES / sizeof(__m128i)];
    for (int i = 0; i < WIDE_VECTORS; i++) _mm512_storeu_si512((__m512i *)last + i, sums[i]);
    return reduce(last, WIDE_BYTES / sizeof *last);
}

#endif

static void fill_tables(void) {
    crc32_fill_tables(&tables);
    for (int i = 0; i < 8; i++)
        for (int n = 0; n < 256; n++) slices[i][n] = crc32_shift(&tables, n, i + 1);
#ifdef __x86_64__
    vector_factors = factors_for(sizeof(__m128i));
    narrow_factors = factors_for(NARROW_BYTES);
    wide_factors = factors_for(WIDE_BYTES);
#endif
}

uint32_t host_crc32_term(Crc32Piece piece) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
    const unsigned char *bytes = (const unsigned char *)piece.address;
    size_t left = piece.nbytes;
    uint32_t crc = CRC32_ALL_BITS;
#ifdef __x86_64__
    if (left >= WIDE_BYTES && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("vpclmulqdq")) {
        crc = fold_wide(crc, (const __m512i *)bytes, left / WIDE_BYTES);
        bytes += left - left % WIDE_BYTES;
        left %= WIDE_BYTES;
    }
    if (left >= NARROW_BYTES && __builtin_cpu_supports("pclmul")) {
        crc = fold_narrow(crc, (const __m128i *)bytes, left / NARROW_BYTES);
        bytes += left - left % NARROW_BYTES;
        left %= NARROW_BYTES;
    }
#endif
    return crc32_shift(&tables, ~update_by_tables(crc, bytes, left), piece.following_bytes);
}
