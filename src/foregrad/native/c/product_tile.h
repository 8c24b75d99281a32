// The register tile of a matrix product, and the copies that lay its operands out for it.
#pragma once

#define FG_UNROLLED _Pragma("GCC unroll 16")
#define FG_MIN(a, b) ((a) < (b) ? (a) : (b))
#define FG_CEIL_DIVIDE(a, b) (((a) + (b) - 1) / (b))

#define TILE_ROWS 6
#if FG_AVX512 || FG_NEON  // they have 32 registers
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
#define TILE_COLUMNS (TILE_VECTORS * FG_LANES)
#define LINE_FLOATS 16

typedef struct {
    f32 *first;
    i64 row, column;  // strides
} matrix;

FG_INLINE matrix from(matrix x, i64 row, i64 column) { return x.first += row * x.row + column * x.column, x; }

// Memory that will be needed soon: `runs` of `length` floats, `stride` apart. `done` floats of the first are fetched.
typedef struct {
    const f32 *run;
    i64 done, length, stride, runs;
} upcoming;

FG_INLINE upcoming lines_of(matrix x, i64 rows, i64 columns) {
    if (rows <= 0 || columns <= 0) return (upcoming){0};
    if (x.column == 1) return (upcoming){x.first, 0, columns, x.row, rows};
    return (upcoming){x.first, 0, rows, x.column, x.row == 1 ? columns : 0};
}

FG_INLINE void fetch_line(upcoming *next) {
    if (!next->runs) return;
    __builtin_prefetch(next->run + next->done, 0, 2);
    if ((next->done += LINE_FLOATS) >= next->length) next->done = 0, next->run += next->stride, next->runs--;
}

typedef struct {
    matrix a, b, c, addend;  // only the addend may be absent, and only a's and the addend's columns may be apart
    i64 depth;
    int last_lanes;  // of c. b is padded to whole vectors
    upcoming next_a, next_b;
} tile;

// Fetching a line now and then keeps memory busy without stalling the arithmetic, as a burst would.
#define STEPS_PER_FETCH 16

FG_INLINE void multiply(tile *t, const int rows, const int vectors) {
    vf32 sums[TILE_ROWS][TILE_VECTORS];
    FG_UNROLLED for (int r = 0; r < rows; r++) FG_UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat_f32(0);
    const f32 *a = t->a.first, *b = t->b.first, *c = t->c.first;
    const i64 a_row = t->a.row, a_column = t->a.column, b_row = t->b.row;
    for (i64 left = t->depth, turn = 0; left > 0; left -= STEPS_PER_FETCH, turn++) {
        if (turn < rows) {
            FG_UNROLLED for (int v = 0; v < vectors; v++) __builtin_prefetch(c + turn * t->c.row + v * FG_LANES, 0, 2);
        } else {
            fetch_line(&t->next_a), fetch_line(&t->next_b);
        }
        for (i64 step = FG_MIN(left, STEPS_PER_FETCH); step; step--, a += a_column, b += b_row) {
            vf32 across[TILE_VECTORS];
            FG_UNROLLED for (int v = 0; v < vectors; v++) across[v] = load_f32(b + v * FG_LANES, 1, FG_LANES);
            FG_UNROLLED for (int r = 0; r < rows; r++) {
                const vf32 down = splat_f32(a[r * a_row]);
                FG_UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = fma_f32(down, across[v], sums[r][v]);
            }
        }
    }
    const matrix addend = t->addend, result = t->c;
    const int last_lanes = t->last_lanes;
    FG_UNROLLED for (int r = 0; r < rows; r++) FG_UNROLLED for (int v = 0; v < vectors; v++) {
        const int lanes = v == vectors - 1 ? last_lanes : FG_LANES;
        if (addend.first) sums[r][v] += load_f32(addend.first + r * addend.row + v * FG_LANES, 1, lanes);
        store_f32(result.first + r * result.row + v * FG_LANES, 1, lanes, sums[r][v]);
    }
}

// Few shapes, since each takes time to build. Other heights are made up of these.
#define FG_TILE(rows, vectors) FG_OUTLINE void multiply_##rows##_##vectors(tile *t) { multiply(t, rows, vectors); }
#if TILE_VECTORS == 4
#define FG_TILES(rows) FG_TILE(rows, 1) FG_TILE(rows, 2) FG_TILE(rows, 3) FG_TILE(rows, 4)
#define FG_TILE_NAMES(rows) {multiply_##rows##_1, multiply_##rows##_2, multiply_##rows##_3, multiply_##rows##_4}
#else
#define FG_TILES(rows) FG_TILE(rows, 1) FG_TILE(rows, 2)
#define FG_TILE_NAMES(rows) {multiply_##rows##_1, multiply_##rows##_2}
#endif
FG_TILES(1) FG_TILES(4) FG_TILES(6)
static void (*const tiles[TILE_ROWS + 1][TILE_VECTORS])(tile *) = {
    [1] = FG_TILE_NAMES(1), [4] = FG_TILE_NAMES(4), [6] = FG_TILE_NAMES(6)};

FG_INLINE int tile_height(i64 rows) { return rows >= 6 && rows != 8 ? 6 : rows >= 4 ? 4 : 1; }

#define FG_ZIP(lane, start) (start + lane / 2 + lane % 2 * FG_LANES)
#ifdef __clang__
#define FG_ZIPPED(a, b, start) __builtin_shufflevector(a, b, FG_FOR_LANES32(FG_ZIP, start))
#else
#define FG_ZIPPED(a, b, start) __builtin_shuffle(a, b, (vi32){FG_FOR_LANES32(FG_ZIP, start)})
#endif

FG_INLINE void transpose_square(const f32 *source, i64 stride, f32 *target) {
    vf32 rows[FG_LANES], zipped[FG_LANES];
    FG_UNROLLED for (int i = 0; i < FG_LANES; i++) rows[i] = load_f32(source + i * stride, 1, FG_LANES);
    FG_UNROLLED for (int round = 1; round < FG_LANES; round *= 2) {
        FG_UNROLLED for (int i = 0; i < FG_LANES / 2; i++) {
            zipped[2 * i] = FG_ZIPPED(rows[i], rows[i + FG_LANES / 2], 0);
            zipped[2 * i + 1] = FG_ZIPPED(rows[i], rows[i + FG_LANES / 2], FG_LANES / 2);
        }
        FG_UNROLLED for (int i = 0; i < FG_LANES; i++) rows[i] = zipped[i];
    }
    FG_UNROLLED for (int i = 0; i < FG_LANES; i++) store_f32(target + i * TILE_COLUMNS, 1, FG_LANES, rows[i]);
}

// The column stride leads only to the first column of a panel.
FG_INLINE matrix panels_at(f32 *first, i64 rows) { return (matrix){first, TILE_COLUMNS, rows}; }

// Cuts x into panels of TILE_COLUMNS, each stored row by row and padded to whole vectors.
FG_OUTLINE void pack(matrix x, i64 rows, i64 columns, f32 *panels) {
    if (x.column == 1) {
        const i64 whole = columns / TILE_COLUMNS * TILE_COLUMNS;
        for (i64 row = 0; row < rows; row++) {
            const f32 *source = x.first + row * x.row;
            f32 *target = panels + row * TILE_COLUMNS;
            for (i64 start = 0; start < whole; start += TILE_COLUMNS)
                FG_UNROLLED for (int at = 0; at < TILE_COLUMNS; at += FG_LANES)
                    store_f32(target + start * rows + at, 1, FG_LANES, load_f32(source + start + at, 1, FG_LANES));
            for (i64 at = 0; at < columns - whole; at += FG_LANES) {
                const vf32 lanes = load_f32(source + whole + at, 1, FG_MIN(FG_LANES, columns - whole - at));
                store_f32(target + whole * rows + at, 1, FG_LANES, lanes);
            }
        }
        return;
    }
    for (i64 column = 0; column < columns; column += FG_LANES) {
        f32 *target = panels + column / TILE_COLUMNS * TILE_COLUMNS * rows + column % TILE_COLUMNS;
        const int lanes = FG_MIN(FG_LANES, columns - column);
        i64 row = 0;
        for (; x.row == 1 && lanes == FG_LANES && row + FG_LANES <= rows; row += FG_LANES)
            transpose_square(from(x, row, column).first, x.column, target + row * TILE_COLUMNS);
        for (; row < rows; row++)
            for (int lane = 0; lane < FG_LANES; lane++)
                target[row * TILE_COLUMNS + lane] = lane < lanes ? *from(x, row, column + lane).first : 0;
    }
}

#define SLOT 8                             // floats for one step of one tile
#define SLOTS(depth) (((depth) + 2) * SLOT)  // for a whole tile, with a line more to spread tiles over the cache

// Copies rows of a transposed matrix, so that the steps of each tile's depth follow each other.
FG_OUTLINE void pack_transposed(matrix x, i64 rows, i64 depth, f32 *slots) {
    for (i64 step = 0; step < depth; step++) {
        const f32 *source = x.first + step * x.column;
        f32 *target = slots + step * SLOT;
        i64 row = 0;
        for (; row + SLOT <= rows; row += TILE_ROWS, target += SLOTS(depth))
            __builtin_memcpy(target, source + row, SLOT * sizeof(f32));
        for (; row + TILE_ROWS <= rows; row += TILE_ROWS, target += SLOTS(depth))
            __builtin_memcpy(target, source + row, TILE_ROWS * sizeof(f32));
        for (; row < rows; row++) *target++ = source[row];
    }
}
