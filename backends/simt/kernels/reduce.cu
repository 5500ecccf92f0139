// Sums, maxima and top-k, each as a launch of its own.

#include "reduce.cuh"

KERNEL(reduce, 512) { fold_axis(Job<ReduceArgs>(launch)); }
KERNEL(top_k_few, 128) { pick_from_rows(Job<TopKArgs>(launch)); }

// A key that is greater for a greater value, and among equal values for a lower index. No key is 0.
DEVICE u64 sort_key(const TopKArgs &args, u64 row, u32 index) {
    return u64(order_of(load_value(locate(args.source, row * args.width + index), args.source.dtype))) << 32 | ~index;
}

// Each block takes a row. A value's rank is the number of greater keys.
KERNEL(top_k_short, SHORT_ROW) {
    const Job<TopKArgs> job(launch);
    const TopKArgs &args = job.args;
    u64 *keys = scratch_of<u64>(job);
    job.wait();
    for (u64 row = job.block; row < args.rows; row += job.blocks) {
        const u64 own = threadIdx.x < args.width ? sort_key(args, row, threadIdx.x) : 0;
        __syncthreads();
        keys[threadIdx.x] = own;
        __syncthreads();
        u32 rank = 0;
#pragma unroll 8
        for (u32 other = 0; other < args.width; other++) rank += keys[other] > own;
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
