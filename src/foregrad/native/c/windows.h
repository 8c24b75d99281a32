// Which inputs and weights each output of a convolution takes. backends/cpu/library/direct_convolution.py has the words.
#pragma once

#include "boxes.h"

#define MAX_TERMS 8192
#define MAX_LINKS 4096
#define MAX_PHASES 64

typedef struct {
    i64 size, stride, padding, dilation;
    i64 period, step;  // the outputs of a point, and the inputs by which the next point lies further
    i64 low, reach;    // the first input that a point reads, and how many follow from there
} axis;

typedef struct {
    i64 output[AXES];  // within a point
    int term, terms;
} phase;

// Where a tap lies in packed filters, for one output of a bundle.
typedef struct {
    int tap, offset;
} link;

typedef struct {
    axis axes[AXES];
    i64 is_transposed, bundle, block, width, outputs;
    int phase_count, terms, link_count;
    phase phases[MAX_PHASES];
    int offsets[MAX_TERMS];  // of each term in a box of inputs
    link links[MAX_LINKS];
} windows;

// The tap between an input and an output of one point, or -1.
FG_INLINE i64 tap_between(const windows *p, int a, i64 input, i64 output) {
    const axis *x = &p->axes[a];
    input += x->low;
    const i64 distance = x->padding + (p->is_transposed ? output - input * x->stride : input - output * x->stride);
    const int is_tap = distance >= 0 && distance % x->dilation == 0 && distance / x->dilation < x->size;
    return is_tap ? distance / x->dilation : -1;
}

// From axis `a` on. The axes before it have led to `offset` in a box and to `outer_tap`.
static void list_terms(windows *p, const i64 *output, const i64 *strides, int a, i64 offset, i64 outer_tap) {
    for (i64 input = 0; input < p->axes[a].reach; input++, offset += strides[a]) {
        const int before = p->link_count;
        for (i64 q = 0; q < (a == LAST ? p->bundle : 1); q++) {
            const i64 along = tap_between(p, a, input, output[a] + q), tap = outer_tap * p->axes[a].size + along;
            if (along < 0) continue;
            if (a < LAST) list_terms(p, output, strides, a + 1, offset, tap);
            else p->links[p->link_count++] = (link){tap, p->terms * p->width + q * p->outputs};
        }
        for (i64 c = 0; a == LAST && p->link_count > before && c < p->block; c++) p->offsets[p->terms++] = offset + c;
    }
}

// `strides` are those of a box of inputs.
static void list_phases(windows *p, const i64 *strides) {
    p->phase_count = p->terms = p->link_count = 0;
    for (;;) {
        phase next = {.term = p->terms};
        i64 left = p->phase_count;
        for (int a = LAST; a >= 0; a--) {
            const i64 phases = a == LAST && p->bundle > 1 ? 1 : p->axes[a].period;
            next.output[a] = left % phases, left /= phases;
        }
        if (left) return;
        list_terms(p, next.output, strides, 0, 0, 0);
        next.terms = p->terms - next.term;
        p->phases[p->phase_count++] = next;
    }
}
