// The vectorised functions for one register of floats. foregrad_math.h includes this once for each value of FG_DOUBLE.

#if FG_DOUBLE
#define F(name) name##_f64r
#define BY_TYPE(for_f32, for_f64) for_f64
#else
#define F(name) name##_f32
#define BY_TYPE(for_f32, for_f64) for_f32
#endif
#define Vector BY_TYPE(vf32, vf64r)
#define Bits BY_TYPE(vu32, vu64r)
#define Mask BY_TYPE(vbool, vmask64)
#define SPLAT F(splat)
#define FMA F(fma)
#define WHERE F(where)

#define FRACTION_BITS BY_TYPE(23, 52)
#define BIAS BY_TYPE(127, 1023)
#define INFINITE SPLAT(__builtin_inff())

// Each constant is the nearest float, and its _REST the nearest float to what is left.
#define LN2 SPLAT(BY_TYPE(0x1.62e430p-1f, 0x1.62e42fefa39efp-1))
#define LN2_REST SPLAT(BY_TYPE(-0x1.05c610p-29f, 0x1.abc9e3b39803fp-56))
#define LOG2_E SPLAT(BY_TYPE(0x1.715476p+0f, 0x1.71547652b82fep+0))
#define LOG2_E_REST SPLAT(BY_TYPE(0x1.4ae0c0p-26f, 0x1.777d0ffda0d24p-56))
#define LOG10_E SPLAT(BY_TYPE(0x1.bcb7b2p-2f, 0x1.bcb7b1526e50ep-2))
#define LOG10_E_REST SPLAT(BY_TYPE(-0x1.5b235ep-27f, 0x1.95355baaafad3p-57))
#define LOG10_2 SPLAT(BY_TYPE(0x1.344136p-2f, 0x1.34413509f79ffp-2))
#define LOG10_2_REST SPLAT(BY_TYPE(-0x1.ec10c0p-27f, -0x1.9dc1da994fd21p-59))
#define HALF_PI SPLAT(BY_TYPE(0x1.921fb6p+0f, 0x1.921fb54442d18p+0))
#define HALF_PI_REST SPLAT(BY_TYPE(-0x1.777a5cp-25f, 0x1.1a62633145c07p-54))
#define HALF_PI_REST_REST SPLAT(BY_TYPE(-0x1.ee59dap-50f, -0x1.f1976b7ed8fbcp-110))
#define TWO_OVER_PI SPLAT(BY_TYPE(0x1.45f306p-1f, 0x1.45f306dc9c883p-1))

// An integer, as a float and in the low bits of `biased`, where an offset has been added to it.
typedef struct { Vector value; Bits biased; } F(fg_whole);

// Rounds x * factor to an integer, by adding a number so large that its last bit is worth 1.
FG_INLINE F(fg_whole) F(fg_round_product)(Vector x, Vector factor, int offset) {
    Vector shifter = SPLAT(BY_TYPE(0x1.8p23f, 0x1.8p52) + offset), sum = FMA(x, factor, shifter);
    return (F(fg_whole)){sum - shifter, (Bits)sum};
}

// Exponentials. With x = n ln 2 + r, exp(x) = 2^n exp(r).

// x * 2^n, rounded once even if it is subnormal. The offset of `n` is 2 * BIAS.
FG_INLINE Vector F(fg_scale)(Vector x, F(fg_whole) n) {
#if FG_AVX512
    return F(fg_scalef)(x, n.value);
#else
    Bits half = n.biased >> 1 << FRACTION_BITS;  // 2^n itself may be out of range
    return x * (Vector)half * (Vector)((n.biased << FRACTION_BITS) - half);
#endif
}

FG_INLINE Vector F(fg_exp_near_zero)(Vector r) {
    return FMA(FMA(F(fg_exp_polynomial)(r), r, SPLAT(1)), r, SPLAT(1));
}
FG_INLINE Vector F(fg_expm1_near_zero)(Vector r) { return FMA(F(fg_exp_polynomial)(r), r * r, r); }
FG_INLINE Vector F(fg_exp_remainder)(Vector x, Vector n) { return FMA(n, -LN2_REST, FMA(n, -LN2, x)); }

#define EXP_OVERFLOWS SPLAT(BY_TYPE(89, 710))
#define EXP_VANISHES SPLAT(BY_TYPE(-104, -746))
#define EXP_NEGLIGIBLE SPLAT(BY_TYPE(-20, -40))  // beside 1

// Lanes whose result is 0 are cleared before they are scaled. On Intel a product that underflows costs 160 cycles,
// and in a masked softmax half of them would. AVX-512 can scale 0 by any power, so it needs no lower clamp.
#if FG_AVX512
#define LIMIT_SCALE(x, lowest) x
#else
#define LIMIT_SCALE(x, lowest) F(fg_at_least)(x, lowest)
#endif

FG_INLINE Vector F(exp)(Vector x) {
    Mask vanishes = F(lt)(x, EXP_VANISHES);
    x = F(fg_at_most)(LIMIT_SCALE(x, EXP_VANISHES), EXP_OVERFLOWS);
    F(fg_whole) n = F(fg_round_product)(x, LOG2_E, 2 * BIAS);
    return F(fg_scale)(WHERE(vanishes, SPLAT(0), F(fg_exp_near_zero)(F(fg_exp_remainder)(x, n.value))), n);
}

FG_INLINE Vector F(exp2)(Vector x) {
    Vector lowest = SPLAT(-BIAS - FRACTION_BITS - 1);
    Mask vanishes = F(lt)(x, lowest);
    x = F(fg_at_most)(LIMIT_SCALE(x, lowest), SPLAT(BIAS + 1));
    F(fg_whole) n = F(fg_round_product)(x, SPLAT(1), 2 * BIAS);
    return F(fg_scale)(WHERE(vanishes, SPLAT(0), F(fg_exp_near_zero)((x - n.value) * LN2)), n);
}

FG_INLINE Vector F(sigmoid)(Vector x) {
    x = F(fg_at_most)(F(fg_at_least)(-x, EXP_NEGLIGIBLE), EXP_OVERFLOWS);
    F(fg_whole) n = F(fg_round_product)(x, LOG2_E, 2 * BIAS);
    return 1 / (1 + F(fg_scale)(F(fg_exp_near_zero)(F(fg_exp_remainder)(x, n.value)), n));
}

// expm1(x) = 2^n expm1(r) + (2^n - 1). This computes half of it and doubles that, since n can be BIAS + 1.
FG_INLINE Vector F(expm1)(Vector x) {
    Vector clamped = F(fg_at_most)(F(fg_at_least)(x, EXP_NEGLIGIBLE), EXP_OVERFLOWS);
    F(fg_whole) n = F(fg_round_product)(clamped, LOG2_E, BIAS - 1);
    Vector small = F(fg_expm1_near_zero)(F(fg_exp_remainder)(clamped, n.value));
    Vector half_power = (Vector)(n.biased << FRACTION_BITS), half = FMA(half_power, small, half_power - 0.5f);
    return F(copysign)(WHERE(F(eq)(n.value, SPLAT(0)), small, half + half), x);
}

// expm1 for tanh and erf, which clamp `x`. They flatten as n grows, faster than the error from omitting LN2_REST does.
FG_INLINE Vector F(fg_expm1_for_saturating)(Vector x) {
    F(fg_whole) n = F(fg_round_product)(x, LOG2_E, BIAS);
    Vector power = (Vector)(n.biased << FRACTION_BITS);
    return FMA(power, F(fg_expm1_near_zero)(FMA(n.value, -LN2, x)), power - 1);
}

FG_INLINE Vector F(tanh)(Vector x) {
    Vector magnitude = F(fg_at_most)(F(abs)(x), SPLAT(BY_TYPE(10, 20)));
    Vector grown = F(fg_expm1_for_saturating)(magnitude + magnitude);
    return F(copysign)(grown / (grown + 2), x);
}

// log(1 - erf(x)) is smooth enough for one polynomial, and expm1 turns it back without cancellation near 0.
FG_INLINE Vector F(erf)(Vector x) {
    Vector magnitude = F(fg_at_most)(F(abs)(x), SPLAT(BY_TYPE(4, 6)));
    Vector log_erfc = FMA(F(fg_erf_polynomial)(magnitude), magnitude, -magnitude);
    return F(copysign)(F(fg_expm1_for_saturating)(log_erfc), x);
}

// Logarithms. With x = 2^exponent (1 + fraction), log(x) = exponent ln 2 + log(1 + fraction).

// The fraction is in [-0.25, 0.5). If the logarithm is infinite, so is the exponent. If it is NaN, so is one of them.
typedef struct { Vector exponent, fraction; } F(fg_split);

FG_INLINE F(fg_split) F(fg_split_for_log)(Vector x) {
#if FG_AVX512
    Vector mantissa = F(fg_getmant)(x);
    return (F(fg_split)){F(fg_getexp)(x) - F(fg_getexp)(mantissa), mantissa - 1};
#else
    Mask subnormal = F(lt)(x, SPLAT(BY_TYPE(0x1p-126f, 0x1p-1022)));
    Bits normal = (Bits)WHERE(subnormal, x * 0x1p60f, x);
    // The sum carries into the exponent if the mantissa is 1.5 or more.
    Bits biased = (normal + ((Bits)SPLAT(1) - (Bits)SPLAT(0.75f))) >> FRACTION_BITS;
    Vector mantissa = (Vector)(normal - (biased << FRACTION_BITS) + (Bits)SPLAT(1));
    Vector shifter = SPLAT(BY_TYPE(0x1p23f, 0x1p52));
    Vector exponent = (Vector)(biased | (Bits)shifter) - (shifter + BIAS) - WHERE(subnormal, SPLAT(60), SPLAT(0));
    exponent = WHERE(F(lt)(x, INFINITE), exponent, x);
    exponent = WHERE(F(eq)(x, SPLAT(0)), -INFINITE, exponent);
    exponent = (Vector)((Bits)exponent | (Bits)F(lt)(x, SPLAT(0)));  // all ones is a NaN
    return (F(fg_split)){exponent, mantissa - 1};
#endif
}

// log(1 + fraction) - fraction
FG_INLINE Vector F(fg_log_tail)(Vector fraction) { return F(fg_log_polynomial)(fraction) * (fraction * fraction); }

// log(1 + fraction) * (factor + factor_rest)
FG_INLINE Vector F(fg_log_times)(Vector fraction, Vector factor, Vector factor_rest) {
    return FMA(fraction, factor, FMA(F(fg_log_tail)(fraction), factor, fraction * factor_rest));
}

FG_INLINE Vector F(log)(Vector x) {
    F(fg_split) parts = F(fg_split_for_log)(x);
    Vector fraction = parts.fraction;
    return FMA(parts.exponent, LN2, FMA(F(fg_log_polynomial)(fraction), fraction * fraction, fraction));
}

FG_INLINE Vector F(log2)(Vector x) {
    F(fg_split) parts = F(fg_split_for_log)(x);
    return parts.exponent + F(fg_log_times)(parts.fraction, LOG2_E, LOG2_E_REST);
}

// The rest of log10(2) makes the powers of 10 exact. Its term is kept finite, or it would cancel an infinite result.
FG_INLINE Vector F(log10)(Vector x) {
    F(fg_split) parts = F(fg_split_for_log)(x);
    Vector finite = F(fg_at_most)(F(fg_at_least)(parts.exponent, SPLAT(-2 * BIAS)), SPLAT(2 * BIAS));
    Vector small = FMA(finite, LOG10_2_REST, F(fg_log_times)(parts.fraction, LOG10_E, LOG10_E_REST));
    return FMA(parts.exponent, LOG10_2, small);
}

// log(sum + lost) is log(sum) + lost / sum to first order. That quotient is NaN if the sum is 0 or infinite.
FG_INLINE Vector F(log1p)(Vector x) {
    Vector sum = 1 + x, correction = (x - (sum - 1)) / sum;
    correction = WHERE(F(eq)(correction, correction), correction, SPLAT(0));
    F(fg_split) parts = F(fg_split_for_log)(sum);
    return F(copysign)(FMA(parts.exponent, LN2, parts.fraction + (F(fg_log_tail)(parts.fraction) + correction)), x);
}

// Sine and cosine. With x = n pi/2 + r, the last two bits of n choose among sin(r), cos(r) and their negations.

// Above this, three terms of pi/2 are too few.
#define TRIG_LIMIT SPLAT(BY_TYPE(0x1p17f, 0x1p40))

// sin(x + quarter_turns * pi/2)
FG_INLINE Vector F(fg_turned_sin)(Vector x, int quarter_turns) {
    F(fg_whole) n = F(fg_round_product)(x, TWO_OVER_PI, 0);
    Vector r = FMA(n.value, -HALF_PI_REST_REST, FMA(n.value, -HALF_PI_REST, FMA(n.value, -HALF_PI, x)));
    Vector square = r * r;
    Vector sine = FMA(F(fg_sin_polynomial)(square), square * r, r);
    Vector cosine = FMA(F(fg_cos_polynomial)(square), square, SPLAT(1));
    Bits quadrant = n.biased + quarter_turns;
    Vector chosen = WHERE(F(signbit)((Vector)(quadrant << BY_TYPE(31, 63))), cosine, sine);
    return (Vector)((Bits)chosen ^ (Bits)F(fg_sign)((Vector)(quadrant << BY_TYPE(30, 62))));
}

FG_INLINE Vector F(sin)(Vector x) {
    Vector result = (Vector)((Bits)F(fg_turned_sin)(F(abs)(x), 0) ^ (Bits)F(fg_sign)(x));
    Mask huge = F(gt)(F(abs)(x), TRIG_LIMIT);
    if (FG_UNLIKELY(BY_TYPE(any_lane, fg_any64)(huge))) result = WHERE(huge, F(fg_libm_sin)(x), result);
    return result;
}

FG_INLINE Vector F(cos)(Vector x) {
    Vector result = F(fg_turned_sin)(F(abs)(x), 1);
    Mask huge = F(gt)(F(abs)(x), TRIG_LIMIT);
    if (FG_UNLIKELY(BY_TYPE(any_lane, fg_any64)(huge))) result = WHERE(huge, F(fg_libm_cos)(x), result);
    return result;
}

#undef F
#undef BY_TYPE
#undef Vector
#undef Bits
#undef Mask
#undef SPLAT
#undef FMA
#undef WHERE
#undef FRACTION_BITS
#undef BIAS
#undef INFINITE
#undef LN2
#undef LN2_REST
#undef LOG2_E
#undef LOG2_E_REST
#undef LOG10_E
#undef LOG10_E_REST
#undef LOG10_2
#undef LOG10_2_REST
#undef HALF_PI
#undef HALF_PI_REST
#undef HALF_PI_REST_REST
#undef TWO_OVER_PI
#undef EXP_OVERFLOWS
#undef EXP_VANISHES
#undef EXP_NEGLIGIBLE
#undef LIMIT_SCALE
#undef TRIG_LIMIT
