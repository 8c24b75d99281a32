// Generated kernels that work on one tile. A mask that is never stored has one compute each block of it that is not
// known to be constant. Others change the scores and their gradient.
#pragma once

#include "attention_mask.h"

#define BLOCK 64
#define SQUARES_ACROSS (BLOCK / SQUARE)

// A program is a table with the kernel, the number of its arguments, and a term of each argument for each of these.
typedef struct {
    i64 one, batch, head, query, key, queries, keys;
    void *target, *scores;
} tile_place;
#define TERMS (sizeof(tile_place) / sizeof(i64))

FG_INLINE const i64 *next_program(const i64 *program) { return program + 2 + TERMS * program[1]; }

FG_OUTLINE void run_program(const i64 *program, const tile_place *place) {
    const i64 count = program[1], *factors = &place->one;
    fg_word words[count];
    for (i64 i = 0; i < count; i++) {
        words[i].number = 0;
        for (int term = 0; term < TERMS; term++) words[i].number += factors[term] * program[2 + TERMS * i + term];
    }
    ((fg_kernel)((const fg_word *)program[0])[1].pointer)(0, 1, words);
}

typedef struct {
    const i64 *program;
    const f32 *lowest, *highest;  // for each block of keys
    i64 itemsize, batch, head, query, queries;
    f32 fill;
    i64 key;  // the first of the block that is at hand, or -1
    square squares[SQUARES_ACROSS * SQUARES_ACROSS];
    f32 values[BLOCK * BLOCK];
} formula;

// What the block's scores get in place of themselves, or have added. NaN unless it is the same for all.
FG_INLINE f32 constant_of(const formula *f, i64 key) {
    const f32 low = f->lowest[key / BLOCK];
    return low != f->highest[key / BLOCK] ? __builtin_nanf("") : f->itemsize == 1 && low ? f->fill : low;
}

// The block that starts at `key`. Its squares are surveyed too.
FG_OUTLINE operand compute_block(formula *f, i64 key, i64 keys) {
    f->key = key;
    const f32 constant = constant_of(f, key);
    if (constant == constant) {
        const f32 given = f->lowest[key / BLOCK];
        for (int at = 0; at < SQUARES_ACROSS * SQUARES_ACROSS; at++) f->squares[at] = (square){constant, given == 0};
        if (f->itemsize == 1) __builtin_memset(f->values, given != 0, 1);
        else f->values[0] = constant;
        return (operand){(u8 *)f->values, 0, 0, f->itemsize == 1 ? 1 : sizeof(f32)};
    }
    run_program(f->program, &(tile_place){1, f->batch, f->head, f->query, key, f->queries, keys, f->values});
    const operand block = {(u8 *)f->values, keys * f->itemsize, f->itemsize, f->itemsize};
    for (i64 row = 0; row < f->queries; row += SQUARE) for (i64 column = 0; column < keys; column += SQUARE) {
        const i64 rows = FG_MIN(f->queries - row, SQUARE), columns = FG_MIN(keys - column, SQUARE);
        f->squares[row / SQUARE * SQUARES_ACROSS + column / SQUARE] =
            survey_square(part_of(block, row, column), f->fill, rows, columns);
    }
    return block;
}
