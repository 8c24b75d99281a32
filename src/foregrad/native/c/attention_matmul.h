// The small matmuls inside attention. Their operands are in cache, and padded so that no edge is partial.
#pragma once

#include "microkernel.h"

#define ROW_MULTIPLE MAX_TILE_ROWS

FG_INLINE matrix transposed(matrix m) { return (matrix){m.first, m.column, m.row}; }
FG_INLINE vf32 *vector_at(matrix m, i64 row, i64 column) { return (vf32 *)(m.first + row * m.row + column); }

typedef struct {
    matrix c, a, b;
    i64 rows, k;
    f32 factor;
    int accumulates;
} gemm;

FG_INLINE void multiply_tiles(const gemm *p, i64 row, i64 end, i64 column, const int height, const int vectors) {
    const matrix a = p->a, b = from(p->b, 0, column), c = from(p->c, 0, column);
    for (; row < end; row += height) {
        tile_sums sums;
        clear_sums(sums, height, vectors);
        const f32 *left = a.first + row * a.row, *right = b.first;
        i64 remaining = p->k;
        do {
            add_step(sums, left, a.row, right, height, vectors);
            left += a.column, right += b.row;
        } while (--remaining);
        const vf32 factor = splat_f32(p->factor);
        vf32 *target = vector_at(c, row, 0);
        if (p->accumulates) {
            FG_UNROLLED for (int r = 0; r < height; r++, target += c.row / FG_LANES)
                FG_UNROLLED for (int v = 0; v < vectors; v++) target[v] = multiply_add(p->factor, sums[r][v], target[v]);
        } else {
            FG_UNROLLED for (int r = 0; r < height; r++, target += c.row / FG_LANES)
                FG_UNROLLED for (int v = 0; v < vectors; v++) target[v] = sums[r][v] * factor;
        }
    }
}

// c = factor a b, or c += that. The rows of b and c are aligned vectors. Only K is not rounded up.
FG_OUTLINE void multiply(const gemm *p, i64 columns) {
    for (i64 column = 0; column < columns;) {
        const i64 remaining = (columns - column + FG_LANES - 1) / FG_LANES, rows = p->rows;
        const int vectors = remaining == TILE_VECTORS + 1 ? 3 : FG_MIN(remaining, TILE_VECTORS);  // 1 alone is slow
        if (vectors == TILE_VECTORS) {
            const i64 in_sixes = (rows + 3) / 12 * 12;
            multiply_tiles(p, 0, in_sixes, column, 6, TILE_VECTORS);
            multiply_tiles(p, in_sixes, rows, column, 4, TILE_VECTORS);
        } else if (vectors == 3) {
            multiply_tiles(p, 0, rows, column, 4, 3);
        } else if (vectors == 2) {
            multiply_tiles(p, 0, rows, column, 8, 2);
        } else {
            multiply_tiles(p, 0, rows, column, 8, 1);
        }
        column += vectors * FG_LANES;
    }
}
