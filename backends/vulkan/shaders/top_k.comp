// The indices of each row's largest values.

#include "common/layout.glsl"
#include "common/workgroup.glsl"

layout(constant_id = 100) const uint SOURCE = 0;
layout(constant_id = 101) const uint SINK = 0;
// The length of a row; how many to keep; and the workgroups for a row, with the reciprocal.
layout(constant_id = 102) const uint ARGS = 0;
// How many neighbouring threads count the values that come before each. With 0, a workgroup finds them one after another.
layout(constant_id = 103) const uint SHARERS = 0;

#define WIDTH arg(ARGS)
#define KEPT arg(ARGS + 1)

// How many keys are compared at once.
const uint BATCH = 16;

shared uint keys[THREADS];

// What a value is sorted by. Greater ones come first, and no value has (0, 0).
uvec2 entry(uint row, uint index) { return uvec2(to_ordered(load(SOURCE, row * WIDTH + index).x), ~index); }

bool precedes(uvec2 a, uvec2 b) { return a.x > b.x || a.x == b.x && a.y > b.y; }

void keep(uint row, uint rank, uvec2 own) { Words(locate(SINK, row * KEPT + rank)).at[0] = ~own.y; }

void count(uint row, uint part) {
    uint index = (part * THREADS + THREAD) / max(SHARERS, 1), sharer = THREAD % max(SHARERS, 1), rank = 0;
    uvec2 own = entry(row, min(index, WIDTH - 1));
    for (uint start = 0; start < WIDTH; start += THREADS) {
        uint key = entry(row, min(start + THREAD, WIDTH - 1)).x;
        if (start > 0) barrier();
        // What is past the end precedes nothing.
        keys[THREAD] = start + THREAD < WIDTH ? key : 0;
        barrier();
        for (uint first = sharer; first < min(THREADS, WIDTH - start); first += BATCH * SHARERS) {
            [[unroll]] for (uint i = 0; i < BATCH * SHARERS; i += SHARERS) {
                rank += uint(precedes(uvec2(keys[first + i], ~(start + first + i)), own));
            }
        }
    }
    [[unroll]] for (uint step = 1; step < SHARERS; step *= 2) rank += subgroupShuffleXor(rank, step);
    if (sharer == 0 && index < WIDTH && rank < KEPT) keep(row, rank, own);
}

void search(uint row) {
    uvec2 last = uvec2(0), best = uvec2(0);
    for (uint rank = 0; rank < KEPT; rank++) {
        // Only the thread whose best was taken must look again.
        if (best == last) {
            best = uvec2(0);
            for (uint i = THREAD; i < WIDTH; i += THREADS) {
                uvec2 own = entry(row, i);
                if ((rank == 0 || precedes(last, own)) && precedes(own, best)) best = own;
            }
        }
        last.x = workgroup_max(best.x);
        last.y = workgroup_max(best.x == last.x ? best.y : 0u);
        if (THREAD == 0) keep(row, rank, last);
    }
}

void main() {
    if (GROUP >= GROUPS) return;
    uint part, row = divide(GROUP, ARGS + 2, part);
    if (SHARERS > 0) count(row, part);
    else search(row);
}
