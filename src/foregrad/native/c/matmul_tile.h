// A matmul's tiles: their shapes, and what they fetch ahead.
#pragma once

#include "microkernel.h"
#include "transpose.h"

#define FG_CEIL_DIVIDE(a, b) (((a) + (b) - 1) / (b))

#define TILE_ROWS 6
#define TILE_COLUMNS (TILE_VECTORS * FG_LANES)
#define LINE_FLOATS 16
#define ALIGNED(memory) ((f32 *)((u64)((memory) + LINE_FLOATS - 1) & -64))

// Memory that will be needed soon: `runs` of `length` bytes, `stride` apart. `done` bytes of the first are fetched.
typedef struct {
    const char *run;
    i64 done, length, stride, runs;
} upcoming;

FG_INLINE void fetch_line(upcoming *next) {
    if (!next->runs) return;
    __builtin_prefetch(next->run + next->done, 0, 2);
    if ((next->done += LINE_FLOATS * sizeof(f32)) >= next->length) next->done = 0, next->run += next->stride, next->runs--;
}

typedef struct {
    matrix a, b, c, addend;  // only the addend may be absent, and only a's and the addend's columns may be apart
    i64 k;
    int last_lanes;  // of c. b is padded to whole vectors
    upcoming next_a, next_b;
} tile;

// Fetching a line now and then keeps memory busy without stalling the arithmetic, as a burst would.
#define STEPS_PER_FETCH 16
#define UNROLLED_STEPS 4

// An `a_step` other than 0 promises that it is a's column stride, that b is a panel, and that no vector is partial.
// That saves instructions, which are what limits a tile when another thread shares the core.
FG_INLINE void multiply(tile *t, const int rows, const int vectors, const int a_step) {
    tile_sums sums;
    clear_sums(sums, rows, vectors);
    const f32 *a = t->a.first, *b = t->b.first, *c = t->c.first;
    const i64 a_row = a_step > 1 ? 1 : t->a.row, a_column = a_step ? a_step : t->a.column;
    const i64 b_row = a_step ? TILE_COLUMNS : t->b.row;
    const int together = a_step ? UNROLLED_STEPS : 1;
    i64 left = t->k;
    for (i64 turn = 0; left >= STEPS_PER_FETCH; left -= STEPS_PER_FETCH, turn++) {
        if (turn < rows) {
            FG_UNROLLED for (int v = 0; v < vectors; v++) __builtin_prefetch(c + turn * t->c.row + v * FG_LANES, 0, 2);
        } else {
            fetch_line(&t->next_a), fetch_line(t->next_a.runs ? &t->next_a : &t->next_b);
        }
        _Pragma("GCC unroll 1") for (int done = 0; done < STEPS_PER_FETCH; done += together)
            FG_UNROLLED for (int step = 0; step < together; step++, a += a_column, b += b_row)
                add_step(sums, a, a_row, b, rows, vectors);
    }
    for (; left; left--, a += a_column, b += b_row) add_step(sums, a, a_row, b, rows, vectors);
    const matrix addend = t->addend, result = t->c;
    const int last_lanes = a_step ? FG_LANES : t->last_lanes;
#define FOR_SUMS FG_UNROLLED for (int r = 0; r < rows; r++) FG_UNROLLED for (int v = 0; v < vectors; v++)
#define SUM_AT(x) x.first + r * x.row + v * FG_LANES, 1, v == vectors - 1 ? last_lanes : FG_LANES
    if (addend.first) FOR_SUMS sums[r][v] += load_f32(SUM_AT(addend));
    FOR_SUMS store_f32(SUM_AT(result), sums[r][v]);
}

// Few shapes, since each takes time to build. Other heights are made up of these.
#define FG_TILE(rows, vectors) FG_OUTLINE void multiply_##rows##_##vectors(tile *t) { multiply(t, rows, vectors, 0); }
#if TILE_VECTORS == 4
#define FG_TILES(rows) FG_TILE(rows, 1) FG_TILE(rows, 2) FG_TILE(rows, 3) FG_TILE(rows, 4)
#define FG_TILE_NAMES(rows) {multiply_##rows##_1, multiply_##rows##_2, multiply_##rows##_3, multiply_##rows##_4}
#else
#define FG_TILES(rows) FG_TILE(rows, 1) FG_TILE(rows, 2)
#define FG_TILE_NAMES(rows) {multiply_##rows##_1, multiply_##rows##_2}
#endif
FG_TILES(1) FG_TILES(4) FG_TILES(6)
static void (*const tiles[TILE_ROWS + 1][TILE_VECTORS])(tile *) = {
    [1] = FG_TILE_NAMES(1), [4] = FG_TILE_NAMES(4), [6] = FG_TILE_NAMES(6)};

#define SLOT 8  // floats for one step of one tile of a packed, transposed a
FG_OUTLINE void multiply_rows(tile *t) { multiply(t, TILE_ROWS, TILE_VECTORS, 1); }
FG_OUTLINE void multiply_slots(tile *t) { multiply(t, TILE_ROWS, TILE_VECTORS, SLOT); }

FG_INLINE void run_tile(tile *t, int rows, int columns) {
    if (rows == TILE_ROWS && columns == TILE_COLUMNS && t->b.row == TILE_COLUMNS) {
        if (t->a.column == 1) return multiply_rows(t);
        if (t->a.column == SLOT && t->a.row == 1) return multiply_slots(t);
    }
    const int vectors = FG_CEIL_DIVIDE(columns, FG_LANES);
    t->last_lanes = columns - (vectors - 1) * FG_LANES;
    tiles[rows][vectors - 1](t);
}

FG_INLINE int tile_height(i64 rows) { return rows >= 6 && rows != 8 ? 6 : rows >= 4 ? 4 : 1; }
