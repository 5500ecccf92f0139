// A chain with a norm or a softmax, then a rope, or either alone, where `map.comp` cannot. A workgroup takes a row.
//
// No row is kept, so it may have any length: each pass reads it again, from the cache, and repeats the early stages.

#include "common/layout.glsl"
#include "common/chain.glsl"
#include "common/workgroup.glsl"

layout(constant_id = 100) const uint SOURCE = 0;
// The length of a row.
layout(constant_id = 101) const uint ARGS = 0;
// The positions of the two stages, or `STAGES` for one that is absent.
layout(constant_id = 102) const uint FOLD = 0;
layout(constant_id = 103) const uint ROPE = 0;
layout(constant_id = 104) const uint SOURCE_IDS = 0;

#define IS_SOFTMAX (code_of(stage_at(FOLD)) == STAGE_SOFTMAX)

float peak = 0, factor = 1;

vec4 before_fold(uint index) {
    Address address;
    if (!locate_chosen(SOURCE, SOURCE_IDS, index, address)) return vec4(0);
    return apply(0, min(FOLD, ROPE), index, load_at(SOURCE, address), vec4(0));
}

vec4 before_rope(uint index) {
    vec4 values = before_fold(index);
    if (FOLD == STAGES) return values;
    return apply(FOLD + 1, ROPE, index, (IS_SOFTMAX ? exp(values - peak) : values) * factor, vec4(0));
}

void fold(uint start, uint width) {
    if (IS_SOFTMAX) {
        float most = -INFINITY;
        for (uint i = THREAD * UNIT; i < width; i += THREADS * UNIT) most = max(most, max_of(before_fold(start + i)));
        most = workgroup_max(most);
        peak = most == -INFINITY ? 0 : most;
    }
    float sum = 0;
    for (uint i = THREAD * UNIT; i < width; i += THREADS * UNIT) {
        vec4 values = before_fold(start + i);
        values = IS_SOFTMAX ? exp(values - peak) : values * values;
        sum += UNIT == 4 ? sum_of(values) : values.x;
    }
    sum = workgroup_sum(sum);
    if (IS_SOFTMAX) factor = sum == 0 ? 0 : 1 / sum;
    else factor = inversesqrt(sum / float(width) + float_arg(args_of(stage_at(FOLD)) - 1));
}

// A thread takes both sides of its pairs, so the row may be turned in place.
void turn(uint start, uint width, uint token, float position) {
    uint stage = stage_at(ROPE), pairs = arg(args_of(stage) - ROPE_DIMS) / 2;
    bool has_halves = (stage >> FIELD_FLAGS & FLAG_HALVES) != 0;
    for (uint i = THREAD * UNIT; i < width - pairs; i += THREADS * UNIT) {
        bool is_pair = i < pairs;
        uvec2 at = start + (!is_pair ? uvec2(i + pairs) : has_halves ? uvec2(i, i + pairs) : uvec2(2 * i, 2 * i + 1));
        vec4 a = before_rope(at.x), b = before_rope(at.y);
        [[unroll]] for (uint lane = 0; lane < UNIT; lane++) {
            if (is_sectioned(stage) && i + lane < pairs) position = rope_position(stage, token, i + lane);
            vec2 turned = rotate(stage, position, i + lane, vec2(a[lane], b[lane]));
            a[lane] = turned.x;
            b[lane] = turned.y;
        }
        for (uint side = 0; side <= uint(is_pair); side++) {
            sink(at[side], apply(ROPE + 1, STAGES, at[side], side == 0 ? a : b, vec4(0)));
        }
    }
}

void main() {
    if (GROUP >= GROUPS) return;
    uint width = arg(ARGS), start = GROUP * width, place;
    uint token = ROPE < STAGES ? rope_token(stage_at(ROPE), start, place) : 0;
    // Read early, it arrives with the row.
    float position = ROPE < STAGES && !is_sectioned(stage_at(ROPE)) ? rope_position(stage_at(ROPE), token, 0) : 0;
    if (FOLD < STAGES) fold(start, width);
    if (ROPE < STAGES) turn(start, width, token, position);
    else for (uint i = THREAD * UNIT; i < width; i += THREADS * UNIT) sink(start + i, before_rope(start + i));
}
