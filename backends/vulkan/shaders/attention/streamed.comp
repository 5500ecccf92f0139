// Attention for the few queries of one token, over an f16 cache. Memory bounds its speed.
//
// A team of neighbouring threads reads a key, and then its value, with eight columns for each thread. Queries and sums
// stay in registers, and teams take batches of keys by turns. They meet only at the end, so the loop has no barrier.

#include "attention/queries.glsl"

// The keys that a team takes at once. They lie in one page, and their scores are no more than its threads, or than 16.
layout(constant_id = 100) const uint BATCH = 4;

const uint LANES = KEY_WIDTH / 8, SCORES = BATCH * ROWS, TILE = THREADS / LANES * BATCH, QUADS = KEY_WIDTH / 4;
const uint MINUS_ZERO = 0x80000000;

#define LANE (gl_SubgroupInvocationID % LANES)
// A thread looks after one score of each batch.
#define OWN_ROW (LANE % ROWS)
#define OWN_KEY (LANE % SCORES / ROWS)

// Each subgroup's sums, and its greatest score and total weight.
shared vec4 all_sums[SUBGROUPS * ROWS * QUADS];
shared vec2 all_totals[SUBGROUPS * ROWS];

vec4 queries[2 * ROWS], sums[2 * ROWS];
uvec4 keys[BATCH], values[BATCH];

// The slot of a batch's first key, and how many more there are before the end. A batch past it stands for the last.
uvec2 find_batch(Work work, uint first, uint end) {
    first = min(first, (end - 1) / BATCH * BATCH);
    return uvec2(slot_of(work, first), end - 1 - first);
}

void request(uint cache, Address head, uvec2 batch, out uvec4 rows[BATCH]) {
    [[unroll]] for (uint i = 0; i < BATCH; i++) rows[i] = FixedQuads(row_in(cache, head, batch.x + min(i, batch.y))).at[LANE];
}

#define FROM_LANE(own, lane) subgroupShuffle(own, gl_SubgroupInvocationID - LANE + (lane))

// Folds the threads whose numbers differ only in the bits from `from` up to `to`. NVIDIA's compiler would not unroll a
// loop of these, and then keeps the arrays around it in memory.
#define FOLD(fold, own, from, to, bit) if (bit >= from && bit < to) own = fold(own, subgroupShuffleXor(own, bit));
#define ACROSS(fold, own, from, to) FOLD(fold, own, from, to, 1) FOLD(fold, own, from, to, 2) FOLD(fold, own, from, to, 4) \
    FOLD(fold, own, from, to, 8) FOLD(fold, own, from, to, 16) FOLD(fold, own, from, to, 32) FOLD(fold, own, from, to, 64)
#define PLUS(a, b) a + b

// Halves the number of terms: of each pair, a thread keeps one and gives the other to a partner.
void trade(inout float terms[16], uint partner) {
    bool is_odd = (LANE & partner) != 0;
    [[unroll]] for (uint i = 0; i < 8; i++) {
        float even = terms[2 * i], odd = terms[2 * i + 1];
        if (2 * i * partner < SCORES && partner < SCORES) {
            terms[i] = (is_odd ? odd : even) + subgroupShuffleXor(is_odd ? even : odd, partner);
        }
    }
}

// The product of the thread's own row and key.
float score() {
    float terms[16];
    [[unroll]] for (uint i = 0; i < SCORES; i++) {
        uvec4 key = keys[i / ROWS];
        vec4 low = widen(F16, key.xy), high = widen(F16, key.zw);
        terms[i] = 0;
        [[unroll]] for (uint n = 0; n < 8; n++) terms[i] += queries[2 * (i % ROWS) + n / 4][n % 4] * (n < 4 ? low : high)[n % 4];
    }
    trade(terms, 1), trade(terms, 2), trade(terms, 4), trade(terms, 8);
    ACROSS(PLUS, terms[0], SCORES, LANES);
    return terms[0];
}

// Raises the peak of each row to that of the threads up to `lanes` away, and rescales what there is.
void raise(inout float peak, inout float total, float own, uint lanes) {
    ACROSS(max, own, ROWS, lanes);
    float most = max(peak, own), fade = exp(peak - origin_of(most));
    peak = most, total *= fade;
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        float factor = FROM_LANE(fade, row);
        sums[2 * row] *= factor, sums[2 * row + 1] *= factor;
    }
}

// A masked key's weight is minus zero. If no row sees a key, its value becomes zeros: it may hold NaN.
void add_values(uint weight) {
    [[unroll]] for (uint key = 0; key < BATCH; key++) {
        uint weights[ROWS], in_all = ~0u;
        [[unroll]] for (uint row = 0; row < ROWS; row++) in_all &= weights[row] = FROM_LANE(weight, key * ROWS + row);
        uvec4 value = in_all >= MINUS_ZERO ? uvec4(0) : values[key];
        vec4 low = widen(F16, value.xy), high = widen(F16, value.zw);
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            sums[2 * row] += uintBitsToFloat(weights[row]) * low, sums[2 * row + 1] += uintBitsToFloat(weights[row]) * high;
        }
    }
}

// Adds up the teams' sums and totals, and stores them.
void finish(Work work, float peak, float total) {
    raise(peak, total, peak, SUBGROUP);
    total = LANE < SCORES ? total : 0;
    ACROSS(PLUS, total, ROWS, SUBGROUP);
    [[unroll]] for (uint i = 0; i < 2 * ROWS; i++) {
        ACROSS(PLUS, sums[i], LANES, SUBGROUP);
        if (gl_SubgroupInvocationID < LANES) all_sums[(gl_SubgroupID * ROWS + i / 2) * QUADS + 2 * LANE + i % 2] = sums[i];
    }
    if (gl_SubgroupInvocationID < ROWS) all_totals[gl_SubgroupID * ROWS + OWN_ROW] = vec2(peak, total);
    barrier();
    for (uint item = THREAD; item < ROWS * QUADS; item += THREADS) {
        uint row = item / QUADS;
        vec4 sum = vec4(0);
        peak = -INFINITY, total = 0;
        [[unroll]] for (uint other = 0; other < SUBGROUPS; other++) peak = max(peak, all_totals[other * ROWS + row].x);
        [[unroll]] for (uint other = 0; other < SUBGROUPS; other++) {
            vec2 own = all_totals[other * ROWS + row];
            float share = exp(own.x - origin_of(peak));
            total += share * own.y, sum += share * all_sums[other * ROWS * QUADS + item];
        }
        store_sums(work, row, item % QUADS * 4, sum, close_row(work, row, peak, total, item % QUADS == 0));
    }
}

void main() {
    if (GROUP >= GROUPS) return;
    Work work = find_work(GROUP);
    Span span = span_of(work, OWN_ROW);
    uint first = subgroupMin(span.first) / BATCH * BATCH + work.part * TILE, end = subgroupMax(span.end);
    if (PARTS != 0 && first >= end) {
        close_row(work, THREAD, -INFINITY, 0, true);
        return;
    }
    uint own_first = THREAD / LANES * BATCH;
    Address key_head = locate(KEYS, work.head), value_head = locate(VALUES, work.head), mask = mask_of(work, OWN_ROW);
    if (first < end) {
        uvec2 batch = find_batch(work, first + own_first, end);
        request(KEYS, key_head, batch, keys), request(VALUES, value_head, batch, values);
    }
    [[unroll]] for (uint i = 0; i < 2 * ROWS; i++) {
        queries[i] = load(QUERIES, query_of(work, i / 2) * KEY_WIDTH + 8 * LANE + i % 2 * 4);
        sums[i] = vec4(0);
    }
    float peak = -INFINITY, total = 0;
    [[dont_unroll]] while (first < end) {
        float bias = bias_of(first + own_first + OWN_KEY, span, mask);
        first += arg(PART_COUNT) * TILE;
        uvec2 next = find_batch(work, first + own_first, end);
        float own = score();
        request(KEYS, key_head, next, keys);
        own = bias == -INFINITY ? bias : capped(SCALE * own) + bias;
        raise(peak, total, own, SCORES);
        float weight = exp(own - origin_of(peak));
        total += weight;
        add_values(bias == -INFINITY ? MINUS_ZERO : floatBitsToUint(weight));
        request(VALUES, value_head, next, values);
    }
    finish(work, peak, total);
}
