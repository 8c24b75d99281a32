// Arithmetic, comparison and selection, lane by lane.
#pragma once

// One register.

// Subtracting zero, unlike adding it, keeps the sign of -0.0.
#define FG_NUMBER(T, Scalar) \
    FG_INLINE v##T splat_##T(Scalar value) { return value - (v##T){0}; } \
    FG_INLINE v##T add_##T(v##T a, v##T b) { return a + b; } \
    FG_INLINE v##T sub_##T(v##T a, v##T b) { return a - b; } \
    FG_INLINE v##T mul_##T(v##T a, v##T b) { return a * b; } \
    FG_INLINE v##T neg_##T(v##T a) { return -a; }
FG_NUMBER(f32, f32)
FG_NUMBER(i32, i32)
FG_NUMBER(f64r, f64)
FG_NUMBER(i64r, i64)

// The NaN test is on `b`, which keeps it off the critical path of `largest = maximum(largest, x)`.
#define FG_FLOAT(T, Bits) \
    FG_INLINE v##T div_##T(v##T a, v##T b) { return a / b; } \
    FG_INLINE Bits fg_sign_##T(v##T a) { return (Bits)a & (Bits)splat_##T(-0.0f); } \
    FG_INLINE v##T abs_##T(v##T a) { return (v##T)((Bits)a & ~(Bits)splat_##T(-0.0f)); } \
    FG_INLINE v##T copysign_##T(v##T a, v##T b) { \
        return (v##T)fg_select_bits((vbits)splat_##T(-0.0f), (vbits)b, (vbits)a); \
    } \
    FG_INLINE v##T maximum_##T(v##T a, v##T b) { return where_##T(ne_##T(b, b), b, fg_at_least_##T(a, b)); } \
    FG_INLINE v##T minimum_##T(v##T a, v##T b) { return where_##T(ne_##T(b, b), b, fg_at_most_##T(a, b)); }
FG_FLOAT(f32, vi32)
FG_FLOAT(f64r, vi64r)

#define FG_INTEGER(T) \
    FG_INLINE v##T abs_##T(v##T a) { return where_##T(lt_##T(a, splat_##T(0)), -a, a); } \
    FG_INLINE v##T maximum_##T(v##T a, v##T b) { return where_##T(gt_##T(a, b), a, b); } \
    FG_INLINE v##T minimum_##T(v##T a, v##T b) { return where_##T(lt_##T(a, b), a, b); }
FG_INTEGER(i32)
FG_INTEGER(i64r)

FG_INLINE vbool signbit_f32(vf32 a) { return lt_i32((vi32)a, splat_i32(0)); }
FG_INLINE vmask64 signbit_f64r(vf64r a) { return lt_i64r((vi64r)a, splat_i64r(0)); }
FG_OUTLINE vf32 fmod_f32(vf32 a, vf32 b) FG_LANEWISE(vf32, FG_LANES, __builtin_fmodf(a[i], b[i]))
FG_OUTLINE vf64r fmod_f64r(vf64r a, vf64r b) FG_LANEWISE(vf64r, FG_LANES64, __builtin_fmod(a[i], b[i]))

// The 64-bit vectors.

#define FG_APPLY_SPLAT(half, T) splat_##T##r(value)
#define FG_APPLY_WHERE(half, T) where_##T##r(fg_mask_##half(mask), a.half, b.half)
#define FG_APPLY3(half, function) function(a.half, b.half, c.half)
#define FG_LIFT_COMPARISON(name, T) \
    FG_INLINE vbool name##_##T(v##T a, v##T b) { return fg_mask_join(FG_HALVES(FG_APPLY2, name##_##T##r)); }
#define FG_LIFT_NUMBER(T) \
    FG_INLINE v##T splat_##T(T value) { return (v##T){FG_HALVES(FG_APPLY_SPLAT, T)}; } \
    FG_INLINE v##T where_##T(vbool mask, v##T a, v##T b) { return (v##T){FG_HALVES(FG_APPLY_WHERE, T)}; } \
    FG_LIFT_COMPARISON(eq, T) FG_LIFT_COMPARISON(ne, T) FG_LIFT_COMPARISON(lt, T) \
    FG_LIFT_COMPARISON(le, T) FG_LIFT_COMPARISON(gt, T) FG_LIFT_COMPARISON(ge, T) \
    FG_LIFT2(add, T) FG_LIFT2(sub, T) FG_LIFT2(mul, T) FG_LIFT2(maximum, T) FG_LIFT2(minimum, T) \
    FG_LIFT1(neg, T) FG_LIFT1(abs, T)
FG_LIFT_NUMBER(f64)
FG_LIFT_NUMBER(i64)

FG_LIFT1(sqrt, f64)
FG_LIFT1(round, f64)
FG_LIFT1(floor, f64)
FG_LIFT1(ceil, f64)
FG_LIFT1(trunc, f64)
FG_LIFT2(div, f64)
FG_LIFT2(fmod, f64)
FG_LIFT2(copysign, f64)
FG_INLINE vf64 fma_f64(vf64 a, vf64 b, vf64 c) { return (vf64){FG_HALVES(FG_APPLY3, fma_f64r)}; }
FG_INLINE vbool signbit_f64(vf64 a) { return fg_mask_join(FG_HALVES(FG_APPLY1, signbit_f64r)); }

// Booleans. The C operators mean the same on both forms of mask.

FG_INLINE vbool where_bool(vbool mask, vbool a, vbool b) { return (mask & a) | (~mask & b); }
FG_INLINE vbool eq_bool(vbool a, vbool b) { return ~(a ^ b); }
FG_INLINE vbool ne_bool(vbool a, vbool b) { return a ^ b; }
FG_INLINE vbool lt_bool(vbool a, vbool b) { return ~a & b; }
FG_INLINE vbool le_bool(vbool a, vbool b) { return ~a | b; }
FG_INLINE vbool gt_bool(vbool a, vbool b) { return a & ~b; }
FG_INLINE vbool ge_bool(vbool a, vbool b) { return a | ~b; }
#define add_bool bitwise_or_bool
#define mul_bool bitwise_and_bool
#define maximum_bool bitwise_or_bool
#define minimum_bool bitwise_and_bool
