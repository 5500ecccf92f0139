// Flash attention in f32, for any types and layouts, and for a few queries on every device.
//
// A tile has a key for each thread, which scores it against all rows. Then the threads turn to the values: each takes a
// unit of their columns, for a slice of the tile. With few rows it is bound by memory, and reads the cache once.

#include "attention/queries.glsl"

layout(constant_id = 100) const uint UNIT = 4;
// The threads across the values' columns, a power of two. Wider values take several bands, each with its workgroups.
layout(constant_id = 101) const uint LANES = 32;

const uint KEY_UNITS = KEY_WIDTH / UNIT, BANDS = (VALUE_WIDTH / UNIT + LANES - 1) / LANES;
// How many reads a thread starts before it waits for one.
const uint KEY_BATCH = KEY_UNITS % 8 == 0 ? 8 : 1, VALUE_BATCH = LANES < 8 ? LANES : 8;

shared vec4 queries[ROWS * KEY_UNITS + 1];
shared float weights[THREADS][ROWS];
shared bool is_seen[THREADS];
shared float of_subgroups[SUBGROUPS][ROWS];
shared vec4 of_slices[THREADS];

float peaks[ROWS], totals[ROWS], scores[ROWS];
vec4 sums[ROWS];

// Adds a key's products to its biases. A key that no row sees is not read: it may hold NaN.
bool score(Address keys, uint key) {
    bool is_wanted = false;
    [[unroll]] for (uint row = 0; row < ROWS; row++) is_wanted = is_wanted || scores[row] != -INFINITY;
    if (!is_wanted) return false;
    float dots[ROWS];
    [[unroll]] for (uint row = 0; row < ROWS; row++) dots[row] = 0;
    Address start = advance(keys, key, arg(args_of(KEYS) - 2));
    for (uint first = 0; first < KEY_UNITS; first += KEY_BATCH) {
        vec4 k[KEY_BATCH];
        [[unroll]] for (uint i = 0; i < KEY_BATCH; i++) {
            k[i] = load_cached(KEYS, start, (first + i) * UNIT);
        }
        [[unroll]] for (uint i = 0; i < KEY_BATCH * ROWS; i++) {
            vec4 q = queries[i % ROWS * KEY_UNITS + first + i / ROWS];
            dots[i % ROWS] += UNIT == 4 ? dot(q, k[i / ROWS]) : q.x * k[i / ROWS].x;
        }
    }
    [[unroll]] for (uint row = 0; row < ROWS; row++) if (scores[row] != -INFINITY) scores[row] += SCALE * dots[row];
    return true;
}

// Turns the tile's scores into weights, and rescales what earlier tiles gave. Says whether any key counts.
bool weigh() {
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        float most = subgroupMax(isnan(scores[row]) ? INFINITY : scores[row]);
        if (subgroupElect()) of_subgroups[gl_SubgroupID][row] = most;
    }
    barrier();
    bool counts = false;
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        float most = -INFINITY;
        for (uint other = 0; other < SUBGROUPS; other++) most = max(most, of_subgroups[other][row]);
        counts = counts || most != -INFINITY;
        float peak = max(peaks[row], most), fade = exp(peaks[row] - origin_of(peak));
        float weight = exp(scores[row] - origin_of(peak));
        weights[THREAD][row] = weight;
        peaks[row] = peak;
        totals[row] = totals[row] * fade + weight;
        sums[row] *= fade;
    }
    return counts;
}

void main() {
    if (GROUP >= GROUPS) return;
    Work work = find_work(GROUP / BANDS);
    uint column = (GROUP % BANDS * LANES + THREAD % LANES) * UNIT, slice = THREAD / LANES;
    uint ends[ROWS], end = 0;
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        ends[row] = end_of(work, row);
        end = max(end, ends[row]);
        peaks[row] = -INFINITY;
        totals[row] = 0;
        sums[row] = vec4(0);
    }
    if (PARTS != 0 && work.part * THREADS >= end) {
        if (GROUP % BANDS == 0) store_totals(work, THREAD, -INFINITY, 0);
        return;
    }
    for (uint item = THREAD; item < ROWS * KEY_UNITS; item += THREADS) {
        queries[item] = load(QUERIES, query_of(work, item / KEY_UNITS) * KEY_WIDTH + item % KEY_UNITS * UNIT);
    }
    Address keys = locate(KEYS, work.head), values = locate(VALUES, work.head);

    for (uint first = work.part * THREADS; first < end; first += arg(PART_COUNT) * THREADS) {
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            scores[row] = bias_of(first + THREAD, ends[row], mask_of(work, row));
        }
        barrier();
        is_seen[THREAD] = score(keys, first + THREAD);
        bool counts = weigh();
        barrier();
        if (!counts) continue;
        for (uint key = slice * LANES; key < min((slice + 1) * LANES, end - first); key += VALUE_BATCH) {
            vec4 v[VALUE_BATCH];
            [[unroll]] for (uint i = 0; i < VALUE_BATCH; i++) {
                Address row = advance(values, min(first + key + i, end - 1), arg(args_of(VALUES) - 2));
                v[i] = load_cached(VALUES, row, min(column, VALUE_WIDTH - UNIT));
            }
            [[unroll]] for (uint i = 0; i < VALUE_BATCH; i++) {
                vec4 seen = is_seen[key + i] ? v[i] : vec4(0);
                [[unroll]] for (uint row = 0; row < ROWS; row++) sums[row] += weights[key + i][row] * seen;
            }
        }
    }

    [[dont_unroll]] for (uint row = 0; row < work.rows; row++) {
        float peak, total;
        barrier();
        [[unroll]] for (uint own = 0; own < ROWS; own++) {
            if (own != row) continue;
            peak = peaks[own];
            total = totals[own];
            of_slices[THREAD] = sums[own];
        }
        total = subgroupAdd(total);
        if (subgroupElect()) of_subgroups[gl_SubgroupID][0] = total;
        barrier();
        if (slice > 0 || column >= VALUE_WIDTH) continue;
        vec4 sum = vec4(0);
        total = 0;
        for (uint other = 0; other < SUBGROUPS; other++) total += of_subgroups[other][0];
        for (uint other = THREAD; other < THREADS; other += LANES) sum += of_slices[other];
        if (column == 0) store_totals(work, row, peak, total);
        store_sums(work, row, column, sum, total);
    }
}
