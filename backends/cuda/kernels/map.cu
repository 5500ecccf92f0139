// Ops that map values to as many others, alone or in chains. Memory bounds their speed.

#include "stages.cuh"

// Each thread takes a quad.
KERNEL(map, 256) {
    const Job<MapArgs> job(launch);
    const MapArgs &args = job.args;
    job.wait();
    for (u64 first = 4 * (grid_index() - lane()); first < args.length; first += 4 * grid_size()) {
        const u64 index = first + 4 * lane();
        const u32 count = quad_count(index, args.length);
        Values<1> values{{load_quad(args.source, index, count)}, {index}, {count}};
        Quad no_gate[1]{};
        finish(args.chain, values, no_gate);
    }
}

// Each block takes a row, for a chain with one norm or softmax that is too wide for a warp. The stages before it run
// again in each pass, which costs less than keeping a row of any length.
KERNEL(map_rows, 1024) {
    const Job<MapArgs> job(launch);
    const MapArgs &args = job.args;
    const Stage &wide = args.chain.stages[args.wide_stage];
    const bool is_softmax = wide.kind == STAGE_SOFTMAX;
    enum { PEAK, TOTAL, STORE };
    job.wait();
    for (u64 start = blockIdx.x * wide.width; start < args.length; start += gridDim.x * wide.width) {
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
            if (pass == PEAK) peak = softmax_peak(across_block(folded, Max{}, job.scratch<f32>()));
            if (pass == TOTAL) {
                const f32 total = across_block(folded, Sum{}, job.scratch<f32>());
                scale = is_softmax ? softmax_scale(total) : norm_scale(total, wide.width, wide.a);
            }
        }
    }
}

// Rope alone, for heads whose pairs do not fall within a warp's quads. Each thread takes a pair, or one other value.
KERNEL(rotate_pairs, 256) {
    const Job<MapArgs> job(launch);
    const MapArgs &args = job.args;
    const Stage &rope = args.chain.stages[0];
    job.wait();
    for (u64 index = grid_index(); index < args.length; index += grid_size()) {
        const u64 place = modulo(index, rope.width), half = rope.dims / 2;
        if (place >= rope.dims) {
            scatter_quad(args.chain.sink, index, 1, gather_quad(args.source, index, 1));
        } else if (rope.variant ? place < half : place % 2 == 0) {
            const u64 partner = index + (rope.variant ? half : 1);
            const f32 a = gather_quad(args.source, index, 1)[0], b = gather_quad(args.source, partner, 1)[0];
            const f32 *angles = angles_of(rope, index) + place;
            const f32 cosine = angles[0], negated_sine = angles[4 * divide_up<u64>(rope.dims, 4)];
            scatter_quad(args.chain.sink, index, 1, {{a * cosine + b * negated_sine}});
            scatter_quad(args.chain.sink, partner, 1, {{b * cosine - a * negated_sine}});
        }
    }
}

// Sines cost far more than rotating, and every head and layer needs the same ones. Each thread takes a pair.
KERNEL(rope_table, 256) {
    const Job<RopeTableArgs> job(launch);
    const RopeTableArgs &args = job.args;
    const u32 pairs = args.dims / 2;
    job.wait();
    for (u64 index = grid_index(); index < args.tokens * pairs; index += grid_size()) {
        const u64 token = divide(index, pairs);
        const u32 pair = index - token * pairs;
        // Positions reach the millions, so whole turns are taken off in f64.
        double turns = double(load_integer(args.positions, token)) * global<double>(args.frequencies)[pair];
        if (args.factors.rank) turns /= *global<f32>(locate(args.factors, pair));
        f32 sine, cosine;
        sincospif(2.0f * f32(turns - rint(turns)), &sine, &cosine);
        f32 *row = global<f32>(args.table) + token * 2 * args.pitch;
        const u32 first = args.has_halves ? pair : 2 * pair, second = first + (args.has_halves ? pairs : 1);
        row[first] = row[second] = cosine * args.magnitude;
        row[args.pitch + first] = -sine * args.magnitude, row[args.pitch + second] = sine * args.magnitude;
    }
}
