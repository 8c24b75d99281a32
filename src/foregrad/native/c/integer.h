// Operations on integers alone.
#pragma once

FG_INLINE vi32 iota_i32(i64 start, i64 step) { return (i32)start + (i32)step * (vi32){FG_LANE_NUMBERS32}; }
#define FG_FIRST_LANE_low 0
#define FG_FIRST_LANE_high FG_LANES64
#define FG_APPLY_IOTA(half, numbers) start + step * (numbers + FG_FIRST_LANE_##half)
FG_INLINE vi64 iota_i64(i64 start, i64 step) {
    vi64r numbers = {FG_LANE_NUMBERS64};
    return (vi64){FG_HALVES(FG_APPLY_IOTA, numbers)};
}

#define FG_BITWISE(T) \
    FG_INLINE v##T bitwise_and_##T(v##T a, v##T b) { return a & b; } \
    FG_INLINE v##T bitwise_or_##T(v##T a, v##T b) { return a | b; } \
    FG_INLINE v##T bitwise_xor_##T(v##T a, v##T b) { return a ^ b; } \
    FG_INLINE v##T bitwise_not_##T(v##T a) { return ~a; }
FG_BITWISE(bool)
FG_BITWISE(i32)
FG_BITWISE(i64r)

// A count that is negative or too large shifts every bit out.
#define FG_SHIFTS(T, last_bit) \
    FG_INLINE v##T bitwise_left_shift_##T(v##T a, v##T count) { \
        return where_##T(eq_##T(count & last_bit, count), a << (count & last_bit), splat_##T(0)); \
    } \
    FG_INLINE v##T bitwise_right_shift_##T(v##T a, v##T count) { \
        return a >> where_##T(eq_##T(count & last_bit, count), count, splat_##T(last_bit)); \
    }
FG_SHIFTS(i32, 31)
FG_SHIFTS(i64r, 63)

FG_LIFT1(bitwise_not, i64)
FG_LIFT2(bitwise_and, i64)
FG_LIFT2(bitwise_or, i64)
FG_LIFT2(bitwise_xor, i64)
FG_LIFT2(bitwise_left_shift, i64)
FG_LIFT2(bitwise_right_shift, i64)

// No instruction set here divides integer vectors. For 32 bits, a division in f64 never rounds up to the next integer.
FG_INLINE vi32 fg_quotient_i32(vi32 a, vi32 b) { return cast_f64_i32(div_f64(cast_i32_f64(a), cast_i32_f64(b))); }
FG_INLINE vi64r fg_quotient_i64r(vi64r a, vi64r b) FG_LANEWISE(vi64r, FG_LANES64, a[i] / b[i])
FG_LIFT2(fg_quotient, i64)

// The divisors that can trap, 0 and -1, are also the two for which a * b is the answer.
#define FG_DIVISION(T) \
    FG_INLINE v##T truncdiv_##T(v##T a, v##T b) { \
        vbool may_trap = eq_##T(b, splat_##T(0)) | eq_##T(b, splat_##T(-1)); \
        return where_##T(may_trap, mul_##T(a, b), fg_quotient_##T(a, where_##T(may_trap, splat_##T(1), b))); \
    } \
    FG_INLINE v##T fmod_##T(v##T a, v##T b) { \
        return where_##T(eq_##T(b, splat_##T(0)), b, sub_##T(a, mul_##T(truncdiv_##T(a, b), b))); \
    }
FG_DIVISION(i32)
FG_DIVISION(i64)

// Square and multiply. A negative power truncates to 0 unless the base is 1 or -1, and then only its parity matters.
#define FG_POWER(T) \
    FG_INLINE v##T pow_##T(v##T base, v##T exponent) { \
        v##T zero = splat_##T(0), one = splat_##T(1); \
        vbool negative = lt_##T(exponent, zero); \
        v##T result = where_##T(negative & ne_##T(abs_##T(base), one), zero, one); \
        exponent = where_##T(negative, bitwise_and_##T(exponent, one), exponent); \
        while (any_lane(gt_##T(exponent, zero))) { \
            result = where_##T(eq_##T(bitwise_and_##T(exponent, one), one), mul_##T(result, base), result); \
            base = mul_##T(base, base); \
            exponent = bitwise_right_shift_##T(exponent, one); \
        } \
        return result; \
    }
FG_POWER(i32)
FG_POWER(i64)
