// Runs many small steps in one launch: products with few tokens, and what lies between them.
//
// When generating, a step is a few microseconds of work, and a launch of its own would cost as much again. So there is
// a block for each multiprocessor, which stays. It takes a ticket, which names one part of one task; gets ready; waits
// until the tasks that it needs are finished; and does its part. Tickets are taken in order and only by blocks
// that run, so nobody waits for a block that has no multiprocessor yet, however many streams share the GPU.
#pragma once

#include "convolution.cuh"
#include "dot.cuh"
#include "map.cuh"
#include "reduce.cuh"
#include "stream.cuh"

// Out of line, a task keeps its registers to itself.
template <class Args, void (*WORK)(const Turn<Args> &)> OUT_OF_LINE void run(u32 task, u32 part) {
    WORK(Turn<Args>(task, part));
}

// These two threads have no part in a product's epilogue.
constexpr u32 TAKER = WARPS * LANES - 1, REPORTER = TAKER - LANES;

DEVICE u32 take_ticket(u64 progress, u32 per_run) {
    return threadIdx.x == TAKER ? atomicInc(global<Progress>(progress)->tickets, 2 * per_run - 1) : 0;
}

DEVICE void post_ticket(u32 ticket) {
    if (threadIdx.x == TAKER) own_board().ticket = least(ticket, ticket - own_board().per_run);
    __syncthreads();
}

// All that this needs is in shared memory. A value that waited in a register would be spilled, and since every wait
// empties the first-level cache, reading it back would take as long as a ticket.
OUT_OF_LINE void end_turn() {
    const Board &board = own_board();
    const u32 index = board.task;
    const Task &task = board.tasks[index];
    const auto next = [&] { post_ticket(take_ticket(board.progress, board.per_run)); };
    // A ticket takes a while to come, which only an epilogue hides.
    task.kind == TASK_PRODUCT ? next() : __syncthreads();
    if (threadIdx.x == REPORTER) count_up(global<Progress>(board.progress)->finished + index, 2 * task.parts - 1);
    if (task.kind != TASK_PRODUCT) next();
}

template <class Tokens, Formats FORMATS> DEVICE void run_sequence(const Launch &launch) {
    allow_next_launch();
    Board &board = own_board();
    for (u32 byte = 16 * threadIdx.x; byte < launch.bytes; byte += 16 * WARPS * LANES)
        start_copy(shared_memory() + byte, launch.args + byte);
    commit_copies();
    const u32 first = take_ticket(launch.args - sizeof(Progress), launch.tickets + gridDim.x);
    wait_for_copies(0);
    __syncthreads();
    if (threadIdx.x == TAKER) board.is_odd_run = first >= board.per_run;
    post_ticket(first);

    for (u32 ticket; (ticket = __shfl_sync(ALL_LANES, board.ticket, 0)) < launch.tickets; end_turn()) {
        const u32 task = greatest_of_lanes(board.tasks[lane()].end <= ticket ? lane() + 1 : 0);
        const u32 part = ticket + board.tasks[task].parts - board.tasks[task].end;
        const Choice kind(board.tasks[task].kind);
        // Every task has a barrier, after which all can read this.
        if (threadIdx.x == 0) board.task = task;
        if (kind.is(TASK_PRODUCT)) {
            // In line, since a launch fetches the start of its kernel ahead, and most tasks are products.
            stream_product<Tokens, FORMATS>(Turn<StreamArgs>(task, part));
        } else if (Tokens::TOKENS > 1 && kind.is(TASK_SLABS)) {
            run<SlabsArgs, make_slabs>(task, part);
        } else if (kind.is(TASK_DOT)) {
            run<DotArgs, dot_rows<Tokens::TOKENS>>(task, part);
        } else if (kind.is(TASK_TOP_K)) {
            run<TopKArgs, pick_from_rows>(task, part);
        } else if (kind.is(TASK_REDUCE)) {
            run<ReduceArgs, fold_axis>(task, part);
        } else if (kind.is(TASK_MAP)) {
            run<MapArgs, map_quads>(task, part);
        } else if (kind.is(TASK_HELD_ROWS)) {
            run<MapArgs, map_held_rows>(task, part);
        } else if (kind.is(TASK_CONVOLVE)) {
            run<ConvolutionArgs, convolve_by_four<1>>(task, part);
        } else if (kind.is(TASK_REMEMBER)) {
            run<RecurrenceArgs, remember_few>(task, part);
        } else {
            run<MapArgs, map_whole_rows>(task, part);
        }
    }
}
