/* As much of io_uring as one thread needs to run a list of reads or writes to their end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Ring Ring;

/* An op of a COMMAND_RING is a driver's own command: `memory` holds that, and `offset` its number. */
typedef enum { NO_RING, PLAIN_RING, COMMAND_RING } RingKind;
enum { RING_COMMAND_BYTES = 72 };

typedef struct {
    int fd;
    bool write;
    char *memory;
    uint32_t bytes; /* 0 skips it */
    uint64_t offset;
    int result; /* a count or a negated errno; left as it was if the kernel would not take it */
} RingOp;

/* NULL, with errno set, where io_uring is refused. */
Ring *ring_open(RingKind);
void ring_close(Ring *);
/* Returns only when the kernel has let go of every op's memory. */
void ring_run(Ring *, RingOp *, size_t count);
