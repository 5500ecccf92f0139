// A block's part of one task of a sequence. To a kernel it looks like a `Job`.
#pragma once

#include "common.cuh"

// A block's copy starts its shared memory. The tasks' arguments follow, and then a turn's scratch.
DEVICE Board &own_board() { return *reinterpret_cast<Board *>(shared_memory()); }

template <class Args> struct Turn {
    const Task &task;
    const Args &args;
    u32 block, blocks;

    DEVICE Turn(u32 index, u32 part)
        : task(own_board().tasks[index]), args(*reinterpret_cast<const Args *>(shared_memory() + task.offset)),
          block(part), blocks(task.parts) {}

    // In the first warp, returns when these tasks are finished. After a barrier, the block can read their results.
    DEVICE void watch(u32 tasks) const {
        wait_for_previous_launch();
        if (threadIdx.x < MOST_TASKS && tasks >> threadIdx.x & 1) {
            const Board &board = own_board();
            wait_for_count(global<Progress>(board.progress)->finished + threadIdx.x,
                           board.is_odd_run ? 0 : board.tasks[threadIdx.x].parts);
        }
    }

    // Watches what the task needs. Meanwhile, the other warps call `work` for as long as it has more to do.
    template <class Work> DEVICE void pass_time(Work work) const {
        volatile u32 &cleared = own_board().cleared;
        const u32 own = task.end - blocks + block + 1;
        if (warp() == 0) {
            watch(task.needs), __syncwarp();
            if (lane() == 0) cleared = own;
        } else {
            while (__shfl_sync(ALL_LANES, cleared != own, 0) && work()) {
            }
        }
    }

    DEVICE void wait_for_weights() const { watch(task.weights_need), __syncthreads(); }

    // Every thread calls this once, before it touches any other tensor.
    DEVICE void wait() const { wait(task.needs); }

    DEVICE void wait(u32 unwatched) const {
        watch(unwatched), __syncthreads();
        if (task.clock && block == 0 && threadIdx.x == 0) *global<u64>(task.clock) = clock_ticks();
    }

    // Neighbouring warps are in different blocks, so a little work is spread over all of them.
    DEVICE u64 thread() const { return (threadIdx.x / LANES * blocks + block) * LANES + lane(); }
    DEVICE u8 *scratch() const { return shared_memory() + task.scratch; }
};
