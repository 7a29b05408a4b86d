/* The driver for block devices. Their descriptors have O_DIRECT. */
#define _GNU_SOURCE
#include <unistd.h>

#include "drive.h"

/* Do whatever the ring has left undone of an op, by plain calls. Return 0 or an errno. */
static int finish(RingOp *op) {
    if (op->result < 0 && op->result != -EAGAIN && op->result != -EINTR) return -op->result;
    for (size_t done = op->result < 0 ? 0 : op->result; done < op->bytes;) {
        ssize_t moved = op->write
                            ? pwrite(op->fd, op->memory + done, op->bytes - done, op->offset + done)
                            : pread(op->fd, op->memory + done, op->bytes - done, op->offset + done);
        if (moved > 0) done += moved;
        else if (!moved) return ENODEV; /* The device has shrunk, or is gone. */
        else if (errno != EINTR) return errno;
    }
    return 0;
}

static int run(const Drive *drive, Ring *ring, bool write, const Command *commands, size_t count) {
    RingOp ops[MAX_COMMANDS];
    for (size_t i = 0; i < count; i++)
        ops[i] = (RingOp){.fd = drive->fd,
                          .write = write,
                          .memory = commands[i].memory,
                          .bytes = commands[i].bytes,
                          .offset = commands[i].offset,
                          .result = -EAGAIN};
    if (ring) ring_run(ring, ops, count);
    int status = 0;
    for (size_t i = 0; i < count && !status; i++) status = finish(&ops[i]);
    return status;
}

Driver block_driver = {run, PLAIN_RING};
