/* Shows that no two pieces overlap, without sorting them. pieces.h documents the interface. */
#include <sys/param.h>

#include "pieces.h"

enum {
    /* Clearing this many bits costs much less than sorting one piece. */
    MAX_SLOTS_PER_PIECE = 512,
    /* Up to this many slots get a byte each, because flags that share one are slower to set. */
    MAX_BYTE_FLAGS = 1 << 18,
    /* The pitch of the slots is guessed from this many pieces. */
    PITCH_SAMPLES = 24,
    /* NumPy's sort is the quicker for more layers than this. */
    MAX_SORTED_LAYERS = 256,
};

typedef struct {
    int64_t least, greatest;
    bool is_ascending; /* Each value is at least `gap` above the one before. */
} Summary;

static Summary summarise(const int64_t *values, int64_t count, int64_t gap) {
    int64_t i = 1;
    while (i < count && values[i] - values[i - 1] >= gap) i++;
    Summary summary = {values[0], values[i - 1], i == count};
    /* Taking two values at a time halves the chain of comparisons that must wait for each other. */
    for (int64_t j = count - 1; i <= j; i++, j--) {
        const int64_t less = MIN(values[i], values[j]), more = MAX(values[i], values[j]);
        summary.least = MIN(summary.least, less);
        summary.greatest = MAX(summary.greatest, more);
    }
    return summary;
}

static uint64_t gcd(uint64_t a, uint64_t b) { return b ? gcd(b, a % b) : a; }

/* Returns the number whose product with an odd one is 1 modulo 2^64, by Newton's method. Each step
 * doubles the number of bits that are right, and the first guess has three. */
static uint64_t inverse_of(uint64_t odd) {
    uint64_t inverse = odd;
    for (int step = 0; step < 5; step++) inverse *= 2 - odd * inverse;
    return inverse;
}

/* An evenly spaced series of places at which a range may begin. They are numbered 0 to `last`. */
typedef struct {
    uint64_t origin, pitch, last;
} Slots;

/* Returns true if each range begins at a slot of its own. Inlining makes the flags cheap. */
static inline __attribute__((always_inline)) bool mark_slots(const int64_t *starts, int64_t count,
                                                             Slots slots, unsigned flags_per_byte) {
    unsigned char *taken = calloc(slots.last / flags_per_byte + 1, 1), clashes = 0;
    if (!taken) return false;
    /* A multiplication and a rotation divide a multiple of the pitch exactly. They take any other
     * number to a value above UINT64_MAX / pitch, and so beyond the last slot. */
    const int shift = __builtin_ctzll(slots.pitch);
    const uint64_t inverse = inverse_of(slots.pitch >> shift);
    int64_t i = 0;
    for (; i < count; i++) {
        const uint64_t product = (starts[i] - slots.origin) * inverse;
        const uint64_t slot = product >> shift | product << (-shift & 63);
        if (slot > slots.last) break;
        const unsigned char flag = 1 << slot % flags_per_byte;
        clashes |= taken[slot / flags_per_byte] & flag;
        taken[slot / flags_per_byte] |= flag;
    }
    free(taken);
    return i == count && !clashes;
}

/* Returns true if the ranges begin at different multiples of this pitch, counted from the least. */
static bool take_slots(const int64_t *starts, int64_t count, Summary summary, uint64_t pitch) {
    const Slots slots = {summary.least, pitch, (summary.greatest - summary.least) / pitch};
    if (slots.last / MAX_SLOTS_PER_PIECE >= (uint64_t)count) return false;
    return slots.last < MAX_BYTE_FLAGS ? mark_slots(starts, count, slots, 1)
                                       : mark_slots(starts, count, slots, CHAR_BIT);
}

/* Returns true if ranges of `size` bytes begin at different slots of an evenly spaced series, as
 * the rows of an array and the blocks of a file do. */
static bool take_distinct_slots(const int64_t *starts, int64_t count, Summary summary,
                                uint64_t size) {
    uint64_t pitch = summary.greatest - summary.least;
    for (int64_t i = 0; i < count && pitch != size; i += count / PITCH_SAMPLES + 1)
        pitch = gcd(starts[i] - summary.least, pitch);
    if (pitch < size) return false;
    /* The samples may all happen to lie on a coarser series than the other ranges do. */
    return take_slots(starts, count, summary, pitch) ||
           (pitch > size && pitch % size == 0 && take_slots(starts, count, summary, size));
}

static bool ranges_are_apart(const int64_t *starts, int64_t count, int64_t size) {
    const Summary summary = summarise(starts, count, size);
    return summary.is_ascending || take_distinct_slots(starts, count, summary, size);
}

/* Returns whether each piece begins at or after the end of the one before it in the table. */
static bool follow_each_other(const PieceGrid *grid, const int64_t *offsets) {
    const int64_t outer = grid->by_column ? grid->column_count : grid->layer_count;
    const int64_t inner = grid->by_column ? grid->layer_count : grid->column_count;
    int64_t end = 0;
    for (int64_t i = 0; i < outer; i++)
        for (int64_t j = 0; j < inner; j++) {
            if (*offsets < end) return false;
            end = *offsets++ + grid->layers[grid->by_column ? j : i].row_bytes;
        }
    return true;
}

bool are_apart_in_file(const PieceGrid *grid, const int64_t *offsets) {
    if (follow_each_other(grid, offsets)) return true;
    const int64_t count = grid->layer_count * grid->column_count;
    int64_t size = 0;
    for (int64_t i = 0; i < grid->layer_count; i++) size = MAX(size, grid->layers[i].row_bytes);
    return !size || ranges_are_apart(offsets, count, size);
}

bool are_sums_apart(const PieceGrid *grid, const int64_t *terms) {
    int64_t end = 0;
    for (int64_t i = 0; i < grid->layer_count; i++) {
        if (terms[i] < end) return false;
        end = terms[i] + grid->layers[i].row_bytes;
    }
    return end == terms[0] ||
           ranges_are_apart(terms + grid->layer_count, grid->column_count, end - terms[0]);
}

/* The memory from a layer's lowest row that is moved to its highest. */
typedef struct {
    int64_t low, high, row_bytes, pitch, index;
} LayerSpan;

static LayerSpan span_of(const PieceGrid *grid, int64_t index, Summary rows) {
    const Layer *layer = &grid->layers[index];
    const int64_t first = layer->address + rows.least * layer->stride;
    const int64_t last = layer->address + rows.greatest * layer->stride;
    return (LayerSpan){MIN(first, last), MAX(first, last) + layer->row_bytes, layer->row_bytes,
                       first == last ? 0 : llabs(layer->stride), index};
}

static int by_low(const void *a, const void *b) {
    const int64_t left = ((const LayerSpan *)a)->low, right = ((const LayerSpan *)b)->low;
    return (left > right) - (left < right);
}

/* Returns true if layers have the same pitch, and each keeps to its own part of it. That is so for
 * views such as `cache[:, layer]`. This changes the spans. */
static bool are_interleaved(LayerSpan *spans, int64_t count) {
    const int64_t origin = spans[0].low, pitch = spans[0].pitch;
    for (int64_t i = 0; i < count; i++) {
        if (!pitch || spans[i].pitch != pitch) return false;
        spans[i].low = (spans[i].low - origin) % pitch;
    }
    qsort(spans, count, sizeof *spans, by_low);
    for (int64_t i = 0; i < count; i++)
        if (spans[i].low + spans[i].row_bytes > (i + 1 < count ? spans[i + 1].low : pitch))
            return false;
    return true;
}

/* The order in memory of the layers that this thread has last sorted. The next call usually has the
 * same layers. If it has others, they fail the check of this order, and are sorted. */
static _Thread_local struct {
    int64_t count;
    uint8_t indices[MAX_SORTED_LAYERS];
} last_order;

static bool are_in_last_order(const PieceGrid *grid, Summary rows) {
    if (grid->layer_count != last_order.count) return false;
    const uint8_t *indices = last_order.indices;
    for (int64_t i = 0, end = 0; i < grid->layer_count; i++) {
        const LayerSpan span = span_of(grid, indices[i], rows);
        if (span.low < end) return false;
        end = span.high;
    }
    return true;
}

static void remember_order(const LayerSpan *spans, int64_t count) {
    last_order.count = count;
    for (int64_t i = 0; i < count; i++) last_order.indices[i] = spans[i].index;
}

static bool layers_are_apart(const PieceGrid *grid, Summary rows) {
    bool is_ascending = true;
    int64_t end = 0;
    for (int64_t i = 0; i < grid->layer_count; i++) {
        const LayerSpan span = span_of(grid, i, rows);
        if (!span.row_bytes) continue;
        if (grid->column_count > 1 && span.pitch < span.row_bytes) return false;
        is_ascending &= span.low >= end;
        end = span.high;
    }
    if (is_ascending || are_in_last_order(grid, rows)) return true;
    /* With one column, the layers are the pieces. */
    if (grid->column_count == 1 && grid->layer_count > MAX_SORTED_LAYERS) return false;

    LayerSpan *spans = malloc(grid->layer_count * sizeof *spans);
    if (!spans) return false;
    int64_t count = 0;
    for (int64_t i = 0; i < grid->layer_count; i++)
        if (grid->layers[i].row_bytes) spans[count++] = span_of(grid, i, rows);
    qsort(spans, count, sizeof *spans, by_low);
    if (count == grid->layer_count && count <= MAX_SORTED_LAYERS) remember_order(spans, count);
    bool are_apart = true;
    for (int64_t first = 0, next; are_apart && first < count; first = next) {
        end = spans[first].high;
        for (next = first + 1; next < count && spans[next].low < end; next++)
            end = MAX(end, spans[next].high);
        are_apart = next == first + 1 || are_interleaved(spans + first, next - first);
    }
    free(spans);
    return are_apart;
}

bool are_apart_in_memory(const PieceGrid *grid, const int64_t *rows) {
    const int64_t count = grid->column_count;
    const Summary summary = rows ? summarise(rows, count, 1) : (Summary){0, count - 1, true};
    if (!summary.is_ascending && !take_distinct_slots(rows, count, summary, 1)) return false;
    return layers_are_apart(grid, summary);
}
