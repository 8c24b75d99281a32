// C = A B + addend, for batches of matrices with any strides. codegen/cpu/routines/products.py calls it.
//
// A task is some rows and columns of C. Its thread packs a block of B that fits the second-level cache, and passes the
// rows of A over it. Threads take tasks as they come free, but each element is summed in one order whoever computes it.
// Types narrower than float32 are widened as they are packed, summed over the whole depth, and rounded once.
#pragma once

#include "product_block.h"
#include "small_product.h"
#include "thin_product.h"

#define MAX_COLUMNS 1024
#define SUM_FLOATS (1 << 19)  // of a task, if C is narrow
#define MANY_TASKS 8               // for each thread; then one more or less hardly matters

typedef struct {
    product p;
    i64 task_rows, task_columns, block_depth, row_tasks, column_tasks;
    i64 run, next_run;  // a thread takes a run of tasks at a time, if one is too small to contend for
} plan;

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

static void run_tasks(void *shared, int thread, int threads) {
    static __thread f32 memory[BLOCK_FLOATS + STRIP_FLOATS + IS_NARROW * SUM_FLOATS + LINE_FLOATS];
    f32 *scratch = (f32 *)((u64)(memory + LINE_FLOATS - 1) & -64);
    plan *tasks = shared;
    const product *p = &tasks->p;
    // A thread knows its next task in time to prefetch for it. Its first task is fixed, so that work which is too
    // small to balance finds its rows in the cache of the thread that made them.
    i64 task = thread * tasks->run, done = 0, left = tasks->run;
    for (block own = block_of(tasks, task, 0); own.rows;) {
        if ((done += tasks->block_depth) >= p->depth) done = 0, task++, left--;
        if (!left)
            left = tasks->run, task = (threads + __atomic_fetch_add(&tasks->next_run, 1, __ATOMIC_RELAXED)) * left;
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
    tasks->run = 1 + FG_MIN(WORK_PER_THREAD / steps_of(*p), p->count / (MANY_TASKS * threads));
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
    if (!p.is_packed && multiply_if_small(runtime, threads, p)) return 0;
    if (FG_MIN(p.rows, p.columns) <= THIN && !p.is_packed) return multiply_thin(runtime, threads, p), 0;
    threads = FG_MIN(threads, 1 + p.count * steps_of(p) / WORK_PER_THREAD);
    plan tasks = {p};
    plan_tasks(&tasks, threads);
    fg_parallel(runtime, threads, run_tasks, &tasks);
    return 0;
}
