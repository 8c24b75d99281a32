// dropout(softmax(scale Q K' + mask)) V, and each query's statistics.
#pragma once

#include "attention.h"

// Weights are exp(score - level). A level is raised only by a score this far above it, so sums are seldom rescaled.
#define HEADROOM 4

typedef struct {
    f32 levels[BLOCK], totals[BLOCK];
} __attribute__((aligned(FG_BYTES))) running_softmax;

// A query that has seen only masked keys has weights of 0.
FG_INLINE vf32 finite_level(vf32 level) {
    return where_f32(eq_f32(level, splat_f32(MINUS_INFINITY)), splat_f32(0), level);
}

FG_INLINE vf32 largest_of(matrix scores, i64 rows, i64 q) {
    vf32 even = splat_f32(MINUS_INFINITY), odd = even;
    for (i64 row = 0; row < rows; row += 2) {
        even = maximum_f32(even, *vector_at(scores, row, q));
        odd = maximum_f32(odd, *vector_at(scores, FG_MIN(row + 1, rows - 1), q));
    }
    return maximum_f32(even, odd);
}

FG_OUTLINE void scale_rows(matrix m, i64 columns, vf32 factors) {
    for (int row = 0; row < FG_LANES; row++)
        for (i64 column = 0; column < columns; column += FG_LANES) *vector_at(m, row, column) *= factors[row];
}

// Turns the scores of one vector of queries into weights.
FG_INLINE void weigh(running_softmax *softmax, matrix scores, i64 rows, i64 q, matrix sums, i64 columns) {
    vf32 *level = (vf32 *)(softmax->levels + q), *total = (vf32 *)(softmax->totals + q);
    const vf32 largest = largest_of(scores, rows, q);
    const vbool rises = gt_f32(largest, *level + HEADROOM) | ne_f32(largest, largest);
    if (any_lane(rises)) {
        const vf32 factor = where_f32(rises, weight_of(*level - largest), splat_f32(1));
        *level = where_f32(rises, largest, *level), *total *= factor;
        scale_rows(from(sums, q, 0), columns, factor);
    }
    const vf32 shift = finite_level(*level);
    vf32 added = splat_f32(0);
    for (i64 row = 0; row < rows; row++) {
        vf32 *p = vector_at(scores, row, q);
        added += *p = weight_of(*p - shift);
    }
    *total += added;
}

FG_INLINE void drop(const job *j, const query_block *block, tile t, matrix weights) {
    read_kept(j, block, t);
    const kept_tile *kept = block->kept;
    const f32 factor = j->p->keep_factor;
    for (i64 row = 0; row < t.count; row++)
        for (i64 q = t.first; q < block->count; q += FG_LANES)
            *vector_at(weights, row, q) *= noise_at(kept, t.key + row, q, factor);
}

static void attend(job *j, query_block *block, matrix values, f32 *scratch, operand out, operand statistics) {
    const matrix scores = take(&scratch, BLOCK, BLOCK), sums = take(&scratch, BLOCK, j->pitch);
    running_softmax softmax;
    for (int q = 0; q < BLOCK; q++) softmax.levels[q] = MINUS_INFINITY, softmax.totals[q] = 0;
    int has_sums = 0;
    for (tile t = {0}; next_tile(j, block, &t);) {
        if (!compute_scores(j, block, &t, scores, softmax.levels)) continue;
        if (!has_sums) clear(sums, t.first);
        hide_future(j, block, t, scores, MINUS_INFINITY);
        for (i64 q = t.first; q < block->count; q += FG_LANES)
            weigh(&softmax, scores, t.count, q, sums, has_sums ? j->p->value_size : 0);
        if (block->keep.first) drop(j, block, t, scores);
        const matrix weights = transposed(from(scores, 0, t.first)), seen = from(values, t.key, 0);
        const i64 rows = round_up(block->count - t.first, FG_LANES);
        multiply(&(gemm){from(sums, t.first, 0), weights, seen, rows, t.count, 1, has_sums}, j->p->value_size);
        has_sums = 1;
    }
    if (!has_sums) clear(sums, BLOCK);
    const f32 total_of_nothing = j->p->form == SOFTMAX ? __builtin_nanf("") : j->p->form == FLASH ? 1 : __builtin_inff();
    for (i64 q = 0; q < block->count; q += FG_LANES) {
        vf32 total = *(vf32 *)(softmax.totals + q);
        total = where_f32(eq_f32(total, splat_f32(0)), splat_f32(total_of_nothing), total);
        const vf32 level = *(vf32 *)(softmax.levels + q), inverse = 1 / total;
        scale_rows(from(sums, q, 0), j->p->value_size, inverse);
        const vf32 shift = j->p->form == FLASH ? finite_level(level) + log_f32(total) : finite_level(level);
        if (has_nonfinite(where_f32(first_lanes(FG_MIN(block->count - q, FG_LANES)), shift, splat_f32(0))))
            REPORT_NOT_FINITE(j);
        for (int lane = 0; statistics.first && lane < FG_MIN(block->count - q, FG_LANES); lane++) {
            *(f32 *)address(statistics, block->start + q + lane, 0) = shift[lane];
            if (j->p->form != FLASH) *(f32 *)address(statistics, block->start + q + lane, 1) = inverse[lane];
        }
    }
    if (out.first) unpack(part_of(out, block->start, 0), sums, block->count, j->p->value_size);
}

static void forward_task(job *j, f32 *scratch, i64 batch, i64 key_head, i64 part) {
    const problem *p = j->p;
    const i64 padded_keys = round_up(p->keys, 16);
    const matrix keys = take(&scratch, padded_keys, j->pitch), values = take(&scratch, padded_keys, j->pitch);
    const matrix queries = take(&scratch, BLOCK, j->pitch), across = take(&scratch, j->pitch, BLOCK);
    const f32 largest_key = pack(keys, head_of(j, KEY, batch, key_head), p->keys, p->size, p->key_factor);
    const f32 largest_value = pack(values, head_of(j, VALUE, batch, key_head), p->keys, p->value_size, 1);
    kept_tile kept;
    formula computed;
    i64 number = 0;
    for (i64 head = key_head * p->group; head < (key_head + 1) * p->group; head++) {
        for (i64 start = 0; start < p->queries; start += BLOCK) {
            if (owner(j, number++) != part) continue;
            query_block block = block_at(j, batch, head, start, &kept, &computed);
            const operand given = part_of(head_of(j, QUERY, batch, head), start, 0);
            const f32 largest = pack(queries, given, block.count, p->size, p->query_factor);
            transpose(across, queries, block.count, p->size);
            block.keys = keys, block.across = across;
            block.score_bound = bound_on_scores(j, largest, largest_key, largest_value);
            attend(j, &block, values, scratch, head_of(j, OUT, batch, head), head_of(j, STATISTICS, batch, head));
        }
    }
}

int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    job j = new_job(given);
    j.task = forward_task;
    j.scratch_length = (2 * round_up(j.p->keys, 16) + 3 * BLOCK) * j.pitch + BLOCK * BLOCK;
    threads = useful_threads(&j, threads);
    choose_parts(&j, threads, j.p->group * round_up(j.p->queries, BLOCK) / BLOCK, 0);
    return run_job(&j, runtime, threads);
}
