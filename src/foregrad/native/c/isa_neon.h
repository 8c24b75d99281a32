// The primitives for AArch64. isa_generic.h says what each one does.
#pragma once

#define FG_VECTOR "w"

#define FG_NEON_FLOAT(T, shape) \
    FG_INLINE v##T fma_##T(v##T a, v##T b, v##T c) { \
        __asm__("fmla %0." shape ", %1." shape ", %2." shape : "+w"(c) : "w"(a), "w"(b)); \
        return c; \
    } \
    FG_ASM1(v##T, sqrt_##T, v##T, "fsqrt %0." shape ", %1." shape) \
    FG_ASM1(v##T, round_##T, v##T, "frintn %0." shape ", %1." shape) \
    FG_ASM1(v##T, floor_##T, v##T, "frintm %0." shape ", %1." shape) \
    FG_ASM1(v##T, ceil_##T, v##T, "frintp %0." shape ", %1." shape) \
    FG_ASM1(v##T, trunc_##T, v##T, "frintz %0." shape ", %1." shape) \
    FG_ASM2(v##T, fg_at_least_##T, "fmax %0." shape ", %1." shape ", %2." shape) \
    FG_ASM2(v##T, fg_at_most_##T, "fmin %0." shape ", %1." shape ", %2." shape)
FG_NEON_FLOAT(f32, "4s")
FG_NEON_FLOAT(f64r, "2d")

FG_ASM1(vi32, fg_unpack_u8, vbits, "uxtl %0.8h, %1.8b\n\tuxtl %0.4s, %0.4h")
FG_ASM1(vi32, fg_unpack_i8, vbits, "sxtl %0.8h, %1.8b\n\tsxtl %0.4s, %0.4h")
FG_ASM1(vi32, fg_unpack_i16, vbits, "sxtl %0.4s, %1.4h")
FG_ASM1(vf32, fg_unpack_f16, vbits, "fcvtl %0.4s, %1.4h")
FG_ASM1(vbits, fg_pack_8, vi32, "xtn %0.4h, %1.4s\n\txtn %0.8b, %0.8h")
FG_ASM1(vbits, fg_pack_16, vi32, "xtn %0.4h, %1.4s")
FG_ASM1(vbits, fg_pack_f16, vf32, "fcvtn %0.4h, %1.4s")

FG_ASM1(vi64r, fg_widen_i32_i64, vi32, "sxtl %0.2d, %1.2s")
FG_ASM1(vf64r, fg_widen_i32_f64, vi32, "sxtl %0.2d, %1.2s\n\tscvtf %0.2d, %0.2d")
FG_ASM1(vf64r, fg_widen_f32_f64, vf32, "fcvtl %0.2d, %1.2s")
FG_ASM1(vi32, fg_shorten_i64_i32, vi64r, "xtn %0.2s, %1.2d")
FG_ASM1(vf32, fg_shorten_f64_f32, vf64r, "fcvtn %0.2s, %1.2d")
FG_ASM1(vi32, fg_shorten_f64_i32, vf64r, "fcvtzs %0.2d, %1.2d\n\tsqxtn %0.2s, %0.2d")

// Clang would vectorise a plain conversion by going through f64, which rounds twice.
FG_INLINE f32 fg_round_to_f32(i64 value) {
    f32 result;
    __asm__("scvtf %s0, %x1" : "=w"(result) : "r"(value));
    return result;
}
FG_INLINE vf32 fg_shorten_i64_f32(vi64r a) FG_LANEWISE(vf32, 2, fg_round_to_f32(a[i]))

FG_ASM1(vbits, fg_high_half, vbits, "dup %0.2d, %1.d[1]")
FG_ASM2(vbits, fg_join_halves, "zip1 %0.2d, %1.2d, %2.2d")
FG_INLINE int fg_any64(vmask64 mask) { return (mask[0] | mask[1]) != 0; }

#include "plain_moves.h"
#include "vector_masks.h"
