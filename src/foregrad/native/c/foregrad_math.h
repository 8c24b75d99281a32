// Transcendental functions. They are apart from foregrad.h so that other kernels need not parse them.
#pragma once

#include "foregrad.h"

#define FG_LIBM1(name) \
    FG_OUTLINE vf32 name##_f32(vf32 a) FG_LANEWISE(vf32, FG_LANES, __builtin_##name##f(a[i])) \
    FG_OUTLINE vf64r name##_f64r(vf64r a) FG_LANEWISE(vf64r, FG_LANES64, __builtin_##name(a[i])) \
    FG_LIFT1(name, f64)
#define FG_LIBM2(name) \
    FG_OUTLINE vf32 name##_f32(vf32 a, vf32 b) FG_LANEWISE(vf32, FG_LANES, __builtin_##name##f(a[i], b[i])) \
    FG_OUTLINE vf64r name##_f64r(vf64r a, vf64r b) FG_LANEWISE(vf64r, FG_LANES64, __builtin_##name(a[i], b[i])) \
    FG_LIFT2(name, f64)
FG_LIBM1(exp)
FG_LIBM1(exp2)
FG_LIBM1(expm1)
FG_LIBM1(log)
FG_LIBM1(log2)
FG_LIBM1(log10)
FG_LIBM1(log1p)
FG_LIBM1(sin)
FG_LIBM1(cos)
FG_LIBM1(tan)
FG_LIBM1(tanh)
FG_LIBM1(sinh)
FG_LIBM1(cosh)
FG_LIBM1(asin)
FG_LIBM1(acos)
FG_LIBM1(atan)
FG_LIBM1(asinh)
FG_LIBM1(acosh)
FG_LIBM1(atanh)
FG_LIBM1(erf)
FG_LIBM1(erfc)
FG_LIBM2(atan2)
FG_LIBM2(pow)
FG_INLINE vf32 sigmoid_f32(vf32 a) { return 1 / (1 + exp_f32(-a)); }
FG_INLINE vf64r sigmoid_f64r(vf64r a) { return 1 / (1 + exp_f64r(-a)); }
FG_LIFT1(sigmoid, f64)
