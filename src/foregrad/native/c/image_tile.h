// What Winograd's convolutions share: channels-last images, and the product of a strip and a panel that both lie in cache.
//
// The includer defines the strides of the strip, A_ROW and A_STEP.
#pragma once

#include "matmul_tile.h"
#include "transpose_part.h"

#define PANEL 64                // columns of a matmul
#define BLOCK_K (FG_LANES * 8)  // the most terms that it adds up at once
#define SPACED(floats) ((floats) + LINE_FLOATS)  // so that buffers do not share sets of the cache
#define WORK_PER_THREAD (FG_LANES << 16)  // multiplications

typedef struct {
    f32 *first;
    i64 channels, height, width, sample, row, column;  // the last three are strides, and that of channels is 1
    i64 dilation;
} image;

typedef struct {
    i64 sample, row, column;
} place;

FG_INLINE image image_from(f32 *first, const i64 *geometry) {
    return (image){first, geometry[0], geometry[1], geometry[2], geometry[3], geometry[4], geometry[5], geometry[6]};
}

// Null outside the image. `down` and `across` count taps.
FG_INLINE f32 *pixel(const image *x, place at, i64 down, i64 across) {
    const u64 row = at.row + down * x->dilation, column = at.column + across * x->dilation;
    return row < x->height && column < x->width ? x->first + at.sample * x->sample + row * x->row + column * x->column
                                                : 0;
}

// The size of each of the fewest equal parts that are no larger than `most`.
FG_INLINE i64 even_share(i64 total, i64 most) { return FG_CEIL_DIVIDE(total, FG_CEIL_DIVIDE(total, most)); }

// Into how many pieces to cut each of `tasks`, so that threads get equal numbers of them.
FG_INLINE i64 cuts_for(i64 tasks, int threads, i64 most) {
    i64 cuts = 1;
    while (cuts < most && tasks * cuts % threads && tasks * cuts < 6 * threads) cuts++;
    return cuts;
}

// Lines to fetch during the next matmuls.
#define MAX_LINES 2048
typedef struct {
    const f32 *lines[MAX_LINES];
    int count, fetched, burst;
} wishes;

FG_INLINE void wish(wishes *list, const f32 *run, i64 floats) {
    for (i64 at = 0; at < floats && list->count < MAX_LINES; at += LINE_FLOATS) list->lines[list->count++] = run + at;
}

// Spreads the lines over the tiles of this many matmuls.
FG_INLINE void share_wishes(wishes *list, i64 gemms, i64 rows, i64 columns) {
    const i64 calls = gemms * FG_CEIL_DIVIDE(rows, TILE_ROWS) * FG_CEIL_DIVIDE(columns, TILE_COLUMNS);
    list->burst = FG_CEIL_DIVIDE(list->count, calls);
}

// Unlike the tile of matmul_tile.h, this has constant strides and fetches scattered lines.
FG_INLINE void multiply_tile(const f32 *a, const f32 *b, f32 *c, i64 k, wishes *list, const int rows,
                             const int vectors, const int is_added) {
    tile_sums sums;
    clear_sums(sums, rows, vectors);
    const f32 **line = list->lines + list->fetched, **last = FG_MIN(line + list->burst, list->lines + list->count);
    const f32 *end = b + k * PANEL;
    for (i64 step = 0; line < last && b < end; step++, a += A_STEP, b += PANEL) {
        if (step % 2 == 0) __builtin_prefetch(*line++, 0, 2);
        add_step(sums, a, A_ROW, b, rows, vectors);
    }
    for (; b < end; a += A_STEP, b += PANEL) add_step(sums, a, A_ROW, b, rows, vectors);
    list->fetched = line - list->lines;
    FG_UNROLLED for (int r = 0; r < rows; r++) FG_UNROLLED for (int v = 0; v < vectors; v++) {
        f32 *at = c + r * PANEL + v * FG_LANES;
        store_f32(at, 1, FG_LANES, is_added ? sums[r][v] + load_f32(at, 1, FG_LANES) : sums[r][v]);
    }
}

#define TILE_CASE(rows, vectors) \
    if (TILE_VECTORS >= vectors && height == rows && width > (vectors - 1) * FG_LANES) \
        multiply_tile(a + row * A_ROW, b + column, c + row * PANEL + column, k, list, rows, vectors, 0); \
    else

// Rows of b and c are PANEL apart. Tiles are 6 or 4 rows high, and a and c need room for whole ones.
FG_OUTLINE void multiply_strip(const f32 *a, const f32 *b, f32 *c, int rows, int columns, i64 k, wishes *list) {
    for (int column = 0; column < columns; column += TILE_COLUMNS) for (int row = 0; row < rows; row += TILE_ROWS) {
        const int height = rows - row > 4 ? 6 : 4, width = columns - column;
        TILE_CASE(6, 4) TILE_CASE(6, 3) TILE_CASE(6, 2) TILE_CASE(6, 1)
        TILE_CASE(4, 4) TILE_CASE(4, 3) TILE_CASE(4, 2) TILE_CASE(4, 1) {}
    }
}

// Adds the product to c. Few calls need that, so its tiles have one width, and may overwrite the columns that follow.
FG_OUTLINE void add_strip(const f32 *a, const f32 *b, f32 *c, int rows, int columns, i64 k, wishes *list) {
    for (int column = 0; column < columns; column += TILE_COLUMNS) for (int row = 0; row < rows; row += TILE_ROWS) {
        f32 *at = c + row * PANEL + column;
        if (rows - row > 4) multiply_tile(a + row * A_ROW, b + column, at, k, list, 6, TILE_VECTORS, 1);
        else multiply_tile(a + row * A_ROW, b + column, at, k, list, 4, TILE_VECTORS, 1);
    }
}
