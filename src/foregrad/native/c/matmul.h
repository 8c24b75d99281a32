// C = A B + addend, for batches of matrices with any strides. A prologue may compute B, and an epilogue follow on C.
// backends/cpu/library/matmul.py declares its arguments.
//
// A task is some rows and columns of C. Its thread packs a block of B that fits the second-level cache, and passes the
// rows of A over it. Threads take tasks as they come free, but each element is summed in one order whoever computes it.
// A small C with a large K, as in the gradient of a narrow layer's weight, is summed in parts that its sizes fix.
// Types narrower than float32 are widened or paired as they are packed, summed over all of K, and rounded once.
#pragma once

#include "matmul_block.h"
#include "matmul_zeros.h"
#include "small_matmul.h"
#include "thin_matmul.h"

#define SUM_FLOATS (1 << 19)  // of a task, if C is narrow
#define MANY_TASKS 8               // for each thread; then one more or less hardly matters
#define PART_FLOATS (1 << 18)      // in the sums of all parts
#define MIN_PART_K 512

typedef struct {
    gemm p;
    i64 overhang;  // by which the last of the batch has a smaller K than the others
    const i64 *epilogue;
    i64 task_rows, task_columns, block_k, row_tasks, column_tasks;
    i64 run, next_run;  // a thread takes a run of tasks at a time, if one is too small to contend for
} plan;

// That of a task which starts `done` steps along K. It has no rows if there is no such task.
static block block_of(const plan *tasks, i64 task, i64 done) {
    const gemm *p = &tasks->p;
    const i64 index = task / tasks->row_tasks / tasks->column_tasks;
    const i64 row = task % tasks->row_tasks * tasks->task_rows;
    const i64 column = task / tasks->row_tasks % tasks->column_tasks * tasks->task_columns;
    if (index >= p->count) return (block){0};
    const i64 left = p->k - done - (index + 1 == p->count ? tasks->overhang : 0);
    block part = {
        .a = from(member(p->a, index), listed(p->live_rows, row), listed(p->live_steps, done)),
        .b = from(member(p->b, index), listed(p->live_steps, done), column),
        .c = from(member(p->c, index), row, column),
        .rows = FG_MIN(tasks->task_rows, p->rows - row),
        .columns = FG_MIN(tasks->task_columns, p->columns - column),
        .k = FG_MIN(tasks->block_k, left),
        .is_first = !done,
        .is_last = left <= tasks->block_k,
        .prologue = {p->prologue, done, column},
        .epilogue = {tasks->epilogue, row, column},
        .live_rows = p->live_rows ? p->live_rows + row : 0,
        .live_steps = p->live_steps ? p->live_steps + done : 0,
    };
    if (p->rider.k && part.is_last)
        part.rider = (rider){from(p->rider.a, listed(p->live_rows, row), 0), from(p->rider.b, 0, column), p->rider.k};
    if (p->is_packed) part.panels = from(panels_at((f32 *)p->b.first.first, p->k), STEPS(done), column);
    if (p->addend.first.first) part.addend = from(member(p->addend, index), row, column);
    return part;
}

static void run_tasks(void *shared, int thread, int threads) {
    static __thread f32 memory[BLOCK_FLOATS + STRIP_FLOATS + RIDER_FLOATS + IS_NARROW * SUM_FLOATS + LINE_FLOATS];
    f32 *scratch = ALIGNED(memory);
    plan *tasks = shared;
    // A thread knows its next task in time to prefetch for it. Its first task is fixed, so that work which is too
    // small to balance finds its rows in the cache of the thread that made them.
    i64 task = thread * tasks->run, done = 0, left = tasks->run;
    for (block part = block_of(tasks, task, 0); part.rows;) {
        if (part.is_last) done = 0, task++, left--;
        else done += part.k;
        if (!left)
            left = tasks->run, task = (threads + __atomic_fetch_add(&tasks->next_run, 1, __ATOMIC_RELAXED)) * left;
        const block next = block_of(tasks, task, done);
        multiply_block(part, next, scratch);
        part = next;
    }
}

static void plan_tasks(plan *tasks, int threads) {
    const gemm *p = &tasks->p;
    tasks->block_k = share(p->k, MAX_K, LINE_FLOATS * STEP_ELEMENTS);
    const i64 panels = FG_CEIL_DIVIDE(p->columns, TILE_COLUMNS);
    i64 across = FG_CEIL_DIVIDE(panels, FG_MIN(BLOCK_FLOATS / STEPS(tasks->block_k), MAX_COLUMNS) / TILE_COLUMNS), down = 1;
    if (IS_NARROW && p->k > MAX_K)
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

static void multiply_in_tasks(const fg_runtime *runtime, int threads, gemm p, i64 overhang, const i64 *epilogue) {
    threads = FG_MIN(threads, 1 + p.count * steps_of(p) / WORK_PER_THREAD);
    plan tasks = {p, overhang, epilogue};
    plan_tasks(&tasks, threads);
    fg_parallel(runtime, threads, run_tasks, &tasks);
}

FG_INLINE i64 padded_columns(gemm p) { return FG_CEIL_DIVIDE(p.columns, LINE_FLOATS) * LINE_FLOATS; }

// Threads that shared the rows or columns of so small a C would each read most of both operands.
static i64 parts_of(gemm p) {
    if (IS_NARROW || p.is_packed || p.prologue || p.rider.k || p.count > 1) return 1;
    const i64 most = FG_MIN(p.k / MIN_PART_K, p.k / (2 * (p.rows + p.columns)));
    i64 parts = 1;
    while (2 * parts <= FG_MIN(most, MAX_PARTS) && 2 * parts * p.rows * padded_columns(p) <= PART_FLOATS) parts *= 2;
    return parts;
}

static int multiply_in_parts(const fg_runtime *runtime, int threads, gemm p, i64 parts) {
    const i64 k = FG_CEIL_DIVIDE(p.k, parts), floats = p.rows * padded_columns(p);
    f32 *memory = malloc((parts * floats + LINE_FLOATS) * sizeof(f32));
    if (!memory) return OUT_OF_MEMORY;
    const matrix sums = {ALIGNED(memory), padded_columns(p), 1};
    const gemm each = {{p.a.first, k * p.a.first.column}, {p.b.first, k * p.b.first.row},
                       .c = {{(element *)sums.first, sums.row, 1}, floats}, parts, p.rows, p.columns, k};
    multiply_in_tasks(runtime, threads, each, parts * k - p.k, 0);
    for (i64 part = 1; part < parts; part++) for (i64 at = 0; at < floats; at += FG_LANES)
        add_vector(sums.first + at, FG_LANES, load_f32(sums.first + part * floats + at, 1, FG_LANES));
    store_sums(sums, p.addend.first, p.c.first, p.rows, p.columns);
    free(memory);
    return 0;
}

typedef struct {
    gemm p;
    live_indices live;
    const i64 *epilogue;
} spreading;

static void spread_slabs(void *shared, int thread, int threads) {
    const spreading *s = shared;
    const i64 width = share(s->p.columns, FG_MIN(SLAB_COLUMNS, FG_CEIL_DIVIDE(s->p.columns, threads)), LINE_FLOATS);
    for (i64 column = thread * width; column < s->p.columns; column += threads * width) {
        const i64 columns = FG_MIN(width, s->p.columns - column);
        spread_rows(s->live, from(s->p.c.first, 0, column), s->p.rows, columns);
        if (s->epilogue) run_on_tile((tile_function){s->epilogue}, 0, column, s->p.rows, columns, 0);
    }
}

// Gives whether the operands have enough zeros to skip, and so are multiplied.
static int multiply_if_sparse(const fg_runtime *runtime, int threads, gemm p, const i64 *epilogue) {
    const live_indices live = find_live(runtime, threads, p);
    if (!live.indices) return 0;
    gemm fewer = p;
    if (live.is_along_k) fewer.k = live.count, fewer.live_steps = live.indices;
    else fewer.rows = live.count, fewer.live_rows = live.indices;
    multiply_in_tasks(runtime, threads, fewer, 0, live.is_along_k ? epilogue : 0);
    if (!live.is_along_k) fg_parallel(runtime, threads, spread_slabs, &(spreading){p, live, epilogue});
    free(live.indices);
    return 1;
}

#define BATCH(x) {{given->x, given->x##_strides[1], given->x##_strides[2]}, given->x##_strides[0]}

static int multiply_any(const fg_runtime *runtime, int threads, gemm p, int skips_zeros, const i64 *epilogue) {
    const i64 parts = parts_of(p), is_plain = !p.is_packed && !p.prologue && !p.rider.k;
    if (is_plain && multiply_if_small(runtime, threads, p)) {
    } else if (is_plain && FG_MIN(p.rows, p.columns) <= THIN) {
        multiply_thin(runtime, threads, p);
    } else if (parts == 1) {
        if (skips_zeros && !p.is_packed && multiply_if_sparse(runtime, threads, p, epilogue)) return 0;
        return multiply_in_tasks(runtime, threads, p, 0, epilogue), 0;
    } else if (multiply_in_parts(runtime, threads, p, parts)) {
        return OUT_OF_MEMORY;
    }
    if (epilogue) run_on_tile((tile_function){epilogue}, 0, 0, p.rows, p.columns, 0);
    return 0;
}

#include "matmul_groups.h"

// Without an A, it only packs B into C, for later calls.
int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    gemm p = {BATCH(a), BATCH(b), BATCH(addend), BATCH(c), given->count, given->rows, given->columns, given->k,
              given->is_packed, .prologue = given->has_prologue ? given->more : 0};
    const i64 *strides = given->rider_strides;
    p.rider = (rider){{given->rider_a, strides[0], strides[1]}, {given->rider_b, strides[2], strides[3]}, given->rider_k};
    if (!given->a) return pack(p.b.first, 0, p.k, p.columns, given->c), 0;
    if (given->ends) return multiply_groups(runtime, threads, p, given->ends, given->grouped_axis);
    const i64 *epilogue = given->more + (p.prologue ? 2 + TERMS * p.prologue[1] : 0);
    return multiply_any(runtime, threads, p, given->skips_zeros, given->has_epilogue ? epilogue : 0);
}
