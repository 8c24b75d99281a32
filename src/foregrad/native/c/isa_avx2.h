// The primitives for AVX2 with FMA and F16C. isa_generic.h says what each one does.
#pragma once

#define FG_HALF "x"
#define FG_ROUND "vround"
#include "isa_x86.h"

#if __has_builtin(__builtin_elementwise_fma)
FG_INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return __builtin_elementwise_fma(a, b, c); }
FG_INLINE vf64r fma_f64r(vf64r a, vf64r b, vf64r c) { return __builtin_elementwise_fma(a, b, c); }
#else
FG_INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return __builtin_ia32_vfmaddps256(a, b, c); }
FG_INLINE vf64r fma_f64r(vf64r a, vf64r b, vf64r c) { return __builtin_ia32_vfmaddpd256(a, b, c); }
#endif

FG_ASM1(vbits, fg_high_half, vbits, "vextracti128 $1, %1, %x0")
FG_ASM2(vbits, fg_join_halves, "vinserti128 $1, %x2, %1, %0")
FG_ASM2(vbits, fg_pick_bytes, "vpshufb %2, %1, %0")
FG_ASM2(vbits, fg_pick_lanes, "vpermd %1, %2, %0")

// Bytes can only move within a 128-bit half, so packing takes one shuffle inside the halves and one across them.
FG_INLINE vbits fg_pack_8(vi32 a) {
    return fg_pick_lanes(fg_pick_bytes(a, (vbits){0x0c080400, 0, 0, 0, 0x0c080400}), (vbits){0, 4});
}
FG_INLINE vbits fg_pack_16(vi32 a) {
    vbits low_bytes = {0x05040100, 0x0d0c0908, 0, 0, 0x05040100, 0x0d0c0908};
    return fg_pick_lanes(fg_pick_bytes(a, low_bytes), (vbits){0, 1, 4, 5});
}
FG_INLINE vi32 fg_shorten_i64_i32(vi64r a) { return fg_pick_lanes((vbits)a, (vbits){0, 2, 4, 6}); }
FG_INLINE vf32 fg_shorten_i64_f32(vi64r a) FG_LANEWISE(vf32, 4, a[i])
FG_INLINE int fg_any64(vmask64 mask) { return __builtin_ia32_movmskps256((vf32)mask) != 0; }

#include "vector_masks.h"

FG_INLINE vbits fg_load_bytes(const void *p, int count) {
    if (count == 32) return *(const vbits_unaligned *)p;
    vbits result;
    if (count == 16) __asm__("vmovdqu %1, %x0" : "=v"(result) : "m"(*(const u8(*)[16])p));
    else if (count == 8) __asm__("vmovq %1, %x0" : "=v"(result) : "m"(*(const u8(*)[8])p));
    else __asm__("vmovd %1, %x0" : "=v"(result) : "m"(*(const u8(*)[4])p));
    return result;
}
FG_INLINE void fg_store_bytes(void *p, int count, vbits value) {
    if (count == 32) *(vbits_unaligned *)p = value;
    else if (count == 16) __asm__("vmovdqu %x1, %0" : "=m"(*(u8(*)[16])p) : "v"(value));
    else if (count == 8) __asm__("vmovq %x1, %0" : "=m"(*(u8(*)[8])p) : "v"(value));
    else __asm__("vmovd %x1, %0" : "=m"(*(u8(*)[4])p) : "v"(value));
}

// Masked moves exist for units of 32 bits. They are slow on AMD, so only a tail uses them.
#define FG_MOVES_PART(bits) (bits >= 32)
#define FG_CONTIGUOUS(bits, lanes) \
    FG_INLINE vbits fg_load_contiguous_##bits(const void *p, int n) { \
        if (!FG_MOVES_PART(bits) || FG_LIKELY(n == lanes)) return fg_load_bytes(p, lanes * bits / 8); \
        return __builtin_ia32_maskloadd256(p, first_lanes(n * (bits / 32))); \
    } \
    FG_INLINE void fg_store_contiguous_##bits(void *p, int n, vbits value) { \
        if (!FG_MOVES_PART(bits) || FG_LIKELY(n == lanes)) fg_store_bytes(p, lanes * bits / 8, value); \
        else __builtin_ia32_maskstored256(p, first_lanes(n * (bits / 32)), value); \
    }
FG_CONTIGUOUS(8, FG_LANES)
FG_CONTIGUOUS(16, FG_LANES)
FG_CONTIGUOUS(32, FG_LANES)
FG_CONTIGUOUS(64, FG_LANES64)
