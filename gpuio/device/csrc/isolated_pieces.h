#pragma once

#include "line_cache.h"

/* A table has at most this many columns. */
enum { MAX_TABLE_PIECES = 1 << 16 };

/* Splits pieces of whole lines into two tables, which it writes to `out` one after the other. The
 * first has most of the pieces that have no other within `gap_bytes`, and the second has the rest.
 * Returns the first table's count, or -1 if there is no memory. */
int64_t split_isolated(Table pieces, int64_t gap_bytes, int64_t *out);
