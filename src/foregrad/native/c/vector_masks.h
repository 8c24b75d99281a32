// Masks for instruction sets without mask registers: a true lane has all its bits set.
#pragma once

#define FG_MASKS(T, Mask) \
    FG_INLINE Mask eq_##T(v##T a, v##T b) { return (Mask)(a == b); } \
    FG_INLINE Mask ne_##T(v##T a, v##T b) { return (Mask)(a != b); } \
    FG_INLINE Mask lt_##T(v##T a, v##T b) { return (Mask)(a < b); } \
    FG_INLINE Mask le_##T(v##T a, v##T b) { return (Mask)(a <= b); } \
    FG_INLINE Mask gt_##T(v##T a, v##T b) { return (Mask)(a > b); } \
    FG_INLINE Mask ge_##T(v##T a, v##T b) { return (Mask)(a >= b); } \
    FG_INLINE v##T where_##T(Mask mask, v##T a, v##T b) { return (v##T)((mask & (Mask)a) | (~mask & (Mask)b)); }
FG_MASKS(f32, vbool)
FG_MASKS(i32, vbool)
FG_MASKS(f64r, vmask64)
FG_MASKS(i64r, vmask64)

// The bits of `a` where `mask` has ones, and of `b` elsewhere.
#define fg_select_bits where_i32

FG_INLINE vbool splat_bool(_Bool value) { return (vbool){0} - (i32)value; }
FG_INLINE vbool first_lanes(int n) { return (vi32){FG_LANE_NUMBERS32} < n; }
FG_INLINE int any_lane(vbool mask) { return fg_any64((vmask64)(mask & first_lanes(FG_LANES))); }
FG_INLINE vmask64 fg_mask_low(vbool mask) { return fg_widen_i32_i64(mask); }
FG_INLINE vmask64 fg_mask_high(vbool mask) { return fg_widen_i32_i64(fg_high_half(mask)); }
#if FG_PAIRED
FG_INLINE vbool fg_mask_join(vmask64 low, vmask64 high) {
    return fg_join_halves(fg_shorten_i64_i32(low), fg_shorten_i64_i32(high));
}
#else
FG_INLINE vbool fg_mask_join(vmask64 low) { return fg_shorten_i64_i32(low); }
#endif
