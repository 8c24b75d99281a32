// Loads and stores of the first `n` lanes, `stride` elements apart. Nothing beyond the last one is touched,
// and nothing between them is written.
#pragma once

// Put together in a register, since a processor stalls on a wide read of memory that narrow stores have just filled.
#define FG_GATHERED(lane, p) (lane < FG_LANES && lane < n ? ((const i32 *)p)[lane * stride] : 0)

// Every other element, from two loads that end with the last of them.
#define FG_ALTERNATE(lane, unused) (2 * lane + (lane >= FG_LANES32 / 2))
FG_INLINE vbits fg_load_alternate(const void *p) {
    const vbits low = *(const vbits_unaligned *)p, high = *(const vbits_unaligned *)((const u32 *)p + FG_LANES32 - 1);
    return FG_SHUFFLED(low, high, FG_ALTERNATE, 0);
}

// Elements of one size, packed in a register. The stride is nearly always a constant, which leaves one branch.
#define FG_PACKED(bits, lanes) \
    typedef u##bits fg_packed_##bits FG_REGISTER; \
    FG_INLINE vbits fg_load_##bits(const u##bits *p, i64 stride, int n) { \
        if (stride == 0 || FG_KNOWN(n == 1)) return (vbits)((fg_packed_##bits){0} + *p); \
        if (stride == 1 && (FG_MOVES_PART(bits) || FG_LIKELY(n == lanes))) return fg_load_contiguous_##bits(p, n); \
        if (bits == 32 && FG_PAIRED && FG_KNOWN(stride == 2) && FG_LIKELY(n == lanes)) return fg_load_alternate(p); \
        if (bits == 32) return (vbits){FG_FOR_LANES32(FG_GATHERED, p)}; \
        union { vbits packed; u##bits elements[FG_BYTES * 8 / bits]; } buffer = {{0}}; \
        for (int i = 0; i < n; i++) buffer.elements[i] = p[i * stride]; \
        return buffer.packed; \
    } \
    FG_INLINE void fg_store_##bits(u##bits *p, i64 stride, int n, vbits value) { \
        if (FG_KNOWN(n == 1)) { \
            *p = ((fg_packed_##bits)value)[0]; \
        } else if (stride == 1 && (FG_MOVES_PART(bits) || FG_LIKELY(n == lanes))) { \
            fg_store_contiguous_##bits(p, n, value); \
        } else if (bits == 32 && __builtin_constant_p(n)) { \
            FG_UNROLLED for (int i = 0; i < lanes; i++) if (i < n) p[i * stride] = value[i]; \
        } else { \
            union { vbits packed; u##bits elements[FG_BYTES * 8 / bits]; } buffer = {value}; \
            for (int i = 0; i < n; i++) p[i * stride] = buffer.elements[i]; \
        } \
    }
FG_PACKED(8, FG_LANES)
FG_PACKED(16, FG_LANES)
FG_PACKED(32, FG_LANES)
FG_PACKED(64, FG_LANES64)

// `unpacked` is an expression of `packed`, and `repacked` one of `value`.
#define FG_MEMORY32(S, Vector, bits, unpacked, repacked) \
    FG_INLINE Vector load_##S(const void *p, i64 stride, int n) { \
        vbits packed = fg_load_##bits(p, stride, n); \
        return unpacked; \
    } \
    FG_INLINE void store_##S(void *p, i64 stride, int n, Vector value) { fg_store_##bits(p, stride, n, repacked); }
FG_MEMORY32(bool, vbool, 8, cast_i32_bool(fg_unpack_u8(packed)), fg_pack_8(cast_bool_i32(value)))
FG_MEMORY32(u8, vi32, 8, fg_unpack_u8(packed), fg_pack_8(value))
FG_MEMORY32(i8, vi32, 8, fg_unpack_i8(packed), fg_pack_8(value))
FG_MEMORY32(i16, vi32, 16, fg_unpack_i16(packed), fg_pack_16(value))
FG_MEMORY32(f16, vf32, 16, fg_unpack_f16(packed), fg_pack_f16(value))
FG_MEMORY32(bf16, vf32, 16, (vf32)(fg_unpack_i16(packed) << 16), fg_pack_16(fg_round_bf16(value) >> 16))
FG_MEMORY32(i32, vi32, 32, packed, value)
FG_MEMORY32(f32, vf32, 32, (vf32)packed, (vbits)value)

#if FG_PAIRED
#define FG_MEMORY64(T) \
    FG_INLINE v##T load_##T(const void *p, i64 stride, int n) { \
        const u64 *low = p, *high = low + FG_LANES64 * stride; \
        if (FG_UNLIKELY(n <= FG_LANES64)) { \
            v##T##r only = (v##T##r)fg_load_64(low, stride, n); \
            return (v##T){only, only}; \
        } \
        return (v##T){(v##T##r)fg_load_64(low, stride, FG_LANES64), \
                      (v##T##r)fg_load_64(high, stride, n - FG_LANES64)}; \
    } \
    FG_INLINE void store_##T(void *p, i64 stride, int n, v##T value) { \
        u64 *low = p, *high = low + FG_LANES64 * stride; \
        if (FG_UNLIKELY(n <= FG_LANES64)) { \
            fg_store_64(low, stride, n, (vbits)value.low); \
        } else { \
            fg_store_64(low, stride, FG_LANES64, (vbits)value.low); \
            fg_store_64(high, stride, n - FG_LANES64, (vbits)value.high); \
        } \
    }
#else
#define FG_MEMORY64(T) \
    FG_INLINE v##T load_##T(const void *p, i64 stride, int n) { return (v##T){(v##T##r)fg_load_64(p, stride, n)}; } \
    FG_INLINE void store_##T(void *p, i64 stride, int n, v##T value) { fg_store_64(p, stride, n, (vbits)value.low); }
#endif
FG_MEMORY64(i64)
FG_MEMORY64(f64)
