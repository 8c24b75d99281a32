// Scalar and vector types.
//
// No vector is wider or narrower than a register, because GCC keeps wider ones in memory and compares them lane by
// lane. So in a kernel with 64-bit lanes, vf32 and vi32 use the low half of their register. In a kernel with 32-bit
// lanes, vf64 and vi64 are pairs of registers: their operations are written for one register, with the suffix f64r or
// i64r, and lifted to the pair.
#pragma once

#if defined __AVX512F__ && defined __AVX512DQ__ && defined __AVX512BW__ && defined __AVX512VL__
#define FG_AVX512 1
#define FG_BYTES 64
#define FG_FOR_LANES32(F, k) \
    F(0, k), F(1, k), F(2, k), F(3, k), F(4, k), F(5, k), F(6, k), F(7, k), \
    F(8, k), F(9, k), F(10, k), F(11, k), F(12, k), F(13, k), F(14, k), F(15, k)
#define FG_LANE_NUMBERS64 0, 1, 2, 3, 4, 5, 6, 7
#elif defined __AVX2__ && defined __FMA__ && defined __F16C__
#define FG_AVX2 1
#define FG_BYTES 32
#define FG_FOR_LANES32(F, k) F(0, k), F(1, k), F(2, k), F(3, k), F(4, k), F(5, k), F(6, k), F(7, k)
#define FG_LANE_NUMBERS64 0, 1, 2, 3
#else
#ifdef __aarch64__
#define FG_NEON 1
#endif
#define FG_BYTES 16
#define FG_FOR_LANES32(F, k) F(0, k), F(1, k), F(2, k), F(3, k)
#define FG_LANE_NUMBERS64 0, 1
#endif

#define FG_LANES32 (FG_BYTES / 4)
#define FG_LANES64 (FG_BYTES / 8)
#if FG_LANES != FG_LANES32 && FG_LANES != FG_LANES64
#error "FG_LANES must be the number of 32-bit or of 64-bit lanes in a register"
#endif
#define FG_PAIRED (FG_LANES == FG_LANES32)

#define FG_INLINE static inline __attribute__((always_inline, unused))
#define FG_OUTLINE static __attribute__((noinline, unused))
#define FG_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define FG_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define FG_KNOWN(condition) (__builtin_constant_p(condition) && (condition))
#ifdef __clang__  // it would unroll by a count before inlining has made the bounds constants, and then never in full
#pragma clang diagnostic ignored "-Wpass-failed"
#define FG_UNROLLED _Pragma("clang loop unroll(full)")
#else
#define FG_UNROLLED _Pragma("GCC unroll 32")
#endif
#define FG_MIN(a, b) ((a) < (b) ? (a) : (b))
#define FG_MAX(a, b) ((a) > (b) ? (a) : (b))

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define FG_REGISTER __attribute__((vector_size(FG_BYTES)))
typedef f32 vf32 FG_REGISTER;
typedef i32 vi32 FG_REGISTER;
typedef u32 vu32 FG_REGISTER;
typedef f64 vf64r FG_REGISTER;
typedef i64 vi64r FG_REGISTER;
typedef u64 vu64r FG_REGISTER;
// A register's worth of elements of any size, packed from the low end as they lie in memory.
typedef vi32 vbits;
typedef vbits vbits_unaligned __attribute__((aligned(1)));

// vbool is what a comparison of 32-bit lanes gives, and vmask64 what one of a register of 64-bit lanes gives.
#if FG_AVX512
typedef u16 vbool;
typedef u8 vmask64;
#else
typedef vi32 vbool;
typedef vi64r vmask64;
#endif

// FG_HALVES(F, ...) lists F(half, ...) for each register of a 64-bit vector.
#if FG_PAIRED
typedef struct { vf64r low, high; } vf64;
typedef struct { vi64r low, high; } vi64;
#define FG_HALVES(F, ...) F(low, __VA_ARGS__), F(high, __VA_ARGS__)
#else
typedef struct { vf64r low; } vf64;
typedef struct { vi64r low; } vi64;
#define FG_HALVES(F, ...) F(low, __VA_ARGS__)
#endif

// These define name_T for T = f64 or i64 from name_Tr.
#define FG_APPLY1(half, function) function(a.half)
#define FG_APPLY2(half, function) function(a.half, b.half)
#define FG_LIFT1(name, T) FG_INLINE v##T name##_##T(v##T a) { return (v##T){FG_HALVES(FG_APPLY1, name##_##T##r)}; }
#define FG_LIFT2(name, T) \
    FG_INLINE v##T name##_##T(v##T a, v##T b) { return (v##T){FG_HALVES(FG_APPLY2, name##_##T##r)}; }

#define FG_LANE_XOR(lane, k) ((lane) ^ (k))
#define FG_LANE_NUMBERS32 FG_FOR_LANES32(FG_LANE_XOR, 0)

// The lanes that F(lane, k) names, of a followed by b.
#ifdef __clang__
#define FG_SHUFFLED(a, b, F, k) __builtin_shufflevector(a, b, FG_FOR_LANES32(F, k))
#else
#define FG_SHUFFLED(a, b, F, k) __builtin_shuffle(a, b, (vi32){FG_FOR_LANES32(F, k)})
#endif

// The body of a function that computes `expression` for each lane `i` below `count`.
#define FG_LANEWISE(Result, count, expression) \
    { \
        Result result = {0}; \
        for (int i = 0; i < (count); i++) result[i] = expression; \
        return result; \
    }

// A function that is one instruction. The compilers' builtins for these differ between GCC and Clang, and between
// Clang's releases. FG_VECTOR is the instruction set's constraint for a vector register.
#define FG_ASM1(Result, name, Argument, instruction) \
    FG_INLINE Result name(Argument a) { \
        Result result; \
        __asm__(instruction : "=" FG_VECTOR(result) : FG_VECTOR(a)); \
        return result; \
    }
#define FG_ASM2(Type, name, instruction) \
    FG_INLINE Type name(Type a, Type b) { \
        Type result; \
        __asm__(instruction : "=" FG_VECTOR(result) : FG_VECTOR(a), FG_VECTOR(b)); \
        return result; \
    }
