// Runs a table of kernels once for each chunk of their rows. backends/cpu/tiled_fusion.py says when.
#pragma once

// A buffer that outlives the chain. Offsets are into a thread's scratch memory.
typedef struct {
    char *first;
    i64 period, outer, inner;  // as in `Shift`
    i64 floats;                // if it is a sum over the chunks; then each thread but the first has one of its own
    i64 sum_offset;
    i64 term_offset;  // where a kernel leaves a chunk's term, or -1 if a product adds that itself
} buffer;

typedef struct {
    const fg_word *table;
    i64 count, takes_turns;
    char *scratch;
    i64 scratch_bytes, buffer_count;
    buffer buffers[];
} chain;

typedef struct {
    const chain *chain;
    int inner_threads, threads, error;
} job;

static void add_to(f32 *sum, const f32 *term, i64 floats) {
    for (i64 i = 0; i < floats; i += FG_LANES) {
        const int lanes = floats - i < FG_LANES ? floats - i : FG_LANES;
        store_f32(sum + i, 1, lanes, load_f32(sum + i, 1, lanes) + load_f32(term + i, 1, lanes));
    }
}

FG_INLINE f32 *sum_of(const chain *c, const buffer *own, int thread) {
    return (f32 *)(thread ? c->scratch + thread * c->scratch_bytes + own->sum_offset : own->first);
}

// The table's slots are 0, the number of threads, the scratch memory, and then the buffers. Each thread has a fixed
// share of the chunks, so that sums are repeatable.
static void run_chunks(void *shared, int thread, int threads) {
    job *j = shared;
    const chain *c = j->chain;
    const buffer *const end = c->buffers + c->buffer_count;
    char *scratch = c->scratch + thread * c->scratch_bytes;
    i64 slots[3 + c->buffer_count];
    slots[0] = 0, slots[1] = j->inner_threads, slots[2] = (i64)scratch;
    if (!thread) j->threads = threads;
    for (const buffer *own = c->buffers; own < end; own++)
        if (own->floats) __builtin_memset(sum_of(c, own, thread), 0, own->floats * sizeof(f32));
    for (i64 k = c->count * thread / threads; k < c->count * (thread + 1) / threads; k++) {
        for (const buffer *own = c->buffers; own < end; own++) {
            char *part = own->first + k / own->period * own->outer + k % own->period * own->inner;
            slots[3 + (own - c->buffers)] = own->floats ? (i64)sum_of(c, own, thread) : (i64)part;
        }
        const int error = fg_sequence(c->table, slots);
        if (error) j->error = error;
        for (const buffer *own = c->buffers; own < end; own++)
            if (own->term_offset >= 0) add_to(sum_of(c, own, thread), (f32 *)(scratch + own->term_offset), own->floats);
    }
}

// The arguments are the fields of `chain`.
int kernel(const fg_runtime *runtime, int threads, const fg_word *given) {
    const chain *c = (const chain *)given;
    job j = {c, c->takes_turns ? threads : 1};
    fg_parallel(runtime, c->takes_turns ? 1 : threads < c->count ? threads : c->count, run_chunks, &j);
    for (const buffer *own = c->buffers; own < c->buffers + c->buffer_count; own++)
        for (int thread = 1; thread < j.threads; thread++) add_to(sum_of(c, own, 0), sum_of(c, own, thread), own->floats);
    return j.error;
}
