// Chains of stages with no product. Memory bounds their speed.
#pragma once

#include "stages.cuh"

// A warp's neighbouring quads. Finding a scattered value takes long, so each lane finds one at a time, and a few
// values take one round instead of four.
DEVICE Quad load_quads(const Table &source, u64 first, u64 end) {
    const u64 index = first + 4 * lane();
    if (source.values.quads != QUADS_SCATTERED) return load_quad(source, index, quad_count(index, end));
    Quad quad{};
#pragma unroll 1
    for (u32 round = 0; round < 4 && first + round * LANES < end; round++) {
        const u64 own = first + round * LANES + lane(), address = own < end ? locate(source, own) : 0;
        const f32 value = address ? load_value(address, source.values.dtype) : 0.0f;
        EACH(i, 4) {
            const f32 wanted = __shfl_sync(ALL_LANES, value, 4 * lane() + i);
            if (lane() / 8 == round) quad[i] = wanted;
        }
    }
    return quad;
}

// A warp's values from `first` on, of which each thread takes a quad.
DEVICE void map_warp(const MapArgs &args, u64 first) {
    const u64 index = first + 4 * lane();
    const u32 count = quad_count(index, args.length);
    Values<1> values{{load_quads(args.source, first, args.length)}, {index}, {count}};
    finish_alone(args.chain, values);
}

template <class AnyJob> DEVICE void map_quads(const AnyJob &job) {
    const MapArgs &args = job.args;
    if (args.length <= 4 * threads_of(job)) expect(args.chain, 4 * job.thread(), quad_count(4 * job.thread(), args.length));
    job.wait();
    for (u64 first = 4 * (job.thread() - lane()); first < args.length; first += 4 * threads_of(job)) {
        map_warp(args, first);
    }
}

// Rope for rows that several warps hold. A pair's values meet in `row`, in shared memory.
template <u32 N>
DEVICE void rotate_row(const Stage &rope, Values<N> &values, const Operands (&angles)[N], f32 *row, const u32 (&places)[N]) {
    const u32 half = rope.dims / 2;
    __syncthreads();
    EACH(n, N) *reinterpret_cast<Quad *>(row + places[n]) = values.quads[n];
    __syncthreads();
    EACH_VALUE(n, i) {
        const u32 place = places[n] + i, partner = !rope.variant ? place ^ 1 : place < half ? place + half : place - half;
        if (place < 2 * half) values.quads[n][i] = values.quads[n][i] * angles[n].first[i] + row[partner] * angles[n].second[i];
    }
}

// Norms and rope on rows that are too wide for a warp, but fit in the registers of a power of two of them.
template <class AnyJob> DEVICE void map_held_rows(const AnyJob &job) {
    constexpr u32 N = 2;
    const MapArgs &args = job.args;
    const Chain &chain = args.chain;
    const u32 width = chain.stages[args.wide_stage].width, holders = args.holders, warps = holders / LANES;
    const u32 own_row = threadIdx.x / holders, rows = blockDim.x / holders, holder = threadIdx.x & (holders - 1);
    const u32 places[N] = {4 * holder, 4 * (holder + holders)};
    f32 *spare = scratch_of<f32>(job), *row = spare + LANES + own_row * 4 * N * holders;
    Values<N> values;
    const auto find = [&](u64 first) {
        EACH(n, N) {
            const u64 start = first + own_row * width;
            values.index[n] = start + places[n], values.count[n] = start < args.length ? quad_count(places[n], width) : 0;
        }
    };
    const u64 start = u64(job.block) * rows * width, step = u64(job.blocks) * rows * width;
    find(start);
    if (args.length <= step)
        EACH(n, N) expect(chain, values.index[n], values.count[n]);
    job.wait();
#pragma unroll 1
    for (u64 first = start; first < args.length; find(first += step)) {
        EACH(n, N) values.quads[n] = load_quad(args.source, values.index[n], values.count[n]);
        // Each stage's operands are on their way while the one before it runs.
        Operands next[N] = {};
#pragma unroll 1
        for (u32 index = 0; index <= chain.count; index++) {
            Operands own[N];
            EACH(n, N) {
                own[n] = next[n];
                if (index < chain.count) next[n] = gather(chain.stages[index], values.index[n], values.count[n]);
            }
            if (index == 0) continue;
            const Stage &stage = chain.stages[index - 1];
            if (stage.width != width) {
                apply(stage, values, values.quads, own);
            } else if (stage.kind == STAGE_ROPE) {
                rotate_row(stage, values, own, row, places);
            } else {
                f32 squares = 0.0f;
                EACH_VALUE(n, i) squares += i < values.count[n] ? values.quads[n][i] * values.quads[n][i] : 0.0f;
                squares = across_lanes(squares, Sum{});
                if (warps > 1) {
                    __syncthreads();
                    if (lane() == 0) spare[threadIdx.x / LANES] = squares;
                    __syncthreads();
                    squares = across_lanes(spare[own_row * warps + (lane() & (warps - 1))], Sum{}, warps);
                }
                const f32 scale = norm_scale(squares, width, stage.a);
                EACH_VALUE(n, i) values.quads[n][i] *= scale;
            }
        }
        store(chain.sink, values);
    }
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
                Values<1> values{{load_quad(args.source, start + place, count)}, {start + place}, {count}};
                Quad no_gate[1]{}, &quad = values.quads[0];
#pragma unroll 1
                for (u32 stage = 0; stage < (pass == STORE ? args.chain.count : args.wide_stage + 1); stage++) {
                    if (stage != args.wide_stage) {
                        const Stage &own = args.chain.stages[stage];
                        apply(own, values, no_gate, {gather(own, start + place, count)});
                        continue;
                    }
                    EACH(i, 4) {
                        if (i >= count) continue;
                        if (is_softmax && pass != PEAK) quad[i] = exponential(quad[i] - peak);
                        folded = pass == PEAK ? fmaxf(folded, quad[i]) : folded + quad[i] * (is_softmax ? 1 : quad[i]);
                        quad[i] *= scale;
                    }
                }
                if (pass == STORE) store(args.chain.sink, values);
            }
            if (pass == PEAK) peak = softmax_peak(across_block(folded, Max{}, scratch_of<f32>(job)));
            if (pass == TOTAL) {
                const f32 total = across_block(folded, Sum{}, scratch_of<f32>(job));
                scale = is_softmax ? softmax_scale(total) : norm_scale(total, wide.width, wide.a);
            }
        }
    }
}
