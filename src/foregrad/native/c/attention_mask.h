// A survey of a mask. It is made once, and tells every head which scores it can skip or leave as they are.
#pragma once

#include "attention_copies.h"

#define SQUARE 16  // queries and keys

typedef struct {
    f32 largest;  // or NaN
    i32 is_zero;
} square;

typedef struct {
    operand mask;
    f32 fill;                // what a mask of bools puts in place of scores
    i64 sizes[4], steps[2];  // a size is 1 where the mask repeats itself. The steps of batches and heads are in bytes
    i64 down, across;        // squares for each head
    square *squares;
} survey;

// Returns the number of squares.
FG_INLINE i64 plan_survey(survey *s, operand mask, f32 fill, const i64 *strides, const i64 *sizes) {
    *s = (survey){mask, fill};
    for (int dim = 0; dim < 4; dim++) s->sizes[dim] = strides[dim] || dim == 3 ? sizes[dim] : 1;
    s->steps[0] = strides[0] * mask.itemsize, s->steps[1] = strides[1] * mask.itemsize;
    s->down = round_up(s->sizes[2], SQUARE) / SQUARE, s->across = round_up(s->sizes[3], SQUARE) / SQUARE;
    return mask.first ? s->sizes[0] * s->sizes[1] * s->down * s->across : 0;
}

FG_INLINE square survey_square(operand mask, f32 fill, i64 rows, i64 columns) {
    vf32 largest = splat_f32(-__builtin_inff());
    vbool is_nonzero = splat_bool(0);
    for (i64 column = 0; column < columns; column += FG_LANES) {
        const vbool is_inside = first_lanes(FG_MIN(columns - column, FG_LANES));
        for (i64 row = 0; row < rows; row++) {
            vf32 value = load_padded(mask, row, column, columns);
            const vbool matters = ne_f32(value, splat_f32(0));
            if (mask.itemsize == 1) value = where_f32(matters, splat_f32(fill), value);
            largest = where_f32(is_inside, maximum_f32(largest, value), largest);
            is_nonzero |= matters;
        }
    }
    return (square){reduce_maximum_f32(largest)[0], !any_lane(is_nonzero)};
}

static void make_survey(void *data, int thread, int threads) {
    const survey *s = data;
    const i64 strips = s->sizes[0] * s->sizes[1] * s->down;
    for (i64 strip = strips * thread / threads; strip < strips * (thread + 1) / threads; strip++) {
        const i64 head = strip / s->down, query = strip % s->down * SQUARE;
        operand rows = part_of(s->mask, query, 0);
        rows.first += head / s->sizes[1] * s->steps[0] + head % s->sizes[1] * s->steps[1];
        for (i64 key = 0; key < s->sizes[3]; key += SQUARE) {
            const i64 height = FG_MIN(s->sizes[2] - query, SQUARE), width = FG_MIN(s->sizes[3] - key, SQUARE);
            s->squares[strip * s->across + key / SQUARE] = survey_square(part_of(rows, 0, key), s->fill, height, width);
        }
    }
}

// One head's squares from some query on.
typedef struct {
    const square *first;
    i64 pitch;
} squares;

FG_INLINE squares squares_from(const survey *s, i64 batch, i64 head, i64 query) {
    const i64 strip = (batch % s->sizes[0] * s->sizes[1] + head % s->sizes[1]) * s->down + query % s->sizes[2] / SQUARE;
    return (squares){s->squares + strip * s->across, s->down > 1 ? s->across : 0};
}

FG_INLINE square square_at(squares s, u64 query, u64 key) { return s.first[query / SQUARE * s.pitch + key / SQUARE]; }
