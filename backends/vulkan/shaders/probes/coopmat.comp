#include "common/matrices.glsl"
#include "probes/arithmetic.glsl"

void main() {
    Left left = Left(float16_t(1 / float(GROUPS)));
    Right right = Right(float16_t(2 / float(GROUPS)));
    Sums sums[SUMS], total = Sums(0);
    [[unroll]] for (uint i = 0; i < SUMS; i++) sums[i] = Sums(float(GROUPS + i));
    for (uint turn = 0; turn < TURNS; turn++) {
        [[unroll]] for (uint i = 0; i < SUMS; i++) sums[i] = coopMatMulAdd(left, right, sums[i]);
    }
    [[unroll]] for (uint i = 0; i < SUMS; i++) total = total + sums[i];
    for (int i = 0; i < total.length(); i++) keep(floatBitsToUint(total[i]));
}
