// The transpose of part of a square of registers.
#pragma once

#include "transpose.h"

// Both sizes are at most FG_LANES, and are those of the source.
FG_OUTLINE void transpose(const f32 *source, i64 stride, int rows, int columns, f32 *target, i64 target_stride) {
    vf32 v[FG_LANES];
    FG_UNROLLED for (int i = 0; i < FG_LANES; i++) v[i] = load_f32(source + (i < rows ? i : 0) * stride, 1, columns);
    transpose_vectors(v);
    FG_UNROLLED for (int i = 0; i < FG_LANES; i++)
        if (i < columns) store_f32(target + i * target_stride, 1, rows, v[i]);
}
