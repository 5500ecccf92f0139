// The kernels around flash attention, and one for what that cannot do.

#include "attention.cuh"

// An additive mask is mostly a causal one or a window in disguise, and every head and layer has the same. Each block
// takes a row, and finds where its runs of seen keys start and end.
KERNEL(mask_spans, 1024) {
    const Job<SpansArgs> job(launch);
    const SpansArgs &args = job.args;
    const u64 row = locate(args.mask, blockIdx.x * args.key_count);
    const auto bias_at = [&](u32 key) {
        return key < args.key_count ? load_value(row + key * args.stride, args.mask.dtype) : negative_infinity();
    };
    job.wait();
    u32 first = ~0u, first_end = ~0u, second = 0, reach = 0, runs = 0;
#pragma unroll 4
    for (u32 key = threadIdx.x; key <= args.key_count; key += blockDim.x) {
        const f32 bias = bias_at(key);
        const bool is_seen = bias != negative_infinity(), was_seen = bias_at(key - 1) != negative_infinity();
        if (is_seen && !was_seen) first = least(first, key), second = key, runs++;
        if (was_seen && !is_seen) first_end = least(first_end, key), reach = key;
        if (is_seen && bias != 0.0f) runs = 3;
    }
    u32 *spare = scratch_of<u32>(job);
    first = ~across_block(~first, Max{}, spare), first_end = ~across_block(~first_end, Max{}, spare);
    second = across_block(second, Max{}, spare), reach = across_block(reach, Max{}, spare);
    runs = across_block(runs, Sum{}, spare);
    if (threadIdx.x == 0) {
        global<Span>(args.spans)[blockIdx.x] =
            runs == 2 ? Span{first, first_end, second, reach, false} : one_run(first, reach, runs > 2);
    }
}

// Merges the splits of flash attention where one block would take too long. Several lanes share a quad's splits.
KERNEL(merge_attention, 256) {
    const Job<AttentionArgs> job(launch);
    const AttentionArgs &args = job.args;
    const Tiling &tiling = args.tiling;
    const u32 width = args.caches[VALUES_CACHE].width, quads = tiling.pitch / 4 - 1, across = LANES / tiling.mergers;
    const u32 per_row = quads / across, rows = least(tiling.rows, args.tokens * args.group);
    job.wait();
    for (u32 item = grid_index() / LANES; item < tiling.blocks * rows * per_row; item += grid_size() / LANES) {
        const u32 block = item / per_row / rows, row = item / per_row % rows;
        const u32 quad = item % per_row * across + lane() % across;
        const BlockRows own(args, block);
        if (row >= own.count) continue;
        const u32 splits = __float_as_uint(partial_row(tiling, block, 0, row)[quads][2]);
        const u64 output = locate(args.output, query_of(args, own.head, own.first + row) * width);
        if (splits == 1) continue;
        Partial merged = merge_splits(tiling, block, row, quad, lane() / across, tiling.mergers, splits);
        for (u32 distance = across; distance < LANES; distance *= 2) {
            const auto other = [&](f32 value) { return __shfl_xor_sync(ALL_LANES, value, distance); };
            Quad sums;
            EACH(i, 4) sums[i] = other(merged.sums[i]);
            const f32 peak = other(merged.peak), total = other(merged.total);
            merged.add(sums, peak, total);
        }
        if (lane() < across && 4 * quad < width) global<Quad>(output)[quad] = merged.result();
    }
}

// Any type, layout and head size, in f32. Each warp takes a row and 128 values of its result, and 32 keys at a time.
KERNEL(attend_plainly, 128) {
    const Job<AttentionArgs> job(launch);
    const AttentionArgs &args = job.args;
    const Cache &keys = args.caches[KEYS_CACHE], &values = args.caches[VALUES_CACHE];
    const u32 rows = args.tokens * args.group, parts = divide_up(values.width, 4 * LANES);
    const u32 per_head = divide_up(rows * parts, blockDim.x / LANES), head = job.block / per_head;
    const u32 item = job.block % per_head * (blockDim.x / LANES) + warp(), row = item / parts;
    job.wait();
    if (row >= rows) return;
    const u64 query = query_of(args, head, row), first_slot = u64(head) * args.slots;
    const u64 mask = mask_of(args, head, row), pages = pages_of(args, head);
    const Span span = span_at(args, mask);
    const u32 column = (item % parts * LANES + lane()) * 4;
    const u32 count = quad_count(column, values.width);
    Partial result;
    for (u32 first = span.first; first < span.reach; first += LANES) {
        const u32 key = first + lane();
        f32 score = key < span.reach ? 0.0f : negative_infinity();
        if (key < span.reach && span.is_biased) score = load_value(mask + key * args.mask_stride, args.mask.dtype);
        const i32 slot = score == negative_infinity() ? -1 : slot_of(args, pages, key);
        f32 product = 0.0f;
        for (u32 at = 0; at < keys.width && slot >= 0; at += 4) {
            const Quad q = load_quad(args.queries, query * keys.width + at, quad_count(at, keys.width));
            const Quad k = cached_quad(keys.layout, (first_slot + slot) * keys.width + at, quad_count(at, keys.width));
            product += (q[0] * k[0] + q[1] * k[1]) + (q[2] * k[2] + q[3] * k[3]);
        }
        score += args.soft_cap == 0.0f ? product * args.scale : capped(product * args.scale, args.soft_cap);
        const f32 peak = fmaxf(result.peak, across_lanes(score, Max{})), shrink = exponential(result.peak - peak);
        const f32 weight = exponential(score - peak);
        result.peak = peak, result.total = result.total * shrink + across_lanes(weight, Sum{});
        EACH(i, 4) result.sums[i] *= shrink;
        for (u32 other = 0; other < LANES; other++) {
            const f32 own = __shfl_sync(ALL_LANES, weight, other);
            const i32 own_slot = __shfl_sync(ALL_LANES, slot, other);
            const Quad v =
                cached_quad(values.layout, (first_slot + own_slot) * values.width + column, own_slot < 0 ? 0 : count);
            EACH(i, 4) result.sums[i] += own * v[i];
        }
    }
    if (args.sinks.rank) {
        result.peak = fmaxf(result.peak * LOG2_E, LOWEST);
        result.add({}, sink_of(args, head, row), 1.0f);
    }
    store_quad(args.output, query * values.width + column, count, result.result());
}
