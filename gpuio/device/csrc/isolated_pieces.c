/* Finds the pieces that have no neighbour, without sorting them. A fetch of many rows cannot start
 * any read until this is done, and a sort would take half as long as the reads.
 *
 * The array is divided into cells, and each piece covers the cells from its start to one gap past
 * its end. A piece that shares no cell with another is isolated. The cells wrap around, so at worst
 * an isolated piece is taken to have a neighbour. */
#include "isolated_pieces.h"

#include <stdlib.h>
#include <string.h>

/* A cell has two bits. The lower says that a piece covers it, and the upper that several do. */
typedef uint32_t Word;
enum { CELLS_PER_PIECE = 32, CELLS_PER_BYTE = 4, COVERED = 0x55555555 };

typedef struct {
    char *bytes;
    uint64_t count; /* This is a power of two. */
    int size_bits;
} Cells;

/* The cells that one piece covers. They are so few that one Word holds them all. */
typedef struct {
    char *at;
    Word bits;
} CellMask;

static Word word_at(const char *at) {
    Word word;
    memcpy(&word, at, sizeof word);
    return word;
}

static void cover(char *at, Word bits) {
    Word word = word_at(at);
    word |= bits | (word & bits & COVERED) << 1;
    memcpy(at, &word, sizeof word);
}

static inline CellMask mask_of(Cells cells, uint64_t start, uint64_t nbytes) {
    const uint64_t first = start >> cells.size_bits, last = (start + nbytes) >> cells.size_bits;
    const Word bits = COVERED & ((4u << 2 * (last - first)) - 1);
    return (CellMask){cells.bytes + (first & (cells.count - 1)) / CELLS_PER_BYTE,
                      bits << first % CELLS_PER_BYTE * 2};
}

static int floor_log2(uint64_t number) { return 63 - __builtin_clzll(number); }

int64_t split_isolated(Table pieces, int64_t gap_bytes, int64_t *out) {
    const int64_t count = pieces.count;
    const int64_t *starts = (const int64_t *)pieces.address;
    const int64_t *addresses = starts + count, *sizes = addresses + count;
    int64_t size_bits = gap_bytes, isolated = 0;
    for (int64_t i = 0; i < count; i++) size_bits |= sizes[i];
    Cells cells = {.count = UINT64_C(1) << floor_log2((count + 1) * CELLS_PER_PIECE),
                   .size_bits = floor_log2(size_bits)};
    if (!(cells.bytes = calloc(cells.count / CELLS_PER_BYTE + sizeof(Word) + count, 1))) return -1;
    char *past_the_end = cells.bytes + cells.count / CELLS_PER_BYTE;
    char *is_isolated = past_the_end + sizeof(Word);

    for (int64_t i = 0; i < count; i++) {
        const CellMask mask = mask_of(cells, starts[i], sizes[i] + gap_bytes);
        cover(mask.at, mask.bits);
    }
    /* A mask near the last cell runs past the end. Merge that overhang with the first cells. */
    cover(cells.bytes, word_at(past_the_end));
    memcpy(past_the_end, cells.bytes, sizeof(Word));
    for (int64_t i = 0; i < count; i++) {
        const CellMask mask = mask_of(cells, starts[i], sizes[i] + gap_bytes);
        isolated += is_isolated[i] = !(word_at(mask.at) & mask.bits << 1);
    }

    int64_t *next_isolated = out, *next_other = out + 3 * isolated;
    for (int64_t i = 0; i < count; i++) {
        int64_t *column = is_isolated[i] ? next_isolated++ : next_other++;
        int64_t row = is_isolated[i] ? isolated : count - isolated;
        column[0] = starts[i], column[row] = addresses[i], column[2 * row] = sizes[i];
    }
    free(cells.bytes);
    return isolated;
}
