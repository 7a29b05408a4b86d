/* As much of io_uring as one thread needs to run a list of reads or writes to their end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Ring Ring;

/* An op of a COMMAND_RING is a driver's own command. Its `memory` holds the command, and its
 * `offset` is the command's number. */
typedef enum { NO_RING, PLAIN_RING, COMMAND_RING } RingKind;
enum { RING_COMMAND_BYTES = 72 };

typedef struct {
    int fd;
    bool write;
    char *memory;
    uint32_t bytes; /* An op of 0 bytes is skipped. */
    uint64_t offset;
    /* The result is a count or a negated errno. It is left as it was if the kernel does not
     * accept the op. */
    int result;
} RingOp;

/* Return a new ring. Where io_uring is refused, return NULL and set errno. */
Ring *ring_open(RingKind);
/* Free a ring, which may be NULL. */
void ring_close(Ring *);
/* Run the ops in any order. Return only when the kernel no longer uses any op's memory. */
void ring_run(Ring *, RingOp *, size_t count);
