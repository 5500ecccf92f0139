// Products with experts that have few tokens each, as when many sequences generate. Memory bounds their speed.
//
// A block of gemm.cuh would spend as long on starting such a tile as on multiplying it. Here warps stay for the whole
// product, and share nothing. A unit of work is a batch of up to eight tokens and two panels: neighbours, or one and
// its gate's. Each warp takes an equal run of units, and its ring streams on from one to the next.

#include "eight_tokens.cuh"
#include "results.cuh"

// The floats between two tokens' sums in a warp's shared memory.
constexpr u32 UNIT_PITCH = 2 * PANEL + 4;

// A warp's run of units.
struct Units {
    const GemmArgs &args;
    // In a batch.
    u32 strips;
    u32 first, end;

    DEVICE explicit Units(const GemmArgs &args)
        : args(args), strips(divide_up(args.product.rows, 2 * PANEL >> args.product.has_gate)) {
        const u32 all = batch(args.prepared.batch_count).count * strips;
        const u32 warps = gridDim.x * WARPS, own = blockIdx.x * WARPS + warp(), each = all / warps, rest = all % warps;
        // The warps that have one more are spread over all blocks.
        first = uniform(own * each + own * rest / warps), end = uniform((own + 1) * each + (own + 1) * rest / warps);
    }

    // It is read before the block's wait, so it must not come from the multiprocessor's own cache.
    DEVICE const volatile Batch &batch(u32 index) const { return global<Batch>(args.prepared.batches)[index]; }

    // A side past the matrix's edge repeats the last panel, and its sums are not stored.
    DEVICE u32 panel(u32 unit, u32 side) const {
        const u32 strip = unit % strips;
        return least(args.product.has_gate ? strip : 2 * strip + side, (args.product.rows - 1) / PANEL);
    }
};

// Where a stage of a ring comes from.
struct Source {
    u64 address;
    u32 bytes;
};

// Stages are emptied by unit, by slab, by side, and then in order.
OUT_OF_LINE Source source_of(Units units, u32 index) {
    const Product &product = units.args.product;
    const RingShape &ring = units.args.ring;
    const u32 in_slab = SLAB / ring.span, in_unit = 2 * in_slab * divide_up(ring.chunks, SLAB);
    const u32 unit = units.first + index / in_unit, turn = index % in_unit / in_slab, side = turn % 2;
    const u32 chunk = turn / 2 * SLAB + index % in_slab * ring.span;
    if (unit >= units.end || chunk >= ring.chunks) return {};
    const u64 matrix =
        locate(product.matrices[side & product.has_gate], greatest(+units.batch(unit / units.strips).matrix, 0));
    return {matrix + (u64(units.panel(unit, side)) * ring.chunks + chunk) * ring.chunk_bytes,
            least(ring.span, ring.chunks - chunk) * ring.chunk_bytes};
}

// Every 32 stages, each lane finds the source of one.
struct Feeder {
    u32 next = 0;
    Source own;

    DEVICE void feed(Ring &ring, const Units &units) {
        if (next % LANES == 0) own = source_of(units, next + lane());
        ring.refill(from_lane(own.address, next), __shfl_sync(ALL_LANES, own.bytes, next));
        ring.commit();
        next++;
    }
};

// Runs the epilogue on a unit's sums, for four tokens at a time or with a gate for all. Each lane brings one token's
// origin.
OUT_OF_LINE void finish_unit(u32 sums_place, u32 first_row, u32 tokens, Origin origin) {
    const Product &product = shared_at<GemmArgs>(0)->product;
    const u32 has_gate = product.has_gate, quads = 2 * PANEL / 4 >> has_gate, column = 4 * (lane() & (quads - 1));
#pragma unroll 1
    for (u32 token = lane() >> (3 - has_gate), done = 0; done < tokens; token += 4, done += 4 << has_gate) {
        const u32 row = __shfl_sync(ALL_LANES, origin.row, token);
        Ahead ahead;
        ahead.find(product.chain, u64(row) * product.rows + first_row + column,
                   token < tokens ? quad_count(first_row + column, product.rows) : 0);
        ahead.fetch(product.chain);
        const Quad *sums = shared_at<Quad>(sums_place + sizeof(f32) * (token * UNIT_PITCH + column));
        finish_quad(product.chain, ahead, sums[0], sums[has_gate * PANEL / 4],
                    __shfl_sync(ALL_LANES, origin.scale, token));
    }
}

KERNEL(experts, THREADS, 2) {
    const Job<GemmArgs> job(launch);
    const GemmArgs &args = job.args;
    const Prepared &prepared = args.prepared;
    const RingShape shape{uniform(args.ring.chunks), uniform(args.ring.span), uniform(args.ring.chunk_bytes),
                          uniform(args.ring.stages)};
    // Shared memory: the rings, and each warp's sums as [token][row].
    Ring ring(job.scratch(), shape, warp());
    f32 *tile = reinterpret_cast<f32 *>(job.scratch() + RING_HEAD_BYTES + WARPS * ring.stages * ring.stage_bytes) +
                warp() * NARROW_BATCH * UNIT_PITCH;
    // Only the tokens are not there yet: `prepare` sees to that.
    const Units units(args);
    Feeder feeder;
#pragma unroll 1
    while (feeder.next < ring.stages) feeder.feed(ring, units);
    job.wait();

#pragma unroll 1
    for (u32 unit = units.first; unit < units.end; unit++) {
        const Batch batch = global<Batch>(prepared.batches)[unit / units.strips];
        // A token that does not exist repeats the last.
        const Origin origin(prepared, batch, least(lane(), batch.count - 1));
        u64 line = prepared.values + u64(batch.slot + least(lane() / 4, batch.count - 1)) * 2 * CHUNK + lane() % 4 * 16;
        const u64 stride = u64(prepared.slots) * 2 * CHUNK;
        // The two sides change places after each turn, so that one copy of the code serves both.
        f32 totals[2][4] = {};
        with_common_format(uniform(args.product.matrices[0].dtype), [&](auto format) {
            using F = decltype(format);
#pragma unroll 1
            for (u32 chunk = 0; chunk < shape.chunks; chunk += SLAB) {
                const u32 left = shape.chunks - chunk;
                Steps b;
                EACH(within, SLAB) {
                    EACH(half, 2) set_two_steps(b, 2 * within + half, global<uint4>(line)[4 * half]);
                    if (Tile<F>::CHUNKS == SLAB || within + 1 < left) line += stride;
                }
#pragma unroll 1
                for (u32 side = 0; side < 2; side++) {
                    f32 sums[4] = {};
                    EACH(stage, SLAB / Tile<F>::SPAN) {
                        ring.wait();
                        if (stage * Tile<F>::SPAN < left)
                            multiply_stage<F>(sums, b, ring.tiles(), stage * Tile<F>::SPAN, left);
                        feeder.feed(ring, units);
                    }
                    EACH(i, 4) sums[i] += totals[0][i], totals[0][i] = totals[1][i], totals[1][i] = sums[i];
                }
            }
        });
        __syncwarp();
        EACH(side, 2)
            EACH(i, 4)
                tile[(lane() % 4 * 2 + i % 2) * UNIT_PITCH + side * PANEL + lane() / 4 + i / 2 * 8] =
                    batch.matrix < 0 ? 0.0f : totals[side][i];
        __syncwarp();
        finish_unit(place_of(tile), units.panel(unit, 0) * PANEL, uniform(batch.count), origin);
    }
}
