// Finds the keys that each row of an additive mask leaves, so that attention visits no other. Most masks only hide what
// is outside a window, and attention then need not read them at all. A workgroup takes a row.

#include "common/layout.glsl"
#include "common/workgroup.glsl"

layout(constant_id = 100) const uint MASK = 0;
// The length of a row, and the address of the spans: the first key, the end, whether it is plain, and a spare word.
layout(constant_id = 101) const uint ARGS = 0;

void main() {
    if (GROUP >= GROUPS) return;
    uint keys = arg(ARGS), first = keys, end = 0, zeros = 0;
    for (uint key = THREAD * unit_of(MASK); key < keys; key += THREADS * unit_of(MASK)) {
        vec4 biases = load(MASK, GROUP * keys + key);
        [[unroll]] for (uint i = 0; i < unit_of(MASK); i++) {
            if (biases[i] == -INFINITY) continue;
            first = min(first, key + i);
            end = key + i + 1;
            zeros += uint(biases[i] == 0);
        }
    }
    first = ~workgroup_max(~first);
    end = workgroup_max(end);
    zeros = workgroup_count(zeros);
    if (THREAD == 0) Quads(address_arg(ARGS + 1)).at[GROUP] = uvec4(first, end, end == 0 || zeros == end - first, 0);
}
