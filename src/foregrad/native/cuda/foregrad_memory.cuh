// Loads and stores. A type narrower than 32 bits exists only in memory, and is widened in registers.
#pragma once

struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// Not all lanes are valid at the end of an axis. `left` elements remain, and lanes are `gap` apart.
template <int N> FG_INLINE int lanes_left(idx left, u32 gap) {
    return left >= N * gap ? N : (u32(left) + gap - 1) / gap;
}

template <class T, int N> struct pack {
    T lane[N];
    FG_INLINE T &operator[](int l) { return lane[l]; }
    FG_INLINE const T &operator[](int l) const { return lane[l]; }
};

template <int N, class T> FG_INLINE pack<T, N> filled(T value) {
    pack<T, N> result;
    FG_FOR(l, N) result[l] = value;
    return result;
}

FG_INLINE f32 from_bits(u32 bits) { return __uint_as_float(bits); }

template <class T> FG_INLINE T widen(T x) { return x; }
FG_INLINE i32 widen(u8 x) { return x; }
FG_INLINE i32 widen(i8 x) { return x; }
FG_INLINE i32 widen(i16 x) { return x; }
FG_INLINE f32 widen(bf16 x) { return from_bits(u32(x.bits) << 16); }

#ifdef __CUDA_ARCH__
FG_INLINE f32 from_half(u16 bits) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
FG_INLINE u16 to_half(f32 x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#endif
FG_INLINE f32 widen(f16 x) { return from_half(x.bits); }

// The nearest value of the narrow type T, still in its wide one.
template <class T, class Wide> FG_INLINE Wide rounded(Wide x) { return T(x); }
template <> FG_INLINE f32 rounded<f16>(f32 x) { return from_half(to_half(x)); }
template <> FG_INLINE f32 rounded<bf16>(f32 x) {
    u32 bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));  // the high half, above a zero
    return from_bits(bits);
#else
    return from_bits(x != x ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
#endif
}

// What is stored has been rounded already.
template <class T, class Wide> FG_INLINE void put(T *place, Wide x) { *place = x; }
FG_INLINE void put(f16 *place, f32 x) { place->bits = to_half(x); }
FG_INLINE void put(bf16 *place, f32 x) { place->bits = __float_as_uint(x) >> 16; }

template <class T> FG_INLINE void accumulate(T *place, T x) { atomicAdd(place, x); }
FG_INLINE void accumulate(i64 *place, i64 x) { atomicAdd((u64 *)place, u64(x)); }

template <int N, class T> FG_INLINE auto load(const T *first, idx stride, int n) {
    pack<decltype(widen(*first)), N> lanes = {};
    FG_FOR(l, N) if (l < n) lanes[l] = widen(first[l * stride]);
    return lanes;
}

template <class T, class Wide, int N> FG_INLINE void store(T *first, idx stride, int n, const pack<Wide, N> &lanes) {
    FG_FOR(l, N) if (l < n) put(first + l * stride, lanes[l]);
}

// Whole words, since the compiler splits up a move of narrower elements.
template <int Bytes> struct alignas(Bytes < 16 ? Bytes : 16) words { u32 word[Bytes / 4]; };
template <> struct words<2> { u16 word; };
template <> struct words<1> { u8 word; };

#ifdef FG_MISALIGNED
#define FG_CAN_PACK(n) false
#else
#define FG_CAN_PACK(n) (n == N)
#endif

template <int N, class T> FG_INLINE auto load_packed(const T *first, int n) {
    if (!FG_CAN_PACK(n)) return load<N>(first, 1, n);
    union { words<sizeof(T) * N> raw; T element[N]; } copy = {*(const decltype(copy.raw) *)first};
    return load<N>(copy.element, 1, N);
}

template <class T, class Wide, int N> FG_INLINE void store_packed(T *first, int n, const pack<Wide, N> &lanes) {
    if (!FG_CAN_PACK(n)) return store(first, 1, n, lanes);
    union { words<sizeof(T) * N> raw; T element[N]; } copy;
    store(copy.element, 1, N, lanes);
    *(decltype(copy.raw) *)first = copy.raw;
}

// A program never waits for the GPU, so a bad index ends as it does in eager: in a device-side assertion.
FG_INLINE void require(bool ok, const char *message) {
    if (!ok) __assertfail(message, "a foregrad kernel", 0, "", 1);
}
