// Combines the totals of the threads that share a row. The order is fixed, so results repeat from run to run.
#pragma once

#define FG_COMBINER(name) \
    struct by_##name { template <class T> FG_INLINE T operator()(T a, T b) const { return fg::name(a, b); } };
FG_COMBINER(add)
FG_COMBINER(mul)
FG_COMBINER(maximum)
FG_COMBINER(minimum)

template <class T> struct moments { T count, mean, deviations; };

// By a count, which is small enough for the quick division to be good to two units in the last place.
FG_INLINE f32 per(f32 x, f32 count) { return __fdividef(x, count); }
FG_INLINE f64 per(f64 x, f64 count) { return x / count; }

struct by_moments {
    // Welford's update.
    template <class T> FG_INLINE moments<T> operator()(moments<T> a, T x) const {
        const T count = a.count + 1, step = x - a.mean, mean = a.mean + per(step, count);
        return {count, mean, a.deviations + step * (x - mean)};
    }
    // That of Chan, Golub and LeVeque.
    template <class T> FG_INLINE moments<T> operator()(moments<T> a, moments<T> b) const {
        if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
        const T count = a.count + b.count, step = b.mean - a.mean, shift = step * per(b.count, count);
        return {count, a.mean + shift, a.deviations + b.deviations + step * shift * a.count};
    }
};

template <class T> FG_INLINE T exchanged(T x, int distance) { return __shfl_xor_sync(0xffffffff, x, distance); }
FG_INLINE bool exchanged(bool x, int distance) { return exchanged(i32(x), distance); }
template <class T> FG_INLINE moments<T> exchanged(moments<T> x, int distance) {
    return {exchanged(x.count, distance), exchanged(x.mean, distance), exchanged(x.deviations, distance)};
}

// Gives each of `Sharers` threads, whose numbers are `Apart`, the total of all. Every thread of the block must call it.
template <class By, int Sharers, int Apart, class T, int N> FG_INLINE void combine(pack<T, N> &total, u64 *shared) {
    constexpr int width = Sharers * Apart, warps = width / 32;
    _Pragma("unroll") for (int distance = Apart; distance < (width < 32 ? width : 32); distance *= 2)
        FG_FOR(l, N) total[l] = By()(total[l], exchanged(total[l], distance));
    if constexpr (warps > 1) {
        const u32 warp = threadIdx.x / 32, column = threadIdx.x % Apart, first = warp / warps * warps;
        T(*slots)[N][Apart] = (T(*)[N][Apart])shared;
        __syncthreads();  // an earlier call may still be reading
        if (threadIdx.x % 32 < Apart) FG_FOR(l, N) slots[warp][l][column] = total[l];
        __syncthreads();
        FG_FOR(l, N) total[l] = slots[first][l][column];
        for (int other = 1; other < warps; other++)
            FG_FOR(l, N) total[l] = By()(total[l], slots[first + other][l][column]);
    }
}
