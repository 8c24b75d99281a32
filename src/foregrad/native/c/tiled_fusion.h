// Runs a table of kernels once for each chunk of their rows. backends/cpu/tiled_fusion.py says when.
#pragma once

#define RUN 512  // floats of a sum that one thread adds up together

// A buffer that outlives the fusion, or a number. Offsets are into a thread's scratch memory.
typedef struct {
    i64 first;                 // its address or value, for the first chunk
    i64 more_for_last;         // as that chunk may be lower than the others
    i64 period, outer, inner;  // as in `Shift`
    i64 floats;                // if it is a sum over the chunks; then each thread but the first has one of its own
    i64 sum_offset;
    i64 term_offset;  // where a chunk leaves its term, or -1 if a matmul adds that itself
    i64 itemsize;     // 2 for bfloat16, whose terms the first thread too adds up in a sum of its own
} buffer;

typedef struct {
    const fg_word *table;
    i64 count;
    char *scratch;
    i64 scratch_bytes, buffer_count;
    buffer buffers[];
} fusion;

typedef struct {
    const fusion *fusion;
    int threads, error;
} job;

FG_INLINE void add_to(f32 *sum, const void *term, int is_narrow, i64 floats) {
    for (i64 i = 0; i < floats; i += FG_LANES) {
        const int lanes = floats - i < FG_LANES ? floats - i : FG_LANES;
        const vf32 addend = is_narrow ? load_bf16((const u16 *)term + i, 1, lanes) : load_f32((const f32 *)term + i, 1, lanes);
        store_f32(sum + i, 1, lanes, load_f32(sum + i, 1, lanes) + addend);
    }
}

FG_INLINE f32 *sum_of(const fusion *c, const buffer *b, int thread) {
    return (f32 *)(thread || b->itemsize == 2 ? c->scratch + thread * c->scratch_bytes + b->sum_offset : (char *)b->first);
}

// The table's slots are 0, the number of threads, the scratch memory, and then the buffers. Each thread has a fixed
// share of the chunks, so that sums are repeatable.
static void run_chunks(void *shared, int thread, int threads) {
    job *j = shared;
    const fusion *c = j->fusion;
    const buffer *const end = c->buffers + c->buffer_count;
    char *scratch = c->scratch + thread * c->scratch_bytes;
    i64 slots[3 + c->buffer_count];
    slots[0] = 0, slots[1] = 1, slots[2] = (i64)scratch;
    if (!thread) j->threads = threads;
    for (const buffer *b = c->buffers; b < end; b++)
        if (b->floats) __builtin_memset(sum_of(c, b, thread), 0, b->floats * sizeof(f32));
    for (i64 k = c->count * thread / threads; k < c->count * (thread + 1) / threads; k++) {
        for (const buffer *b = c->buffers; b < end; b++) {
            const i64 part = b->first + k / b->period * b->outer + k % b->period * b->inner;
            slots[3 + (b - c->buffers)] = b->floats ? (i64)sum_of(c, b, thread) : part + (k == c->count - 1) * b->more_for_last;
        }
        const int error = fg_sequence(c->table, slots);
        if (error) j->error = error;
        for (const buffer *b = c->buffers; b < end; b++)
            if (b->term_offset >= 0) add_to(sum_of(c, b, thread), scratch + b->term_offset, b->itemsize == 2, b->floats);
    }
}

static void add_up(void *shared, int finisher, int finishers) {
    const job *j = shared;
    const fusion *c = j->fusion;
    for (const buffer *b = c->buffers; b < c->buffers + c->buffer_count; b++)
        for (i64 first = finisher * RUN; first < b->floats; first += finishers * RUN) {
            f32 *sum = sum_of(c, b, 0) + first;
            const i64 floats = FG_MIN(RUN, b->floats - first);
            for (int thread = 1; thread < j->threads; thread++) add_to(sum, sum_of(c, b, thread) + first, 0, floats);
            for (i64 i = 0; b->itemsize == 2 && i < floats; i += FG_LANES) {
                const int lanes = FG_MIN(FG_LANES, floats - i);
                store_bf16((u16 *)b->first + first + i, 1, lanes, load_f32(sum + i, 1, lanes));
            }
        }
}

// The arguments are the fields of `fusion`.
int kernel(const fg_runtime *runtime, int threads, const fg_word *given) {
    const fusion *c = (const fusion *)given;
    job j = {c};
    fg_parallel(runtime, threads < c->count ? threads : c->count, run_chunks, &j);
    fg_parallel(runtime, fg_finishers(j.threads), add_up, &j);
    return j.error;
}
