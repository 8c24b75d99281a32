// How a library kernel finds that it has met an infinity or a NaN, and should return NOT_FINITE.
#pragma once

FG_INLINE int has_nonfinite(vf32 x) { return any_lane(ne_f32(x - x, splat_f32(0))); }

// What a kernel returns after looking at `count` floats that lie `stride` apart.
FG_INLINE int status_of(const f32 *first, i64 count, i64 stride) {
    for (i64 i = 0; i < count; i++)
        if (!__builtin_isfinite(first[i * stride])) return NOT_FINITE;
    return 0;
}

#define REPORT_NOT_FINITE(shared) __atomic_store_n(&(shared)->status, NOT_FINITE, __ATOMIC_RELAXED)
