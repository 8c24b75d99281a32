// Moves between the caller's tensors and attention's padded, aligned matrices.
#pragma once

#include "attention_matmul.h"
#include "transpose.h"

#define ROWS_AHEAD 8  // rows of one head lie too far apart for the hardware to fetch them in advance

FG_INLINE i64 round_up(i64 number, i64 multiple) { return (number + multiple - 1) / multiple * multiple; }

// A matrix of the caller's, in float32 or bfloat16, or of bools, which are read as 0 and 1.
typedef struct {
    u8 *first;
    i64 row, column, itemsize;  // strides are in bytes
} operand;

FG_INLINE void *address(operand m, i64 row, i64 column) { return m.first + row * m.row + column * m.column; }
FG_INLINE operand part_of(operand m, i64 row, i64 column) {
    return (operand){address(m, row, column), m.row, m.column, m.itemsize};
}

FG_OUTLINE void clear(matrix m, i64 rows) {
    for (i64 i = 0; i < rows * m.row; i += FG_LANES) *vector_at(m, 0, i) = splat_f32(0);
}

FG_OUTLINE vf32 load_unusual(const void *p, i64 stride, i64 itemsize, int n) {
    if (itemsize == 1) return where_f32(load_bool(p, stride, n) & first_lanes(n), splat_f32(1), splat_f32(0));
    const vf32 loaded = itemsize == 4 ? load_f32(p, stride / 4, n) : load_bf16(p, stride / 2, n);
    return where_f32(first_lanes(n), loaded, splat_f32(0));
}

// The part of a row that starts at `column`, followed by zeros.
FG_INLINE vf32 load_padded(operand m, i64 row, i64 column, i64 columns) {
    const void *p = address(m, row, column);
    if (FG_LIKELY(m.itemsize > 1 && m.column == m.itemsize && column + FG_LANES <= columns))
        return m.itemsize == 4 ? load_f32(p, 1, FG_LANES) : load_bf16(p, 1, FG_LANES);
    return load_unusual(p, m.column, m.itemsize, FG_MIN(columns - column, FG_LANES));
}

// Returns the largest magnitude, or NaN if there is one. As integers, magnitudes keep their order and NaN is on top.
FG_OUTLINE f32 pack(matrix target, operand source, i64 rows, i64 columns, f32 factor) {
    vi32 largest = splat_i32(0);
    for (i64 row = 0; row < rows; row++) {
        for (i64 column = 0; column < columns; column += FG_LANES) {
            __builtin_prefetch(address(source, row + ROWS_AHEAD, column));
            const vf32 value = *vector_at(target, row, column) = load_padded(source, row, column, columns) * factor;
            largest = maximum_i32(largest, (vi32)abs_f32(value));
        }
    }
    clear(from(target, rows, 0), round_up(rows, 16) - rows);
    return ((vf32)reduce_maximum_i32(largest))[0];
}

FG_OUTLINE void unpack(operand target, matrix source, i64 rows, i64 columns) {
    for (i64 row = 0; row < rows; row++) {
        for (i64 column = 0; column < columns; column += FG_LANES) {
            __builtin_prefetch(address(target, row + ROWS_AHEAD, column), 1);
            const int n = FG_MIN(columns - column, FG_LANES);
            if (target.itemsize == 4) store_f32(address(target, row, column), 1, n, *vector_at(source, row, column));
            else store_bf16(address(target, row, column), 1, n, *vector_at(source, row, column));
        }
    }
}

// A vector for each column of the square that starts at `row` and `column`. It has zeros beyond the edges.
FG_INLINE void load_transposed(vf32 *vectors, operand source, i64 row, i64 column, i64 rows, i64 columns) {
    FG_UNROLLED for (int i = 0; i < FG_LANES; i++)
        vectors[i] = row + i < rows ? load_padded(source, row + i, column, columns) : splat_f32(0);
    transpose_vectors(vectors);
}

// The sizes are rounded up to whole vectors.
FG_OUTLINE void transpose(matrix target, matrix source, i64 rows, i64 columns) {
    for (i64 row = 0; row < rows; row += FG_LANES) {
        for (i64 column = 0; column < columns; column += FG_LANES) {
            vf32 vectors[FG_LANES];
            FG_UNROLLED for (int i = 0; i < FG_LANES; i++) vectors[i] = *vector_at(source, row + i, column);
            transpose_vectors(vectors);
            FG_UNROLLED for (int i = 0; i < FG_LANES; i++) *vector_at(target, column + i, row) = vectors[i];
        }
    }
}

// Adds a mask, or where one of bools is true, writes `fill`.
FG_OUTLINE void apply_transposed(matrix target, operand source, i64 rows, i64 columns, f32 fill) {
    for (i64 row = 0; row < rows; row += FG_LANES) {
        for (i64 column = 0; column < columns; column += FG_LANES) {
            vf32 vectors[FG_LANES];
            load_transposed(vectors, source, row, column, rows, columns);
            FG_UNROLLED for (int i = 0; i < FG_LANES; i++) {
                vf32 *p = vector_at(target, column + i, row);
                const vf32 filled = where_f32(ne_f32(vectors[i], splat_f32(0)), splat_f32(fill), *p);
                *p = source.itemsize == 1 ? filled : *p + vectors[i];
            }
        }
    }
}
