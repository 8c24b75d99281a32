// Lets generated CUDA source run on the host. A block's threads are fibers, and blocks run one after another.
//
// A warp runs as far as it can before the next one starts, in an order that alternates between blocks. So a missing
// barrier gives a wrong result, and one that some threads never reach is reported.
#pragma once

struct Position { unsigned x, y; };
static Position threadIdx, blockIdx, gridDim;

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(erf) UNARY(erfc) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(fabs)
BINARY(atan2) BINARY(pow) BINARY(fmod) BINARY(copysign)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
template <class T> void atomicAdd(T *place, T x) { *place += x; }

// In host_fibers.cpp.
extern "C" int run_block(void (*thread)(void *), void *argument, unsigned threads, unsigned *current, bool backwards);
extern "C" void meet(bool whole_block);
extern "C" [[noreturn]] void give_up(int status);

inline void __syncthreads() { meet(true); }
inline void __assertfail(const char *, const char *, unsigned, const char *, unsigned long) { give_up(710); }
extern "C" void __ubsan_handle_type_mismatch_v1(void *, void *) { give_up(716); }  // from -fsanitize=alignment

template <class T> T __shfl_xor_sync(unsigned, T x, int distance) {
    static T offered[1024];
    offered[threadIdx.x] = x;
    meet(false);
    x = offered[threadIdx.x ^ distance];
    meet(false);
    return x;
}

template <unsigned... positions> struct Numbered {
    template <class... Parameters> static void call(void (*kernel)(Parameters...), void **slots) {
        if constexpr (sizeof...(positions) == sizeof...(Parameters)) kernel(*(Parameters *)slots[positions]...);
        else Numbered<positions..., sizeof...(positions)>::call(kernel, slots);
    }
};

#define EMULATE(kernel) \
    extern "C" int emulate(unsigned columns, unsigned rows, unsigned threads, void **slots) { \
        auto thread = [](void *slots) { Numbered<>::call(kernel, (void **)slots); }; \
        gridDim = {columns, rows}; \
        for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++) \
            for (blockIdx.x = 0; blockIdx.x < columns; blockIdx.x++) \
                if (int status = run_block(thread, slots, threads, &threadIdx.x, blockIdx.x % 2)) return status; \
        return 0; \
    }
