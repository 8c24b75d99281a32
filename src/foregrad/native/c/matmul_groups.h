// A grouped matmul, as in a mixture of experts: each member of the batch takes its own run of the rows, the columns or K.
// matmul.h includes this, since each group is one of its matmuls.
#pragma once

#define MANY_GROUPS 4  // for each thread; then threads take whole groups, and do not meet after each

enum { GROUPED_ROWS, GROUPED_COLUMNS, GROUPED_K };

typedef struct {
    const fg_runtime *runtime;
    gemm p;
    const i32 *ends;
    i64 axis, next;
    int threads, error;  // for each group
} grouping;

// After the last group comes one with no K, which zeroes the rest of C.
static gemm group_of(const grouping *g, i64 index) {
    gemm p = g->p;
    const int is_rest = index == p.count;
    const i64 size = g->axis == GROUPED_ROWS ? p.rows : g->axis == GROUPED_COLUMNS ? p.columns : p.k;
    const i64 start = index ? FG_MIN(size, FG_MAX(0, g->ends[index - 1])) : 0;
    const i64 length = is_rest ? size - start : FG_MAX(0, FG_MIN(size, g->ends[index]) - start);
    operand a = member(p.a, index), b = member(p.b, index), c = member(p.c, index);
    if (g->axis == GROUPED_ROWS) a = from(a, start, 0), c = from(c, start, 0), p.rows = length;
    if (g->axis == GROUPED_COLUMNS) b = from(b, 0, start), c = from(c, 0, start), p.columns = length;
    if (g->axis == GROUPED_K) a = from(a, 0, start), b = from(b, start, 0), p.k = length;
    return (gemm){{a}, {b}, .c = {c}, 1, p.rows, p.columns, is_rest ? 0 : p.k};
}

static void take_groups(void *shared, int thread, int threads) {
    grouping *g = shared;
    const i64 count = g->p.count + (g->axis != GROUPED_K);
    for (i64 index; (index = __atomic_fetch_add(&g->next, 1, __ATOMIC_RELAXED)) < count;) {
        const gemm p = group_of(g, index);
        if (!p.k) for (i64 row = 0; row < p.rows; row++)
            __builtin_memset(from(p.c.first, row, 0).first, 0, p.columns * sizeof(element));
        else if (p.rows && p.columns && multiply_any(g->runtime, g->threads, p, 0, 0))
            g->error = OUT_OF_MEMORY;
    }
}

static int multiply_groups(const fg_runtime *runtime, int threads, gemm p, const i32 *ends, i64 axis) {
    // One group with most of the work would leave the other threads idle.
    i64 largest = ends[0];
    for (i64 index = 1; index < p.count; index++) largest = FG_MAX(largest, (i64)ends[index] - ends[index - 1]);
    const int are_apart = p.count >= MANY_GROUPS * threads && 2 * largest * threads <= ends[p.count - 1];
    grouping g = {runtime, p, ends, axis, .threads = are_apart ? 1 : threads};
    if (are_apart) fg_parallel(runtime, threads, take_groups, &g);
    else take_groups(&g, 0, 1);
    return g.error;
}
