// How both kernels with cooperative matrices bring queries and a cache to shared memory, as f16.
//
// A subgroup has `M` rows, so `SHARERS` neighbouring threads look after each.

#include "common/matrices.glsl"
#include "attention/queries.glsl"
#include "common/workgroup.glsl"

// The keys in a tile, of which a thread looks after at most 32.
layout(constant_id = 100) const uint TILE = 64;

const uint SHARERS = SUBGROUP / M, OWN_KEYS = TILE / SHARERS;

shared uvec2 seen_by[SUBGROUPS];

// Eight values of a query, as f16.
uvec4 read_query(Work work, uint row, uint quad) {
    uint index = query_of(work, row) * KEY_WIDTH + 8 * quad;
    return uvec4(narrow(F16, load(QUERIES, index)), narrow(F16, load(QUERIES, index + 4)));
}

// Threads take the quads of a tile by turns. These are the key and the quad of one turn; the last may be past the tile.
uint turns_for(uint width) { return (TILE * width / 8 + THREADS - 1) / THREADS; }
uvec2 place_of(uint width, uint turn) {
    return uvec2((turn * THREADS + THREAD) / (width / 8), (turn * THREADS + THREAD) % (width / 8));
}

uvec4 read_cache(uint cache, uint width, Work work, uint first, uint turn) {
    uvec2 place = place_of(width, turn);
    uint key = min(first + place.x, KEY_COUNT - 1);
    Address row = advance(locate(cache, work.head), key, arg(args_of(cache) - 2));
    if (type_of(cache) == F16) return FixedQuads(row).at[place.y];
    return uvec4(narrow(F16, load_cached(cache, row, 8 * place.y)), narrow(F16, load_cached(cache, row, 8 * place.y + 4)));
}

// A bit for each key of the tile that some row sees, from those of each thread's own keys. It has a barrier.
uvec2 seen_by_any(uint bits) {
    uint own_first = THREAD % SHARERS * OWN_KEYS;
    uvec2 seen = subgroupOr(own_first < 32 ? uvec2(bits << own_first, 0) : uvec2(0, bits << own_first - 32));
    if (subgroupElect()) seen_by[gl_SubgroupID] = seen;
    barrier();
    for (uint other = 0; other < SUBGROUPS; other++) seen |= seen_by[other];
    return seen;
}

// Keys that no row sees become zeros: they may hold NaN.
uvec4 if_seen(uvec2 seen, uint key, uvec4 words) {
    return ((key < 32 ? seen.x : seen.y) >> key % 32 & 1) != 0 ? words : uvec4(0);
}

// Whether this part of the keys is past their end, which it then tells `combine.comp`.
bool has_no_keys(Work work, uint end) {
    if (PARTS == 0 || work.part * TILE < end) return false;
    store_totals(work, THREAD, -INFINITY, 0);
    return true;
}
