/* Builds the table of pieces. overlap.c has the rest of pieces.h. */
#include "pieces.h"

#include <string.h>
#include <sys/param.h>

/* Columns are transposed this many at a time, so that both sides stay in the CPU's cache. */
enum { BLOCK_COLUMNS = 32 };

static inline uint64_t element(Matrix matrix, int64_t layer, int64_t column) {
    uint64_t value;
    memcpy(&value, matrix.data + layer * matrix.layer_stride + column * matrix.column_stride,
           sizeof value);
    return value;
}

static bool fits(Windows windows, uint64_t offset, uint64_t nbytes) {
    return offset < (uint64_t)windows.size && nbytes <= windows.size - offset;
}

int64_t total_bytes(const PieceGrid *grid) {
    int64_t nbytes = 0;
    bool overflows = false;
    for (int64_t i = 0; i < grid->layer_count; i++)
        overflows |= __builtin_add_overflow(nbytes, grid->layers[i].row_bytes, &nbytes);
    return overflows || __builtin_mul_overflow(nbytes, grid->column_count, &nbytes) ? -1 : nbytes;
}

void find_extremes(const PieceGrid *grid, Matrix matrix, int64_t *least, int64_t *greatest) {
    *least = INT64_MAX, *greatest = INT64_MIN;
    for (int64_t layer = 0; layer < grid->layer_count; layer++)
        for (int64_t column = 0; column < grid->column_count; column++) {
            const int64_t value = element(matrix, grid->layers[layer].number, column);
            *least = MIN(*least, value), *greatest = MAX(*greatest, value);
        }
}

int64_t copy_offsets(const PieceGrid *grid, Matrix offsets, Windows windows,
                     int64_t *restrict out) {
    const int64_t layers = grid->layer_count, columns = grid->column_count;
    const int64_t block = grid->by_column ? BLOCK_COLUMNS : columns;
    const int64_t layer_step = grid->by_column ? 1 : columns;
    const int64_t column_step = grid->by_column ? layers : 1;
    uint64_t end = 0;
    for (int64_t first = 0; first < columns; first += block) {
        const int64_t last = MIN(first + block, columns);
        for (int64_t layer = 0; layer < layers; layer++) {
            const int64_t number = grid->layers[layer].number;
            const int64_t row_bytes = grid->layers[layer].row_bytes;
            uint64_t base = number * windows.layer_step + first * windows.column_step;
            uint64_t greatest = 0, furthest = 0; /* A negative offset is a very great one here. */
            for (int64_t column = first; column < last; column++, base += windows.column_step) {
                const uint64_t given = element(offsets, number, column);
                out[layer * layer_step + column * column_step] = given + base;
                greatest = MAX(greatest, given);
                furthest = MAX(furthest, given + base);
            }
            if (!fits(windows, greatest, row_bytes)) return -1;
            end = MAX(end, furthest + row_bytes);
        }
    }
    return end;
}

/* Returns whether a layer's offsets all exceed those of `model` by the same amount. */
static bool is_parallel(Matrix offsets, int64_t layer, const int64_t *model, int64_t columns) {
    typedef uint64_t Pair __attribute__((vector_size(16), aligned(1), may_alias));
    const uint64_t distance = element(offsets, layer, 0) - model[0];
    const char *first = offsets.data + layer * offsets.layer_stride;
    Pair differences = {0};
    int64_t column = 0;
    for (; offsets.column_stride == sizeof *model && column + 2 <= columns; column += 2)
        differences |= ((Pair *)first)[column / 2] - ((Pair *)model)[column / 2] - distance;
    for (; offsets.column_stride && column < columns; column++)
        differences[0] |= element(offsets, layer, column) - model[column] - distance;
    return !(differences[0] | differences[1]);
}

int64_t find_terms(const PieceGrid *grid, Matrix offsets, Windows windows, int64_t *terms) {
    const int64_t layers = grid->layer_count, columns = grid->column_count;
    int64_t *of_columns = terms + layers, least = INT64_MAX, greatest = 0, end = 0;
    for (int64_t column = 0; column < columns; column++) {
        of_columns[column] = element(offsets, grid->layers->number, column);
        least = MIN(least, of_columns[column]);
    }
    if (least < 0) return -1;
    /* From here on no term is negative, and a layer's is its least offset. */
    for (int64_t column = 0; column < columns; column++) of_columns[column] -= least;
    for (int64_t i = 0; i < layers; i++) {
        const Layer *layer = &grid->layers[i];
        terms[i] = element(offsets, layer->number, 0) - of_columns[0];
        if (!fits(windows, terms[i], layer->row_bytes) ||
            !is_parallel(offsets, layer->number, of_columns, columns))
            return -1;
        end = MAX(end, terms[i] + layer->row_bytes);
    }
    for (int64_t column = 0; column < columns; column++) {
        if (!fits(windows, of_columns[column], end)) return -1;
        of_columns[column] += column * windows.column_step;
        greatest = MAX(greatest, of_columns[column]);
    }
    return end + greatest;
}

void fill_sums(const PieceGrid *grid, const int64_t *terms, int64_t *restrict out) {
    const int64_t layers = grid->layer_count, columns = grid->column_count;
    const int64_t *outer = grid->by_column ? terms + layers : terms;
    const int64_t *inner = grid->by_column ? terms : terms + layers;
    const int64_t inner_count = grid->by_column ? layers : columns;
    for (int64_t i = 0; i < layers + columns - inner_count; i++)
        for (int64_t j = 0; j < inner_count; j++) *out++ = outer[i] + inner[j];
}

bool copy_rows(Matrix rows, int64_t count, int64_t length, int64_t *restrict out) {
    bool is_outside = false;
    for (int64_t column = 0; column < count; column++) {
        const uint64_t row = element(rows, 0, column);
        out[column] = row;
        is_outside |= row >= (uint64_t)length;
    }
    return !is_outside;
}

void fill_addresses(const PieceGrid *grid, const int64_t *rows, int64_t *restrict addresses,
                    int64_t *restrict ends) {
    const int64_t layers = grid->layer_count, columns = grid->column_count;
    int64_t position = 0;
    if (grid->by_column) {
        for (int64_t column = 0; column < columns; column++) {
            const int64_t row = rows ? rows[column] : column;
            for (const Layer *layer = grid->layers; layer < grid->layers + layers; layer++) {
                *addresses++ = layer->address + row * layer->stride;
                *ends++ = position += layer->row_bytes;
            }
        }
        return;
    }
    for (int64_t i = 0; i < layers; i++) {
        const Layer layer = grid->layers[i];
        for (int64_t column = 0; column < columns; column++) {
            *addresses++ = layer.address + (rows ? rows[column] : column) * layer.stride;
            *ends++ = position += layer.row_bytes;
        }
    }
}
