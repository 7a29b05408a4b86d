/* The table in which the host tells the copy kernel what to copy. It lies in pinned memory that
 * both can reach. copy_kernel.ptx is compiled from these layouts: run `make ptx` after any change
 * to them. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
typedef volatile uint64_t Ticket;
#else
typedef _Atomic uint64_t Ticket;
#endif

enum { MAX_COPIES = 512, COPY_THREADS = 256 };

/* One copy of `bytes`, between `address` on the GPU and the offset `at` in the slot. A bare slot
 * has no memory and starts at 0, so there `at` is an address too. */
typedef struct {
    uint64_t address, at;
    uint32_t bytes;
} Copy;

typedef struct {
    /* The host can revoke a launch that has a ticket, which is a unique number other than 0. Each
     * block writes the ticket to `started`, and then copies only if `valid` still holds it. To
     * revoke, the host clears `valid` and then reads `started`. So either the host sees that the
     * kernel has begun, or no block of it will ever copy. */
    Ticket valid, started;
    Copy copies[MAX_COPIES];
} CopyTable;
