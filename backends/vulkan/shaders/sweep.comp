// Runs several chains in turn on each unit of floats. A thread reads back only what it stored itself. Bound by memory.

#include "common/layout.glsl"
#include "common/chain.glsl"

// How many units there are, and how many values each has.
layout(constant_id = 100) const uint ARGS = 0;
layout(constant_id = 101) const uint WIDTH = 1;

// A link is a stage, or a layout whose flags say that a chain starts or ends there. Those past the last are 0.
#define EACH_LINK(DO) \
    DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9) DO(10) DO(11) DO(12) DO(13) DO(14) DO(15) \
    DO(16) DO(17) DO(18) DO(19) DO(20) DO(21) DO(22) DO(23) DO(24) DO(25) DO(26) DO(27) DO(28) DO(29) DO(30) DO(31)
#define DECLARE(position) layout(constant_id = 110 + position) const uint LINK_##position = 0;
EACH_LINK(DECLARE)

vec4 follow(uint link, uint index, vec4 values) {
    if (code_of(link) != 0) return apply_stage(link, index, values, vec4(0));
    if (link >> FIELD_FLAGS != FLAG_STORES) return load(link, index);
    store(link, index, values);
    return values;
}

void main() {
    if (GROUP >= GROUPS || GROUP * THREADS + THREAD >= arg(ARGS)) return;
    uint index = (GROUP * THREADS + THREAD) * WIDTH;
    vec4 values = vec4(0);
#define FOLLOW(position) if (LINK_##position != 0) values = follow(LINK_##position, index, values);
    EACH_LINK(FOLLOW)
}
