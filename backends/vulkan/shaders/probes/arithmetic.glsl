// What the probes of arithmetic share. Each advances several sums that do not wait for one another.

#include "common/base.glsl"

layout(constant_id = 100) const uint TURNS = 1;
layout(constant_id = 101) const uint SUMS = 1;

// A number that the compiler cannot know.
uint unknown(uint salt) { return GROUPS + THREAD + salt; }

// Stores all but never, and yet the work cannot be dropped.
void keep(uint bits) {
    if (bits == 0x12345678) Words(address_arg(1)).at[0] = 0;
}
