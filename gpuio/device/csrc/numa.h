/* Calls mbind without depending on libnuma. */
#pragma once

#include <errno.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NODE_PREFERRED = 1, NODE_ONLY = 2, MAX_NODES = 1024 };

/* Sets the node from which the range's untouched pages will be allocated. Returns an errno. */
static inline int set_numa_policy(void *memory, size_t bytes, int node, int policy) {
    enum { BITS = 8 * sizeof(long) };
    unsigned long nodes[MAX_NODES / BITS] = {0};
    if (node < 0 || node >= MAX_NODES) return EINVAL;
    nodes[node / BITS] = 1UL << node % BITS;
    return syscall(SYS_mbind, memory, bytes, policy, nodes, MAX_NODES + 1, 0) ? errno : 0;
}
