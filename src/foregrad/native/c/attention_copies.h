// Moves between the caller's tensors and attention's padded, aligned matrices.
#pragma once

#include "attention_product.h"

#define ROWS_AHEAD 8  // rows of one head lie too far apart for the hardware to fetch them in advance

FG_INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
FG_INLINE i64 round_up(i64 number, i64 multiple) { return (number + multiple - 1) / multiple * multiple; }

FG_OUTLINE void clear(matrix m, i64 rows) {
    for (i64 i = 0; i < rows * m.row; i += FG_LANES) *vector_at(m, 0, i) = splat_f32(0);
}

FG_OUTLINE vf32 load_unusual(const f32 *p, i64 stride, int n) {
    return where_f32(first_lanes(n), load_f32(p, stride, n), splat_f32(0));
}

// The part of a row that starts at `column`, followed by zeros.
FG_INLINE vf32 load_padded(matrix m, i64 row, i64 column, i64 columns) {
    const f32 *p = from(m, row, column).data;
    if (FG_LIKELY(m.column == 1 && column + FG_LANES <= columns)) return load_f32(p, 1, FG_LANES);
    return load_unusual(p, m.column, least(columns - column, FG_LANES));
}

// Returns the largest magnitude, or NaN if there is one. As integers, magnitudes keep their order and NaN is on top.
FG_OUTLINE f32 pack(matrix target, matrix source, i64 rows, i64 columns, f32 factor) {
    vi32 largest = splat_i32(0);
    for (i64 row = 0; row < rows; row++) {
        for (i64 column = 0; column < columns; column += FG_LANES) {
            __builtin_prefetch(from(source, row + ROWS_AHEAD, column).data);
            const vf32 value = *vector_at(target, row, column) = load_padded(source, row, column, columns) * factor;
            largest = maximum_i32(largest, (vi32)abs_f32(value));
        }
    }
    clear(from(target, rows, 0), round_up(rows, 16) - rows);
    return ((vf32)reduce_maximum_i32(largest))[0];
}

FG_OUTLINE void unpack(matrix target, matrix source, i64 rows, i64 columns) {
    for (i64 row = 0; row < rows; row++) {
        for (i64 column = 0; column < columns; column += FG_LANES) {
            __builtin_prefetch(from(target, row + ROWS_AHEAD, column).data, 1);
            const int n = least(columns - column, FG_LANES);
            store_f32(from(target, row, column).data, 1, n, *vector_at(source, row, column));
        }
    }
}

#define ZIPPED_LANE(lane, half) ((lane) / 2 + (lane) % 2 * FG_LANES + (half) * FG_LANES / 2)
#ifdef __clang__
#define ZIP(a, b, half) __builtin_shufflevector(a, b, FG_FOR_LANES32(ZIPPED_LANE, half))
#else
#define ZIP(a, b, half) __builtin_shuffle(a, b, (vi32){FG_FOR_LANES32(ZIPPED_LANE, half)})
#endif

// Writes the transpose of the source, or adds it to the target.
FG_OUTLINE void transpose(matrix target, matrix source, i64 rows, i64 columns, int accumulates) {
    for (i64 row = 0; row < rows; row += FG_LANES) {
        for (i64 column = 0; column < columns; column += FG_LANES) {
            vf32 square[FG_LANES], zipped[FG_LANES];
            for (int i = 0; i < FG_LANES; i++)
                square[i] = row + i < rows ? load_padded(source, row + i, column, columns) : splat_f32(0);
            UNROLLED for (int round = 1; round < FG_LANES; round *= 2) {
                UNROLLED for (int i = 0; i < FG_LANES / 2; i++) {
                    zipped[2 * i] = ZIP(square[i], square[i + FG_LANES / 2], 0);
                    zipped[2 * i + 1] = ZIP(square[i], square[i + FG_LANES / 2], 1);
                }
                UNROLLED for (int i = 0; i < FG_LANES; i++) square[i] = zipped[i];
            }
            vf32 *p = vector_at(target, column, row);
            const i64 step = target.row / FG_LANES;
            if (accumulates) {
                UNROLLED for (int i = 0; i < FG_LANES; i++) p[i * step] += square[i];
            } else {
                UNROLLED for (int i = 0; i < FG_LANES; i++) p[i * step] = square[i];
            }
        }
    }
}
