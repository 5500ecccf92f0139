// Sorts the rows of an expert product into tiles, by counting. One workgroup does it all.
//
// The order within an expert differs from run to run, and changes no result: each row's sums are its own.

#extension GL_KHR_memory_scope_semantics : require

#include "common/layout.glsl"
#include "products/tiles.glsl"

// How many rows there are, and how many experts.
layout(constant_id = 100) const uint ARGS = 0;

// The last bucket in use is for the rows with no expert.
shared uint counts[MOST_ROUTED_EXPERTS + 1];
shared uint first_tiles[MOST_ROUTED_EXPERTS + 1];

uint count(uint bucket, uint step) { return atomicAdd(counts[bucket], step, gl_ScopeWorkgroup, 0, 0); }

void main() {
    uint rows = arg(ARGS), experts = arg(ARGS + 1);
    Words table = Words(address_arg(TILES + 2));
    for (uint bucket = THREAD; bucket <= experts; bucket += THREADS) counts[bucket] = 0;
    barrier();
    for (uint row = THREAD; row < rows; row += THREADS) count(min(load_id(EXPERT_IDS, row, true), experts), 1);
    barrier();

    for (uint bucket = THREAD; bucket <= experts; bucket += THREADS) {
        uint tile = 0;
        for (uint earlier = 0; earlier < bucket; earlier++) tile += (counts[earlier] + TOKENS - 1) / TOKENS;
        first_tiles[bucket] = tile;
        // The last bucket also marks the tiles that are left over as empty.
        for (int left = int(counts[bucket]); bucket == experts ? tile < arg(TILES) : left > 0; left -= int(TOKENS)) {
            table.at[tile * ENTRY_WORDS] = bucket == experts ? NO_ID : bucket;
            table.at[tile++ * ENTRY_WORDS + 1] = uint(clamp(left, 0, int(TOKENS)));
        }
    }
    barrier();

    for (uint row = THREAD; row < rows; row += THREADS) {
        uint bucket = min(load_id(EXPERT_IDS, row, true), experts), place = count(bucket, ~0u) - 1;
        table.at[(first_tiles[bucket] + place / TOKENS) * ENTRY_WORDS + 2 + place % TOKENS] = row;
    }
}
