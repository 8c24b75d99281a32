// Dropout masks from the Mersenne Twister, equal to those that ATen draws one element at a time.
#pragma once

#define TWISTER_WORDS 624
#define TWISTER_TAP 397
#define TWISTER_BLOCKS 9  // in the buffer. When it is full, the last moves to the front
#define TWISTER_SHARE (1 << 15)  // numbers that are worth waking a thread for

// torch's `mt19937_data_pod`. `left` is one more than the number of unused words.
typedef struct {
    u64 seed;
    i32 left;
    u8 is_seeded;
    u32 next, words[TWISTER_WORDS];
} twister_state;

FG_INLINE vu32 twister_load(const u32 *words) { return (vu32)load_i32(words, 1, FG_LANES); }

// Works out the block of words that follows this one.
FG_INLINE void twister_advance(u32 *words) {
    for (int i = 0; i < TWISTER_WORDS; i += FG_LANES) {
        const vu32 following = twister_load(words + i + 1);
        const vu32 mixed = (twister_load(words + i) & 0x80000000) | (following & 0x7fffffff);
        const vi32 word = (vi32)(twister_load(words + i + TWISTER_TAP) ^ mixed >> 1);
        const vbool is_odd = ne_i32((vi32)following & 1, splat_i32(0));
        store_i32(words + TWISTER_WORDS + i, 1, FG_LANES, where_i32(is_odd, word ^ (i32)0x9908b0df, word));
    }
}

FG_INLINE vu32 twister_temper(vu32 word) {
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680;
    word ^= word << 15 & 0xefc60000;
    return word ^ word >> 18;
}

#define EVEN_LANE(lane, unused) (2 * (lane))

// The outputs for every other word.
FG_INLINE vu32 twister_outputs(const u32 *words) {
    const vu32 low = twister_load(words), high = twister_load(words + FG_LANES);
#ifdef __clang__
    return twister_temper(__builtin_shufflevector(low, high, FG_FOR_LANES32(EVEN_LANE, 0)));
#else
    return twister_temper(__builtin_shuffle(low, high, (vu32){FG_FOR_LANES32(EVEN_LANE, 0)}));
#endif
}

// Each pair of words gives a number of 53 bits. The first word is its high part, which nearly always decides.
FG_INLINE vbool twister_is_below(const u32 *words, i64 bound) {
    const vi32 high = (vi32)twister_outputs(words) & ((1 << 21) - 1), high_bound = splat_i32(bound >> 32);
    const vbool is_below = lt_i32(high, high_bound), is_tied = eq_i32(high, high_bound);
    if (FG_LIKELY(!any_lane(is_tied))) return is_below;
    const vi32 low = (vi32)(twister_outputs(words + 1) ^ 0x80000000);  // to compare as unsigned
    return is_below | (is_tied & lt_i32(low, splat_i32((u32)bound ^ 0x80000000)));
}

typedef struct {
    u8 *mask;  // tells for each of `count` numbers whether it is below `bound`
    i64 count, bound;
    void *lock;  // the generator's own, which ATen holds while it draws
    twister_state *state;
} arguments;

typedef struct {
    arguments given;
    twister_state start;
} drawing;

// A thread works out the words before its share too, which takes a fraction of the time that using them does.
static void draw_share(void *shared, int thread, int threads) {
    const drawing *d = shared;
    const i64 skipped = d->given.count * thread / threads, bound = d->given.bound;
    i64 count = d->given.count * (thread + 1) / threads - skipped;
    u8 *mask = d->given.mask + skipped;
    u32 words[TWISTER_BLOCKS * TWISTER_WORDS + 3 * FG_LANES] __attribute__((aligned(FG_BYTES))) = {0};
    for (int i = 0; i < TWISTER_WORDS; i++) words[i] = d->start.words[i];
    i64 next = TWISTER_WORDS + 1 - d->start.left + 2 * skipped;
    i64 end = TWISTER_WORDS;  // of the words that have been worked out
    while (count) {
        if (end == TWISTER_BLOCKS * TWISTER_WORDS) {
            for (int i = 0; i < TWISTER_WORDS; i += FG_LANES)
                store_i32(words + i, 1, FG_LANES, (vi32)twister_load(words + end - TWISTER_WORDS + i));
            next -= end - TWISTER_WORDS, end = TWISTER_WORDS;
        }
        if (next + 2 * count > end) twister_advance(words + end - TWISTER_WORDS), end += TWISTER_WORDS;
        for (; count >= FG_LANES && next + 2 * FG_LANES <= end; count -= FG_LANES, next += 2 * FG_LANES)
            store_bool(mask, 1, FG_LANES, twister_is_below(words + next, bound)), mask += FG_LANES;
        if (count && next + 2 * count <= end) {
            store_bool(mask, 1, count, twister_is_below(words + next, bound));
            next += 2 * count, count = 0;
        }
    }
    if (thread + 1 < threads) return;
    twister_state *state = d->given.state;
    for (int i = 0; i < TWISTER_WORDS; i++) state->words[i] = words[end - TWISTER_WORDS + i];
    state->next = next - (end - TWISTER_WORDS), state->left = TWISTER_WORDS + 1 - state->next;
}

int pthread_mutex_lock(void *mutex);
int pthread_mutex_unlock(void *mutex);

// Returns 0 for a state that drawing cannot lead to.
int draw_mask(const fg_runtime *runtime, i64 threads, const arguments *given) {
    if (pthread_mutex_lock(given->lock)) return 0;
    const twister_state *state = given->state;
    const int is_valid = state->left == 1 || state->left + state->next == TWISTER_WORDS + 1;
    threads = FG_MIN(threads, 1 + given->count / TWISTER_SHARE);
    if (is_valid) fg_parallel(runtime, threads, draw_share, &(drawing){*given, *state});
    pthread_mutex_unlock(given->lock);
    return is_valid;
}
