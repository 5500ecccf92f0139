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

// Out of line, these keep their registers to themselves.
template <class Tokens, Formats FORMATS> OUT_OF_LINE void run_product(u32 task, u32 part) {
    stream_product<Tokens, FORMATS>(Turn<StreamArgs>(task, part));
}

template <class Tokens> OUT_OF_LINE void run_small(u32 task, u32 part) {
    const Choice kind(own_board().tasks[task].kind);
    if (Tokens::TOKENS > 1 && kind.is(TASK_SLABS)) return make_slabs(Turn<SlabsArgs>(task, part));
    if (kind.is(TASK_DOT)) return dot_rows<Tokens::TOKENS>(Turn<DotArgs>(task, part));
    if (kind.is(TASK_TOP_K)) return rank_short_rows(Turn<TopKArgs>(task, part));
    if (kind.is(TASK_REDUCE)) return fold_axis(Turn<ReduceArgs>(task, part));
    if (kind.is(TASK_MAP)) return map_quads(Turn<MapArgs>(task, part));
    if (kind.is(TASK_HELD_ROWS)) return map_held_rows(Turn<MapArgs>(task, part));
    if (kind.is(TASK_CONVOLVE)) return convolve<1>(Turn<ConvolutionArgs>(task, part));
    if (kind.is(TASK_REMEMBER)) return remember_few(Turn<RecurrenceArgs>(task, part));
    map_whole_rows(Turn<MapArgs>(task, part));
}

template <class Tokens, Formats FORMATS> DEVICE void run_sequence(const Launch &launch) {
    constexpr u32 THREADS = WARPS * LANES;
    allow_next_launch();
    Board &board = own_board();
    Progress &progress = *global<Progress>(launch.args - sizeof(Progress));
    // Each block ends by taking one ticket too many. These two threads have no part in a product's epilogue.
    const u32 per_run = launch.tickets + gridDim.x;
    const bool takes_tickets = threadIdx.x == THREADS - 1, reports = threadIdx.x == THREADS - 1 - LANES;
    const auto take = [&] { return takes_tickets ? atomicInc(progress.tickets, 2 * per_run - 1) : 0; };
    const auto post = [&](u32 ticket) {
        if (takes_tickets) board.ticket = least(ticket, ticket - per_run);
        __syncthreads();
    };
    for (u32 byte = 16 * threadIdx.x; byte < launch.bytes; byte += 16 * THREADS)
        start_copy(shared_memory() + byte, launch.args + byte);
    commit_copies();
    const u32 first = take();
    wait_for_copies(0);
    __syncthreads();
    if (takes_tickets) board.is_odd_run = first >= per_run;
    post(first);

    for (u32 ticket; (ticket = __shfl_sync(ALL_LANES, board.ticket, 0)) < launch.tickets;) {
        const u32 index = greatest_of_lanes(board.tasks[lane()].end <= ticket ? lane() + 1 : 0);
        const u32 parts = board.tasks[index].parts, part = ticket + parts - board.tasks[index].end;
        const bool is_product = board.tasks[index].kind == TASK_PRODUCT;
        // A ticket takes a while to come, which only an epilogue hides.
        if (is_product) {
            run_product<Tokens, FORMATS>(index, part);
            post(take());
        } else {
            run_small<Tokens>(index, part);
            __syncthreads();
        }
        if (reports) count_up(progress.finished + index, 2 * parts - 1);
        if (!is_product) post(take());
    }
}
