// Any convolution of float32 images in any layout, and its gradients. backends/cpu/library/direct_convolution.py calls it.
//
// x is read through windows, and y has one pixel for each. The points are cut into boxes. For each box, a block of x's
// channels and a panel of y's are copied into the cache, and multiplied there. The gradient of the filters is summed
// in parts that the caller fixes, so each element is summed in one order whoever computes it.
#pragma once

#include "indirect_matmul.h"
#include "packed_filters.h"

#define CEIL_DIVIDE(a, b) (((a) + (b) - 1) / (b))
#define X_FLOATS STAGED_FLOATS
#define Y_FLOATS (1 << 15)
#define MAX_POINTS 1024
#define MIN_POINTS 48     // of a box that is made smaller for the sake of threads
#define MAX_WIDTH 64
#define SUMMED_POINTS 128  // at once for a gradient: longer sums round worse, and y would leave the first-level cache
#define LINE_FLOATS 16
#define WORK_PER_THREAD (FG_LANES << 15)  // multiplications
#define MANY_TASKS 6                      // for each thread

enum { FORWARD, TRANSPOSED, FILTER_GRADIENT };
enum { GROUPS, BLOCKS, PANELS, KINDS };  // the ways to cut channels

typedef struct {
    image x, y;
    filters w;  // of the first group
    f32 *bias, *packed;
    i64 job, group_stride, parts, units[KINDS], cuts[KINDS];
    i64 points[AXES], extents[AXES], boxes, tasks, next_task;
    box x_box;
    int status;
    windows windows;
} convolution;

typedef struct {
    f32 x[X_FLOATS], y[Y_FLOATS + LINE_FLOATS], bias[MAX_WIDTH];
    int x_offsets[MAX_POINTS], y_offsets[MAX_POINTS];
    box x_box, y_box;
    i64 points;
} workspace;

typedef struct {
    i64 low, high;
} range;

FG_INLINE i64 pixel_stride_of_y(const windows *w) { return w->bundle > 1 ? w->outputs : w->width; }
FG_INLINE i64 unit_floats(const convolution *p) { return p->windows.terms * p->windows.width; }
FG_INLINE i64 unit_count(const convolution *p) { return p->units[GROUPS] * p->units[BLOCKS] * p->units[PANELS]; }

// The filters for one panel of one block of one group.
typedef struct {
    i64 index, input, output, is_first_block;
    filters w;
} unit;

FG_INLINE unit unit_at(const convolution *p, i64 group, i64 block, i64 panel) {
    const windows *w = &p->windows;
    const i64 input = block * w->block, output = panel * w->width;
    unit found = {(group * p->units[BLOCKS] + block) * p->units[PANELS] + panel, group * p->w.inputs + input,
                  group * p->w.outputs + output, !block, p->w};
    found.w.first_tap.first = from(p->w.first_tap, input, output).first + group * p->group_stride;
    found.w.inputs = FG_MIN(w->block, p->w.inputs - input), found.w.outputs = FG_MIN(w->width, p->w.outputs - output);
    return found;
}

FG_OUTLINE void enter_box(const convolution *p, i64 index, workspace *s) {
    i64 extents[AXES], x_steps[AXES], y_steps[AXES];
    s->x_box = p->x_box, s->x_box.first = s->x, s->y_box.first = s->y;
    for (int a = LAST; a >= 0; a--) {
        const axis *x = &p->windows.axes[a];
        const i64 pieces = CEIL_DIVIDE(p->points[a], p->extents[a]), start = index % pieces * p->extents[a];
        extents[a] = FG_MIN(p->extents[a], p->points[a] - start), index /= pieces;
        s->x_box.corner[a] = start * x->step + x->low, s->y_box.corner[a] = start * x->period;
        s->y_box.sizes[a] = extents[a] * x->period;
    }
    lay_out(&s->y_box, pixel_stride_of_y(&p->windows));
    FOR_AXES x_steps[a] = s->x_box.strides[a] * p->windows.axes[a].step;
    FOR_AXES y_steps[a] = s->y_box.strides[a] * p->windows.axes[a].period;
    i64 count = 0;
    for (i64 i = 0; i < extents[0]; i++) for (i64 j = 0; j < extents[1]; j++)
        for (i64 k = 0; k < extents[2]; k++) for (i64 l = 0; l < extents[3]; l++, count++) {
            s->x_offsets[count] = i * x_steps[0] + j * x_steps[1] + k * x_steps[2] + l * x_steps[3];
            s->y_offsets[count] = i * y_steps[0] + j * y_steps[1] + k * y_steps[2] + l * y_steps[3];
        }
    s->points = count;
}

static void convolve(convolution *p, unit u, workspace *s) {
    const windows *w = &p->windows;
    __builtin_memset(s->bias, 0, sizeof s->bias);
    for (i64 q = 0; p->bias && q < w->bundle; q++)
        __builtin_memcpy(s->bias + q * u.w.outputs, p->bias + u.output, u.w.outputs * sizeof(f32));
    if (!u.is_first_block) copy_box(&s->y_box, &p->y, u.output, u.w.outputs, FILL, 0);
    for (const phase *each = w->phases; each < w->phases + w->phase_count; each++) {
        f32 *y = s->y;
        FOR_AXES y += each->output[a] * s->y_box.strides[a];
        const indirect_matmul product = {
            s->x, p->packed + u.index * unit_floats(p) + each->term * w->width, u.is_first_block ? s->bias : 0, y,
            s->x_offsets, w->offsets + each->term, s->y_offsets, s->points, w->bundle * u.w.outputs, each->terms, w->width};
        if (!multiply_indirectly(product)) REPORT_NOT_FINITE(p);
    }
    copy_box(&s->y_box, &p->y, u.output, u.w.outputs, EMPTY, 0);
}

static void add_to_gradient(const convolution *p, unit u, i64 part, int is_first, workspace *s) {
    static const f32 zeros[MAX_WIDTH];
    const windows *w = &p->windows;
    const i64 point_floats = w->bundle * pixel_stride_of_y(w);
    const i64 most = CEIL_DIVIDE(s->points, CEIL_DIVIDE(s->points, SUMMED_POINTS));
    f32 *sums = p->packed + (part * unit_count(p) + u.index) * unit_floats(p);
    copy_box(&s->y_box, &p->y, u.output, u.w.outputs, FILL, 0);
    for (i64 done = 0; done < s->points; done += most)
        multiply_indirectly((indirect_matmul){s->x, s->y + done * point_floats, is_first && !done ? zeros : 0, sums,
                                              w->offsets, s->x_offsets + done, 0, w->terms, w->bundle * u.w.outputs,
                                              FG_MIN(most, s->points - done), point_floats, w->width});
}

FG_INLINE range piece_of(i64 total, i64 index, i64 pieces) {
    return (range){total * index / pieces, total * (index + 1) / pieces};
}

#define FOR_RANGE(name, within) for (i64 name = (within).low; name < (within).high; name++)

static void run_task(convolution *p, i64 task, workspace *s) {
    range units[KINDS];
    for (int kind = KINDS - 1; kind >= 0; task /= p->cuts[kind--])
        units[kind] = piece_of(p->units[kind], task % p->cuts[kind], p->cuts[kind]);
    const range boxes = piece_of(p->boxes, task, p->parts);
    FOR_RANGE(index, boxes) {
        enter_box(p, index, s);
        FOR_RANGE(group, units[GROUPS]) FOR_RANGE(block, units[BLOCKS]) FOR_RANGE(panel, units[PANELS]) {
            const unit u = unit_at(p, group, block, panel);
            if (panel == units[PANELS].low) copy_box(&s->x_box, &p->x, u.input, u.w.inputs, FILL, u.w.inputs < p->windows.block);
            if (p->job == FILTER_GRADIENT) add_to_gradient(p, u, task, index == boxes.low, s);
            else convolve(p, u, s);
        }
    }
}

static workspace *thread_workspace(void) {
    static __thread char memory[sizeof(workspace) + 63];
    return (workspace *)((u64)(memory + 63) & -64);
}

static void run_tasks(void *shared, int thread, int threads) {
    convolution *p = shared;
    for (i64 task = thread; task < p->tasks; task = threads + __atomic_fetch_add(&p->next_task, 1, __ATOMIC_RELAXED))
        run_task(p, task, thread_workspace());
}

// Packs the filters, or unpacks their gradient.
static void move_filters(void *shared, int thread, int threads) {
    convolution *p = shared;
    const i64 floats = unit_floats(p), panels = p->units[PANELS], blocks = p->units[BLOCKS];
    FOR_RANGE(index, piece_of(unit_count(p), thread, threads)) {
        const unit u = unit_at(p, index / panels / blocks, index / panels % blocks, index % panels);
        f32 *packed = p->packed + index * floats, *staged = thread_workspace()->x;
        if (p->job != FILTER_GRADIENT) pack_filters(&p->windows, u.w, packed, staged);
        else if (!unpack_filters(&p->windows, u.w, packed, staged)) REPORT_NOT_FINITE(p);
    }
}

static void join_parts(void *shared, int thread, int threads) {
    const convolution *p = shared;
    const i64 floats = unit_count(p) * unit_floats(p);
    const range vectors = piece_of(floats / FG_LANES, thread, threads);
    for (i64 part = 1; part < p->parts; part++) FOR_RANGE(at, vectors) {
        f32 *sum = p->packed + at * FG_LANES;
        store_f32(sum, 1, FG_LANES, load_f32(sum, 1, FG_LANES) + load_f32(sum + part * floats, 1, FG_LANES));
    }
}

// Shrinks the boxes until they fit the cache and there are `wanted` of them. Cutting samples apart copies nothing twice.
static void cut_boxes(convolution *p, i64 wanted) {
    const windows *w = &p->windows;
    FOR_AXES p->extents[a] = p->points[a] = CEIL_DIVIDE(p->y.sizes[a], w->axes[a].period);
    for (;;) {
        i64 points = 1, y_floats = pixel_stride_of_y(w), *e = p->extents;
        p->boxes = 1;
        FOR_AXES {
            p->x_box.sizes[a] = (e[a] - 1) * w->axes[a].step + w->axes[a].reach;
            points *= e[a], y_floats *= e[a] * w->axes[a].period, p->boxes *= CEIL_DIVIDE(p->points[a], e[a]);
        }
        lay_out(&p->x_box, w->block % (2 * LINE_FLOATS) ? w->block : w->block + LINE_FLOATS);  // to use all cache sets
        const int fits = p->x_box.floats <= X_FLOATS && y_floats <= Y_FLOATS && points <= MAX_POINTS;
        if (fits && (p->boxes >= wanted || points < 2 * MIN_POINTS)) return;
        const int higher = e[1] > e[2] ? 1 : 2, row = e[LAST] * w->axes[LAST].period;
        const int a = e[0] > 1 ? 0 : e[LAST] > 1 && (e[higher] == 1 || row > 8 * e[higher]) ? LAST : higher;
        e[a] = CEIL_DIVIDE(p->points[a], CEIL_DIVIDE(p->points[a], e[a] * 7 / 8));
    }
}

// Until the threads can share equally. Only the gradient of the filters has no sum over blocks.
static void cut_channels(convolution *p, int threads) {
    p->tasks = p->parts;
    for (int kind = 0; kind < KINDS; p->tasks *= p->cuts[kind++]) {
        const i64 most = kind == BLOCKS && p->job != FILTER_GRADIENT ? 1 : p->units[kind];
        i64 cuts = 1;
        while (cuts < most && p->tasks * cuts < MANY_TASKS * threads && (p->tasks * cuts % threads || most % cuts)) cuts++;
        p->cuts[kind] = cuts;
    }
}

FG_INLINE image image_from(f32 *first, const i64 *sizes, const i64 *strides) {
    return (image){first, {sizes[0], sizes[1], sizes[2], sizes[3]}, {strides[0], strides[1], strides[2], strides[3]},
                   strides[AXES]};
}

// Of y and w, the one that the job computes is null, and `result` stands for it.
int kernel(const fg_runtime *runtime, int threads, const arguments *given) {
    convolution p;
    windows *w = &p.windows;
    p.x = image_from(given->x, given->x_sizes, given->x_strides);
    p.y = image_from(given->y ?: given->result, given->y_sizes, given->y_strides);
    p.w = (filters){{given->w ?: given->result, given->w_strides[1], given->w_strides[2]}, given->taps,
                    given->w_strides[3], given->inputs, given->outputs};
    p.bias = given->bias, p.packed = (f32 *)((u64)((f32 *)given->packed + LINE_FLOATS - 1) & -64);
    p.job = given->job, p.group_stride = given->w_strides[0], p.next_task = p.status = 0;
    __builtin_memcpy(w->axes, given->axes, sizeof w->axes);
    w->is_transposed = p.job == TRANSPOSED, w->outputs = given->outputs;
    w->bundle = given->bundle, w->block = given->block, w->width = given->width;
    p.units[GROUPS] = given->groups;
    p.units[BLOCKS] = CEIL_DIVIDE(p.w.inputs, w->block), p.units[PANELS] = CEIL_DIVIDE(w->outputs, w->width);
    const int is_gradient = p.job == FILTER_GRADIENT;
    cut_boxes(&p, is_gradient ? given->parts : CEIL_DIVIDE(MANY_TASKS * (threads - 1), given->groups * p.units[PANELS]));
    p.parts = is_gradient ? FG_MIN(given->parts, p.boxes) : p.boxes;
    list_phases(w, p.x_box.strides);
    const i64 floats = unit_count(&p) * unit_floats(&p);
    threads = FG_MIN(threads, 1 + p.points[0] * p.points[1] * p.points[2] * p.points[3] * floats / WORK_PER_THREAD);
    const int movers = FG_MIN(FG_MIN(threads, unit_count(&p)), 1 + floats * FG_LANES / WORK_PER_THREAD * 2);
    cut_channels(&p, threads);
    if (!is_gradient) fg_parallel(runtime, movers, move_filters, &p);
    fg_parallel(runtime, threads, run_tasks, &p);
    if (!is_gradient) return p.status;
    if (p.parts > 1) fg_parallel(runtime, FG_MIN(threads, 1 + p.parts * floats * FG_LANES / WORK_PER_THREAD), join_parts, &p);
    fg_parallel(runtime, movers, move_filters, &p);
    return p.status;
}
