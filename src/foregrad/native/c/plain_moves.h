// Contiguous moves for 16-byte registers without masked moves: all the lanes, or none.
#pragma once

#define FG_MOVES_PART(bits) 0
#define FG_CONTIGUOUS(bits, lanes) \
    FG_INLINE vbits fg_load_contiguous_##bits(const void *p, int n) { \
        if (lanes * bits == 128) return *(const vbits_unaligned *)p; \
        i64 low = 0; \
        __builtin_memcpy(&low, p, lanes * bits < 64 ? lanes * bits / 8 : 8); \
        return (vbits)(vi64r){low}; \
    } \
    FG_INLINE void fg_store_contiguous_##bits(void *p, int n, vbits value) { \
        __builtin_memcpy(p, &value, lanes * bits / 8); \
    }
FG_CONTIGUOUS(8, FG_LANES)
FG_CONTIGUOUS(16, FG_LANES)
FG_CONTIGUOUS(32, FG_LANES)
FG_CONTIGUOUS(64, FG_LANES64)
