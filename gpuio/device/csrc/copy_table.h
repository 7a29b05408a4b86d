/* What the host tells the copy kernel, in pinned memory that both can reach. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
typedef volatile uint64_t Ticket;
#else
typedef _Atomic uint64_t Ticket;
#endif

enum { MAX_COPIES = 512, COPY_THREADS = 256 };

/* `bytes` at `address` on the GPU correspond to those `at` this offset in the slot. A bare slot starts
 * at 0, so that `at` is an address too. */
typedef struct {
    uint64_t address, at;
    uint32_t bytes;
} Copy;

typedef struct {
    /* A launch with a ticket can be revoked. Each block writes `started` and then reads `valid`;
     * the host clears `valid` and then reads `started`. So either the host sees that the kernel
     * has begun, or no block of it will ever copy. */
    Ticket valid, started;
    Copy copies[MAX_COPIES];
} CopyTable;
