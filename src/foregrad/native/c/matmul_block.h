// One thread's matmul of some rows of A and a block of B that fits the second-level cache.
#pragma once

#include "matmul_packing.h"

#define MAX_STEPS 256
#define MAX_K (MAX_STEPS * STEP_ELEMENTS)
#define BLOCK_FLOATS (FG_LANES * 8192)
#define STRIP_FLOATS (STRIP_ROWS / TILE_ROWS * SLOTS(MAX_K))
#define STRIP_ROWS 96              // of a transposed A, packed together: whole lines and whole tiles
#define MAX_COLUMNS 1024
#define RIDER_FLOATS (MAX_RIDER_K * (MAX_COLUMNS + TILE_ROWS + 2))
#define NEAR 128                   // floats. Memory that is walked with a longer stride gets packed
#define WORK_PER_THREAD (1 << 15)  // vector multiplications: several times what waking a thread takes
#define EPILOGUE_ROWS 24           // finished together, while they are in cache

typedef struct {
    operand a, b, addend, c;
    matrix panels;  // if B is packed already
    i64 rows, columns, k;
    int is_first, is_last;  // of those that make up K
    tile_function prologue, epilogue;
    const i64 *live_rows, *live_steps;  // from its own first on, which is where `a` and `b` begin
    rider rider;  // only in the last block
} block;

static matrix panels_of(block part, f32 *scratch) {
    if (part.panels.first) return part.panels;
    if (part.prologue.words) {
        pack_computed(part.prologue, part.b.column != 1, part.k, part.columns, scratch, (element *)(scratch + BLOCK_FLOATS));
        return panels_at(scratch, part.k);
    }
    const int is_whole = !IS_NARROW && part.b.column == 1 && part.columns % FG_LANES == 0 && !part.live_steps;
    if (is_whole && (part.b.row <= NEAR || part.rows <= 2 * TILE_ROWS)) return in_place(part.b);
    pack(part.b, part.live_steps, part.k, part.columns, scratch);
    return panels_at(scratch, part.k);
}

FG_INLINE void run_tiles(tile *t, i64 height, i64 columns) {
    for (i64 column = 0; column < columns; column += TILE_COLUMNS) {
        run_tile(t, height, FG_MIN(TILE_COLUMNS, columns - column));
        t->b.first += TILE_COLUMNS * t->b.column, t->c.first += TILE_COLUMNS;
        if (t->addend.first) t->addend.first += TILE_COLUMNS;
    }
}

static void multiply_block(block part, block next, f32 *scratch) {
    tile t = {.k = STEPS(part.k), .next_b = lines_of(next.b, next.k, next.panels.first ? 0 : next.columns)};
    if (next.prologue.words) t.next_b = lines_read_by(next.prologue, next.k, next.columns);
    const matrix b = panels_of(part, scratch);
    const int has_slots = part.live_steps || (part.a.row == 1 && part.a.column > (IS_NARROW ? 1 : NEAR));
    const i64 strip = has_slots ? STRIP_ROWS : TILE_ROWS, width = FG_CEIL_DIVIDE(part.columns, FG_LANES) * FG_LANES;
    const int has_pairs = STEP_ELEMENTS > 1 && part.a.column == 1 && part.a.row % 2 == 0 && part.k % 2 == 0;
    f32 *copy = scratch + BLOCK_FLOATS, *rider_panels = copy + STRIP_FLOATS;
    const matrix sums = IS_NARROW ? (matrix){rider_panels + RIDER_FLOATS, width, 1} : in_place(part.c);
    const matrix rider_rows = {rider_panels + MAX_RIDER_K * MAX_COLUMNS, MAX_RIDER_K, 1};
    if (part.rider.k) pack(part.rider.b, 0, part.rider.k, part.columns, rider_panels);
    for (i64 row = 0, finished = 0, height; row < part.rows; row += height) {
        const i64 left = part.rows - row;
        const operand a = from(part.a, past_first(part.live_rows, row), 0);
        const i64 *rows = part.live_rows ? part.live_rows + row : 0;
        if (row % strip == 0) {
            t.next_a = left > strip ? lines_of(from(a, strip, 0), FG_MIN(strip, left - strip), part.k)
                                    : lines_of(next.a, FG_MIN(strip, next.rows), next.k);
            if (has_slots) pack_transposed(a, part.live_steps, FG_MIN(strip, left), part.k, copy);
        }
        height = tile_height(has_slots ? FG_MIN(left, TILE_ROWS) : left);
        if (has_slots) t.a = (matrix){copy + row % strip / TILE_ROWS * SLOTS(part.k) + row % TILE_ROWS, 1, SLOT};
        else if ((IS_NARROW && !has_pairs) || past_first(rows, height - 1) >= height)
            pack_rows(a, rows, height, part.k, t.a = (matrix){copy, MAX_STEPS, 1});
        else t.a = in_place(a);
        const operand addend = part.addend.first ? from(part.addend, row, 0) : part.addend;
        const matrix c = from(sums, IS_NARROW && part.is_first && part.is_last ? 0 : row, 0);
        t.b = b, t.c = c, t.addend = !part.is_first ? c : IS_NARROW ? (matrix){0} : in_place(addend);
        run_tiles(&t, height, part.columns);
        if (part.rider.k) {
            pack_rows(from(part.rider.a, past_first(part.live_rows, row), 0), rows, height, part.rider.k, rider_rows);
            run_tiles(&(tile){rider_rows, panels_at(rider_panels, part.rider.k), c, c, STEPS(part.rider.k)}, height, part.columns);
        }
        if (IS_NARROW && part.is_last) store_sums(c, addend, from(part.c, row, 0), height, part.columns);
        const i64 ready = row + height - finished;
        if (part.epilogue.words && part.is_last && (ready >= EPILOGUE_ROWS || height == left)) {
            run_on_tile(part.epilogue, finished, 0, ready, part.columns, 0);
            finished += ready;
        }
    }
}
