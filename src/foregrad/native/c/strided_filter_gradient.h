// The gradient of the channels-last filters of a convolution of channels-last float32 images, with any size, stride
// and dilation. backends/cpu/library/convolutions.py calls it.
//
// The pixels are cut into parts, whose number the caller fixes, so that the order of the sums does not depend on the
// threads. A task is one part, a block of terms, and some output channels.
#pragma once

#define STRIP 16  // output channels that are copied together
#define A_ROW 1
#define A_STEP STRIP
#include "unfold.h"

#define PANEL_FLOATS SPACED(BLOCK_K * PANEL)
#define PANELS (MAX_TERMS / PANEL)

typedef struct {
    geometry g;        // y is the gradient of the output
    f32 *w, *partial;  // `partial` has the terms for each part and output channel
    i64 parts, block, blocks, cuts, next_task;
} gradient;

// The first part is summed in place.
FG_INLINE f32 *filter_of(const gradient *p, i64 part, i64 output) {
    const i64 terms = terms_of(&p->g);
    return part ? p->partial + (part * p->g.y.channels + output) * SPACED(terms) : p->w + output * terms;
}

FG_INLINE void add_row(f32 *target, const f32 *source, i64 count, int is_first) {
    for (i64 i = 0; i < count; i += FG_LANES) {
        const int lanes = FG_MIN(FG_LANES, count - i);
        const vf32 term = load_f32(source + i, 1, lanes);
        store_f32(target + i, 1, lanes, is_first ? term : term + load_f32(target + i, 1, lanes));
    }
}

static void sum_part(const gradient *p, i64 part, i64 term, i64 low, i64 high, f32 *panels) {
    f32 *strip = panels + PANELS * PANEL_FLOATS, *sums = strip + BLOCK_K * STRIP;
    const image y = p->g.y;
    const i64 start = pixels_of(&p->g) * part / p->parts, end = pixels_of(&p->g) * (part + 1) / p->parts;
    const i64 terms = FG_MIN(p->block, terms_of(&p->g) - term), most = even_share(end - start, BLOCK_K);
    const i64 strips = FG_CEIL_DIVIDE(high - low, STRIP);
    unfolding plan;
    wishes list;
    plan_unfolding(&plan, &p->g, term, terms, PANEL_FLOATS);
    for (i64 first = start; first < end; first += most) {
        const i64 count = FG_MIN(most, end - first), following = FG_MIN(most, end - first - count);
        unfold(&plan, &p->g, first, count, panels, PANEL);
        for (i64 turn = 0, output = low; turn < strips; turn++, output += STRIP) {
            const i64 outputs = FG_MIN(STRIP, high - output), left = high - output - outputs;
            place at = pixel_at(&y, first);
            for (i64 i = 0; i < count; i++, advance(&y, &at))
                add_row(strip + i * STRIP, pixel(&y, at, 0, 0) + output, outputs, 1);
            list.count = list.fetched = 0;
            for (i64 done = 0; done < terms; done += PANEL) for (i64 k = 0; k < outputs; k++)
                wish(&list, filter_of(p, part, output + k) + term + done, FG_MIN(PANEL, terms - done));
            if (left) wish_pixels(&list, &y, first, count, output + STRIP, FG_MIN(STRIP, left));
            else wish_pixels(&list, &y, first + count, following, low, FG_MIN(STRIP, high - low));
            const i64 wished = following * turn / strips;
            wish_windows(&list, &plan, &p->g, first + count + wished, following * (turn + 1) / strips - wished);
            share_wishes(&list, 1, outputs, terms);
            for (i64 done = 0; done < terms; done += PANEL) {
                const i64 columns = FG_MIN(PANEL, terms - done);
                multiply_strip(strip, panels + done / PANEL * PANEL_FLOATS, sums, outputs, columns, count, &list);
                for (i64 k = 0; k < outputs; k++)
                    add_row(filter_of(p, part, output + k) + term + done, sums + k * PANEL, columns, first == start);
            }
        }
    }
}

static void run_tasks(void *shared, int thread, int threads) {
    static __thread f32 memory[PANELS * PANEL_FLOATS + STRIP * (BLOCK_K + PANEL) + LINE_FLOATS];
    gradient *p = shared;
    const i64 outputs = p->g.y.channels, strips = FG_CEIL_DIVIDE(outputs, STRIP);
    for (i64 task = thread; task < p->parts * p->blocks * p->cuts;) {
        const i64 cut = task / p->blocks % p->cuts, high = FG_MIN(strips * (cut + 1) / p->cuts * STRIP, outputs);
        sum_part(p, task / p->blocks / p->cuts, task % p->blocks * p->block, strips * cut / p->cuts * STRIP, high,
                 ALIGNED(memory));
        task = threads + __atomic_fetch_add(&p->next_task, 1, __ATOMIC_RELAXED);
    }
}

static void join_parts(void *shared, int thread, int threads) {
    const gradient *p = shared;
    const i64 terms = terms_of(&p->g), outputs = p->g.y.channels;
    for (i64 k = outputs * thread / threads; k < outputs * (thread + 1) / threads; k++)
        for (i64 part = 1; part < p->parts; part++) add_row(filter_of(p, 0, k), filter_of(p, part, k), terms, 0);
}

int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    const i64 *down = given->down, *across = given->across;
    gradient p = {{image_from(given->x, given->x_geometry), image_from(given->y, given->y_geometry), given->batch,
                   {down[0], down[1], down[2], down[3]}, {across[0], across[1], across[2], across[3]}},
                  given->w_gradient, given->partial};
    const i64 terms = terms_of(&p.g), pixels = pixels_of(&p.g);
    threads = FG_MIN(threads, 1 + pixels * terms * p.g.y.channels / WORK_PER_THREAD);
    p.parts = FG_MIN(given->parts, pixels);
    p.block = even_share(FG_CEIL_DIVIDE(terms, PANEL), PANELS) * PANEL, p.blocks = FG_CEIL_DIVIDE(terms, p.block);
    p.cuts = cuts_for(p.parts * p.blocks, threads, FG_CEIL_DIVIDE(p.g.y.channels, STRIP));
    fg_parallel(runtime, threads, run_tasks, &p);
    if (p.parts > 1) fg_parallel(runtime, threads, join_parts, &p);
    return status_of(p.w, p.g.y.channels, terms);  // an infinity in y reaches every term of its channel
}
