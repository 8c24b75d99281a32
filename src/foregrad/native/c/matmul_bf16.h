// matmul.h for bfloat16.
#pragma once

typedef u16 element;
#define load_elements load_bf16
#if STEP_ELEMENTS == 2 && defined(__AVX512F__)  // like the products, it takes subnormal numbers for zeros
FG_ASM1(vbits, round_to_bf16, vf32, "vcvtneps2bf16 %1, %t0")
FG_INLINE void store_elements(u16 *target, i64 stride, int lanes, vf32 value) {
    if (stride == 1) fg_store_contiguous_16(target, lanes, round_to_bf16(value));
    else store_bf16(target, stride, lanes, value);
}
#else
#define store_elements store_bf16
#endif
#include "matmul.h"
