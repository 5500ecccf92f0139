#include "probes/arithmetic.glsl"

void main() {
    vec4 sums[SUMS], total = vec4(0);
    float factor = 1 / float(unknown(1));
    [[unroll]] for (uint i = 0; i < SUMS; i++) sums[i] = vec4(unknown(4 * i) + uvec4(0, 1, 2, 3));
    for (uint turn = 0; turn < TURNS; turn++) {
        [[unroll]] for (uint i = 0; i < SUMS; i++) sums[i] = fma(sums[i], vec4(factor), vec4(1));
    }
    [[unroll]] for (uint i = 0; i < SUMS; i++) total += sums[i];
    keep(floatBitsToUint(sum_of(total)));
}
