#extension GL_EXT_integer_dot_product : require

#include "probes/arithmetic.glsl"

void main() {
    int sums[SUMS], total = 0;
    [[unroll]] for (uint i = 0; i < SUMS; i++) sums[i] = int(unknown(i));
    for (uint turn = 0; turn < TURNS; turn++) {
        [[unroll]] for (uint i = 0; i < SUMS; i++) sums[i] += dotPacked4x8EXT(sums[i], int(unknown(0)));
    }
    [[unroll]] for (uint i = 0; i < SUMS; i++) total += sums[i];
    keep(uint(total));
}
