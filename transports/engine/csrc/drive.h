/* A raw drive: sectors with no file system on them. sector_io.c turns any range of bytes into
 * whole sectors, and a driver moves those. A driver may live in another extension, as SPDK's
 * does. It then comes in a capsule named DRIVER_CAPSULE. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "uring.h"

#define DRIVER_CAPSULE "gpuio.transports.engine.driver"

enum { MAX_COMMANDS = 128 };

/* One read or write. Its offset, size and memory are all aligned to the sector. */
typedef struct {
    char *memory;
    uint64_t offset;
    uint32_t bytes;
} Command;

typedef struct Drive Drive;

typedef struct Driver {
    /* Do up to MAX_COMMANDS commands in any order. Return 0 or an errno, and only once none of
     * their memory is in use. Several workers call this at once. The ring is NULL where io_uring
     * is refused. */
    int (*run)(const Drive *, Ring *, bool write, const Command *, size_t count);
    /* `run` is given a ring of this kind. */
    RingKind ring;
} Driver;

struct Drive {
    Driver *driver;
    uint64_t identity; /* This is the same whichever driver reaches the sectors. */
    /* `command_bytes` is the most that one command may move, and `nsid` the NVMe namespace. */
    uint32_t sector_bytes, command_bytes, nsid;
    int fd;
};

extern Driver block_driver, passthrough_driver;

/* Return the errno for an NVMe completion's status type and code. A medium error is ENODATA, as
 * it is from the kernel. */
static inline int errno_of_nvme(unsigned status) {
    switch (status &= 0x7ff) {
    case 0x000: return 0;
    case 0x00b: return ENODEV; /* no such namespace */
    case 0x020:
    case 0x182: return EROFS;
    case 0x081: return ENOSPC;
    case 0x083: return EBUSY; /* another host has reserved it */
    case 0x286: return EACCES;
    default: return status >> 8 == 2 ? ENODATA : EIO;
    }
}
