// Products with one to eight tokens. Memory bounds their speed, so the point is never to let it idle.
//
// There is about one block for each multiprocessor, and it has a range of panels. Its warps share each panel's slabs
// of 256 columns, and each streams its own through a ring. A block starts as soon as its multiprocessor is free, and
// fills its rings while others still work on the launch before. As it ends, it asks for the next launch's first
// weights, so that memory has work during the gap.
//
// A warp keeps one slab of the input in registers while all of a round's panels pass, and adds its sums to its own
// part of shared memory. A norm is only a factor of the results, so the input is read once and with no barrier.

#include "stages.cuh"
#include "tile.cuh"

constexpr u32 WARPS = STREAM_WARPS, SLAB = 4, SLAB_COLUMNS = SLAB * CHUNK;

// One slab of the input as the `b` of 16 steps.
using Steps = u32[SLAB][4][2];

// One token's row of the input, and of the factor.
struct Row {
    const Quad *x, *factor;
    u32 quads;

    DEVICE Row(const Input &input, u64 row, u32 depth) : quads(depth / 4) {
        x = global<Quad>(locate(input.x, row * depth));
        factor = input.factor.rank ? global<Quad>(locate(input.factor, row * depth)) : nullptr;
    }

    DEVICE Quad values(u32 quad) const { return quad < quads ? x[quad] : Quad{}; }
    DEVICE Quad factors(u32 quad) const { return factor && quad < quads ? factor[quad] : Quad{{1, 1, 1, 1}}; }
};

// A lone token leaves the eight columns of `b` free to keep runs apart: each has 16 values of every other chunk, and
// zeros for the rest. The tensor cores then multiply bare codes, and scales are applied to their sums, not to weights.
struct OneToken {
    static constexpr u32 TOKENS = 1;
    Row row;
    Quad values[2], factors[2];
    Steps b;
    // For each two chunks, the input's own sums in this lane's two columns.
    f32 totals[2][2];
    f32 scale;

    DEVICE OneToken(const StreamArgs &args, u32 group) : row(args.input, group, args.product.depth) {}

    DEVICE void fetch(u32 slab) {
        const u32 first = slab * SLAB_COLUMNS / 4 + 2 * lane();
        EACH(n, 2) values[n] = row.values(first + n), factors[n] = row.factors(first + n);
    }

    // Gives this lane's share of the squares.
    DEVICE f32 take(u32) {
        f32 squares = 0.0f, peak = 0.0f;
        EACH(n, 2)
            EACH(i, 4) {
                squares += values[n][i] * values[n][i];
                peak = fmaxf(peak, fabsf(values[n][i] *= factors[n][i]));
            }
        const Scaling scaling(__uint_as_float(greatest_of_lanes(__float_as_uint(peak))));
        scale = scaling.down;
        const u32 part = lane() % 4, column = lane() / 4;
        EACH(n, 2)
            EACH(half, 2) {
                const u32 own = to_pair(values[n][2 * half] * scaling.up, values[n][2 * half + 1] * scaling.up);
                EACH(chunks, 2)
                    EACH(source, 2) {
                        const u32 pair = __shfl_sync(ALL_LANES, own, 16 * chunks + 2 * column + source);
                        EACH(odd, 2) b[2 * chunks + odd][2 * source + n][half] = column == 4 * odd + part ? pair : 0;
                    }
            }
        constexpr u32 ONES = 0x3c003c00;
        EACH(chunks, 2) {
            f32 sums[4] = {};
            EACH(step, 4) {
                const u32(&even)[2] = b[2 * chunks][step], (&odd)[2] = b[2 * chunks + 1][step];
                mma(sums, {ONES, ONES, ONES, ONES}, even[0] | odd[0], even[1] | odd[1]);
            }
            totals[chunks][0] = sums[0], totals[chunks][1] = sums[1];
        }
        return squares;
    }

    // Adds the chunks of one stage of a ring, those from `first` up to `end`, to the sums of this lane's two rows.
    template <class F> DEVICE void multiply(f32 (&sums)[4], const u8 *tiles, u32 first, u32 end) const {
        using T = Tile<F>;
        f32 runs[2][4] = {};
        // Each step waits for the one before it, so two chains take turns. Past the end, any codes meet zeros.
        constexpr u32 CHAINS = (T::SPAN + 1) / 2;
        EACH(odd, T::SPAN / CHAINS) {
            u32 a[CHAINS][4][4];
            EACH(chain, CHAINS) T::unpack_codes(a[chain], tiles, 2 * chain + odd);
            EACH(step, 4)
                EACH(chain, CHAINS) {
                    const u32(&own)[2] = b[first + 2 * chain + odd][step];
                    mma(runs[chain], a[chain][step], own[0], own[1]);
                }
        }
        if constexpr (F::HEAD == 0) {
            EACH(half, 2) sums[half] += runs[0][2 * half] + runs[0][2 * half + 1];
        } else {
            // Where a scale serves 32 values, it serves both of this lane's columns.
            constexpr u32 LINES = F::RUN == 16 ? 2 : 1;
            EACH(chunks, T::SPAN / 2)
                EACH(half, 2)
                    EACH(column, LINES) {
                        const u32 within = 2 * chunks | lane() % 4 / 2;
                        const u32 line = T::line(tiles, lane() / 4 + 8 * half, within, lane() % 2 * 2 + column);
                        const f32 *run = runs[chunks] + 2 * half, *own = totals[first / 2 + chunks];
                        const f32 codes = LINES == 2 ? run[column] : run[0] + run[1],
                                  total = LINES == 2 ? own[column] : own[0] + own[1];
                        const f32 centred = F::BIAS ? codes - F::BIAS * T::unit(half) * total : codes;
                        if (T::CHUNKS < SLAB && first + within >= end) continue;
                        sums[2 + half] += from_f16(line) * centred;
                        if (F::MINIMUM) sums[half] += from_f16(line >> 16) * total;
                    }
        }
    }

    template <class F> DEVICE void add(f32 *partial, const f32 (&sums)[4], u32, bool is_first) const {
        f32 rows[2];
        EACH(half, 2) rows[half] = sums[half] + sums[2 + half] * (1.0f / Tile<F>::unit(half));
        // Even lanes gather the upper row, and odd ones the lower.
        const bool is_odd = lane() % 2;
        f32 &total = partial[lane() / 4 + 8 * is_odd];
        const f32 before = is_first ? 0.0f : total;
        f32 sum = (is_odd ? rows[1] : rows[0]) + __shfl_xor_sync(ALL_LANES, is_odd ? rows[0] : rows[1], 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        if (lane() % 4 < 2) total = before + sum * scale;
    }
};

// Each column of `b` is a token.
struct FewTokens {
    static constexpr u32 TOKENS = 8;
    Row row;
    Steps b;
    // Of this lane's two columns of sums.
    f32 scales[2];

    DEVICE FewTokens(const StreamArgs &args, u32 group)
        : row(args.input, u64(group) * args.product.tokens + least(lane() / 4, args.product.tokens - 1),
              args.product.depth) {}

    // There are no registers for a second slab.
    DEVICE void fetch(u32) {}

    DEVICE f32 take(u32 slab) {
        const auto quad = [=](u32 n) { return slab * SLAB_COLUMNS / 4 + n / 4 * 16 + lane() % 4 * 4 + n % 4; };
        Quad values[16];
        EACH(n, 16) values[n] = row.values(quad(n));
        f32 squares = 0.0f, peak = 0.0f;
        EACH(n, 16)
            EACH(i, 4) squares += values[n][i] * values[n][i];
        if (row.factor) {
            EACH(n, 16) {
                const Quad factors = row.factors(quad(n));
                EACH(i, 4) values[n][i] *= factors[i];
            }
        }
        EACH(n, 16)
            EACH(i, 4) peak = fmaxf(peak, fabsf(values[n][i]));
        const Scaling scaling(across_lanes(peak, Max{}, 4));
        EACH(n, 16)
            EACH(half, 2) {
                b[n / 4][n % 4][half] = to_pair(values[n][2 * half] * scaling.up, values[n][2 * half + 1] * scaling.up);
            }
        EACH(column, 2) scales[column] = __shfl_sync(ALL_LANES, scaling.down, (lane() % 4 * 2 + column) * 4);
        return squares;
    }

    template <class F> DEVICE void multiply(f32 (&sums)[4], const u8 *tiles, u32 first, u32 end) const {
        using T = Tile<F>;
        // Two chains of sums, since each step waits for the one before it.
        f32 odd[4] = {};
        EACH(within, T::SPAN) {
            const u32 chunk = first + within;
            if (T::CHUNKS < SLAB && within > 0 && chunk >= end) break;
            u32 a[4][4];
            T::unpack(a, tiles, within);
            EACH(step, 4) mma(step % 2 ? odd : sums, a[step], b[chunk][step][0], b[chunk][step][1]);
        }
        EACH(i, 4) sums[i] += odd[i];
    }

    template <class F> DEVICE void add(f32 *partial, const f32 (&sums)[4], u32 tokens, bool is_first) const {
        EACH(i, 4) {
            const u32 token = lane() % 4 * 2 + i % 2;
            f32 &total = partial[token * PANEL + lane() / 4 + i / 2 * 8];
            if (token < tokens) total = sums[i] * scales[i % 2] + (is_first ? 0.0f : total);
        }
    }
};

// A warp's share of its block's work. A slot is a panel, or with a gate each panel has two: its own, then the gate's.
struct Share {
    u32 chunks, slots, round;
    // The first slab and slot, and the steps to the next.
    u32 slab, slab_step, slot, slot_step;
};

// Fills a ring in the order in which it is emptied: by round, by slab, by slot, and by stage. Every 32 stages, each
// lane works out where one of the next lies, which leaves next to nothing to do for each.
struct Feeder {
    const StreamArgs &args;
    const Share &share;
    // Where the block's panels start. In shared memory.
    const u64 *panels;
    u32 next = 0, own_bytes;
    u64 own_address;

    DEVICE void look_ahead() {
        const u32 span = args.ring.span, has_gate = args.product.has_gate, stages = span == 1 ? 2 : span == 2 ? 1 : 0;
        const auto count = [](u32 first, u32 end, u32 step) {
            return end > first ? (end - first + step - 1) >> __popc(step - 1) : 0;
        };
        const u32 slabs = count(share.slab, divide_up(share.chunks, SLAB), share.slab_step),
                  index = (next + lane()) >> stages;
        const u32 per_round = greatest(slabs * count(share.slot, share.round, share.slot_step), 1u);
        const u32 round = index / per_round, start = round * share.round;
        const u32 slots = count(start + share.slot, least(start + share.round, share.slots), share.slot_step);
        const u32 within = index - round * per_round, slab = within / greatest(slots, 1u);
        const u32 slot = start + share.slot + (within - slab * slots) * share.slot_step;
        const u32 chunk = (share.slab + slab * share.slab_step) * SLAB + lane() * span % SLAB;
        own_bytes = slots > 0 && chunk < share.chunks ? least(span, share.chunks - chunk) * args.ring.chunk_bytes : 0;
        own_address = panels[slot & has_gate] + (u64(slot >> has_gate) * share.chunks + chunk) * args.ring.chunk_bytes;
    }

    DEVICE void feed(Ring &ring) {
        if (next % LANES == 0) look_ahead();
        ring.refill(__shfl_sync(ALL_LANES, own_address, next), __shfl_sync(ALL_LANES, own_bytes, next), true);
        ring.commit();
        next++;
    }
};

DEVICE void prefetch_next_launch(const Launch &launch) {
    for (u32 block = blockIdx.x; block < launch.next_blocks; block += gridDim.x) {
        const Portion next = global<Portion>(launch.next_portions)[block];
        for (u32 byte = 128 * threadIdx.x; byte < next.opening_bytes; byte += 128 * blockDim.x) {
            prefetch(next.opening[0] + byte);
            if (next.opening[1]) prefetch(next.opening[1] + byte);
        }
    }
}

template <class Tokens> DEVICE void stream_product(const Launch &launch) {
    const Portion portion = global<Portion>(launch.portions)[blockIdx.x];
    const Job<StreamArgs> job(launch);
    const StreamArgs &args = job.args;
    const Product &product = args.product;
    const u32 tokens = Tokens::TOKENS == 1 ? 1 : product.tokens, has_gate = product.has_gate, own_warp = warp();
    const u32 group = portion.group, first_panel = portion.first_panel, sharers = 1 << args.sharing;
    const Share share{args.ring.chunks, portion.panels << has_gate, args.round << has_gate, own_warp & (sharers - 1),
                      sharers,          own_warp >> args.sharing,   WARPS >> args.sharing};

    // Shared memory: each warp's squares and where its panels start, the rings, the sums as [sharer][slot][token][row],
    // and what a lone token's epilogue needs.
    f32 *squares = job.scratch<f32>();
    u64 *panels = reinterpret_cast<u64 *>(squares + WARPS * 8) + 2 * own_warp;
    u8 *rings = reinterpret_cast<u8 *>(squares + WARPS * (8 + 4));
    Ring ring(rings, args.ring, own_warp);
    f32 *partials = reinterpret_cast<f32 *>(rings + RING_HEAD_BYTES + WARPS * ring.stages * ring.stage_bytes);
    const auto partial = [&](u32 sharer, u32 slot) {
        return partials + (sharer * share.round + slot) * tokens * PANEL;
    };
    u64 *sinks = reinterpret_cast<u64 *>(partial(sharers, 0)) + lane();
    Operands *operands = reinterpret_cast<Operands *>(sinks - lane() + LANES) + lane();

    const bool has_experts = product.experts.layout.rank, starts_early = product.is_constant && !has_experts;
    if (!starts_early) job.wait();
    const i64 matrix = has_experts ? load_id(product.experts, group, -1) : group;
    Feeder feeder{args, share, panels};
    if (matrix >= 0) {
        const u64 skipped = u64(first_panel) * share.chunks * args.ring.chunk_bytes;
        if (lane() <= has_gate) panels[lane()] = locate(product.matrices[lane()], matrix) + skipped;
        __syncwarp();
#pragma unroll 1
        for (u32 stage = 0; stage < ring.stages; stage++) feeder.feed(ring);
    }
    Tokens input(args, group);
    const u32 dtype = product.matrices[0].dtype;
    if (starts_early) job.wait();

    for (u32 start = 0; start < share.slots; start += share.round) {
        const u32 slots = least(share.round, share.slots - start);
        const u32 first_row = (first_panel + (start >> has_gate)) * PANEL, row = first_row + 4 * lane();
        const u32 count = quad_count(row, least(first_row + (slots >> has_gate) * PANEL, product.rows));
        const u64 result = (u64(group) * tokens + least(own_warp, tokens - 1)) * product.rows + row;
        input.fetch(share.slab);
        // While the input is on its way, each warp gets ready one stage of the epilogue, and the last its store.
        if constexpr (Tokens::TOKENS == 1) {
            if (own_warp < product.chain.count)
                operands[own_warp * LANES] = gather(product.chain.stages[own_warp], result, count);
            if (own_warp == WARPS - 1) *sinks = locate_quad(product.chain.sink, result, count);
        }
        if (matrix >= 0 && share.slot < slots) {
            f32 own_squares = 0.0f;
            for (u32 slab = share.slab; slab * SLAB < share.chunks; slab += share.slab_step) {
                own_squares += input.take(slab);
                input.fetch(slab + share.slab_step);
                const u32 chunks = share.chunks - slab * SLAB;
                with_format(dtype, [&](auto format) {
                    using F = decltype(format);
#pragma unroll 1
                    for (u32 slot = share.slot; slot < slots; slot += share.slot_step) {
                        f32 sums[4] = {};
                        EACH(stage, SLAB / Tile<F>::SPAN) {
                            ring.wait();
                            if (stage * Tile<F>::SPAN < chunks)
                                input.template multiply<F>(sums, ring.tiles(), stage * Tile<F>::SPAN, chunks);
                            feeder.feed(ring);
                        }
                        input.template add<F>(partial(share.slab, slot), sums, tokens, slab == share.slab);
                    }
                });
            }
            if (args.input.is_normalised) {
                constexpr u32 LANES_PER_TOKEN = LANES / Tokens::TOKENS;
                own_squares = across_lanes(own_squares, Sum{}, LANES_PER_TOKEN);
                if (lane() % LANES_PER_TOKEN == 0) squares[own_warp * 8 + lane() / LANES_PER_TOKEN] = own_squares;
            }
        }
        if (start + slots == share.slots) prefetch_next_launch(launch);
        __syncthreads();

        // Each token's results are finished by one warp.
        if (own_warp < tokens) {
            Values<1> values{{}, {result}, {count}};
            Quad gates[1]{};
            if (count && matrix >= 0) {
                f32 total = 0.0f;
#pragma unroll 8
                for (u32 sharer = 0; sharer < sharers; sharer++) {
                    const f32 *sums = partial(sharer, lane() / 4 << has_gate) + own_warp * PANEL + lane() % 4 * 4;
                    const Quad own = *reinterpret_cast<const Quad *>(sums);
                    const Quad gate = *reinterpret_cast<const Quad *>(sums + has_gate * tokens * PANEL);
                    EACH(i, 4) values.quads[0][i] += own[i], gates[0][i] += gate[i];
                    total += squares[sharer * 8 + own_warp];
                }
                const f32 scale = args.input.is_normalised ? norm_scale(total, product.depth, args.input.eps) : 1.0f;
                EACH(i, 4) values.quads[0][i] *= scale, gates[0][i] *= scale;
            }
            if constexpr (Tokens::TOKENS == 1) {
                run_stages(product.chain, values, gates, [&](u32 stage, u32) { return operands[stage * LANES]; });
                store_quad_at(*sinks, product.chain.sink, result, count, values.quads[0]);
            } else {
                finish(product.chain, values, gates);
            }
        }
        if (start + slots < share.slots) __syncthreads();
    }
}

KERNEL(stream_one, WARPS *LANES, 1) { stream_product<OneToken>(launch); }
KERNEL(stream_few, WARPS *LANES, 1) { stream_product<FewTokens>(launch); }
