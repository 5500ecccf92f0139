// A chain of stages and its sink. Stages are specialization constants, so only those in use are compiled.
//
// A stage is its operand's layout with a code and flags. Its own arguments come just before the operand's.

#include "common/rope.glsl"

layout(constant_id = 10) const uint STAGE_0 = 0;
layout(constant_id = 11) const uint STAGE_1 = 0;
layout(constant_id = 12) const uint STAGE_2 = 0;
layout(constant_id = 13) const uint STAGE_3 = 0;
layout(constant_id = 14) const uint STAGE_4 = 0;
layout(constant_id = 15) const uint STAGE_5 = 0;
layout(constant_id = 16) const uint STAGE_6 = 0;
layout(constant_id = 17) const uint STAGE_7 = 0;
layout(constant_id = 20) const uint STAGES = 0;
layout(constant_id = 21) const uint SINK = 0;
layout(constant_id = 22) const uint SINK_IDS = 0;
// For how many units a thread asks for the operands before it has the values, so that it waits for memory only once.
layout(constant_id = 23) const uint AHEAD = 0;

// How many values pass along the chain at once.
#define UNIT unit_of(SINK)

uint stage_at(uint position) {
    if (position < 4) return position < 2 ? (position == 0 ? STAGE_0 : STAGE_1) : (position == 2 ? STAGE_2 : STAGE_3);
    return position < 6 ? (position == 4 ? STAGE_4 : STAGE_5) : (position == 6 ? STAGE_6 : STAGE_7);
}

uint code_of(uint stage) { return stage >> FIELD_STAGE & 63; }

vec4 apply_unary(uint stage, vec4 x) {
    uint at = args_of(stage);
    switch (code_of(stage)) {
    case STAGE_NEG: return -x;
    case STAGE_ABS: return abs(x);
    case STAGE_SQRT: return sqrt(x);
    case STAGE_EXP: return exp(x);
    case STAGE_LOG: return log(x);
    // Some drivers' `tanh` divides infinity by infinity.
    case STAGE_TANH: return 1 - 2 / (exp(2 * x) + 1);
    case STAGE_SIGMOID: return 1 / (1 + exp(-x));
    case STAGE_RELU: return max(x, 0);
    case STAGE_SILU: return x / (1 + exp(-x));
    case STAGE_GELU: return x / (1 + exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)));
    case STAGE_GELU_ERF: return x * normal_below(x);
    case STAGE_SIN: return projected(x, 1);
    case STAGE_COS: return projected(x, 0);
    case STAGE_FLOOR: return floor(x);
    case STAGE_SIGN: return vec4(greaterThan(x, vec4(0))) - vec4(lessThan(x, vec4(0)));
    case STAGE_EXPM1: return expm1(x);
    case STAGE_LOG1P: return log1p(x);
    case STAGE_SOFTPLUS: return max(x, 0) + log1p(exp(-abs(x)));
    case STAGE_AFFINE: return x * float_arg(at - 2) + float_arg(at - 1);
    case STAGE_CLAMP:
    default: return min(max(x, float_arg(at - 2)), float_arg(at - 1));
    }
}

vec4 apply_binary(uint code, vec4 a, vec4 b) {
    switch (code) {
    case STAGE_ADD: return a + b;
    case STAGE_SUB: return a - b;
    case STAGE_MUL: return a * b;
    case STAGE_DIV: return a / b;
    case STAGE_MAXIMUM: return past_nan(max(a, b), a, b);
    case STAGE_MINIMUM: return past_nan(min(a, b), a, b);
    case STAGE_LESS: return vec4(lessThan(a, b));
    case STAGE_EQUAL: return vec4(equal(a, b));
    case STAGE_KEEP:
    default: return mix(a, vec4(0), equal(b, vec4(0)));
    }
}

bool has_operand(uint stage) { return code_of(stage) >= STAGE_ADD && code_of(stage) < STAGE_RMS_NORM && rank_of(stage) != 0; }

vec4 apply_with(uint stage, uint index, vec4 values, vec4 other) {
    uint code = code_of(stage);
    if (code < STAGE_ADD) return apply_unary(stage, values);
    if (code < STAGE_RMS_NORM) {
        bool is_swapped = (stage >> FIELD_FLAGS & FLAG_SWAPPED) != 0;
        return apply_binary(code, is_swapped ? other : values, is_swapped ? values : other);
    }
    uint place;
    float position = rope_position(stage, rope_token(stage, index, place), 0);
    return vec4(rotate(stage, position, place / 2, values.xy), rotate(stage, position, place / 2 + 1, values.zw));
}

// A binary stage with no operand takes `gate`.
vec4 apply_stage(uint stage, uint index, vec4 values, vec4 gate) {
    return apply_with(stage, index, values, has_operand(stage) ? load(stage, index) : gate);
}

// In a loop, the host could not tell which stage each call has, and so could cut none out.
#define EACH_STAGE(DO) DO(0); DO(1); DO(2); DO(3); DO(4); DO(5); DO(6); DO(7)

vec4 operands[AHEAD + 1][MOST_STAGES];
ivec2 sink_choices[AHEAD + 1];
// Which of those units `apply` and `sink` mean. A loop that changes it must be unrolled.
uint ahead = 0;

void read_ahead(uint unit, uint index) {
    if (AHEAD == 0) return;
#define READ(position) if (has_operand(STAGE_##position)) operands[unit][position] = load(STAGE_##position, index)
    EACH_STAGE(READ);
    sink_choices[unit] = choice_of(SINK, SINK_IDS, index);
}

// Applies the stages `first..end`, none of which needs more than the unit at `index`.
vec4 apply(uint first, uint end, uint index, vec4 values, vec4 gate) {
#define APPLY(position) if (first <= position && position < end) values = AHEAD > 0 && has_operand(STAGE_##position) \
    ? apply_with(STAGE_##position, index, values, operands[ahead][position]) : apply_stage(STAGE_##position, index, values, gate)
    EACH_STAGE(APPLY);
    return values;
}

void sink(uint index, vec4 values) {
    Address address;
    ivec2 choice = AHEAD > 0 ? sink_choices[ahead] : choice_of(SINK, SINK_IDS, index);
    if (locate_choice(SINK, SINK_IDS, index, choice, address)) store_at(SINK, address, values);
}
