/* Skips the lists of strings in a GGUF header, of which a tokenizer has hundreds of thousands. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Each string is its length in 64 bits, and then its bytes. This moves `*at` past up to `count` of
 * them, and returns how many remain because the data ends first. `*at` must not exceed `size`. */
static inline size_t gguf_skip_strings(const char *data, size_t size, size_t *at, size_t count,
                                       bool is_big_endian) {
    bool needs_swap = is_big_endian != (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__);
    for (uint64_t length; count && size - *at >= sizeof length; count--) {
        memcpy(&length, data + *at, sizeof length);
        if (needs_swap) length = __builtin_bswap64(length);
        if (length > size - *at - sizeof length) break;
        *at += sizeof length + length;
    }
    return count;
}
