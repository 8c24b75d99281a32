// The primitives in portable C, for any other little-endian CPU. Each instruction set's file defines the same ones.
#pragma once

// fg_at_least and fg_at_most clamp `a`, and keep it if it is NaN. If only `bound` is NaN, they may give either.
#define FG_GENERIC_FLOAT(T, lanes, f) \
    FG_INLINE v##T fma_##T(v##T a, v##T b, v##T c) FG_LANEWISE(v##T, lanes, __builtin_fma##f(a[i], b[i], c[i])) \
    FG_INLINE v##T sqrt_##T(v##T a) FG_LANEWISE(v##T, lanes, __builtin_sqrt##f(a[i])) \
    FG_INLINE v##T round_##T(v##T a) FG_LANEWISE(v##T, lanes, __builtin_rint##f(a[i])) \
    FG_INLINE v##T floor_##T(v##T a) FG_LANEWISE(v##T, lanes, __builtin_floor##f(a[i])) \
    FG_INLINE v##T ceil_##T(v##T a) FG_LANEWISE(v##T, lanes, __builtin_ceil##f(a[i])) \
    FG_INLINE v##T trunc_##T(v##T a) FG_LANEWISE(v##T, lanes, __builtin_trunc##f(a[i])) \
    FG_INLINE v##T fg_at_least_##T(v##T a, v##T bound) FG_LANEWISE(v##T, lanes, bound[i] > a[i] ? bound[i] : a[i]) \
    FG_INLINE v##T fg_at_most_##T(v##T a, v##T bound) FG_LANEWISE(v##T, lanes, bound[i] < a[i] ? bound[i] : a[i])
FG_GENERIC_FLOAT(f32, 4, f)
FG_GENERIC_FLOAT(f64r, 2, )

typedef u8 vu8 FG_REGISTER;
typedef i16 vi16 FG_REGISTER;

// Unpacking spreads packed 8-bit or 16-bit elements over the 32-bit lanes, and packing keeps each lane's low bits.
FG_INLINE vi32 fg_unpack_u8(vbits a) FG_LANEWISE(vi32, 4, ((vu8)a)[i])
FG_INLINE vi32 fg_unpack_i8(vbits a) FG_LANEWISE(vi32, 4, (i8)((vu8)a)[i])
FG_INLINE vi32 fg_unpack_i16(vbits a) FG_LANEWISE(vi32, 4, ((vi16)a)[i])
FG_INLINE vbits fg_pack_8(vi32 a) {
    a &= 0xff;
    return (vbits){a[0] | a[1] << 8 | a[2] << 16 | a[3] << 24};
}
FG_INLINE vbits fg_pack_16(vi32 a) {
    a &= 0xffff;
    return (vbits){a[0] | a[1] << 16, a[2] | a[3] << 16};
}

// Widening reads the low half of the 32-bit lanes, and shortening writes it. They are loops because GCC 12 can crash
// on an initialiser that converts lanes, such as (vf64r){a[0], a[1]}.
FG_INLINE vi64r fg_widen_i32_i64(vi32 a) FG_LANEWISE(vi64r, 2, a[i])
FG_INLINE vf64r fg_widen_i32_f64(vi32 a) FG_LANEWISE(vf64r, 2, a[i])
FG_INLINE vf64r fg_widen_f32_f64(vf32 a) FG_LANEWISE(vf64r, 2, a[i])
FG_INLINE vi32 fg_shorten_i64_i32(vi64r a) FG_LANEWISE(vi32, 2, a[i])
FG_INLINE vf32 fg_shorten_i64_f32(vi64r a) FG_LANEWISE(vf32, 2, a[i])
FG_INLINE vi32 fg_shorten_f64_i32(vf64r a) FG_LANEWISE(vi32, 2, a[i])
FG_INLINE vf32 fg_shorten_f64_f32(vf64r a) FG_LANEWISE(vf32, 2, a[i])

// fg_high_half moves the high half to the low end, and fg_join_halves puts two low halves side by side.
FG_INLINE vbits fg_high_half(vbits a) { return (vbits){a[2], a[3]}; }
FG_INLINE vbits fg_join_halves(vbits low, vbits high) { return (vbits){low[0], low[1], high[0], high[1]}; }
FG_INLINE int fg_any64(vmask64 mask) { return (mask[0] | mask[1]) != 0; }

// fg_load_contiguous_<bits> and fg_store_contiguous_<bits> move `n` adjacent elements. They take an `n` below the
// number of lanes only where FG_MOVES_PART(bits).
#include "plain_moves.h"
#include "vector_masks.h"

FG_INLINE vf32 fg_unpack_f16(vbits a) {
    vi32 half = fg_unpack_i16(a), magnitude = half & 0x7fff;
    vi32 normal = (magnitude << 13) + where_i32(magnitude >= 0x7c00, (vi32){0} + (224 << 23), (vi32){0} + (112 << 23));
    vi32 subnormal = (vi32)(__builtin_convertvector(magnitude, vf32) * 0x1p-24f);
    return (vf32)(where_i32(magnitude < 0x400, subnormal, normal) | (half & ~0x7fffffff));
}

FG_INLINE vbits fg_pack_f16(vf32 a) {
    vi32 magnitude = (vi32)a & 0x7fffffff;
    vi32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The last bit of 0.5 is worth 2^-24, as a subnormal half's is, so the addition does the rounding.
    vi32 subnormal = (vi32)((vf32)magnitude + 0.5f) & 0x7ff;
    vi32 half = where_i32((vf32)magnitude < 0x1p-14f, subnormal, normal);
    half = where_i32((vf32)magnitude >= 0x1p16f, (vi32){0} + 0x7c00, half);
    half = where_i32(a != a, (vi32){0} + 0x7e00, half);
    return fg_pack_16(half | ((vi32)a >> 16 & 0x8000));
}
