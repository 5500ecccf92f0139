// Draws a token from each row of logits, as `sampling/mod.rs` in the base crate defines it.
//
// The first launch spreads over the device: it masks the logits, and finds the best of each block of 64. The second
// has 1,024 threads for each row. Its passes skip the blocks whose best is under the cut, so latency bounds them.
// Top-p needs no sort: it draws, weighs the tokens above that one, and if they are too heavy, draws again among them.

#include "reduce.cuh"

constexpr u32 BLOCK = 64, THREADS = 1024;
// So many threads read a block together.
constexpr u32 TEAM = 8, TEAMS = THREADS / TEAM;
constexpr u32 LOGITS = 0, DRAWS = 1, MASKS = 2, TOKENS = 3;
constexpr u32 TOP_K_LEADS = 1, DEPTH_LEADS = 2, IS_MASKED = 4;
constexpr i32 DAMAGED = -1, NO_TOKEN = -2;
constexpr f32 LARGEST = 3.402823466e38f, LEAST_NORMAL = 1.175494351e-38f;

struct Draw {
    f32 temperature, top_p, top_p_temperature, depth;
    u32 top_k, flags, key[2];
};

template <class T> DEVICE T *row_of(const SampleArgs &args, u32 operand, u32 row) {
    return global<T>(args.addresses[operand] + row * args.strides[operand]);
}

// A rank is greater for a greater logit, and among equals for a lower token.
DEVICE u64 rank_of(f32 logit, u32 token) { return u64(order_of(logit)) << 32 | ~token; }
DEVICE u64 lowest_rank(f32 logit) { return rank_of(fmaxf(logit, -LARGEST) + 0.0f, ~0u); }

DEVICE f32 logit_of(u64 rank) {
    const u32 order = rank >> 32;
    return __uint_as_float(order >> 31 ? order ^ 1u << 31 : ~order);
}

struct Greatest {
    DEVICE u64 operator()(u64 a, u64 b) const { return greatest(a, b); }
};

// A warp takes each block. NaN counts as infinity, and neither is masked.
KERNEL(rank_blocks, 256) {
    const Job<SampleArgs> job(launch);
    const SampleArgs &args = job.args;
    const u32 blocks = divide_up(args.width, BLOCK);
    job.wait();
    for (u32 index = grid_index() / LANES; index < args.all_blocks; index += grid_size() / LANES) {
        const u32 row = index / blocks, first = index % blocks * BLOCK + lane();
        const Draw &draw = *row_of<Draw>(args, DRAWS, row);
        const bool is_masked = draw.flags & IS_MASKED, is_drawn = draw.temperature > 0;
        f32 logits[BLOCK / LANES];
        EACH(i, BLOCK / LANES) {
            const u32 token = first + i * LANES;
            logits[i] = token < args.width ? row_of<f32>(args, LOGITS, row)[token] + 0.0f : negative_infinity();
        }
        u64 best = 0;
        EACH(i, BLOCK / LANES) {
            const u32 token = first + i * LANES;
            if (!(logits[i] <= LARGEST)) {
                logits[i] = -negative_infinity();
            } else if (is_masked && token < args.width && !(row_of<u32>(args, MASKS, row)[token / 32] >> lane() & 1)) {
                logits[i] = negative_infinity();
            }
            if (is_drawn) global<f32>(args.logits)[u64(index) * BLOCK + i * LANES + lane()] = logits[i];
            best = greatest(best, rank_of(logits[i], token));
        }
        const u32 order = greatest_of_lanes(best >> 32), place = greatest_of_lanes(best >> 32 == order ? u32(best) : 0);
        if (lane() == 0) global<u64>(args.maxima)[index] = u64(order) << 32 | place;
    }
}

DEVICE u64 split_mix(u64 seed, u32 index) {
    u64 bits = seed + (index + 1ull) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return bits ^ bits >> 31;
}

// Short waits decide, so they come from the distance to 1.
DEVICE f32 wait_of(u64 bits) {
    const u64 near = bits >> 63 ? ~bits : bits;
    const f32 part = f32(near >> 11 | 1) * 0x1p-53f;
    return -(bits >> 63 ? log1pf(-part) : logf(part));
}

// As in `sampling/noise.rs`.
struct BlockNoise {
    u64 key;
    f32 shortest_wait;

    DEVICE BlockNoise(u64 row_key, u32 block) : key(split_mix(row_key, block)), shortest_wait(wait_of(key) / BLOCK) {}
    DEVICE f32 largest() const { return -logf(shortest_wait); }
    DEVICE f32 at(u32 place) const {
        return -logf(shortest_wait + (place == key % BLOCK ? 0.0f : wait_of(split_mix(key, place))));
    }
};

struct Desk {
    u32 bins[THREADS];
    u64 spare[LANES];
    // The bin that holds the rank which is looked for, how many lie above it, and how many in it.
    u32 found, above, within;
};

struct Row {
    const f32 *logits;
    const u64 *maxima;
    u32 blocks;
    Desk &desk;

    template <class T, class Fold> DEVICE T fold(T value, Fold how) const {
        return across_block(value, how, reinterpret_cast<T *>(desk.spare));
    }

    // Each of these shows `see` the ranks from `cut` on, each in one thread: of the blocks' best, or of all tokens.
    template <class See> DEVICE void each_maximum(u64 cut, See see) const {
        for (u32 block = threadIdx.x; block < blocks; block += THREADS) {
            if (maxima[block] >= cut) see(maxima[block]);
        }
    }

    template <class See> DEVICE void each_token(u64 cut, See see) const {
        constexpr u32 AT_ONCE = 16;
        const f32 floor = logit_of(cut);
        for (u32 first = threadIdx.x / TEAM; first < blocks; first += AT_ONCE * TEAMS) {
            u32 reached = 0;
            EACH(i, AT_ONCE) {
                const u32 block = first + i * TEAMS;
                reached |= u32((maxima[least(block, blocks - 1)] >= cut) & (block < blocks)) << i;
            }
#pragma unroll 1
            for (u32 block = first; reached; block += TEAMS, reached >>= 1) {
                if (!(reached & 1)) continue;
                const u32 start = block * BLOCK + threadIdx.x % TEAM * 4;
                const Quad quads[2] = {*reinterpret_cast<const Quad *>(logits + start),
                                       *reinterpret_cast<const Quad *>(logits + start + BLOCK / 2)};
                EACH(i, 8) {
                    if (quads[i / 4][i % 4] < floor) continue;
                    const u64 rank = rank_of(quads[i / 4][i % 4], start + i / 4 * (BLOCK / 2) + i % 4);
                    if (rank >= cut) see(rank);
                }
            }
        }
    }

    // The sum over the threads before this one.
    DEVICE u32 sum_before(u32 own) const {
        u32 sum = own, *totals = reinterpret_cast<u32 *>(desk.spare);
        for (u32 distance = 1; distance < LANES; distance *= 2) {
            const u32 earlier = __shfl_sync(ALL_LANES, sum, (lane() - distance) % LANES);
            if (lane() >= distance) sum += earlier;
        }
        if (lane() == LANES - 1) totals[threadIdx.x / LANES] = sum;
        __syncthreads();
        return sum - own + across_lanes(lane() < threadIdx.x / LANES ? totals[lane()] : 0, Sum{});
    }

    // A cut that keeps at most `count` of the ranks from `low` to `high`. Each round narrows them to one bin.
    template <bool OF_TOKENS> DEVICE u64 keep(u32 count, u64 low, u64 high) const {
        while (true) {
            u32 shift = 0;
            for (u32 step = 32; step > 0; step /= 2) shift += (high - low) >> (shift + step - 1) >= THREADS ? step : 0;
            desk.bins[threadIdx.x] = 0;
            __syncthreads();
            const auto tally = [&](u64 rank) {
                if (rank <= high) atomicAdd(&desk.bins[THREADS - 1 - u32((rank - low) >> shift)], 1u);
            };
            OF_TOKENS ? each_token(low, tally) : each_maximum(low, tally);
            __syncthreads();
            const u32 within = desk.bins[threadIdx.x], above = sum_before(within);
            const bool is_found = above < count && count <= above + within;
            if (is_found) desk.found = THREADS - 1 - threadIdx.x, desk.above = above, desk.within = within;
            if (!__syncthreads_or(is_found)) return low;
            low += u64(desk.found) << shift, count -= desk.above;
            if (count == desk.within) return low;
            high = low + least(high - low, (1ull << shift) - 1);
        }
    }

    // The rank with the largest score from `cut` on. The blocks' best set a record that few blocks could break.
    DEVICE u64 draw(u64 cut, f32 best, f32 scale, u64 key) const {
        u32 score = 0;
        u64 chosen = 0;
        const auto enter = [&](u64 rank, const BlockNoise &noise) {
            const u32 own = order_of((logit_of(rank) - best) * scale + noise.at(~u32(rank) % BLOCK)) | 1;
            if (own > score) score = own, chosen = rank;
        };
        each_maximum(cut, [&](u64 rank) { enter(rank, BlockNoise(key, ~u32(rank) / BLOCK)); });
        const u32 record = fold(score, Max{});
        // Neighbouring blocks go to different warps, since likely tokens have neighbouring ids.
        for (u32 first = threadIdx.x / LANES; first < blocks; first += THREADS) {
            const u32 own = first + lane() * (THREADS / LANES);
            bool is_open = own < blocks && maxima[own] >= cut;
            if (is_open) {
                is_open = order_of((logit_of(maxima[own]) - best) * scale + BlockNoise(key, own).largest()) > record;
            }
            while (const u32 next = greatest_of_lanes(is_open ? lane() + 1 : 0)) {
                is_open &= lane() + 1 != next;
                const u32 block = first + (next - 1) * (THREADS / LANES), token = block * BLOCK + 2 * lane();
                const u64 ranks[2] = {rank_of(logits[token], token), rank_of(logits[token + 1], token + 1)};
                const BlockNoise noise(key, block);
                EACH(i, 2) {
                    if (ranks[i] >= cut) enter(ranks[i], noise);
                }
            }
        }
        return fold(score == fold(score, Max{}) ? chosen : 0, Greatest{});
    }

    DEVICE i32 sample(const Draw &rules) const {
        u64 best = 0, shared = lowest_rank(-LARGEST);
        each_maximum(0, [&](u64 rank) { best = greatest(best, rank); });
        best = fold(best, Greatest{});
        const f32 top = logit_of(best);
        if (top > LARGEST || best < shared) return top > LARGEST ? DAMAGED : NO_TOKEN;
        if (!(rules.temperature > 0)) return ~u32(best);

        // Top-p shares out the ranks from `shared` on, and the draw is among those from `cut` on.
        u64 cut = rules.depth >= 0 ? lowest_rank(top - rules.depth) : shared;
        if (rules.flags & DEPTH_LEADS) shared = cut;
        if (rules.top_k > 0) {
            const u64 last = keep<true>(rules.top_k, keep<false>(rules.top_k, shared, best), best);
            cut = greatest(cut, last);
            if (rules.flags & TOP_K_LEADS) shared = last;
        }
        const f32 scale = 1 / fmaxf(rules.temperature, LEAST_NORMAL);
        const f32 weight_scale = LOG2_E / fmaxf(rules.top_p_temperature, LEAST_NORMAL);
        for (f32 total = 0;;) {
            const u64 chosen = draw(cut, top, scale, u64(rules.key[1]) << 32 | rules.key[0]);
            if (chosen == best || !(rules.top_p < 1)) return ~u32(chosen);
            f32 above = 0, all = 0;
            each_token(total > 0 ? chosen : shared, [&](u64 rank) {
                const f32 weight = fast_exp2((logit_of(rank) - top) * weight_scale);
                all += weight, above += rank > chosen ? weight : 0;
            });
            if (!(total > 0)) total = fold(all, Sum{});
            if (fold(above, Sum{}) < rules.top_p * total) return ~u32(chosen);
            cut = chosen + 1;
        }
    }
};

KERNEL(draw_tokens, THREADS) {
    const Job<SampleArgs> job(launch);
    const SampleArgs &args = job.args;
    const u32 blocks = divide_up(args.width, BLOCK);
    const u64 first = u64(job.block) * blocks;
    job.wait();
    Desk &desk = *scratch_of<Desk>(job);
    const Row row{global<f32>(args.logits) + first * BLOCK, global<u64>(args.maxima) + first, blocks, desk};
    const Draw rules = *row_of<Draw>(args, DRAWS, job.block);
    const i32 token = row.sample(rules);
    if (threadIdx.x == 0) *row_of<i32>(args, TOKENS, job.block) = token;
}
