// Reductions across the lanes. Each step combines a lane with the one whose number differs in one bit, so every lane
// ends with the result.
#pragma once

#define FG_SWAP(a, distance) FG_SHUFFLED((vbits)a, (vbits)a, FG_LANE_XOR, distance)

// Distances count 32-bit lanes, of which `span` hold data.
#define FG_FOLD(name, T, span, distance) \
    if (distance < span) a = name##_##T(a, (v##T)FG_SWAP(a, distance % span));
#define FG_FOLD_TO_64_BITS(name, T, span) \
    FG_FOLD(name, T, span, 8) FG_FOLD(name, T, span, 4) FG_FOLD(name, T, span, 2)

#define FG_REDUCE32(name, T) \
    FG_INLINE v##T reduce_##name##_##T(v##T a) { \
        FG_FOLD_TO_64_BITS(name, T, FG_LANES) \
        return name##_##T(a, (v##T)FG_SWAP(a, 1)); \
    }

#if FG_PAIRED
#define FG_MERGE_HALVES(function, a) function(a.low, a.high)
#else
#define FG_MERGE_HALVES(function, a) a.low
#endif
#define FG_APPLY_SAME(half, value) value
#define FG_REDUCE64(name, T) \
    FG_INLINE v##T reduce_##name##_##T(v##T halves) { \
        v##T##r a = FG_MERGE_HALVES(name##_##T##r, halves); \
        FG_FOLD_TO_64_BITS(name, T##r, FG_LANES32) \
        return (v##T){FG_HALVES(FG_APPLY_SAME, a)}; \
    }

#define FG_REDUCE(name) FG_REDUCE32(name, f32) FG_REDUCE32(name, i32) FG_REDUCE64(name, f64) FG_REDUCE64(name, i64)
FG_REDUCE(add)
FG_REDUCE(mul)
FG_REDUCE(maximum)
FG_REDUCE(minimum)

FG_INLINE vbool reduce_add_bool(vbool a) { return splat_bool(any_lane(a)); }
FG_INLINE vbool reduce_mul_bool(vbool a) { return splat_bool(!any_lane(~a)); }
#define reduce_maximum_bool reduce_add_bool
#define reduce_minimum_bool reduce_mul_bool
