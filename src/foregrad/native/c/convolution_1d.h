// A one-dimensional convolution of float32 signals, and its gradients. backends/cpu/library/convolutions_1d.py calls it.
//
// Each is a matmul with the windows of the input, which exist only a block at a time. A term is one tap of one
// input channel. Each element is summed in one order whoever computes it.
#pragma once

#include "matmul_block.h"

#define WIDTH 256  // windows in a block
#define WINDOWS_ROW (WIDTH + LINE_FLOATS)

enum { OUTPUT, INPUT_GRADIENT, FILTER_GRADIENT };

typedef struct {
    batch x, y;  // a row for each channel. Either may be a gradient
    f32 *w, *bias;
    i64 job, count, inputs, length, outputs, windows, taps, stride, padding, dilation;
    i64 terms, blocks, block_size, cuts, tasks, next_task;
} convolution;

// The row of a term, from where it lies in the first window. Only the windows from `low` to `high` miss the padding.
typedef struct {
    f32 *first;
    i64 step, low, high;
} term_row;

FG_INLINE term_row row_of(const convolution *p, operand x, i64 term, i64 window) {
    const i64 start = window * p->stride + term % p->taps * p->dilation - p->padding;
    const i64 low = start < 0 ? FG_CEIL_DIVIDE(-start, p->stride) : 0;
    const i64 high = start < p->length ? FG_CEIL_DIVIDE(p->length - start, p->stride) : 0;
    return (term_row){from(x, term / p->taps, start).first, p->stride * x.column, low, high};
}

// Copies a whole tile's width of windows.
FG_INLINE void copy_windows(f32 *target, term_row row, i64 at) {
    const f32 *source = row.first + at * row.step;
    if (row.low > at || at + TILE_COLUMNS > row.high) {
        for (i64 i = 0; i < TILE_COLUMNS; i++)
            target[i] = row.low <= at + i && at + i < row.high ? source[i * row.step] : 0;
    } else if (row.step == 1) {
        FG_UNROLLED for (int i = 0; i < TILE_COLUMNS; i += FG_LANES)
            store_f32(target + i, 1, FG_LANES, load_f32(source + i, 1, FG_LANES));
    } else {
        FG_UNROLLED for (int i = 0; i < TILE_COLUMNS; i++) target[i] = source[i * row.step];
    }
}

// The target is a plain matrix or panels. Its rows are filled up to whole tiles.
FG_OUTLINE void unfold(const convolution *p, operand x, i64 term, i64 terms, i64 window, i64 width, matrix target) {
    for (i64 i = 0; i < terms; i++) {
        const term_row row = row_of(p, x, term + i, window);
        for (i64 at = 0; at < width; at += TILE_COLUMNS) copy_windows(from(target, i, at).first, row, at);
    }
}

// What `unfold` will read, as a block to prefetch.
FG_INLINE block wanted(const convolution *p, i64 index, i64 term, i64 terms, i64 window, i64 width) {
    const operand x = from(member(p->x, index), term / p->taps, window * p->stride - p->padding);
    const i64 reach = width * p->stride + p->taps * p->dilation;
    return (block){.b = x, .k = FG_CEIL_DIVIDE(terms, p->taps), .columns = reach};
}

FG_INLINE void add_lanes(f32 *target, vf32 term) {
    store_f32(target, 1, FG_LANES, load_f32(target, 1, FG_LANES) + term);
}

FG_OUTLINE void fold(const convolution *p, operand x, i64 term, i64 terms, i64 window, i64 width, const f32 *source) {
    for (i64 i = 0; i < terms; i++, source += WINDOWS_ROW) {
        const term_row row = row_of(p, x, term + i, window);
        const i64 end = FG_MIN(row.high, width);
        i64 at = row.low;
        for (; row.step == 1 && at + FG_LANES <= end; at += FG_LANES)
            add_lanes(row.first + at, load_f32(source + at, 1, FG_LANES));
        for (; at < end; at++) row.first[at * row.step] += source[at];
    }
}

FG_OUTLINE void add_bias(f32 *y, i64 count, f32 bias) {
    i64 at = 0;
    for (; at + FG_LANES <= count; at += FG_LANES) add_lanes(y + at, splat_f32(bias));
    for (; at < count; at++) y[at] += bias;
}

// Some output channels of one block of windows.
static void convolve(const convolution *p, i64 part, i64 next, i64 output, i64 outputs, f32 *windows, f32 *scratch) {
    const i64 index = part / p->blocks, window = part % p->blocks * p->block_size;
    const i64 most = share(p->terms, MAX_K, 1), width = FG_MIN(p->block_size, p->windows - window);
    const block then = wanted(p, next / p->blocks, 0, most, next % p->blocks * p->block_size, p->block_size);
    block now = {.c = from(member(p->y, index), output, window), .rows = outputs, .columns = width};
    for (i64 term = 0; term < p->terms; term += most) {
        now.a = (operand){p->w + output * p->terms + term, p->terms, 1};
        now.k = FG_MIN(most, p->terms - term), now.is_first = !term;
        unfold(p, member(p->x, index), term, now.k, window, width, now.panels = panels_at(windows, now.k));
        const int is_last = term + most >= p->terms;
        multiply_block(now, is_last ? then : wanted(p, index, term + most, most, window, width), scratch);
    }
    for (i64 r = 0; p->bias && r < outputs; r++) add_bias(from(now.c, r, 0).first, width, p->bias[output + r]);
}

// One block of the input channels of one signal.
static void input_gradient(const convolution *p, i64 part, f32 *windows, f32 *scratch) {
    const i64 index = part / p->blocks, input = part % p->blocks * p->block_size, term = input * p->taps;
    const i64 inputs = FG_MIN(p->block_size, p->inputs - input), most = share(p->outputs, MAX_K, 1);
    const operand x = member(p->x, index);
    for (i64 c = 0; c < inputs; c++) __builtin_memset(from(x, input + c, 0).first, 0, p->length * sizeof(f32));
    block now = {.c = {windows, WINDOWS_ROW, 1}, .rows = inputs * p->taps};
    for (i64 window = 0; window < p->windows; window += now.columns) {
        now.columns = FG_MIN(WIDTH, p->windows - window);
        for (i64 output = 0; output < p->outputs; output += most) {
            now.a = (operand){p->w + output * p->terms + term, 1, p->terms};
            now.b = from(member(p->y, index), output, window);
            now.k = FG_MIN(most, p->outputs - output), now.is_first = !output;
            block next = now;
            next.b = output + most < p->outputs ? from(now.b, most, 0) : from(now.b, -output, WIDTH);
            multiply_block(now, next, scratch);
        }
        fold(p, x, term, now.rows, window, now.columns, windows);
    }
}

// One block of the terms of some filters.
static void filter_gradient(const convolution *p, i64 part, i64 output, i64 outputs, f32 *windows, f32 *scratch) {
    const i64 term = part * p->block_size, most = share(p->windows, WIDTH, FG_LANES);
    block now = {.b = {windows, 1, WINDOWS_ROW}, .c = {p->w + output * p->terms + term, p->terms, 1}, .rows = outputs,
                 .columns = FG_MIN(p->block_size, p->terms - term), .is_first = 1};
    for (i64 index = 0; index < p->count; index++) for (i64 window = 0; window < p->windows; window += most) {
        now.a = from(member(p->y, index), output, window), now.k = FG_MIN(most, p->windows - window);
        unfold(p, member(p->x, index), term, now.columns, window, now.k, (matrix){windows, WINDOWS_ROW, 1});
        const int is_last = window + most >= p->windows;
        multiply_block(now, wanted(p, index + is_last, term, now.columns, is_last ? 0 : window + most, most), scratch);
        now.is_first = 0;
    }
}

static void run_tasks(void *shared, int thread, int threads) {
    static __thread f32 memory[MAX_K * WINDOWS_ROW + BLOCK_FLOATS + STRIP_FLOATS + LINE_FLOATS];
    f32 *windows = ALIGNED(memory), *scratch = windows + MAX_K * WINDOWS_ROW;
    convolution *p = shared;
    for (i64 task = thread, next; task < p->tasks; task = next) {
        next = threads + __atomic_fetch_add(&p->next_task, 1, __ATOMIC_RELAXED);  // in time to prefetch for it
        const i64 part = task / p->cuts, cut = task % p->cuts;
        const i64 output = p->outputs * cut / p->cuts, outputs = p->outputs * (cut + 1) / p->cuts - output;
        if (p->job == OUTPUT) convolve(p, part, next / p->cuts, output, outputs, windows, scratch);
        else if (p->job == INPUT_GRADIENT) input_gradient(p, part, windows, scratch);
        else filter_gradient(p, part, output, outputs, windows, scratch);
    }
}

// Cuts `total` into equal blocks of at most `most`, in whole units, and if it can into a multiple of `sharers`.
static void cut_blocks(convolution *p, i64 total, i64 most, i64 unit, i64 sharers) {
    const i64 blocks = FG_CEIL_DIVIDE(FG_CEIL_DIVIDE(total, most), sharers) * sharers;
    p->block_size = FG_CEIL_DIVIDE(FG_CEIL_DIVIDE(total, blocks), unit) * unit;
    p->blocks = FG_CEIL_DIVIDE(total, p->block_size);
}

// Of x, y and w, the one that the job computes is null, and `result` stands for it.
int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    const i64 *x = given->x_strides, *y_strides = given->y_strides;
    convolution p = {{{given->x ?: given->result, x[1], x[2]}, x[0]},
                     {{given->y ?: given->result, y_strides[1], y_strides[2]}, y_strides[0]},
                     given->w ?: given->result, given->bias, given->job, given->batch, given->inputs, given->length,
                     given->outputs, given->windows, given->taps, given->stride, given->padding, given->dilation};
    p.terms = p.inputs * p.taps;
    threads = FG_MIN(threads, 1 + p.count * p.windows * p.outputs * p.terms / FG_LANES / WORK_PER_THREAD);
    const i64 signals = p.job == FILTER_GRADIENT ? 1 : p.count, sharers = FG_CEIL_DIVIDE(threads, signals);
    if (p.job == OUTPUT) cut_blocks(&p, p.windows, WIDTH, TILE_COLUMNS, sharers);
    else if (p.job == INPUT_GRADIENT) cut_blocks(&p, p.inputs, MAX_K / p.taps, 1, sharers);
    else cut_blocks(&p, p.terms, MAX_K, TILE_COLUMNS, sharers);
    p.cuts = p.job == INPUT_GRADIENT ? 1 : FG_MIN(FG_CEIL_DIVIDE(sharers, p.blocks), p.outputs);
    p.tasks = signals * p.blocks * p.cuts;
    fg_parallel(runtime, threads, run_tasks, &p);
    // The padding was multiplied by w or by y. An infinity in either reaches all the results for its output channel.
    if (!p.padding || !p.count || p.job == INPUT_GRADIENT) return 0;
    const operand y = member(p.y, 0);
    return p.job == OUTPUT ? status_of(y.first, p.outputs, y.row) : status_of(p.w, p.outputs, p.terms);
}
