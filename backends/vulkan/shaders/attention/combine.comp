// Joins the parts of attention over divided keys. A workgroup takes a query, and has a thread for each part at least.

#include "common/layout.glsl"
#include "common/workgroup.glsl"

layout(constant_id = 100) const uint SINK = 0;
// The addresses of each part's greatest score and total weight, and of its sums; their number; and their width.
layout(constant_id = 101) const uint ARGS = 0;

// How many parts are read at once.
const uint BATCH = 8;

shared float shares[THREADS];

void main() {
    if (GROUP >= GROUPS) return;
    uint parts = arg(ARGS + 4), width = arg(ARGS + 5);
    vec2 own = vec2(-INFINITY, 0);
    if (THREAD < parts) own = uintBitsToFloat(Pairs(address_arg(ARGS)).at[GROUP * parts + THREAD]);
    float peak = workgroup_max(own.x);
    // A part with no weight may not have written its sums.
    float share = shares[THREAD] = own.y == 0 ? 0 : exp(own.x - peak);
    float total = workgroup_sum(share * own.y);
    uint live = workgroup_max(share == 0 ? 0u : THREAD + 1);

    FixedWords sums = FixedWords(advance(address_arg(ARGS + 2), GROUP * parts, 4 * width));
    for (uint column = THREAD; column < width; column += THREADS) {
        float sum = 0;
        for (uint first = 0; first < live; first += BATCH) {
            [[unroll]] for (uint i = 0; i < BATCH; i++) {
                float value = uintBitsToFloat(sums.at[min(first + i, live - 1) * width + column]);
                sum += shares[first + i] == 0 ? 0 : shares[first + i] * value;
            }
        }
        store(SINK, GROUP * width + column, vec4(total == 0 ? 0 : sum / total));
    }
}
