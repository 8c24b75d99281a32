// The copies that lay the operands of a matmul out for its tile, as float32, and the one that brings sums back.
#pragma once

#include "matmul_operands.h"

FG_INLINE upcoming lines_of(operand x, i64 rows, i64 columns) {
    const i64 size = sizeof(element);
    if (rows <= 0 || columns <= 0) return (upcoming){0};
    if (x.column == 1) return (upcoming){(char *)x.first, 0, columns * size, x.row * size, rows};
    return (upcoming){(char *)x.first, 0, rows * size, x.column * size, x.row == 1 ? columns : 0};
}

FG_INLINE void transpose_square(const element *source, i64 stride, f32 *target) {
    vf32 rows[FG_LANES];
    FG_UNROLLED for (int i = 0; i < FG_LANES; i++) rows[i] = load_elements(source + i * stride, 1, FG_LANES);
    transpose_vectors(rows);
    FG_UNROLLED for (int i = 0; i < FG_LANES; i++) store_f32(target + i * TILE_COLUMNS, 1, FG_LANES, rows[i]);
}

// The column stride leads only to the first column of a panel.
FG_INLINE matrix panels_at(f32 *first, i64 rows) { return (matrix){first, TILE_COLUMNS, rows}; }

// Cuts x into panels of TILE_COLUMNS, each stored row by row and padded to whole vectors. Only contiguous rows can be
// given as a list.
FG_OUTLINE void pack(operand x, const i64 *list, i64 rows, i64 columns, f32 *panels) {
    if (x.column == 1) {
        const i64 whole = columns / TILE_COLUMNS * TILE_COLUMNS;
        for (i64 row = 0; row < rows; row++) {
            const element *source = x.first + past_first(list, row) * x.row;
            f32 *target = panels + row * TILE_COLUMNS;
            for (i64 start = 0; start < whole; start += TILE_COLUMNS)
                FG_UNROLLED for (int at = 0; at < TILE_COLUMNS; at += FG_LANES)
                    store_f32(target + start * rows + at, 1, FG_LANES, load_elements(source + start + at, 1, FG_LANES));
            for (i64 at = 0; at < columns - whole; at += FG_LANES) {
                const vf32 lanes = load_elements(source + whole + at, 1, FG_MIN(FG_LANES, columns - whole - at));
                store_f32(target + whole * rows + at, 1, FG_LANES, lanes);
            }
        }
        return;
    }
    for (i64 column = 0; column < columns; column += FG_LANES) {
        f32 *target = panels + column / TILE_COLUMNS * TILE_COLUMNS * rows + column % TILE_COLUMNS;
        const int lanes = FG_MIN(FG_LANES, columns - column);
        i64 row = 0;
        for (; x.row == 1 && lanes == FG_LANES && row + FG_LANES <= rows; row += FG_LANES)
            transpose_square(from(x, row, column).first, x.column, target + row * TILE_COLUMNS);
        for (; row < rows; row++)
            store_f32(target + row * TILE_COLUMNS, 1, FG_LANES,
                      load_elements(from(x, row, column).first, x.column, lanes));
    }
}

#define SLOTS(k) (((k) + 2) * SLOT)  // for a whole tile, with a line more to spread tiles over the cache

FG_INLINE void copy_slot(f32 *target, const element *source) {
    if (IS_NARROW) store_f32(target, 1, SLOT, load_elements(source, 1, SLOT));
    else __builtin_memcpy(target, source, SLOT * sizeof(f32));
}

// Copies rows of a transposed matrix, so that each tile's steps along K follow each other.
FG_OUTLINE void pack_transposed(operand x, const i64 *steps, i64 rows, i64 k, f32 *slots) {
    for (i64 step = 0; step < k; step++) {
        const element *source = x.first + past_first(steps, step) * x.column;
        f32 *target = slots + step * SLOT;
        i64 row = 0;
        for (; row + SLOT <= rows; row += TILE_ROWS, target += SLOTS(k))
            copy_slot(target, source + row);
        for (; row < rows; row += TILE_ROWS, target += SLOTS(k))
            store_f32(target, 1, SLOT, load_elements(source + row, 1, FG_MIN(TILE_ROWS, rows - row)));
    }
}

FG_INLINE void pack_rows(operand x, const i64 *list, i64 rows, i64 columns, matrix target) {
    for (i64 row = 0; row < rows; row++) for (i64 at = 0; at < columns; at += FG_LANES) {
        const element *source = from(x, past_first(list, row), at).first;
        const vf32 loaded = load_elements(source, x.column, FG_MIN(FG_LANES, columns - at));
        store_f32(from(target, row, at).first, 1, FG_LANES, loaded);
    }
}

// The rows of `sums` have room for whole vectors. The addend may be absent.
FG_OUTLINE void store_sums(matrix sums, operand addend, operand c, i64 rows, i64 columns) {
    for (i64 row = 0; row < rows; row++) for (i64 at = 0; at < columns; at += FG_LANES) {
        const int lanes = FG_MIN(FG_LANES, columns - at);
        vf32 sum = load_f32(from(sums, row, at).first, 1, FG_LANES);
        if (addend.first) sum += load_elements(from(addend, row, at).first, addend.column, lanes);
        store_elements(from(c, row, at).first, c.column, lanes, sum);
    }
}
