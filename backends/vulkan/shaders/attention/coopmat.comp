// Flash attention on the matrix units, for many queries and an f16 or quantized cache.
//
// A subgroup keeps `M` queries and their sums in cooperative matrices. Which thread holds which of their values is not
// known, so the scores go through shared memory, where `SHARERS` neighbouring threads take the softmax of each row.

#include "attention/staging.glsl"

// In quads of words. One more than a row needs puts neighbouring rows in different banks.
const uint PITCH = (KEY_WIDTH > VALUE_WIDTH ? KEY_WIDTH : VALUE_WIDTH) / 8 + 1;
const uint SCORE_PITCH = TILE / 4 + 1, WEIGHT_PITCH = TILE / 8 + 1;

// The queries at first; then the keys and the values by turns.
shared uvec4 staged[(TILE > ROWS ? TILE : ROWS) * PITCH];
// A row's scores. Once they are weighed, it starts with `N` copies of what its earlier sums fade by.
shared uvec4 scores[ROWS * SCORE_PITCH];
shared uvec4 weights[ROWS * WEIGHT_PITCH];

void stage(uint cache, uint width, Work work, uint first, uvec2 seen) {
    for (uint turn = 0; turn < turns_for(width); turn++) {
        uvec4 words = read_cache(cache, width, work, first, turn);
        uvec2 place = place_of(width, turn);
        if (place.x < TILE) staged[place.x * PITCH + place.y] = if_seen(seen, place.x, words);
    }
}

void main() {
    if (GROUP >= GROUPS) return;
    Work work = find_work(GROUP);
    uint top = gl_SubgroupID * M, row = THREAD / SHARERS, sharer = THREAD % SHARERS, own_first = sharer * OWN_KEYS;
    uint own_end = end_of(work, row), end = workgroup_max(own_end);
    if (has_no_keys(work, end)) return;
    Address mask = mask_of(work, row);

    for (uint item = THREAD; item < ROWS * KEY_WIDTH / 8; item += THREADS) {
        uint query = item / (KEY_WIDTH / 8), quad = item % (KEY_WIDTH / 8);
        staged[query * PITCH + quad] = read_query(work, query, quad);
    }
    barrier();
    Left queries[KEY_WIDTH / K];
    [[unroll]] for (uint i = 0; i < KEY_WIDTH / K; i++) {
        coopMatLoad(queries[i], staged, top * PITCH + i * K / 8, PITCH, BY_ROWS);
    }
    Sums sums[VALUE_WIDTH / N];
    [[unroll]] for (uint j = 0; j < VALUE_WIDTH / N; j++) sums[j] = Sums(0);
    float peak = -INFINITY, total = 0;

    for (uint first = work.part * TILE; first < end; first += arg(PART_COUNT) * TILE) {
        vec4 own[OWN_KEYS / 4];
        uint bits = 0;
        [[unroll]] for (uint i = 0; i < OWN_KEYS; i++) {
            own[i / 4][i % 4] = bias_of(first + own_first + i, own_end, mask);
            bits |= uint(own[i / 4][i % 4] != -INFINITY) << i;
        }
        uvec2 seen = seen_by_any(bits);
        if (seen != uvec2(0)) stage(KEYS, KEY_WIDTH, work, first, seen);
        barrier();
        if (seen == uvec2(0)) continue;

        for (uint key = 0; key < TILE; key += N) {
            Sums products = Sums(0);
            [[unroll]] for (uint i = 0; i < KEY_WIDTH / K; i++) {
                Right keys;
                coopMatLoad(keys, staged, key * PITCH + i * K / 8, PITCH, BY_COLUMNS);
                products = coopMatMulAdd(queries[i], keys, products);
            }
            coopMatStore(products, scores, top * SCORE_PITCH + key / 4, SCORE_PITCH, BY_ROWS);
        }
        barrier();
        stage(VALUES, VALUE_WIDTH, work, first, seen);

        float most = peak;
        [[unroll]] for (uint i = 0; i < OWN_KEYS / 4; i++) {
            vec4 biased = own[i] + SCALE * uintBitsToFloat(scores[row * SCORE_PITCH + own_first / 4 + i]);
            own[i] = mix(biased, own[i], equal(own[i], vec4(-INFINITY)));
            most = max(most, max_of(own[i]));
        }
        [[unroll]] for (uint step = 1; step < SHARERS; step *= 2) most = max(most, subgroupShuffleXor(most, step));
        float fade = exp(peak - origin_of(most));
        peak = most;
        total *= fade;
        [[unroll]] for (uint i = 0; i < OWN_KEYS / 8; i++) {
            vec4 a = exp(own[2 * i] - origin_of(peak)), b = exp(own[2 * i + 1] - origin_of(peak));
            total += sum_of(a + b);
            weights[row * WEIGHT_PITCH + own_first / 8 + i] = uvec4(
                packFloat2x16(f16vec2(a.xy)), packFloat2x16(f16vec2(a.zw)),
                packFloat2x16(f16vec2(b.xy)), packFloat2x16(f16vec2(b.zw)));
        }
        // Each thread overwrites only scores that were its own.
        [[unroll]] for (uint i = 0; i < OWN_KEYS / 4; i++) {
            if (own_first / 4 + i < N / 4) scores[row * SCORE_PITCH + own_first / 4 + i] = uvec4(floatBitsToUint(fade));
        }
        barrier();

        Sums fades;
        coopMatLoad(fades, scores, top * SCORE_PITCH, SCORE_PITCH, BY_ROWS);
        [[unroll]] for (uint j = 0; j < VALUE_WIDTH / N; j++) sums[j] = sums[j] * fades;
        for (uint key = 0; key < TILE; key += K) {
            Left some;
            coopMatLoad(some, weights, top * WEIGHT_PITCH + key / 8, WEIGHT_PITCH, BY_ROWS);
            [[unroll]] for (uint j = 0; j < VALUE_WIDTH / N; j++) {
                Right values;
                coopMatLoad(values, staged, key * PITCH + j * N / 8, PITCH, BY_ROWS);
                sums[j] = coopMatMulAdd(some, values, sums[j]);
            }
        }
    }

    [[unroll]] for (uint step = 1; step < SHARERS; step *= 2) total += subgroupShuffleXor(total, step);
    if (sharer == 0) store_totals(work, row, peak, total);
    [[dont_unroll]] for (uint first = 0; first < VALUE_WIDTH; first += TILE) {
        barrier();
        [[unroll]] for (uint j = 0; j < VALUE_WIDTH / N; j++) {
            uint column = j * N - first;
            if (column < TILE) coopMatStore(sums[j], scores, top * SCORE_PITCH + column / 4, SCORE_PITCH, BY_ROWS);
        }
        barrier();
        for (uint quad = sharer; quad < min(TILE, VALUE_WIDTH - first) / 4; quad += SHARERS) {
            store_sums(work, row, first + 4 * quad, uintBitsToFloat(scores[row * SCORE_PITCH + quad]), total);
        }
    }
}
