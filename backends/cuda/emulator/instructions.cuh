// CUDA's built-in functions and `kernels/instructions.cuh`, for the host's compiler.
#pragma once

#include "builtins.h"

#include <array>
#include <bit>
#include <cstring>

struct alignas(8) uint2 {
    u32 x, y;
};
struct alignas(16) uint4 {
    u32 x, y, z, w;
};
struct alignas(8) float2 {
    f32 x, y;
};
struct alignas(16) float4 {
    f32 x, y, z, w;
};

// As on a GPU, a block's shared memory starts after a part that the system keeps.
inline u32 shared_address(const void *pointer) { return static_cast<const u8 *>(pointer) - shared_memory() + 1024; }

inline u64 __umul64hi(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }

template <class T> T __ldcg(const T *pointer) { return *pointer; }
template <class T> void __stwb(T *pointer, T value) { *pointer = value; }

inline bool __syncthreads_or(bool flag) { return emulator::synchronize_block(flag); }

template <class T> T __shfl_sync(u32, T value, u32 lane) {
    emulator::Words words{};
    std::memcpy(words, &value, sizeof value);
    std::memcpy(&value, emulator::exchange(words)[lane % 32], sizeof value);
    return value;
}

template <class T> T __shfl_xor_sync(u32 mask, T value, u32 bits) {
    return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

inline u32 greatest_of_lanes(u32 value) {
    const emulator::Words *lanes = emulator::exchange({value});
    for (u32 lane = 0; lane < 32; lane++) value = lanes[lane][0] > value ? lanes[lane][0] : value;
    return value;
}

inline u32 __popc(u32 bits) { return std::popcount(bits); }
inline f32 __uint_as_float(u32 bits) { return std::bit_cast<f32>(bits); }
inline u32 __float_as_uint(f32 value) { return std::bit_cast<u32>(value); }
inline f32 __fmul_rn(f32 a, f32 b) { return a * b; }
inline f32 __fadd_rn(f32 a, f32 b) { return a + b; }
inline i64 __float2ll_rz(f32 x) { return x >= 0x1p63f ? INT64_MAX : x <= -0x1p63f ? INT64_MIN : i64(x); }

inline u32 __byte_perm(u32 low, u32 high, u32 choices) {
    u32 bytes = 0;
    for (u32 i = 0; i < 4; i++) bytes |= u32((u64(high) << 32 | low) >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
    return bytes;
}

inline void allow_next_launch() {}
inline void wait_for_previous_launch() {}
inline void prefetch(u64) {}
inline void settle(u32 &) {}
inline u64 clock_ticks() { return host_nanoseconds(); }

inline f32 from_f16(u16 bits) { return std::bit_cast<_Float16>(bits); }
inline u16 to_f16(f32 value) { return std::bit_cast<u16>(_Float16(value)); }
inline u32 to_pair(f32 first, f32 second) { return to_f16(first) | u32(to_f16(second)) << 16; }
inline f32 half_of(u32 pair, u32 half) { return from_f16(pair >> 16 * half); }
inline u32 first_twice(u32 pair) { return (pair & 0xffff) * 0x10001; }
inline u32 second_twice(u32 pair) { return (pair >> 16) * 0x10001; }
inline u32 mask_and_flip(u32 bits, u32 mask, u32 flip) { return (bits & mask) ^ flip; }

inline u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
    return to_pair(half_of(a, 0) * half_of(b, 0) + half_of(c, 0), half_of(a, 1) * half_of(b, 1) + half_of(c, 1));
}

inline u32 multiply_pairs(u32 a, u32 b) { return multiply_add_pairs(a, b, 0x80008000); }
inline u32 subtract_pairs(u32 a, u32 b) { return multiply_add_pairs(b, 0xbc00bc00, a); }

// This lane's two rows of a product's `a`.
using Rows = std::array<std::array<f32, 16>, 2>;

OUT_OF_LINE Rows own_rows(const u32 (&a)[4]) {
    const emulator::Words *lanes = emulator::exchange(a) + threadIdx.x % 32 / 4 * 4;
    Rows rows;
    for (u32 row = 0; row < 2; row++) {
        for (u32 k = 0; k < 16; k++) rows[row][k] = half_of(lanes[k % 8 / 2][row + k / 8 * 2], k % 2);
    }
    return rows;
}

// `b(k, column)` gives one of this lane's two columns.
template <class B> void accumulate(f32 (&sums)[4], const Rows &rows, B b) {
    for (u32 column = 0; column < 2; column++) {
        f32 upper = 0, lower = 0;
        for (u32 k = 0; k < 16; k++) {
            const f32 value = b(k, threadIdx.x % 4 * 2 + column);
            upper += rows[0][k] * value, lower += rows[1][k] * value;
        }
        sums[column] += upper, sums[2 + column] += lower;
    }
}

OUT_OF_LINE void mma(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const Rows rows = own_rows(a);
    const emulator::Words *b = emulator::exchange({b0, b1});
    accumulate(sums, rows, [&](u32 k, u32 column) { return half_of(b[4 * column + k % 8 / 2][k / 8], k % 2); });
}

OUT_OF_LINE void load_matrices(u32 (&into)[4], const void *row) {
    const uint4 own = *static_cast<const uint4 *>(row);
    const emulator::Words *rows = emulator::exchange({own.x, own.y, own.z, own.w});
    for (u32 matrix = 0; matrix < 4; matrix++) into[matrix] = rows[8 * matrix + threadIdx.x % 32 / 4][threadIdx.x % 4];
}

OUT_OF_LINE void load_matrices_transposed(u32 (&into)[4], const void *row) {
    const uint4 own = *static_cast<const uint4 *>(row);
    const emulator::Words *rows = emulator::exchange({own.x, own.y, own.z, own.w}) + threadIdx.x % 4 * 2;
    const u32 column = threadIdx.x % 32 / 4;
    for (u32 matrix = 0; matrix < 4; matrix++) {
        into[matrix] =
            __byte_perm(rows[8 * matrix][column / 2], rows[8 * matrix + 1][column / 2], column % 2 ? 0x7632 : 0x5410);
    }
}

inline void finish(emulator::Group &group) {
    for (const auto &work : std::exchange(group, {})) work();
}

OUT_OF_LINE void start_copy(void *to, u64 from, bool is_wanted = true) {
    const uint4 *source = is_wanted ? global<uint4>(from) : nullptr;
    const auto copy = [to, source] { *static_cast<uint4 *>(to) = source ? *source : uint4{}; };
#ifdef SYNCHRONOUS_COPIES
    copy();
#else
    emulator::pending().open_copies.push_back(copy);
#endif
}

OUT_OF_LINE void commit_copies() {
    emulator::pending().copies.push_back(std::exchange(emulator::pending().open_copies, {}));
}

OUT_OF_LINE void wait_for_copies(u32 pending) {
    if (pending > 7) emulator::fail("a wait leaves more than 7 groups pending");
    for (auto &groups = emulator::pending().copies; groups.size() > pending; groups.pop_front()) finish(groups.front());
}

#ifdef HOPPER_PATH

inline bool is_elected() { return threadIdx.x % 32 == 0; }

inline bool is_true_in_any_lane(bool own) { return greatest_of_lanes(own); }
inline u32 count_warp(u32 *count, u32 last) { return is_elected() ? atomicInc(count, last) : 0; }

struct Barrier {
    u32 phase;
    u16 arrivals, missing;

    void initialise(u32 count) { phase = 0, arrivals = missing = count; }

    void invalidate() { arrivals = missing = 0; }

    void arrive() {
        if (--missing == 0) phase ^= 1, missing = arrivals;
    }

    void arrive_with_copy(void *to, u64 from, u32 bytes, bool = false) {
        if ((shared_address(to) | from | bytes) % 16) emulator::fail("a bulk copy is not aligned");
        std::memcpy(to, global<u8>(from), bytes);
        arrive();
    }

    void wait(u32 parity) { emulator::wait_while(phase, parity); }
};

inline u64 describe_matrix(const void *matrix, u32 offset = 0) { return shared_address(matrix) / 16 + offset; }
inline void warpgroup_fence() {}

inline void warpgroup_commit() {
    for (auto &work : std::exchange(emulator::pending().open_products, {}))
        emulator::pending().products.push_back(work);
}

template <u32 TILES> void warpgroup_wait(f32 (&)[TILES][4]) {
    finish(emulator::pending().products);
    __syncwarp();
}

inline void publish_shared_memory() {}
template <u32 TILES> void warpgroup_hold(f32 (&)[TILES][4]) {}

inline f32 described(const u8 *memory, u64 matrix, u32 row, u32 column) {
    const u32 address = 16 * matrix + 128 * row + 2 * column;
    return from_f16(*reinterpret_cast<const u16 *>(memory + (address ^ (address >> 3 & 0x70)) - 1024));
}

template <bool IS_TRANSPOSED, u32 TILES> void add_described(f32 (&sums)[TILES][4], const Rows &rows, u64 b) {
    const u8 *memory = shared_memory();
    for (u32 tile = 0; tile < TILES; tile++) {
        accumulate(sums[tile], rows, [&](u32 k, u32 column) {
            return IS_TRANSPOSED ? described(memory, b, k, 8 * tile + column) : described(memory, b, 8 * tile + column, k);
        });
    }
}

template <u32 TILES> OUT_OF_LINE void warpgroup_mma(f32 (&sums)[TILES][4], const u32 (&a)[4], u64 b) {
    emulator::pending().open_products.push_back([&sums, rows = own_rows(a), b] { add_described<false>(sums, rows, b); });
}

OUT_OF_LINE void warpgroup_mma_transposed(f32 (&sums)[8][4], const u32 (&a)[4], u64 b) {
    emulator::pending().open_products.push_back([&sums, rows = own_rows(a), b] { add_described<true>(sums, rows, b); });
}

template <u32 TILES> OUT_OF_LINE void warpgroup_mma(f32 (&sums)[TILES][4], u64 a, u64 b) {
    emulator::pending().open_products.push_back([&sums, a, b] {
        const u32 first = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
        Rows rows;
        for (u32 at = 0; at < 32; at++) rows[at / 16][at % 16] = described(shared_memory(), a, first + at / 16 * 8, at % 16);
        add_described<false>(sums, rows, b);
    });
}

#endif
