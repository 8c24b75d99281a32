// Philox2x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
#pragma once

// The 64-bit products of the even 32-bit lanes.
#if FG_AVX512 || FG_AVX2
FG_ASM2(vu64r, fg_multiply_even, "vpmuludq %2, %1, %0")
#else
FG_INLINE vu64r fg_multiply_even(vu64r a, vu64r b) { return (a & 0xffffffff) * (b & 0xffffffff); }
#endif

// The first word of the block that has the counter (counter, stream).
FG_INLINE vi32 philox_i32(vi32 counter, vi32 stream, vi32 key) {
    vu32 first = (vu32)counter, second = (vu32)stream, round_key = (vu32)key, multiplier = (vu32){0} + 0xd256d193;
#pragma GCC unroll 10
    for (int round = 0; round < 10; round++, round_key += 0x9e3779b9) {
        vu64r even = fg_multiply_even((vu64r)first, (vu64r)multiplier);
        vu64r odd = fg_multiply_even((vu64r)first >> 32, (vu64r)multiplier);
        vu32 high = (vu32)(even >> 32 | (odd & 0xffffffff00000000)), low = first * multiplier;
        first = high ^ (round_key ^ second);
        second = low;
    }
    return (vi32)first;
}
