// Sums, maxima and top-k, each as a launch of its own.

#include "reduce.cuh"

KERNEL(reduce, 512) { fold_axis(Job<ReduceArgs>(launch)); }
KERNEL(top_k_few, 128) { pick_from_rows(Job<TopKArgs>(launch)); }

// A warp takes each row, which is an aligned array of `f32`.
KERNEL(reduce_rows, 256) {
    const Job<ReduceArgs> job(launch);
    const ReduceArgs &args = job.args;
    const bool is_max = args.is_max;
    job.wait();
#pragma unroll 1
    for (u64 row = grid_index() / LANES; row < args.outputs; row += grid_size() / LANES) {
        const Quad *quads = global<Quad>(locate(args.source, row * args.length));
        f32 peak = negative_infinity();
        double sum = 0.0;
#pragma unroll 4
        for (u32 index = lane(); index < u32(args.length) / 4; index += LANES) {
            const Quad quad = quads[index];
            EACH(i, 4) {
                if (is_max)
                    peak = fmaxf(peak, quad[i]);
                else
                    sum += quad[i];
            }
        }
        const f32 total = is_max ? across_lanes(peak, Max{}) : across_lanes(sum, Sum{});
        Ahead{}.run(args.chain, {{total}}, row, lane() == 0);
    }
}

// A key that is greater for a greater value, and among equal values for a lower index. No key is 0.
DEVICE u64 sort_key(const TopKArgs &args, u64 row, u32 index) {
    return u64(order_of(load_value(locate(args.source, row * args.width + index), args.source.dtype))) << 32 | ~index;
}

// Each block takes a row, and each thread a key of Batcher's bitonic sort.
KERNEL(top_k_short, SHORT_ROW) {
    const Job<TopKArgs> job(launch);
    const TopKArgs &args = job.args;
    u64 *keys = scratch_of<u64>(job);
    job.wait();
    for (u64 row = job.block; row < args.rows; row += job.blocks) {
        u64 own = threadIdx.x < args.width ? sort_key(args, row, threadIdx.x) : 0;
        const auto order = [&](u64 other, u32 size, u32 distance) {
            if ((own < other) == (!(threadIdx.x & distance) == !(threadIdx.x & size))) own = other;
        };
        for (u32 size = 2; size <= blockDim.x; size *= 2) {
            u32 distance = size / 2;
            for (; distance >= LANES; distance /= 2) {
                __syncthreads();
                keys[threadIdx.x] = own;
                __syncthreads();
                order(keys[threadIdx.x ^ distance], size, distance);
            }
            for (; distance > 0; distance /= 2) order(from_lane(own, lane() ^ distance), size, distance);
        }
        if (threadIdx.x < args.k) *global<i32>(locate(args.sink, row * args.k + threadIdx.x)) = ~u32(own);
    }
}

// A long row goes through the same sort in memory.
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
