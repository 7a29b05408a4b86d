/* Locks ranges of a drive, which keeps the writers in all of the process's contexts off each
 * other's sectors. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t start, end;
} ByteRange;

/* The caller sets all but `next`, and keeps the lock in place until it has released it. */
typedef struct RangeLock {
    struct RangeLock *next;
    /* This is the `Drive.identity`. */
    uint64_t drive;
    ByteRange *ranges;
    size_t count;
} RangeLock;

/* Wait until every earlier lock that overlaps this one has been released. This sorts the ranges. */
void range_lock_acquire(RangeLock *);
void range_lock_release(RangeLock *);
