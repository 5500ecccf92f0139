// How a block of flash attention finds the keys that it needs, and brings them and its queries into shared memory.
//
// There, a matrix is cut into strips of 64 columns of f16. A row of a strip is a line, whose 16-byte units are swizzled
// so that the lanes of a read meet different banks. Hopper's warp-group products read that layout themselves.
#pragma once

#include "attention.cuh"

constexpr u32 STRIP = 64, LINE = 2 * STRIP, LINE_UNITS = LINE / 16;

DEVICE u32 unit_at(u32 row, u32 unit) { return row * LINE + 16 * (unit ^ row % 8); }

// What a block's queries see together.
struct Sight {
    // Some query sees keys from `first` up to `reach`, but none those of the hole.
    u32 first, reach, hole, hole_end;
    // Every query sees these two runs, with no bias.
    u32 solid[2][2];
    // Whether a key between the first and the reach may be seen by none.
    u32 has_gaps;

    // A whole warp calls this.
    DEVICE void survey(const Query *queries, u32 count) {
        // Both the greatest of each bound and, by its complement, the least.
        u32 most[4] = {}, fewest[4] = {}, kind = 0;
        for (u32 row = lane(); row < count; row += LANES) {
            const Span &span = queries[row].span;
            const u32 bounds[4] = {span.first, span.first_end, span.second, span.reach};
            EACH(i, 4) most[i] = greatest(most[i], bounds[i]), fewest[i] = greatest(fewest[i], ~bounds[i]);
            kind = greatest(kind, span.is_biased ? 2 : u32(span.second != span.first));
        }
        EACH(i, 4) most[i] = greatest_of_lanes(most[i]), fewest[i] = ~greatest_of_lanes(fewest[i]);
        kind = greatest_of_lanes(kind);
        if (lane() > 0) return;
        reach = most[3], first = least(fewest[0], most[3]), hole = most[1], hole_end = least(fewest[2], most[3]);
        EACH(run, 2) solid[run][0] = most[2 * run], solid[run][1] = kind == 2 ? 0 : fewest[2 * run + 1];
        has_gaps = kind > 0 || most[0] > fewest[3];
    }

    DEVICE bool is_solid(u32 start, u32 end) const {
        return (start >= solid[0][0] && end <= solid[0][1]) || (start >= solid[1][0] && end <= solid[1][1]);
    }
};

// The start of a block's shared memory. Its queries' descriptions follow.
struct Desk {
    // Each warp's peaks or totals, for the others that share its rows.
    f32 exchange[8][16];
    // For each key of a tile, the end of the last tile in which a query saw it.
    u32 seen[64];
    // Where the head's keys and values start, and its list of pages.
    u64 starts[2], pages;
    Sight sight;
    u32 unused;
};
static_assert(sizeof(Desk) == DESK_BYTES);

// Starts to copy a tile of keys or values. Those that lie outside the block's sight may hold anything, so zeros take
// their place. A quantized cache comes by way of registers.
template <u32 KEYS> DEVICE void fetch_tile(const AttentionArgs &args, const Desk &desk, u32 which, u32 strips, u32 first, u32 offset) {
    const Cache &cache = args.caches[which];
    const u32 unit = threadIdx.x % LINE_UNITS, dtype = cache.layout.dtype, width = cache.width;
    const u32 lowest = desk.sight.first, seen = desk.sight.reach - lowest;
    const u64 start = desk.starts[which], stride = cache.stride;
    u8 *tile = shared_memory() + cache.place + offset;
    const auto slot_at = [&](u32 key) { return first + key - lowest < seen ? slot_of(args, desk.pages, first + key) : -1; };
    if (dtype == TYPE_F16) {
#pragma unroll 1
        for (u32 key = threadIdx.x / LINE_UNITS; key < KEYS; key += blockDim.x / LINE_UNITS) {
            const i32 slot = slot_at(key);
            const u32 left = slot < 0 ? 0 : width;
            const u64 from = start + u32(slot) * stride + 16 * unit;
            u8 *to = tile + unit_at(key, unit);
#pragma unroll 2
            for (u32 strip = 0; strip < strips; strip++)
                start_copy(to + strip * KEYS * LINE, from + strip * LINE, strip * STRIP + 8 * unit < left);
        }
    } else {
#pragma unroll 4
        for (u32 line = threadIdx.x / LINE_UNITS; line < strips * KEYS; line += blockDim.x / LINE_UNITS) {
            const u32 own = line / KEYS * LINE_UNITS + unit;
            const i32 slot = 8 * own < width ? slot_at(line % KEYS) : -1;
            *reinterpret_cast<uint4 *>(tile + unit_at(line, unit)) =
                slot < 0 ? uint4{} : cached_halves(start + u32(slot) * stride, own, dtype);
        }
    }
    commit_copies();
}

// Eight lanes take each query. One that is too large for f16 is scaled down, and its scores up.
DEVICE void stage_queries(const AttentionArgs &args, Query *queries, u32 strips) {
    const u32 unit = threadIdx.x % LINE_UNITS, width = args.caches[KEYS_CACHE].width, rows = args.tiling.rows;
#pragma unroll 1
    for (u32 row = threadIdx.x / LINE_UNITS; row < rows; row += blockDim.x / LINE_UNITS) {
        const Quad *from = global<Quad>(queries[row].values) + 2 * unit;
        u8 *to = shared_memory() + args.tiling.queries_place + unit_at(row, unit);
        f32 factor = 1.0f;
#pragma unroll 1
        for (u32 pass = 0; pass < 2; pass++) {
            f32 peak = 0.0f;
#pragma unroll 4
            for (u32 strip = 0; strip < strips; strip++) {
                const bool exists = strip * STRIP + 8 * unit < width;
                u32 pairs[4];
                EACH(half, 2) {
                    const Quad quad = exists ? from[strip * STRIP / 4 + half] : Quad{};
                    EACH(i, 4) peak = fmaxf(peak, fabsf(quad[i]));
                    EACH(i, 2) pairs[2 * half + i] = to_pair(quad[2 * i] * factor, quad[2 * i + 1] * factor);
                }
                *reinterpret_cast<uint4 *>(to + strip * rows * LINE) = {pairs[0], pairs[1], pairs[2], pairs[3]};
            }
            if (pass > 0 || greatest_of_lanes(__float_as_uint(peak)) <= __float_as_uint(LARGEST_F16)) break;
            const Scaling scaling(across_lanes(peak, Max{}, LINE_UNITS));
            factor = scaling.up;
            if (unit == 0) queries[row].scale *= scaling.down;
        }
    }
}
