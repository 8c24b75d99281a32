// Transposes of 32-bit elements, a square of registers at a time.
#pragma once

#define FG_ZIP(lane, start) (start + lane / 2 + lane % 2 * FG_LANES32)
#define FG_ZIPPED(a, b, start) FG_SHUFFLED(a, b, FG_ZIP, start)

FG_INLINE void transpose_vectors(vf32 *vectors) {
    FG_UNROLLED for (int round = 1; round < FG_LANES32; round *= 2) {
        vf32 zipped[FG_LANES32];
        FG_UNROLLED for (int i = 0; i < FG_LANES32 / 2; i++) {
            zipped[2 * i] = FG_ZIPPED(vectors[i], vectors[i + FG_LANES32 / 2], 0);
            zipped[2 * i + 1] = FG_ZIPPED(vectors[i], vectors[i + FG_LANES32 / 2], FG_LANES32 / 2);
        }
        FG_UNROLLED for (int i = 0; i < FG_LANES32; i++) vectors[i] = zipped[i];
    }
}

// The sizes are the source's. A last square overlaps the one before it, so that none is partial.
FG_OUTLINE void fg_transpose(void *target, i64 target_stride, const void *source, i64 stride, i64 rows, i64 columns) {
    const u32 *given = source;
    u32 *made = target;
    if (FG_MIN(rows, columns) < FG_LANES32) {
        for (i64 row = 0; row < rows; row++) for (i64 column = 0; column < columns; column++)
            made[column * target_stride + row] = given[row * stride + column];
        return;
    }
    // The short side goes round first, so that a line which lies far from the others is visited once.
    const int is_tall = rows > columns;
    for (i64 along = 0; along < (is_tall ? rows : columns); along += FG_LANES32)
        for (i64 across = 0; across < (is_tall ? columns : rows); across += FG_LANES32) {
            const i64 row = FG_MIN(is_tall ? along : across, rows - FG_LANES32);
            const i64 column = FG_MIN(is_tall ? across : along, columns - FG_LANES32);
            vf32 vectors[FG_LANES32];
            FG_UNROLLED for (int i = 0; i < FG_LANES32; i++)
                vectors[i] = (vf32) * (const vbits_unaligned *)(given + (row + i) * stride + column);
            transpose_vectors(vectors);
            FG_UNROLLED for (int i = 0; i < FG_LANES32; i++)
                *(vbits_unaligned *)(made + (column + i) * target_stride + row) = (vbits)vectors[i];
        }
}
