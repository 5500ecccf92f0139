// Makes a product's input ready for the kernels of gemm.cuh and experts.cu, once for all of its weights.
//
// Each row gets a slot, and the rows that meet one matrix get neighbouring slots, from a multiple of eight. Values are
// stored as [chunk][slot][64 f16], exactly as a block wants them in shared memory: in the order of the packed weights'
// columns, and with the 16-byte units of each slot swizzled. So any batch's chunk is one plain copy. Narrow batches
// go straight to registers instead, so there each unit holds two steps of one lane.

#include "stages.cuh"
#include "tile.cuh"

// The sum of the earlier threads' values. `spare` has room for a value from each warp.
DEVICE u32 sum_before(u32 own, u32 *spare) {
    u32 sum = own;
    for (u32 distance = 1; distance < LANES; distance *= 2) {
        const u32 earlier = __shfl_sync(ALL_LANES, sum, lane() - distance);
        if (lane() >= distance) sum += earlier;
    }
    if (lane() == LANES - 1) spare[threadIdx.x / LANES] = sum;
    __syncthreads();
    return sum - own + across_lanes(lane() < threadIdx.x / LANES ? spare[lane()] : 0, Sum{});
}

// Sorts rows by expert, in one block. Id -1 counts as one more expert. Which slot a row gets has no effect on its
// result.
KERNEL(route, 1024) {
    const Job<RouteArgs> job(launch);
    const RouteArgs &args = job.args;
    const Prepared &prepared = args.prepared;
    const u32 experts = args.experts.count + 1;
    u32 *counts = scratch_of<u32>(job), *next_slots = counts + experts, *spare = next_slots + experts;
    Batch *batches = global<Batch>(prepared.batches);
    for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) counts[expert] = 0;
    job.wait();
    for (u32 batch = threadIdx.x; batch < prepared.batch_count; batch += blockDim.x) batches[batch].count = 0;
    __syncthreads();
    for (u64 row = threadIdx.x; row < args.rows; row += blockDim.x)
        atomicAdd(&counts[load_id(args.experts, row, -1) + 1], 1u);
    __syncthreads();
    // Each thread takes a run of experts, and learns by a scan how many slots and batches come before them.
    const u32 run = divide_up(experts, blockDim.x), first = threadIdx.x * run, end = least(first + run, experts);
    const u32 batch_rows = prepared.batch_rows;
    u32 slot = 0, batch = 0;
    for (u32 expert = first; expert < end; expert++)
        slot += divide_up(counts[expert], 8u) * 8, batch += divide_up(counts[expert], batch_rows);
    slot = sum_before(slot, spare), batch = sum_before(batch, spare + LANES);
    for (u32 expert = first; expert < end; expert++) {
        next_slots[expert] = slot;
        for (u32 own = 0; own < counts[expert]; own += batch_rows)
            batches[batch++] = {i32(expert) - 1, slot + own, least(batch_rows, counts[expert] - own)};
        slot += divide_up(counts[expert], 8u) * 8;
    }
    if (threadIdx.x == blockDim.x - 1) batches[prepared.batch_count].count = batch;
    __syncthreads();
    for (u64 row = threadIdx.x; row < args.rows; row += blockDim.x) {
        const u32 slot = atomicAdd(&next_slots[load_id(args.experts, row, -1) + 1], 1u);
        global<u32>(prepared.row_slots)[row] = slot;
        global<u32>(prepared.slot_rows)[slot] = row;
    }
}

// A quad of the input times its factors, and the sum of its own squares.
struct Weighed {
    Quad quad;
    f32 squares = 0.0f;

    DEVICE Weighed(const Quad &values, const Quad &factors) {
        EACH(i, 4) squares += values[i] * values[i], quad[i] = values[i] * factors[i];
    }
};

// From any layout. One call loads both: nvcc 13.0 takes the product of two calls' results for a square, and drops the
// `fabsf` around it.
OUT_OF_LINE Weighed weigh_loose(const Input &input, u64 start, u32 column, u32 depth) {
    const u32 count = quad_count(column, depth);
    return {load_quad(input.x, start + column, count),
            input.factor.rank ? load_quad(input.factor, start + column, count) : Quad{{1, 1, 1, 1}}};
}

// Each block takes a row. A thread's first quads stay in registers between finding the row's scale and using it.
KERNEL(prepare, PREPARE_THREADS, 2) {
    constexpr u32 KEPT = 8;
    const Job<PrepareArgs> job(launch, true);
    const Input &input = job.args.input;
    const Prepared &prepared = job.args.prepared;
    // A product with narrow batches starts once all before this launch are done, and so can read its routes at once.
    const bool is_narrow = prepared.batch_rows == NARROW_BATCH;
    if (!is_narrow) allow_next_launch();
    const u32 row = blockIdx.x, depth = prepared.depth, stride = 4 * blockDim.x, first = 4 * threadIdx.x;
    const u64 start = u64(row) * depth;
    const bool are_plain = job.args.are_plain, has_factor = input.factor.rank;
    const u64 x = locate(input.x, start), factor = has_factor ? locate(input.factor, start) : 0;
    // A norm's weights were last read a step ago, and may have left the cache.
    if (are_plain && has_factor && 8 * first < depth) prefetch(factor + 32 * first);
    u32 slot = row / prepared.tokens * prepared.group_slots + row % prepared.tokens;
    job.wait();
    if (is_narrow) allow_next_launch();
    if (prepared.row_slots) slot = global<u32>(prepared.row_slots)[row];
    f32 squares = 0.0f, peak = 0.0f;
    const auto plain = [&](u64 address, u32 column) {
        return column < depth ? global<Quad>(address)[column / 4] : Quad{};
    };
    const auto count_in = [&](const Weighed &own) {
        squares += own.squares;
        EACH(i, 4) peak = fmaxf(peak, fabsf(own.quad[i]));
        return own.quad;
    };
    const u32 rest = first + (are_plain ? KEPT * stride : 0);
#pragma unroll 1
    for (u32 column = rest; column < depth; column += stride) count_in(weigh_loose(input, start, column, depth));
    Quad kept[KEPT] = {};
    if (are_plain) {
        EACH(n, KEPT) kept[n] = plain(x, first + n * stride);
        EACH(part, KEPT / 2) {
            Quad factors[2];
            EACH(n, 2) factors[n] = has_factor ? plain(factor, first + (2 * part + n) * stride) : Quad{{1, 1, 1, 1}};
            EACH(n, 2) kept[2 * part + n] = count_in({kept[2 * part + n], factors[n]});
        }
    }

    const Scaling scaling(across_block(peak, Max{}, scratch_of<f32>(job)));
    const f32 norm =
        input.is_normalised ? norm_scale(across_block(squares, Sum{}, scratch_of<f32>(job)), depth, input.eps) : 1;
    if (threadIdx.x == 0) global<f32>(prepared.scales)[slot] = scaling.down * norm;

    const u32 padded = divide_up(depth, CHUNK) * CHUNK;
    // A thread's quads are whole chunks apart, so each has the same place in its line.
    u64 line = prepared.values + (u64(first / CHUNK) * prepared.slots + slot) * 2 * CHUNK;
    const u64 step = u64(stride / CHUNK) * prepared.slots * 2 * CHUNK;
    const u32 part = first / 16 % 4, pair = first % 16 / 2;
    const u32 word = is_narrow ? pair / 4 * 16 + 4 * part + pair % 4 : 4 * (pair ^ slot % 8) + part;
    const auto store = [&](Quad quad) {
        EACH(half, 2)
            global<u32>(line)[word ^ half * (is_narrow ? 1 : 4)] =
                to_pair(quad[2 * half] * scaling.up, quad[2 * half + 1] * scaling.up);
        line += step;
    };
    EACH(n, KEPT) {
        if (!are_plain || first + n * stride >= padded) break;
        store(kept[n]);
    }
#pragma unroll 1
    for (u32 column = rest; column < padded; column += stride) store(weigh_loose(input, start, column, depth).quad);
}
