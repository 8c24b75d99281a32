// Runs a table of kernels once for each time step. backends/cpu/scan.py says when.
#pragma once

// One of the table's slots: a number, or an address that moves with time and with the chunk of rows.
typedef struct {
    i64 first;
    i64 step, phase, period;     // as in `Moving`
    i64 chunks, outer, inner;  // as in `Shift`
} slot;

typedef struct {
    const char *start;
    char *last;  // or null
    i64 bytes, slot, new_slot;
} carry;

typedef struct {
    const fg_word *table;
    i64 length, is_reversed, chunk_count, slot_count, carry_count;
    slot slots[];  // and then the carries
} loop;

typedef struct {
    const loop *loop;
    int inner_threads, error;
} job;

FG_INLINE i64 at_time(const slot *s, i64 time) {
    return s->first + (s->period == 2 ? (time + s->phase) & 1 : time + s->phase) * s->step;
}

static void run_chunks(void *shared, int thread, int threads) {
    job *j = shared;
    const loop *l = j->loop;
    i64 slots[l->slot_count], shifts[l->slot_count];
    for (i64 chunk = thread; chunk < l->chunk_count; chunk += threads) {
        for (i64 i = 0; i < l->slot_count; i++)
            shifts[i] = chunk / l->slots[i].chunks * l->slots[i].outer + chunk % l->slots[i].chunks * l->slots[i].inner;
        for (i64 done = 0; done < l->length; done++) {
            const i64 time = l->is_reversed ? l->length - 1 - done : done;
            for (i64 i = 0; i < l->slot_count; i++) slots[i] = at_time(l->slots + i, time) + shifts[i];
            slots[1] = j->inner_threads;
            const int error = fg_sequence(l->table, slots);
            if (error) return (void)(j->error = error);
        }
    }
}

// The arguments are the fields of `loop`.
int kernel(const fg_runtime *runtime, int threads, const fg_word *given) {
    const loop *l = (const loop *)given;
    const carry *carries = (const carry *)(l->slots + l->slot_count);
    const i64 first = l->is_reversed ? l->length - 1 : 0, last = l->length - 1 - first;
    for (const carry *c = carries; c < carries + l->carry_count; c++)
        __builtin_memcpy((char *)at_time(l->slots + c->slot, first), c->start, c->bytes);
    job j = {l, l->chunk_count > 1 ? 1 : threads};
    fg_parallel(runtime, threads < l->chunk_count ? threads : l->chunk_count, run_chunks, &j);
    for (const carry *c = carries; c < carries + l->carry_count; c++)
        if (c->last) __builtin_memcpy(c->last, (char *)at_time(l->slots + c->new_slot, last), c->bytes);
    return j.error;
}
