// The gradients of attention. The weights are worked out again from the statistics.
//
// When a head is shared among parts, each owns the gradients of some blocks of queries and some blocks of keys, and
// visits every tile that adds to one of them. So nothing is summed across threads.
#pragma once

#include "attention.h"

typedef struct {
    matrix keys, values, grad_keys, grad_values;              // for the whole head
    matrix queries, grad_out, grad_queries;                   // for one block
    matrix queries_across, grad_out_across, weights, slopes;  // with a lane for each query
    f32 *shifts, *factors, *offsets;                          // a weight is exp(score - shift) * factor
} workspace;

// A query's offset is its output times that output's gradient. It is summed in the order of the slopes' matmul, so
// that the two cancel exactly where one key has all the weight.
FG_OUTLINE void find_offsets(const job *j, const workspace *w, operand out, i64 count) {
    const i64 size = j->p->value_size;
    for (i64 q = 0; q < count; q += FG_LANES) {
        vf32 sum = splat_f32(0);
        for (i64 column = 0; column < size; column += FG_LANES) {
            vf32 vectors[FG_LANES];
            FG_UNROLLED for (int i = 0; i < FG_LANES; i++) __builtin_prefetch(address(out, q + i + FG_LANES, column));
            load_transposed(vectors, out, q, column, count, size);
            FG_UNROLLED for (int i = 0; i < FG_LANES; i++)
                sum = fma_f32(vectors[i], *vector_at(w->grad_out_across, column + i, q), sum);
        }
        *(vf32 *)(w->offsets + q) = sum;
    }
}

// Tells if they, and the offsets, are all finite.
FG_INLINE int read_statistics(const job *j, const workspace *w, operand statistics, i64 count) {
    int are_finite = 1;
    for (i64 q = 0; q < count; q++) {
        w->shifts[q] = *(f32 *)address(statistics, q, 0);
        w->factors[q] = j->p->form == FLASH ? 1 : *(f32 *)address(statistics, q, 1);
        are_finite &= __builtin_isfinite(w->offsets[q]) && __builtin_isfinite(w->shifts[q]);
    }
    for (i64 q = count; q < BLOCK; q++) w->offsets[q] = w->shifts[q] = w->factors[q] = 0;
    return are_finite;
}

// Turns a tile's scores into weights, and leaves their gradients as `slopes`, but for dropout.
FG_INLINE void weigh(const job *j, const workspace *w, const query_block *block, tile t) {
    const matrix weights = w->weights, slopes = w->slopes;
    for (i64 q = t.first; q < block->count; q += FG_LANES) {
        const vf32 shift = *(vf32 *)(w->shifts + q), factor = *(vf32 *)(w->factors + q);
        for (i64 row = 0; row < t.count; row++)
            *vector_at(weights, row, q) = weight_of(*vector_at(weights, row, q) - shift) * factor;
    }
    hide_future(j, block, t, weights, 0);
    const matrix values = from(w->values, t.key, 0), across = from(w->grad_out_across, 0, t.first);
    multiply(&(gemm){from(slopes, 0, t.first), values, across, t.count, j->p->value_size, 1}, block->count - t.first);
    if (block->keep.first) read_kept(j, block, t);
}

// Sums the offsets as a softmax's backward does. The shorter way gives infinity in places where this gives NaN.
FG_OUTLINE void sum_offsets(const job *j, const workspace *w, query_block *block) {
    for (i64 q = 0; q < BLOCK; q++) w->offsets[q] = 0;
    for (tile t = {0}; next_tile(j, block, &t) && compute_scores(j, block, &t, w->weights, w->shifts);) {
        weigh(j, w, block, t);
        for (i64 q = 0; q < block->count; q += FG_LANES) {
            for (i64 row = 0; row < t.count; row++) {
                vf32 noise = splat_f32(1);
                if (block->keep.first) noise = noise_at(block->kept, t.key + row, q, j->p->keep_factor);
                *(vf32 *)(w->offsets + q) += *vector_at(w->slopes, row, q) * noise * *vector_at(w->weights, row, q);
            }
        }
    }
}

// Leaves the weights after dropout in the workspace, and the gradients of the scores as `slopes`.
FG_INLINE void differentiate(const job *j, const workspace *w, const query_block *block, tile t) {
    weigh(j, w, block, t);
    const matrix weights = w->weights, slopes = w->slopes;
    const kept_tile *kept = block->keep.first ? block->kept : 0;
    const f32 factor = j->p->keep_factor;
    for (i64 q = t.first; q < block->count; q += FG_LANES) {
        const vf32 offset = *(vf32 *)(w->offsets + q);
        for (i64 row = 0; row < t.count; row++) {
            vf32 *weight = vector_at(weights, row, q), *slope = vector_at(slopes, row, q);
            const vf32 noise = kept ? noise_at(kept, t.key + row, q, factor) : splat_f32(1), undropped = *weight;
            *slope = undropped * (*slope * noise - offset);
            if (kept) *weight = undropped * noise;
        }
    }
}

// For a mask that is learnt. `target` starts at the block's first query.
FG_OUTLINE void write_slopes(operand target, matrix slopes, const query_block *block, tile t) {
    f32 rows[BLOCK][BLOCK] __attribute__((aligned(FG_BYTES)));
    const matrix by_query = {rows[0], BLOCK, 1};
    clear(by_query, t.first);
    transpose(from(by_query, t.first, 0), from(slopes, 0, t.first), t.count, block->count - t.first);
    unpack(part_of(target, 0, t.key), by_query, block->count, t.count);
}

static void add_gradients(const job *j, const workspace *w, query_block *block, operand grad_scores,
                          int owns_queries, i64 part) {
    const i64 size = j->p->size;
    for (tile t = {0}; next_tile(j, block, &t);) {
        const int owns_keys = owner(j, t.key / BLOCK) == part;
        if (!(owns_queries || owns_keys)) continue;
        const int is_seen = compute_scores(j, block, &t, w->weights, w->shifts);
        if (is_seen) differentiate(j, w, block, t);
        if (owns_keys && grad_scores.first) write_slopes(grad_scores, w->slopes, block, t);
        if (!is_seen) continue;
        if (block->mask.itemsize == 1) apply_mask(block, t, w->slopes, 0);
        if (block->unchanged) change_tile(j, block, t, w->slopes, 1);
        const matrix weights = from(w->weights, 0, t.first), slopes = from(w->slopes, 0, t.first);
        const i64 queries = block->count - t.first;
        if (owns_keys && j->pointers[GRAD_VALUE]) {
            const matrix target = from(w->grad_values, t.key, 0), factor = from(w->grad_out, t.first, 0);
            multiply(&(gemm){target, weights, factor, t.count, queries, 1, 1}, j->p->value_size);
        }
        if (owns_keys && j->pointers[GRAD_KEY]) {
            const matrix target = from(w->grad_keys, t.key, 0), factor = from(w->queries, t.first, 0);
            multiply(&(gemm){target, slopes, factor, t.count, queries, j->scale, 1}, size);
        }
        if (owns_queries) {
            const matrix target = from(w->grad_queries, t.first, 0), factor = from(w->keys, t.key, 0);
            multiply(&(gemm){target, transposed(slopes), factor, queries, t.count, j->scale, 1}, size);
        }
    }
}

static void write_key_gradients(const job *j, operand target, matrix sums, i64 size, i64 part) {
    for (i64 key = 0; target.first && key < j->p->keys; key += BLOCK) {
        if (owner(j, key / BLOCK) == part)
            unpack(part_of(target, key, 0), from(sums, key, 0), FG_MIN(j->p->keys - key, BLOCK), size);
    }
}

static void backward_task(job *j, f32 *scratch, i64 batch, i64 key_head, i64 part) {
    const problem *p = j->p;
    const i64 padded_keys = round_up(p->keys, 16);
    workspace w;
    w.keys = take(&scratch, padded_keys, j->pitch), w.values = take(&scratch, padded_keys, j->pitch);
    w.grad_keys = take(&scratch, padded_keys, j->pitch), w.grad_values = take(&scratch, padded_keys, j->pitch);
    w.queries = take(&scratch, BLOCK, j->pitch), w.queries_across = take(&scratch, j->pitch, BLOCK);
    w.grad_out = take(&scratch, BLOCK, j->pitch), w.grad_out_across = take(&scratch, j->pitch, BLOCK);
    w.grad_queries = take(&scratch, BLOCK, j->pitch);
    w.weights = take(&scratch, BLOCK, BLOCK), w.slopes = take(&scratch, BLOCK, BLOCK);
    w.shifts = take(&scratch, 1, BLOCK).first, w.factors = take(&scratch, 1, BLOCK).first;
    w.offsets = take(&scratch, 1, BLOCK).first;
    const f32 largest_key = pack(w.keys, head_of(j, KEY, batch, key_head), p->keys, p->size, p->key_factor);
    const f32 largest_value = pack(w.values, head_of(j, VALUE, batch, key_head), p->keys, p->value_size, 1);
    clear(w.grad_keys, padded_keys), clear(w.grad_values, padded_keys);
    kept_tile kept;
    formula computed;
    i64 number = 0;
    for (i64 head = key_head * p->group; head < (key_head + 1) * p->group; head++) {
        for (i64 start = 0; start < p->queries; start += BLOCK) {
            query_block block = block_at(j, batch, head, start, &kept, &computed);
            const i64 count = block.count;
#define HERE(tensor) part_of(head_of(j, tensor, batch, head), start, 0)
            const f32 largest = pack(w.queries, HERE(QUERY), count, p->size, p->query_factor);
            const f32 largest_gradient = pack(w.grad_out, HERE(GRAD_OUT), count, p->value_size, 1);
            transpose(w.queries_across, w.queries, count, p->size);
            transpose(w.grad_out_across, w.grad_out, count, p->value_size);
            find_offsets(j, &w, HERE(OUT), count);
            const int are_finite = read_statistics(j, &w, HERE(STATISTICS), count);
            const f32 others = are_finite ? largest_value + largest_gradient : __builtin_inff();
            block.keys = w.keys, block.across = w.queries_across;
            if (p->change_count > 1) block.unchanged = scratch;
            block.score_bound = bound_on_scores(j, largest, largest_key, others);
            if (!are_finite && p->form != FLASH) sum_offsets(j, &w, &block);
            const int owns_queries = owner(j, number++) == part && j->pointers[GRAD_QUERY];
            if (owns_queries) clear(w.grad_queries, round_up(count, ROW_MULTIPLE));
            const operand grad_scores = j->pointers[GRAD_SCORES] ? HERE(GRAD_SCORES) : (operand){0};
            add_gradients(j, &w, &block, grad_scores, owns_queries, part);
            if (owns_queries) unpack(HERE(GRAD_QUERY), w.grad_queries, count, p->size);
        }
    }
    write_key_gradients(j, head_of(j, GRAD_KEY, batch, key_head), w.grad_keys, p->size, part);
    write_key_gradients(j, head_of(j, GRAD_VALUE, batch, key_head), w.grad_values, p->value_size, part);
}

int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    job j = new_job(given);
    j.task = backward_task, j.needs_every_tile = given->grad_scores != 0;
    j.scratch_length = (4 * round_up(j.p->keys, 16) + 5 * BLOCK) * j.pitch + (3 * BLOCK + 3) * BLOCK;
    threads = useful_threads(&j, threads);
    // Of a tile's five matmuls, two are repeated when its queries and its keys have different owners.
    choose_parts(&j, threads, round_up(j.p->keys, BLOCK) / BLOCK, 0.4);
    return run_job(&j, runtime, threads);
}
