// What every kernel includes, after it has defined FG_LANES. docs/vector-math.md describes the interface.
#pragma once

#include "types.h"

#if FG_AVX512
#include "isa_avx512.h"
#elif FG_AVX2
#include "isa_avx2.h"
#elif FG_NEON
#include "isa_neon.h"
#else
#include "isa_generic.h"
#endif

#include "arithmetic.h"
#include "casts.h"
#include "integer.h"
#include "memory.h"
#include "parallel.h"
#include "philox.h"
#include "reduce.h"
