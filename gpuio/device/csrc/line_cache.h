/* The cache of on-demand arrays: its layout, its eviction policy, and the copies into and out of
 * it. The host and the GPU both compile this code, so a cache's index lives in the same memory as
 * its data.
 *
 * The cache is set-associative. A *line* is LINE_BYTES of an array, and its *key* identifies it
 * among the lines of all arrays. The key selects a *set* of WAYS *frames*, each of which can hold
 * one line.
 *
 * Each set is a segmented LRU. A new line is on probation. It becomes hot when it is used again, or
 * when it is read again soon after its eviction, other than by a scan. A hot line is evicted only
 * while more than HOT_WAYS lines of its set are hot, so a scan flushes none of them.
 *
 * A cache runs one *task* at a time. A task consists of *items*, which may run in any order or all
 * at once. The threads of a ThreadGroup share the copying of one item. No thread ever waits for
 * another.
 *
 * cache_kernel.ptx is compiled from this file. Run `make ptx` after any change to its code. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define HOST_DEVICE static __device__ inline
#else
#define HOST_DEVICE static inline
#endif
/* POINTER turns an address into a pointer. The tests' stand-in driver defines its own. */
#ifndef POINTER
#define POINTER(address) ((char *)(address))
#endif

enum { LINE_BYTES = 512, MAX_PIECE_BYTES = 4096, WAYS = 16, HOT_WAYS = 12, TASK_THREADS = 256 };

/* A frame's tag packs its line's key, the tick of the line's last use, and its state. A line is
 * UNREAD if it was read ahead and has not been used yet. UNREAD and READ_ONCE lines are on
 * probation. */
enum { KEY_BITS = 42, TICK_BITS = 20, STATE_BITS = 2 };
enum { EMPTY, UNREAD, READ_ONCE, HOT };
typedef unsigned long long Tag;

/* The kinds of task. On a GPU, a whole warp shares each item of the kinds from FETCH to FILL. */
enum {
    /* An item copies out one line's part of a row that `ids` names. Any miss sets missing[0]. */
    FETCH_ROWS,
    /* An item copies out one piece, or flags it as missing. A piece at address 0 is only looked
     * up. */
    FETCH,
    DELIVER,    /* An item copies one piece out of the run that holds it. */
    FILL,       /* An item copies one line of the runs into the frame that CLAIM gave it. */
    CLAIM,      /* An item finds a frame for one line of the runs. */
    FORGET,     /* An item drops one line of the runs from the cache. */
    SWEEP,      /* An item empties one frame, if its key is from `base` up to `base + limit`. */
    VACATE,     /* An item empties one frame, if its way is lent. */
    CLEAR,      /* An item initialises one frame's tag, and one ghost entry. */
    SWAP,       /* An item reverses the byte order of one number at `out`. */
};

/* A table is three rows of `count` int64. Each column describes one range of an array. Row 0 is its
 * offset in the array, and row 1 is its address in memory.
 * - In a table of *pieces*, which are the ranges that a fetch wants, row 2 is the size.
 * - In a table of *runs*, which are ranges of whole lines, row 2 is the cumulative size. */
typedef struct {
    uint64_t address;
    int64_t count;
} Table;

typedef struct {
    uint64_t tags, ghosts, frames; /* These are the addresses of the cache's three arrays. */
    int64_t sets;
    int64_t items, base; /* `base` is the key of the array's first line. */
    Table pieces, runs;
    uint64_t missing, ids, out; /* These are the addresses of the miss flags, ids and result. */
    int64_t limit, row_bytes;   /* `limit` is the number of rows, or for SWEEP of keys. */
    /* `width` is the size of an id or of a swapped number. CLAIM gives new lines `state`. */
    uint32_t kind, width, state;
    /* This has a bit for each way whose frames a kernel view has borrowed. */
    uint32_t lent;
    /* `tick` is the time. A use within `recent` ticks of the last one does not make a line hot. */
    uint32_t tick, recent;
} CacheTask;

typedef struct {
    /* This thread is number `index` of the `count` that share an item. */
    unsigned index, count;
} ThreadGroup;

HOST_DEVICE unsigned threads_per_item(uint32_t kind) {
    return FETCH <= kind && kind <= FILL ? 32 : 1;
}

HOST_DEVICE int64_t table_at(Table table, int row, int64_t column) {
    return ((const int64_t *)POINTER(table.address))[row * table.count + column];
}

/* Returns how many entries of an ascending row are at most `value`. */
HOST_DEVICE int64_t upper_bound(Table table, int row, int64_t value) {
    int64_t low = 0, high = table.count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (table_at(table, row, middle) <= value) low = middle + 1;
        else high = middle;
    }
    return low;
}

typedef struct __attribute__((aligned(16))) {
    uint64_t low, high;
} Word128;

#define COPY_AS(Word)                                                                             \
    for (unsigned i = group.index; i < bytes / sizeof(Word); i += group.count)                    \
    ((Word *)to)[i] = ((const Word *)from)[i]

HOST_DEVICE void copy_bytes(uint64_t to_address, uint64_t from_address, unsigned bytes,
                            ThreadGroup group) {
    char *to = POINTER(to_address);
    const char *from = POINTER(from_address);
    uint64_t low_bits = to_address | from_address | bytes;
    if (group.count == 1) memcpy(to, from, bytes);
    else if (low_bits % 16 == 0) COPY_AS(Word128);
    else if (low_bits % 4 == 0) COPY_AS(uint32_t);
    else COPY_AS(char);
}

/* Tags */

HOST_DEVICE Tag tag_of(int64_t key, uint32_t tick, uint32_t state) {
    return ((Tag)key << TICK_BITS | tick % (1 << TICK_BITS)) << STATE_BITS | state;
}
HOST_DEVICE int64_t key_of(Tag tag) { return tag >> (TICK_BITS + STATE_BITS); }
HOST_DEVICE uint32_t state_of(Tag tag) { return tag % (1 << STATE_BITS); }
HOST_DEVICE uint32_t age_of(Tag tag, uint32_t now) {
    return (now - (uint32_t)(tag >> STATE_BITS)) % (1 << TICK_BITS);
}

HOST_DEVICE bool compare_and_swap(Tag *tag, Tag expected, Tag desired) {
#ifdef __CUDACC__
    return atomicCAS(tag, expected, desired) == expected;
#else
    return *tag == expected && (*tag = desired, true);
#endif
}

HOST_DEVICE Tag *set_at(const CacheTask *task, int64_t set) {
    return (Tag *)POINTER(task->tags) + set * WAYS;
}

/* The location of a line in the cache. Consecutive lines in the same way are adjacent in memory. */
typedef struct {
    Tag *tag; /* This is NULL if the line is not cached. */
    uint64_t frame;
} Location;

HOST_DEVICE Location find_line(const CacheTask *task, int64_t key) {
    int64_t set = (uint64_t)key % task->sets;
    Tag *tags = set_at(task, set);
    Location found = {0, 0};
    for (int way = 0; way < WAYS && !found.tag; way++)
        if (key_of(tags[way]) == key && state_of(tags[way]) != EMPTY) {
            found.tag = &tags[way];
            found.frame = task->frames + (way * task->sets + set) * LINE_BYTES;
        }
    return found;
}

/* The policy */

HOST_DEVICE void record_use(const CacheTask *task, Tag *entry) {
    Tag tag = *entry;
    uint32_t state = state_of(tag);
    if (state == UNREAD || (state == READ_ONCE && age_of(tag, task->tick) > task->recent)) state++;
    *entry = tag_of(key_of(tag), task->tick, state);
}

/* Returns the ghost entry for a key, and the fingerprint that identifies the key there. The ghost
 * entries remember about as many evicted keys as there are frames. */
HOST_DEVICE uint32_t *ghost_entry(const CacheTask *task, int64_t key, uint32_t *fingerprint) {
    uint64_t frames = task->sets * WAYS;
    *fingerprint = (uint32_t)(key / frames) + 1;
    return (uint32_t *)POINTER(task->ghosts) + key % frames;
}

/* Returns the way to evict, or -1 if every way is lent. It is an empty way if there is one.
 * Otherwise it is the oldest hot line if too many are hot, or else the oldest line on probation. */
HOST_DEVICE int choose_victim(const Tag *tags, uint32_t lent, uint32_t now) {
    int ways = 0, hot = 0, victim = -1;
    for (int way = 0; way < WAYS; way++) {
        if (lent >> way & 1) continue;
        if (state_of(tags[way]) == EMPTY) return way;
        ways++, hot += state_of(tags[way]) == HOT;
    }
    for (int way = 0; way < WAYS; way++)
        if (!(lent >> way & 1) && (state_of(tags[way]) == HOT) == (hot * WAYS > HOT_WAYS * ways) &&
            (victim < 0 || age_of(tags[way], now) > age_of(tags[victim], now)))
            victim = way;
    return victim;
}

/* Gives a line a frame, unless it has one. A line that loses every race for a frame is not
 * cached. */
HOST_DEVICE void claim(const CacheTask *task, int64_t key) {
    if (find_line(task, key).tag) return;
    Tag *set = set_at(task, (uint64_t)key % task->sets), seen[WAYS];
    uint32_t fingerprint, *ghost = ghost_entry(task, key, &fingerprint);
    bool is_scanned = task->recent || task->state == UNREAD;
    Tag new_tag =
        tag_of(key, task->tick, !is_scanned && *ghost == fingerprint ? (uint32_t)HOT : task->state);
    for (int tries = 0; tries < 2 * WAYS; tries++) {
        for (int way = 0; way < WAYS; way++) seen[way] = ((volatile Tag *)set)[way];
        int victim = choose_victim(seen, task->lent, task->tick);
        if (victim < 0) return;
        if (!compare_and_swap(&set[victim], seen[victim], new_tag)) continue;
        if (state_of(seen[victim]) == READ_ONCE) {
            ghost = ghost_entry(task, key_of(seen[victim]), &fingerprint);
            *ghost = fingerprint;
        }
        return;
    }
}

/* Items */

/* Copies a piece out line by line, and returns false at the first line that is missing. */
HOST_DEVICE bool fetch_piece(const CacheTask *task, int64_t offset, uint64_t to, unsigned bytes,
                             ThreadGroup group) {
    for (unsigned done = 0, part; done < bytes; done += part) {
        Location found = find_line(task, task->base + (offset + done) / LINE_BYTES);
        if (!found.tag) return false;
        unsigned within = (offset + done) % LINE_BYTES;
        part = bytes - done < LINE_BYTES - within ? bytes - done : LINE_BYTES - within;
        if (!to) continue;
        copy_bytes(to + done, found.frame + within, part, group);
        if (!group.index) record_use(task, found.tag);
    }
    return true;
}

typedef struct {
    uint64_t to, from;
    unsigned bytes;
} CopySpan;

/* Returns the most lines that one row can overlap. */
HOST_DEVICE int64_t lines_per_row(int64_t row_bytes) {
    return (row_bytes - 1) / LINE_BYTES + 1 + (row_bytes % LINE_BYTES && LINE_BYTES % row_bytes);
}

/* Returns what to copy for an item of FETCH_ROWS. The span may be empty. */
HOST_DEVICE CopySpan row_span(const CacheTask *task, int64_t item) {
    CopySpan span = {0, 0, 0};
    int64_t row_bytes = task->row_bytes, lines = lines_per_row(row_bytes), index = item / lines;
    const char *ids = POINTER(task->ids);
    int64_t row = task->width == 8 ? ((const int64_t *)ids)[index] : ((const int32_t *)ids)[index];
    if (row < 0) row += task->limit;
    if (row < 0 || row >= task->limit) return *POINTER(task->missing) = 1, span;

    int64_t first = row * row_bytes, line = first / LINE_BYTES + (item - index * lines);
    int64_t start = line * LINE_BYTES, end = start + LINE_BYTES;
    if (start < first) start = first;
    if (end > first + row_bytes) end = first + row_bytes;
    if (start >= end) return span;
    Location found = find_line(task, task->base + line);
    if (!found.tag) return *POINTER(task->missing) = 1, span;
    record_use(task, found.tag);
    span.to = task->out + index * row_bytes + (start - first);
    span.from = found.frame + start % LINE_BYTES;
    span.bytes = end - start;
    return span;
}

HOST_DEVICE void deliver_piece(const CacheTask *task, int64_t item, ThreadGroup group) {
    int64_t offset = table_at(task->pieces, 0, item), run = upper_bound(task->runs, 0, offset) - 1;
    uint64_t from = table_at(task->runs, 1, run) + offset - table_at(task->runs, 0, run);
    copy_bytes(table_at(task->pieces, 1, item), from, table_at(task->pieces, 2, item), group);
}

/* Runs an item of CLAIM, FILL or FORGET. */
HOST_DEVICE void run_line_item(const CacheTask *task, int64_t item, ThreadGroup group) {
    int64_t run = upper_bound(task->runs, 2, item * LINE_BYTES);
    int64_t within = item * LINE_BYTES - (run ? table_at(task->runs, 2, run - 1) : 0);
    int64_t key = task->base + (table_at(task->runs, 0, run) + within) / LINE_BYTES;
    if (task->kind == CLAIM) return claim(task, key);
    Location found = find_line(task, key);
    if (found.tag && task->kind == FORGET) *found.tag = EMPTY;
    else if (found.tag)
        copy_bytes(found.frame, table_at(task->runs, 1, run) + within, LINE_BYTES, group);
}

HOST_DEVICE void swap_bytes(char *number, unsigned width) {
    for (unsigned low = 0, high = width - 1; low < high; low++, high--) {
        char byte = number[low];
        number[low] = number[high], number[high] = byte;
    }
}

HOST_DEVICE void run_item(const CacheTask *task, int64_t item, ThreadGroup group) {
    switch (task->kind) {
    case FETCH_ROWS: {
        CopySpan span = row_span(task, item);
        if (span.bytes) copy_bytes(span.to, span.from, span.bytes, group);
        break;
    }
    case FETCH: {
        Table pieces = task->pieces;
        bool found = fetch_piece(task, table_at(pieces, 0, item), table_at(pieces, 1, item),
                                 table_at(pieces, 2, item), group);
        if (!group.index) POINTER(task->missing)[item] = !found;
        break;
    }
    case DELIVER: deliver_piece(task, item, group); break;
    case SWEEP: {
        Tag *tag = set_at(task, 0) + item;
        if (*tag && (uint64_t)(key_of(*tag) - task->base) < (uint64_t)task->limit) *tag = EMPTY;
        break;
    }
    case VACATE:
        if (task->lent >> item % WAYS & 1) set_at(task, 0)[item] = EMPTY;
        break;
    case CLEAR:
        set_at(task, 0)[item] = EMPTY;
        ((uint32_t *)POINTER(task->ghosts))[item] = 0;
        break;
    case SWAP: swap_bytes(POINTER(task->out) + item * task->width, task->width); break;
    default: run_line_item(task, item, group);
    }
}
