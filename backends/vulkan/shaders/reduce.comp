// Sums and maxima along an axis, which the source's layout has innermost.

#include "common/layout.glsl"
#include "common/workgroup.glsl"

layout(constant_id = 100) const uint SOURCE = 0;
layout(constant_id = 101) const uint SINK = 0;
// How many results there are, and the length of the axis.
layout(constant_id = 102) const uint ARGS = 0;
layout(constant_id = 103) const bool IS_MAX = false;
// Whether a workgroup shares each result. If not, a thread has one.
layout(constant_id = 104) const bool IS_SHARED = false;

void main() {
    uint result = IS_SHARED ? GROUP : GROUP * THREADS + THREAD, count = arg(ARGS + 1);
    if (GROUP >= GROUPS || result >= arg(ARGS)) return;
    float total = IS_MAX ? -INFINITY : 0;
    for (uint i = IS_SHARED ? THREAD : 0; i < count; i += IS_SHARED ? THREADS : 1) {
        float value = load(SOURCE, result * count + i).x;
        total = !IS_MAX ? total + value : value > total ? value : total;
    }
    if (IS_SHARED) total = IS_MAX ? workgroup_max(total) : workgroup_sum(total);
    if (!IS_SHARED || THREAD == 0) store(SINK, result, vec4(total));
}
