// Passes floats along a chain, a unit for each thread. Bound by memory.
//
// If there are norms or softmaxes, a workgroup holds one of their rows. The values may start as sums of a few terms.

#include "common/layout.glsl"
#include "common/chain.glsl"
#include "common/workgroup.glsl"

layout(constant_id = 100) const uint SOURCE = 0;
layout(constant_id = 101) const uint SOURCE_IDS = 0;
// How many values there are, and how many a workgroup takes; how many terms each has, and the stride between those.
layout(constant_id = 102) const uint ARGS = 0;
// The most terms.
layout(constant_id = 103) const uint TERMS = 1;

#define WIDTH arg(ARGS + 1)

// A thread past the end repeats the last one's work, and counts for nothing.
bool counts;

vec4 read(uint index) {
    Address address;
    if (!locate_chosen(SOURCE, SOURCE_IDS, index, address)) return vec4(0);
    vec4 sum = load_at(SOURCE, address);
    [[unroll]] for (uint i = 1; i < TERMS; i++) {
        vec4 term = load_at(SOURCE, advance(address, min(i, arg(ARGS + 2) - 1), arg(ARGS + 3)));
        sum = i < arg(ARGS + 2) ? sum + term : sum;
    }
    return sum;
}

float row_sum(vec4 values) { return workgroup_sum(!counts ? 0 : UNIT == 4 ? sum_of(values) : values.x); }

vec4 take(uint position, uint index, vec4 values) {
    uint stage = stage_at(position);
    if (code_of(stage) == STAGE_RMS_NORM) {
        return values * inversesqrt(row_sum(values * values) / float(WIDTH) + float_arg(args_of(stage) - 1));
    }
    if (code_of(stage) != STAGE_SOFTMAX) return apply(position, position + 1, index, values, vec4(0));
    float peak = workgroup_max(max(-INFINITY, max_of(values)));
    values = exp(values - (peak == -INFINITY ? 0 : peak));
    float sum = row_sum(values);
    return values * (sum == 0 ? 0 : 1 / sum);
}

void main() {
    if (GROUP >= GROUPS) return;
    uint start = GROUP * WIDTH, last = min(WIDTH, arg(ARGS) - start) - UNIT, index = start + min(THREAD * UNIT, last);
    counts = THREAD * UNIT <= last;
    read_ahead(0, index);
    vec4 values = read(index);
#define TAKE(position) if (position < STAGES) values = take(position, index, values)
    EACH_STAGE(TAKE);
    if (counts) sink(index, values);
}
