// Chains of stages with no product. Memory bounds their speed.
#pragma once

#include "ahead.cuh"

// A warp's neighbouring quads. Finding a scattered value takes long, so each lane finds one at a time, and a few
// values take one round instead of four.
OUT_OF_LINE Quad load_quads(const Table &source, u64 index, u32 count) {
    if (source.values.quads != QUADS_SCATTERED) return load_quad(source, index, count);
    const u64 first = index - 4 * lane();
    const u32 length = greatest_of_lanes(count ? 4 * lane() + count : 0);
    Quad quad{};
#pragma unroll 1
    for (u32 round = 0; round * LANES < length; round++) {
        const u32 own = round * LANES + lane();
        const u64 address = own < length ? locate(source, first + own) : 0;
        const f32 value = address ? load_value(address, source.values.dtype) : 0.0f;
        EACH(i, 4) {
            const f32 wanted = __shfl_sync(ALL_LANES, value, 4 * lane() + i);
            if (lane() / 8 == round) quad[i] = wanted;
        }
    }
    return quad;
}

// One quad of a pass, from its source to its sink.
struct Mapped : Ahead {
    u64 source;

    static DEVICE bool is_plain(const Table &table) {
        const Layout &own = table.values;
        return own.quads != QUADS_SCATTERED && own.dtype == TYPE_F32 && own.strides[0] && !table.row_length.value;
    }

    DEVICE void find(const MapArgs &args, u64 own_index, u32 own_count) {
        Ahead::find(args.chain, own_index, own_count);
        source = count && is_plain(args.source) ? find_spot(args.source, index).quad : 0;
    }

    // A call would wait for the loads before it, so the source's comes first.
    DEVICE Quad fetch(const MapArgs &args) {
        Quad quad{};
        if (!is_plain(args.source)) quad = load_quads(args.source, index, count);
        if (source) quad = *global<Quad>(source);
        Ahead::fetch(args.chain);
        return quad;
    }
};

template <class AnyJob> DEVICE void map_quads(const AnyJob &job) {
    const MapArgs &args = job.args;
    const u64 start = 4 * job.thread();
#pragma unroll 1
    for (u64 index = start;; index += 4 * threads_of(job)) {
        Mapped own;
        own.find(args, index, quad_count(index, args.length));
        if (index == start) own.expect(), job.wait();
        if (index - 4 * lane() >= args.length) return;
        own.finish(args.chain, own.fetch(args));
    }
}

// Norms and rope on rows that are too wide for a warp, but fit in the registers of a power of two of them.
template <class AnyJob> DEVICE void map_held_rows(const AnyJob &job) {
    constexpr u32 N = 2;
    const MapArgs &args = job.args;
    const Chain &chain = args.chain;
    const u32 width = chain.stages[args.wide_stage].width, holders = args.holders, warps = holders / LANES;
    const u32 own_row = threadIdx.x / holders, holder = threadIdx.x & (holders - 1);
    const u32 places[N] = {4 * holder, 4 * (holder + holders)};
    f32 *spare = scratch_of<f32>(job), *row = spare + LANES + own_row * 4 * N * holders;
    const auto meet = [&] { warps > 1 ? __syncthreads() : __syncwarp(); };
    const u64 start = u64(job.block) * args.block_rows * width;
    u64 first = start;
#pragma unroll 1
    do {
        const u64 own_first = first + own_row * width;
        const bool exists = own_row < args.block_rows && own_first < args.length;
        Mapped own[N];
        EACH(n, N) own[n].find(args, own_first + places[n], exists ? quad_count(places[n], width) : 0);
        if (first == start) own[0].expect(), own[1].expect(), job.wait();
        if (!exists && warps == 1) return;
        Quad quads[N];
        EACH(n, N) quads[n] = own[n].fetch(args);
#pragma unroll 1
        for (u32 index = 0; index < chain.count; index++) {
            const Stage &stage = chain.stages[index];
            if (stage.width != width) {
                EACH(n, N) quads[n] = own[n].apply(stage, quads[n], own[n].take(chain, index));
            } else if (stage.kind == STAGE_ROPE) {
                // A pair's values meet in shared memory. The host lets halves come here only in whole quads.
                const u32 half = stage.dims / 2;
                meet();
                EACH(n, N) *reinterpret_cast<Quad *>(row + places[n]) = quads[n];
                meet();
                EACH(n, N) {
                    const Operands angles = own[n].take(chain, index);
                    Quad &quad = quads[n], partners{{quad[1], quad[0], quad[3], quad[2]}};
                    if (places[n] >= 2 * half) continue;
                    if (stage.variant)
                        partners =
                            *reinterpret_cast<Quad *>(row + places[n] + (places[n] < half ? i32(half) : -i32(half)));
                    EACH(i, 4) quad[i] = quad[i] * angles.first[i] + partners[i] * angles.second[i];
                }
            } else {
                f32 squares = 0.0f;
                EACH_VALUE(n, i) squares += i < own[n].count ? quads[n][i] * quads[n][i] : 0.0f;
                squares = across_lanes(squares, Sum{});
                if (warps > 1) {
                    __syncthreads();
                    if (lane() == 0) spare[threadIdx.x / LANES] = squares;
                    __syncthreads();
                    squares = across_lanes(lane() < warps ? spare[own_row * warps + lane()] : 0.0f, Sum{});
                }
                const f32 scale = norm_scale(squares, width, stage.a);
                EACH_VALUE(n, i) quads[n][i] *= scale;
            }
        }
        EACH(n, N) own[n].store(chain.sink, quads[n]);
    } while ((first += u64(job.blocks) * args.block_rows * width) < args.length);
}

// Each block takes a row, for a chain with one norm or softmax that is wider still. The stages before it run
// again in each pass, which costs less than keeping a row of any length.
template <class AnyJob> DEVICE void map_whole_rows(const AnyJob &job) {
    const MapArgs &args = job.args;
    const Stage &wide = args.chain.stages[args.wide_stage];
    const bool is_softmax = wide.kind == STAGE_SOFTMAX;
    enum { PEAK, TOTAL, STORE };
    job.wait();
    for (u64 start = job.block * wide.width; start < args.length; start += job.blocks * wide.width) {
        f32 peak = 0.0f, scale = 0.0f;
#pragma unroll 1
        for (u32 pass = is_softmax ? PEAK : TOTAL; pass <= STORE; pass++) {
            f32 folded = pass == PEAK ? negative_infinity() : 0.0f;
            for (u64 place = 4 * threadIdx.x; place < wide.width; place += 4 * blockDim.x) {
                const u32 count = quad_count(place, wide.width);
                Quad quad = load_quad(args.source, start + place, count);
#pragma unroll 1
                for (u32 stage = 0; stage < (pass == STORE ? args.chain.count : args.wide_stage + 1); stage++) {
                    if (stage != args.wide_stage) {
                        const Stage &own = args.chain.stages[stage];
                        quad = apply_to_quad(own, quad, start + place, gather_late(own, start + place, count));
                        continue;
                    }
                    EACH(i, 4) {
                        if (i >= count) continue;
                        if (is_softmax && pass != PEAK) quad[i] = exponential(quad[i] - peak);
                        folded = pass == PEAK ? fmaxf(folded, quad[i]) : folded + quad[i] * (is_softmax ? 1 : quad[i]);
                        quad[i] *= scale;
                    }
                }
                if (pass == STORE) store_quad(args.chain.sink, start + place, count, quad);
            }
            if (pass == PEAK) peak = softmax_peak(across_block(folded, Max{}, scratch_of<f32>(job)));
            if (pass == TOTAL) {
                const f32 total = across_block(folded, Sum{}, scratch_of<f32>(job));
                scale = is_softmax ? softmax_scale(total) : norm_scale(total, wide.width, wide.a);
            }
        }
    }
}
