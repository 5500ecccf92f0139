// Types, and what every kernel does first.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;

#include <args.cuh>
#include <instructions.cuh>

// GGUF's numbers for types.
constexpr u32 TYPE_F32 = 0, TYPE_F16 = 1, TYPE_Q8_0 = 8, TYPE_I32 = 26, TYPE_I64 = 27, TYPE_BF16 = 30;
constexpr u32 TYPE_MXFP4 = 39;

constexpr u32 LANES = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr f32 LOG2_E = 1.4426950408889634f, LARGEST_F16 = 65504.0f;

#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const Launch launch)

DEVICE f32 negative_infinity() { return __uint_as_float(0xff800000); }
DEVICE u32 lane() { return threadIdx.x % LANES; }

DEVICE u64 from_lane(u64 value, u32 source) {
    return u64(__shfl_sync(ALL_LANES, u32(value >> 32), source)) << 32 | __shfl_sync(ALL_LANES, u32(value), source);
}

// Tells the compiler that all lanes have the same number.
DEVICE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE u64 uniform(u64 value) { return from_lane(value, 0); }
DEVICE u32 warp() { return uniform(threadIdx.x / LANES); }
DEVICE u64 grid_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE u64 grid_size() { return u64(gridDim.x) * blockDim.x; }

template <class T> DEVICE T *shared_at(u32 place) { return reinterpret_cast<T *>(shared_memory() + place); }
DEVICE u32 place_of(const void *pointer) { return static_cast<const u8 *>(pointer) - shared_memory(); }

template <class T> DEVICE T least(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T greatest(T a, T b) { return a < b ? b : a; }
template <class T> DEVICE T divide_up(T a, T b) { return (a + b - 1) / b; }

// One of up to 32 neighbouring cases. A `switch` would become a table in constant memory, and a miss there costs a
// microsecond.
struct Choice {
    u32 bit;

    DEVICE explicit Choice(u32 value) : bit(1u << value % 32) { settle(bit); }
    template <class... Values> DEVICE bool is(Values... values) const { return bit & ((1u << values % 32) | ...); }
};

// A block's start: its job's arguments are copied to the start of shared memory, where reading them is quick.
// Until `wait` returns, the launch before this one may still be running.
template <class Args> struct Job {
    // What follows the arguments is aligned for any copy.
    static constexpr u32 BYTES = (sizeof(Args) + 127) / 128 * 128;

    const Args &args;
    // The block's index among those of its job, and how many the launch has.
    u32 block, blocks = gridDim.x;
    u64 clock;

    // A kernel that holds the next launch back must allow it itself.
    DEVICE explicit Job(const Launch &launch, bool holds_back = false)
        : args(*reinterpret_cast<Args *>(shared_memory())), clock(launch.clock) {
        if (!holds_back) allow_next_launch();
        u32 job = 0, start = 0;
#pragma unroll
        for (u32 next = 1; next < 4; next++) {
            if (blockIdx.x >= launch.starts[next]) job = next, start = launch.starts[next];
        }
        block = blockIdx.x - start;
        const u64 *from = global<u64>(launch.args + job * sizeof(Args));
#pragma unroll 4
        for (u32 word = threadIdx.x; word < sizeof(Args) / 8; word += blockDim.x) {
            reinterpret_cast<u64 *>(shared_memory())[word] = from[word];
        }
        __syncthreads();
    }

    DEVICE void wait() const {
        wait_for_previous_launch();
        if (clock && blockIdx.x == 0 && threadIdx.x == 0) *global<u64>(clock) = clock_ticks();
    }

    // Only a task of a sequence may read some of its operands sooner than the others.
    DEVICE void wait_for_weights() const { wait_for_previous_launch(); }

    DEVICE u64 thread() const { return grid_index(); }
    DEVICE u8 *scratch() const { return shared_memory() + BYTES; }
};

// For kernels that run as a `Job`, and as a `Turn` in a sequence.
template <class AnyJob> DEVICE u64 threads_of(const AnyJob &job) { return u64(job.blocks) * blockDim.x; }
template <class T, class AnyJob> DEVICE T *scratch_of(const AnyJob &job) {
    return reinterpret_cast<T *>(job.scratch());
}

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

// It passes over NaN.
struct Max {
    DEVICE f32 operator()(f32 a, f32 b) const { return fmaxf(a, b); }
    DEVICE double operator()(double a, double b) const { return fmax(a, b); }
    DEVICE u32 operator()(u32 a, u32 b) const { return greatest(a, b); }
};

// Folds each aligned group of `lanes`, a power of two, and gives the result to all of them.
template <class T, class Fold> DEVICE T across_lanes(T value, Fold fold, u32 lanes = LANES) {
    for (u32 distance = lanes / 2; distance > 0; distance /= 2) {
        value = fold(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// The same for a block whose size is a power of two. `spare` has room for a value from each warp.
template <class T, class Fold> DEVICE T across_block(T value, Fold fold, T *spare) {
    value = across_lanes(value, fold);
    const u32 warps = blockDim.x / LANES;
    if (warps == 1) return value;
    __syncthreads();
    if (lane() == 0) spare[threadIdx.x / LANES] = value;
    __syncthreads();
    return across_lanes(spare[lane() % warps], fold, warps);
}

// Whether this block is the last of `count` to arrive, and so sees what the others wrote. It leaves the counter at 0.
DEVICE bool is_last_block(u32 *counter, u32 count) {
    __threadfence();
    __syncthreads();
    const bool is_last = threadIdx.x == 0 && atomicInc(counter, count - 1) == count - 1;
    if (is_last) __threadfence();
    return __syncthreads_or(is_last);
}

// The powers of two that bring a greatest magnitude to between 2^13 and 2^14, and back. So scaled, activations of any
// size keep 11 bits as f16, down to 2^-27 of the greatest.
struct Scaling {
    f32 up, down;

    DEVICE explicit Scaling(f32 peak) {
        const u32 exponent = greatest(__float_as_uint(peak) >> 23, 14u);
        up = __uint_as_float((267 - exponent) << 23);
        down = __uint_as_float((exponent - 13) << 23);
    }
};

#ifndef HOPPER_PATH
// Only warp-group products need to be told of writes to shared memory.
DEVICE void publish_shared_memory() {}
#endif
