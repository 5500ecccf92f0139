// CUDA's built-in functions and NVIDIA's instructions, made from what every one of AMD's chips has.
//
// A warp is 32 lanes, so a wavefront of 64 holds two. They run in step, which is sound since all warps of a block come
// to the same barriers, and none waits without end for its neighbour. A `u32` that is called a pair holds two f16.
#pragma once

// Batches of 128 tokens do not fit in 64 kB of shared memory, and a loop for each format takes minutes to compile.
#define COMPACT_GEMM

using Pair = _Float16 __attribute__((vector_size(4)));

#include <builtins.cuh>

template <class T> struct alignas(8) Two {
    T x, y;
};
template <class T> struct alignas(16) Four {
    T x, y, z, w;
};
using uint2 = Two<u32>;
using uint4 = Four<u32>;
using float2 = Two<f32>;
using float4 = Four<f32>;

// There is no overlap of launches, no hint to the cache, and no table of jumps to avoid.
DEVICE void allow_next_launch() {}
DEVICE void wait_for_previous_launch() {}
DEVICE void prefetch(u64) {}
DEVICE void settle(u32 &) {}

// Copies are done at once.
DEVICE void start_copy(void *to, u64 from, bool is_wanted = true) {
    *static_cast<uint4 *>(to) = is_wanted ? *global<uint4>(from) : uint4{};
}

DEVICE void commit_copies() {}
DEVICE void wait_for_copies(u32) {}

DEVICE u64 __umul64hi(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }

// The fence before it has emptied the nearer caches.
template <class T> DEVICE T __ldcg(const T *pointer) { return *pointer; }
template <class T> DEVICE void __stwb(T *pointer, T value) { *pointer = value; }

DEVICE u32 shared_address(const void *pointer) { return static_cast<const u8 *>(pointer) - shared_memory(); }

DEVICE bool __syncthreads_or(bool flag) {
    if (threadIdx.x == 0) block_flag() = false;
    __syncthreads();
    if (flag) block_flag() = true;
    __syncthreads();
    const bool any = block_flag();
    __syncthreads();
    return any;
}

template <u32 N> DEVICE void take_from_warp(u32 (&words)[N], u32 lane) {
    take_from_lane(words, (lane_in_wavefront() & 32) | lane % 32);
}

template <class T> DEVICE T __shfl_sync(u32, T value, u32 lane) {
    u32 words[(sizeof value + 3) / 4] = {};
    __builtin_memcpy(words, &value, sizeof value);
    take_from_warp(words, lane);
    __builtin_memcpy(&value, words, sizeof value);
    return value;
}

template <class T> DEVICE T __shfl_xor_sync(u32 mask, T value, u32 bits) {
    return __shfl_sync(mask, value, lane_in_wavefront() ^ bits);
}

DEVICE u32 greatest_of_lanes(u32 value) {
    for (u32 distance = 16; distance > 0; distance /= 2) {
        const u32 other = __shfl_xor_sync(0, value, distance);
        value = other > value ? other : value;
    }
    return value;
}

DEVICE u32 __popc(u32 bits) { return __builtin_popcount(bits); }
DEVICE u32 mask_and_flip(u32 bits, u32 mask, u32 flip) { return (bits & mask) ^ flip; }

DEVICE u32 __byte_perm(u32 low, u32 high, u32 nibbles) {
    const u32 halves = (nibbles & 0xff) | (nibbles & 0xff00) << 8;
    return choose_bytes(low, high, (halves | halves << 4) & 0x07070707);
}

DEVICE f32 __uint_as_float(u32 bits) { return __builtin_bit_cast(f32, bits); }
DEVICE u32 __float_as_uint(f32 value) { return __builtin_bit_cast(u32, value); }
DEVICE f32 __fmul_rn(f32 a, f32 b) { return a * b; }
DEVICE f32 __fadd_rn(f32 a, f32 b) { return a + b; }

DEVICE i64 __float2ll_rz(f32 x) {
    constexpr i64 MOST = 0x7fffffffffffffff;
    return x >= 0x1p63f ? MOST : x > -0x1p63f ? i64(x) : -MOST - 1;
}

DEVICE Pair halves_of(u32 pair) { return __builtin_bit_cast(Pair, pair); }
DEVICE u32 bits_of(Pair pair) { return __builtin_bit_cast(u32, pair); }
DEVICE f32 from_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 to_f16(f32 value) { return __builtin_bit_cast(u16, _Float16(opaque(value))); }
DEVICE u32 to_pair(f32 first, f32 second) { return bits_of(Pair{_Float16(opaque(first)), _Float16(opaque(second))}); }
DEVICE u32 first_twice(u32 pair) { return bits_of(Pair{halves_of(pair)[0], halves_of(pair)[0]}); }
DEVICE u32 second_twice(u32 pair) { return bits_of(Pair{halves_of(pair)[1], halves_of(pair)[1]}); }
DEVICE u32 subtract_pairs(u32 a, u32 b) { return bits_of(halves_of(a) - halves_of(b)); }
DEVICE u32 multiply_pairs(u32 a, u32 b) { return bits_of(halves_of(a) * halves_of(b)); }
DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) { return bits_of(fused(halves_of(a), halves_of(b), halves_of(c))); }

// Adds the four terms of each of this lane's sums whose operands are in the lanes with t = T.
template <u32 T> DEVICE void add_terms(f32 (&sums)[4], const uint4 &own_a, const uint2 &own_b) {
    u32 a[4] = {own_a.x, own_a.y, own_a.z, own_a.w};
    take_from_quad<T>(a);
#pragma unroll
    for (u32 column = 0; column < 2; column++) {
        u32 b[2] = {own_b.x, own_b.y};
        take_from_warp(b, lane_in_wavefront() % 4 * 8 + 4 * column + T);
#pragma unroll
        for (u32 term = 0; term < 8; term++) {
            const u32 row = term % 2, half = term / 2 % 2, pair = term / 4;
            sums[2 * row + column] += f32(halves_of(a[2 * pair + row])[half]) * f32(halves_of(b[pair])[half]);
        }
    }
}

// A product has thousands of these, which inline would overflow the instruction cache. The terms are widened to f32:
// kernels multiply subnormal f16, which MI200's dot products and matrix cores take for zeros.
OUT_OF_LINE float4 multiply_tiles(float4 before, uint4 a, uint2 b) {
    f32 sums[4] = {};
    add_terms<0>(sums, a, b), add_terms<1>(sums, a, b), add_terms<2>(sums, a, b), add_terms<3>(sums, a, b);
    return {before.x + sums[0], before.y + sums[1], before.z + sums[2], before.w + sums[3]};
}

// A warp's `sums[16][8] += a[16][16] · b[16][8]`. With g = lane / 4 and t = lane % 4, a lane holds the pairs of `a` at
// rows g and g + 8, those of `b` in column g, both from term 2t and from 2t + 8, and those rows' sums from column 2t.
DEVICE void mma(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const float4 after = multiply_tiles({sums[0], sums[1], sums[2], sums[3]}, {a[0], a[1], a[2], a[3]}, {b0, b1});
    sums[0] = after.x, sums[1] = after.y, sums[2] = after.z, sums[3] = after.w;
}

// Part of the row of shared memory that another lane has named.
template <class T> DEVICE u32 named_by(u32 lane, u32 own_row, u32 index) {
    return reinterpret_cast<const T *>(shared_memory() + __shfl_sync(0, own_row, lane))[index];
}

// Four 8 by 8 matrices of f16. Each lane names a row, and gets the pair at (g, 2t) of each.
DEVICE void load_matrices(u32 (&into)[4], const void *row) {
    const u32 g = lane_in_wavefront() % 32 / 4, t = lane_in_wavefront() % 4;
#pragma unroll
    for (u32 matrix = 0; matrix < 4; matrix++) into[matrix] = named_by<u32>(8 * matrix + g, shared_address(row), t);
}

DEVICE void load_matrices_transposed(u32 (&into)[4], const void *row) {
    const u32 g = lane_in_wavefront() % 32 / 4, t = lane_in_wavefront() % 4, own = shared_address(row);
#pragma unroll
    for (u32 matrix = 0; matrix < 4; matrix++) {
        const u32 first = named_by<u16>(8 * matrix + 2 * t, own, g);
        into[matrix] = first | named_by<u16>(8 * matrix + 2 * t + 1, own, g) << 16;
    }
}
