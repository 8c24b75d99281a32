// Converts between bfloat16 and float32, around a kernel that takes only float32.
#pragma once

#define ELEMENTS_PER_THREAD (1 << 15)

static void convert(void *shared, int thread, int threads) {
    const arguments *given = shared;
    const i64 count = given->count, end = count * (thread + 1) / threads, widens = given->widens;
    u16 *narrow = widens ? given->source : given->target;
    f32 *wide = widens ? given->target : given->source;
    for (i64 at = count * thread / threads; at < end; at += FG_LANES) {
        const int lanes = end - at < FG_LANES ? end - at : FG_LANES;
        if (widens) store_f32(wide + at, 1, lanes, load_bf16(narrow + at, 1, lanes));
        else store_bf16(narrow + at, 1, lanes, load_f32(wide + at, 1, lanes));
    }
}

int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    const i64 shares = 1 + given->count / ELEMENTS_PER_THREAD;
    fg_parallel(runtime, threads < shares ? threads : shares, convert, (void *)given);
    return 0;
}
