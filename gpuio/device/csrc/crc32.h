/* The arithmetic of CRC-32, as zlib and zip have it. crc32_kernel.ptx is compiled from this file:
 * run `make ptx` after any change to its code.
 *
 * A CRC is a polynomial modulo CRC32_POLYNOMIAL, whose highest bit is the coefficient of x^0. To
 * *shift* one by n bytes is to multiply it by x^(8n). The *term* of a piece of a message is the
 * piece's own CRC, shifted by the number of bytes that follow it. A message's CRC is the XOR of the
 * terms of its pieces, so those can be computed anywhere and in any order. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define CRC32_FUNCTION static __host__ __device__ constexpr
#else
#define CRC32_FUNCTION static inline
#endif

#define CRC32_POLYNOMIAL 0xEDB88320u
#define CRC32_ONE 0x80000000u
#define CRC32_ALL_BITS 0xFFFFFFFFu

enum {
    CRC32_LANES = 32, /* A warp works on one piece. */
    CRC32_THREADS = 256,
    CRC32_VECTOR_BYTES = 16,
    CRC32_STRIDE_BYTES = CRC32_LANES * CRC32_VECTOR_BYTES,
};

typedef struct {
    uint64_t address, nbytes, following_bytes;
} Crc32Piece;

/* The kernel's argument. It stores a 32-bit term for each of `count` pieces. */
typedef struct {
    uint64_t pieces, terms, count;
} Crc32Task;

typedef struct __attribute__((aligned(CRC32_VECTOR_BYTES), may_alias)) {
    uint32_t words[4];
} Crc32Vector;

typedef struct {
    uint32_t powers[8][256]; /* [i][n] is 1, shifted by n << 8 * i bytes. */
    uint32_t stride[4][256]; /* [i][n] is n << 8 * i, shifted by CRC32_STRIDE_BYTES. */
} Crc32Tables;

CRC32_FUNCTION uint32_t crc32_multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (int bit = 0; bit < 32; bit++, a <<= 1) {
        product ^= b & -(a >> 31);
        b = b >> 1 ^ (CRC32_POLYNOMIAL & -(b & 1));
    }
    return product;
}

CRC32_FUNCTION uint32_t crc32_shift(const Crc32Tables *tables, uint32_t crc, uint64_t nbytes) {
    for (int i = 0; nbytes; i++, nbytes >>= 8)
        if (nbytes & 255) crc = crc32_multiply(crc, tables->powers[i][nbytes & 255]);
    return crc;
}

CRC32_FUNCTION void crc32_fill_tables(Crc32Tables *tables) {
    uint32_t factor = CRC32_ONE >> 8;
    for (int i = 0; i < 8; i++) {
        uint32_t power = CRC32_ONE;
        for (int n = 0; n < 256; n++) {
            tables->powers[i][n] = power;
            power = crc32_multiply(power, factor);
        }
        factor = power;
    }
    for (int i = 0; i < 4; i++)
        for (uint32_t n = 0; n < 256; n++)
            tables->stride[i][n] = crc32_shift(tables, n << 8 * i, CRC32_STRIDE_BYTES);
}

/* Returns one lane's share of a piece's term, which is the XOR of the shares of all lanes. `bytes`
 * is where the piece is, and `stride` is a copy of `tables->stride` in quicker memory.
 *
 * A word or a byte adds its own value to the term, shifted by the bytes from its start to the end
 * of the message. The lanes take turns at the aligned vectors, and each sums its own by Horner's
 * rule. Then each lane takes one of the bytes before or after those vectors. The two lanes that are
 * left over add the standard's inversions, at the piece's start and at its end. */
CRC32_FUNCTION uint32_t crc32_share(const Crc32Tables *tables, const uint32_t (*stride)[256],
                                    Crc32Piece piece, const unsigned char *bytes, uint32_t lane) {
    const uint32_t nbytes = piece.nbytes, to_aligned = -piece.address % CRC32_VECTOR_BYTES;
    const uint32_t head = to_aligned < nbytes ? to_aligned : nbytes;
    const uint32_t count = (nbytes - head) / CRC32_VECTOR_BYTES;
    const uint64_t to_end = nbytes + piece.following_bytes;

    uint32_t sums[4] = {0}, next = lane, share = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (; next < count; next += CRC32_LANES) {
        const Crc32Vector vector = ((const Crc32Vector *)(bytes + head))[next];
        for (int i = 0; i < 4; i++)
            sums[i] = stride[0][sums[i] & 255] ^ stride[1][sums[i] >> 8 & 255] ^
                      stride[2][sums[i] >> 16 & 255] ^ stride[3][sums[i] >> 24] ^ vector.words[i];
    }
    if (lane < count) {
        share = sums[0];
        for (int i = 1; i < 4; i++) share = crc32_shift(tables, share, 4) ^ sums[i];
        const uint32_t last_word = head + (next - CRC32_LANES + 1) * CRC32_VECTOR_BYTES - 4;
        share = crc32_shift(tables, share, to_end - last_word);
    }

    const uint32_t is_tail = lane / CRC32_VECTOR_BYTES, index = lane % CRC32_VECTOR_BYTES;
    uint32_t at = is_tail ? head + count * CRC32_VECTOR_BYTES + index : index, value = 0;
    if (index == CRC32_VECTOR_BYTES - 1) at = is_tail ? nbytes : 0, value = CRC32_ALL_BITS;
    else if (at < (is_tail ? nbytes : head)) value = bytes[at];
    return value ? share ^ crc32_shift(tables, value, to_end - at) : share;
}
