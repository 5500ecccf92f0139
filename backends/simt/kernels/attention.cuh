// What attention's kernels have in common: where queries and keys are, what a query sees, and unfinished results.
#pragma once

#include "stages.cuh"

constexpr u32 KEYS_CACHE = 0, VALUES_CACHE = 1;
constexpr f32 LOWEST = -3.4028235e38f;

DEVICE u64 token_of(const AttentionArgs &args, u32 head, u32 row) {
    return u64(head / args.kv_heads) * args.tokens + row / args.group;
}

// A row's index among all queries, [.., token, head].
DEVICE u64 query_of(const AttentionArgs &args, u32 head, u32 row) {
    return (token_of(args, head, row) * args.kv_heads + head % args.kv_heads) * args.group + row % args.group;
}

DEVICE Span one_run(u32 first, u32 reach, bool is_biased = false) {
    return first < reach ? Span{first, reach, first, reach, is_biased} : Span{~0u, 0, ~0u, 0, false};
}

// Where a row's part of the mask is.
DEVICE u64 mask_of(const AttentionArgs &args, u32 head, u32 row) {
    if (args.mask_kind == MASK_NONE) return 0;
    const bool is_additive = args.mask_kind == MASK_ADDITIVE;
    return locate(args.mask, is_additive ? query_of(args, head, row) * args.key_count
                                         : token_of(args, head, row) << (args.mask_kind == MASK_RANGES));
}

// What a row sees, as far as that is known without reading an additive mask.
DEVICE Span span_at(const AttentionArgs &args, u64 mask) {
    if (args.mask_kind == MASK_NONE || args.mask_kind == MASK_ADDITIVE) return one_run(0, args.key_count, mask != 0);
    const auto key = [&](u64 address) {
        return least<i64>(greatest<i64>(integer_at(address, args.mask.dtype), -1), args.key_count);
    };
    const bool has_first = args.mask_kind == MASK_RANGES;
    const i64 first = has_first ? key(mask) : 0, last = key(mask + has_first * args.mask_stride);
    return one_run(greatest<i64>(first, 0), least<i64>(last + 1, args.key_count));
}

// Where a head's list of pages is, if the cache has any.
DEVICE u64 pages_of(const AttentionArgs &args, u32 head) {
    return args.page_len ? locate(args.pages.layout, u64(head / args.kv_heads) * (args.key_count / args.page_len)) : 0;
}

// The slot of a key in the listed page `index`, or -1 if that page does not exist.
DEVICE i32 slot_in_page(const AttentionArgs &args, u64 pages, u32 key, u32 index) {
    const i64 page = checked_id(args.pages, integer_at(pages + index * args.page_stride, args.pages.layout.dtype), 0);
    return page < 0 ? -1 : i32(key + (u32(page) - index) * args.page_len);
}

DEVICE i32 slot_of(const AttentionArgs &args, u64 pages, u32 key) {
    return args.page_len ? slot_in_page(args, pages, key, key / args.page_len) : key;
}

DEVICE f32 capped(f32 score, f32 cap) { return cap * tanhf(__fdividef(score, cap)); }

// A row's sink, as an exponent of 2.
DEVICE f32 sink_of(const AttentionArgs &args, u32 head, u32 row) {
    if (!args.sinks.rank) return negative_infinity();
    const u64 address = locate(args.sinks, head % args.kv_heads * args.group + row % args.group);
    return load_value(address, args.sinks.dtype) * LOG2_E;
}

// The four codes from value `at` on of a q8_0 or q4_0 block, each in a byte and raised by its `code_bias`.
DEVICE u32 cached_codes(const u16 *block, u32 at, u32 dtype) {
    const u16 *own = block + 1 + (dtype == TYPE_Q8_0 ? at : at % 16) / 2;
    const u32 word = own[0] | u32(own[1]) << 16;
    return dtype == TYPE_Q8_0 ? word ^ 0x80808080 : word >> at / 16 * 4 & 0x0f0f0f0f;
}

DEVICE u32 code_bias(u32 dtype) { return dtype == TYPE_Q8_0 ? 128 : 8; }

// A block of a quantized cache whose scale is 512 or more may have values past the range of f16, but not once they are
// divided by this.
constexpr f32 SHRINKING = 128.0f;

// Eight values of a dense row of a quantized cache, as f16. A code becomes one by being laid into the mantissa of 1024,
// or of 8 to be shrunk.
DEVICE uint4 cached_halves(u64 row, u32 unit, u32 dtype, bool shrinks, u32 &is_large) {
    const u16 *block = global<u16>(row) + unit / 4 * (dtype == TYPE_Q8_0 ? 17 : 9);
    const u32 base = shrinks ? 0x48 : 0x64, scale = *block;
    if ((scale & 0x7fff) - 0x6000 < 0x7c00 - 0x6000) is_large = true;
    u32 pairs[4];
    EACH(pair, 4) {
        const u32 codes = cached_codes(block, unit % 4 * 8 + pair / 2 * 4, dtype);
        const u32 raised = __byte_perm(codes, base, pair % 2 ? 0x4342 : 0x4140);
        pairs[pair] = multiply_pairs(subtract_pairs(raised, 0x10001 * (base << 8 | code_bias(dtype))), 0x10001 * scale);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

DEVICE Quad cached_quad(const Layout &cache, u64 index, u32 count) {
    if (cache.block == 1 || count == 0) return load_quad(cache, index, count);
    const u16 *block = global<u16>(locate(cache, index / 32));
    const u32 codes = cached_codes(block, index % 32, cache.dtype);
    Quad quad;
    EACH(i, 4) quad[i] = from_f16(*block) * f32(i32((codes >> 8 * i & 255) - code_bias(cache.dtype)));
    return quad;
}

// Weighted values of one row that are still to be divided by the weights' total. Both are relative to the peak score.
struct Partial {
    Quad sums{};
    f32 peak = LOWEST, total = 0.0f;

    DEVICE void add(const Quad &other_sums, f32 other_peak, f32 other_total) {
        const f32 both = fmaxf(peak, other_peak), own = fast_exp2(peak - both), other = fast_exp2(other_peak - both);
        EACH(i, 4) sums[i] = sums[i] * own + other_sums[i] * other;
        peak = both, total = total * own + other_total * other;
    }

    DEVICE Quad result() const {
        Quad quad = sums;
        const f32 scale = softmax_scale(total);
        EACH(i, 4) quad[i] *= scale;
        return quad;
    }
};

// A row of one split's results: its sums, and then a quad with its peak, its total and the number of splits.
DEVICE Quad *partial_row(const Tiling &tiling, u32 block, u32 split, u32 row) {
    const u64 index = (u64(block) * tiling.splits + split) * tiling.rows + row;
    return global<Quad>(tiling.partials) + index * tiling.pitch / 4;
}

// A quad of a row, from every `step`th split, always in the same order.
DEVICE Partial merge_splits(const Tiling &tiling, u32 block, u32 row, u32 quad, u32 first, u32 step, u32 splits) {
    Partial merged;
#pragma unroll 8
    for (u32 split = first; split < splits; split += step) {
        const Quad *own = partial_row(tiling, block, split, row);
        const Quad weights = load_fresh(own + tiling.pitch / 4 - 1);
        merged.add(load_fresh(own + quad), weights[0], weights[1]);
    }
    return merged;
}

// The key head and the rows of a block. Later tokens see more keys, and the longest work should start first.
struct BlockRows {
    u32 head, first, count;

    DEVICE BlockRows(const AttentionArgs &args, u32 block) : head(block % args.heads) {
        first = (args.tiling.blocks / args.heads - 1 - block / args.heads) * args.tiling.rows;
        count = least(args.tiling.rows, args.tokens * args.group - first);
    }
};
