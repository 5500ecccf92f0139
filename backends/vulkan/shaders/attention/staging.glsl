// How both kernels with cooperative matrices bring queries and a cache to shared memory, as f16.
//
// `SHARERS` neighbouring threads look after each row, and take the pairs of a tile's keys by turns.

#include "common/matrices.glsl"
#include "attention/queries.glsl"
#include "common/workgroup.glsl"

// The keys in a tile, at most 64.
layout(constant_id = 100) const uint TILE = 64;
// Whether pages are whole tiles. A tile then starts at a multiple of its size, and takes one look into the table.
layout(constant_id = 54) const uint IS_TILE_IN_PAGE = 0;

const uint SHARERS = THREADS / ROWS, OWN_KEYS = TILE / SHARERS, QUERY_TURNS = (KEY_WIDTH / 8 + SHARERS - 1) / SHARERS;

#define ROW (THREAD / SHARERS)
#define SHARER (THREAD % SHARERS)

shared uvec2 seen_by[SUBGROUPS];

// Of the thread's row.
Span span;
Address mask;
uvec4 query_quads[QUERY_TURNS];
// The workgroup's keys end here.
uint end;
// A quantized cache can hold values up to 2⁷ times too large for f16. If one that is seen has any, the workgroup starts
// again, and divides by that. These are for the keys and for the values.
const uint KEY_SIDE = 0, VALUE_SIDE = 1;
uvec2 large_bits = uvec2(0);
vec2 shrinks = vec2(1);

uint own_key(uint index) { return (index / 2 * SHARERS + SHARER) * 2 + index % 2; }

float row_max(float own) {
    [[unroll]] for (uint step = 1; step < SHARERS; step *= 2) own = max(own, subgroupShuffleXor(own, step));
    return own;
}

// Finds the keys of the workgroup's rows, and gives the first of its part. It has barriers.
uint find_keys(Work work) {
    span = span_of(work, ROW);
    mask = mask_of(work, ROW);
    end = workgroup_max(span.end);
    uint first = MASK_KIND == MASK_RANGES || SPANS != 0 ? ~workgroup_max(~span.first) : 0;
    return (IS_TILE_IN_PAGE != 0 && first < end ? first / TILE * TILE : first) + work.part * TILE;
}

// Whether the part has no keys, which it then tells `combine.comp`.
bool is_idle(Work work, uint first) {
    if (PARTS == 0 || first < end) return false;
    close_row(work, THREAD, -INFINITY, 0, true);
    return true;
}

// Reads the thread's share of its row's query. One that f16 cannot hold is divided by a power of two, which this gives.
float read_query(Work work) {
    Address start = locate(QUERIES, query_of(work, ROW) * KEY_WIDTH);
    uint quad_bytes = type_of(QUERIES) == F32 ? 16 : 8;
    vec4 values[2 * QUERY_TURNS];
    float top = 0;
    [[unroll]] for (uint i = 0; i < 2 * QUERY_TURNS; i++) {
        values[i] = load_at(QUERIES, advance(start, 2 * min(i / 2 * SHARERS + SHARER, KEY_WIDTH / 8 - 1) + i % 2, quad_bytes));
        top = max(top, max_of(abs(values[i])));
    }
    int excess = excess_over_half(floatBitsToUint(row_max(top)));
    float shrink = ldexp(1.0, -excess);
    [[unroll]] for (uint i = 0; i < QUERY_TURNS; i++) {
        query_quads[i] = to_halves(shrink * values[2 * i], shrink * values[2 * i + 1]);
    }
    return ldexp(1.0, excess);
}

// Threads take the quads of a tile by turns. These are the key and the quad of one turn; the last may be past the tile.
uvec2 place_of(uint width, uint turn) {
    return uvec2((turn * THREADS + THREAD) / (width / 8), (turn * THREADS + THREAD) % (width / 8));
}

uint cache_of(uint side) { return side == KEY_SIDE ? KEYS : VALUES; }

// A tile's first key, and the slot of that if the others follow it.
uvec2 find_tile(Work work, uint first) { return uvec2(first, IS_TILE_IN_PAGE != 0 ? slot_of(work, first) : 0); }

uvec4 read_cache(uint side, Work work, uvec2 tile, uint turn) {
    uint cache = cache_of(side);
    uvec2 place = place_of(side == KEY_SIDE ? KEY_WIDTH : VALUE_WIDTH, turn);
    uint within = min(min(place.x, TILE - 1), end - 1 - tile.x);
    uint slot = IS_TILE_IN_PAGE != 0 ? tile.y + within : slot_of(work, tile.x + within);
    Address row = row_in(cache, locate(cache, work.head), slot);
    if (type_of(cache) == F16) return FixedQuads(row).at[place.y];
    return to_halves(shrinks[side] * load_cached(cache, row, 8 * place.y), shrinks[side] * load_cached(cache, row, 8 * place.y + 4));
}

// A bit for each key of the tile at `first` that comes before `key`.
uvec2 keys_before(uint key, uint first) {
    uint count = min(max(key, first) - first, TILE);
    return uvec2(bitfieldInsert(0u, ~0u, 0, int(min(count, 32))), bitfieldInsert(0u, ~0u, 0, int(max(count, 32) - 32)));
}

// A bit for each key of the tile that some row sees. It has a barrier, and another must come before the next call.
uvec2 find_seen(uint first) {
    if (MASK_KIND == MASK_NONE || MASK_KIND == MASK_CAUSAL) {
        barrier();
        return keys_before(end, first);
    }
    uvec2 seen = keys_before(span.end, first) & ~keys_before(span.first, first);
    if (MASK_KIND == MASK_ADDITIVE && !span.is_plain && seen != uvec2(0)) {
        seen = uvec2(0);
        for (uint i = 0; i < OWN_KEYS; i++) {
            uint key = own_key(i), bit = uint(bias_of(first + key, span, mask) != -INFINITY) << key % 32;
            seen |= key < 32 ? uvec2(bit, 0) : uvec2(0, bit);
        }
    }
    seen = subgroupOr(seen);
    if (subgroupElect()) seen_by[gl_SubgroupID] = seen;
    barrier();
    for (uint other = 0; other < SUBGROUPS; other++) seen |= seen_by[other];
    return seen;
}

// Keys that no row sees become zeros: they may hold NaN.
uvec4 if_seen(uint side, uvec2 seen, uint key, uvec4 words) {
    words = ((key < 32 ? seen.x : seen.y) >> key % 32 & 1) != 0 ? words : uvec4(0);
    // This carries into the sign's place from 2¹⁵ on.
    uvec4 large = (words & 0x7fff7fff) + 0x08000800 & 0x80008000;
    if (type_of(cache_of(side)) != F16) large_bits[side] |= large.x | large.y | large.z | large.w;
    return words;
}

// Whether the keys must be taken again. It has barriers.
bool must_shrink() {
    if (type_of(KEYS) == F16 && type_of(VALUES) == F16) return false;
    if (shrinks != vec2(1)) return false;
    shrinks = mix(vec2(1), vec2(1.0 / 128), bvec2(workgroup_max(large_bits.x), workgroup_max(large_bits.y)));
    return shrinks != vec2(1);
}
