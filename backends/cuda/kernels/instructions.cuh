// The instructions that CUDA C++ has no words for, from Turing on. The emulator has its own version of this file.
// A `u32` that is called a pair holds two f16, the first in the low half.
#pragma once

#define DEVICE __device__ __forceinline__
#define OUT_OF_LINE static __device__ __noinline__

DEVICE u8 *shared_memory() {
    // Hopper's swizzle repeats after so many bytes.
    extern __shared__ __align__(1024) u8 memory[];
    return memory;
}

// With `__cvta_global_to_generic` in place of this hint, nvcc 13.0 never finishes.
template <class T> DEVICE T *global(u64 address) {
    T *pointer = reinterpret_cast<T *>(address);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

DEVICE u32 shared_address(const void *pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Has a value computed by now, and hides from the compiler how.
DEVICE void settle(u32 &value) { asm volatile("" : "+r"(value)); }

// Lets the next launch start, as far as its own `wait_for_previous_launch`.
DEVICE void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Adds one to a count that starts again after `last`. Whoever sees that also sees what this thread had seen.
DEVICE void count_up(u32 *count, u32 last) {
    asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(count), "r"(last) : "memory");
}

DEVICE void wait_for_count(const u32 *count, u32 wanted) {
    u32 seen;
    do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
    } while (seen != wanted);
}

DEVICE u32 cycles() {
    u32 count;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(count));
    return count;
}

DEVICE u64 clock_ticks() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Asks for a line to be in the second-level cache. It reads nothing, so it cannot race.
DEVICE void prefetch(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE u32 greatest_of_lanes(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(0xffffffff, value);
#else
    for (u32 distance = 16; distance > 0; distance /= 2)
        value = max(value, __shfl_xor_sync(0xffffffff, value, distance));
    return value;
#endif
}

DEVICE f32 fast_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE f32 from_f16(u16 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u16 to_f16(f32 value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE u32 to_pair(f32 first, f32 second) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#else
    return to_f16(first) | u32(to_f16(second)) << 16;
#endif
}

// One half of a pair, twice. The assembler folds this into the instruction that uses it.
DEVICE u32 first_twice(u32 pair) {
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a}; }" : "+r"(pair));
    return pair;
}

DEVICE u32 second_twice(u32 pair) {
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b}; }" : "+r"(pair));
    return pair;
}

DEVICE u32 subtract_pairs(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 multiply_pairs(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// `(bits & mask) ^ flip`. Left alone, the compiler spends an instruction on each constant.
DEVICE u32 mask_and_flip(u32 bits, u32 mask, u32 flip) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flip));
    return bits;
}

// A warp's `sums[16][8] += a[16][16] · b[16][8]`. With g = lane / 4 and t = lane % 4, a lane holds
//   a:    the pairs at (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)
//   b:    the pairs at (2t, g) and (2t + 8, g), which run down a column
//   sums: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
DEVICE void mma(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
        : "+&f"(sums[0]), "+&f"(sums[1]), "+&f"(sums[2]), "+&f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

// Four 8 by 8 matrices of f16 from shared memory. Each lane names a row, and gets the pair at (g, 2t) of each.
DEVICE void load_matrices(u32 (&into)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices_transposed(u32 (&into)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Starts to copy 16 bytes into shared memory, or zeros unless `is_wanted`. Turing copies at once.
// It takes no hint for the cache: with one and a uniform address, ptxas 13.0 writes an illegal instruction.
DEVICE void start_copy(void *to, u64 from, bool is_wanted = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(is_wanted ? 16 : 0)
                 : "memory");
#else
    *static_cast<uint4 *>(to) = is_wanted ? *global<uint4>(from) : uint4{};
#endif
}

// Makes a group of this thread's copies since the last call.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the last `pending` groups of this thread, which is at most 7.
DEVICE void wait_for_copies(u32 pending) {
#if __CUDA_ARCH__ >= 800
#define WAIT(count) asm volatile("cp.async.wait_group " #count ";" ::: "memory")
    if (pending < 4) {
        if (pending < 2) {
            if (pending == 0)
                WAIT(0);
            else
                WAIT(1);
        } else {
            if (pending == 2)
                WAIT(2);
            else
                WAIT(3);
        }
    } else if (pending < 6) {
        if (pending == 4)
            WAIT(4);
        else
            WAIT(5);
    } else {
        if (pending == 6)
            WAIT(6);
        else
            WAIT(7);
    }
#undef WAIT
#endif
}

#ifdef HOPPER_PATH
#include "hopper.cuh"
#endif
