// The small matmuls inside attention. Their operands are in cache, and padded so that no edge is partial.
#pragma once

#define ROW_MULTIPLE 8

// The most vectors in a row of the register tile.
#if FG_AVX512 || FG_NEON
#define WIDE 4
#else
#define WIDE 2
#endif

typedef struct {
    f32 *data;
    i64 row, column;  // strides
} matrix;

FG_INLINE matrix transposed(matrix m) { return (matrix){m.data, m.column, m.row}; }
FG_INLINE matrix from(matrix m, i64 row, i64 column) {
    return (matrix){m.data + row * m.row + column * m.column, m.row, m.column};
}
FG_INLINE vf32 *vector_at(matrix m, i64 row, i64 column) { return (vf32 *)(m.data + row * m.row + column); }

FG_INLINE vf32 multiply_add(vf32 a, vf32 b, vf32 c) {
#if FG_AVX512 || FG_AVX2 || FG_NEON
    return fma_f32(a, b, c);
#else
    return a * b + c;  // `fma` may call libm
#endif
}

typedef struct {
    matrix c, a, b;
    i64 rows, k;
    f32 factor;
    int accumulates;
} gemm;

FG_INLINE void multiply_tiles(const gemm *p, i64 row, i64 end, i64 column, const int height, const int vectors) {
    const matrix a = p->a, b = from(p->b, 0, column), c = from(p->c, 0, column);
    for (; row < end; row += height) {
        vf32 sums[8][4];
        FG_UNROLLED for (int r = 0; r < height; r++)
            FG_UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat_f32(0);
        const f32 *left = a.data + row * a.row, *right = b.data;
        i64 remaining = p->k;
        do {
            FG_UNROLLED for (int r = 0; r < height; r++) {
                const vf32 element = splat_f32(left[r * a.row]);
                FG_UNROLLED for (int v = 0; v < vectors; v++)
                    sums[r][v] = multiply_add(element, ((const vf32 *)right)[v], sums[r][v]);
            }
            left += a.column, right += b.row;
        } while (--remaining);
        const vf32 factor = splat_f32(p->factor);
        vf32 *target = vector_at(c, row, 0);
        if (p->accumulates) {
            FG_UNROLLED for (int r = 0; r < height; r++, target += c.row / FG_LANES)
                FG_UNROLLED for (int v = 0; v < vectors; v++) target[v] = multiply_add(sums[r][v], factor, target[v]);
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
        const int vectors = remaining == WIDE + 1 ? 3 : remaining < WIDE ? remaining : WIDE;  // 1 alone is slow
        if (vectors == WIDE) {
            const i64 in_sixes = (rows + 3) / 12 * 12;
            multiply_tiles(p, 0, in_sixes, column, 6, WIDE);
            multiply_tiles(p, in_sixes, rows, column, 4, WIDE);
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
