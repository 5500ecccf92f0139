// A warp's product of one panel with up to eight tokens that it holds in registers.
#pragma once

#include "tile.cuh"

// One slab of the input as the `b` of 16 steps.
using Steps = u32[SLAB][4][2];

DEVICE void set_two_steps(Steps &b, u32 index, const uint4 &words) {
    u32(*own)[2] = b[index / 2] + index % 2 * 2;
    own[0][0] = words.x, own[0][1] = words.y, own[1][0] = words.z, own[1][1] = words.w;
}

// Adds the chunks of one stage of a ring, those from `first` up to `end`, to sums that were zero at the slab's start.
template <class F> DEVICE void multiply_stage(f32 (&sums)[4], const Steps &b, const u8 *tiles, u32 first, u32 end) {
    using T = Tile<F>;
    // Two chains of sums, since each step waits for the one before it.
    f32 odd[4] = {};
    const auto add_chunk = [&](const u32(&a)[4][4], u32 chunk) {
        EACH(step, 4) mma(step % 2 ? odd : sums, a[step], b[chunk][step][0], b[chunk][step][1]);
    };
    u32 a[4][4];
    if constexpr (T::CHUNKS == SLAB && !F::HAS_OWN_SCALE) {
        const typename T::Normalised tile(tiles);
        EACH(chunk, SLAB) tile.unpack(a, tiles, chunk), add_chunk(a, chunk);
        EACH(i, 4) sums[i] = (sums[i] + odd[i]) * tile.rest[i / 2];
    } else {
        EACH(within, T::SPAN) {
            if (within > 0 && first + within >= end) break;
            T::unpack(a, tiles, within), add_chunk(a, first + within);
        }
        EACH(i, 4) sums[i] += odd[i];
    }
}
