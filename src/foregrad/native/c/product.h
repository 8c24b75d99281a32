// C = A B + addend, for batches of float32 matrices with any strides. codegen/cpu/routines/products.py calls it.
//
// A task is some rows and columns of C. Its thread packs a block of B that fits the second-level cache, and passes the
// rows of A over it. Threads take tasks as they come free, but each element is summed in one order whoever computes it.
#pragma once

#include "product_tile.h"

#define MAX_DEPTH 256
#define BLOCK_FLOATS (FG_LANES * 8192)
#define STRIP_ROWS 96  // of a transposed A, packed together: whole lines and whole tiles
#define NEAR 128       // floats. Memory that is walked with a longer stride gets packed
#define WORK_PER_THREAD (FG_LANES << 14)  // multiplications: several times what waking a thread takes

typedef struct {
    matrix first;
    i64 stride;
} batch;

typedef struct {
    batch a, b, addend, c;
    i64 count, rows, columns, depth, is_packed;
    i64 task_rows, task_columns, block_depth, row_tasks, column_tasks, next_task;
} product;

typedef struct {
    matrix a, b, addend, c;
    i64 rows, columns, depth;
} block;

FG_INLINE matrix member(batch x, i64 index) { return x.first.first += index * x.stride, x.first; }

static block block_of(const product *p, i64 task, i64 done) {
    const i64 index = task / p->row_tasks / p->column_tasks, row = task % p->row_tasks * p->task_rows;
    const i64 column = task / p->row_tasks % p->column_tasks * p->task_columns;
    if (index >= p->count) return (block){0};
    block own = {
        from(member(p->a, index), row, done), from(member(p->b, index), done, column),
        .c = from(member(p->c, index), row, column), FG_MIN(p->task_rows, p->rows - row),
        FG_MIN(p->task_columns, p->columns - column), FG_MIN(p->block_depth, p->depth - done)};
    if (p->is_packed) own.b = (matrix){p->b.first.first + column * p->depth + done * TILE_COLUMNS, TILE_COLUMNS, p->depth};
    if (done) own.addend = own.c;
    else if (p->addend.first.first) own.addend = from(member(p->addend, index), row, column);
    return own;
}

// The column stride of a packed B leads only to the first column of a panel.
static void multiply_block(block own, block next, int is_packed, f32 *scratch) {
    tile t = {.depth = own.depth, .next_b = lines_of(next.b, next.depth, is_packed ? 0 : next.columns)};
    const int is_near = own.b.column == 1 && own.columns % FG_LANES == 0 && (own.b.row <= NEAR || own.rows <= 2 * TILE_ROWS);
    if (!is_packed && !is_near) {
        pack(own.b, own.depth, own.columns, scratch);
        own.b = (matrix){scratch, TILE_COLUMNS, own.depth};
    }
    const int packs_a = own.a.row == 1 && own.a.column > NEAR;
    const i64 strip = packs_a ? STRIP_ROWS : TILE_ROWS;
    f32 *slots = scratch + BLOCK_FLOATS;
    for (i64 row = 0, height; row < own.rows; row += height) {
        if (row % strip == 0) {
            const i64 left = own.rows - row - strip;
            t.next_a = left > 0 ? lines_of(from(own.a, row + strip, 0), FG_MIN(strip, left), own.depth)
                                : lines_of(next.a, FG_MIN(strip, next.rows), next.depth);
        }
        if (packs_a && row % strip == 0) pack_transposed(from(own.a, row, 0), FG_MIN(strip, own.rows - row), own.depth, slots);
        height = tile_height(packs_a ? FG_MIN(own.rows - row, TILE_ROWS) : own.rows - row);
        t.a = from(own.a, row, 0);
        if (packs_a) t.a = (matrix){slots + row % strip / TILE_ROWS * (own.depth + 2) * SLOT + row % TILE_ROWS, 1, SLOT};
        for (i64 column = 0; column < own.columns; column += TILE_COLUMNS) {
            const int width = FG_MIN(TILE_COLUMNS, own.columns - column), vectors = FG_CEIL_DIVIDE(width, FG_LANES);
            t.b = from(own.b, 0, column), t.c = from(own.c, row, column), t.last_lanes = width - (vectors - 1) * FG_LANES;
            if (own.addend.first) t.addend = from(own.addend, row, column);
            tiles[height][vectors - 1](&t);
        }
    }
}

static void run_tasks(void *shared, int thread, int threads) {
    static __thread f32 memory[BLOCK_FLOATS + STRIP_ROWS / TILE_ROWS * SLOT * (MAX_DEPTH + 2) + LINE_FLOATS];
    f32 *scratch = (f32 *)((u64)(memory + LINE_FLOATS - 1) & -64);
    product *p = shared;
    // A thread knows its next task in time to prefetch for it. Its first task is fixed, so that work which is too
    // small to balance finds its rows in the cache of the thread that made them.
    i64 task = thread, done = 0;
    for (block own = block_of(p, task, 0); own.rows;) {
        if ((done += p->block_depth) >= p->depth)
            done = 0, task = threads + __atomic_fetch_add(&p->next_task, 1, __ATOMIC_RELAXED);
        const block next = block_of(p, task, done);
        multiply_block(own, next, p->is_packed, scratch);
        own = next;
    }
}

// The size of each of the fewest equal parts that are no larger than `most`, in whole units.
FG_INLINE i64 share(i64 total, i64 most, i64 unit) {
    return FG_CEIL_DIVIDE(FG_CEIL_DIVIDE(total, FG_CEIL_DIVIDE(total, most)), unit) * unit;
}

static void plan_tasks(product *p, int threads) {
    p->block_depth = share(p->depth, MAX_DEPTH, LINE_FLOATS);
    i64 most = FG_MIN(BLOCK_FLOATS / p->block_depth, 1024) / TILE_COLUMNS;
    const i64 panels = FG_CEIL_DIVIDE(p->columns, TILE_COLUMNS);
    i64 across = FG_CEIL_DIVIDE(panels, most), down = 1;
    // Cutting the columns repeats the reading of A, and cutting the rows the packing of B.
    for (const i64 enough = threads == 1 ? 1 : threads; p->count * across * down < enough ||
         (p->count * across * down % threads && p->count * across * down < 8 * threads);) {
        const int has_columns = across < panels, has_rows = down * 2 * TILE_ROWS < p->rows;
        if (has_columns && (!has_rows || p->columns / across * 4 >= p->rows / down) && panels % (across + 1) == 0) across++;
        else if (has_rows) down++;
        else if (has_columns) across++;
        else break;
    }
    p->task_columns = FG_CEIL_DIVIDE(panels, across) * TILE_COLUMNS, p->task_rows = FG_CEIL_DIVIDE(FG_CEIL_DIVIDE(p->rows, down), 4) * 4;
    p->column_tasks = FG_CEIL_DIVIDE(p->columns, p->task_columns), p->row_tasks = FG_CEIL_DIVIDE(p->rows, p->task_rows);
}

// The arguments are A, B, the addend or null, and C; their strides, each as batch, row and column; then the sizes.
// Without an A, it only packs B into C, for later calls.
int kernel(const fg_runtime *runtime, int threads, const fg_word *given) {
    batch all[4];
    for (int i = 0; i < 4; i++) {
        const fg_word *strides = given + 4 + 3 * i;
        all[i] = (batch){{given[i].pointer, strides[1].number, strides[2].number}, strides[0].number};
    }
    product p = {all[0], all[1], all[2], all[3], given[16].number, given[17].number, given[18].number, given[19].number,
                 given[20].number};
    if (!p.a.first.first) return pack(p.b.first, p.depth, p.columns, p.c.first.first), 0;
    threads = FG_MIN(threads, 1 + p.count * p.rows * FG_CEIL_DIVIDE(p.columns, FG_LANES) * FG_LANES * p.depth / WORK_PER_THREAD / 2);
    plan_tasks(&p, threads);
    fg_parallel(runtime, threads, run_tasks, &p);
    return 0;
}
