/* io_uring by its raw system calls, so that gpuio does not depend on liburing. */
#define _GNU_SOURCE
#include "uring.h"

#include <errno.h>
#include <linux/io_uring.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "threads.h"

enum { RING_DEPTH = 128 };

/* These came with Linux 5.19, which is newer than the headers of some supported systems. */
enum { SETUP_SQE128 = 1 << 10, SETUP_CQE32 = 1 << 11, OP_URING_CMD = 46, COMMAND_OFFSET = 48 };

struct Ring {
    int fd;
    /* This is 2 in a COMMAND_RING, whose entries and results have twice the size, and otherwise
     * 1. */
    size_t width;
    struct io_uring_params layout;
    char *queues;
    size_t queue_bytes;
    struct io_uring_sqe *entries;
};

/* Return a word of the queues that the kernel shares, by its offset in `layout`. */
static atomic_uint *field(Ring *ring, uint32_t offset) {
    return (atomic_uint *)(ring->queues + offset);
}

static void *map_shared(Ring *ring, size_t bytes, off_t what) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, ring->fd, what);
    return memory == MAP_FAILED ? NULL : memory;
}

Ring *ring_open(RingKind kind) {
    Ring *ring = calloc(1, sizeof *ring);
    if (!ring) return NULL;
    struct io_uring_params *layout = &ring->layout;
    ring->width = kind == COMMAND_RING ? 2 : 1;
    layout->flags = kind == COMMAND_RING ? SETUP_SQE128 | SETUP_CQE32 : 0;
    ring->fd = syscall(SYS_io_uring_setup, RING_DEPTH, layout);
    /* This feature came with the plain read and write operations, in Linux 5.6. */
    if (ring->fd >= 0 && !(layout->features & IORING_FEAT_RW_CUR_POS)) {
        errno = ENOSYS;
    } else if (ring->fd >= 0) {
        size_t result_bytes = layout->cq_entries * ring->width * sizeof(struct io_uring_cqe);
        ring->queue_bytes = MAX(layout->sq_off.array + RING_DEPTH * sizeof(uint32_t),
                                layout->cq_off.cqes + result_bytes);
        ring->queues = map_shared(ring, ring->queue_bytes, IORING_OFF_SQ_RING);
        ring->entries =
            map_shared(ring, RING_DEPTH * ring->width * sizeof *ring->entries, IORING_OFF_SQES);
    }
    if (!ring->queues || !ring->entries) {
        int cause = errno;
        ring_close(ring);
        errno = cause;
        return NULL;
    }
    for (unsigned i = 0; i < RING_DEPTH; i++) field(ring, layout->sq_off.array)[i] = i;
    return ring;
}

void ring_close(Ring *ring) {
    if (!ring) return;
    if (ring->queues) munmap(ring->queues, ring->queue_bytes);
    if (ring->entries) munmap(ring->entries, RING_DEPTH * ring->width * sizeof *ring->entries);
    if (ring->fd >= 0) close(ring->fd);
    free(ring);
}

/* Store the results that have arrived in their ops, and return how many there were. */
static unsigned reap(Ring *ring, RingOp *ops) {
    struct io_uring_cqe *results = (void *)(ring->queues + ring->layout.cq_off.cqes);
    atomic_uint *head = field(ring, ring->layout.cq_off.head);
    unsigned first = *head, end = *field(ring, ring->layout.cq_off.tail);
    for (unsigned i = first; i != end; i++) {
        struct io_uring_cqe *result = &results[i % ring->layout.cq_entries * ring->width];
        ops[result->user_data].result = result->res;
    }
    *head = end;
    return end - first;
}

static void prepare_entry(Ring *ring, unsigned index, const RingOp *op, size_t number) {
    struct io_uring_sqe *entry = &ring->entries[index * ring->width];
    *entry = (struct io_uring_sqe){.fd = op->fd, .off = op->offset, .user_data = number};
    if (ring->width > 1) {
        entry->opcode = OP_URING_CMD;
        memcpy((char *)entry + COMMAND_OFFSET, op->memory, RING_COMMAND_BYTES);
    } else {
        entry->opcode = op->write ? IORING_OP_WRITE : IORING_OP_READ;
        entry->addr = (uintptr_t)op->memory;
        entry->len = op->bytes;
    }
}

void ring_run(Ring *ring, RingOp *ops, size_t count) {
    atomic_uint *head = field(ring, ring->layout.sq_off.head);
    atomic_uint *tail = field(ring, ring->layout.sq_off.tail);
    size_t next = 0;
    for (unsigned in_flight = 0; next < count || in_flight; in_flight -= reap(ring, ops)) {
        for (; next < count && in_flight < RING_DEPTH; next++) {
            RingOp *op = &ops[next];
            if (!op->bytes) continue;
            prepare_entry(ring, *tail % RING_DEPTH, op, next);
            ++*tail;
            in_flight++;
        }
        if (in_flight &&
            syscall(SYS_io_uring_enter, ring->fd, *tail - *head, 1, IORING_ENTER_GETEVENTS, NULL,
                    0) < 0 &&
            errno != EINTR) {
            /* Take back the entries that the kernel has not accepted, and wait for those that it
             * has. */
            in_flight -= *tail - *head;
            *tail = *head;
            next = count;
            if (in_flight) sleep_ns(100000);
        }
    }
}
