// The primitives that are neither an operator of C nor a function of its math library.
#pragma once

namespace fg {

// Good to one unit in the last place, with none of a division's branches.
FG_INLINE f32 reciprocal(f32 a) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.f32 %0, %0;" : "+f"(a));
    return a;
#else
    return 1 / a;
#endif
}
FG_INLINE f64 reciprocal(f64 a) { return 1 / a; }

#define FG_FLOAT(T, exponential, sign) \
    FG_INLINE T neg(T a) { return -a; } \
    FG_INLINE T sigmoid(T a) { return reciprocal(1 + exponential(-a)); } \
    FG_INLINE bool signbit(T a) { return sign(T(1), a) < 0; } \
    FG_INLINE T add(T a, T b) { return a + b; } \
    FG_INLINE T mul(T a, T b) { return a * b; }
FG_FLOAT(f32, expf, copysignf)
FG_FLOAT(f64, exp, copysign)

// A NaN wins.
template <class T> FG_INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> FG_INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
FG_INLINE f32 maximum(f32 a, f32 b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
FG_INLINE f32 minimum(f32 a, f32 b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#endif

// Arithmetic wraps. A count that is negative or too large shifts every bit out. A negative power truncates to 0 unless
// the base is 1 or -1, and then only its parity matters.
#define FG_INTEGER(T, Unsigned, bits) \
    FG_INLINE T add(T a, T b) { return Unsigned(a) + Unsigned(b); } \
    FG_INLINE T sub(T a, T b) { return Unsigned(a) - Unsigned(b); } \
    FG_INLINE T mul(T a, T b) { return Unsigned(a) * Unsigned(b); } \
    FG_INLINE T neg(T a) { return -Unsigned(a); } \
    FG_INLINE T abs(T a) { return a < 0 ? neg(a) : a; } \
    FG_INLINE T bitwise_not(T a) { return ~a; } \
    FG_INLINE T bitwise_left_shift(T a, T count) { return Unsigned(count) < bits ? Unsigned(a) << count : 0; } \
    FG_INLINE T bitwise_right_shift(T a, T count) { return a >> (Unsigned(count) < bits ? count : bits - 1); } \
    FG_INLINE T truncdiv(T a, T b) { return b == 0 ? -1 : b == -1 ? neg(a) : a / b; } \
    FG_INLINE T fmod(T a, T b) { return b == 0 ? -1 : b == -1 ? 0 : a % b; } \
    FG_INLINE T pow(T base, T exponent) { \
        T result = exponent >= 0 || abs(base) == 1; \
        for (exponent = exponent < 0 ? exponent & 1 : exponent; exponent; exponent >>= 1, base = mul(base, base)) \
            if (exponent & 1) result = mul(result, base); \
        return result; \
    }
FG_INTEGER(i32, u32, 32)
FG_INTEGER(i64, u64, 64)

FG_INLINE bool add(bool a, bool b) { return a || b; }
FG_INLINE bool mul(bool a, bool b) { return a && b; }
FG_INLINE bool bitwise_not(bool a) { return !a; }

// Philox2x32-10, as in native/c/philox.h.
FG_INLINE i32 philox(u32 first, u32 second, u32 key) {
    FG_FOR(round, 10) {
        const u64 product = u64(first) * 0xd256d193;
        first = u32(product >> 32) ^ (key + round * 0x9e3779b9u) ^ second;
        second = u32(product);
    }
    return first;
}

}  // namespace fg
