// A matmul that finds each element of A at the sum of two listed offsets, one for its row and one for its step along K.
// So a convolution's windows need no copies.
#pragma once

#include "microkernel.h"

#define TILE_COLUMNS (TILE_VECTORS * FG_LANES)
#define ROWS_OF(vectors) ((vectors) == TILE_VECTORS ? 6 : MAX_TILE_ROWS)

typedef struct {
    const f32 *a, *b, *bias;  // the bias is for each column. Without one, the sums are added to c
    f32 *c;
    const int *a_rows, *a_steps, *c_rows;     // without the last, the rows of c are c_row apart
    i64 rows, columns, steps, b_step, c_row;  // b has room for whole vectors
} indirect_matmul;

// Returns the total of all results. A last tile that is short of rows repeats its last one.
FG_INLINE vf32 multiply_columns(const indirect_matmul *p, i64 column, const int rows, const int vectors) {
    const int last_lanes = FG_MIN(FG_LANES, p->columns - column - (vectors - 1) * FG_LANES);
    vf32 total = splat_f32(0);
    for (i64 first = 0; first < p->rows; first += rows) {
        const f32 *a[MAX_TILE_ROWS], *b = p->b + column;
        FG_UNROLLED for (int r = 0; r < rows; r++) a[r] = p->a + p->a_rows[FG_MIN(first + r, p->rows - 1)];
        tile_sums sums;
        clear_sums(sums, rows, vectors);
        const i64 b_step = p->b_step;
        for (const int *step = p->a_steps, *end = step + p->steps; step < end; step++, b += b_step) {
            vf32 across[MAX_TILE_VECTORS];
            FG_UNROLLED for (int v = 0; v < vectors; v++) across[v] = load_f32(b + v * FG_LANES, 1, FG_LANES);
            FG_UNROLLED for (int r = 0; r < rows; r++) {
                const f32 down = a[r][*step];
                if (vectors == 1) sums[r][0] = fma_f32(splat_f32(down), across[0], sums[r][0]);  // it can take the load in
                else FG_UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = multiply_add(down, across[v], sums[r][v]);
            }
        }
        FG_UNROLLED for (int r = 0; r < rows; r++) {
            if (first + r >= p->rows) break;
            f32 *c = p->c + column + (p->c_rows ? p->c_rows[first + r] : (first + r) * p->c_row);
            const f32 *addend = p->bias ? p->bias + column : c;
            FG_UNROLLED for (int v = 0; v < vectors; v++) {
                const int lanes = v == vectors - 1 ? last_lanes : FG_LANES;
                const vf32 sum = sums[r][v] + load_f32(addend + v * FG_LANES, 1, lanes);
                store_f32(c + v * FG_LANES, 1, lanes, sum);
                total += sum;
            }
        }
    }
    return total;
}

#define WIDTH_CASE(vectors) \
    if (TILE_VECTORS >= vectors && p.columns - column > (vectors - 1) * FG_LANES) \
        total += multiply_columns(&p, column, ROWS_OF(vectors), vectors); \
    else

// Returns whether all is finite, with whatever follows b's columns in their last vector.
FG_OUTLINE int multiply_indirectly(const indirect_matmul p) {
    vf32 total = splat_f32(0);
    for (i64 column = 0; column < p.columns; column += TILE_COLUMNS) {
        WIDTH_CASE(4) WIDTH_CASE(3) WIDTH_CASE(2) WIDTH_CASE(1) {}
    }
    return !has_nonfinite(total);
}
