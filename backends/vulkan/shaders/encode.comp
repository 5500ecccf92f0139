// Rounds floats to blocks of 32, with the very bits that `tensorite_quant::round` gives. A thread takes a block.

#include "common/layout.glsl"
#include "common/formats.glsl"

layout(constant_id = 100) const uint SOURCE = 0;
layout(constant_id = 101) const uint SINK = 0;
layout(constant_id = 102) const uint SINK_IDS = 0;
// How many blocks there are.
layout(constant_id = 103) const uint ARGS = 0;

const float LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// `a / b`, rounded to nearest, by long division: Vulkan's own may be off by 2.5 in the last place. It is 0 if either
// is 0, and where it would be too small to be normal.
float quotient(float a, float b) {
    uvec2 bits = floatBitsToUint(vec2(a, b)), digits = bits & 0x7fffff | 0x800000;
    ivec2 exponents = ivec2(bits >> 23 & 255);
    uint sign = (bits.x ^ bits.y) & 0x80000000, is_less = uint(digits.x < digits.y);
    int exponent = exponents.x - exponents.y + 127 - int(is_less);
    if (exponents.x == 0 || exponents.y == 0 || exponent <= 0) return uintBitsToFloat(sign);
    if (exponent >= 255) return uintBitsToFloat(sign | 0x7f800000);
    uint rest = digits.x << is_less, found = 0;
    for (uint bit = 0; bit < 25; bit++) {
        bool fits = rest >= digits.y;
        found = found << 1 | uint(fits);
        rest = (fits ? rest - digits.y : rest) << 1;
    }
    // A quotient of two floats is never a tie.
    return uintBitsToFloat(sign | (uint(exponent - 1) << 23) + (found + 1 >> 1));
}

uint code_at(float position) {
    if (FORMAT == Q8_0) return uint(int(roundEven(clamp(position, -127, 127)))) & 255;
    if (FORMAT != IQ4_NL) {
        precise float raised = position + (float(ZERO) + 0.5);
        return uint(clamp(raised, 0, HAS_FIFTH_BITS ? 31 : 15));
    }
    precise float halves = 2 * position + 255.5;
    uint code = 0;
    for (uint i = 0; i < 15; i++) code += uint(roundEven(halves) - 256 >= LEVELS[i] + LEVELS[i + 1]);
    return code;
}

void main() {
    uint block = GROUP * THREADS + THREAD;
    Address to;
    if (GROUP >= GROUPS || block >= arg(ARGS) || !locate_chosen(SINK, SINK_IDS, block, to)) return;

    float values[32], extreme = 0, high = -INFINITY;
    uint lowest = 0;
    for (uint i = 0; i < 32; i++) {
        float value = load(SOURCE, 32 * block + i).x;
        value = values[i] = isnan(value) ? 0 : clamp(value, -1e9, 1e9);
        extreme = abs(value) > abs(extreme) ? value : extreme;
        // Among zeros the first counts, sign and all. Drivers turn a choice between two floats into `min`.
        lowest = value < values[lowest] ? i : lowest;
        high = value > high ? value : high;
    }
    float low = values[lowest];
    precise float scale = FORMAT == Q8_0 ? quotient(abs(extreme), 127)
                        : HAS_MINIMUM    ? quotient(abs(high - low), HAS_FIFTH_BITS ? 31 : 15)
                                         : quotient(extreme, FORMAT == IQ4_NL ? -127 : -float(ZERO));
    float inverse = FORMAT == Q8_0 ? quotient(127, abs(extreme)) : quotient(1, scale);

    uint codes[32], fifth_bits = 0;
    precise float along = 0, norm = 0;
    for (uint i = 0; i < 32; i++) {
        precise float position = (HAS_MINIMUM ? values[i] - low : values[i]) * inverse;
        codes[i] = code_at(position);
        fifth_bits |= (codes[i] >> 4 & 1) << i;
        if (FORMAT == IQ4_NL) {
            precise float weighted = values[i] * values[i] * LEVELS[codes[i]];
            along += weighted * values[i];
            norm += weighted * LEVELS[codes[i]];
        }
    }
    if (FORMAT == IQ4_NL) scale = norm > 0 ? quotient(along, norm) : 0;

    Shorts shorts = Shorts(to);
    uvec4 head = to_f16(clamp(vec4(scale, low, 0, 0), -65504, 65504));
    shorts.at[0] = uint16_t(head.x);
    if (HAS_MINIMUM) shorts.at[1] = uint16_t(head.y);
    if (HAS_FIFTH_BITS) {
        shorts.at[CODES / 2 - 2] = uint16_t(fifth_bits);
        shorts.at[CODES / 2 - 1] = uint16_t(fifth_bits >> 16);
    }
    for (uint i = 0; i < BLOCK_BYTES - CODES; i += 2) {
        uint two = codes[i] | codes[i + 1] << 8;
        if (FORMAT != Q8_0) two = two & 0x0f0f | (codes[i + 16] << 4 | codes[i + 17] << 12) & 0xf0f0;
        shorts.at[(CODES + i) / 2] = uint16_t(two);
    }
}
