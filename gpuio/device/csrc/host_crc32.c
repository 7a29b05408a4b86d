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

static void fill_tables(void) {
    crc32_fill_tables(&tables);
    for (int i = 0; i < 8; i++)
        for (int n = 0; n < 256; n++) slices[i][n] = crc32_shift(&tables, n, i + 1);
}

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

/* So many vectors are folded side by side, which hides the latency of a multiplication. */
enum { FOLD_VECTORS = 8, FOLD_BYTES = FOLD_VECTORS * sizeof(__m128i), PREFETCH_BYTES = 2048 };

/* Does what `update_by_tables` does, for whole blocks of FOLD_BYTES. Each block is shifted onto the
 * next and added to it, which keeps the remainder. The tables then reduce the last block. */
__attribute__((target("pclmul"))) static uint32_t update_by_folding(uint32_t crc,
                                                                    const __m128i *vectors,
                                                                    size_t blocks) {
    /* A vector's first half is 8 bytes further from the end than its second. The product of a half
     * and a 33-bit factor lands 4 bytes before the end of its vector, so each factor is that much
     * less. */
    const uint64_t for_first = (uint64_t)tables.powers[0][FOLD_BYTES + 4] << 1;
    const uint64_t for_second = (uint64_t)tables.powers[0][FOLD_BYTES - 4] << 1;
    const __m128i factors = _mm_set_epi64x(for_second, for_first);
    __m128i sums[FOLD_VECTORS];
    memcpy(sums, vectors, FOLD_BYTES);
    sums[0] ^= _mm_cvtsi32_si128(crc);
    while (--blocks) {
        vectors += FOLD_VECTORS;
        __builtin_prefetch((const char *)vectors + PREFETCH_BYTES);
        __builtin_prefetch((const char *)vectors + PREFETCH_BYTES + FOLD_BYTES / 2);
#pragma GCC unroll 8
        for (int i = 0; i < FOLD_VECTORS; i++)
            sums[i] = _mm_clmulepi64_si128(sums[i], factors, 0x00) ^
                      _mm_clmulepi64_si128(sums[i], factors, 0x11) ^ _mm_loadu_si128(vectors + i);
    }
    unsigned char last[FOLD_BYTES];
    memcpy(last, sums, FOLD_BYTES);
    return update_by_tables(0, last, FOLD_BYTES);
}

#endif

uint32_t host_crc32_term(Crc32Piece piece) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
    const unsigned char *bytes = (const unsigned char *)piece.address;
    uint32_t crc = CRC32_ALL_BITS;
    size_t folded = 0;
#ifdef __x86_64__
    if (piece.nbytes >= FOLD_BYTES && __builtin_cpu_supports("pclmul")) {
        folded = piece.nbytes - piece.nbytes % FOLD_BYTES;
        crc = update_by_folding(crc, (const __m128i *)bytes, folded / FOLD_BYTES);
    }
#endif
    crc = update_by_tables(crc, bytes + folded, piece.nbytes - folded);
    return crc32_shift(&tables, ~crc, piece.following_bytes);
}
