// What the kernels for attention share.
//
// A workgroup takes `ROWS` queries of one key head: the heads of a group for one token, then for the next. Where that
// makes too few workgroups, they also divide the keys, taking tiles of them by turns, and leave parts for
// `combine.comp`. How many keys are live is found here, so that one recording serves a cache at any fill.

#include "common/layout.glsl"
#include "attention/sinks.glsl"

layout(constant_id = 40) const uint ROWS = 1;
layout(constant_id = 41) const uint KEY_WIDTH = 64;
layout(constant_id = 42) const uint VALUE_WIDTH = 64;
layout(constant_id = 43) const uint QUERIES = 0;
layout(constant_id = 44) const uint SINK = 0;
// Where each head starts. Before the layout come the strides between its keys and between their values.
layout(constant_id = 45) const uint KEYS = 0;
layout(constant_id = 46) const uint VALUES = 0;
layout(constant_id = 47) const uint MASK_KIND = 0;
// The positions or the ranges; or where each query's row of an additive mask starts, after the stride within it.
layout(constant_id = 48) const uint MASK = 0;
layout(constant_id = 49) const uint ARGS = 0;
// The addresses of each part's greatest score and total weight, and of its sums; or 0 if keys are not divided.
layout(constant_id = 50) const uint PARTS = 0;
// What `spans.comp` has found of each query's row of an additive mask, if it has run.
layout(constant_id = 51) const uint SPANS = 0;
// Where the soft cap is, if there is one.
layout(constant_id = 52) const uint CAP = 0;
// The ids of the pages. Before their own arguments come a page's length with its reciprocal, and the ids in a list.
layout(constant_id = 53) const uint PAGES = 0;

// These arguments are divisors, with their reciprocals.
#define PART_COUNT ARGS
const uint ROW_TILES = ARGS + 2, KEY_HEADS = ARGS + 4, GROUP_HEADS = ARGS + 6;
#define TOKENS arg(ARGS + 8)
#define KEY_COUNT arg(ARGS + 9)
#define SCALE float_arg(ARGS + 10)

struct Work {
    uint part;
    uint first_row;
    uint rows;
    // The key head, counted through all batches.
    uint head;
};

Work find_work(uint group) {
    Work work;
    uint tile;
    work.head = divide(divide(group, PART_COUNT, work.part), ROW_TILES, tile);
    // Late queries see the most keys, so they start first.
    work.first_row = (arg(ROW_TILES) - 1 - tile) * ROWS;
    work.rows = min(ROWS, TOKENS * arg(GROUP_HEADS) - work.first_row);
    return work;
}

// A row's index among all queries, and its token's among all tokens. Rows past the last stand for the last.
uint query_of(Work work, uint row, out uint token) {
    uint key_head, member, batch = divide(work.head, KEY_HEADS, key_head);
    token = batch * TOKENS + divide(work.first_row + min(row, work.rows - 1), GROUP_HEADS, member);
    return (token * arg(KEY_HEADS) + key_head) * arg(GROUP_HEADS) + member;
}

uint query_of(Work work, uint row) {
    uint token;
    return query_of(work, row, token);
}

// A row sees no key outside `first..end`. If the span is plain, it sees all within, and nothing is added to them.
struct Span {
    uint first;
    uint end;
    bool is_plain;
};

// The key at an index of the mask or the one after it, as far as there are keys.
uint key_at(uint index, int after) {
    return uint(clamp(saturate(load_wide(MASK, index)), -after, int(KEY_COUNT) - after) + after);
}

Span span_of(Work work, uint row) {
    uint token, query = query_of(work, row, token);
    if (MASK_KIND == MASK_CAUSAL) return Span(0, key_at(token, 1), true);
    if (MASK_KIND == MASK_RANGES) {
        uint first = key_at(2 * token, 0), end = key_at(2 * token + 1, 1);
        // An empty span must not widen a union of spans.
        return first < end ? Span(first, end, true) : Span(KEY_COUNT, 0, true);
    }
    if (SPANS == 0) return Span(0, KEY_COUNT, MASK_KIND == MASK_NONE);
    uvec4 found = FixedQuads(locate(SPANS, query)).at[0];
    return Span(found.x, found.y, found.z != 0);
}

// What is added to a key's score, for a row with this span and this row of the mask.
float bias_of(uint key, Span span, Address mask) {
    if (key < span.first || key >= span.end) return -INFINITY;
    if (MASK_KIND != MASK_ADDITIVE || SPANS != 0 && span.is_plain) return 0;
    return load_at(MASK, advance(mask, key, arg(args_of(MASK) - 1))).x;
}

float capped(float score) {
    return CAP == 0 ? score : float_arg(CAP) * (1 - 2 / (exp(score * (2 / float_arg(CAP))) + 1));
}

// A key's place in the cache.
uint slot_of(Work work, uint key) {
    if (PAGES == 0) return key;
    uint at = args_of(PAGES) - 6, key_head, within, batch = divide(work.head, KEY_HEADS, key_head);
    uint page = load_id(PAGES, batch * arg(at + 2) + divide(key, at, within), false);
    return page == NO_ID ? 0 : page * arg(at) + within;
}

// Where a key or its value lies, in a head that starts at `head`.
Address row_in(uint cache, Address head, uint slot) { return advance(head, slot, arg(args_of(cache) - 2)); }

Address mask_of(Work work, uint row) {
    return MASK_KIND == MASK_ADDITIVE ? locate(MASK, query_of(work, row)) : Address(0);
}

// A unit of a key's or a value's row, from `column` on. The blocks are q8_0's or q4_0's.
vec4 load_cached(uint cache, Address row, uint column) {
    uint type = type_of(cache), stride = arg(args_of(cache) - 1);
    if (type != Q8_0 && type != Q4_0) return load_at(cache, advance(row, column, stride));
    FixedShorts block = FixedShorts(advance(row, column / 32, stride));
    uint at = 1 + column % (type == Q8_0 ? 32 : 16) / 4 * 2, word = uint(block.at[at]) | uint(block.at[at + 1]) << 16;
    ivec4 codes = type == Q8_0 ? ivec4(word) << ivec4(24, 16, 8, 0) >> 24
                               : (ivec4(word >> column % 32 / 16 * 4) >> ivec4(0, 8, 16, 24) & 15) - 8;
    vec4 values = unpackHalf2x16(uint(block.at[0])).x * vec4(codes);
    return unit_of(cache) == 4 ? values : vec4(values[column % 4]);
}

// Gives what a row's sums are divided by. A part leaves that to `combine.comp`, and stores what is needed for it.
float close_row(Work work, uint row, float peak, float total, bool stores) {
    if (PARTS == 0) return with_sink(query_of(work, row), peak, total);
    if (stores && row < work.rows) {
        Pairs(address_arg(PARTS)).at[query_of(work, row) * arg(PART_COUNT) + work.part] = floatBitsToUint(vec2(peak, total));
    }
    return total;
}

// Stores a unit of a row's weighted sums.
void store_sums(Work work, uint row, uint column, vec4 sums, float total) {
    if (row >= work.rows) return;
    uint query = query_of(work, row);
    if (PARTS == 0) {
        store(SINK, query * VALUE_WIDTH + column, total == 0 ? vec4(0) : sums / total);
    } else {
        Address part = advance(address_arg(PARTS + 2), query * arg(PART_COUNT) + work.part, 4 * VALUE_WIDTH);
        if (unit_of(SINK) == 4) Quads(part).at[column / 4] = floatBitsToUint(sums);
        else Floats(part).at[column] = sums.x;
    }
}
