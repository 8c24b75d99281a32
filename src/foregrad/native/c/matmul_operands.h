// What a matmul is asked to do.
#pragma once

#include "matmul_tile.h"

#ifndef load_elements  // a header for another type defines these
typedef f32 element;
#define load_elements load_f32
#define store_elements store_f32
#endif
#define IS_NARROW (sizeof(element) < sizeof(f32))
#define STEPS(k) FG_CEIL_DIVIDE(k, STEP_ELEMENTS)

typedef struct {
    element *first;
    i64 row, column;  // strides
} operand;

// Only for float32, or for contiguous rows of whole pairs.
FG_INLINE matrix in_place(operand x) { return (matrix){(f32 *)x.first, x.row / STEP_ELEMENTS, x.column}; }

typedef struct {
    operand first;
    i64 stride;
} batch;

// A second matmul with a small K, which is added to each tile of the first while that is in cache.
#define MAX_RIDER_K 64  // MAX_RANK in passes/rewrites/adapters.py
typedef struct {
    operand a, b;
    i64 k;  // 0 if there is none
} rider;

// A generated kernel for a tile of B or of C. `words` has its table, the number of its arguments, and TERMS numbers for
// each: what it is for an empty tile in the corner, what each row and column before the tile and then in it adds, and
// whether it is the memory for the tile.
#define TERMS 6
typedef struct {
    const i64 *words;  // null if there is none
    i64 row, column;   // where the block begins
} tile_function;

static void run_on_tile(tile_function f, i64 row, i64 column, i64 rows, i64 columns, void *memory) {
    const i64 given[TERMS] = {1, f.row + row, f.column + column, rows, columns, (i64)memory}, count = f.words[1];
    fg_word words[count];
    for (i64 i = 0; i < count; i++) {
        words[i].number = 0;
        for (int term = 0; term < TERMS; term++) words[i].number += given[term] * f.words[2 + TERMS * i + term];
    }
    ((fg_kernel)((const fg_word *)f.words[0])[1].pointer)(0, 1, words);
}

typedef struct {
    batch a, b, addend, c;
    i64 count, rows, columns, k, is_packed;
    const i64 *live_rows, *live_steps;  // if only these rows of A are multiplied, or only these steps along K
    const i64 *prologue;                // the words of the function that computes B, which then has only strides
    rider rider;
} gemm;

// The index at a position of a list, which is null if it has them all.
FG_INLINE i64 listed(const i64 *list, i64 at) { return list ? list[at] : at; }

// How far that is from the list's first.
FG_INLINE i64 past_first(const i64 *list, i64 at) { return listed(list, at) - listed(list, 0); }

FG_INLINE operand member(batch x, i64 index) { return x.first.first += index * x.stride, x.first; }

FG_INLINE batch transposed(batch x) { return (batch){{x.first.first, x.first.column, x.first.row}, x.stride}; }

FG_INLINE gemm transposed_gemm(gemm p) {
    return (gemm){transposed(p.b), transposed(p.a), transposed(p.addend), transposed(p.c), p.count, p.columns,
                  p.rows, p.k};
}

// The vector multiplications for one matrix of C.
FG_INLINE i64 steps_of(gemm p) { return p.rows * STEPS(p.k) * FG_CEIL_DIVIDE(p.columns, FG_LANES); }

// The size of each of the fewest equal parts that are no larger than `most`, in whole units.
FG_INLINE i64 share(i64 total, i64 most, i64 unit) {
    return FG_CEIL_DIVIDE(FG_CEIL_DIVIDE(total, FG_CEIL_DIVIDE(total, most)), unit) * unit;
}
