// C = A B + addend, for batches of matrices with any strides. codegen/cpu/routines/products.py calls it.
//
// A task is some rows and columns of C. Its thread packs a block of B that fits the second-level cache, and passes the
// rows of A over it. Threads take tasks as they come free, but each element is summed in one order whoever computes it.
// Types narrower than float32 are widened as they are packed, summed over the whole depth, and rounded once.
#pragma once

#include "thin_product.h"

#define MAX_DEPTH 256
#define MAX_COLUMNS 1024
#define BLOCK_FLOATS (FG_LANES * 8192)
#define SUM_FLOATS (1 << 19)  // of a task, if C is narrow
#define STRIP_FLOATS (STRIP_ROWS / TILE_ROWS * SLOTS(MAX_DEPTH))
#define STRIP_ROWS 96              // of a transposed A, packed together: whole lines and whole tiles
#define NEAR 128                   // floats. Memory that is walked with a longer stride gets packed
#define WORK_PER_THREAD (1 << 15)  // vector multiplications: several times what waking a thread takes
#define MANY_TASKS 8               // for each thread; then one more or less hardly matters

typedef struct {
    product p;
    i64 task_rows, task_columns, block_depth, row_tasks, column_tasks, next_task;
} plan;

typedef struct {
    operand a, b, addend, c;
    matrix panels;  // if B is packed already
    i64 rows, columns, depth;
    int is_first, is_last;  // of those that make up the depth
} block;

// That of a task which starts `done` steps into the depth. It has no rows if there is no such task.
static block block_of(const plan *tasks, i64 task, i64 done) {
    const product *p = &tasks->p;
    const i64 index = task / tasks->row_tasks / tasks->column_tasks;
    const i64 row = task % tasks->row_tasks * tasks->task_rows;
    const i64 column = task / tasks->row_tasks % tasks->column_tasks * tasks->task_columns;
    if (index >= p->count) return (block){0};
    block own = {
        .a = from(member(p->a, index), row, done),
        .b = from(member(p->b, index), done, column),
        .c = from(member(p->c, index), row, column),
        .rows = FG_MIN(tasks->task_rows, p->rows - row),
        .columns = FG_MIN(tasks->task_columns, p->columns - column),
        .depth = FG_MIN(tasks->block_depth, p->depth - done),
        .is_first = !done,
        .is_last = done + tasks->block_depth >= p->depth,
    };
    if (p->is_packed) own.panels = from(panels_at((f32 *)p->b.first.first, p->depth), done, column);
    if (p->addend.first.first) own.addend = from(member(p->addend, index), row, column);
    return own;
}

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
    for (i64 row = 0, height; row < own.rows; row += height) {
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
    }
}

static void run_tasks(void *shared, int thread, int threads) {
    static __thread f32 memory[BLOCK_FLOATS + STRIP_FLOATS + IS_NARROW * SUM_FLOATS + LINE_FLOATS];
    f32 *scratch = (f32 *)((u64)(memory + LINE_FLOATS - 1) & -64);
    plan *tasks = shared;
    const product *p = &tasks->p;
    // A thread knows its next task in time to prefetch for it. Its first task is fixed, so that work which is too
    // small to balance finds its rows in the cache of the thread that made them.
    i64 task = thread, done = 0;
    for (block own = block_of(tasks, task, 0); own.rows;) {
        if ((done += tasks->block_depth) >= p->depth)
            done = 0, task = threads + __atomic_fetch_add(&tasks->next_task, 1, __ATOMIC_RELAXED);
        const block next = block_of(tasks, task, done);
        multiply_block(own, next, scratch);
        own = next;
    }
}

static void plan_tasks(plan *tasks, int threads) {
    const product *p = &tasks->p;
    tasks->block_depth = share(p->depth, MAX_DEPTH, LINE_FLOATS);
    const i64 panels = FG_CEIL_DIVIDE(p->columns, TILE_COLUMNS);
    i64 across = FG_CEIL_DIVIDE(panels, FG_MIN(BLOCK_FLOATS / tasks->block_depth, MAX_COLUMNS) / TILE_COLUMNS), down = 1;
    if (IS_NARROW && p->depth > MAX_DEPTH)
        down = FG_CEIL_DIVIDE(p->rows, SUM_FLOATS / (FG_CEIL_DIVIDE(panels, across) * TILE_COLUMNS) / 4 * 4);
    // Until the threads can share equally. Cutting the columns repeats the reading of A, and the rows the packing of B.
    for (i64 count; (count = p->count * across * down) % threads && count < MANY_TASKS * threads;) {
        const int has_columns = across < panels, has_rows = down * 2 * TILE_ROWS < p->rows;
        const int is_wide = p->columns / across * 4 >= p->rows / down && panels % (across + 1) == 0;
        if (has_columns && (is_wide || !has_rows)) across++;
        else if (has_rows) down++;
        else break;
    }
    tasks->task_columns = FG_CEIL_DIVIDE(panels, across) * TILE_COLUMNS;
    tasks->task_rows = FG_CEIL_DIVIDE(p->rows, 4 * down) * 4;
    tasks->column_tasks = FG_CEIL_DIVIDE(p->columns, tasks->task_columns);
    tasks->row_tasks = FG_CEIL_DIVIDE(p->rows, tasks->task_rows);
}

// The arguments are A, B, the addend or null, and C; their strides, each as batch, row and column; then the sizes, and
// whether B is packed already. Without an A, it only packs B into C, for later calls.
int kernel(const fg_runtime *runtime, int threads, const fg_word *given) {
    batch all[4];
    for (int i = 0; i < 4; i++) {
        const fg_word *strides = given + 4 + 3 * i;
        all[i] = (batch){{given[i].pointer, strides[1].number, strides[2].number}, strides[0].number};
    }
    const fg_word *rest = given + 16;
    product p = {all[0], all[1], all[2], all[3], rest[0].number, rest[1].number, rest[2].number, rest[3].number,
                 rest[4].number};
    if (!p.a.first.first) return pack(p.b.first, p.depth, p.columns, (f32 *)p.c.first.first), 0;
    if (FG_MIN(p.rows, p.columns) <= THIN && !p.is_packed) return multiply_thin(runtime, threads, p), 0;
    const i64 vectors = p.count * p.rows * FG_CEIL_DIVIDE(p.columns, FG_LANES) * p.depth;
    threads = FG_MIN(threads, 1 + vectors / WORK_PER_THREAD);
    plan tasks = {p};
    plan_tasks(&tasks, threads);
    fg_parallel(runtime, threads, run_tasks, &tasks);
    return 0;
}
