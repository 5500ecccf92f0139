// Passes floats along a chain whose stages need no more than a thread holds. Bound by memory.

#include "common/layout.glsl"
#include "common/chain.glsl"

layout(constant_id = 100) const uint SOURCE = 0;
layout(constant_id = 101) const uint SOURCE_IDS = 0;
// How many units there are.
layout(constant_id = 102) const uint ARGS = 0;

void main() {
    if (GROUP >= GROUPS || GROUP * THREADS + THREAD >= arg(ARGS)) return;
    uint index = (GROUP * THREADS + THREAD) * UNIT;
    Address address;
    if (!locate_chosen(SOURCE, SOURCE_IDS, index, address)) return;
    sink(index, apply(0, STAGES, index, load_at(SOURCE, address), vec4(0)));
}
