/* The test pattern of `gpuio check`. No two of its words are equal, so misplaced bytes are
 * detected. pattern_kernel.ptx is compiled from this file: run `make ptx` after any change to its
 * code. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define PATTERN_FUNCTION static __device__ inline
#else
#define PATTERN_FUNCTION static inline
#endif

typedef struct {
    uint64_t address, nbytes;
    uint64_t key, flip; /* Each word is XORed with `flip`. */
    /* If this is 0, the task fills the memory. Otherwise it compares, and this is the address of
     * two words: the offset of the first wrong byte, and the count of wrong bytes. */
    uint64_t result;
} PatternTask;

/* Returns one word of the pattern. Each step is invertible, so different indices give different
 * words. */
PATTERN_FUNCTION uint64_t pattern_word(const PatternTask *task, uint64_t index) {
    const uint64_t word = (task->key + index) * 0x9E3779B97F4A7C15;
    return word ^ word >> 32 ^ task->flip;
}

/* Fills or compares one word. The last word may be partial. Returns a bit for each wrong byte. */
PATTERN_FUNCTION unsigned pattern_step(const PatternTask *task, uint64_t *words, uint64_t index) {
    const uint64_t word = pattern_word(task, index), left = task->nbytes - index * 8;
    if (left >= 8 && !task->result) words[index] = word;
    if (left >= 8 && words[index] == word) return 0;

    unsigned char *bytes = (unsigned char *)(words + index);
    unsigned wrong = 0;
    for (unsigned i = 0; i < 8 && i < left; i++) {
        const unsigned char byte = word >> 8 * i;
        if (task->result) wrong |= (bytes[i] != byte) << i;
        else bytes[i] = byte;
    }
    return wrong;
}
