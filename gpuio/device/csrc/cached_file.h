/* Lets one extension module read a file that another has found: see `Transport.try_find`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CACHED_FILE_CAPSULE "gpuio.transports.CachedFile"

/* The capsule's memory begins with this. Any threads may use it at once, without the GIL. */
typedef struct CachedFile {
    /* Read from the page cache. Return false if that would have to wait, or if the file no longer
     * has the revision with which it was found. The memory may then hold any bytes. */
    bool (*read)(const struct CachedFile *, void *memory, size_t nbytes, uint64_t offset);
} CachedFile;
