// A workgroup draws each row's token.

#include "sample/rows.glsl"
#include "sample/noise.glsl"

const uint DAMAGED = uint(-1), NO_TOKEN = uint(-2);
const float LARGEST = 3.402823466e38, LEAST_NORMAL = 1.175494351e-38;
// So many threads read a block together, and look at the best of so many blocks at once.
const uint TEAM = 8, TEAMS = THREADS / TEAM, AT_ONCE = 16;
// What a pass does with each rank.
const uint COUNT = 0, WEIGH = 1;

shared uint bins[THREADS];
// The bin that holds the rank which is looked for, how many lie above it, and how many in it.
shared uvec3 found;

uint row;
float top;

// Counting sorts the ranks up to `high` into bins by one of their words.
uvec2 low, high;
uint word, shift;
// Weighing adds up all ranks, and those above one.
uvec2 chosen;
vec2 weights;
float weight_scale;

uvec2 maximum(uint block) { return FixedPairs(row_of(MAXIMA, row)).at[block]; }
float logit_of(uvec2 rank) { return uintBitsToFloat(rank.x >= SIGN ? rank.x ^ SIGN : ~rank.x); }
uvec2 lowest_rank(float logit) { return uvec2(order_of(floatBitsToUint(max(logit, -LARGEST))), 0); }

uvec2 highest(uvec2 own) {
    uint order = workgroup_max(own.x);
    return uvec2(order, workgroup_max(own.x == order ? own.y : 0u));
}

void see(uint pass, uvec2 rank) {
    if (pass == WEIGH) {
        weights += exp((logit_of(rank) - top) * weight_scale) * vec2(1, is_above(rank, chosen));
    } else if (!is_above(rank, high)) {
        atomicAdd(bins[THREADS - 1 - ((word == 0 ? rank.x - low.x : rank.y - low.y) >> shift)], 1);
    }
}

void each_token(uint pass, uvec2 cut) {
    for (uint first = THREAD / TEAM; first < BLOCKS; first += AT_ONCE * TEAMS) {
        uint reached = 0;
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
            uint block = first + i * TEAMS;
            reached |= (uint(!is_above(cut, maximum(min(block, BLOCKS - 1)))) & uint(block < BLOCKS)) << i;
        }
        for (; reached != 0; reached &= reached - 1) {
            uint start = (first + findLSB(reached) * TEAMS) * BLOCK + THREAD % TEAM * 4;
            FixedQuads logits = FixedQuads(row_of(MASKED_LOGITS, row));
            uvec4 quads[2] = {logits.at[start / 4], logits.at[start / 4 + TEAM]};
            [[unroll]] for (uint i = 0; i < 8; i++) {
                uvec2 rank = rank_of(quads[i / 4][i % 4], start + i / 4 * (BLOCK / 2) + i % 4);
                if (!is_above(cut, rank)) see(pass, rank);
            }
        }
    }
}

// The sum over the threads before this one.
uint sum_before(uint own) {
    share_among_subgroups(subgroupAdd(own));
    uint sum = 0;
    for (uint i = gl_SubgroupInvocationID; i < gl_SubgroupID; i += SUBGROUP) sum += of_subgroups[i];
    return subgroupAdd(sum) + subgroupExclusiveAdd(own);
}

// A cut that keeps at most `count` ranks, of the tokens or of the blocks' best. Each round narrows them to one bin.
uvec2 keep(bool of_tokens, uint count, uvec2 cut, uvec2 best) {
    low = cut, high = uvec2(best.x, ~0u);
    while (true) {
        word = uint(low.x == high.x);
        uint span = word == 0 ? high.x - low.x : high.y - low.y;
        shift = uint(max(findMSB(span) + 1 - findMSB(THREADS), 0));
        barrier();
        bins[THREAD] = 0;
        if (THREAD == 0) found = uvec3(0);
        barrier();
        if (of_tokens) each_token(COUNT, low);
        for (uint block = THREAD; !of_tokens && block < BLOCKS; block += THREADS) {
            if (!is_above(low, maximum(block))) see(COUNT, maximum(block));
        }
        barrier();
        uint within = bins[THREAD], above = sum_before(within);
        if (above < count && count <= above + within) found = uvec3(THREADS - 1 - THREAD, above, within);
        barrier();
        uvec3 bin = found;
        if (bin.z == 0) return low;
        uint skipped = bin.x << shift, rest = min(span - skipped, (1u << shift) - 1);
        if (word == 0) {
            if (skipped > 0) low = uvec2(low.x + skipped, 0);
            high.x = low.x + rest;
        } else {
            low.y += skipped, high.y = low.y + rest;
        }
        count -= bin.y;
        if (count == bin.z) return low;
    }
}

float scaled(uvec2 rank, float scale) { return max((logit_of(rank) - top) * scale, -LARGEST); }

void enter(inout uvec3 winner, uvec2 rank, float scale, BlockNoise noise) {
    uint score = to_ordered(scaled(rank, scale) + noise_at(noise, ~rank.y % BLOCK)) | 1;
    if (score > winner.z) winner = uvec3(rank, score);
}

// The rank with the largest score from `cut` on. The blocks' best set a record that few blocks could break.
uvec2 draw(uvec2 cut, float scale, uvec2 key) {
    uvec3 winner = uvec3(0);
    for (uint block = THREAD; block < BLOCKS; block += THREADS) {
        if (!is_above(cut, maximum(block))) enter(winner, maximum(block), scale, block_noise(key, block));
    }
    uint record = workgroup_max(winner.z), lane = gl_SubgroupInvocationID;
    // Neighbouring blocks go to different subgroups, since likely tokens have neighbouring ids.
    for (uint first = gl_SubgroupID; first < BLOCKS; first += THREADS) {
        uint own = first + lane * SUBGROUPS;
        bool is_open = own < BLOCKS && !is_above(cut, maximum(own)) &&
                       to_ordered(scaled(maximum(own), scale) + largest_noise(block_noise(key, own))) > record;
        for (uint next; (next = subgroupMax(is_open ? lane + 1 : 0)) > 0;) {
            is_open = is_open && lane + 1 != next;
            uint block = first + (next - 1) * SUBGROUPS;
            BlockNoise noise = block_noise(key, block);
            for (uint token = block * BLOCK + lane; token < (block + 1) * BLOCK; token += SUBGROUP) {
                uvec2 rank = rank_of(FixedWords(row_of(MASKED_LOGITS, row)).at[token], token);
                if (!is_above(cut, rank)) enter(winner, rank, scale, noise);
            }
        }
    }
    return highest(winner.z == workgroup_max(winner.z) ? winner.xy : uvec2(0));
}

float reciprocal(uint field) { return 1 / max(uintBitsToFloat(rule(row, field)), LEAST_NORMAL); }

uint sample_row() {
    uvec2 best = uvec2(0), sharing = lowest_rank(-LARGEST);
    for (uint block = THREAD; block < BLOCKS; block += THREADS) best = higher(best, maximum(block));
    best = highest(best);
    if (best.x == order_of(INFINITY_BITS)) return DAMAGED;
    if (is_above(sharing, best)) return NO_TOKEN;
    if (!is_positive(rule(row, TEMPERATURE))) return ~best.y;

    // Top-p shares out the ranks from `sharing` on, and the draw is among those from `cut` on.
    top = logit_of(best), weight_scale = reciprocal(TOP_P_TEMPERATURE);
    uint depth = rule(row, DEPTH), top_k = rule(row, TOP_K), flags = rule(row, FLAGS);
    uvec2 cut = depth < INFINITY_BITS || depth == SIGN ? lowest_rank(top - uintBitsToFloat(depth)) : sharing;
    // A device that flushes subnormal numbers may have moved it past the best.
    cut.x = min(cut.x, best.x);
    if ((flags & DEPTH_LEADS) != 0) sharing = cut;
    if (top_k > 0) {
        uvec2 last = sharing;
        for (uint round = 0; round < 2; round++) last = keep(round == 1, top_k, last, best);
        cut = higher(cut, last);
        if ((flags & TOP_K_LEADS) != 0) sharing = last;
    }
    float top_p = uintBitsToFloat(rule(row, TOP_P)), total = 0;
    while (true) {
        chosen = draw(cut, reciprocal(TEMPERATURE), uvec2(rule(row, KEY), rule(row, KEY + 1)));
        if (chosen == best || !(top_p < 1)) return ~chosen.y;
        weights = vec2(0);
        each_token(WEIGH, total > 0 ? chosen : sharing);
        if (!(total > 0)) total = workgroup_sum(weights.x);
        if (workgroup_sum(weights.y) < top_p * total) return ~chosen.y;
        cut = chosen.y == ~0u ? uvec2(chosen.x + 1, 0) : uvec2(chosen.x, chosen.y + 1);
    }
}

void main() {
    if (GROUP >= GROUPS) return;
    row = GROUP;
    uint token = sample_row();
    if (THREAD == 0) Words(row_of(TOKENS, row)).at[0] = token;
}
