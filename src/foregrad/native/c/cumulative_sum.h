// A cumulative sum of contiguous float32 along the middle of three dimensions. It adds in float64, as ATen does.
#pragma once

#define RUN 1024  // elements of the last dimension in one task
#define ELEMENTS_PER_THREAD (1 << 15)

static void add_up(void *shared, int thread, int threads) {
    const arguments *given = shared;
    const i64 inner = given->inner, runs = (inner + RUN - 1) / RUN, tasks = given->outer * runs;
    for (i64 task = tasks * thread / threads; task < tasks * (thread + 1) / threads; task++) {
        const i64 start = task % runs * RUN, count = FG_MIN(RUN, inner - start);
        vf64 sums[RUN / FG_LANES];
        for (i64 at = 0; at < count; at += FG_LANES) sums[at / FG_LANES] = splat_f64(0);
        for (i64 step = 0, row = task / runs * given->length * inner + start; step < given->length; step++, row += inner)
            for (i64 at = 0; at < count; at += FG_LANES) {
                const int lanes = FG_MIN(FG_LANES, count - at);
                vf64 *sum = sums + at / FG_LANES;
                *sum = add_f64(*sum, cast_f32_f64(load_f32((f32 *)given->x + row + at, 1, lanes)));
                store_f32((f32 *)given->result + row + at, 1, lanes, cast_f64_f32(*sum));
            }
    }
}

int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    const i64 shares = 1 + given->outer * given->length * given->inner / ELEMENTS_PER_THREAD;
    fg_parallel(runtime, FG_MIN(threads, shares), add_up, (void *)given);
    return 0;
}
