// Flash attention with NVIDIA's additions to cooperative matrices, for an f16 or quantized cache.
//
// These can be reduced by rows and turned into operands, so the scores never leave the registers. A subgroup keeps `M`
// queries. The next tile of the cache arrives while it works on this one, so a few queries are bound by memory, and
// many by the matrix units.

#extension GL_NV_cooperative_matrix2 : require

#include "attention/staging.glsl"

// In quads of words. One more than a row needs puts neighbouring rows in different banks.
const uint KEY_PITCH = KEY_WIDTH / 8 + 1, VALUE_PITCH = VALUE_WIDTH / 8 + 1, SUM_PITCH = 2 * VALUE_PITCH;
const uint VALUES_AT = TILE * KEY_PITCH, FOR_TILE = VALUES_AT + TILE * VALUE_PITCH;
const uint FOR_ROWS = ROWS * (KEY_PITCH > SUM_PITCH ? KEY_PITCH : SUM_PITCH);
const uint KEY_TURNS = (TILE * KEY_WIDTH / 8 + THREADS - 1) / THREADS;
const uint VALUE_TURNS = (TILE * VALUE_WIDTH / 8 + THREADS - 1) / THREADS;

// The queries at first; then a tile's keys and values; at last the sums.
shared uvec4 staged[FOR_TILE > FOR_ROWS ? FOR_TILE : FOR_ROWS];
shared Span spans[ROWS];
shared Address masks[ROWS];
shared float query_factors[ROWS];

uvec4 next_keys[KEY_TURNS], next_values[VALUE_TURNS];
Left queries[KEY_WIDTH / K];
// Every column of `peaks` holds its row's greatest score. The columns of `totals` add up to its total weight.
Sums sums[VALUE_WIDTH / N], peaks, totals;

float greater(const in float a, const in float b) { return max(a, b); }
float plus(const in float a, const in float b) { return a + b; }

float greater_at(const in uint row, const in uint column, const in float a, const in float b) { return max(a, b); }

float weight_at(const in uint row, const in uint column, const in float score, const in float peak) {
    return exp(score - origin_of(peak));
}

float capped_at(const in uint row, const in uint column, const in float score) { return capped(score); }

// All that may happen to a score.
float masked_at(const in uint row, const in uint column, const in float score, const in uint top, const in uint first) {
    float bias = bias_of(first + column, spans[top + row], masks[top + row]);
    return bias == -INFINITY ? bias : capped(query_factors[top + row] * score) + bias;
}

void request(Work work, uint first) {
    uvec2 tile = find_tile(work, first);
    [[unroll]] for (uint i = 0; i < KEY_TURNS; i++) next_keys[i] = read_cache(KEY_SIDE, work, tile, i);
    [[unroll]] for (uint i = 0; i < VALUE_TURNS; i++) next_values[i] = read_cache(VALUE_SIDE, work, tile, i);
}

void stage(uvec2 seen) {
    [[unroll]] for (uint i = 0; i < KEY_TURNS; i++) {
        uvec2 place = place_of(KEY_WIDTH, i);
        // An unseen key's score is masked, whatever it is.
        uvec4 words = type_of(KEYS) == F16 || place.x >= TILE ? next_keys[i] : if_seen(KEY_SIDE, seen, place.x, next_keys[i]);
        if (place.x < TILE) staged[place.x * KEY_PITCH + place.y] = words;
    }
    [[unroll]] for (uint i = 0; i < VALUE_TURNS; i++) {
        uvec2 place = place_of(VALUE_WIDTH, i);
        if (place.x < TILE) staged[VALUES_AT + place.x * VALUE_PITCH + place.y] = if_seen(VALUE_SIDE, seen, place.x, next_values[i]);
    }
}

// Adds the staged tile to a subgroup's sums.
void add_tile(uint top, uint first, bool is_masked) {
    Sums scores[TILE / N], most = peaks, fades;
    [[unroll]] for (uint j = 0; j < TILE / N; j++) {
        Sums products = Sums(0);
        [[unroll]] for (uint i = 0; i < KEY_WIDTH / K; i++) {
            Right keys;
            coopMatLoad(keys, staged, j * N * KEY_PITCH + i * K / 8, KEY_PITCH, BY_COLUMNS);
            products = coopMatMulAdd(queries[i], keys, products);
        }
        scores[j] = products * (SCALE / shrinks[KEY_SIDE]);
    }
    [[unroll]] for (uint j = 0; j < TILE / N; j++) {
        if (is_masked) coopMatPerElementNV(scores[j], scores[j], masked_at, top, first + j * N);
        else if (CAP != 0) coopMatPerElementNV(scores[j], scores[j], capped_at);
        coopMatPerElementNV(most, most, greater_at, scores[j]);
    }
    coopMatReduceNV(most, most, gl_CooperativeMatrixReduceRowNV, greater);
    coopMatPerElementNV(fades, peaks, weight_at, most);
    peaks = most;
    totals = totals * fades;
    [[unroll]] for (uint i = 0; i < VALUE_WIDTH / N; i++) sums[i] = sums[i] * fades;

    [[unroll]] for (uint j = 0; j < TILE / N; j++) {
        Sums weights;
        coopMatPerElementNV(weights, scores[j], weight_at, most);
        totals = totals + weights;
        Left operand = Left(weights);
        [[unroll]] for (uint i = 0; i < VALUE_WIDTH / N; i++) {
            Right values;
            coopMatLoad(values, staged, VALUES_AT + j * K * VALUE_PITCH + i * N / 8, VALUE_PITCH, BY_ROWS);
            sums[i] = coopMatMulAdd(operand, values, sums[i]);
        }
    }
}

// Takes the part's keys, once the first of them are on their way.
void attend(Work work, uint top, uint first, uvec2 some, uvec2 plain) {
    [[unroll]] for (uint i = 0; i < VALUE_WIDTH / N; i++) sums[i] = Sums(0);
    peaks = Sums(-INFINITY);
    totals = Sums(0);
    [[dont_unroll]] while (first < end) {
        uint next = first + arg(PART_COUNT) * TILE;
        uvec2 seen = find_seen(first);
        if (seen != uvec2(0)) stage(seen);
        barrier();
        if (next < end) request(work, next);
        bool is_wanted = seen != uvec2(0) && first + TILE > some.x && first < some.y;
        if (is_wanted) add_tile(top, first, first < plain.x || first + TILE > plain.y);
        first = next;
    }
}

// The first column of a matrix, for the threads that look after each row.
float by_row(Sums matrix) {
    barrier();
    coopMatStore(matrix, staged, gl_SubgroupID * M * SUM_PITCH, SUM_PITCH, BY_ROWS);
    barrier();
    return uintBitsToFloat(staged[ROW * SUM_PITCH].x);
}

void main() {
    if (GROUP >= GROUPS) return;
    Work work = find_work(GROUP);
    uint top = gl_SubgroupID * M, first = find_keys(work);
    if (is_idle(work, first)) return;
    if (first < end) request(work, first);
    float query_factor = read_query(work);
    if (SHARER == 0) {
        spans[ROW] = span;
        masks[ROW] = mask;
        query_factors[ROW] = query_factor;
    }
    // The keys that some of the subgroup's rows see: none if it has no rows, and only helps to stage. Then those that
    // all see, with scores that need no more than the scale and the cap.
    uvec2 some = uvec2(subgroupMin(span.first), subgroupMax(top < work.rows ? span.end : 0));
    uvec2 plain = uvec2(subgroupMax(span.first), subgroupMin(span.is_plain && query_factor == 1 ? span.end : 0));
    [[unroll]] for (uint i = 0; i < QUERY_TURNS; i++) {
        if (i * SHARERS + SHARER < KEY_WIDTH / 8) staged[ROW * KEY_PITCH + i * SHARERS + SHARER] = query_quads[i];
    }
    barrier();
    [[unroll]] for (uint i = 0; i < KEY_WIDTH / K; i++) {
        coopMatLoad(queries[i], staged, top * KEY_PITCH + i * K / 8, KEY_PITCH, BY_ROWS);
    }
    [[dont_unroll]] while (true) {
        attend(work, top, first, some, plain);
        if (!must_shrink()) break;
        request(work, first);
    }

    coopMatReduceNV(totals, totals, gl_CooperativeMatrixReduceRowNV, plus);
    float total = by_row(totals), peak = PARTS != 0 || SINK_SCORES != 0 ? by_row(peaks) : 0;
    total = close_row(work, ROW, peak, total, SHARER == 0);
    barrier();
    [[unroll]] for (uint i = 0; i < VALUE_WIDTH / N; i++) {
        coopMatStore(sums[i], staged, top * SUM_PITCH + i * N / 4, SUM_PITCH, BY_ROWS);
    }
    // The spare quad of each row takes its total, so that any thread can store its sums.
    if (SHARER == 0) staged[ROW * SUM_PITCH + VALUE_WIDTH / 4].x = floatBitsToUint(total);
    barrier();
    for (uint item = THREAD; item < work.rows * VALUE_WIDTH / 4; item += THREADS) {
        uint own = item / (VALUE_WIDTH / 4), quad = item % (VALUE_WIDTH / 4);
        total = uintBitsToFloat(staged[own * SUM_PITCH + VALUE_WIDTH / 4].x);
        store_sums(work, own, 4 * quad, uintBitsToFloat(staged[own * SUM_PITCH + quad]) / shrinks[VALUE_SIDE], total);
    }
}
