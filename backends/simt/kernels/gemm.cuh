// Products with many tokens. The tensor cores bound their speed.
//
// A block multiplies eight panels, one for each warp, by a batch of 32 to 128 prepared tokens. With a gate, four of
// the panels are the gate's. A warp streams its panel through its own ring and unpacks it in registers, where it is the
// `a` of the products. The tokens are `b`, and all warps read them from one queue in shared memory. Two blocks share a
// multiprocessor, so that one can unpack or store while the other multiplies.
//
// When there are too few tiles to fill the device, several blocks share a tile's columns, and splits.cu finishes it.
#pragma once

#include "results.cuh"
#include "tile.cuh"

constexpr u32 LINE = 2 * CHUNK, MOST_STAGES = 8;

// What a warp multiplies.
struct Work {
    u64 weights, tokens, token_stride;
    u32 chunks, chunk_bytes, span, token_bytes;
    u32 fed = 0;

    DEVICE void feed(Ring &ring) {
        ring.refill(weights + u64(fed) * chunk_bytes, fed < chunks ? least(span, chunks - fed) * chunk_bytes : 0);
        fed += span;
    }
};

#ifdef HOPPER_PATH

// The tokens' queue. The copy engine fills it, and the products run while warps unpack. The last warp to be done with
// a stage orders its refill: a warp of its own for that would cost the others a quarter of their registers.
//
// A warp runs its instructions one after another, so each that is not unpacking delays its next product. All the
// bookkeeping is therefore on uniform values, which have registers and an ALU of their own.
template <u32 TOKENS> struct Pipeline {
    static constexpr u32 STAGE_BYTES = TOKENS * LINE;
    u8 *memory;
    Barrier *filled;
    u32 stages, stage = 0, previous, parity = 0;
    Lines lines[SLAB];

    DEVICE Pipeline(u8 *memory, u64 *barriers, u32 stages)
        : memory(memory), filled(reinterpret_cast<Barrier *>(barriers)), stages(stages), previous(stages - 1) {
        if (threadIdx.x < stages) filled[threadIdx.x].initialise(1), *leavers(threadIdx.x) = 0;
        __syncthreads();
    }

    DEVICE u32 *leavers(u32 stage) const { return reinterpret_cast<u32 *>(filled + MOST_STAGES) + stage; }

    DEVICE void fill(const Work &work, u32 chunk, u32 into) {
        if (chunk >= work.chunks || !is_elected()) return;
        filled[into].arrive_with_copy(memory + into * STAGE_BYTES, work.tokens + chunk * work.token_stride,
                                      work.token_bytes);
    }

    // The first chunk leaves the last stage, and so fills it.
    DEVICE void start(const Work &work) {
        if (const u32 own = warp(); own < previous) fill(work, own, own);
    }

    template <class F> DEVICE void multiply(f32 (&sums)[TOKENS / 8][4], Work &work, Ring &ring, u32 chunk, u32 within) {
        using T = Tile<F>;
        if (within == 0) ring.wait();
        u32 a[4][4];
        // A tile's chunks share most of the work of finding their scales.
        if constexpr (T::CHUNKS == SLAB) {
            if (within == 0)
                EACH(own, SLAB) lines[own] = T::lines_of(ring.tiles(), own);
            T::unpack(a, {ring.tiles(), within}, lines[within]);
        } else {
            T::unpack(a, ring.tiles(), within);
        }
        // Moved among the products, unpacking would make them run one by one.
        EACH(pair, 16) settle(a[pair / 4][pair % 4]);
        filled[stage].wait(parity);
        warpgroup_wait(sums);
        const u32 left = count_warp(leavers(previous), WARPS - 1);
        warpgroup_fence();
        EACH(step, 4) warpgroup_mma(sums, a[step], describe_matrix(memory, stage * (STAGE_BYTES / 16) + 2 * step));
        warpgroup_commit();

        if (is_true_in_any_lane(left == WARPS - 1)) fill(work, chunk - 1 + stages, previous);
        if (within + 1 == Tile<F>::SPAN) work.feed(ring);
        previous = stage;
        if (++stage == stages) stage = 0, parity ^= 1;
    }

    DEVICE void drain(f32 (&sums)[TOKENS / 8][4]) { warpgroup_fence(), warpgroup_wait(sums); }
};

#else

// The tokens' queue, which all threads fill. Each chunk makes one group of copies, with any weights that are due, so
// the host makes the ring reach at least as many chunks ahead as this queue does.
template <u32 TOKENS> struct Pipeline {
    u8 *memory;
    u32 stages, stage = 0;

    DEVICE Pipeline(u8 *memory, u64 *, u32 stages) : memory(memory), stages(stages) {}

    DEVICE void fill(const Work &work, u32 chunk, u32 into) {
        EACH(part, TOKENS * LINE / 16 / THREADS) {
            const u32 byte = 16 * (threadIdx.x + part * THREADS);
            if (chunk < work.chunks && byte < work.token_bytes) {
                start_copy(memory + into * TOKENS * LINE + byte, work.tokens + chunk * work.token_stride + byte);
            }
        }
        commit_copies();
    }

    DEVICE void start(const Work &work) {
        for (u32 chunk = 0; chunk + 1 < stages; chunk++) fill(work, chunk, chunk);
    }

    template <class F> DEVICE void multiply(f32 (&sums)[TOKENS / 8][4], Work &work, Ring &ring, u32 chunk, u32 within) {
        if (within == 0 && chunk > 0) work.feed(ring);
        wait_for_copies(stages - 2);
        __syncthreads();
        fill(work, chunk + stages - 1, stage == 0 ? stages - 1 : stage - 1);
        u32 a[4][4];
        Tile<F>::unpack(a, ring.tiles(), within);
        const u8 *line = memory + (stage * TOKENS + lane() % 8) * LINE;
        EACH(part, TOKENS / 32) {
            if (part > 0 && 32 * part * LINE >= work.token_bytes) break;
            EACH(half, 2)
                EACH(index, 4) {
                    const u32 tile = 4 * part + index;
                    u32 b[4];
                    load_matrices(b, line + 8 * tile * LINE + 16 * ((4 * half + lane() / 8) ^ lane() % 8));
                    mma(sums[tile], a[2 * half], b[0], b[1]);
                    mma(sums[tile], a[2 * half + 1], b[2], b[3]);
                }
        }
        stage = stage + 1 == stages ? 0 : stage + 1;
    }

    DEVICE void drain(f32 (&)[TOKENS / 8][4]) {}
};

#endif

#ifdef COMPACT_GEMM
// The format is chosen for each chunk, so that all formats share one loop.
struct JobsFormat {};

template <> struct Tile<JobsFormat> {
    static DEVICE void unpack(u32 (&a)[4][4], const u8 *tiles, u32 chunk) {
        const u32 dtype = reinterpret_cast<const GemmArgs *>(shared_memory())->product.matrices[0].dtype;
        with_format(dtype, [&](auto format) { Tile<decltype(format)>::unpack(a, tiles, chunk); });
    }
};
#endif

template <u32 TOKENS, Formats FORMATS> DEVICE void gemm(const Launch &launch) {
    const Job<GemmArgs> job(launch);
    const GemmArgs &args = job.args;
    const Product &product = args.product;
    const Prepared &prepared = args.prepared;
    const u32 own_warp = warp(), has_gate = product.has_gate, width = WARPS * PANEL >> has_gate;
    // Neighbouring blocks need the same weights, so memory gives them once.
    const u32 split = job.block % args.splits, index = job.block / args.splits;
    const u32 first_row = index / prepared.batch_count * width;

    // Shared memory: each token's origin, barriers, the rings and the tokens' queue. The sums replace the
    // stages of the last two.
    Origin *origins = shared_at<Origin>(ORIGINS_PLACE);
    u64 *barriers = reinterpret_cast<u64 *>(origins + TOKENS);
    u8 *rings = reinterpret_cast<u8 *>(barriers + 2 * MOST_STAGES);
    const RingShape shape{uniform(args.ring.chunks), uniform(args.ring.span), uniform(args.ring.chunk_bytes),
                          uniform(args.ring.stages)};
    Ring ring(rings, shape, own_warp);
    u8 *queue = rings + RING_HEAD_BYTES + WARPS * ring.stages * ring.stage_bytes;
    Pipeline<TOKENS> pipeline(queue + -shared_address(queue) % 1024, barriers, uniform(args.input_stages));
    f32 *tile = reinterpret_cast<f32 *>(rings + RING_HEAD_BYTES);

    const bool starts_early = product.is_constant && !prepared.batches;
    if (!starts_early) job.wait();
    const Batch batch = batch_of(prepared, index % prepared.batch_count);
    if (uniform(batch.count) == 0) return;

    const u32 slabs = divide_up(args.ring.chunks, SLAB), first_chunk = slabs * split / args.splits * SLAB;
    const u32 end_chunk =
        batch.matrix < 0 ? first_chunk : least(slabs * (split + 1) / args.splits * SLAB, args.ring.chunks);
    // A warp past the matrix's edge repeats the last panel, and its sums are not stored.
    const u32 panel = least(first_row / PANEL + own_warp % (width / PANEL), (product.rows - 1) / PANEL);
    const u64 matrix = locate(product.matrices[has_gate & own_warp / 4], greatest(batch.matrix, 0));
    const u64 token_stride = u64(prepared.slots) * LINE;
    Work work{uniform(matrix + (u64(panel) * shape.chunks + first_chunk) * shape.chunk_bytes),
              uniform(prepared.values + first_chunk * token_stride + u64(batch.slot) * LINE),
              uniform(token_stride),
              uniform(end_chunk - first_chunk),
              shape.chunk_bytes,
              shape.span,
              uniform(divide_up(batch.count, 8u) * 8 * LINE)};
    for (u32 stage = 0; stage < ring.stages; stage++) work.feed(ring), ring.commit();
    if (starts_early) job.wait();

    pipeline.start(work);
    if (args.splits == 1 && threadIdx.x < batch.count) origins[threadIdx.x] = Origin(prepared, batch, threadIdx.x);
#ifdef COMPACT_GEMM
    f32 sums[TOKENS / 8][4] = {};
#pragma unroll 1
    for (u32 next = 0; next < work.chunks; next++)
        pipeline.template multiply<JobsFormat>(sums, work, ring, next, next & (work.span - 1));
    __syncthreads();
    EACH(part, TOKENS / 8)
        EACH(i, 4)
            tile[(8 * part + lane() % 4 * 2 + i % 2) * PITCH + own_warp * PANEL + lane() / 4 + i / 2 * 8] =
                sums[part][i];
#else
    with_format<FORMATS>(uniform(product.matrices[0].dtype), [&](auto format) {
        using F = decltype(format);
        f32 sums[TOKENS / 8][4] = {};
        // The assembler lets products overlap only in a loop that starts drained and has no other exit.
        pipeline.drain(sums);
        u32 next = 0;
#pragma unroll 1
        for (; next + SLAB <= work.chunks; next += SLAB) {
            EACH(chunk, SLAB) pipeline.template multiply<F>(sums, work, ring, next + chunk, chunk % Tile<F>::SPAN);
        }
        pipeline.drain(sums);
#pragma unroll 1
        for (; Tile<F>::CHUNKS < SLAB && next < work.chunks; next++) {
            pipeline.template multiply<F>(sums, work, ring, next, next % Tile<F>::SPAN);
            pipeline.drain(sums);
        }
        __syncthreads();
        f32 *own = tile + lane() % 4 * 2 * PITCH + own_warp * PANEL + lane() / 4;
        EACH(part, TOKENS / 8)
            EACH(i, 4) own[(8 * part + i % 2) * PITCH + i / 2 * 8] = sums[part][i];
    });
#endif
    __syncthreads();
    if (args.splits > 1) {
        Quad *own = split_sums(args, index, split) + lane();
        for (u32 token = own_warp; token < batch.count; token += WARPS)
            own[token * TILE_QUADS] = reinterpret_cast<Quad *>(tile + token * PITCH)[lane()];
    } else if (args.is_separable) {
        finish_by_rows<TOKENS>(place_of(tile), first_row, batch.count);
    } else {
        finish_by_quads(place_of(tile), first_row, batch.count);
    }
}
