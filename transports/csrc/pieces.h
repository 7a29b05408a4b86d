/* Builds and checks the table of pieces of a `read_many` or a `write_many`. Nothing here needs the
 * GIL, and the time of each function is in proportion to the pieces or the columns. */
#pragma once

#include "plan.h"

/* A request has a piece for each layer and column. A column is the same row of every layer. */
typedef struct {
    const Layer *layers;
    int64_t layer_count, column_count;
    /* If this is set, the table has the pieces column by column, and otherwise layer by layer. */
    bool by_column;
} PieceGrid;

/* With a list of sources, each source has a *window* of offsets, whose start is the *base* that is
 * added to its own offsets. Otherwise there is one window, and every base is 0. */
typedef struct {
    int64_t size;
    int64_t layer_step, column_step; /* These are the distances from one base to the next. */
} Windows;

/* An array of int64 with any alignment, and with an element for each layer and column. Either
 * stride is 0 if the array is broadcast along that axis. */
typedef struct {
    const char *data;
    int64_t layer_stride, column_stride;
} Matrix;

/* Returns the size of all the pieces, or -1 if that is absurdly large. */
int64_t total_bytes(const PieceGrid *);

void find_extremes(const PieceGrid *, Matrix, int64_t *least, int64_t *greatest);

/* Writes each offset plus its base to `out`, in the table's order. Returns the offset at which the
 * furthest piece ends, or -1 if a piece lies outside its window. */
int64_t copy_offsets(const PieceGrid *, Matrix offsets, Windows, int64_t *out);

/* Offsets are *sums* if each is a *term* of its layer plus a term of its column, as when every
 * block of a file has the same layout. The terms are stored with those of the layers first.
 *
 * This finds the terms of the offsets plus their bases, which must not differ between layers. It
 * returns as `copy_offsets` does, and also -1 if the offsets are not sums. */
int64_t find_terms(const PieceGrid *, Matrix offsets, Windows, int64_t *terms);

/* Writes what `copy_offsets` would have. */
void fill_sums(const PieceGrid *, const int64_t *terms, int64_t *out);

/* Copies the numbers of the rows, and returns whether each is from 0 to `length` - 1. */
bool copy_rows(Matrix rows, int64_t count, int64_t length, int64_t *out);

/* Writes each piece's address, and the position at which it ends. `rows` has the row of each
 * column, or is NULL for 0, 1, 2 and so on. */
void fill_addresses(const PieceGrid *, const int64_t *rows, int64_t *addresses, int64_t *ends);

/* These return true if no two pieces overlap: the first two in the file, and the last in memory.
 * They settle the usual cases without a sort. False means only that a sort must decide. */
bool are_apart_in_file(const PieceGrid *, const int64_t *offsets);
bool are_sums_apart(const PieceGrid *, const int64_t *terms);
bool are_apart_in_memory(const PieceGrid *, const int64_t *rows);
