// Converts between bfloat16 and float32, around a routine that takes only float32.
#pragma once

#define ELEMENTS_PER_THREAD (1 << 15)

static void convert(void *shared, int thread, int threads) {
    const fg_word *given = shared;
    const i64 count = given[2].number, end = count * (thread + 1) / threads, widens = given[3].number;
    u16 *narrow = given[!widens].pointer;
    f32 *wide = given[widens].pointer;
    for (i64 at = count * thread / threads; at < end; at += FG_LANES) {
        const int lanes = end - at < FG_LANES ? end - at : FG_LANES;
        if (widens) store_f32(wide + at, 1, lanes, load_bf16(narrow + at, 1, lanes));
        else store_bf16(narrow + at, 1, lanes, load_f32(wide + at, 1, lanes));
    }
}

// The arguments are the source, the target, the number of elements, and whether the source is the narrow one.
int kernel(const fg_runtime *runtime, int threads, const fg_word *given) {
    const i64 shares = 1 + given[2].number / ELEMENTS_PER_THREAD;
    fg_parallel(runtime, threads < shares ? threads : shares, convert, (void *)given);
    return 0;
}
