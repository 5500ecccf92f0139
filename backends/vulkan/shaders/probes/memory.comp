// Reads memory and does nothing else: 16 quads for each thread.

#include "common/base.glsl"

void main() {
    if (GROUP >= GROUPS) return;
    FixedQuads quads = FixedQuads(advance(address_arg(1), GROUP, 16 * 16 * THREADS));
    uvec4 sum = uvec4(0);
    [[unroll]] for (uint i = 0; i < 16; i++) sum += quads.at[i * THREADS + THREAD];
    // All but never, and yet the reads cannot be dropped.
    if (sum == uvec4(1, 2, 3, 4)) Words(address_arg(1)).at[0] = 0;
}
