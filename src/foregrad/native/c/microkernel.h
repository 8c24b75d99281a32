// The register tile that matmuls, convolutions and attention share.
// TILE_VECTORS, MULTIPLY_ADD and STEP_ELEMENTS come from the table in backends/cpu/library/instructions.py.
// Where a step along K takes two elements, each f32 of an operand holds the bits of a pair of bfloat16.
#pragma once

typedef struct {
    f32 *first;
    i64 row, column;  // strides
} matrix;

// For any struct with the fields of a matrix.
#define from(x, down, across) \
    ({ __auto_type moved_ = x; moved_.first += (down) * moved_.row + (across) * moved_.column; moved_; })

// A tile's shape is a constant, so only the sums that it uses take registers.
#define MAX_TILE_ROWS 8
#define MAX_TILE_VECTORS 4
typedef vf32 tile_sums[MAX_TILE_ROWS][MAX_TILE_VECTORS];

FG_INLINE void clear_sums(tile_sums sums, const int rows, const int vectors) {
    FG_UNROLLED for (int r = 0; r < rows; r++) FG_UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = splat_f32(0);
}

FG_INLINE vf32 multiply_add(f32 element, vf32 b, vf32 sum) {
    const vf32 a = splat_f32(element);
    MULTIPLY_ADD;
    return sum;
}

// One step along K.
FG_INLINE void add_step(tile_sums sums, const f32 *a, i64 a_row, const f32 *b, const int rows, const int vectors) {
    vf32 across[MAX_TILE_VECTORS];
    FG_UNROLLED for (int v = 0; v < vectors; v++) across[v] = load_f32(b + v * FG_LANES, 1, FG_LANES);
    FG_UNROLLED for (int r = 0; r < rows; r++) {
        const f32 down = a[r * a_row];
        FG_UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = multiply_add(down, across[v], sums[r][v]);
    }
}
