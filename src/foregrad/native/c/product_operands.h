// What a matrix product is asked to do.
#pragma once

#include "product_tile.h"

typedef f32 element;
typedef matrix operand;
#define load_elements load_f32
#define store_elements store_f32

typedef struct {
    operand first;
    i64 stride;
} batch;

typedef struct {
    batch a, b, addend, c;
    i64 count, rows, columns, depth, is_packed;
} product;

FG_INLINE operand member(batch x, i64 index) { return x.first.first += index * x.stride, x.first; }

// The size of each of the fewest equal parts that are no larger than `most`, in whole units.
FG_INLINE i64 share(i64 total, i64 most, i64 unit) {
    return FG_CEIL_DIVIDE(FG_CEIL_DIVIDE(total, FG_CEIL_DIVIDE(total, most)), unit) * unit;
}
