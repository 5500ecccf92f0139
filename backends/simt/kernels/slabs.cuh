// Makes a few tokens ready for a streamed product. Every block of the product needs all of them, so converting them
// once saves more than the extra wait costs, and halves what the blocks read.
#pragma once

#include "tile.cuh"
#include "turn.cuh"

constexpr u32 SLAB_COLUMNS = SLAB * CHUNK;

// One token's row of the input, and of the factor.
struct Row {
    // With no factor, its address is 0.
    u64 x, factor;
    u32 quads;

    DEVICE Row(u64 x, u64 factor, u32 depth) : x(x), factor(factor), quads(depth / 4) {}

    DEVICE Row(const Input &input, u64 row, u32 depth)
        : Row(locate(input.x, row * depth), input.factor.rank ? locate(input.factor, row * depth) : 0, depth) {}

    // A norm's weights were last read a token ago, and are no longer in the cache.
    DEVICE void prefetch_factors() const {
        if (factor && 8 * threadIdx.x < quads) prefetch(factor + 128 * threadIdx.x);
    }
};

// A lane's eight neighbouring values of one slab of a row.
struct Eight {
    Quad values[2], factors[2];

    DEVICE void fetch_values(const Row &row, u32 slab) {
        EACH(n, 2) {
            const u32 quad = slab * SLAB_COLUMNS / 4 + 2 * lane() + n;
            values[n] = quad < row.quads ? global<Quad>(row.x)[quad] : Quad{};
        }
    }

    DEVICE void fetch_factors(const Row &row, u32 slab) {
        EACH(n, 2) {
            const u32 quad = slab * SLAB_COLUMNS / 4 + 2 * lane() + n;
            factors[n] = row.factor && quad < row.quads ? global<Quad>(row.factor)[quad] : Quad{{1, 1, 1, 1}};
        }
    }

    DEVICE void fetch(const Row &row, u32 slab) { fetch_values(row, slab), fetch_factors(row, slab); }

    // Gives the values times their factors as pairs, and the scale that restores them. Adds up their own squares.
    DEVICE f32 convert(u32 (&pairs)[4], f32 &squares) {
        f32 peak = 0.0f;
        EACH(n, 2)
            EACH(i, 4) {
                squares += values[n][i] * values[n][i];
                peak = fmaxf(peak, fabsf(values[n][i] *= factors[n][i]));
            }
        const Scaling scaling(__uint_as_float(greatest_of_lanes(__float_as_uint(peak))));
        EACH(pair, 4) {
            const f32 *two = &values[pair / 2][pair % 2 * 2];
            pairs[pair] = to_pair(two[0] * scaling.up, two[1] * scaling.up);
        }
        return scaling.down;
    }
};

struct Slab {
    // For every two steps, each lane's `b`.
    uint4 steps[2 * SLAB][LANES];
    // For each token, the scale and the sum of squares. Half of them only fill the line.
    float2 sums[16];
};
static_assert(sizeof(Slab) == SLAB_BYTES);

// Each warp takes one row, and every so many of its slabs.
DEVICE void make_slabs(const Turn<SlabsArgs> &job) {
    constexpr u32 AT_ONCE = 4;
    const SlabsArgs &args = job.args;
    const u32 index = job.block * STREAM_WARPS + warp(), own_row = least(index / args.sharers, args.rows - 1);
    const u32 group = own_row / args.tokens, token = own_row - group * args.tokens;
    const u32 count = divide_up(args.depth, SLAB_COLUMNS), start = index - own_row * args.sharers;
    const Row row(args.input, own_row, args.depth);
    Slab *slabs = global<Slab>(args.slabs) + u64(group) * count;
    row.prefetch_factors();
    job.wait();
#pragma unroll 1
    for (u32 first = start; start < args.sharers && first < count; first += AT_ONCE * args.sharers) {
        Eight own[AT_ONCE];
        EACH(n, AT_ONCE) own[n].fetch(row, first + n * args.sharers);
        EACH(n, AT_ONCE) {
            const u32 slab = first + n * args.sharers;
            if (slab >= count) break;
            u32 pairs[4];
            f32 squares = 0.0f;
            const f32 scale = own[n].convert(pairs, squares);
            slabs[slab].steps[lane() / 8 * 2 + lane() % 2][4 * token + lane() % 8 / 2] = {pairs[0], pairs[1], pairs[2],
                                                                                          pairs[3]};
            if (args.input.is_normalised) squares = across_lanes(squares, Sum{});
            if (lane() == 0) slabs[slab].sums[token] = {scale, squares};
        }
    }
}
