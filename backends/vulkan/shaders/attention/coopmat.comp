// Flash attention on the matrix units, for many queries or wide heads, and an f16 or quantized cache.
//
// `BANDS` subgroups share `M` queries. Each keeps a band of the queries' columns and of their sums in cooperative
// matrices, so a wide head needs no more registers than a narrow one. The bands' shares of the scores meet in shared
// memory, where neighbouring threads take the softmax of each row. It is bound by the bandwidth of that memory.

#include "attention/staging.glsl"

layout(constant_id = 101) const uint BANDS = 1;
// Whether the values are the first columns of the keys, and so need no reading.
layout(constant_id = 102) const bool IS_LATENT = false;

const uint KEY_BAND = KEY_WIDTH / BANDS, VALUE_BAND = VALUE_WIDTH / BANDS;
const uint KEY_TURNS = (TILE * KEY_WIDTH / 8 + THREADS - 1) / THREADS;
const uint VALUE_TURNS = (TILE * VALUE_WIDTH / 8 + THREADS - 1) / THREADS;
// Each row has 16 bytes more than it needs, which puts neighbouring rows in different banks.
const uint PITCH = (KEY_WIDTH > VALUE_WIDTH ? KEY_WIDTH : VALUE_WIDTH) / 8 + 1;
const uint SCORE_PITCH = TILE / 2 + 2, WEIGHT_PITCH = TILE / 2 + 4;

// The queries at first, a tile's worth at a time; then the keys and the values by turns.
shared uvec4 staged[TILE * PITCH];
// Each band's scores. Once they are weighed, a row of the first starts with `N` copies of what its sums fade by.
shared vec2 scores[BANDS * ROWS * SCORE_PITCH];
shared uint weights[ROWS * WEIGHT_PITCH];

// The keys or values that are on their way.
uvec4 arriving[KEY_TURNS > VALUE_TURNS ? KEY_TURNS : VALUE_TURNS];
Left queries[KEY_BAND / K];
Sums sums[VALUE_BAND / N];
float peak, total;

#define TOP (gl_SubgroupID / BANDS * M)
#define BAND (gl_SubgroupID % BANDS)

void request_keys(Work work, uint first) {
    if (first >= end) return;
    uvec2 tile = find_tile(work, first);
    [[unroll]] for (uint i = 0; i < KEY_TURNS; i++) arriving[i] = read_cache(KEY_SIDE, work, tile, i);
}

void request_values(Work work, uint first) {
    uvec2 tile = find_tile(work, first);
    [[unroll]] for (uint i = 0; i < VALUE_TURNS; i++) arriving[i] = read_cache(VALUE_SIDE, work, tile, i);
}

void stage(uint side, uint width, uint turns, uvec2 seen) {
    [[unroll]] for (uint i = 0; i < turns; i++) {
        uvec2 place = place_of(width, i);
        if (place.x < TILE) staged[place.x * PITCH + place.y] = if_seen(side, seen, place.x, arriving[i]);
    }
}

void take_queries() {
    [[dont_unroll]] for (uint first = 0; first < ROWS; first += TILE) {
        [[unroll]] for (uint i = 0; i < QUERY_TURNS; i++) {
            uint quad = i * SHARERS + SHARER;
            if (ROW - first < TILE && quad < KEY_WIDTH / 8) staged[(ROW - first) * PITCH + quad] = query_quads[i];
        }
        barrier();
        if (TOP - first < TILE) {
            [[unroll]] for (uint i = 0; i < KEY_BAND / K; i++) {
                coopMatLoad(queries[i], staged, (TOP - first) * PITCH + (BAND * KEY_BAND + i * K) / 8, PITCH, BY_ROWS);
            }
        }
        barrier();
    }
}

void score() {
    for (uint key = 0; key < TILE; key += N) {
        Sums products = Sums(0);
        [[unroll]] for (uint i = 0; i < KEY_BAND / K; i++) {
            Right keys;
            coopMatLoad(keys, staged, key * PITCH + (BAND * KEY_BAND + i * K) / 8, PITCH, BY_COLUMNS);
            products = coopMatMulAdd(queries[i], keys, products);
        }
        coopMatStore(products, scores, (BAND * ROWS + TOP) * SCORE_PITCH + key / 2, SCORE_PITCH, BY_ROWS);
    }
}

void weigh(uint first, float scale) {
    vec2 own[OWN_KEYS / 2];
    float most = peak;
    [[unroll]] for (uint i = 0; i < OWN_KEYS / 2; i++) {
        uint key = own_key(2 * i);
        vec2 biases = vec2(bias_of(first + key, span, mask), bias_of(first + key + 1, span, mask)), dots = vec2(0);
        [[unroll]] for (uint band = 0; band < BANDS; band++) dots += scores[(band * ROWS + ROW) * SCORE_PITCH + key / 2];
        own[i] = mix(biases + vec2(capped(scale * dots.x), capped(scale * dots.y)), biases, equal(biases, vec2(-INFINITY)));
        most = max(most, max(own[i].x, own[i].y));
    }
    most = row_max(most);
    float fade = exp(peak - origin_of(most));
    peak = most;
    total *= fade;
    [[unroll]] for (uint i = 0; i < OWN_KEYS / 2; i++) {
        uint pair = own_key(2 * i) / 2;
        vec2 both = exp(own[i] - origin_of(peak));
        total += both.x + both.y;
        weights[ROW * WEIGHT_PITCH + pair] = packFloat2x16(f16vec2(both));
        // Each thread overwrites only scores that were its own.
        if (pair < N / 2) scores[ROW * SCORE_PITCH + pair] = vec2(fade);
    }
}

void add_values() {
    Sums fades;
    coopMatLoad(fades, scores, TOP * SCORE_PITCH, SCORE_PITCH, BY_ROWS);
    [[unroll]] for (uint j = 0; j < VALUE_BAND / N; j++) sums[j] = sums[j] * fades;
    for (uint key = 0; key < TILE; key += K) {
        Left some;
        coopMatLoad(some, weights, TOP * WEIGHT_PITCH + key / 2, WEIGHT_PITCH, BY_ROWS);
        [[unroll]] for (uint j = 0; j < VALUE_BAND / N; j++) {
            Right values;
            coopMatLoad(values, staged, key * PITCH + (BAND * VALUE_BAND + j * N) / 8, PITCH, BY_ROWS);
            sums[j] = coopMatMulAdd(some, values, sums[j]);
        }
    }
}

// The sums leave through the scores' memory, `TILE` columns of each band at a time.
void finish(Work work) {
    [[unroll]] for (uint step = 1; step < SHARERS; step *= 2) total += subgroupShuffleXor(total, step);
    total = close_row(work, ROW, peak, total, SHARER == 0);
    [[dont_unroll]] for (uint first = 0; first < VALUE_BAND; first += TILE) {
        barrier();
        [[unroll]] for (uint j = 0; j < VALUE_BAND / N; j++) {
            uint column = j * N - first;
            if (column < TILE) coopMatStore(sums[j], scores, (BAND * ROWS + TOP) * SCORE_PITCH + column / 2, SCORE_PITCH, BY_ROWS);
        }
        barrier();
        for (uint item = SHARER; item < BANDS * TILE / 4; item += SHARERS) {
            uint band = item / (TILE / 4), column = item % (TILE / 4) * 4, at = (band * ROWS + ROW) * SCORE_PITCH + column / 2;
            if (first + column >= VALUE_BAND) continue;
            vec4 own = vec4(scores[at], scores[at + 1]) / shrinks[IS_LATENT ? KEY_SIDE : VALUE_SIDE];
            store_sums(work, ROW, band * VALUE_BAND + first + column, own, total);
        }
    }
}

// Takes the part's keys, once the first of them are on their way.
void attend(Work work, uint first, float scale) {
    [[unroll]] for (uint j = 0; j < VALUE_BAND / N; j++) sums[j] = Sums(0);
    peak = -INFINITY;
    total = 0;
    // A subgroup with no rows only helps to stage.
    bool has_rows = TOP < work.rows;
    [[dont_unroll]] for (uint step = arg(PART_COUNT) * TILE; first < end; first += step) {
        uvec2 seen = find_seen(first);
        bool counts = seen != uvec2(0);
        if (counts) stage(KEY_SIDE, KEY_WIDTH, KEY_TURNS, seen);
        if (IS_LATENT || !counts) request_keys(work, first + step);
        else request_values(work, first);
        barrier();
        if (!counts) continue;
        if (has_rows) score();
        barrier();
        if (!IS_LATENT) {
            stage(VALUE_SIDE, VALUE_WIDTH, VALUE_TURNS, seen);
            request_keys(work, first + step);
        }
        if (has_rows) weigh(first, scale);
        barrier();
        if (has_rows) add_values();
    }
}

void main() {
    if (GROUP >= GROUPS) return;
    Work work = find_work(GROUP);
    uint first = find_keys(work);
    if (is_idle(work, first)) return;
    request_keys(work, first);
    float scale = SCALE * read_query(work);
    take_queries();
    [[dont_unroll]] while (true) {
        attend(work, first, scale / shrinks[KEY_SIDE]);
        if (!must_shrink()) break;
        request_keys(work, first);
    }
    finish(work);
}
