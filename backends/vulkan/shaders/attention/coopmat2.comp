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
shared uint ends[ROWS];
shared Address masks[ROWS];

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

float masked_at(const in uint row, const in uint column, const in float score, const in uint top, const in uint first) {
    float bias = bias_of(first + column, ends[top + row], masks[top + row]);
    return bias == -INFINITY ? bias : score + bias;
}

void request(Work work, uint first) {
    [[unroll]] for (uint i = 0; i < KEY_TURNS; i++) next_keys[i] = read_cache(KEYS, KEY_WIDTH, work, first, i);
    [[unroll]] for (uint i = 0; i < VALUE_TURNS; i++) next_values[i] = read_cache(VALUES, VALUE_WIDTH, work, first, i);
}

void stage(uvec2 seen) {
    [[unroll]] for (uint i = 0; i < KEY_TURNS; i++) {
        uvec2 place = place_of(KEY_WIDTH, i);
        if (place.x < TILE) staged[place.x * KEY_PITCH + place.y] = next_keys[i];
    }
    [[unroll]] for (uint i = 0; i < VALUE_TURNS; i++) {
        uvec2 place = place_of(VALUE_WIDTH, i);
        if (place.x < TILE) staged[VALUES_AT + place.x * VALUE_PITCH + place.y] = if_seen(seen, place.x, next_values[i]);
    }
}

// The keys of a tile that some row sees. It has a barrier.
uvec2 find_seen(uint first, uint end) {
    if (MASK_KIND != MASK_ADDITIVE) {
        barrier();
        uvec2 counts = uvec2(min(end - first, 32), clamp(end - first, 32, 64) - 32);
        return uvec2(bitfieldInsert(0u, ~0u, 0, int(counts.x)), bitfieldInsert(0u, ~0u, 0, int(counts.y)));
    }
    uint bits = 0, own_first = first + THREAD % SHARERS * OWN_KEYS;
    for (uint i = 0; i < OWN_KEYS; i++) bits |= uint(bias_of(own_first + i, end, masks[THREAD / SHARERS]) != -INFINITY) << i;
    return seen_by_any(bits);
}

// Adds the staged tile to a subgroup's sums.
void attend(uint top, uint first, bool is_masked) {
    Sums scores[TILE / N], most = peaks, fades;
    [[unroll]] for (uint j = 0; j < TILE / N; j++) {
        Sums products = Sums(0);
        [[unroll]] for (uint i = 0; i < KEY_WIDTH / K; i++) {
            Right keys;
            coopMatLoad(keys, staged, j * N * KEY_PITCH + i * K / 8, KEY_PITCH, BY_COLUMNS);
            products = coopMatMulAdd(queries[i], keys, products);
        }
        scores[j] = products * SCALE;
    }
    [[unroll]] for (uint j = 0; j < TILE / N; j++) {
        if (is_masked) coopMatPerElementNV(scores[j], scores[j], masked_at, top, first + j * N);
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

// The first column of a matrix, for the threads that look after each row.
float by_row(Sums matrix) {
    barrier();
    coopMatStore(matrix, staged, gl_SubgroupID * M * SUM_PITCH, SUM_PITCH, BY_ROWS);
    barrier();
    return uintBitsToFloat(staged[THREAD / SHARERS * SUM_PITCH].x);
}

void main() {
    if (GROUP >= GROUPS) return;
    Work work = find_work(GROUP);
    uint top = gl_SubgroupID * M, row = THREAD / SHARERS, sharer = THREAD % SHARERS;
    uint own_end = end_of(work, row), end = workgroup_max(own_end), first = work.part * TILE;
    if (has_no_keys(work, end)) return;
    if (first < end) request(work, first);
    // Before this key, none of the subgroup's scores needs masking.
    uint plain_end = MASK_KIND == MASK_ADDITIVE ? 0 : subgroupMin(own_end);
    if (sharer == 0) {
        ends[row] = own_end;
        masks[row] = mask_of(work, row);
    }
    // A subgroup with no rows only helps to stage.
    bool has_rows = top < work.rows;
    for (uint item = THREAD; item < (work.rows + M - 1) / M * M * KEY_WIDTH / 8; item += THREADS) {
        uint query = item / (KEY_WIDTH / 8), quad = item % (KEY_WIDTH / 8);
        staged[query * KEY_PITCH + quad] = read_query(work, query, quad);
    }
    barrier();
    [[unroll]] for (uint i = 0; i < KEY_WIDTH / K; i++) {
        coopMatLoad(queries[i], staged, top * KEY_PITCH + i * K / 8, KEY_PITCH, BY_ROWS);
    }
    [[unroll]] for (uint i = 0; i < VALUE_WIDTH / N; i++) sums[i] = Sums(0);
    peaks = Sums(-INFINITY);
    totals = Sums(0);

    [[dont_unroll]] while (first < end) {
        uint next = first + arg(PART_COUNT) * TILE;
        uvec2 seen = find_seen(first, end);
        stage(seen);
        barrier();
        if (next < end) request(work, next);
        if (has_rows && seen != uvec2(0)) attend(top, first, first + TILE > plain_end);
        first = next;
    }

    coopMatReduceNV(totals, totals, gl_CooperativeMatrixReduceRowNV, plus);
    float total = by_row(totals), peak = PARTS != 0 ? by_row(peaks) : 0;
    if (sharer == 0) store_totals(work, row, peak, total);
    barrier();
    [[unroll]] for (uint i = 0; i < VALUE_WIDTH / N; i++) {
        coopMatStore(sums[i], staged, top * SUM_PITCH + i * N / 4, SUM_PITCH, BY_ROWS);
    }
    // The spare quad of each row takes its total, so that any thread can store its sums.
    if (sharer == 0) staged[row * SUM_PITCH + VALUE_WIDTH / 4].x = floatBitsToUint(total);
    barrier();
    for (uint item = THREAD; item < work.rows * VALUE_WIDTH / 4; item += THREADS) {
        uint own = item / (VALUE_WIDTH / 4), quad = item % (VALUE_WIDTH / 4);
        total = uintBitsToFloat(staged[own * SUM_PITCH + VALUE_WIDTH / 4].x);
        store_sums(work, own, 4 * quad, uintBitsToFloat(staged[own * SUM_PITCH + quad]), total);
    }
}
