/* SipHash-2-4 with a result of 128 bits. It makes the digests of keys, and the checks of records. */
#pragma once

#include <endian.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    uint64_t low, high;
} Digest;

static inline uint64_t rotate_left(uint64_t word, int bits) {
    return word << bits | word >> (64 - bits);
}

static inline void sip_rounds(uint64_t v[4], int count) {
    while (count--) {
        v[0] += v[1], v[2] += v[3];
        v[1] = rotate_left(v[1], 13) ^ v[0], v[3] = rotate_left(v[3], 16) ^ v[2];
        v[0] = rotate_left(v[0], 32);
        v[2] += v[1], v[0] += v[3];
        v[1] = rotate_left(v[1], 17) ^ v[2], v[3] = rotate_left(v[3], 21) ^ v[0];
        v[2] = rotate_left(v[2], 32);
    }
}

static inline void sip_absorb(uint64_t v[4], uint64_t word) {
    v[3] ^= word;
    sip_rounds(v, 2);
    v[0] ^= word;
}

static inline uint64_t sip_squeeze(uint64_t v[4]) {
    sip_rounds(v, 4);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}

static inline Digest siphash(Digest seed, const void *data, size_t nbytes) {
    uint64_t v[4] = {seed.low ^ 0x736f6d6570736575, seed.high ^ 0x646f72616e646f6d ^ 0xee,
                     seed.low ^ 0x6c7967656e657261, seed.high ^ 0x7465646279746573};
    uint64_t word;
    size_t done = 0;
    for (; done + sizeof word <= nbytes; done += sizeof word) {
        memcpy(&word, (const char *)data + done, sizeof word);
        sip_absorb(v, le64toh(word));
    }
    word = (uint64_t)nbytes << 56;
    for (int shift = 0; done < nbytes; done++, shift += 8)
        word |= (uint64_t)((const unsigned char *)data)[done] << shift;
    sip_absorb(v, word);
    v[2] ^= 0xee;
    const uint64_t low = sip_squeeze(v);
    v[1] ^= 0xdd;
    return (Digest){low, sip_squeeze(v)};
}
