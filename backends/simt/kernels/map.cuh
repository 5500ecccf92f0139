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
    Quad no_gate[1]{};
    finish(args.chain, values, no_gate);
}

template <class AnyJob> DEVICE void map_quads(const AnyJob &job) {
    const MapArgs &args = job.args;
    job.wait();
    for (u64 first = 4 * (job.thread() - lane()); first < args.length; first += 4 * threads_of(job)) {
        map_warp(args, first);
    }
}

// Each block takes a row, for a chain with one norm or softmax that is too wide for a warp. The stages before it run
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
