// The angles of rotary position embedding.
//
// A rope stage's operand is its positions. Before their layout come these arguments.

#include "common/functions.glsl"

const uint ROPE_WIDTH = 14;     // The length of a head, and its reciprocal.
const uint ROPE_HEADS = 12;     // How many share a position, and the reciprocal.
const uint ROPE_TOKENS = 10;    // How many tokens there are, and the reciprocal.
const uint ROPE_DIMS = 8;
const uint ROPE_DECAY = 7;      // log₂ of the ratio of neighbouring frequencies: its first 8 bits, and the rest.
const uint ROPE_SCALE = 5;      // Turns for each position, at the highest frequency.
const uint ROPE_MAGNITUDE = 4;
const uint ROPE_FACTORS = 3;    // Their address and stride.

bool is_sectioned(uint stage) { return (stage >> FIELD_FLAGS & FLAG_SECTIONED) != 0; }

// The token that a value belongs to, and the value's place in its head.
uint rope_token(uint stage, uint index, out uint place) {
    uint at = args_of(stage), head, token;
    divide(divide(divide(index, at - ROPE_WIDTH, place), at - ROPE_HEADS, head), at - ROPE_TOKENS, token);
    return token;
}

float rope_position(uint stage, uint token, uint pair) {
    uint pairs = arg(args_of(stage) - ROPE_DIMS) / 2;
    return float(saturate(load_wide(stage, is_sectioned(stage) ? token * pairs + pair : token)));
}

vec2 rotate(uint stage, float position, uint pair, vec2 values) {
    uint at = args_of(stage);
    if (2 * pair >= arg(at - ROPE_DIMS)) return values;
    // This product is exact, so the frequency's error does not grow with its exponent.
    float coarse = float(pair) * float_arg(at - ROPE_DECAY), whole = roundEven(coarse);
    precise float fraction = (coarse - whole) + float(pair) * float_arg(at - ROPE_DECAY + 1);
    float turns = position * float_arg(at - ROPE_SCALE) * ldexp(exp2(fraction), int(whole));
    if ((stage >> FIELD_FLAGS & FLAG_FACTORS) != 0) {
        turns /= Floats(advance(address_arg(at - ROPE_FACTORS), pair, arg(at - ROPE_FACTORS + 2))).at[0];
    }
    vec2 turn = on_circle(turns) * float_arg(at - ROPE_MAGNITUDE);
    return vec2(values.x * turn.x - values.y * turn.y, values.x * turn.y + values.y * turn.x);
}
