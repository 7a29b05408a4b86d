/* Pins cached pages where they lie, so that the copy engine reads the page cache and no CPU
 * copies it. We never touch the mapping, so a truncation cannot raise SIGBUS. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/mman.h>

#include "engine.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

static bool pin(Batch *batch, Window *window, char *map) {
    Piece *piece = &batch->pieces[0];
    madvise(map, window->bytes, MADV_POPULATE_READ);
    if (device->borrow(batch->staging, map, window->bytes, &window->slot)) return false;
    /* Past the end of the file, its last page reads as zeros. */
    if (file_size(piece->job->file) >= piece->offset + piece->bytes) return true;
    device->release(window->slot);
    return false;
}

bool in_place_start(Batch *batch) {
    Piece *piece = &batch->pieces[0];
    File *file = piece->job->file;
    if (!file_is_cached(file, piece->offset, piece->bytes)) return false;

    Window *window = malloc(sizeof *window);
    if (!window) return false;
    uint32_t lead = piece->offset % getpagesize();
    window->bytes = roundup(lead + piece->bytes, getpagesize());
    char *map = mmap(NULL, window->bytes, PROT_READ, MAP_SHARED, file->fd, piece->offset - lead);
    if (map == MAP_FAILED || !pin(batch, window, map)) {
        if (map != MAP_FAILED) munmap(map, window->bytes);
        free(window);
        return false;
    }

    batch->window = window;
    batch->slot = window->slot;
    batch->notes = WENT_IN_PLACE;
    batch->slot->copies[0] = (Copy){piece->address, lead, piece->bytes};
    piece->status = device->start(batch->slot, 1, true, false);
    batch->copying = !piece->status;
    piece->done = piece->status ? 0 : piece->bytes;
    return true;
}

void in_place_release(Window *window) {
    char *map = window->slot->data;
    device->release(window->slot);
    munmap(map, window->bytes);
    free(window);
}
