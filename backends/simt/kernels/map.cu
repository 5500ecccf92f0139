// Ops that map values to as many others, alone or in chains. Memory bounds their speed.

#include "map.cuh"

KERNEL(map, 256) { map_quads(Job<MapArgs>(launch)); }
KERNEL(map_held, 512) { map_held_rows(Job<MapArgs>(launch)); }
KERNEL(map_rows, 1024) { map_whole_rows(Job<MapArgs>(launch)); }

// Passes take turns on a warp's values, so all but the first find them in the cache.
KERNEL(sweep, 256) {
    const Job<SweepArgs> job(launch);
    const SweepArgs &args = job.args;
    job.wait();
    for (u64 first = 4 * (grid_index() - lane()); first < args.passes[0].length; first += 4 * grid_size()) {
#pragma unroll 1
        for (u32 pass = 0; pass < args.count; pass++) {
            const MapArgs &own = args.passes[pass];
            const u64 index = first + 4 * lane();
            const u32 count = quad_count(index, own.length);
            Values<1> values{{load_quads(own.source, index, count)}, {index}, {count}};
            Quad no_gate[1]{};
            finish(own.chain, values, no_gate);
            // A scattered value is read by another lane than the one that stored it.
            __syncwarp();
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
        const u64 place = modulo(index, rope.head_length), half = rope.dims / 2;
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
        const i64 position = load_integer(args.positions, args.is_sectioned ? index : token);
        double turns = double(position) * global<double>(args.frequencies)[pair];
        if (args.factors.rank) turns /= *global<f32>(locate(args.factors, pair));
        f32 sine, cosine;
        sincospif(2.0f * f32(turns - rint(turns)), &sine, &cosine);
        f32 *row = global<f32>(args.table) + token * 2 * args.pitch;
        const u32 first = args.has_halves ? pair : 2 * pair, second = first + (args.has_halves ? pairs : 1);
        row[first] = row[second] = cosine * args.magnitude;
        row[args.pitch + first] = -sine * args.magnitude, row[args.pitch + second] = sine * args.magnitude;
    }
}
