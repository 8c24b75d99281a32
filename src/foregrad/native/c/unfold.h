// Copies each output pixel's window to one row of terms, in the order of a channels-last filter. That makes a
// convolution a matmul.
#pragma once

#include "image_tile.h"

#define MAX_TERMS 1024  // that are unfolded together

typedef struct {
    i64 size, stride, padding, dilation;
} axis;

typedef struct {
    image x, y;
    i64 samples;
    axis down, across;
} geometry;

FG_INLINE i64 terms_of(const geometry *g) { return g->down.size * g->across.size * g->x.channels; }

FG_INLINE i64 pixels_of(const geometry *g) { return g->samples * g->y.height * g->y.width; }

FG_INLINE place pixel_at(const image *y, i64 index) {
    return (place){index / y->width / y->height, index / y->width % y->height, index % y->width};
}

FG_INLINE void advance(const image *y, place *at) {
    if (++at->column < y->width) return;
    at->column = 0;
    if (++at->row == y->height) at->row = 0, at->sample++;
}

FG_INLINE place corner_of(const geometry *g, place at) {
    at.row = at.row * g->down.stride - g->down.padding, at.column = at.column * g->across.stride - g->across.padding;
    return at;
}

// Up to a vector of terms that lie together in both the image and the row.
typedef struct {
    i64 source;
    int down, across, target, lanes;
} piece;

// Away from the edges, a piece may span several taps.
typedef struct {
    piece edge[MAX_TERMS], inner[MAX_TERMS];
    int edges, inners;
} unfolding;

// Each PANEL of the terms goes `spacing` after the last.
FG_OUTLINE void plan_unfolding(unfolding *plan, const geometry *g, i64 first, i64 terms, i64 spacing) {
    plan->edges = plan->inners = 0;
    for (i64 i = 0, lanes; i < terms; i += lanes) {
        const i64 tap = (first + i) / g->x.channels, channel = (first + i) % g->x.channels;
        const i64 down = tap / g->across.size * g->down.dilation, across = tap % g->across.size * g->across.dilation;
        lanes = FG_MIN(FG_MIN(FG_LANES - i % FG_LANES, terms - i), g->x.channels - channel);
        const piece next = {down * g->x.row + across * g->x.column + channel, down, across,
                            i / PANEL * spacing + i % PANEL, lanes};
        piece *last = plan->inner + plan->inners - 1;
        plan->edge[plan->edges++] = next;
        if (i % FG_LANES && last->source + last->lanes == next.source) last->lanes += lanes;
        else plan->inner[plan->inners++] = next;
    }
}

FG_INLINE int is_inner(const geometry *g, place corner) {
    return pixel(&g->x, corner, 0, 0) &&
           pixel(&g->x, corner, (g->down.size - 1) * g->down.dilation, (g->across.size - 1) * g->across.dilation);
}

FG_OUTLINE void unfold(const unfolding *plan, const geometry *g, i64 first, i64 count, f32 *rows, i64 stride) {
    const image x = g->x;
    for (place at = pixel_at(&g->y, first); count; count--, rows += stride, advance(&g->y, &at)) {
        const place corner = corner_of(g, at);
        const f32 *source = x.first + corner.sample * x.sample + corner.row * x.row + corner.column * x.column;
        if (is_inner(g, corner)) {
            for (const piece *each = plan->inner, *end = each + plan->inners; each < end; each++)
                store_f32(rows + each->target, 1, each->lanes, load_f32(source + each->source, 1, each->lanes));
            continue;
        }
        for (const piece *each = plan->edge, *end = each + plan->edges; each < end; each++) {
            const int is_inside = pixel(&x, corner, each->down, each->across) != 0;
            const vf32 terms = is_inside ? load_f32(source + each->source, 1, each->lanes) : splat_f32(0);
            store_f32(rows + each->target, 1, each->lanes, terms);
        }
    }
}

// Windows of few channels overlap so much that the processor's own prefetching is enough.
FG_OUTLINE void wish_windows(wishes *list, const unfolding *plan, const geometry *g, i64 first, i64 count) {
    if (g->x.channels < LINE_FLOATS) return;
    for (place at = pixel_at(&g->y, first); count > 0; count--, advance(&g->y, &at)) {
        const place corner = corner_of(g, at);
        if (!is_inner(g, corner)) continue;
        const f32 *source = pixel(&g->x, corner, 0, 0);
        for (int i = 0; i < plan->inners; i += LINE_FLOATS / FG_LANES) wish(list, source + plan->inner[i].source, 1);
    }
}

FG_OUTLINE void wish_pixels(wishes *list, const image *y, i64 first, i64 count, i64 channel, i64 channels) {
    for (place at = pixel_at(y, first); count > 0; count--, advance(y, &at))
        wish(list, pixel(y, at, 0, 0) + channel, channels);
}
