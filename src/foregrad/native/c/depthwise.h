// A depthwise convolution of channels-last float32 images, and its gradients. Each lane has a channel of its own.
// backends/cpu/library/depthwise.py calls it, with at least one whole vector of channels.
#pragma once

#define MAX_RUN 7                         // taps of a row that are computed together
#define BLOCK 8                           // pixels of a row that are computed together
#define WORK_PER_THREAD (FG_LANES << 13)  // multiplications

enum { OUTPUT, IMAGE_GRADIENT, FILTER_GRADIENT };

typedef struct {
    f32 *first;
    i64 height, width, sample, row, column;  // the last three are strides, and that of channels is 1
} image;

typedef struct {
    i64 size, stride, padding, dilation;  // `stride` is 1, or 2 if there is no dilation
    i64 spacing;                          // the filter's stride in memory
} axis;

typedef struct {
    image x, y;        // the convolution's input and output, or their gradients
    f32 *w, *bias;     // `w` may be a gradient
    vf32 *scratch;     // for each part and vector of channels, the taps and then the bias
    axis down, across;
    i64 job, batch, channels, w_stride, parts, vectors, taps, cuts;
} depthwise;

FG_INLINE vf32 whole(const f32 *at) { return load_f32(at, 1, FG_LANES); }

// The last vector overlaps the one before it, so that none is partial.
FG_INLINE i64 channel_of(const depthwise *p, i64 vector) {
    return vector + 1 < p->vectors ? vector * FG_LANES : p->channels - FG_LANES;
}

FG_INLINE vf32 *taps_of(const depthwise *p, i64 part, i64 vector) {
    return p->scratch + (part * p->vectors + vector) * (p->taps + 1);
}

FG_INLINE f32 *filter_tap(const depthwise *p, i64 vector, i64 tap) {
    const i64 within = tap / p->across.size * p->down.spacing + tap % p->across.size * p->across.spacing;
    return p->w + channel_of(p, vector) * p->w_stride + within;
}

// The `count` taps that reach one position of the target along an axis. They read the source from `at` on.
typedef struct {
    i64 at, count, tap, tap_step;
} reach;

FG_INLINE reach reach_of(const axis *a, i64 position, int is_gradient) {
    if (!is_gradient) return (reach){position * a->stride - a->padding, a->size, 0, 1};
    const i64 padded = position + a->padding, lowest = padded % a->stride;
    const i64 count = (a->size - lowest + a->stride - 1) / a->stride;
    return (reach){padded / a->stride - (count - 1) * a->dilation, count, lowest + (count - 1) * a->stride, -a->stride};
}

// The image of the columns that lie a multiple of `dilation` from column `at`, which it numbers anew.
FG_INLINE image undilated(image x, i64 *at, i64 dilation) {
    if (dilation == 1) return x;
    const i64 first = (*at % dilation + dilation) % dilation;
    *at = (*at - first) / dilation;
    return (image){x.first + first * x.column, x.height, (x.width - first + dilation - 1) / dilation, x.sample, x.row,
                   x.column * dilation};
}

// Loads each pixel of a row from column `at` on once, for every window that holds it. There are `windows` of `size`
// pixels, `hop` apart. It adds pixel times weight to each window's sum, or, `by_tap`, to each tap's.
FG_INLINE void slide(const image *x, const f32 *row, i64 at, const vf32 *weights, vf32 *sums, const int windows,
                     const int size, const int hop, const int by_tap) {
    const f32 *next = row + at * x->column;
    FG_UNROLLED for (int i = 0; i < (windows - 1) * hop + size; i++, next += x->column) {
        if (FG_UNLIKELY((u64)(at + i) >= x->width)) continue;
        const vf32 input = whole(next);
        FG_UNROLLED for (int tap = 0; tap < size; tap++) {
            const int window = (i - tap) / hop, sum = by_tap ? tap : window;
            if (tap <= i && (i - tap) % hop == 0 && window < windows)
                sums[sum] = fma_f32(weights[by_tap ? window : tap], input, sums[sum]);
        }
    }
}

// Takes `total` taps in runs whose sizes are constants, as the hop is. CALL(size, hop) may read `done`.
#define RUN(CALL, size, total, hop) \
    if (total - done >= size) { \
        if (hop == 1) CALL(size, 1); else CALL(size, 2); \
        done += size; \
    } else
#define IN_RUNS(CALL, ...) \
    for (i64 done = 0;;) RUN(CALL, 7, __VA_ARGS__) RUN(CALL, 5, __VA_ARGS__) RUN(CALL, 3, __VA_ARGS__) \
        RUN(CALL, 2, __VA_ARGS__) RUN(CALL, 1, __VA_ARGS__) break;

FG_INLINE void add_windows(const image *x, const f32 *row, i64 at, const vf32 *taps, i64 step, vf32 *sums,
                           const int size, const int hop) {
    vf32 weights[MAX_RUN];
    FG_UNROLLED for (int tap = 0; tap < size; tap++) weights[tap] = taps[tap * step];
    slide(x, row, at, weights, sums, BLOCK, size, hop, 0);
}

// `count` pixels that have the same taps. They lie `pitch` floats apart, and their windows are `hop` columns apart.
FG_INLINE void filter_block(const depthwise *p, const image *source, const f32 *sample, reach rows, reach columns,
                            i64 hop, f32 *target, i64 pitch, i64 count) {
    for (i64 vector = 0; vector < p->vectors; vector++) {
        const vf32 *filter = taps_of(p, 0, vector);
        const i64 channel = channel_of(p, vector), step = columns.tap_step;
        vf32 sums[BLOCK];
        FG_UNROLLED for (int j = 0; j < BLOCK; j++) sums[j] = filter[p->taps];
        for (i64 down = 0; down < rows.count; down++) {
            const u64 at = rows.at + down * p->down.dilation;
            if (at >= source->height) continue;
            const f32 *row = sample + at * source->row + channel;
            const vf32 *taps = filter + (rows.tap + down * rows.tap_step) * p->across.size + columns.tap;
#define ADD_WINDOWS(size, hop) add_windows(source, row, columns.at + done, taps + done * step, step, sums, size, hop)
            IN_RUNS(ADD_WINDOWS, columns.count, hop)
        }
        FG_UNROLLED for (int j = 0; j < BLOCK; j++)
            if (j < count) store_f32(target + j * pitch + channel, 1, FG_LANES, sums[j]);
    }
}

// In a strided gradient, columns that are a stride apart have the same taps. Those a dilation apart share their pixels.
static void filter_rows(void *shared, int thread, int threads) {
    const depthwise copy = *(depthwise *)shared, *p = &copy;
    const int is_gradient = p->job == IMAGE_GRADIENT;
    const image source = is_gradient ? p->y : p->x, target = is_gradient ? p->x : p->y;
    const i64 phases = (is_gradient ? p->across.stride : 1) * p->across.dilation, hop = is_gradient ? 1 : p->across.stride;
    const i64 lines = p->batch * target.height;
    for (i64 line = lines * thread / threads; line < lines * (thread + 1) / threads; line++) {
        const i64 sample = line / target.height, row = line % target.height;
        const reach rows = reach_of(&p->down, row, is_gradient);
        for (i64 phase = 0; phase < phases; phase++) {
            reach columns = reach_of(&p->across, phase, is_gradient);
            const image read = undilated(source, &columns.at, p->across.dilation);
            const i64 count = (target.width - phase + phases - 1) / phases, pitch = phases * target.column;
            f32 *first = target.first + sample * target.sample + row * target.row + phase * target.column;
            for (i64 done = 0; done < count; done += BLOCK, columns.at += BLOCK * hop)
                filter_block(p, &read, read.first + sample * read.sample, rows, columns, hop,
                             first + done * pitch, pitch, count - done);
        }
    }
}

// Adds one row of y times one row of x to `size` neighbouring taps, of which the first starts at column `at`.
FG_INLINE void add_taps(const image *xs, const image *ys, const f32 *x, const f32 *y, i64 at, vf32 *totals,
                        const int size, const int hop) {
    vf32 sums[MAX_RUN], gradients[BLOCK / 2];
    FG_UNROLLED for (int tap = 0; tap < size; tap++) sums[tap] = splat_f32(0);
    i64 left = ys->width;
    for (; left >= BLOCK / 2; left -= BLOCK / 2, at += BLOCK / 2 * hop) {
        FG_UNROLLED for (int j = 0; j < BLOCK / 2; j++, y += ys->column) gradients[j] = whole(y);
        slide(xs, x, at, gradients, sums, BLOCK / 2, size, hop, 1);
    }
    for (; left; left--, at += hop, y += ys->column) {
        gradients[0] = whole(y);
        slide(xs, x, at, gradients, sums, 1, size, hop, 1);
    }
    FG_UNROLLED for (int tap = 0; tap < size; tap++) totals[tap] += sums[tap];
}

FG_INLINE void add_line(const depthwise *p, i64 sample, i64 row, i64 phase, i64 channel, vf32 *totals) {
    i64 at = phase - p->across.padding;
    const image xs = undilated(p->x, &at, p->across.dilation), ys = undilated(p->y, &phase, p->across.dilation);
    const f32 *y = ys.first + sample * ys.sample + row * ys.row + channel;
    for (i64 down = 0; down < p->down.size; down++) {
        const u64 source = row * p->down.stride - p->down.padding + down * p->down.dilation;
        if (source >= p->x.height) continue;
        const f32 *x = xs.first + sample * xs.sample + source * xs.row + channel;
        vf32 *taps = totals + down * p->across.size;
#define ADD_TAPS(size, hop) add_taps(&xs, &ys, x, y, at + done, taps + done, size, hop)
        IN_RUNS(ADD_TAPS, p->across.size, p->across.stride)
    }
}

// The caller fixes the number of parts, so that the order of the sums does not depend on the threads.
static void sum_parts(void *shared, int thread, int threads) {
    const depthwise copy = *(depthwise *)shared, *p = &copy;
    const i64 lines = p->batch * p->y.height, tasks = p->parts * p->cuts;
    for (i64 task = tasks * thread / threads; task < tasks * (thread + 1) / threads; task++) {
        const i64 part = task / p->cuts, cut = task % p->cuts;
        const i64 low = p->vectors * cut / p->cuts, high = p->vectors * (cut + 1) / p->cuts;
        for (vf32 *total = taps_of(p, part, low); total < taps_of(p, part, high); total++) *total = splat_f32(0);
        for (i64 line = lines * part / p->parts; line < lines * (part + 1) / p->parts; line++) {
            const i64 sample = line / p->y.height, row = line % p->y.height;
            for (i64 phase = 0; phase < p->across.dilation; phase++) for (i64 vector = low; vector < high; vector++)
                add_line(p, sample, row, phase, channel_of(p, vector), taps_of(p, part, vector));
        }
    }
}

static void join_parts(const depthwise *p) {
    for (i64 vector = 0; vector < p->vectors; vector++) {
        vf32 *totals = taps_of(p, 0, vector);
        for (i64 part = 1; part < p->parts; part++)
            for (i64 tap = 0; tap < p->taps; tap++) totals[tap] += taps_of(p, part, vector)[tap];
        for (i64 tap = 0; tap < p->taps; tap++)
            store_f32(filter_tap(p, vector, tap), p->w_stride, FG_LANES, totals[tap]);
    }
}

static void pack_filters(const depthwise *p) {
    for (i64 vector = 0; vector < p->vectors; vector++) {
        vf32 *taps = taps_of(p, 0, vector);
        for (i64 tap = 0; tap < p->taps; tap++) taps[tap] = load_f32(filter_tap(p, vector, tap), p->w_stride, FG_LANES);
        taps[p->taps] = p->bias ? whole(p->bias + channel_of(p, vector)) : splat_f32(0);
    }
}

#define FIVE(n) (n)[0], (n)[1], (n)[2], (n)[3], (n)[4]

// Of x, y and w, the one that the job computes is null, and `result` stands for it.
int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    depthwise p = {{given->x ?: given->result, FIVE(given->x_geometry)},
                   {given->y ?: given->result, FIVE(given->y_geometry)}, given->w ?: given->result, given->bias,
                   (vf32 *)(((i64)given->scratch + 63) & -64), {FIVE(given->down)}, {FIVE(given->across)},
                   given->job, given->batch, given->channels, given->w_stride, given->parts};
    p.vectors = (p.channels + FG_LANES - 1) / FG_LANES, p.taps = p.down.size * p.across.size;
    const i64 most = 1 + p.batch * p.y.height * p.y.width * p.channels * p.taps / WORK_PER_THREAD;
    if (threads > most) threads = most;
    if (p.job == FILTER_GRADIENT) {
        p.cuts = p.parts % threads && p.parts < 8 * threads ? threads : 1;
        fg_parallel(runtime, threads, sum_parts, &p);
        join_parts(&p);
    } else {
        pack_filters(&p);
        fg_parallel(runtime, threads, filter_rows, &p);
    }
    vf32 total = splat_f32(0);  // of the filters or of their gradient, which met no padding
    for (const vf32 *tap = taps_of(&p, 0, 0); tap < taps_of(&p, 1, 0); tap++) total += *tap;
    return has_nonfinite(total) ? NOT_FINITE : 0;
}
