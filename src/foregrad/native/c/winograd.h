// What the 3x3 convolutions share. They use Winograd's F(2x2, 3x3): a patch of 2x2 outputs, its window of 4x4 inputs
// and a filter are each transformed to 16 points, where the sum over channels or patches is 16 matmuls.
//
// Transformed values never leave the second-level cache. Making them again for each panel of channels costs less than
// fetching them from memory would.
//
// The transforms add a pixel to sums that should not hold it, and take it away again. That leaves a rounding error,
// which would tell of the pixels that a masked filter hides. So masked filters are multiplied tap by tap.
#pragma once

#include "image_tile.h"

#define POINTS 16
#define TAPS 9
#define PANEL_POINT SPACED(BLOCK_K * PANEL)
#define SUM_POINT SPACED(STRIP * PANEL)

typedef struct {
    f32 *first;
    i64 output, input, tap;  // strides, of which one is 1
} filters;

FG_INLINE filters filters_from(f32 *first, const i64 *strides) {
    return (filters){first, strides[0], strides[1], strides[2]};
}

// The pixels of a patch lie as far apart as taps do. So with a dilation of 2, patches begin at 0, 1, 4, 5 and so on.
FG_INLINE i64 corners_in(i64 side, i64 d) { return side / (2 * d) * d + FG_MIN(side % (2 * d), d); }
FG_INLINE i64 corner_at(i64 index, i64 d) { return index + index / d * d; }
FG_INLINE i64 next_corner(i64 corner, i64 d) { return corner + 1 + (d == 1 || (corner + 1) % d == 0 ? d : 0); }

FG_INLINE i64 patches_in(const image *y) { return corners_in(y->height, y->dilation) * corners_in(y->width, y->dilation); }

FG_INLINE place patch_at(const image *y, i64 index) {
    const i64 across = corners_in(y->width, y->dilation), patch = index % patches_in(y);
    return (place){index / patches_in(y), corner_at(patch / across, y->dilation), corner_at(patch % across, y->dilation)};
}

FG_INLINE void advance(const image *y, place *at) {
    if ((at->column = next_corner(at->column, y->dilation)) < y->width) return;
    at->column = 0;
    if ((at->row = next_corner(at->row, y->dilation)) >= y->height) at->row = 0, at->sample++;
}

// Whether a lane has a tap that is zero, or as good as zero beside another.
FG_INLINE vbool has_masked_tap(const vf32 *taps) {
    vf32 least = abs_f32(taps[0]), most = least;
    FG_UNROLLED for (int tap = 1; tap < TAPS; tap++)
        least = fg_at_most_f32(least, abs_f32(taps[tap])), most = fg_at_least_f32(most, abs_f32(taps[tap]));
    return lt_f32(least * 0x1p26f, most);
}

// The point that holds one of 2x2 pixels as it is.
FG_INLINE int corner_point(int pixel) { return pixel / 2 * 12 + pixel % 2 * 3; }

// The pixel of a window that a tap reads for one of 2x2 outputs.
FG_INLINE int window_point(int pixel, int tap) { return (pixel / 2 + tap / 3) * 4 + pixel % 2 + tap % 3; }

FG_INLINE const f32 *channels_at(const image *x, place at, i64 down, i64 across, i64 channel) {
    static const f32 padding[BLOCK_K + PANEL];
    const f32 *found = pixel(x, at, down, across);
    return found ? found + channel : padding;
}

// `transform_window` without the transform. Returns whether the window is all finite.
FG_OUTLINE int copy_window(const image *x, place at, i64 down, i64 across, i64 channel, i64 channels, f32 *points,
                           i64 stride) {
    vf32 total = splat_f32(0);
    for (int i = 0; i < POINTS; i++) {
        const f32 *source = channels_at(x, at, down + i / 4, across + i % 4, channel);
        vf32 sum = splat_f32(0);
        for (i64 c = 0; c < channels; c += FG_LANES) {
            const vf32 loaded = load_f32(source + c, 1, FG_MIN(FG_LANES, channels - c));
            store_f32(points + i * stride + c, 1, FG_LANES, loaded);
            sum += loaded;
        }
        total += sum;
    }
    return !has_nonfinite(total);
}

// Transforms some channels of the window whose corner is `down` and `across` from a patch.
FG_OUTLINE void transform_window(const image *x, place at, i64 down, i64 across, i64 channel, i64 channels, f32 *points,
                                 i64 stride) {
    const f32 *pixels[4][4];
    FG_UNROLLED for (int i = 0; i < 4; i++) FG_UNROLLED for (int j = 0; j < 4; j++)
        pixels[i][j] = channels_at(x, at, down + i, across + j, channel);
    for (i64 c = 0; c < channels; c += FG_LANES) {
        const int lanes = FG_MIN(FG_LANES, channels - c);
        vf32 half[4][4];
        FG_UNROLLED for (int j = 0; j < 4; j++) {
            vf32 d[4];
            FG_UNROLLED for (int i = 0; i < 4; i++) d[i] = load_f32(pixels[i][j] + c, 1, lanes);
            half[0][j] = d[0] - d[2], half[1][j] = d[1] + d[2], half[2][j] = d[2] - d[1], half[3][j] = d[3] - d[1];
        }
        FG_UNROLLED for (int i = 0; i < 4; i++) {
            const vf32 *d = half[i], whole[4] = {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]};
            FG_UNROLLED for (int j = 0; j < 4; j++) store_f32(points + (4 * i + j) * stride + c, 1, FG_LANES, whole[j]);
        }
    }
}

// Wishes for 2x2 pixels from each of `count` patches of y, shifted by `down` and `across`.
FG_OUTLINE void wish_patches(wishes *list, const image *x, const image *y, i64 first, i64 count, i64 down, i64 across,
                             i64 channel, i64 channels) {
    for (place at = patch_at(y, first); count > 0; count--, advance(y, &at))
        FG_UNROLLED for (int i = 0; i < 4; i++) {
            const f32 *found = pixel(x, at, down + i / 2, across + i % 2);
            if (found) wish(list, found + channel, channels);
        }
}

FG_INLINE void multiply_points(const f32 *a, i64 a_point, const f32 *b, f32 *c, i64 rows, i64 columns, i64 k,
                               wishes *list) {
    share_wishes(list, POINTS, rows, columns);
    for (int i = 0; i < POINTS; i++)
        multiply_strip(a + i * a_point, b + i * PANEL_POINT, c + i * SUM_POINT, rows, columns, k, list);
    list->count = list->fetched = 0;
}
