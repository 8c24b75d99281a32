// What attention's forward and backward share: their arguments, their tasks, and the tiles of scores.
//
// A task copies one head's keys and values, and then takes BLOCK queries at a time through them. A tile has a row for
// each key and a lane for each query, so the softmax never adds across lanes.
#pragma once

#include "attention_formula.h"
#include "foregrad_math.h"

#define MINUS_INFINITY (-__builtin_inff())
#define SQUARES_FOR_THREADS 64
#define VANISHING 100  // a score this far below another has no weight
#define WORK_FOR_A_THREAD (1 << 18)  // in multiplications of one matmul

// The order of the pointers among the arguments, after two. The forward's end before GRAD_OUT.
enum { QUERY, KEY, VALUE, MASK, KEEP, OUT, STATISTICS, GRAD_OUT, GRAD_QUERY, GRAD_KEY, GRAD_VALUE, GRAD_SCORES };

// What the kernel stands in for. Flash attention's statistic is each query's logsumexp, which a huge mask would absorb.
// The others have two: a weight is exp(score - first) * second. A query that sees nothing gets NaN from SOFTMAX.
enum { FLASH, SOFTMAX, SAFE_SOFTMAX };

typedef arguments problem;  // backends/cpu/library/attention.py says what each is

typedef struct job job;
struct job {
    void *const *pointers;
    const problem *p;
    void (*task)(job *j, f32 *scratch, i64 batch, i64 key_head, i64 part);
    f32 scale;
    i64 pitch;  // of the copies, whose rows are as long as a head
    i64 parts;  // tasks for each head of keys
    survey survey;
    f32 *scratch;
    i64 scratch_length, next_task;
    int status, needs_every_tile;
};

FG_INLINE operand head_of(const job *j, int tensor, i64 batch, i64 head) {
    const i64 *strides = j->p->layouts[tensor], itemsize = strides[4];
    u8 *data = j->pointers[tensor];
    if (data) data += (batch * strides[0] + head * strides[1]) * itemsize;
    return (operand){data, strides[2] * itemsize, strides[3] * itemsize, itemsize};
}

FG_INLINE matrix take(f32 **scratch, i64 rows, i64 pitch) {
    const matrix taken = {*scratch, pitch, 1};
    *scratch += rows * pitch;
    return taken;
}

// Blocks are dealt out back and forth, since under a causal mask their work rises or falls steadily.
FG_INLINE i64 owner(const job *j, i64 block) {
    return block / j->parts % 2 ? j->parts - 1 - block % j->parts : block % j->parts;
}

FG_INLINE job new_job(const problem *p) {
    const i64 padded = round_up(FG_MAX(p->size, p->value_size), 16);
    return (job){
        .pointers = &p->query,
        .p = p,
        .scale = p->scale ? p->scale : 1 / __builtin_sqrt(p->size),
        .pitch = padded % 128 ? padded : padded + 16,  // or a panel would use only some of the cache's sets
        .parts = 1,
    };
}

FG_INLINE int useful_threads(const job *j, int threads) {
    const problem *p = j->p;
    const f64 useful = (f64)p->batch * p->key_heads * p->group * p->queries * p->keys * p->size / WORK_FOR_A_THREAD;
    return useful >= threads ? threads : useful < 1 ? 1 : useful;
}

// Shares each head among the number of parts that should end soonest. Sharing repeats up to `repeated` of the work,
// and each part makes its own copies, which cost about half a block.
FG_INLINE void choose_parts(job *j, int threads, i64 blocks, f64 repeated) {
    const i64 heads = j->p->batch * j->p->key_heads;
    f64 soonest = __builtin_inf();
    for (i64 parts = 1; parts <= FG_MIN(blocks, threads); parts++) {
        const f64 each = round_up(blocks, parts) / parts * (1 + repeated * (parts - 1) / parts) + 0.5;
        const f64 time = round_up(heads * parts, threads) * each;
        if (time < soonest) soonest = time, j->parts = parts;
    }
}

// No result depends on which thread takes a task, or on the number of parts.
static void take_tasks(void *data, int thread, int threads) {
    job *j = data;
    const i64 heads = j->p->key_heads, tasks = j->p->batch * heads * j->parts;
    for (i64 task; (task = __atomic_fetch_add(&j->next_task, 1, __ATOMIC_RELAXED)) < tasks;) {
        const i64 head = task / j->parts;
        j->task(j, j->scratch + thread * j->scratch_length, head / heads, head % heads, task % j->parts);
    }
}

FG_INLINE int run_job(job *j, const fg_runtime *runtime, int threads) {
    const problem *p = j->p;
    threads = FG_MIN(threads, p->batch * p->key_heads * j->parts);
    const i64 sizes[] = {p->batch, p->key_heads * p->group, p->queries, p->keys};
    const i64 surveyed = plan_survey(&j->survey, head_of(j, MASK, 0, 0), p->fill, p->layouts[MASK], sizes);
    void *memory = malloc(threads * j->scratch_length * sizeof(f32) + surveyed * sizeof(square) + 64);
    if (!memory) return OUT_OF_MEMORY;
    j->scratch = (f32 *)round_up((i64)memory, 64);
    j->survey.squares = (square *)(j->scratch + threads * j->scratch_length);
    if (surveyed) fg_parallel(runtime, surveyed < SQUARES_FOR_THREADS ? 1 : threads, make_survey, &j->survey);
    fg_parallel(runtime, threads, take_tasks, j);
    free(memory);
    return p->form == FLASH ? j->status : 0;
}

// `others` is the sum of the largest magnitudes in the other operands.
FG_INLINE f32 bound_on_scores(job *j, f32 largest_query, f32 largest_key, f32 others) {
    const problem *p = j->p;
    if (largest_query + largest_key + others < 1e12f && p->bound_slope >= 0)
        return largest_query * largest_key * p->size * j->scale * p->bound_slope + p->bound_offset;
    // A mask skips nothing where a product may not be finite, because 0 times that is NaN in eager.
    REPORT_NOT_FINITE(j);
    return __builtin_nanf("");
}

// The dropout mask of a block of queries, for BLOCK keys. Each lane holds the bytes of four keys.
typedef struct {
    f32 words[BLOCK / 4][BLOCK];
    i64 key;  // the first, or -1 before any are read
} __attribute__((aligned(FG_BYTES))) kept_tile;

typedef struct {
    i64 start, count;     // of its queries
    i64 batch, head;
    f32 *unchanged;       // room for the latest tile's scores, if their change has a derivative
    operand mask, keep;   // from its first query on, if they are not null
    squares squares;      // of the mask
    matrix keys, across;  // copies: all the keys, and its queries transposed
    f32 score_bound;      // on the magnitude of a score, or NaN if nothing may be skipped
    kept_tile *kept;
    formula *formula;  // if the mask is computed. Then `mask` and `squares` hold only for the latest tile
} query_block;

FG_INLINE void start_formula(const job *j, query_block *block, i64 batch, i64 head, formula *f) {
    const problem *p = j->p;
    const i64 at = batch * p->bounds_strides[0] + head * p->bounds_strides[1] + block->start / BLOCK * p->bounds_strides[2];
    f->program = p->more + p->formula_position, f->itemsize = p->formula_itemsize, f->fill = p->fill, f->key = -1;
    f->lowest = (f32 *)p->lowest + at, f->highest = (f32 *)p->highest + at;
    f->batch = batch, f->head = head, f->query = block->start, f->queries = block->count;
    block->formula = f;
}

FG_INLINE query_block block_at(const job *j, i64 batch, i64 head, i64 start, kept_tile *kept, formula *f) {
    query_block block = {start, FG_MIN(j->p->queries - start, BLOCK), batch, head, .kept = kept};
    if (j->pointers[MASK]) block.mask = part_of(head_of(j, MASK, batch, head), start, 0);
    if (j->pointers[KEEP]) block.keep = part_of(head_of(j, KEEP, batch, head), start, 0);
    block.squares = squares_from(&j->survey, batch, head, start), kept->key = -1;
    if (j->p->formula_itemsize) start_formula(j, &block, batch, head, f);
    return block;
}

// Rows `key` to `key + count` and lanes from `first` on. The queries before `first` see none of these keys.
typedef struct { i64 key, count, first; } tile;

// Whether the mask seems to hide the last of the BLOCK keys around `key` from the first queries, but not from the last.
FG_INLINE int is_staircase(const job *j, const query_block *block, i64 key) {
    const i64 last = FG_MIN(key | (BLOCK - 1), j->p->keys - 1);
    const square first_queries = square_at(block->squares, 0, last);
    return first_queries.largest + VANISHING < square_at(block->squares, block->count - 1, last).largest;
}

// Passes the blocks that hide all their keys, and computes the next. Returns 0 if there is none.
FG_INLINE int reach_formula(const job *j, query_block *block, tile *t) {
    formula *f = block->formula;
    const int may_skip = block->score_bound == block->score_bound && !j->needs_every_tile;
    while (may_skip && t->key < j->p->keys && constant_of(f, t->key) == MINUS_INFINITY) t->key += BLOCK;
    const i64 key = t->key / BLOCK * BLOCK;
    if (t->key < j->p->keys && f->key != key) {
        block->mask = part_of(compute_block(f, key, FG_MIN(j->p->keys - key, BLOCK)), 0, -key);
        block->squares = (squares){f->squares - key / SQUARE, SQUARES_ACROSS};
    }
    return t->key < j->p->keys;
}

// Steps to the next tile, from one of zeros. Returns 0 after the last.
FG_INLINE int next_tile(const job *j, query_block *block, tile *t) {
    t->key += t->count, t->first = 0;
    if (block->formula && !reach_formula(j, block, t)) return 0;
    i64 end = j->p->keys, height = block->mask.first && is_staircase(j, block, t->key) ? SQUARE : BLOCK;
    if (j->p->is_causal && t->key >= block->start) {
        end = FG_MIN(end, round_up(block->start + block->count, SQUARE));
        height = SQUARE, t->first = t->key - block->start;
    }
    t->count = FG_MIN(height, end - t->key);
    return t->count > 0;
}

// A mask hides a score that it puts so far below the query's level that its weight is 0.
FG_INLINE i64 first_unhidden(const query_block *block, tile t, const f32 *levels) {
    for (i64 q = 0; q < block->count; q += FG_LANES) {
        const vf32 level = *(const vf32 *)(levels + q);
        const vf32 hidden = level - abs_f32(level) * 0x1p-10f - (2 * block->score_bound + VANISHING);
        vbool shows = splat_bool(0);
        for (i64 key = t.key; key < t.key + t.count; key += SQUARE)
            shows |= ~le_f32(splat_f32(square_at(block->squares, q, key).largest), hidden);
        if (any_lane(shows & first_lanes(FG_MIN(block->count - q, FG_LANES)))) return q / SQUARE * SQUARE;
    }
    return block->count;
}

FG_INLINE void apply_mask(const query_block *block, tile t, matrix scores, f32 fill) {
    for (i64 row = 0; row < t.count; row += SQUARE) {
        for (i64 q = t.first; q < block->count; q += SQUARE) {
            if (square_at(block->squares, q, t.key + row).is_zero) continue;
            const i64 queries = FG_MIN(block->count - q, SQUARE), keys = FG_MIN(t.count - row, SQUARE);
            apply_transposed(from(scores, row, q), part_of(block->mask, q, t.key + row), queries, keys, fill);
        }
    }
}

// Runs the change of the scores, or else its derivative, over a tile.
FG_INLINE void change_tile(const job *j, const query_block *block, tile t, matrix target, int is_derivative) {
    const i64 *program = j->p->more + j->p->formula_position;
    for (int before = is_derivative + (j->p->formula_itemsize != 0); before; before--) program = next_program(program);
    run_program(program, &(tile_place){1, block->batch, block->head, block->start + t.first, t.key, block->count - t.first,
                                       t.count, target.first + t.first, block->unchanged + t.first});
}

// Fills a tile with scaled and changed scores plus the mask. It leaves out the first queries if all their weights would be 0, and
// returns 0 if that leaves none. No query's level is above its logsumexp.
FG_INLINE int compute_scores(const job *j, const query_block *block, tile *t, matrix scores, const f32 *levels) {
    if (block->mask.first) t->first = first_unhidden(block, *t, levels);
    const i64 queries = block->count - t->first;
    if (!queries) return 0;
    const matrix keys = from(block->keys, t->key, 0), across = from(block->across, 0, t->first);
    multiply(&(gemm){from(scores, 0, t->first), keys, across, t->count, j->p->size, j->scale}, queries);
    if (block->unchanged) __builtin_memcpy(block->unchanged, scores.first, t->count * BLOCK * sizeof(f32));
    if (j->p->change_count) change_tile(j, block, *t, scores, 0);
    if (block->mask.first) apply_mask(block, *t, scores, j->p->fill);
    return 1;
}

// Overwrites the elements whose key comes after their query.
FG_INLINE void hide_future(const job *j, const query_block *block, tile t, matrix scores, f32 fill) {
    if (!j->p->is_causal || t.key < block->start) return;
    for (i64 row = 0; row < t.count; row++) {
        const i64 earlier = FG_MIN(t.key + row - block->start, block->count);
        for (i64 q = t.first; q < earlier; q += FG_LANES) {
            vf32 *p = vector_at(scores, row, q);
            *p = where_f32(first_lanes(FG_MIN(earlier - q, FG_LANES)), splat_f32(fill), *p);
        }
    }
}

// Makes `noise_at` ready for a tile.
FG_OUTLINE void read_kept(const job *j, const query_block *block, tile t) {
    const i64 key = t.key / BLOCK * BLOCK, count = FG_MIN(j->p->keys - key, BLOCK);
    if (block->kept->key == key) return;
    block->kept->key = key;
    f32 rows[BLOCK][BLOCK / 4] __attribute__((aligned(FG_BYTES)));
    for (i64 q = 0; q < block->count; q++) {
        __builtin_prefetch(address(block->keep, q + BLOCK, key), 0, 2);
        if (count == BLOCK) __builtin_memcpy(rows[q], address(block->keep, q, key), BLOCK);
        else __builtin_memcpy(rows[q], address(block->keep, q, key), count);
    }
    transpose((matrix){block->kept->words[0], BLOCK, 1}, (matrix){rows[0], BLOCK / 4, 1}, block->count, BLOCK / 4);
}

// What dropout multiplies a vector of weights by.
FG_INLINE vf32 noise_at(const kept_tile *kept, u64 key, i64 q, f32 factor) {
    const vi32 byte = *(const vi32 *)&kept->words[key % BLOCK / 4][q] & (i32)(0xffu << key % 4 * 8);
    return where_f32(ne_i32(byte, splat_i32(0)), splat_f32(factor), splat_f32(0));
}

// Subnormal weights would slow the matmuls down many times.
FG_INLINE vf32 weight_of(vf32 score) {
    return exp_f32(where_f32(lt_f32(score, splat_f32(-87)), splat_f32(MINUS_INFINITY), score));
}
