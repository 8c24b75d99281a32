// Finds the rows of a gradient that are all zeros, as those of padding and of tokens without a label are.
//
// Skipping them changes no result. One zero row of A is multiplied for all the others, so an infinity in B still makes
// them NaN. A step along K is left out only if what its zeros would multiply is finite.
#pragma once

#include "matmul_operands.h"

#define MIN_SKIPPED_SHARE 8   // one row in this many must be zero, to repay moving the results
#define MIN_SKIPPING_SIZE 32  // of each dimension
#define GLANCES 96            // at rows, before a survey of all. Other threads wait for their cache misses
#define SLAB_COLUMNS 256      // of C, which are spread out and finished together

// Whether each element times `factor` is zero. For a factor of 0, that is whether they are finite.
FG_INLINE int vanishes(const element *row, i64 length, f32 factor) {
    for (i64 at = 0; at < length; at += FG_LANES) {
        const vf32 scaled = load_elements(row + at, 1, FG_MIN(FG_LANES, length - at)) * factor;
        if (any_lane(ne_f32(scaled, splat_f32(0)) & first_lanes(FG_MIN(FG_LANES, length - at)))) return 0;
    }
    return 1;
}

// Of the rows of A, or else of the steps along K, each of which has a contiguous part of both A and B.
typedef struct {
    gemm p;
    int is_along_k;
    i64 count, *kept;
} zero_survey;

// It looks at no more than `most` elements of each part.
FG_INLINE int is_skipped(const zero_survey *s, i64 index, i64 most) {
    const gemm *p = &s->p;
    if (!s->is_along_k)
        return vanishes(from(p->a.first, index, 0).first, FG_MIN(p->k, most), 1) &&
               (!p->rider.k || vanishes(from(p->rider.a, index, 0).first, p->rider.k, 1));
    const element *left = from(p->a.first, 0, index).first, *right = from(p->b.first, index, 0).first;
    const i64 rows = FG_MIN(p->rows, most), columns = FG_MIN(p->columns, most);
    if (vanishes(left, rows, 1)) return vanishes(right, columns, 0);
    return vanishes(right, columns, 1) && vanishes(left, rows, 0);
}

static void survey_zeros(void *shared, int thread, int threads) {
    const zero_survey *s = shared;
    for (i64 index = thread; index < s->count; index += threads) s->kept[index] = !is_skipped(s, index, __INT64_MAX__);
}

// The indices to multiply, in order, with the first skipped one among them.
typedef struct {
    i64 *indices;  // null if too few are skipped. The caller frees it
    i64 count, stand_in;  // the position of that skipped one
    int is_along_k;
} live_indices;

static live_indices find_live(const fg_runtime *runtime, int threads, gemm p) {
    zero_survey s = {p, p.a.first.column != 1};
    const int is_contiguous = !s.is_along_k || (p.a.first.row == 1 && p.b.first.column == 1 && !p.prologue);
    if (!is_contiguous || (p.rider.k && p.rider.a.column != 1) || FG_MIN(FG_MIN(p.rows, p.columns), p.k) < MIN_SKIPPING_SIZE) return (live_indices){0};
    s.count = s.is_along_k ? p.k : p.rows;
    i64 likely = 0;
    // By the golden ratio, which no period of the rows follows. Most gradients have no zero row at all.
    for (u32 glance = 0; glance < (likely ? GLANCES : GLANCES / 4); glance++)
        likely += is_skipped(&s, (u64)(glance * 0x9e3779b9u) * s.count >> 32, FG_LANES);
    if (likely * MIN_SKIPPED_SHARE < GLANCES * 3 / 4 || !(s.kept = malloc(s.count * sizeof(i64)))) return (live_indices){0};
    fg_parallel(runtime, threads, survey_zeros, &s);
    live_indices live = {s.kept, 0, -1, s.is_along_k};
    for (i64 index = 0; index < s.count; index++) {
        if (!s.kept[index] && live.stand_in >= 0) continue;
        if (!s.kept[index]) live.stand_in = live.count;
        live.indices[live.count++] = index;
    }
    if ((s.count - live.count) * MIN_SKIPPED_SHARE < s.count) free(live.indices), live.indices = 0;
    return live;
}

// The first rows of C hold the results for the live rows. Moves some columns of each to its place.
static void spread_rows(live_indices live, operand c, i64 rows, i64 columns) {
    element of_zeros[SLAB_COLUMNS];
    __builtin_memcpy(of_zeros, from(c, live.stand_in, 0).first, columns * sizeof(element));
    for (i64 row = rows - 1, at = live.count - 1; row > live.stand_in; row--) {
        const element *source = live.indices[at] == row ? from(c, at--, 0).first : of_zeros;
        __builtin_memmove(from(c, row, 0).first, source, columns * sizeof(element));
    }
}
