// Copies between images in any layout and boxes: channels-last parts of them that fit the cache, padding included.
#pragma once

#include "transpose_part.h"

#define AXES 4  // samples, depth, height and width
#define LAST (AXES - 1)
#define FOR_AXES for (int a = 0; a < AXES; a++)

typedef struct {
    f32 *first;
    i64 sizes[AXES], strides[AXES], channel_stride;
} image;

typedef struct {
    f32 *first;
    i64 corner[AXES], sizes[AXES], strides[AXES], floats;  // the corner may lie outside the image
} box;

FG_INLINE void lay_out(box *part, i64 pixel_stride) {
    part->floats = pixel_stride;
    for (int a = LAST; a >= 0; a--) part->strides[a] = part->floats, part->floats *= part->sizes[a];
}

// The last piece overlaps the one before it, since partial stores are slow on some processors.
FG_INLINE void copy_pieces(f32 *target, const f32 *source, i64 count, const int piece) {
    for (i64 at = 0; at < count - piece; at += piece) __builtin_memcpy(target + at, source + at, piece * sizeof(f32));
    __builtin_memcpy(target + count - piece, source + count - piece, piece * sizeof(f32));
}

// The sizes are the source's, whose rows are contiguous, as the target's are.
FG_OUTLINE void transpose_any(f32 *target, i64 target_stride, const f32 *source, i64 stride, i64 rows, i64 columns) {
    const i64 least = FG_MIN(rows, columns);
    if (least >= FG_LANES || 3 * least < FG_LANES) return fg_transpose(target, target_stride, source, stride, rows, columns);
    for (i64 row = 0; row < rows; row += FG_LANES) for (i64 column = 0; column < columns; column += FG_LANES)
        transpose(source + row * stride + column, stride, FG_MIN(FG_LANES, rows - row), FG_MIN(FG_LANES, columns - column),
                  target + column * target_stride + row, target_stride);
}

enum { FILL, EMPTY };  // what is done with the first of the two

FG_OUTLINE void copy_matrix(matrix inner, matrix outer, i64 pixels, i64 channels, int way) {
    matrix target = way == FILL ? inner : outer, source = way == FILL ? outer : inner;
    if (channels == 1) target.column = source.column = 1;
    if (target.column == 1 && source.column == 1) {
        if (target.row == channels && source.row == channels) channels *= pixels, pixels = 1;
        for (; pixels; pixels--, target.first += target.row, source.first += source.row) {
            if (channels == 4) copy_pieces(target.first, source.first, 4, 4);
            else if (channels >= FG_LANES) copy_pieces(target.first, source.first, channels, FG_LANES);
            else if (channels > 4) copy_pieces(target.first, source.first, channels, 4);
            else FG_UNROLLED for (int c = 0; c < 3; c++) if (c < channels) target.first[c] = source.first[c];
        }
    } else if (target.column == 1 && source.row == 1) {
        transpose_any(target.first, target.row, source.first, source.column, channels, pixels);
    } else if (target.row == 1 && source.column == 1) {
        transpose_any(target.first, target.column, source.first, source.row, pixels, channels);
    } else {
        for (i64 at = 0; at < pixels; at++) for (i64 c = 0; c < channels; c++)
            *from(target, at, c).first = *from(source, at, c).first;
    }
}

// Filling gives zeros for what lies outside the image, and if `is_short` for the box's other channels.
FG_OUTLINE void copy_box(const box *part, const image *whole, i64 channel, i64 channels, int way, int is_short) {
    matrix inner = {part->first, part->strides[LAST], 1};
    matrix outer = {whole->first + channel * whole->channel_stride, whole->strides[LAST], whole->channel_stride};
    i64 counts[AXES], is_apart = 0;
    FOR_AXES {
        const i64 low = part->corner[a] < 0 ? 0 : part->corner[a];
        counts[a] = FG_MIN(part->corner[a] + part->sizes[a], whole->sizes[a]) - low;
        is_short |= counts[a] < part->sizes[a], is_apart |= counts[a] <= 0;
        inner.first += (low - part->corner[a]) * part->strides[a], outer.first += low * whole->strides[a];
    }
    if (way == FILL && is_short) __builtin_memset(part->first, 0, part->floats * sizeof(f32));
    if (is_apart) return;
    if (part->strides[2] == counts[LAST] * inner.row && whole->strides[2] == counts[LAST] * outer.row)
        counts[LAST] *= counts[2], counts[2] = 1;
    for (i64 i = 0; i < counts[0]; i++) for (i64 j = 0; j < counts[1]; j++) for (i64 k = 0; k < counts[2]; k++) {
        matrix here = inner, there = outer;
        here.first += i * part->strides[0] + j * part->strides[1] + k * part->strides[2];
        there.first += i * whole->strides[0] + j * whole->strides[1] + k * whole->strides[2];
        copy_matrix(here, there, counts[LAST], channels, way);
    }
}
