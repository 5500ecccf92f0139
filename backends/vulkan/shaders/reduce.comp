// Sums and maxima along an axis, which the source's layout has innermost. Each result then passes along a chain.

#include "common/layout.glsl"
#include "common/chain.glsl"
#include "common/workgroup.glsl"

layout(constant_id = 100) const uint SOURCE = 0;
// How many results there are, and the length of the axis.
layout(constant_id = 102) const uint ARGS = 0;
layout(constant_id = 103) const bool IS_MAX = false;
// Whether a workgroup shares each result. If not, a thread has one.
layout(constant_id = 104) const bool IS_SHARED = false;

// How many reads a thread starts before it waits for one.
const uint BATCH = 8;
const uint STEP = IS_SHARED ? THREADS : 1;

void main() {
    uint result = IS_SHARED ? GROUP : GROUP * THREADS + THREAD, count = arg(ARGS + 1);
    if (GROUP >= GROUPS || result >= arg(ARGS)) return;
    float identity = IS_MAX ? -INFINITY : 0, total = identity;
    for (uint first = IS_SHARED ? THREAD : 0; first < count; first += BATCH * STEP) {
        float values[BATCH];
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            values[i] = load(SOURCE, result * count + min(first + i * STEP, count - 1)).x;
        }
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            float value = first + i * STEP < count ? values[i] : identity;
            total = !IS_MAX ? total + value : value > total ? value : total;
        }
    }
    if (IS_SHARED) total = IS_MAX ? workgroup_max(total) : workgroup_sum(total);
    if (!IS_SHARED || THREAD == 0) sink(result, apply(0, STAGES, result, vec4(total), vec4(0)));
}
