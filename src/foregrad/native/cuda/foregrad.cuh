// What generated CUDA kernels are written against. It includes nothing, so NVRTC needs no toolkit.
#pragma once

#define FG_INLINE __device__ __forceinline__
#define FG_FOR(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#ifdef FG_WIDE
typedef u64 idx;
#else
typedef u32 idx;
#endif

#include "foregrad_memory.cuh"
#include "foregrad_scalar.cuh"

#include "foregrad_batch.cuh"
#include "foregrad_reduce.cuh"
