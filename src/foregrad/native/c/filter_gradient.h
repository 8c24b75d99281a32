// The gradient of the filters of convolution.h. backends/cpu/library/convolutions.py calls it.
//
// The patches are cut into parts, whose number the caller fixes, so that the order of the sums does not depend on the
// threads. A task is one part, a panel of input channels, and some output channels.
#pragma once

#define STRIP 16  // output channels that are transformed together
#define A_ROW 1
#define A_STEP STRIP
#include "winograd.h"

#define PATCH_POINT SPACED(BLOCK_K * STRIP)
#define SAMPLED_OUTPUTS 4

typedef struct {
    image x, y;  // y is the gradient of the output
    filters w;
    f32 *partial;  // TAPS rows of inputs, for each part and output channel
    i64 samples, padding_rows, padding_columns, parts, patches, cuts, next_task;
    int is_masked, status;
} gradient;

FG_INLINE f32 *partial_of(const gradient *p, i64 part, i64 output) {
    return p->partial + (part * p->y.channels + output) * SPACED(TAPS * p->x.channels);
}

FG_INLINE void transform_patch(const image *y, place at, i64 output, i64 outputs, f32 *points) {
    const f32 *pixels[4];
    FG_UNROLLED for (int i = 0; i < 4; i++) pixels[i] = pixel(y, at, i / 2, i % 2);
    for (i64 k = 0; k < outputs; k += FG_LANES) {
        const int lanes = FG_MIN(FG_LANES, outputs - k);
        vf32 d[4];
        FG_UNROLLED for (int i = 0; i < 4; i++)
            d[i] = pixels[i] ? load_f32(pixels[i] + output + k, 1, lanes) : splat_f32(0);
        const vf32 half[4][2] = {{d[0], d[1]}, {d[0] + d[2], d[1] + d[3]}, {d[0] - d[2], d[1] - d[3]}, {d[2], d[3]}};
        FG_UNROLLED for (int i = 0; i < 4; i++) {
            const vf32 *h = half[i], whole[4] = {h[0], h[0] + h[1], h[0] - h[1], h[1]};
            FG_UNROLLED for (int j = 0; j < 4; j++)
                store_f32(points + (4 * i + j) * PATCH_POINT + k, 1, FG_LANES, whole[j]);
        }
    }
}

FG_INLINE void join_points(vf32 a, vf32 b, vf32 c, vf32 d, vf32 *taps) {
    taps[0] = a + (b + c) * 0.5f, taps[1] = (b - c) * 0.5f, taps[2] = (b + c) * 0.5f + d;
}

FG_INLINE void transform_back(const f32 *points, vf32 *taps) {
    vf32 half[4][3];
    FG_UNROLLED for (int j = 0; j < 4; j++) {
        vf32 m[4];
        FG_UNROLLED for (int i = 0; i < 4; i++) m[i] = load_f32(points + (4 * i + j) * SUM_POINT, 1, FG_LANES);
        join_points(m[0], m[1], m[2], m[3], half[j]);
    }
    FG_UNROLLED for (int i = 0; i < 3; i++) join_points(half[0][i], half[1][i], half[2][i], half[3][i], taps + 3 * i);
}

// Sums each tap in the place of a point.
FG_OUTLINE void multiply_taps(const f32 *patches, const f32 *windows, f32 *sums, i64 outputs, i64 inputs, i64 count,
                              wishes *list) {
    share_wishes(list, 4 * TAPS, outputs, inputs);
    for (int tap = 0; tap < TAPS; tap++) for (int i = 0; i < 4; i++)
        (i ? add_strip : multiply_strip)(patches + corner_point(i) * PATCH_POINT,
                                         windows + window_point(i, tap) * PANEL_POINT, sums + tap * SUM_POINT, outputs,
                                         inputs, count, list);
    list->count = list->fetched = 0;
}

FG_OUTLINE vf32 direct_sum(const gradient *p, i64 output, i64 input, int lanes, int tap) {
    const i64 down = tap / 3 - p->padding_rows, across = tap % 3 - p->padding_columns;
    const i64 shift = across * p->x.dilation, start = shift < 0 ? -shift : 0, end = FG_MIN(p->y.width, p->x.width - shift);
    vf32 total = splat_f32(0);
    for (place at = {0, 0, start}; start < end && at.sample < p->samples; at.sample++)
        for (at.row = 0; at.row < p->y.height; at.row++) {
            const f32 *x = pixel(&p->x, at, down, across), *y = pixel(&p->y, at, 0, 0) + output;
            vf32 sum = splat_f32(0);
            for (i64 i = 0; x && i < end - start; i++)
                if (y[i * p->y.column]) sum += load_f32(x + i * p->x.column + input, 1, lanes) * y[i * p->y.column];
            total += sum;
        }
    return total;
}

// Each tap carries rounding error of the others. So one that is faint beside them is summed again: it may truly be
// zero, or miss a huge pixel. Chance makes one tap in 100,000 that faint, and a whole row or column far more seldom.
FG_INLINE void redo_faint_taps(const gradient *p, i64 output, i64 input, int lanes, vf32 *taps) {
    vf32 sizes[TAPS], total = splat_f32(0), least = splat_f32(__builtin_inff()), least_line = least;
    FG_UNROLLED for (int tap = 0; tap < TAPS; tap++) least = fg_at_most_f32(least, sizes[tap] = abs_f32(taps[tap]));
    FG_UNROLLED for (int i = 0; i < 3; i++) {
        const vf32 row = sizes[3 * i] + sizes[3 * i + 1] + sizes[3 * i + 2];
        least_line = fg_at_most_f32(least_line, fg_at_most_f32(row, sizes[i] + sizes[3 + i] + sizes[6 + i]));
        total += row;
    }
    const vf32 limit = where_f32(lt_f32(least_line, total * 0x1p-8f), total * 0x1p-8f, total * 0x1p-19f);
    if (FG_LIKELY(!any_lane(lt_f32(least, limit) & first_lanes(lanes)))) return;
    for (int tap = 0; tap < TAPS; tap++) {
        const vbool is_faint = lt_f32(abs_f32(taps[tap]), limit) & first_lanes(lanes);
        if (any_lane(is_faint)) taps[tap] = where_f32(is_faint, direct_sum(p, output, input, lanes, tap), taps[tap]);
    }
}

FG_OUTLINE void finish(gradient *p, i64 output, i64 input, int lanes, vf32 *taps) {
    f32 *w = p->w.first + output * p->w.output + input * p->w.input;
    vf32 total = taps[0];
    FG_UNROLLED for (int tap = 1; tap < TAPS; tap++) total += taps[tap];
    if (has_nonfinite(total)) {  // ATen then gives all of such a filter, whose finite taps are not to be trusted either
        REPORT_NOT_FINITE(p);
        for (int tap = 0; tap < TAPS; tap++) taps[tap] += total - total;
    }
    if (!p->is_masked) redo_faint_taps(p, output, input, lanes, taps);
    if (p->w.input == 1)
        FG_UNROLLED for (int tap = 0; tap < TAPS; tap++) store_f32(w + tap * p->w.tap, 1, lanes, taps[tap]);
    else
        for (int tap = 0; tap < TAPS; tap += FG_LANES)
            transpose((f32 *)(taps + tap), FG_LANES, FG_MIN(FG_LANES, TAPS - tap), lanes, w + tap, p->w.input);
}

// Adds the sums of one output channel to those of earlier patches.
FG_INLINE void add_filters(gradient *p, f32 *partial, i64 output, i64 input, i64 inputs, int is_first,
                           int is_last, const f32 *points) {
    const i64 row = p->x.channels;
    for (i64 c = 0; c < inputs; c += FG_LANES) {
        const int lanes = FG_MIN(FG_LANES, inputs - c);
        f32 *at = partial + input + c;
        vf32 taps[TAPS];
        if (!p->is_masked) transform_back(points + c, taps);
        else FG_UNROLLED for (int tap = 0; tap < TAPS; tap++)
            taps[tap] = load_f32(points + tap * SUM_POINT + c, 1, FG_LANES);
        if (!is_first)
            FG_UNROLLED for (int tap = 0; tap < TAPS; tap++) taps[tap] += load_f32(at + tap * row, 1, lanes);
        if (is_last) finish(p, output, input + c, lanes, taps);
        else FG_UNROLLED for (int tap = 0; tap < TAPS; tap++) store_f32(at + tap * row, 1, lanes, taps[tap]);
    }
}

static void sum_part(gradient *p, i64 part, i64 input, i64 low, i64 high, f32 *scratch) {
    f32 *patches = scratch + POINTS * PANEL_POINT, *sums = patches + POINTS * PATCH_POINT;
    const i64 start = p->patches * part / p->parts, end = p->patches * (part + 1) / p->parts;
    const i64 inputs = FG_MIN(PANEL, p->x.channels - input), down = -p->padding_rows, across = -p->padding_columns;
    const i64 most = even_share(end - start, BLOCK_K), strips = FG_CEIL_DIVIDE(high - low, STRIP);
    wishes list;
    list.count = list.fetched = 0;
    for (i64 first = start; first < end; first += most) {
        const i64 count = FG_MIN(most, end - first), following = FG_MIN(most, end - first - count);
        const int is_first = first == start, is_last = !following && p->parts == 1;
        const place corner = patch_at(&p->y, first);
        place at = corner;
        for (i64 i = 0; i < count; i++, advance(&p->y, &at)) {
            if (p->is_masked) copy_window(&p->x, at, down, across, input, inputs, scratch + i * PANEL, PANEL_POINT);
            else transform_window(&p->x, at, down, across, input, inputs, scratch + i * PANEL, PANEL_POINT);
        }
        for (i64 strip = 0, output = low; strip < strips; strip++, output += STRIP) {
            const i64 outputs = FG_MIN(STRIP, high - output), left = high - output - outputs;
            at = corner;
            for (i64 i = 0; i < count; i++, advance(&p->y, &at))
                transform_patch(&p->y, at, output, outputs, patches + i * STRIP);
            if (left) wish_patches(&list, &p->y, &p->y, first, count, 0, 0, output + STRIP, FG_MIN(STRIP, left));
            else wish_patches(&list, &p->y, &p->y, first + count, following, 0, 0, low, FG_MIN(STRIP, high - low));
            const i64 done = following * strip / strips, share = following * (strip + 1) / strips - done;
            wish_patches(&list, &p->x, &p->y, first + count + done, share, down + 2, across + 1, input, inputs);
            for (i64 k = output; k < output + outputs; k++) {
                const f32 *w = p->w.first + k * p->w.output + input * p->w.input, *partial = partial_of(p, part, k);
                for (int tap = 0; tap < TAPS; tap++) {
                    if (!is_first || !is_last) wish(&list, partial + tap * p->x.channels + input, inputs);
                    if (is_last) wish(&list, w + tap * (p->w.input == 1 ? p->w.tap : inputs), inputs);
                }
            }
            if (p->is_masked) multiply_taps(patches, scratch, sums, outputs, inputs, count, &list);
            else multiply_points(patches, PATCH_POINT, scratch, sums, outputs, inputs, count, &list);
            for (i64 k = output; k < output + outputs; k++)
                add_filters(p, partial_of(p, part, k), k, input, inputs, is_first, is_last, sums + (k - output) * PANEL);
        }
    }
}

static void run_tasks(void *shared, int thread, int threads) {
    static __thread f32 memory[POINTS * (PANEL_POINT + PATCH_POINT + SUM_POINT) + LINE_FLOATS];
    gradient *p = shared;
    const i64 panels = FG_CEIL_DIVIDE(p->x.channels, PANEL), strips = FG_CEIL_DIVIDE(p->y.channels, STRIP);
    for (i64 task = thread; task < p->parts * panels * p->cuts;) {
        const i64 cut = task / panels % p->cuts, high = FG_MIN(strips * (cut + 1) / p->cuts * STRIP, p->y.channels);
        sum_part(p, task / panels / p->cuts, task % panels * PANEL, strips * cut / p->cuts * STRIP, high,
                 ALIGNED(memory));
        task = threads + __atomic_fetch_add(&p->next_task, 1, __ATOMIC_RELAXED);
    }
}

static void join_parts(void *shared, int thread, int threads) {
    gradient *p = shared;
    const i64 inputs = p->x.channels;
    for (i64 k = p->y.channels * thread / threads; k < p->y.channels * (thread + 1) / threads; k++) {
        for (i64 c = 0; c < inputs; c += FG_LANES) {
            const int lanes = FG_MIN(FG_LANES, inputs - c);
            vf32 taps[TAPS] = {0};
            for (i64 part = 0; part < p->parts; part++) FG_UNROLLED for (int tap = 0; tap < TAPS; tap++)
                taps[tap] += load_f32(partial_of(p, part, k) + tap * inputs + c, 1, lanes);
            finish(p, k, c, lanes, taps);
        }
    }
}

// A mask that hides pixels shows in many filters, so those of a few outputs tell. Reading all would slow dense ones.
static int is_masked(filters w, i64 outputs, i64 inputs) {
    for (i64 i = 0; i < SAMPLED_OUTPUTS; i++) for (i64 c = 0; c < inputs; c += FG_LANES) {
        const f32 *first = w.first + (outputs - 1) * i / (SAMPLED_OUTPUTS - 1) * w.output + c * w.input;
        const int lanes = FG_MIN(FG_LANES, inputs - c);
        vf32 taps[TAPS];
        for (int tap = 0; tap < TAPS; tap++) taps[tap] = load_f32(first + tap * w.tap, w.input, lanes);
        if (any_lane(has_masked_tap(taps) & first_lanes(lanes))) return 1;
    }
    return 0;
}

int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    gradient p = {image_from(given->x, given->x_geometry), image_from(given->y, given->y_geometry),
                  filters_from(given->w_gradient, given->gradient_strides), given->partial, given->batch,
                  given->padding[0], given->padding[1], given->parts};
    const filters weight = filters_from(given->w, given->w_strides);
    p.is_masked = is_masked(weight, p.y.channels, p.x.channels);
    p.patches = p.samples * patches_in(&p.y), p.parts = FG_MIN(p.parts, p.patches);
    threads = FG_MIN(threads, 1 + POINTS * p.patches * p.x.channels * p.y.channels / WORK_PER_THREAD);
    p.cuts = cuts_for(p.parts * FG_CEIL_DIVIDE(p.x.channels, PANEL), threads, FG_CEIL_DIVIDE(p.y.channels, STRIP));
    fg_parallel(runtime, threads, run_tasks, &p);
    if (p.parts > 1) fg_parallel(runtime, threads, join_parts, &p);
    return p.status;
}
