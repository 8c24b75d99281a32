// The gradient of the filters of convolution.h. codegen/cpu/routines/convolutions.py calls it.
//
// The patches are cut into parts, whose number the caller fixes, so that the order of the sums does not depend on the
// threads. A task is one part, a panel of input channels, and some output channels.
#pragma once

#define STRIP 16  // output channels that are transformed together
#define A_ROW 1
#define A_STEP STRIP
#include "winograd.h"

#define PATCH_POINT SPACED(DEPTH * STRIP)

typedef struct {
    image x, y;  // y is the gradient of the output
    filters w;
    f32 *partial;  // TAPS rows of inputs, for each part and output channel
    i64 samples, padding_rows, padding_columns, parts, patches, cuts, next_task;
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

// The transforms turn infinities into NaN, and spread those at an image's edge to taps that never meet them.
FG_OUTLINE vf32 direct_sum(const gradient *p, i64 output, i64 input, int lanes, int tap) {
    vf32 total = splat_f32(0);
    for (place at = {0}; at.sample < p->samples && any_lane(eq_f32(total, total)); at.sample++)
        for (at.row = 0; at.row < p->y.height; at.row++) {
            vf32 sum = splat_f32(0);
            for (at.column = 0; at.column < p->y.width; at.column++) {
                const f32 *x = pixel(&p->x, at, tap / 3 - p->padding_rows, tap % 3 - p->padding_columns);
                if (x) sum += load_f32(x + input, 1, lanes) * pixel(&p->y, at, 0, 0)[output];
            }
            total += sum;
        }
    return total;
}

FG_OUTLINE void finish(const gradient *p, i64 output, i64 input, int lanes, vf32 *taps) {
    f32 *w = p->w.first + output * p->w.output + input * p->w.input;
    vf32 total = taps[0];
    FG_UNROLLED for (int tap = 1; tap < TAPS; tap++) total += taps[tap];
    if (has_nonfinite(total))
        for (int tap = 0; tap < TAPS; tap++) {
            const vbool is_finite = eq_f32(taps[tap] - taps[tap], splat_f32(0));
            taps[tap] = where_f32(is_finite, taps[tap], direct_sum(p, output, input, lanes, tap));
        }
    if (p->w.input == 1)
        FG_UNROLLED for (int tap = 0; tap < TAPS; tap++) store_f32(w + tap * p->w.tap, 1, lanes, taps[tap]);
    else
        for (int tap = 0; tap < TAPS; tap += FG_LANES)
            transpose((f32 *)(taps + tap), FG_LANES, FG_MIN(FG_LANES, TAPS - tap), lanes, w + tap, p->w.input);
}

// Adds the sums of one output channel to those of earlier patches.
FG_INLINE void add_filters(const gradient *p, f32 *partial, i64 output, i64 input, i64 inputs, int is_first,
                           int is_last, const f32 *points) {
    const i64 row = p->x.channels;
    for (i64 c = 0; c < inputs; c += FG_LANES) {
        const int lanes = FG_MIN(FG_LANES, inputs - c);
        f32 *own = partial + input + c;
        vf32 taps[TAPS];
        transform_back(points + c, taps);
        if (!is_first)
            FG_UNROLLED for (int tap = 0; tap < TAPS; tap++) taps[tap] += load_f32(own + tap * row, 1, lanes);
        if (is_last) finish(p, output, input + c, lanes, taps);
        else FG_UNROLLED for (int tap = 0; tap < TAPS; tap++) store_f32(own + tap * row, 1, lanes, taps[tap]);
    }
}

static void sum_part(const gradient *p, i64 part, i64 input, i64 low, i64 high, f32 *scratch) {
    f32 *patches = scratch + POINTS * PANEL_POINT, *sums = patches + POINTS * PATCH_POINT;
    const i64 start = p->patches * part / p->parts, end = p->patches * (part + 1) / p->parts;
    const i64 inputs = FG_MIN(PANEL, p->x.channels - input), down = -p->padding_rows, across = -p->padding_columns;
    const i64 most = even_share(end - start, DEPTH), strips = FG_CEIL_DIVIDE(high - low, STRIP);
    wishes list;
    list.count = list.fetched = 0;
    for (i64 first = start; first < end; first += most) {
        const i64 count = FG_MIN(most, end - first), following = FG_MIN(most, end - first - count);
        const int is_first = first == start, is_last = !following && p->parts == 1;
        const place corner = patch_at(&p->y, first);
        place at = corner;
        for (i64 i = 0; i < count; i++, advance(&p->y, &at))
            transform_window(&p->x, at, down, across, input, inputs, scratch + i * PANEL, PANEL_POINT);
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
            multiply_points(patches, PATCH_POINT, scratch, sums, outputs, inputs, count, &list);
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
    const gradient *p = shared;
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

// The arguments are x, y, the filters and `partial`; the numbers of x, y and the filters, in the
// order of their structs; the batch; the padding of rows and of columns; and the number of parts.
int kernel(const fg_runtime *runtime, int threads, const fg_word *given) {
    gradient p = {image_from(given, given + 4), image_from(given + 1, given + 10),
                  {given[2].pointer, given[16].number, given[17].number, given[18].number}, given[3].pointer,
                  given[19].number, given[20].number, given[21].number, given[22].number};
    p.patches = p.samples * patches_in(&p.y), p.parts = FG_MIN(p.parts, p.patches);
    threads = FG_MIN(threads, 1 + POINTS * p.patches * p.x.channels * p.y.channels / WORK_PER_THREAD);
    p.cuts = cuts_for(p.parts * FG_CEIL_DIVIDE(p.x.channels, PANEL), threads, FG_CEIL_DIVIDE(p.y.channels, STRIP));
    fg_parallel(runtime, threads, run_tasks, &p);
    if (p.parts > 1) fg_parallel(runtime, threads, join_parts, &p);
    return 0;
}
