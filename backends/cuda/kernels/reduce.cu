// Ops that shorten an axis: sums, maxima and top-k.

#include "layout.cuh"

template <class Fold> DEVICE void reduce_with(const Job<ReduceArgs> &job, Fold fold, double identity) {
    const ReduceArgs &args = job.args;
    const bool by_block = args.by_block;
    for (u64 output = by_block ? blockIdx.x : grid_index(); output < args.outputs;
         output += by_block ? gridDim.x : grid_size()) {
        const u64 outer = divide(output, args.inner), first = output + outer * args.inner * (args.length - 1);
        double total = identity;
#pragma unroll 8
        for (u64 step = by_block ? threadIdx.x : 0; step < args.length; step += by_block ? blockDim.x : 1) {
            total = fold(total, double(load_value(locate(args.source, first + step * args.inner), args.source.dtype)));
        }
        if (by_block) total = across_block(total, fold, job.scratch<double>());
        if (!by_block || threadIdx.x == 0) store_value(locate(args.sink, output), args.sink.dtype, f32(total));
    }
}

KERNEL(reduce, 1024) {
    const Job<ReduceArgs> job(launch);
    job.wait();
    if (job.args.is_max) {
        reduce_with(job, Max{}, negative_infinity());
    } else {
        reduce_with(job, Sum{}, 0.0);
    }
}

// A key that is greater for a greater value, and among equal values for a lower index. No key is 0.
DEVICE u64 sort_key(const TopKArgs &args, u64 row, u32 index) {
    const u32 bits = __float_as_uint(load_value(locate(args.source, row * args.width + index), args.source.dtype));
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index;
}

// Each block takes a row. In a short one, a value's rank is the number of greater keys.
KERNEL(top_k_short, SHORT_ROW) {
    const Job<TopKArgs> job(launch);
    const TopKArgs &args = job.args;
    u64 *keys = job.scratch<u64>();
    job.wait();
    for (u64 row = blockIdx.x; row < args.rows; row += gridDim.x) {
        const u64 own = threadIdx.x < args.width ? sort_key(args, row, threadIdx.x) : 0;
        __syncthreads();
        keys[threadIdx.x] = own;
        __syncthreads();
        u32 rank = 0;
#pragma unroll 16
        for (u32 other = 0; other < blockDim.x; other++) rank += keys[other] > own;
        if (own && rank < args.k) *global<i32>(locate(args.sink, row * args.k + rank)) = threadIdx.x;
    }
}

// A long row goes through Batcher's bitonic sort.
KERNEL(top_k_long, 1024) {
    const Job<TopKArgs> job(launch);
    const TopKArgs &args = job.args;
    u64 *keys = global<u64>(args.scratch) + blockIdx.x * args.padded;
    job.wait();
    for (u64 row = blockIdx.x; row < args.rows; row += gridDim.x) {
        for (u64 index = threadIdx.x; index < args.padded; index += blockDim.x) {
            keys[index] = index < args.width ? sort_key(args, row, index) : 0;
        }
        __syncthreads();
        for (u64 size = 2; size <= args.padded; size *= 2) {
            for (u64 distance = size / 2; distance > 0; distance /= 2) {
                for (u64 pair = threadIdx.x; pair < args.padded / 2; pair += blockDim.x) {
                    const u64 low = 2 * pair - (pair & (distance - 1)), a = keys[low], b = keys[low + distance];
                    if ((a < b) == !(low & size)) keys[low] = b, keys[low + distance] = a;
                }
                __syncthreads();
            }
        }
        for (u32 rank = threadIdx.x; rank < args.k; rank += blockDim.x) {
            *global<i32>(locate(args.sink, row * args.k + rank)) = ~u32(keys[rank]);
        }
    }
}
