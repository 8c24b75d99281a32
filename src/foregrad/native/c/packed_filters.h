// Packs filters as a row of output channels for each term, and unpacks their gradient.
//
// Both go through `staged`, which holds a few input channels with a row for each tap.
#pragma once

#include "windows.h"

#define STAGED_FLOATS (1 << 16)

typedef struct {
    matrix first_tap;  // a row for each input channel and a column for each output channel
    i64 taps, tap_stride, inputs, outputs;
} filters;

FG_OUTLINE void stage(filters w, i64 input, i64 count, f32 *staged, i64 width, int way) {
    const matrix first = from(w.first_tap, input, 0);
    if (w.tap_stride != 1 || w.taps == 1) {
        for (i64 tap = 0; tap < w.taps; tap++)
            copy_matrix((matrix){staged + tap * width, w.taps * width, 1},
                        (matrix){first.first + tap * w.tap_stride, first.row, first.column}, count, w.outputs, way);
        return;
    }
    const i64 together = first.row == w.taps ? count : 1;
    for (i64 c = 0; c < count; c += together)
        copy_matrix((matrix){staged + c * w.taps * width, width, 1}, (matrix){from(first, c, 0).first, 1, first.column},
                    together * w.taps, w.outputs, way);
}

FG_INLINE i64 staged_inputs(const windows *p, filters w) { return FG_MIN(FG_LANES, STAGED_FLOATS / w.taps / p->width); }

FG_OUTLINE void pack_filters(const windows *p, filters w, f32 *packed, f32 *staged) {
    const i64 width = p->width, most = staged_inputs(p, w);
    if (p->bundle > 1 || w.inputs < p->block || w.outputs % FG_LANES)
        __builtin_memset(packed, 0, p->terms * width * sizeof(f32));
    for (i64 input = 0; input < w.inputs; input += most) {
        const i64 count = FG_MIN(most, w.inputs - input);
        stage(w, input, count, staged, width, FILL);
        for (const link *each = p->links, *end = each + p->link_count; each < end; each++)
            copy_matrix((matrix){packed + each->offset + input * width, width, 1},
                        (matrix){staged + each->tap * width, w.taps * width, 1}, count, w.outputs, FILL);
    }
}

// Returns whether the gradient is finite.
FG_OUTLINE int unpack_filters(const windows *p, filters w, const f32 *packed, f32 *staged) {
    const i64 width = p->width, most = staged_inputs(p, w);
    vf32 probe = splat_f32(0);
    for (i64 input = 0; input < w.inputs; input += most) {
        const i64 count = FG_MIN(most, w.inputs - input);
        if (p->bundle > 1) __builtin_memset(staged, 0, count * w.taps * width * sizeof(f32));
        for (const link *each = p->links, *end = each + p->link_count; each < end; each++)
            for (i64 c = 0; c < count; c++) for (i64 k = 0; k < w.outputs; k += FG_LANES) {
                f32 *target = staged + (c * w.taps + each->tap) * width + k;
                vf32 sum = load_f32(packed + each->offset + (input + c) * width + k, 1, FG_MIN(FG_LANES, w.outputs - k));
                if (p->bundle > 1) sum += load_f32(target, 1, FG_LANES);
                store_f32(target, 1, FG_LANES, sum);
                probe += sum;
            }
        stage(w, input, count, staged, width, EMPTY);
    }
    return !has_nonfinite(probe);
}
