/* A batch on a raw drive. Its pieces are one job's, so they succeed or fail together, and each lies
 * in memory as it does in its sectors, with room for the rest of those.
 *
 * A read takes only the sectors that it touches, so it never meets a neighbour's bad one. A write
 * reads each sector that it covers in part, changes that and writes it back. Meanwhile it holds all
 * its sectors: a whole one that was written in between would be undone too. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "hold.h"

/* Commands go to the driver as this fills. After a failure, none does. */
typedef struct {
    const Drive *drive;
    Ring *ring;
    int status;
    size_t count;
    Command commands[MAX_COMMANDS];
} Line;

/* The bytes that a write has for part of a sector. */
typedef struct {
    uint64_t sector;
    const char *memory;
    uint32_t at, bytes;
} Patch;

static void send(Line *line, bool write) {
    if (line->count && !line->status)
        line->status = line->drive->driver->run(line->drive, line->ring, write, line->commands, line->count);
    line->count = 0;
}

static void add(Line *line, bool write, char *memory, uint64_t start, uint64_t end) {
    for (uint32_t bytes; start < end; start += bytes, memory += bytes) {
        bytes = MIN(end - start, line->drive->command_bytes);
        line->commands[line->count++] = (Command){memory, start, bytes};
        if (line->count == MAX_COMMANDS) send(line, write);
    }
}

static Span touched(const Piece *piece, uint64_t sector) {
    if (!piece->done) return (Span){0, 0};
    return (Span){piece->offset / sector * sector, roundup(piece->offset + piece->done, sector)};
}

static void read_pieces(Line *line, Batch *batch) {
    FOR_EACH_PIECE(piece, batch) {
        Span span = touched(piece, line->drive->sector_bytes);
        if (piece->done) add(line, false, piece->memory - (piece->offset - span.start), span.start, span.end);
    }
    send(line, false);
}

/* Writes the sectors that the pieces cover, and gives the count of the patches that are left. */
static size_t write_whole_sectors(Line *line, Batch *batch, Patch *patches) {
    const uint64_t sector = line->drive->sector_bytes;
    Patch *next = patches;
    FOR_EACH_PIECE(piece, batch) {
        uint64_t start = piece->offset, end = start + piece->done;
        uint64_t first = MIN(roundup(start, sector), end), last = MAX(end / sector * sector, first);
        if (start < first) *next++ = (Patch){start / sector, piece->memory, start % sector, first - start};
        add(line, true, piece->memory + (first - start), first, last);
        if (last < end) *next++ = (Patch){last / sector, piece->memory + (last - start), 0, end - last};
    }
    send(line, true);
    return next - patches;
}

static int by_sector(const void *left, const void *right) {
    uint64_t a = ((const Patch *)left)->sector, b = ((const Patch *)right)->sector;
    return (a > b) - (a < b);
}

static bool opens_a_sector(const Patch *patches, size_t i) {
    return !i || patches[i].sector != patches[i - 1].sector;
}

static void move_patched(Line *line, bool write, const Patch *patches, size_t count, char *copies) {
    const uint64_t sector = line->drive->sector_bytes;
    for (size_t i = 0; i < count; i++)
        if (opens_a_sector(patches, i))
            add(line, write, copies + i * sector, patches[i].sector * sector, (patches[i].sector + 1) * sector);
    send(line, write);
}

static void write_patches(Line *line, Patch *patches, size_t count) {
    const size_t sector = line->drive->sector_bytes;
    char *copies = aligned_alloc(BLOCK, roundup(count * sector, BLOCK)), *copy = copies;
    if (!copies) {
        line->status = ENOMEM;
        return;
    }
    qsort(patches, count, sizeof *patches, by_sector);
    move_patched(line, false, patches, count, copies);
    for (size_t i = 0; i < count; i++) {
        if (opens_a_sector(patches, i)) copy = copies + i * sector;
        memcpy(copy + patches[i].at, patches[i].memory, patches[i].bytes);
    }
    move_patched(line, true, patches, count, copies);
    free(copies);
}

static void write_pieces(Line *line, Batch *batch) {
    Span spans[MAX_PIECES];
    Patch patches[2 * MAX_PIECES];
    Hold hold = {.drive = line->drive->identity, .spans = spans};
    FOR_EACH_PIECE(piece, batch) spans[hold.count++] = touched(piece, line->drive->sector_bytes);
    hold_take(&hold);
    size_t count = write_whole_sectors(line, batch, patches);
    if (count) write_patches(line, patches, count);
    hold_release(&hold);
}

void sectors_transfer(Worker *worker, Batch *batch) {
    const Drive *drive = &batch->pieces[0].job->file->drive;
    Line line = {.drive = drive, .ring = worker_ring(worker, batch, drive->driver->ring)};
    FOR_EACH_PIECE(piece, batch) piece->done = file_holds(piece);
    (batch->write ? write_pieces : read_pieces)(&line, batch);
    FOR_EACH_PIECE(piece, batch)
        if ((piece->status = line.status)) piece->done = 0;
}
