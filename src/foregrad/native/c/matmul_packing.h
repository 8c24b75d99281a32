// The copies that lay the operands of a matmul out for its tile, and the one that brings sums back.
#pragma once

#include "matmul_operands.h"

FG_INLINE upcoming lines_of(operand x, i64 rows, i64 columns) {
    const i64 size = sizeof(element);
    if (rows <= 0 || columns <= 0) return (upcoming){0};
    if (x.column == 1) return (upcoming){(char *)x.first, 0, columns * size, x.row * size, rows};
    return (upcoming){(char *)x.first, 0, rows * size, x.column * size, x.row == 1 ? columns : 0};
}

FG_INLINE vf32 paired(vf32 first, vf32 second) { return (vf32)((vi32)first >> 16 & 0xffff | (vi32)second); }

// One step for each of some rows or columns, which are `stride` apart. A pair's second element is `next` further, or
// is zero if `is_alone`.
FG_INLINE vf32 load_across(const element *source, i64 next, int is_alone, i64 stride, int lanes) {
    const vf32 first = load_elements(source, stride, lanes);
    if (STEP_ELEMENTS == 1) return first;
    return paired(first, is_alone ? splat_f32(0) : load_elements(source + next, stride, lanes));
}

// The steps of one row or column that start at `source`, where `count` elements are left.
FG_INLINE vf32 load_along(const element *source, i64 stride, i64 count) {
    const int lanes = FG_MIN(FG_LANES, STEPS(count)), whole = FG_MIN(FG_LANES, count / STEP_ELEMENTS);
    if (STEP_ELEMENTS == 1) return load_elements(source, stride, lanes);
    if (stride == 1 && whole == lanes) return load_f32((const f32 *)source, 1, lanes);
    const vf32 seconds = whole ? load_elements(source + stride, 2 * stride, whole) : splat_f32(0);
    return paired(load_elements(source, 2 * stride, lanes), where_f32(first_lanes(whole), seconds, splat_f32(0)));
}

// How far the second element of a pair is from the first, which is at `at` in a list of `count`.
FG_INLINE i64 to_second(const i64 *list, i64 at, i64 count) {
    return STEP_ELEMENTS > 1 && at + 1 < count ? listed(list, at + 1) - listed(list, at) : 0;
}

FG_INLINE void transpose_square(const element *source, i64 stride, f32 *target) {
    vf32 rows[FG_LANES];
    FG_UNROLLED for (int i = 0; i < FG_LANES; i++) rows[i] = load_along(source + i * stride, 1, FG_LANES * STEP_ELEMENTS);
    transpose_vectors(rows);
    FG_UNROLLED for (int i = 0; i < FG_LANES; i++) store_f32(target + i * TILE_COLUMNS, 1, FG_LANES, rows[i]);
}

// The column stride leads only to the first column of a panel.
FG_INLINE matrix panels_at(f32 *first, i64 k) { return (matrix){first, TILE_COLUMNS, STEPS(k)}; }

// Cuts x into panels of TILE_COLUMNS, each stored step by step and padded to whole vectors. Only contiguous rows can be
// given as a list. A whole panel has `steps`, of which x may be only some.
FG_OUTLINE void pack_steps(operand x, const i64 *list, i64 rows, i64 columns, f32 *panels, i64 steps) {
    const i64 square = FG_LANES * STEP_ELEMENTS;
    if (x.column == 1) {
        const i64 whole = columns / TILE_COLUMNS * TILE_COLUMNS;
        for (i64 row = 0; row < rows; row += STEP_ELEMENTS) {
            const element *source = x.first + past_first(list, row) * x.row;
            const i64 next = to_second(list, row, rows) * x.row, is_alone = row + 1 == rows;
            f32 *target = panels + row / STEP_ELEMENTS * TILE_COLUMNS;
            for (i64 start = 0; start < whole; start += TILE_COLUMNS)
                FG_UNROLLED for (int at = 0; at < TILE_COLUMNS; at += FG_LANES) {
                    const vf32 lanes = load_across(source + start + at, next, is_alone, 1, FG_LANES);
                    store_f32(target + start * steps + at, 1, FG_LANES, lanes);
                }
            for (i64 at = whole; at < columns; at += FG_LANES) {
                const vf32 lanes = load_across(source + at, next, is_alone, 1, FG_MIN(FG_LANES, columns - at));
                store_f32(target + whole * steps + at - whole, 1, FG_LANES, lanes);
            }
        }
        return;
    }
    for (i64 column = 0; column < columns; column += FG_LANES) {
        f32 *target = panels + column / TILE_COLUMNS * TILE_COLUMNS * steps + column % TILE_COLUMNS;
        const int lanes = FG_MIN(FG_LANES, columns - column);
        i64 row = 0;
        for (; x.row == 1 && lanes == FG_LANES && row + square <= rows; row += square)
            transpose_square(from(x, row, column).first, x.column, target + row / STEP_ELEMENTS * TILE_COLUMNS);
        for (; row < rows; row += STEP_ELEMENTS)
            store_f32(target + row / STEP_ELEMENTS * TILE_COLUMNS, 1, FG_LANES,
                      load_across(from(x, row, column).first, x.row, row + 1 == rows, x.column, lanes));
    }
}

FG_INLINE void pack(operand x, const i64 *list, i64 rows, i64 columns, f32 *panels) {
    pack_steps(x, list, rows, columns, panels, STEPS(rows));
}

#define STAGED_ROWS 8

// A few rows at a time are first computed into `staged`, or the columns of one panel if `is_transposed`.
FG_OUTLINE void pack_computed(tile_function prologue, int is_transposed, i64 rows, i64 columns, f32 *panels, element *staged) {
    const i64 height = is_transposed ? rows : STAGED_ROWS, width = is_transposed ? TILE_COLUMNS : columns;
    for (i64 row = 0; row < rows; row += height) for (i64 column = 0; column < columns; column += width) {
        const i64 down = FG_MIN(height, rows - row), across = FG_MIN(width, columns - column);
        run_on_tile(prologue, row, column, down, across, staged);
        const operand part = is_transposed ? (operand){staged, 1, down} : (operand){staged, across, 1};
        pack_steps(part, 0, down, across, panels + column * STEPS(rows) + STEPS(row) * TILE_COLUMNS, STEPS(rows));
    }
}

// What it reads of the first tensor that has both rows and columns.
FG_INLINE upcoming lines_read_by(tile_function f, i64 rows, i64 columns) {
    for (const i64 *terms = f.words + 2; terms < f.words + 2 + TERMS * f.words[1]; terms += TERMS) {
        const char *first = (char *)(terms[0] + f.row * terms[1] + f.column * terms[2]);
        if (terms[1] && terms[2] > terms[1]) return (upcoming){first, 0, rows * terms[1], terms[2], columns};
        if (terms[1] && terms[2]) return (upcoming){first, 0, columns * terms[2], terms[1], rows};
    }
    return (upcoming){0};
}

#define SLOTS(k) ((STEPS(k) + 2) * SLOT)  // for a whole tile, with a line more to spread tiles over the cache

// Copies rows of a transposed matrix, so that each tile's steps along K follow each other.
FG_OUTLINE void pack_transposed(operand x, const i64 *list, i64 rows, i64 k, f32 *slots) {
    for (i64 at = 0; at < k; at += STEP_ELEMENTS) {
        const element *source = x.first + past_first(list, at) * x.column;
        const i64 next = to_second(list, at, k) * x.column, is_alone = at + 1 == k;
        f32 *target = slots + at / STEP_ELEMENTS * SLOT;
        i64 row = 0;
        for (; row + SLOT <= rows; row += TILE_ROWS, target += SLOTS(k)) {
            if (IS_NARROW) store_f32(target, 1, SLOT, load_across(source + row, next, is_alone, 1, SLOT));
            else __builtin_memcpy(target, source + row, SLOT * sizeof(f32));
        }
        for (; row < rows; row += TILE_ROWS, target += SLOTS(k))
            store_f32(target, 1, SLOT, load_across(source + row, next, is_alone, 1, FG_MIN(TILE_ROWS, rows - row)));
    }
}

FG_INLINE void pack_rows(operand x, const i64 *list, i64 rows, i64 k, matrix target) {
    for (i64 row = 0; row < rows; row++) for (i64 at = 0; at < k; at += FG_LANES * STEP_ELEMENTS) {
        const vf32 loaded = load_along(from(x, past_first(list, row), at).first, x.column, k - at);
        store_f32(from(target, row, at / STEP_ELEMENTS).first, 1, FG_LANES, loaded);
    }
}

FG_INLINE void store_sum(const f32 *sum, const element *term, i64 term_stride, element *target, i64 stride, int lanes) {
    const vf32 loaded = load_f32(sum, 1, FG_LANES);
    store_elements(target, stride, lanes, term ? loaded + load_elements(term, term_stride, lanes) : loaded);
}

// The rows of `sums` have room for whole vectors. The addend may be absent.
FG_OUTLINE void store_sums(matrix sums, operand addend, operand c, i64 rows, i64 columns) {
    const i64 whole = c.column == 1 && (!addend.first || addend.column == 1) ? columns / FG_LANES * FG_LANES : 0;
    for (i64 row = 0; row < rows; row++) {
        const f32 *sum = from(sums, row, 0).first;
        const element *term = addend.first ? from(addend, row, 0).first : 0;
        element *target = from(c, row, 0).first;
        for (i64 at = 0; at < whole; at += FG_LANES) store_sum(sum + at, term ? term + at : 0, 1, target + at, 1, FG_LANES);
        for (i64 at = whole; at < columns; at += FG_LANES)
            store_sum(sum + at, term ? term + at * addend.column : 0, addend.column, target + at * c.column, c.column,
                      FG_MIN(FG_LANES, columns - at));
    }
}
