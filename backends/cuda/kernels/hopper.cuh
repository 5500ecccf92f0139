// Hopper's own instructions: barriers that count bytes, the copy engine, and products by four warps at once.
#pragma once

// True for one lane of a whole warp. The assembler then knows that what follows runs once.
DEVICE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred own; elect.sync _|own, 0xffffffff; selp.u32 %0, 1, 0, own; }" : "=r"(elected));
    return elected;
}

DEVICE bool is_true_in_any_lane(bool own) { return __any_sync(0xffffffff, own); }

// Counts a whole warp in shared memory, from 0 to `last` and round again. One lane gets the count before, and others 0.
DEVICE u32 count_warp(u32 *count, u32 last) {
    u32 before = 0;
    asm volatile("{ .reg .pred own; elect.sync _|own, 0xffffffff; @own atom.shared.inc.u32 %0, [%1], %2; }"
                 : "+r"(before)
                 : "r"(shared_address(count)), "r"(last)
                 : "memory");
    return before;
}

// It lies in shared memory. A phase ends when all of its arrivals have come, and all the bytes that they announced.
struct Barrier {
    u64 state;

    DEVICE void initialise(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    DEVICE void invalidate() {
        asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Arrives, and starts a copy that the phase also waits for.
    DEVICE void arrive_with_copy(void *to, u64 from, u32 bytes, bool is_last_use = false) {
        u64 policy;
        if (is_last_use) {
            asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        } else {
            asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
        }
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
        if (bytes == 0) return;
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     "[%1], [%2], %3, [%0], %4;" ::"r"(shared_address(this)),
                     "r"(shared_address(to)), "l"(from), "r"(bytes), "l"(policy)
                     : "memory");
    }

    // Waits for the end of the phase whose number has this lowest bit.
    DEVICE void wait(u32 parity) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "@!done bra again; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

// Describes 16 columns of a matrix in shared memory. Its rows are 128 bytes, swizzled in groups of eight that start
// at multiples of 1,024. Adding 2, here or later, moves on to the next 16 columns.
DEVICE u64 describe_matrix(const void *matrix, u32 offset = 0) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = u64(1024 / 16) << 32;
    constexpr u32 UNUSED_STRIDE = 1 << 16;
    return SWIZZLE_128 | GROUP_STRIDE | ((UNUSED_STRIDE | (shared_address(matrix) & 0x3ffff) / 16) + offset);
}

// Comes between writing a product's registers and starting it.
DEVICE void warpgroup_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Comes between a thread's writes to shared memory, its copies too, and the barrier after which products read them.
DEVICE void publish_shared_memory() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving work on the sums past this point.
template <u32 TILES> DEVICE void warpgroup_hold(f32 (&sums)[TILES][4]) {
#pragma unroll
    for (u32 index = 0; index < 4 * TILES; index++) asm volatile("" : "+f"(sums[index / 4][index % 4]));
}

// Waits for all products that were committed.
template <u32 TILES> DEVICE void warpgroup_wait(f32 (&sums)[TILES][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    warpgroup_hold(sums);
}

#define TILE(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS(i) TILE(i), TILE(i + 1), TILE(i + 2), TILE(i + 3)

// Starts `mma` for each of four warps' own `a`, and for 32 to 128 columns of `b`, which are the described rows.
DEVICE void warpgroup_mma(f32 (&sums)[4][4], const u32 (&a)[4], u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16"
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"
                 "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
                 : SUMS(0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

DEVICE void warpgroup_mma(f32 (&sums)[8][4], const u32 (&a)[4], u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
                 " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
                 "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                 : SUMS(0), SUMS(4)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

DEVICE void warpgroup_mma(f32 (&sums)[16][4], const u32 (&a)[4], u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16"
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
                 " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
                 " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
                 " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63},"
                 "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                 : SUMS(0), SUMS(4), SUMS(8), SUMS(12)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// The same where the described rows are the 16 terms, each with 64 columns.
DEVICE void warpgroup_mma_transposed(f32 (&sums)[8][4], const u32 (&a)[4], u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
                 " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
                 "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : SUMS(0), SUMS(4)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// The same for 64 described rows of `a`, and 32 or 64 of `b`.
DEVICE void warpgroup_mma(f32 (&sums)[4][4], u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16"
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, 0, 0;"
                 : SUMS(0)
                 : "l"(a), "l"(b));
}

DEVICE void warpgroup_mma(f32 (&sums)[8][4], u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
                 " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
                 "%32, %33, 1, 1, 1, 0, 0;"
                 : SUMS(0), SUMS(4)
                 : "l"(a), "l"(b));
}

#undef SUMS
#undef TILE
