// Ops that shorten an axis: sums, maxima, and top-k of short rows.
#pragma once

#include "ahead.cuh"

// Every `stride`th value of an axis, from `start` on.
OUT_OF_LINE double fold_scattered(const ReduceArgs &args, u64 first, u32 start, u32 stride) {
    constexpr u32 AT_ONCE = 4;
    const f32 identity = args.is_max ? negative_infinity() : 0.0f;
    double total = identity;
#pragma unroll 1
    for (u64 step = start; step < args.length; step += AT_ONCE * stride) {
        u64 addresses[AT_ONCE];
        f32 values[AT_ONCE];
        EACH(n, AT_ONCE)
            addresses[n] = locate(args.source, first + least(step + n * stride, args.length - 1) * args.inner.value);
        EACH(n, AT_ONCE) values[n] = load_value(addresses[n], args.source.dtype);
        EACH(n, AT_ONCE) {
            const double value = step + n * stride < args.length ? values[n] : identity;
            total = args.is_max ? Max{}(total, value) : total + value;
        }
    }
    return total;
}

// Its chain has no stage that needs other lanes.
template <class AnyJob> DEVICE void fold_axis(const AnyJob &job) {
    constexpr u32 AT_ONCE = 8;
    const ReduceArgs &args = job.args;
    const bool by_block = args.by_block, is_max = args.is_max;
    const u32 count = args.source.quads == QUADS_FLAT ? 4 : 1;
    const auto fold = [=](auto a, auto b) { return is_max ? Max{}(a, b) : a + b; };
    const f32 identity = is_max ? negative_infinity() : 0.0f;
    const u64 start = by_block ? job.block : count * job.thread();
    u64 output = start;
#pragma unroll 1
    do {
        const u64 first = output + divide(output, args.inner) * args.inner.value * (args.length - 1);
        const bool exists = output < args.outputs;
        Ahead ahead;
        ahead.find(args.chain, output, exists && !(by_block && threadIdx.x) ? count : 0);
        if (output == start) job.wait();
        if (!exists) return;
        Quad total{{identity, identity, identity, identity}};
        if (count == 1) {
            const double own = fold_scattered(args, first, by_block ? threadIdx.x : 0, by_block ? blockDim.x : 1);
            total[0] = by_block ? across_block(own, fold, scratch_of<double>(job)) : own;
        }
        ahead.fetch(args.chain);
        const Quad *next = global<Quad>(args.source.address) + first / 4;
#pragma unroll 1
        for (u32 step = 0; count == 4 && step < u32(args.length); step += AT_ONCE) {
            Quad quads[AT_ONCE];
            EACH(n, AT_ONCE) {
                quads[n] = step + n < u32(args.length) ? *next : Quad{{identity, identity, identity, identity}};
                next += args.inner.value / 4;
            }
            EACH(n, AT_ONCE)
                EACH(i, 4) total[i] = fold(total[i], quads[n][i]);
        }
        ahead.finish(args.chain, total);
    } while ((output += by_block ? job.blocks : count * threads_of(job)) < args.outputs);
}

// It is greater for a greater value.
DEVICE u32 order_of(f32 value) {
    const u32 bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

// A warp picks the best of a row of `f32`, one after another. Each lane holds N values.
template <u32 N> DEVICE u32 pick(const TopKArgs &args, u64 row) {
    u32 keys[N], left = 0, own = 0;
    EACH(n, N) {
        const bool exists = n * LANES + lane() < args.width;
        keys[n] = exists ? global<u32>(row)[n * LANES + lane()] : ~0u, left |= exists << n;
    }
    EACH(n, N) keys[n] = order_of(__uint_as_float(keys[n]));
#pragma unroll 1
    for (u32 rank = 0; rank < args.k; rank++) {
        u32 best = 0, lowest = ~0u;
        EACH(n, N) best = greatest(best, keys[n]);
        best = greatest_of_lanes(best);
        EACH(n, N) lowest = keys[n] == best && left >> n & 1 ? least(lowest, n * LANES + lane()) : lowest;
        const u32 index = ~greatest_of_lanes(~lowest);
        if (lane() == rank) own = index;
        if (lane() == index % LANES) left ^= 1 << index / LANES;
        EACH(n, N) keys[n] = index == n * LANES + lane() ? 0 : keys[n];
    }
    return own;
}

template <class AnyJob> DEVICE void pick_from_rows(const AnyJob &job) {
    const TopKArgs &args = job.args;
    const u64 row = job.thread() / LANES;
    const u64 source = locate(args.source, row * args.width), sink = locate(args.sink, row * args.k + lane());
    job.wait();
    if (row >= args.rows) return;
    const u32 own = args.width <= 2 * LANES   ? pick<2>(args, source)
                    : args.width <= 8 * LANES ? pick<8>(args, source)
                                              : pick<PICKED_ROW / LANES>(args, source);
    if (lane() < args.k) *global<i32>(sink) = own;
}
