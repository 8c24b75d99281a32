// One thread's product of some rows of A and a block of B that fits the second-level cache.
#pragma once

#include "matmul_packing.h"

#define MAX_DEPTH 256
#define BLOCK_FLOATS (FG_LANES * 8192)
#define STRIP_FLOATS (STRIP_ROWS / TILE_ROWS * SLOTS(MAX_DEPTH))
#define STRIP_ROWS 96              // of a transposed A, packed together: whole lines and whole tiles
#define NEAR 128                   // floats. Memory that is walked with a longer stride gets packed
#define WORK_PER_THREAD (1 << 15)  // vector multiplications: several times what waking a thread takes
#define EPILOGUE_ROWS 24           // finished together, while they are in cache

// What is done with each finished tile of C, if anything.
typedef struct {
    void (*run)(const void *context, i64 row, i64 column, i64 rows, i64 columns);
    const void *context;
    i64 row, column;  // where the block begins
} epilogue;

typedef struct {
    operand a, b, addend, c;
    matrix panels;  // if B is packed already
    i64 rows, columns, depth;
    int is_first, is_last;  // of those that make up the depth
    epilogue finish;
} block;

static matrix panels_of(block own, f32 *scratch) {
    if (own.panels.first) return own.panels;
    const int is_whole = !IS_NARROW && own.b.column == 1 && own.columns % FG_LANES == 0;
    if (is_whole && (own.b.row <= NEAR || own.rows <= 2 * TILE_ROWS)) return in_place(own.b);
    pack(own.b, own.depth, own.columns, scratch);
    return panels_at(scratch, own.depth);
}

static void multiply_block(block own, block next, f32 *scratch) {
    tile t = {.depth = own.depth, .next_b = lines_of(next.b, next.depth, next.panels.first ? 0 : next.columns)};
    const matrix b = panels_of(own, scratch);
    const int has_slots = own.a.row == 1 && own.a.column > (IS_NARROW ? 1 : NEAR);
    const i64 strip = has_slots ? STRIP_ROWS : TILE_ROWS, width = FG_CEIL_DIVIDE(own.columns, FG_LANES) * FG_LANES;
    f32 *copy = scratch + BLOCK_FLOATS;
    const matrix sums = IS_NARROW ? (matrix){copy + STRIP_FLOATS, width, 1} : in_place(own.c);
    for (i64 row = 0, finished = 0, height; row < own.rows; row += height) {
        const i64 left = own.rows - row;
        const operand a = from(own.a, row, 0);
        if (row % strip == 0) {
            t.next_a = left > strip ? lines_of(from(a, strip, 0), FG_MIN(strip, left - strip), own.depth)
                                    : lines_of(next.a, FG_MIN(strip, next.rows), next.depth);
            if (has_slots) pack_transposed(a, FG_MIN(strip, left), own.depth, copy);
        }
        height = tile_height(has_slots ? FG_MIN(left, TILE_ROWS) : left);
        if (has_slots) t.a = (matrix){copy + row % strip / TILE_ROWS * SLOTS(own.depth) + row % TILE_ROWS, 1, SLOT};
        else if (IS_NARROW) pack_rows(a, height, own.depth, t.a = (matrix){copy, MAX_DEPTH, 1});
        else t.a = in_place(a);
        const operand addend = own.addend.first ? from(own.addend, row, 0) : own.addend;
        const matrix c = from(sums, IS_NARROW && own.is_first && own.is_last ? 0 : row, 0);
        t.b = b, t.c = c, t.addend = !own.is_first ? c : IS_NARROW ? (matrix){0} : in_place(addend);
        for (i64 column = 0; column < own.columns; column += TILE_COLUMNS) {
            run_tile(&t, height, FG_MIN(TILE_COLUMNS, own.columns - column));
            t.b.first += TILE_COLUMNS * b.column, t.c.first += TILE_COLUMNS;
            if (t.addend.first) t.addend.first += TILE_COLUMNS;
        }
        if (IS_NARROW && own.is_last) store_sums(c, addend, from(own.c, row, 0), height, own.columns);
        const i64 ready = row + height - finished;
        if (own.finish.run && own.is_last && (ready >= EPILOGUE_ROWS || height == left)) {
            own.finish.run(own.finish.context, own.finish.row + finished, own.finish.column, ready, own.columns);
            finished += ready;
        }
    }
}
