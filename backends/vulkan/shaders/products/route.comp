// Sorts the rows of an expert product into tiles, by counting. One workgroup does it all.
//
// The order within an expert differs from run to run, and changes no result: each row's sums are its own.

#extension GL_KHR_memory_scope_semantics : require

#include "common/layout.glsl"
#include "common/workgroup.glsl"
#include "products/tiles.glsl"

// How many rows there are, and how many experts.
layout(constant_id = 100) const uint ARGS = 0;

#define ROWS arg(ARGS)
#define EXPERTS arg(ARGS + 1)

// How many ids a thread reads before it waits for one.
const uint BATCH = 8;

// The last bucket in use is for the rows with no expert.
shared uint counts[MOST_ROUTED_EXPERTS + 1];
shared uint first_tiles[MOST_ROUTED_EXPERTS + 1];

uint count(uint bucket, uint step) { return atomicAdd(counts[bucket], step, gl_ScopeWorkgroup, 0, 0); }

// The buckets of a thread's next rows. Past the last row they mean nothing.
void read_buckets(uint first, out uint buckets[BATCH]) {
    ivec2 ids[BATCH];
    [[unroll]] for (uint i = 0; i < BATCH; i++) ids[i] = load_wide(EXPERT_IDS, min(first + i * THREADS, ROWS - 1));
    [[unroll]] for (uint i = 0; i < BATCH; i++) buckets[i] = min(check_id(EXPERT_IDS, ids[i], true), EXPERTS);
}

void main() {
    Words table = Words(address_arg(TILES + 2));
    uint buckets[BATCH];
    for (uint bucket = THREAD; bucket <= EXPERTS; bucket += THREADS) counts[bucket] = 0;
    barrier();
    for (uint first = THREAD; first < ROWS; first += BATCH * THREADS) {
        read_buckets(first, buckets);
        [[unroll]] for (uint i = 0; i < BATCH; i++) if (first + i * THREADS < ROWS) count(buckets[i], 1);
    }
    barrier();

    uint used = 0;
    for (uint first = 0; first <= EXPERTS; first += THREADS) {
        uint bucket = first + THREAD, own = bucket <= EXPERTS ? (counts[bucket] + TOKENS - 1) / TOKENS : 0;
        share_among_subgroups(subgroupAdd(own));
        uint tile = used + subgroupExclusiveAdd(own);
        for (uint other = 0; other < SUBGROUPS; other++) {
            tile += other < gl_SubgroupID ? of_subgroups[other] : 0;
            used += of_subgroups[other];
        }
        if (own > 0) first_tiles[bucket] = tile;
        for (uint i = 0; i < own; i++) {
            table.at[(tile + i) * ENTRY_WORDS] = bucket == EXPERTS ? NO_ID : bucket;
            table.at[(tile + i) * ENTRY_WORDS + 1] = min(counts[bucket] - i * TOKENS, TOKENS);
        }
    }
    for (uint tile = used + THREAD; tile < arg(TILES); tile += THREADS) table.at[tile * ENTRY_WORDS + 1] = 0;
    barrier();

    for (uint first = THREAD; first < ROWS; first += BATCH * THREADS) {
        read_buckets(first, buckets);
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            if (first + i * THREADS >= ROWS) continue;
            uint place = count(buckets[i], ~0u) - 1;
            table.at[(first_tiles[buckets[i]] + place / TOKENS) * ENTRY_WORDS + 2 + place % TOKENS] = first + i * THREADS;
        }
    }
}
