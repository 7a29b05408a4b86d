/* Moves a batch on a raw drive. Its pieces belong to one job, so they succeed or fail together.
 * Each piece is aligned in memory as it is in its sectors, with room for the rest of those
 * sectors.
 *
 * A read takes only the sectors that it touches, so it never meets a neighbour's bad sector. A
 * write reads each sector that it covers in part, patches it, and writes it back. That would
 * undo any write to the sector in between, even a whole one, so every write locks all of its
 * sectors. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "range_lock.h"

/* Commands for the driver, which gets them whenever the list is full. After a failure it gets no
 * more. */
typedef struct {
    const Drive *drive;
    Ring *ring;
    int status;
    size_t count;
    Command commands[MAX_COMMANDS];
} CommandList;

/* The bytes that a write has for a part of one sector. They belong `at` this offset in the
 * sector. */
typedef struct {
    uint64_t sector;
    const char *memory;
    uint32_t at, bytes;
} Patch;

static void flush_commands(CommandList *list, bool write) {
    if (list->count && !list->status)
        list->status =
            list->drive->driver->run(list->drive, list->ring, write, list->commands, list->count);
    list->count = 0;
}

/* Add the commands for the drive's bytes from `start` to `end`, which are whole sectors. */
static void add_commands(CommandList *list, bool write, char *memory, uint64_t start,
                         uint64_t end) {
    for (uint32_t bytes; start < end; start += bytes, memory += bytes) {
        bytes = MIN(end - start, list->drive->command_bytes);
        list->commands[list->count++] = (Command){memory, start, bytes};
        if (list->count == MAX_COMMANDS) flush_commands(list, write);
    }
}

/* Return the range of the whole sectors that a piece touches. */
static ByteRange touched_sectors(const Piece *piece, uint64_t sector) {
    if (!piece->done) return (ByteRange){0, 0};
    return (ByteRange){piece->offset / sector * sector,
                       roundup(piece->offset + piece->done, sector)};
}

static void read_pieces(CommandList *list, Batch *batch) {
    FOR_EACH_PIECE(piece, batch) {
        ByteRange range = touched_sectors(piece, list->drive->sector_bytes);
        if (piece->done)
            add_commands(list, false, piece->memory - (piece->offset - range.start), range.start,
                         range.end);
    }
    flush_commands(list, false);
}

/* Write the sectors that the pieces cover whole. Put the rest in `patches`, and return their
 * count. */
static size_t write_whole_sectors(CommandList *list, Batch *batch, Patch *patches) {
    const uint64_t sector = list->drive->sector_bytes;
    Patch *next = patches;
    FOR_EACH_PIECE(piece, batch) {
        uint64_t start = piece->offset, end = start + piece->done;
        uint64_t first = MIN(roundup(start, sector), end), last = MAX(end / sector * sector, first);
        if (start < first)
            *next++ = (Patch){start / sector, piece->memory, start % sector, first - start};
        add_commands(list, true, piece->memory + (first - start), first, last);
        if (last < end)
            *next++ = (Patch){last / sector, piece->memory + (last - start), 0, end - last};
    }
    flush_commands(list, true);
    return next - patches;
}

static int by_sector(const void *left, const void *right) {
    uint64_t a = ((const Patch *)left)->sector, b = ((const Patch *)right)->sector;
    return (a > b) - (a < b);
}

static bool is_first_in_sector(const Patch *patches, size_t i) {
    return !i || patches[i].sector != patches[i - 1].sector;
}

/* Read or write each patched sector once. Its place in `copies` is that of its first patch. */
static void move_patched_sectors(CommandList *list, bool write, const Patch *patches, size_t count,
                                 char *copies) {
    const uint64_t sector = list->drive->sector_bytes;
    for (size_t i = 0; i < count; i++)
        if (is_first_in_sector(patches, i))
            add_commands(list, write, copies + i * sector, patches[i].sector * sector,
                         (patches[i].sector + 1) * sector);
    flush_commands(list, write);
}

static void write_patches(CommandList *list, Patch *patches, size_t count) {
    const size_t sector = list->drive->sector_bytes;
    char *copies = aligned_alloc(BLOCK_BYTES, roundup(count * sector, BLOCK_BYTES)), *copy = copies;
    if (!copies) {
        list->status = ENOMEM;
        return;
    }
    qsort(patches, count, sizeof *patches, by_sector);
    move_patched_sectors(list, false, patches, count, copies);
    for (size_t i = 0; i < count; i++) {
        if (is_first_in_sector(patches, i)) copy = copies + i * sector;
        memcpy(copy + patches[i].at, patches[i].memory, patches[i].bytes);
    }
    move_patched_sectors(list, true, patches, count, copies);
    free(copies);
}

static void write_pieces(CommandList *list, Batch *batch) {
    ByteRange ranges[MAX_BATCH_PIECES];
    Patch patches[2 * MAX_BATCH_PIECES];
    RangeLock lock = {.drive = list->drive->identity, .ranges = ranges};
    FOR_EACH_PIECE(piece, batch)
        ranges[lock.count++] = touched_sectors(piece, list->drive->sector_bytes);
    range_lock_acquire(&lock);
    size_t count = write_whole_sectors(list, batch, patches);
    if (count) write_patches(list, patches, count);
    range_lock_release(&lock);
}

void sector_transfer(Worker *worker, Batch *batch) {
    const Drive *drive = &batch->pieces[0].job->file->drive;
    CommandList list = {.drive = drive, .ring = worker_ring(worker, batch, drive->driver->ring)};
    FOR_EACH_PIECE(piece, batch) piece->done = piece_bytes_in_bounds(piece);
    (batch->write ? write_pieces : read_pieces)(&list, batch);
    FOR_EACH_PIECE(piece, batch)
        if ((piece->status = list.status)) piece->done = 0;
}
