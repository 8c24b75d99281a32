// The one argument of a launch that runs several kernels. backends/cuda/batches.py has its layout.
#pragma once

template <int Slots> struct batch {
    u64 slots[Slots];

    // The header of the member that this block belongs to.
    FG_INLINE u64 member(u32 block) const {
        u32 low = 1, high = u32(slots[0]);
        while (low < high) {
            const u32 middle = (low + high + 1) / 2;
            if (u32(slots[middle]) <= block) low = middle;
            else high = middle - 1;
        }
        return slots[low];
    }

    FG_INLINE f64 real(u32 slot) const { return __longlong_as_double(slots[slot]); }
};
