// Transcendental functions. They are apart from foregrad.h so that other kernels need not parse them.
// docs/vector-math.md gives each one's error bound, and math_template.h its method.
#pragma once

#include "foregrad.h"
#include "polynomials.h"

// Functions that call libm for each lane.

#define FG_LIBM1(name, function) \
    FG_OUTLINE vf32 name##_f32(vf32 a) FG_LANEWISE(vf32, FG_LANES, __builtin_##function##f(a[i])) \
    FG_OUTLINE vf64r name##_f64r(vf64r a) FG_LANEWISE(vf64r, FG_LANES64, __builtin_##function(a[i]))
#define FG_LIBM(name) FG_LIBM1(name, name) FG_LIFT1(name, f64)
FG_LIBM1(fg_libm_sin, sin)
FG_LIBM1(fg_libm_cos, cos)
FG_LIBM(tan)
FG_LIBM(sinh)
FG_LIBM(cosh)
FG_LIBM(asin)
FG_LIBM(acos)
FG_LIBM(atan)
FG_LIBM(asinh)
FG_LIBM(acosh)
FG_LIBM(atanh)
FG_LIBM(erfc)
FG_OUTLINE vf32 atan2_f32(vf32 a, vf32 b) FG_LANEWISE(vf32, FG_LANES, __builtin_atan2f(a[i], b[i]))
FG_OUTLINE vf64r atan2_f64r(vf64r a, vf64r b) FG_LANEWISE(vf64r, FG_LANES64, __builtin_atan2(a[i], b[i]))
FG_OUTLINE vf64r pow_f64r(vf64r a, vf64r b) FG_LANEWISE(vf64r, FG_LANES64, __builtin_pow(a[i], b[i]))
FG_LIFT2(atan2, f64)
FG_LIFT2(pow, f64)

// Vectorised functions, written once for both types.

#define FG_DOUBLE 0
#include "math_template.h"
#undef FG_DOUBLE
#define FG_DOUBLE 1
#include "math_template.h"

FG_LIFT1(exp, f64)
FG_LIFT1(exp2, f64)
FG_LIFT1(expm1, f64)
FG_LIFT1(sigmoid, f64)
FG_LIFT1(tanh, f64)
FG_LIFT1(erf, f64)
FG_LIFT1(log, f64)
FG_LIFT1(log2, f64)
FG_LIFT1(log10, f64)
FG_LIFT1(log1p, f64)
FG_LIFT1(sin, f64)
FG_LIFT1(cos, f64)

// The logarithm's error is multiplied by the exponent, so it needs more bits than f32 has.
FG_INLINE vf32 pow_f32(vf32 base, vf32 exponent) {
    vf32 magnitude = abs_f32(base), zero = splat_f32(0), one = splat_f32(1);
    vf32 result = cast_f64_f32(exp_f64(mul_f64(cast_f32_f64(exponent), log_f64(cast_f32_f64(magnitude)))));
    result = where_f32(eq_f32(magnitude, one) | eq_f32(exponent, zero), one, result);  // even if the other is NaN

    vbool whole = eq_f32(trunc_f32(exponent), exponent);
    vbool odd = whole & ne_f32(trunc_f32(exponent * 0.5f), exponent * 0.5f);
    vbool not_real = ~whole & lt_f32(base, zero) & ne_f32(magnitude, splat_f32(__builtin_inff()));
    return where_f32(not_real, splat_f32(__builtin_nanf("")), where_f32(odd, copysign_f32(result, base), result));
}
