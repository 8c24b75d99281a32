// Matmuls so small that planning tiles for one would take longer than its arithmetic, as with a batch of rotations.
#pragma once

#include "matmul_operands.h"

#define SMALL_STEPS 128  // vector multiplications in one matmul
#define SMALL_K 16       // each step of a sum waits for the one before
#define STEPS_PER_THREAD (1 << 13)

FG_INLINE void multiply_by_rows(const gemm *p, operand a, operand b, operand addend, operand c) {
    for (i64 column = 0; column < p->columns; column += FG_LANES) {
        const int lanes = FG_MIN(FG_LANES, p->columns - column);
        vf32 across[SMALL_K];
        for (i64 step = 0; step < p->k; step++)
            across[step] = load_elements(from(b, step, column).first, b.column, lanes);
        for (i64 row = 0; row < p->rows; row++) {
            vf32 sum = splat_f32(0);
            for (i64 step = 0; step < p->k; step++)
                sum = fma_f32(load_elements(from(a, row, step).first, 0, FG_LANES), across[step], sum);
            if (addend.first) sum += load_elements(from(addend, row, column).first, 1, lanes);
            store_elements(from(c, row, column).first, 1, lanes, sum);
        }
    }
}

FG_INLINE int is_dots(gemm p) { return p.columns == 1 && p.a.first.column == 1 && p.b.first.row == 1; }

FG_INLINE void multiply_by_dots(const gemm *p, operand a, operand b, operand addend, operand c) {
    for (i64 row = 0; row < p->rows; row++) {
        vf32 sum = splat_f32(0);
        for (i64 step = 0; step < p->k; step += FG_LANES) {
            const int lanes = FG_MIN(FG_LANES, p->k - step);
            const vf32 left = load_elements(a.first + row * a.row + step, 1, lanes);
            sum = fma_f32(left, load_elements(b.first + step, 1, lanes), sum);
        }
        sum = reduce_add_f32(sum);
        if (addend.first) sum += load_elements(addend.first + row * addend.row, 0, 1);
        store_elements(c.first + row * c.row, 1, 1, sum);
    }
}

static void run_small_gemms(void *shared, int thread, int threads) {
    const gemm p = *(gemm *)shared;
    for (i64 index = p.count * thread / threads, end = p.count * (thread + 1) / threads; index < end; index++) {
        const operand a = member(p.a, index), b = member(p.b, index), c = member(p.c, index);
        if (is_dots(p)) multiply_by_dots(&p, a, b, member(p.addend, index), c);
        else multiply_by_rows(&p, a, b, member(p.addend, index), c);
    }
}

// Gives whether the matmuls are small, and so done.
FG_OUTLINE int multiply_if_small(const fg_runtime *runtime, int threads, gemm p) {
    if (is_dots(transposed_gemm(p))) p = transposed_gemm(p);
    const i64 steps = is_dots(p) ? p.rows * FG_CEIL_DIVIDE(p.k, FG_LANES) : steps_of(p);
    if (steps > SMALL_STEPS || (!is_dots(p) && p.k > SMALL_K)) return 0;
    fg_parallel(runtime, FG_MIN(threads, 1 + p.count * steps / STEPS_PER_THREAD), run_small_gemms, &p);
    return 1;
}
