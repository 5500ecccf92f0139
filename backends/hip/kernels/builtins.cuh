// What only AMD's compiler and chips can do, from Vega on. The emulator has its own version of this file.
#pragma once

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define DEVICE __device__ __attribute__((always_inline)) inline
#define OUT_OF_LINE static __device__ __attribute__((noinline))

struct Index {
    u32 x;
};

#define threadIdx (Index{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (Index{__builtin_amdgcn_workgroup_id_x()})
#define blockDim (Index{__builtin_amdgcn_workgroup_size_x()})
#define gridDim (Index{__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x()})

DEVICE u8 *shared_memory() {
    extern __attribute__((shared, aligned(128))) u8 memory[];
    return memory;
}

// A word of shared memory that the kernels know nothing of. The host leaves room for it.
DEVICE u32 &block_flag() {
    static __attribute__((shared)) u32 flag;
    return flag;
}

template <class T> DEVICE T *global(u64 address) { return (T *)(__attribute__((address_space(1))) T *)address; }

DEVICE void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// A wavefront's lanes run in step, so only the compiler needs holding back.
DEVICE void __syncwarp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }

DEVICE u32 lane_in_wavefront() { return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)); }

// Replaces the words by those of another lane of the wavefront.
template <u32 N> DEVICE void take_from_lane(u32 (&words)[N], u32 lane) {
    for (u32 &word : words) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
}

// The same within each four lanes, which takes no trip through shared memory's crossbar.
template <u32 LANE, u32 N> DEVICE void take_from_quad(u32 (&words)[N]) {
    for (u32 &word : words) word = __builtin_amdgcn_mov_dpp(word, LANE * 0x55, 0xf, 0xf, true);
}

// Each byte of `choices` names one of the eight.
DEVICE u32 choose_bytes(u32 low, u32 high, u32 choices) { return __builtin_amdgcn_perm(high, low, choices); }

DEVICE u32 atomicAdd(u32 *word, u32 more) {
    return __hip_atomic_fetch_add(word, more, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

DEVICE u32 atomicInc(u32 *word, u32 last) {
    return __builtin_amdgcn_atomic_inc32(word, last, __ATOMIC_RELAXED, "agent");
}

// Adds one to a count that starts again after `last`. Whoever sees that also sees what this thread had seen.
DEVICE void count_up(u32 *count, u32 last) { __builtin_amdgcn_atomic_inc32(count, last, __ATOMIC_RELEASE, "agent"); }

DEVICE void wait_for_count(const u32 *count, u32 wanted) {
    while (__hip_atomic_load(count, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT) != wanted) __builtin_amdgcn_s_sleep(1);
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}

DEVICE u32 cycles() { return __builtin_readcyclecounter(); }

// Of a steady clock, whose rate the host knows.
DEVICE u64 clock_ticks() {
#if defined(__GFX9__) || defined(__GFX10__)
    return __builtin_amdgcn_s_memrealtime();
#else
    constexpr u32 GET_REAL_TIME = 0x83;
    return __builtin_amdgcn_s_sendmsg_rtnl(GET_REAL_TIME);
#endif
}

// Hides how a value was made, so that rounding it does not merge with the product before it.
DEVICE f32 opaque(f32 value) {
    asm("" : "+v"(value));
    return value;
}

DEVICE Pair fused(Pair a, Pair b, Pair c) { return __builtin_elementwise_fma(a, b, c); }
DEVICE f32 fast_exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }
DEVICE f32 __fdividef(f32 a, f32 b) { return a * __builtin_amdgcn_rcpf(b); }
DEVICE f32 fabsf(f32 x) { return __builtin_fabsf(x); }
DEVICE f32 floorf(f32 x) { return __builtin_floorf(x); }
DEVICE f32 fmaf(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
DEVICE f32 rintf(f32 x) { return __builtin_rintf(x); }
DEVICE double rint(double x) { return __builtin_rint(x); }
DEVICE f32 fminf(f32 a, f32 b) { return __builtin_fminf(a, b); }
DEVICE f32 fmaxf(f32 a, f32 b) { return __builtin_fmaxf(a, b); }
DEVICE double fmax(double a, double b) { return __builtin_fmax(a, b); }

// From ROCm's device library, under the names that C has for them.
#define FROM_LIBRARY(name)                                                                                             \
    extern "C" __device__ __attribute__((const)) f32 __ocml_##name##_f32(f32);                                         \
    DEVICE f32 name##f(f32 x) { return __ocml_##name##_f32(x); }
FROM_LIBRARY(cospi)
FROM_LIBRARY(erf)
FROM_LIBRARY(exp)
FROM_LIBRARY(expm1)
FROM_LIBRARY(log)
FROM_LIBRARY(log1p)
FROM_LIBRARY(rsqrt)
FROM_LIBRARY(sinpi)
FROM_LIBRARY(sqrt)
FROM_LIBRARY(tanh)
#undef FROM_LIBRARY

DEVICE void sincospif(f32 x, f32 *sine, f32 *cosine) { *sine = sinpif(x), *cosine = cospif(x); }
