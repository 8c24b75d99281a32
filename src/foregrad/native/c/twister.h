// Dropout masks from the Mersenne Twister, equal to those that ATen draws one element at a time.
#pragma once

#define TWISTER_WORDS 624
#define TWISTER_TAP 397

// How the state of torch's CPU generator begins. `left` is one more than the number of unused words.
typedef struct {
    u64 seed;
    i32 left, is_seeded;
    u64 next, words[TWISTER_WORDS];
} twister_state;

FG_INLINE vu32 twister_load(const u32 *words) { return (vu32)load_i32(words, 1, FG_LANES); }

// Moves the second block of words into the place of the first, and works out the block that follows it.
FG_INLINE void twister_advance(u32 *words) {
    for (int i = 0; i < TWISTER_WORDS; i += FG_LANES)
        store_i32(words + i, 1, FG_LANES, (vi32)twister_load(words + TWISTER_WORDS + i));
    for (int i = 0; i < TWISTER_WORDS; i += FG_LANES) {
        vu32 mixed = (twister_load(words + i) & 0x80000000) | (twister_load(words + i + 1) & 0x7fffffff);
        vu32 word = twister_load(words + i + TWISTER_TAP) ^ mixed >> 1 ^ (-(mixed & 1) & 0x9908b0df);
        store_i32(words + TWISTER_WORDS + i, 1, FG_LANES, (vi32)word);
    }
}

// Each pair of words gives a number of 53 bits. The first word is its high part.
FG_INLINE vi64r twister_numbers(const u32 *words) {
    vu32 word = twister_load(words);
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680;
    word ^= word << 15 & 0xefc60000;
    word ^= word >> 18;
    return (vi64r)FG_SWAP(word, 1) & ((1LL << 53) - 1);
}

// Tells for each of `count` numbers whether it is below `bound`. Returns 0 for a state that drawing cannot lead to.
int draw_mask(u8 *mask, i64 count, i64 bound, twister_state *state) {
    if (state->left != 1 && state->left + state->next != TWISTER_WORDS + 1) return 0;
    u32 words[2 * TWISTER_WORDS + 2 * FG_LANES] __attribute__((aligned(FG_BYTES)));
    u32 *const block = words + TWISTER_WORDS;
    for (int i = 0; i < TWISTER_WORDS + 2 * FG_LANES; i++) block[i] = i < TWISTER_WORDS ? state->words[i] : 0;
    i64 next = TWISTER_WORDS + 1 - state->left;  // it is -1 when a pair starts in the block before
    while (count) {
        if (next + 2 > TWISTER_WORDS) twister_advance(words), next -= TWISTER_WORDS;
        const i64 pairs = (TWISTER_WORDS - next) / 2 < count ? (TWISTER_WORDS - next) / 2 : count;
        for (i64 i = 0; i < pairs; i += FG_LANES) {
            const u32 *first = block + next + 2 * i;
            const vi64 numbers = {twister_numbers(first), twister_numbers(first + FG_LANES)};
            store_bool(mask + i, 1, pairs - i < FG_LANES ? pairs - i : FG_LANES, lt_i64(numbers, splat_i64(bound)));
        }
        mask += pairs, count -= pairs, next += 2 * pairs;
    }
    for (int i = 0; i < TWISTER_WORDS; i++) state->words[i] = block[i];
    state->next = next, state->left = TWISTER_WORDS + 1 - next;
    return 1;
}
