// Matmuls with only a few rows or columns. Reading the large operand takes all their time, so it is read once, in the
// order in which it lies, and not packed. Few columns are few rows of the transposed matmul.
#pragma once

#include "matmul_packing.h"

#define THIN 3
#define GROUP (FG_LANES / 2)  // rows or columns of B that are read side by side
#define THIN_COLUMNS 1024     // the most in a task
#define THIN_K 2048
#define FEW_COLUMNS 256  // too few to share out, so K is cut into parts
#define MAX_PARTS 16
#define READS_PER_THREAD 4096  // vectors

typedef struct {
    gemm p;
    i64 task_columns, column_tasks, parts;
    f32 partial[MAX_PARTS][THIN * FEW_COLUMNS] __attribute__((aligned(64)));
} thin_gemm;

FG_INLINE void add_vector(f32 *sums, int lanes, vf32 term) {
    store_f32(sums, 1, lanes, load_f32(sums, 1, lanes) + term);
}

FG_INLINE void dot_step(vf32 (*dots)[GROUP], const f32 *a, const element **b, i64 at, int lanes, const int rows) {
    FG_UNROLLED for (int j = 0; j < GROUP; j++) {
        const vf32 right = load_elements(b[j] + at, 1, lanes);
        FG_UNROLLED for (int r = 0; r < rows; r++)
            dots[r][j] = fma_f32(load_f32(a + r * THIN_K + at, 1, lanes), right, dots[r][j]);
    }
}

// For a B whose columns are contiguous.
FG_INLINE void add_dots(const f32 *a, operand b, i64 k, i64 columns, matrix sums, const int rows) {
    for (i64 column = 0; column < columns; column += GROUP) {
        const element *starts[GROUP];
        vf32 dots[THIN][GROUP];
        FG_UNROLLED for (int j = 0; j < GROUP; j++) {
            starts[j] = b.first + FG_MIN(column + j, columns - 1) * b.column;
            FG_UNROLLED for (int r = 0; r < rows; r++) dots[r][j] = splat_f32(0);
        }
        i64 at = 0;
        for (; at + FG_LANES <= k; at += FG_LANES) dot_step(dots, a, starts, at, FG_LANES, rows);
        if (at < k) dot_step(dots, a, starts, at, k - at, rows);
        FG_UNROLLED for (int r = 0; r < rows; r++) {
            vf32 *dot = dots[r];
            FG_UNROLLED for (int half = GROUP / 2; half; half /= 2) FG_UNROLLED for (int j = 0; j < half; j++)
                dot[j] = FG_ZIPPED(dot[j], dot[j + half], 0) + FG_ZIPPED(dot[j], dot[j + half], FG_LANES / 2);
            add_vector(from(sums, r, column).first, GROUP, dot[0] + (vf32)FG_SWAP(dot[0], GROUP));
        }
    }
}

// Adds multiples of `steps` rows of B.
FG_INLINE void add_rows(operand a, operand b, i64 columns, matrix sums, const int steps, const int rows) {
    vf32 factors[THIN][GROUP], terms[THIN];
    FG_UNROLLED for (int r = 0; r < rows; r++) FG_UNROLLED for (int j = 0; j < steps; j++)
        factors[r][j] = load_elements(from(a, r, j).first, 0, FG_LANES);
    for (i64 column = 0; column < columns; column += FG_LANES) {
        FG_UNROLLED for (int j = 0; j < steps; j++) {
            const vf32 right = load_elements(from(b, j, column).first, b.column, FG_MIN(FG_LANES, columns - column));
            FG_UNROLLED for (int r = 0; r < rows; r++)
                terms[r] = j ? fma_f32(factors[r][j], right, terms[r]) : factors[r][j] * right;
        }
        FG_UNROLLED for (int r = 0; r < rows; r++) add_vector(from(sums, r, column).first, FG_LANES, terms[r]);
    }
}

#define FOR_ROWS(function, ...) \
    (rows == 1 ? function(__VA_ARGS__, 1) : rows == 2 ? function(__VA_ARGS__, 2) : function(__VA_ARGS__, 3))

// The rows of `sums` have room for whole vectors.
static void sum_thin(operand a, operand b, i64 rows, i64 k, i64 columns, matrix sums) {
    for (i64 r = 0; r < rows; r++) for (i64 at = 0; at < columns; at += FG_LANES)
        store_f32(from(sums, r, at).first, 1, FG_LANES, splat_f32(0));
    i64 done = 0;
    for (; b.row == 1 && k > 1 && done < k; done += THIN_K) {
        f32 copy[THIN * THIN_K] __attribute__((aligned(64)));
        const i64 steps = FG_MIN(THIN_K, k - done);
        for (i64 r = 0; r < rows; r++) for (i64 at = 0; at < steps; at += FG_LANES) {
            const vf32 loaded = load_elements(from(a, r, done + at).first, a.column, FG_MIN(FG_LANES, steps - at));
            store_f32(copy + r * THIN_K + at, 1, FG_LANES, loaded);
        }
        FOR_ROWS(add_dots, copy, from(b, done, 0), steps, columns, sums);
    }
    for (; b.column == 1 && done + GROUP <= k; done += GROUP)
        FOR_ROWS(add_rows, from(a, 0, done), ((operand){b.first + done * b.row, b.row, 1}), columns, sums, GROUP);
    for (; done < k; done++) for (i64 r = 0; r < rows; r++)
        add_rows(from(a, r, done), from(b, done, 0), columns, from(sums, r, 0), 1, 1);
}

FG_INLINE void store_thin(const gemm *p, i64 index, i64 column, i64 columns, matrix sums) {
    const operand addend = p->addend.first.first ? from(member(p->addend, index), 0, column) : (operand){0};
    store_sums(sums, addend, from(member(p->c, index), 0, column), p->rows, columns);
}

static void run_thin_tasks(void *shared, int thread, int threads) {
    thin_gemm *t = shared;
    const gemm *p = &t->p;
    const i64 tasks = p->count * t->column_tasks * t->parts, groups = FG_CEIL_DIVIDE(p->k, FG_LANES);
    f32 memory[THIN * (THIN_COLUMNS + LINE_FLOATS)] __attribute__((aligned(64)));
    for (i64 task = tasks * thread / threads; task < tasks * (thread + 1) / threads; task++) {
        const i64 part = task % t->parts, index = task / t->parts / t->column_tasks;
        const i64 column = task / t->parts % t->column_tasks * t->task_columns;
        const i64 columns = FG_MIN(t->task_columns, p->columns - column), start = groups * part / t->parts * FG_LANES;
        const i64 end = FG_MIN(groups * (part + 1) / t->parts * FG_LANES, p->k);
        const matrix sums = t->parts > 1 ? (matrix){t->partial[part], FEW_COLUMNS, 1}
                                         : (matrix){memory, THIN_COLUMNS + LINE_FLOATS, 1};
        const operand a = from(member(p->a, index), 0, start), b = from(member(p->b, index), start, column);
        sum_thin(a, b, p->rows, end - start, columns, sums);
        if (t->parts == 1) store_thin(p, index, column, columns, sums);
    }
}

FG_OUTLINE void multiply_thin(const fg_runtime *runtime, int threads, gemm p) {
    if (p.columns < p.rows) p = transposed_gemm(p);
    thin_gemm t;
    const i64 shares = 1 + p.count * p.k * FG_CEIL_DIVIDE(p.columns, FG_LANES) / READS_PER_THREAD;
    threads = FG_MIN(threads, shares);
    t.p = p, t.parts = 1;
    while (p.count == 1 && p.columns <= FEW_COLUMNS && 2 * t.parts <= FG_MIN(shares, MAX_PARTS)) t.parts *= 2;
    const i64 cuts = t.parts > 1 ? 1 : FG_CEIL_DIVIDE(threads, p.count);
    t.task_columns = share(FG_CEIL_DIVIDE(p.columns, cuts), THIN_COLUMNS, FG_LANES);
    t.column_tasks = FG_CEIL_DIVIDE(p.columns, t.task_columns);
    fg_parallel(runtime, threads, run_thin_tasks, &t);
    if (t.parts == 1) return;
    for (i64 part = 1; part < t.parts; part++) for (i64 r = 0; r < p.rows; r++)
        for (i64 at = r * FEW_COLUMNS; at < r * FEW_COLUMNS + p.columns; at += FG_LANES)
            add_vector(t.partial[0] + at, FG_LANES, load_f32(t.partial[part] + at, 1, FG_LANES));
    store_thin(&p, 0, 0, p.columns, (matrix){t.partial[0], FEW_COLUMNS, 1});
}
