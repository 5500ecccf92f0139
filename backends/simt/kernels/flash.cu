// Flash attention (Dao et al., 2022): the scores of a tile of keys are made, used and dropped.
//
// A block takes one key head, some of its rows, and one split of the keys. Each 16 rows belong to a team of warps. With
// many rows the tensor cores are the bound, and a team is one warp. With few rows, or with heads too wide for a warp's
// registers, its warps share the work: each makes the weights of some keys, and then sums some columns of the values.
// Which keys are seen is data, so the blocks work out for themselves how many splits are worth making.

#include "staging.cuh"

// Values of up to WIDTH columns, in tiles of KEYS, for teams of SHARERS warps.
template <u32 WIDTH, u32 SHARERS, u32 KEYS> struct Flash {
    // This warp's columns in runs, which lie in one strip each, and its keys in eights.
    static constexpr u32 COLUMNS = WIDTH / SHARERS, RUN = COLUMNS < STRIP ? COLUMNS : STRIP, RUNS = COLUMNS / RUN;
    static constexpr u32 PARTS = KEYS / SHARERS / 8, STEPS = KEYS / 16;
    using Scores = f32[PARTS][4];
    using Weights = u32[STEPS][4];

    const AttentionArgs &args;
    Desk &desk;
    // The first of this lane's two rows. The other is eight further on.
    const Query *queries;
    u32 team, sharer, teams;
    f32 sums[RUNS][RUN / 8][4] = {}, peaks[2] = {LOWEST, LOWEST}, totals[2] = {};

    static DEVICE void publish() {
        if constexpr (SHARERS < 4) publish_shared_memory();
    }

    DEVICE u32 key_of(u32 part, u32 i) const { return 8 * (sharer * PARTS + part) + lane() % 4 * 2 + i % 2; }

    DEVICE void score(Scores &scores, const u8 *keys, u32 strips) const {
        const u8 *rows = shared_memory() + args.tiling.queries_place;
        const u32 strip_bytes = args.tiling.rows * LINE;
        keys += sharer * PARTS * 8 * LINE;
#ifdef HOPPER_PATH
        if constexpr (SHARERS < 4) {
            u64 a = describe_matrix(rows + team / 4 * 64 * LINE), b = describe_matrix(keys);
            warpgroup_hold(scores), warpgroup_fence();
#pragma unroll 1
            for (u32 strip = 0; strip < strips; strip++, a += strip_bytes / 16, b += KEYS * LINE / 16) {
                warpgroup_fence();
                EACH(step, 4) warpgroup_mma(scores, a + 2 * step, b + 2 * step);
                warpgroup_commit();
            }
            return warpgroup_wait(scores);
        }
#endif
        // Each step waits for the one before it, so with few keys two chains take turns.
        Scores odd = {};
#pragma unroll 1
        for (u32 strip = 0; strip < strips; strip++, rows += strip_bytes, keys += KEYS * LINE) {
            EACH(half, 2) {
                u32 a[2][4], b[4];
                EACH(step, 2)
                    load_matrices(a[step], rows + unit_at(16 * team + lane() % 16, 4 * half + 2 * step + lane() / 16));
                EACH(part, PARTS) {
                    load_matrices(b, keys + unit_at(8 * part + lane() % 8, 4 * half + lane() / 8));
                    mma(scores[part], a[0], b[0], b[1]);
                    mma(PARTS > 2 ? scores[part] : odd[part], a[1], b[2], b[3]);
                }
            }
        }
        if constexpr (PARTS <= 2)
            EACH(part, PARTS)
                EACH(i, 4) scores[part][i] += odd[part][i];
    }

    // Turns products into exponents of 2, but for `scales`. A masked one is replaced, not added to: it may be NaN.
    DEVICE void adjust(Scores &scores, f32 (&scales)[2], u32 first, bool is_solid, bool notes_seen) const {
        const f32 cap = args.soft_cap * LOG2_E;
        EACH(half, 2) scales[half] = queries[8 * half].scale;
        if (is_solid && cap == 0.0f) return;
        EACH(part, PARTS)
            EACH(i, 4) scores[part][i] *= scales[i / 2];
        EACH(half, 2) scales[half] = 1.0f;
        if (cap != 0.0f)
            EACH(part, PARTS)
                EACH(i, 4) scores[part][i] = capped(scores[part][i], cap);
        if (is_solid) return;
        EACH(half, 2) {
            const Span span = queries[8 * half].span;
            const u32 first_len = span.first_end - span.first, second_len = span.reach - span.second;
            const auto each = [&](auto bias_at) {
                f32 biases[PARTS][2];
                EACH(part, PARTS)
                    EACH(i, 2) biases[part][i] = bias_at(first + key_of(part, i));
                EACH(part, PARTS)
                    EACH(i, 2) {
                        const f32 bias = biases[part][i];
                        f32 &score = scores[part][2 * half + i];
                        score = bias == negative_infinity() ? bias : score + (bias < -2e38f ? -2e38f : bias) * LOG2_E;
                        if (notes_seen && bias != negative_infinity()) desk.seen[key_of(part, i)] = first + KEYS;
                    }
            };
            if (span.is_biased) {
                const u64 mask = queries[8 * half].biases, stride = args.mask_stride;
                const u32 dtype = args.mask.dtype;
                each([&](u32 key) {
                    return key < span.reach ? load_value(mask + key * stride, dtype) : negative_infinity();
                });
            } else {
                each([&](u32 key) {
                    const bool is_seen = span.reach && (key - span.first < first_len || key - span.second < second_len);
                    return is_seen ? 0.0f : negative_infinity();
                });
            }
        }
    }

    // A weight of zero does not cancel NaN, so the values that no row sees are cleared.
    DEVICE void clear_unseen(u8 *values, u32 first) const {
#pragma unroll 1
        for (u32 key = threadIdx.x / LINE_UNITS; key < KEYS; key += blockDim.x / LINE_UNITS) {
            if (desk.seen[key] == first + KEYS) continue;
            EACH(strip, WIDTH / STRIP)
                *reinterpret_cast<uint4 *>(values + unit_at(strip * KEYS + key, threadIdx.x % LINE_UNITS)) = {};
        }
        publish();
    }

    // Folds a value of each of this lane's rows over its four lanes, and offers that to the team.
    template <class Fold> DEVICE void offer(f32 (&values)[2], Fold fold) const {
        EACH(half, 2) {
            values[half] = across_lanes(values[half], fold, 4);
            if (SHARERS > 1 && lane() % 4 == 0)
                desk.exchange[sharer * teams + team][lane() / 4 + 8 * half] = values[half];
        }
    }

    // After a barrier, folds what the team has offered.
    template <class Fold> DEVICE void collect(f32 (&values)[2], Fold fold) const {
        if constexpr (SHARERS > 1)
            EACH(half, 2) {
                const f32 *own = desk.exchange[team] + lane() / 4 + 8 * half;
                values[half] = *own;
                EACH(other, SHARERS - 1) values[half] = fold(values[half], own[(other + 1) * teams * 16]);
            }
    }

    // Makes this warp's weights, relative to new peaks. They stay in `weights` or go to the team's `shared` ones.
    DEVICE void weigh(Weights &weights, uint2 *shared, const Scores &scores, const f32 (&scales)[2],
                      const f32 (&highest)[2]) {
        f32 shrinks[2];
        EACH(half, 2) {
            shrinks[half] = fast_exp2(peaks[half] - highest[half]);
            peaks[half] = highest[half], totals[half] *= shrinks[half];
        }
        EACH(part, PARTS) {
            u32 pairs[2];
            EACH(half, 2) {
                const f32 a = fast_exp2(fmaf(scores[part][2 * half], scales[half], -peaks[half])),
                          b = fast_exp2(fmaf(scores[part][2 * half + 1], scales[half], -peaks[half]));
                totals[half] += a + b, pairs[half] = to_pair(a, b);
                if constexpr (SHARERS == 1) weights[part / 2][part % 2 * 2 + half] = pairs[half];
            }
            if constexpr (SHARERS > 1) shared[(sharer * PARTS + part) * LANES] = {pairs[0], pairs[1]};
        }
        // Far into a cache, peaks seldom rise.
        if (COLUMNS > STRIP && !greatest_of_lanes(shrinks[0] != 1.0f || shrinks[1] != 1.0f)) return;
        EACH(run, RUNS)
            EACH(part, RUN / 8)
                EACH(i, 4) sums[run][part][i] *= shrinks[i / 2];
    }

    DEVICE void add_values(Weights &weights, const u8 *values) {
        values += sharer * COLUMNS / STRIP * KEYS * LINE;
#ifdef HOPPER_PATH
        if constexpr (SHARERS < 4) {
            const u64 b = describe_matrix(values);
            EACH(pair, 4 * STEPS) settle(weights[pair / 4][pair % 4]);
            EACH(run, RUNS) warpgroup_hold(sums[run]);
            warpgroup_fence();
            EACH(step, STEPS)
                EACH(run, RUNS)
                    warpgroup_mma_transposed(sums[run], weights[step], b + (run * KEYS + 16 * step) * LINE / 16);
            warpgroup_commit();
            warpgroup_wait(sums[0]);
            EACH(run, RUNS) warpgroup_hold(sums[run]);
            return;
        }
#endif
        const u32 unit = sharer * COLUMNS % STRIP / 8 + lane() / 16;
        EACH(step, STEPS)
            EACH(run, RUNS)
                EACH(parts, RUN / 16) {
                    u32 b[4];
                    load_matrices_transposed(b, values + (run * KEYS + 16 * step) * LINE +
                                                    unit_at(lane() % 16, unit + 2 * parts));
                    mma(sums[run][2 * parts], weights[step], b[0], b[1]);
                    mma(sums[run][2 * parts + 1], weights[step], b[2], b[3]);
                }
    }

    DEVICE void forget() {
        EACH(half, 2) peaks[half] = LOWEST, totals[half] = 0.0f;
        EACH(run, RUNS)
            EACH(part, RUN / 8)
                EACH(i, 4) sums[run][part][i] = 0.0f;
    }

    // Stores one of this lane's rows, times a factor, up to a column.
    DEVICE void store(f32 *row, u32 half, f32 factor, u32 width) const {
        EACH(run, RUNS)
            EACH(part, RUN / 8) {
                const u32 column = sharer * COLUMNS + run * RUN + 8 * part + lane() % 4 * 2;
                const f32 *own = sums[run][part] + 2 * half;
                if (column < width) *reinterpret_cast<float2 *>(row + column) = {own[0] * factor, own[1] * factor};
            }
    }
};

// Describes the block's queries, and what they see. A row that does not exist repeats the last.
DEVICE void prepare_desk(const Job<AttentionArgs> &job, Desk &desk, const BlockRows &rows, bool is_first) {
    Query *queries = reinterpret_cast<Query *>(&desk + 1);
    const AttentionArgs &args = job.args;
    const bool is_additive = args.mask_kind == MASK_ADDITIVE, has_row = threadIdx.x < args.tiling.rows;
    const u32 row = rows.first + least(threadIdx.x, rows.count - 1), from_end = blockDim.x - 1 - threadIdx.x;
    // Addresses are worked out before the wait, when time is free.
    const bool are_alike = args.tiling.are_alike, needs_span = has_row || are_alike;
    u64 span = 0;
    if (needs_span) {
        const u64 query = query_of(args, rows.head, row), mask = mask_of(args, rows.head, row);
        span = is_additive ? locate(args.spans, query) : mask;
        if (has_row) {
            Query &own = queries[threadIdx.x];
            own.values = locate(args.queries, query * args.caches[KEYS_CACHE].width);
            own.biases = mask, own.scale = fabsf(args.scale) * LOG2_E;
        }
    }
    if (from_end < args.tiling.rows) {
        const u64 query = query_of(args, rows.head, rows.first + least(from_end, rows.count - 1));
        queries[from_end].output = locate(args.output, query * args.caches[VALUES_CACHE].width);
    }
    if (threadIdx.x < 64) desk.seen[threadIdx.x] = 0;
    if (threadIdx.x < 2) desk.is_large[threadIdx.x] = desk.shrinks[threadIdx.x] = false;
    if (warp() == 2) {
        const Cache &cache = args.caches[lane() % 2];
        const u32 blocks = cache.width / cache.layout.block;
        const u64 start = locate(cache.layout, u64(rows.head) * args.slots * blocks);
        if (lane() < 2) desk.starts[lane()] = start;
        if (lane() == 0) desk.pages = pages_of(args, rows.head);
        // When generating, the wait for the first keys is much of the time.
        if (is_first && !args.page_len && cache.layout.block == 1 && args.tokens == 1) {
            for (u32 key = lane() / 2; key < least(args.slots, 128u); key += LANES / 2)
                for (u32 byte = 0; byte < 2 * blocks; byte += 128) prefetch(start + key * cache.stride + byte);
        }
    }
    __syncthreads();
    job.wait();
    const f32 sink = has_row && is_first ? sink_of(args, rows.head, row) : negative_infinity();
    const Span seen = !needs_span ? Span{} : is_additive ? *global<Span>(span) : span_at(args, span);
    // This brings the list of pages near while the span is on its way, so that the first keys wait once and not twice.
    u32 page = 0;
    if (args.page_len && threadIdx.x < LANES) {
        const u32 index = least(LANES * threadIdx.x, args.key_count / args.page_len - 1);
        page = *global<u32>(desk.pages + index * args.page_stride);
    }
    // With few rows, the first warp has none of these.
    stage_queries(args, queries, rows.count);
    settle(page);
    if (has_row) queries[threadIdx.x].span = seen, queries[threadIdx.x].sink = sink;
    // Then every thread writes the same, and need wait for no other.
    if (are_alike) return desk.sight.adopt(seen);
    if (args.tiling.rows > LANES) __syncthreads();
    if (warp() == 0) __syncwarp(), desk.sight.survey(queries, rows.count);
    __syncthreads();
}

DEVICE bool is_quantized(const AttentionArgs &args) {
    return (args.caches[0].layout.block | args.caches[1].layout.block) > 1;
}

// Whether a cache has turned out too large for f16. If so, the block is to start again with it shrunk.
DEVICE bool must_shrink(const AttentionArgs &args, Desk &desk, Query *queries) {
    __syncthreads();
    const bool are_keys_news = desk.is_large[KEYS_CACHE] != desk.shrinks[KEYS_CACHE];
    if (!are_keys_news && desk.is_large[VALUES_CACHE] == desk.shrinks[VALUES_CACHE]) return false;
    __syncthreads();
    if (threadIdx.x < 2) desk.shrinks[threadIdx.x] = desk.is_large[threadIdx.x];
    if (threadIdx.x < args.tiling.rows && are_keys_news) queries[threadIdx.x].scale *= SHRINKING;
    __syncthreads();
    return true;
}

template <u32 WIDTH, u32 SHARERS, u32 KEYS> DEVICE void flash(const Launch &launch) {
    using F = Flash<WIDTH, SHARERS, KEYS>;
    const Job<AttentionArgs> job(launch);
    const AttentionArgs &args = job.args;
    const Tiling &tiling = args.tiling;
    const u32 split = job.block / tiling.blocks, block = job.block % tiling.blocks;
    const BlockRows rows(args, block);
    Desk &desk = *scratch_of<Desk>(job);
    Query *queries = reinterpret_cast<Query *>(&desk + 1);
    prepare_desk(job, desk, rows, split == 0);

    // Tiles are numbered without those of the hole.
    const Sight &sight = desk.sight;
    const u32 first_tile = sight.first / KEYS, hole = divide_up(sight.hole, KEYS);
    const u32 skipped = greatest(sight.hole_end / KEYS, hole) - hole;
    const u32 all = divide_up(sight.reach, KEYS) - first_tile - skipped;
    // A short cache needs no division.
    const u32 share = all <= tiling.most_whole                    ? tiling.most_whole
                      : all <= tiling.least_share * tiling.splits ? tiling.least_share
                                                                  : divide_up(all, tiling.splits);
    const u32 start = first_tile + split * share;
    if (split > 0 && split * share >= all) return;
    const u32 tiles = least(share, all - split * share);
    const auto first_key = [&](u32 tile) { return (start + tile + (start + tile >= hole ? skipped : 0)) * KEYS; };

    // A tile comes in two pieces, or in one if its values are part of its keys. Wide heads may leave room for one
    // stage. Then the values are fetched while the keys are used, and the next keys while the values are.
    const u32 key_strips = divide_up(args.caches[KEYS_CACHE].width, STRIP), stages = tiling.stages;
    const u32 has_values = args.caches[VALUES_CACHE].place != args.caches[KEYS_CACHE].place;
    const bool staggers = WIDTH > 128 && stages == 1 && has_values;
    u32 fetched = 0;
    const auto fetch_up_to = [&](u32 pieces) {
#pragma unroll 1
        for (; fetched < least(pieces, tiles << has_values); fetched++) {
            const u32 tile = fetched >> has_values, which = fetched & has_values;
            fetch_tile<KEYS, WIDTH / STRIP>(args, desk, which, which ? WIDTH / STRIP : key_strips, first_key(tile),
                                            (tile & (stages - 1)) * tiling.stage_bytes);
        }
    };

    const u32 teams = tiling.rows / 16, team = warp() & (teams - 1), row = 16 * team + lane() / 4;
    F own{args, desk, queries + row, team, SHARERS == 1 ? 0 : warp() / teams, teams};
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; tile++) {
        if (tile > 0) __syncthreads();
        fetch_up_to((tile + stages) << has_values);
        wait_for_copies(fetched - ((tile + 1) << has_values) + staggers);
        F::publish(), __syncthreads();

        const u32 first = first_key(tile), stage = tile & (stages - 1);
        u8 *memory = shared_memory() + stage * tiling.stage_bytes, *values = memory + args.caches[VALUES_CACHE].place;
        const bool is_solid = sight.is_solid(first, first + KEYS), clears = !is_solid && sight.has_gaps;
        typename F::Scores scores = {};
        own.score(scores, memory + args.caches[KEYS_CACHE].place, key_strips);
        f32 scales[2], highest[2] = {LOWEST, LOWEST};
        own.adjust(scores, scales, first, is_solid, clears);
        EACH(part, F::PARTS)
            EACH(i, 4) highest[i / 2] = fmaxf(highest[i / 2], scores[part][i]);
        EACH(half, 2) {
            highest[half] *= scales[half];
            // Unless it is rounded as the peak was, a huge score may lie far above it.
            if (scales[half] != 1.0f && fabsf(highest[half]) > 1024.0f) {
                EACH(part, F::PARTS)
                    EACH(i, 2) scores[part][2 * half + i] = __fmul_rn(scores[part][2 * half + i], scales[half]);
                scales[half] = 1.0f;
            }
            highest[half] = fmaxf(highest[half], own.peaks[half]);
        }
        own.offer(highest, Max{});
        if (staggers) wait_for_copies(0), F::publish();
        if (SHARERS > 1 || staggers || clears) __syncthreads();

        if (staggers) fetch_up_to(2 * tile + 3);
        if (clears) own.clear_unseen(values, first);
        own.collect(highest, Max{});
        typename F::Weights weights;
        u8 *of_stage = shared_memory() + tiling.weights_place + stage * tiling.weights_step;
        uint2 *shared = reinterpret_cast<uint2 *>(of_stage) + team * KEYS / 8 * LANES + lane();
        own.weigh(weights, shared, scores, scales, highest);
        if (SHARERS > 1 || clears) __syncthreads();

        if constexpr (SHARERS > 1)
            EACH(part, KEYS / 8) {
                const uint2 pairs = shared[part * LANES];
                weights[part / 2][part % 2 * 2] = pairs.x, weights[part / 2][part % 2 * 2 + 1] = pairs.y;
            }
        own.add_values(weights, values);
        if (tile + 1 == tiles && is_quantized(args) && must_shrink(args, desk, queries))
            own.forget(), fetched = 0, tile = ~0u;
    }

    const u32 splits = all <= share ? 1 : divide_up(all, share);
    own.offer(own.totals, Sum{});
    if (SHARERS > 1 || tiles == 0) __syncthreads();
    own.collect(own.totals, Sum{});
    const u32 width = args.caches[VALUES_CACHE].width;
    EACH(half, 2) {
        if (row + 8 * half >= rows.count) continue;
        const Query &query = queries[row + 8 * half];
        const f32 peak = fmaxf(own.peaks[half], query.sink), shrink = fast_exp2(own.peaks[half] - peak);
        const f32 total = own.totals[half] * shrink + fast_exp2(query.sink - peak);
        Quad *partial = partial_row(tiling, block, split, row + 8 * half);
        own.store(splits == 1 ? global<f32>(query.output) : partial->at, half,
                  shrink * (splits == 1 ? softmax_scale(total) : 1) * (desk.shrinks[has_values] ? SHRINKING : 1),
                  width);
        if (tiling.splits > 1 && own.sharer == 0 && lane() % 4 == 0)
            partial[WIDTH / 4] = {{peak, total, __uint_as_float(splits)}};
    }
    if (splits == 1 || !tiling.counters || !is_last_block(global<u32>(tiling.counters) + block, splits)) return;
    for (u32 item = threadIdx.x; item < rows.count * (WIDTH / 4); item += blockDim.x) {
        const u32 own_row = item / (WIDTH / 4), quad = item % (WIDTH / 4);
        if (4 * quad < width)
            global<Quad>(queries[own_row].output)[quad] =
                merge_splits(tiling, block, own_row, quad, 0, 1, splits).result();
    }
}

#ifdef HOPPER_PATH
// Its products need no registers for keys or values, which leaves room for a second block.
constexpr u32 BLOCKS_OF_128 = 2;
#else
constexpr u32 BLOCKS_OF_128 = 1;
#endif

KERNEL(flash_one_128, 256, 2) { flash<128, 8, 64>(launch); }
KERNEL(flash_one_256, 256) { flash<256, 8, 64>(launch); }
KERNEL(flash_one_512, 256) { flash<512, 8, 64>(launch); }
KERNEL(flash_few_64, 256, 2) { flash<64, 4, 64>(launch); }
KERNEL(flash_few_128, 256, 2) { flash<128, 4, 64>(launch); }
KERNEL(flash_few_256, 256) { flash<256, 4, 64>(launch); }
KERNEL(flash_few_512, 256) { flash<512, 4, 64>(launch); }
KERNEL(flash_short_256, 256) { flash<256, 4, 32>(launch); }
KERNEL(flash_short_512, 256) { flash<512, 4, 32>(launch); }
KERNEL(flash_many_64, 256, 2) { flash<64, 1, 64>(launch); }
KERNEL(flash_many_128, 256, BLOCKS_OF_128) { flash<128, 1, 64>(launch); }
KERNEL(flash_many_256, 256) { flash<256, 1, 64>(launch); }
KERNEL(flash_many_512, 256) { flash<512, 2, 64>(launch); }
