// Conversions between the register types, and rounding to the types that exist only in memory.
#pragma once

FG_INLINE vf32 cast_i32_f32(vi32 a) { return __builtin_convertvector(a, vf32); }
FG_INLINE vi32 cast_f32_i32(vf32 a) { return __builtin_convertvector(a, vi32); }

#define FG_APPLY_CONVERT(half, Type) __builtin_convertvector(a.half, Type)
FG_INLINE vf64 cast_i64_f64(vi64 a) { return (vf64){FG_HALVES(FG_APPLY_CONVERT, vf64r)}; }
FG_INLINE vi64 cast_f64_i64(vf64 a) { return (vi64){FG_HALVES(FG_APPLY_CONVERT, vi64r)}; }

#if FG_PAIRED
#define FG_WIDEN(From, To) \
    FG_INLINE v##To cast_##From##_##To(v##From a) { \
        return (v##To){fg_widen_##From##_##To(a), fg_widen_##From##_##To((v##From)fg_high_half((vbits)a))}; \
    }
#define FG_SHORTEN(From, To) \
    FG_INLINE v##To cast_##From##_##To(v##From a) { \
        vbits low = (vbits)fg_shorten_##From##_##To(a.low), high = (vbits)fg_shorten_##From##_##To(a.high); \
        return (v##To)fg_join_halves(low, high); \
    }
#else
#define FG_WIDEN(From, To) FG_INLINE v##To cast_##From##_##To(v##From a) { return (v##To){fg_widen_##From##_##To(a)}; }
#define FG_SHORTEN(From, To) FG_INLINE v##To cast_##From##_##To(v##From a) { return fg_shorten_##From##_##To(a.low); }
#endif
FG_WIDEN(i32, i64)
FG_WIDEN(i32, f64)
FG_WIDEN(f32, f64)
FG_SHORTEN(i64, i32)
FG_SHORTEN(i64, f32)
FG_SHORTEN(f64, i32)
FG_SHORTEN(f64, f32)
FG_INLINE vi64 cast_f32_i64(vf32 a) { return cast_f64_i64(cast_f32_f64(a)); }

#define FG_BOOL_CASTS(T) \
    FG_INLINE vbool cast_##T##_bool(v##T a) { return ne_##T(a, splat_##T(0)); } \
    FG_INLINE v##T cast_bool_##T(vbool a) { return where_##T(a, splat_##T(1), splat_##T(0)); }
FG_BOOL_CASTS(i32)
FG_BOOL_CASTS(i64)
FG_BOOL_CASTS(f32)
FG_BOOL_CASTS(f64)

FG_INLINE vi32 narrow_u8(vi32 a) { return a & 0xff; }
FG_INLINE vi32 narrow_i8(vi32 a) { return a << 24 >> 24; }
FG_INLINE vi32 narrow_i16(vi32 a) { return a << 16 >> 16; }
FG_INLINE vf32 narrow_f16(vf32 a) { return fg_unpack_f16(fg_pack_f16(a)); }

// Rounds to nearest even in the high 16 bits. A NaN is replaced, because the carry could turn it into a number.
FG_INLINE vi32 fg_round_bf16(vf32 a) {
    vi32 bits = (vi32)a;
    return where_i32(ne_f32(a, a), splat_i32(0x7fc00000), bits + 0x7fff + (bits >> 16 & 1));
}
FG_INLINE vf32 narrow_bf16(vf32 a) { return (vf32)(fg_round_bf16(a) & ~0xffff); }
