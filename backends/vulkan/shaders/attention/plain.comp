// Flash attention in f32, for any types and layouts, and for a few queries on every device.
//
// A few neighbouring threads score each key of a tile against all rows. Then the threads turn to the values: each takes
// a unit of their columns, for a slice of the tile. With few rows it is bound by waiting for memory, so a thread asks for
// its first values along with its key.

#include "attention/queries.glsl"

layout(constant_id = 100) const uint UNIT = 4;
// The threads across the values' columns, a power of two. Wider values take several bands, each with its workgroups.
layout(constant_id = 101) const uint LANES = 32;
// The threads that score a key. They divide its units evenly, and are at most 4 and at most `LANES`.
layout(constant_id = 102) const uint SHARERS = 1;
// How many rows' sums are exchanged at once.
layout(constant_id = 103) const uint SLAB = 1;

const uint KEY_UNITS = KEY_WIDTH / UNIT, BANDS = (VALUE_WIDTH / UNIT + LANES - 1) / LANES;
const uint TILE = THREADS / SHARERS, SLICES = THREADS / LANES;
// A thread's units of a key, and its keys among the values.
const uint OWN_UNITS = KEY_UNITS / SHARERS, OWN_KEYS = TILE / SLICES;
// How many reads a thread starts before it waits for one.
const uint KEY_BATCH = OWN_UNITS % 8 == 0 ? 8 : OWN_UNITS % 4 == 0 ? 4 : 1;
const uint VALUE_BATCH = OWN_KEYS < 8 ? OWN_KEYS : 8;

shared vec4 queries[ROWS * KEY_UNITS + 1];
shared float weights[TILE][ROWS];
shared bool is_seen[TILE];
shared float of_subgroups[SUBGROUPS][ROWS];
shared vec4 of_slices[SLAB][THREADS];

float peaks[ROWS], totals[ROWS], scores[ROWS];
vec4 sums[ROWS], k[KEY_BATCH], v[VALUE_BATCH];

void read_key(Address start, uint first) {
    [[unroll]] for (uint i = 0; i < KEY_BATCH; i++) {
        k[i] = load_cached(KEYS, start, ((first + i) * SHARERS + THREAD % SHARERS) * UNIT);
    }
}

// Slices take a tile's keys by turns, so that all have work in a short one.
void read_values(Work work, Address values, uint key, uint end, uint column) {
    [[unroll]] for (uint i = 0; i < VALUE_BATCH; i++) {
        Address row = row_in(VALUES, values, slot_of(work, min(key + i * SLICES, end - 1)));
        v[i] = load_cached(VALUES, row, min(column, VALUE_WIDTH - UNIT));
    }
}

// Adds a key's products to its biases, once its first batch is read. A masked score stays so: the key may hold NaN.
void score(Address start, bool is_wanted) {
    float dots[ROWS];
    [[unroll]] for (uint row = 0; row < ROWS; row++) dots[row] = 0;
    for (uint first = 0; is_wanted && first < OWN_UNITS; first += KEY_BATCH) {
        if (first > 0) read_key(start, first);
        [[unroll]] for (uint i = 0; i < KEY_BATCH * ROWS; i++) {
            vec4 q = queries[i % ROWS * KEY_UNITS + (first + i / ROWS) * SHARERS + THREAD % SHARERS];
            dots[i % ROWS] += UNIT == 4 ? dot(q, k[i / ROWS]) : q.x * k[i / ROWS].x;
        }
    }
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        if (SHARERS > 1) dots[row] += subgroupShuffleXor(dots[row], 1);
        if (SHARERS > 2) dots[row] += subgroupShuffleXor(dots[row], 2);
        if (scores[row] != -INFINITY) scores[row] += capped(SCALE * dots[row]);
    }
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
        [[unroll]] for (uint other = 0; other < SUBGROUPS; other++) most = max(most, of_subgroups[other][row]);
        counts = counts || most != -INFINITY;
        float peak = max(peaks[row], most), fade = exp(peaks[row] - origin_of(peak));
        float weight = THREAD % SHARERS == 0 ? exp(scores[row] - origin_of(peak)) : 0;
        if (THREAD % SHARERS == 0) weights[THREAD / SHARERS][row] = weight;
        peaks[row] = peak;
        totals[row] = totals[row] * fade + weight;
        sums[row] *= fade;
    }
    return counts;
}

// Adds up the threads' sums and totals, and stores them.
void finish(Work work, uint column) {
    barrier();
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        float total = subgroupAdd(totals[row]);
        if (subgroupElect()) of_subgroups[gl_SubgroupID][row] = total;
        if (THREAD == 0) weights[0][row] = peaks[row];
    }
    [[dont_unroll]] for (uint first = 0; first < work.rows; first += SLAB) {
        if (first > 0) barrier();
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            if (row / SLAB * SLAB == first) of_slices[row % SLAB][THREAD] = sums[row];
        }
        barrier();
        for (uint row = THREAD / LANES; row < SLAB && column < VALUE_WIDTH; row += SLICES) {
            vec4 sum = vec4(0);
            float total = 0;
            [[unroll]] for (uint other = 0; other < SUBGROUPS; other++) total += of_subgroups[other][first + row];
            for (uint other = 0; other < SLICES; other++) sum += of_slices[row][other * LANES + THREAD % LANES];
            total = close_row(work, first + row, weights[0][first + row], total, column == 0);
            store_sums(work, first + row, column, sum, total);
        }
    }
}

void main() {
    if (GROUP >= GROUPS) return;
    Work work = find_work(GROUP / BANDS);
    uint column = (GROUP % BANDS * LANES + THREAD % LANES) * UNIT, slice = THREAD / LANES;
    Span spans[ROWS];
    uint begin = KEY_COUNT, end = 0;
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        spans[row] = span_of(work, row);
        begin = min(begin, spans[row].first);
        end = max(end, spans[row].end);
        peaks[row] = -INFINITY;
        totals[row] = 0;
        sums[row] = vec4(0);
    }
    begin += work.part * TILE;
    if (PARTS != 0 && begin >= end) {
        close_row(work, THREAD, -INFINITY, 0, GROUP % BANDS == 0);
        return;
    }
    Address keys = locate(KEYS, work.head), values = locate(VALUES, work.head);

    for (uint first = begin; first < end; first += arg(PART_COUNT) * TILE) {
        uint key = first + THREAD / SHARERS;
        bool is_wanted = false;
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            scores[row] = bias_of(key, spans[row], mask_of(work, row));
            is_wanted = is_wanted || scores[row] != -INFINITY;
        }
        Address start = row_in(KEYS, keys, slot_of(work, min(key, end - 1)));
        if (is_wanted && OWN_UNITS > 0) read_key(start, 0);
        read_values(work, values, first + slice, end, column);
        for (uint item = THREAD; first == begin && item < ROWS * KEY_UNITS; item += THREADS) {
            queries[item] = load(QUERIES, query_of(work, item / KEY_UNITS) * KEY_WIDTH + item % KEY_UNITS * UNIT);
        }
        barrier();
        if (THREAD % SHARERS == 0) is_seen[THREAD / SHARERS] = is_wanted;
        score(start, is_wanted);
        bool counts = weigh();
        barrier();
        for (key = slice; counts && key < min(TILE, end - first); key += VALUE_BATCH * SLICES) {
            if (key != slice) read_values(work, values, first + key, end, column);
            [[unroll]] for (uint i = 0; i < VALUE_BATCH; i++) {
                vec4 seen = is_seen[key + i * SLICES] ? v[i] : vec4(0);
                [[unroll]] for (uint row = 0; row < ROWS; row++) sums[row] += weights[key + i * SLICES][row] * seen;
            }
        }
    }
    finish(work, column);
}
