// A 3x3 convolution with a stride of 1, of channels-last float32 images. With the filters flipped and their axes
// swapped, it is also the gradient of the input. backends/cpu/library/convolutions.py calls it.
//
// A task is a panel of output channels for some patches. Each element is summed in one order whoever computes it.
#pragma once

#define STRIP (2 * TILE_ROWS)  // patches that are transformed together
#define A_ROW BLOCK_K
#define A_STEP 1
#include "winograd.h"

#define WINDOW_POINT SPACED(STRIP * BLOCK_K)

typedef struct {
    image x, y;
    filters w;
    const f32 *bias;
    i64 patches, padding_rows, padding_columns, is_flipped, cuts, next_task;
    int status;
} convolution;

// Copies the filters of up to a vector of outputs and of inputs, with the outputs along the lanes.
FG_INLINE void gather_filters(filters w, int outputs, int inputs, f32 (*taps)[TAPS][FG_LANES]) {
    if (w.output == 1) {
        for (int i = 0; i < inputs; i++) for (int tap = 0; tap < TAPS; tap++)
            store_f32(taps[i][tap], 1, FG_LANES, load_f32(w.first + i * w.input + tap * w.tap, 1, outputs));
    } else if (w.input == 1) {
        for (int tap = 0; tap < TAPS; tap++)
            transpose(w.first + tap * w.tap, w.output, outputs, inputs, taps[0][tap], TAPS * FG_LANES);
    } else {
        const int together = w.input == TAPS ? inputs : 1, run = together * TAPS;
        for (int i = 0; i < inputs; i += together) for (int at = 0; at < run; at += FG_LANES)
            transpose(w.first + i * w.input + at, w.output, outputs, FG_MIN(FG_LANES, run - at),
                      (f32 *)taps[i] + at * FG_LANES, FG_LANES);
    }
}

FG_INLINE void spread_taps(vf32 a, vf32 b, vf32 c, vf32 *points) {
    points[0] = a, points[1] = (a + c + b) * 0.5f, points[2] = (a + c - b) * 0.5f, points[3] = c;
}

// Returns whether a lane's filter is masked.
FG_INLINE vbool transform_filter(const vf32 *g, f32 *points) {
    vf32 half[3][4], whole[4];
    FG_UNROLLED for (int j = 0; j < 3; j++) spread_taps(g[j], g[3 + j], g[6 + j], half[j]);
    FG_UNROLLED for (int i = 0; i < 4; i++) {
        spread_taps(half[0][i], half[1][i], half[2][i], whole);
        FG_UNROLLED for (int j = 0; j < 4; j++) store_f32(points + (4 * i + j) * PANEL_POINT, 1, FG_LANES, whole[j]);
    }
    return has_masked_tap(g);
}

// Puts each tap in the place of a point. Returns a bit for each tap that is not zero in every lane.
FG_INLINE int copy_filter(const vf32 *g, int lanes, f32 *points) {
    int live = 0;
    FG_UNROLLED for (int tap = 0; tap < TAPS; tap++) {
        store_f32(points + tap * PANEL_POINT, 1, FG_LANES, g[tap]);
        live |= any_lane(ne_f32(g[tap], splat_f32(0)) & first_lanes(lanes)) << tap;
    }
    return live;
}

// Transforms the filters and returns 0. If one is masked, it copies them all instead, and returns the taps in use.
FG_OUTLINE int pack_filters(const convolution *p, i64 output, i64 outputs, i64 input, i64 inputs, int is_masked,
                            f32 *points) {
    f32 taps[FG_LANES][TAPS][FG_LANES] __attribute__((aligned(64)));
    const int first = p->is_flipped ? TAPS - 1 : 0, step = p->is_flipped ? -1 : 1;
    int live = 0;
    for (i64 k = 0; k < outputs; k += FG_LANES) for (i64 c = 0; c < inputs; c += FG_LANES) {
        const int lanes = FG_MIN(FG_LANES, outputs - k), rows = FG_MIN(FG_LANES, inputs - c);
        filters w = p->w;
        w.first += (output + k) * w.output + (input + c) * w.input;
        gather_filters(w, lanes, rows, taps);
        vbool masked = splat_bool(0);
        for (int row = 0; row < rows; row++) {
            vf32 g[TAPS];
            FG_UNROLLED for (int tap = 0; tap < TAPS; tap++) g[tap] = load_f32(taps[row][first + step * tap], 1, lanes);
            if (FG_UNLIKELY(is_masked)) live |= copy_filter(g, lanes, points + (c + row) * PANEL + k);
            else masked |= transform_filter(g, points + (c + row) * PANEL + k);
        }
        if (any_lane(masked & first_lanes(lanes))) return pack_filters(p, output, outputs, input, inputs, 1, points);
    }
    return live;
}

// Sums each output in its corner point. While the other points are zero, `add_patch` takes it from there as it is.
FG_OUTLINE void multiply_taps(const f32 *windows, const f32 *taps, int live, f32 *sums, i64 count, i64 outputs,
                              i64 inputs, wishes *list) {
    share_wishes(list, 4 * __builtin_popcount(live), count, outputs);
    for (int i = 0; i < 4; i++) for (int tap = 0; tap < TAPS; tap++) {
        if (!(live >> tap & 1)) continue;
        const f32 *pixels = windows + window_point(i, tap) * WINDOW_POINT, *weights = taps + tap * PANEL_POINT;
        f32 *corner = sums + corner_point(i) * SUM_POINT;
        (tap > __builtin_ctz(live) ? add_strip : multiply_strip)(pixels, weights, corner, count, outputs, inputs, list);
    }
    list->count = list->fetched = 0;
}

// Transforms a patch back, and adds it to what earlier input channels gave. Returns whether that is all finite.
FG_INLINE int add_patch(const convolution *p, place at, i64 output, i64 outputs, int is_first, const f32 *points) {
    f32 *pixels[4];
    FG_UNROLLED for (int i = 0; i < 4; i++) pixels[i] = pixel(&p->y, at, i / 2, i % 2);
    vf32 total = splat_f32(0);
    for (i64 k = 0; k < outputs; k += FG_LANES) {
        const int lanes = FG_MIN(FG_LANES, outputs - k);
        vf32 half[2][4];
        FG_UNROLLED for (int j = 0; j < 4; j++) {
            vf32 m[4];
            FG_UNROLLED for (int i = 0; i < 4; i++) m[i] = load_f32(points + (4 * i + j) * SUM_POINT + k, 1, FG_LANES);
            half[0][j] = m[0] + (m[1] + m[2]), half[1][j] = m[1] - m[2] + m[3];
        }
        FG_UNROLLED for (int i = 0; i < 4; i++) {
            if (!pixels[i]) continue;
            const vf32 *m = half[i / 2];
            vf32 sum = i % 2 ? m[1] - m[2] + m[3] : m[0] + (m[1] + m[2]);
            const f32 *addend = is_first ? p->bias : pixels[i];
            if (addend) sum += load_f32(addend + output + k, 1, lanes);
            store_f32(pixels[i] + output + k, 1, lanes, sum);
            total += sum;
        }
    }
    return !has_nonfinite(total);
}

static void convolve(convolution *p, i64 output, i64 start, i64 end, f32 *scratch) {
    f32 *windows = scratch + POINTS * PANEL_POINT, *sums = windows + POINTS * WINDOW_POINT;
    const i64 outputs = FG_MIN(PANEL, p->y.channels - output), down = -p->padding_rows, across = -p->padding_columns;
    const i64 most = FG_CEIL_DIVIDE(even_share(p->x.channels, BLOCK_K), FG_LANES) * FG_LANES;
    wishes list;
    list.count = list.fetched = 0;
    for (i64 input = 0; input < p->x.channels; input += most) {
        const i64 inputs = FG_MIN(most, p->x.channels - input);
        const int live = pack_filters(p, output, outputs, input, inputs, 0, scratch), is_masked = live != 0;
        if (is_masked) __builtin_memset(sums, 0, POINTS * SUM_POINT * sizeof(f32));
        for (i64 first = start; first < end; first += STRIP) {
            const i64 count = FG_MIN(STRIP, end - first), following = FG_MIN(STRIP, end - first - count);
            const place corner = patch_at(&p->y, first);
            place at = corner;
            for (i64 i = 0; i < count; i++, advance(&p->y, &at)) {
                f32 *window = windows + i * BLOCK_K;
                if (!is_masked) transform_window(&p->x, at, down, across, input, inputs, window, WINDOW_POINT);
                else if (!copy_window(&p->x, at, down, across, input, inputs, window, WINDOW_POINT))
                    REPORT_NOT_FINITE(p);  // a tap that is skipped would make it NaN
            }
            wish_patches(&list, &p->y, &p->y, first, count, 0, 0, output, outputs);
            wish_patches(&list, &p->x, &p->y, first + count, following, down + 2, across + 1, input, inputs);
            if (is_masked) multiply_taps(windows, scratch, live, sums, count, outputs, inputs, &list);
            else multiply_points(windows, WINDOW_POINT, scratch, sums, count, outputs, inputs, &list);
            at = corner;
            for (i64 i = 0; i < count; i++, advance(&p->y, &at))
                if (!add_patch(p, at, output, outputs, !input, sums + i * PANEL)) REPORT_NOT_FINITE(p);
        }
    }
}

static void run_tasks(void *shared, int thread, int threads) {
    static __thread f32 memory[POINTS * (PANEL_POINT + WINDOW_POINT + SUM_POINT) + LINE_FLOATS];
    convolution *p = shared;
    const i64 panels = FG_CEIL_DIVIDE(p->y.channels, PANEL), rows = FG_CEIL_DIVIDE(p->patches, TILE_ROWS);
    for (i64 task = thread; task < panels * p->cuts;) {
        const i64 cut = task / panels, end = FG_MIN(rows * (cut + 1) / p->cuts * TILE_ROWS, p->patches);
        convolve(p, task % panels * PANEL, rows * cut / p->cuts * TILE_ROWS, end, ALIGNED(memory));
        task = threads + __atomic_fetch_add(&p->next_task, 1, __ATOMIC_RELAXED);
    }
}

int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    convolution p = {image_from(given->x, given->x_geometry), image_from(given->y, given->y_geometry),
                     filters_from(given->w, given->w_strides), given->bias, given->batch, given->padding[0],
                     given->padding[1], given->flips};
    p.patches *= patches_in(&p.y);
    threads = FG_MIN(threads, 1 + POINTS * p.patches * p.x.channels * p.y.channels / WORK_PER_THREAD);
    // Each cut transforms the filters again. Where that is cheap, spare cuts make up for a thread that is held up.
    p.cuts = cuts_for(FG_CEIL_DIVIDE(p.y.channels, PANEL), threads, FG_CEIL_DIVIDE(p.patches, STRIP));
    if (threads > 1) p.cuts *= FG_MIN(1 + p.patches / p.cuts / 512, 8);
    fg_parallel(runtime, threads, run_tasks, &p);
    return p.status;
}
