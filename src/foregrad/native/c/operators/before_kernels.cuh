// Precedes an author's CUDA kernels. NVRTC has no C library, so this also stands in for its commonest headers.
#pragma once

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;

#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)

struct __half;
struct __nv_bfloat16;

// The mangled name of an instance of `signature` spells a kernel's parameters. See `TYPES` in native/cuda_units.py.
namespace foregrad {

template <class T> constexpr int code = 0;
template <class T> constexpr int code<const T> = code<T>;
template <class T> constexpr int code<T *> = code<T> < 100 ? 100 + code<T> : 100;
template <> constexpr int code<bool> = 1;
template <> constexpr int code<unsigned char> = 2;
template <> constexpr int code<signed char> = 3;
template <> constexpr int code<char> = 3;
template <> constexpr int code<short> = 4;
template <> constexpr int code<int> = 5;
template <> constexpr int code<long> = 6;
template <> constexpr int code<long long> = 6;
template <> constexpr int code<__half> = 7;
template <> constexpr int code<__nv_bfloat16> = 8;
template <> constexpr int code<float> = 9;
template <> constexpr int code<double> = 10;
template <> constexpr int code<unsigned short> = 11;
template <> constexpr int code<unsigned> = 12;
template <> constexpr int code<unsigned long> = 13;
template <> constexpr int code<unsigned long long> = 13;

template <int... codes> struct parameters {};
template <class... P> __device__ parameters<code<P>...> parameters_of(void (*)(P...));
template <class P> __global__ void signature() {}

}  // namespace foregrad
