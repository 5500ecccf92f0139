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

    // For queries that all see the same.
    DEVICE void adopt(const Span &span) {
        reach = span.reach, first = least(span.first, span.reach), hole = span.first_end;
        hole_end = least(span.second, span.reach), has_gaps = span.is_biased || span.second != span.first;
        solid[0][0] = span.first, solid[0][1] = span.is_biased ? 0 : span.first_end;
        solid[1][0] = span.second, solid[1][1] = span.is_biased ? 0 : span.reach;
    }

    // A whole warp calls this.
    DEVICE void survey(const Query *queries, u32 count) {
        // Both the greatest of each bound and, by its complement, the least.
        u32 most[4] = {}, fewest[4] = {}, kind = 0;
#pragma unroll 1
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
    // For the keys and the values: whether they have been too large for f16, and whether they are now shrunk.
    u32 is_large[2], shrinks[2];
    u32 unused;
};
static_assert(sizeof(Desk) == DESK_BYTES);

// `fetch_tile` for any cache. A quantized one comes by way of registers.
template <u32 KEYS>
DEVICE void fetch_any_tile(const AttentionArgs &args, Desk &desk, u32 which, u32 strips, u32 first, u32 offset) {
    // A smaller block takes several turns.
    constexpr u32 THREADS = 256, STEP = THREADS / LINE_UNITS, OWN = KEYS / STEP;
    // A copy may change any shared memory, for all that the compiler knows, so these are read first.
    const Cache &cache = args.caches[which];
    const u32 unit = threadIdx.x % LINE_UNITS, stride = cache.stride, dtype = cache.layout.dtype;
    const u32 lowest = desk.sight.first, seen = desk.sight.reach - lowest, is_paged = args.page_len;
    const i32 width = cache.width - 8 * unit;
    const u64 start = desk.starts[which];
    u8 *tile = shared_memory() + cache.place + offset;
    u32 thread = threadIdx.x;
#pragma unroll 1
    do {
        const u32 key = first + thread / LINE_UNITS;
        i32 slots[OWN];
        EACH(n, OWN) slots[n] = key + n * STEP - lowest < seen ? i32(key + n * STEP) : -1;
        if (is_paged)
            EACH(n, OWN) slots[n] = slots[n] < 0 ? -1 : slot_of(args, desk.pages, slots[n]);
        const auto each = [&](u32 strip, auto bring) {
            EACH(n, OWN) {
                bring(tile + unit_at(thread / LINE_UNITS, unit) + (strip * KEYS + n * STEP) * LINE,
                      start + u64(u32(slots[n])) * stride, slots[n] >= 0 && i32(strip * STRIP) < width);
            }
        };
#pragma unroll 1
        for (u32 strip = 0; strip < strips; strip++) {
            if (dtype == TYPE_F16) {
                each(strip,
                     [&](u8 *to, u64 row, bool exists) { start_copy(to, row + 16 * unit + strip * LINE, exists); });
                continue;
            }
            // All loads come before any use, so a key that does not exist reads the head's first block.
            uint4 halves[OWN];
            u32 is_large = false, n = 0;
            each(strip, [&](u8 *, u64 row, bool exists) {
                u32 is_own_large = false;
                const u32 own = exists ? strip * LINE_UNITS + unit : 0;
                halves[n++] = cached_halves(exists ? row : start, own, dtype, desk.shrinks[which], is_own_large);
                is_large |= exists & is_own_large;
            });
            n = 0;
            each(strip,
                 [&](u8 *to, u64, bool exists) { *reinterpret_cast<uint4 *>(to) = exists ? halves[n] : uint4{}, n++; });
            if (is_large) desk.is_large[which] = true;
        }
    } while ((thread += blockDim.x) < THREADS);
}

// Starts to copy a tile of keys or values, which most likely has USUAL strips. Keys outside the block's sight may hold
// anything, so zeros take their place. Finding addresses can take as long as using the tile, so the usual way is short.
template <u32 KEYS, u32 USUAL>
DEVICE void fetch_tile(const AttentionArgs &args, Desk &desk, u32 which, u32 strips, u32 first, u32 offset) {
    const Cache &cache = args.caches[which];
    if (!cache.is_plain) return fetch_any_tile<KEYS>(args, desk, which, strips, first, offset), commit_copies();
    const u32 unit = threadIdx.x % LINE_UNITS, stride = cache.stride, step = blockDim.x / LINE_UNITS;
    const i32 slot = args.page_len ? slot_in_page(args, desk.pages, first, first >> cache.page_shift) : first;
    const u32 outside = first - desk.sight.first, seen = slot < 0 ? 0 : desk.sight.reach - desk.sight.first;
    u32 key = threadIdx.x / LINE_UNITS;
    u64 from = desk.starts[which] + u64(u32(slot) + key) * stride + 16 * unit;
    u8 *to = shared_memory() + cache.place + offset + unit_at(key, unit);
#pragma unroll 1
    for (; key < KEYS; key += step, from += u64(step) * stride, to += step * LINE) {
        const auto copy = [&](u32 strip) {
            start_copy(to + strip * KEYS * LINE, from + strip * LINE, outside + key < seen);
        };
        EACH(strip, USUAL) copy(strip);
#pragma unroll 1
        for (u32 strip = USUAL; strip < strips; strip++) copy(strip);
    }
    commit_copies();
}

// Eight lanes take each query, from the last warp on. One that is too large for f16 is scaled down, and its scores up.
// It also takes the sign of the scale, so that the greatest product has the greatest score.
DEVICE void stage_queries(const AttentionArgs &args, Query *queries, u32 count) {
    const u32 unit = threadIdx.x % LINE_UNITS, width = args.caches[KEYS_CACHE].width, rows = args.tiling.rows;
    const u32 strips = divide_up(width, STRIP), end = divide_up(count, LANES / LINE_UNITS) * (LANES / LINE_UNITS);
    const f32 sign = args.scale < 0.0f ? -1.0f : 1.0f;
#pragma unroll 1
    for (u32 row = (blockDim.x - 1 - threadIdx.x) / LINE_UNITS; row < end; row += blockDim.x / LINE_UNITS) {
        const Quad *from = global<Quad>(queries[row].values) + 2 * unit;
        u8 *to = shared_memory() + args.tiling.queries_place + unit_at(row, unit);
        f32 factor = sign;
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
            factor = sign * scaling.up;
            if (unit == 0) queries[row].scale *= scaling.down;
        }
    }
}
