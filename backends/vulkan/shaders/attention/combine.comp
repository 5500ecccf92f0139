// Joins the parts of attention over divided keys. A workgroup takes `LANES` columns of a query, and has a thread for each
// part at least. It is bound by waiting for memory, so with many parts, slices of its threads take them by turns.

#include "common/layout.glsl"
#include "common/workgroup.glsl"
#include "attention/sinks.glsl"

layout(constant_id = 100) const uint SINK = 0;
// The addresses of each part's greatest score and total weight, and of its sums; their number; their width; and the
// workgroups for a query, with the reciprocal.
layout(constant_id = 101) const uint ARGS = 0;
layout(constant_id = 102) const uint LANES = 128;

// How many parts a thread reads at once.
const uint BATCH = 8;
const uint SLICES = THREADS / LANES;

shared float shares[THREADS], of_slices[THREADS];

void main() {
    if (GROUP >= GROUPS) return;
    uint parts = arg(ARGS + 4), width = arg(ARGS + 5), band, query = divide(GROUP, ARGS + 6, band);
    vec2 own = vec2(-INFINITY, 0);
    if (THREAD < parts) own = uintBitsToFloat(Pairs(address_arg(ARGS)).at[query * parts + THREAD]);
    float peak = workgroup_max(own.x);
    // A part with no weight may not have written its sums.
    float share = shares[THREAD] = own.y == 0 ? 0 : exp(own.x - peak);
    float total = with_sink(query, peak, workgroup_sum(share * own.y)), sum = 0;
    uint live = workgroup_max(share == 0 ? 0u : THREAD + 1), column = band * LANES + THREAD % LANES;

    FixedWords sums = FixedWords(advance(address_arg(ARGS + 2), query * parts, 4 * width));
    for (uint first = THREAD / LANES; first < live && column < width; first += BATCH * SLICES) {
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            uint part = first + i * SLICES;
            float value = uintBitsToFloat(sums.at[min(part, live - 1) * width + column]);
            sum += shares[part] == 0 ? 0 : shares[part] * value;
        }
    }
    if (SLICES > 1) {
        of_slices[THREAD] = sum;
        barrier();
        for (uint other = THREAD + LANES; other < THREADS; other += LANES) sum += of_slices[other];
    }
    if (THREAD < LANES && column < width) store(SINK, query * width + column, vec4(total == 0 ? 0 : sum / total));
}
