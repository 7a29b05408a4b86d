/* Reads a file *in place*: pins its cached pages where they lie, so that the GPU's copy engine
 * reads the page cache and no CPU copies the bytes. Nothing here touches the mapping, so a
 * truncation cannot raise SIGBUS. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/mman.h>

#include "engine.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

static bool pin(Batch *batch, PinnedRange *range, char *map) {
    Piece *piece = &batch->pieces[0];
    madvise(map, range->bytes, MADV_POPULATE_READ);
    if (device->pin_in_place(batch->staging, map, range->bytes, &range->slot)) return false;
    /* The last page reads as zeros past the end of the file, so the piece must lie within it. */
    if (file_size(piece->job->file) >= piece->offset + piece->bytes) return true;
    device->release(range->slot);
    return false;
}

bool pagecache_dma_start(Batch *batch) {
    Piece *piece = &batch->pieces[0];
    File *file = piece->job->file;
    if (!file_is_cached(file, piece->offset, piece->bytes)) return false;

    PinnedRange *range = malloc(sizeof *range);
    if (!range) return false;
    uint32_t padding = piece->offset % getpagesize();
    range->bytes = roundup(padding + piece->bytes, getpagesize());
    char *map = mmap(NULL, range->bytes, PROT_READ, MAP_SHARED, file->fd, piece->offset - padding);
    if (map == MAP_FAILED || !pin(batch, range, map)) {
        if (map != MAP_FAILED) munmap(map, range->bytes);
        free(range);
        return false;
    }

    batch->range = range;
    batch->slot = range->slot;
    batch->flags = READ_IN_PLACE;
    batch->slot->copies[0] = (Copy){piece->address, padding, piece->bytes};
    piece->status = device->start(batch->slot, 1, true, false);
    batch->copying = !piece->status;
    piece->done = piece->status ? 0 : piece->bytes;
    return true;
}

void pinned_range_release(PinnedRange *range) {
    char *map = range->slot->data;
    device->release(range->slot);
    munmap(map, range->bytes);
    free(range);
}
