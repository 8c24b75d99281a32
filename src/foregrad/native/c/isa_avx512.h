// The primitives for AVX-512. isa_generic.h says what each one does.
#pragma once

#define FG_HALF "t"
#define FG_ROUND "vrndscale"
#include "isa_x86.h"

#define FG_CURRENT_ROUNDING 4

FG_INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) {
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, FG_CURRENT_ROUNDING);
}
FG_INLINE vf64r fma_f64r(vf64r a, vf64r b, vf64r c) {
    return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, FG_CURRENT_ROUNDING);
}

FG_ASM1(vbits, fg_pack_8, vi32, "vpmovdb %1, %x0")
FG_ASM1(vbits, fg_pack_16, vi32, "vpmovdw %1, %t0")
FG_ASM1(vi32, fg_shorten_i64_i32, vi64r, "vpmovqd %1, %t0")
FG_ASM1(vf32, fg_shorten_i64_f32, vi64r, "vcvtqq2ps %1, %t0")
FG_ASM1(vbits, fg_high_half, vbits, "vextracti64x4 $1, %1, %t0")
FG_ASM2(vbits, fg_join_halves, "vinserti64x4 $1, %t2, %1, %0")

// Only AVX-512 has these, and only exp and log use them. The mantissa is in [0.75, 1.5), or NaN for a negative number.
#define FG_EXPONENT_FUNCTIONS(T, suffix) \
    FG_ASM2(v##T, fg_scalef_##T, "vscalef" suffix " %2, %1, %0") \
    FG_ASM1(v##T, fg_getexp_##T, v##T, "vgetexp" suffix " %1, %0") \
    FG_ASM1(v##T, fg_getmant_##T, v##T, "vgetmant" suffix " $15, %1, %0")
FG_EXPONENT_FUNCTIONS(f32, "ps")
FG_EXPONENT_FUNCTIONS(f64r, "pd")

// Masks are one bit a lane.

#define FG_COMPARE(name, float_predicate, integer_predicate) \
    FG_INLINE vbool name##_f32(vf32 a, vf32 b) { \
        return __builtin_ia32_cmpps512_mask(a, b, float_predicate, -1, FG_CURRENT_ROUNDING); \
    } \
    FG_INLINE vmask64 name##_f64r(vf64r a, vf64r b) { \
        return __builtin_ia32_cmppd512_mask(a, b, float_predicate, -1, FG_CURRENT_ROUNDING); \
    } \
    FG_INLINE vbool name##_i32(vi32 a, vi32 b) { return __builtin_ia32_cmpd512_mask(a, b, integer_predicate, -1); } \
    FG_INLINE vmask64 name##_i64r(vi64r a, vi64r b) { return __builtin_ia32_cmpq512_mask(a, b, integer_predicate, -1); }
FG_COMPARE(eq, 0x00, 0)
FG_COMPARE(ne, 0x04, 4)
FG_COMPARE(lt, 0x11, 1)
FG_COMPARE(le, 0x12, 2)
FG_COMPARE(gt, 0x1e, 6)
FG_COMPARE(ge, 0x1d, 5)

// Clang 14 and 16 can compute the wrong truth table when they fold a blend into vpternlog, so Clang is not shown one.
#ifdef __clang__
#define FG_WHERE(T, Mask, kind, instruction) \
    FG_INLINE v##T where_##T(Mask mask, v##T a, v##T b) { \
        v##T result; \
        __asm__(instruction " %1, %2, %0%{%3%}" : "=v"(result) : "v"(a), "v"(b), "Yk"(mask)); \
        return result; \
    }
#else
#define FG_WHERE(T, Mask, kind, instruction) \
    FG_INLINE v##T where_##T(Mask mask, v##T a, v##T b) { return __builtin_ia32_blendm##kind##_512_mask(b, a, mask); }
#endif
FG_WHERE(f32, vbool, ps, "vblendmps")
FG_WHERE(i32, vbool, d, "vpblendmd")
FG_WHERE(f64r, vmask64, pd, "vblendmpd")
FG_WHERE(i64r, vmask64, q, "vpblendmq")

FG_INLINE vbits fg_select_bits(vbits mask, vbits a, vbits b) {
    __asm__("vpternlogd $0xd8, %2, %1, %0" : "+v"(b) : "v"(a), "v"(mask));
    return b;
}

FG_INLINE vbool splat_bool(_Bool value) { return -value; }
FG_INLINE vbool first_lanes(int n) { return (1u << n) - 1; }
FG_INLINE int any_lane(vbool mask) { return (mask & first_lanes(FG_LANES)) != 0; }
FG_INLINE int fg_any64(vmask64 mask) { return mask != 0; }
FG_INLINE vmask64 fg_mask_low(vbool mask) { return mask; }
FG_INLINE vmask64 fg_mask_high(vbool mask) { return mask >> 8; }
#if FG_PAIRED
FG_INLINE vbool fg_mask_join(vmask64 low, vmask64 high) { return __builtin_ia32_kunpckhi(high, low); }
#else
FG_INLINE vbool fg_mask_join(vmask64 low) { return low; }
#endif

// A masked move is as fast as a plain one, so a loop needs no branch for its tail. `width` keeps the move to the
// bytes that the lanes fill, because a wider one would cross more cache lines.
#define FG_CONTIGUOUS(bits, lanes, width) \
    FG_INLINE vbits fg_load_contiguous_##bits(const void *p, int n) { \
        if (lanes * bits == 512 && FG_KNOWN(n == lanes)) return *(const vbits_unaligned *)p; \
        vbits result; \
        __asm__("vmovdqu" #bits " %1, %" width "0%{%2%}%{z%}" \
                : "=" FG_VECTOR(result) : "m"(*(const u##bits(*)[lanes])p), "Yk"(first_lanes(n))); \
        return result; \
    } \
    FG_INLINE void fg_store_contiguous_##bits(void *p, int n, vbits value) { \
        if (lanes * bits == 512 && FG_KNOWN(n == lanes)) *(vbits_unaligned *)p = value; \
        else __asm__("vmovdqu" #bits " %" width "1, %0%{%2%}" \
                     : "+m"(*(u##bits(*)[lanes])p) : FG_VECTOR(value), "Yk"(first_lanes(n))); \
    }
FG_CONTIGUOUS(8, FG_LANES, "x")
#if FG_PAIRED
FG_CONTIGUOUS(16, FG_LANES, "t")
FG_CONTIGUOUS(32, FG_LANES, "g")
#else
FG_CONTIGUOUS(16, FG_LANES, "x")
FG_CONTIGUOUS(32, FG_LANES, "t")
#endif
FG_CONTIGUOUS(64, FG_LANES64, "g")
#define FG_MOVES_PART(bits) 1
