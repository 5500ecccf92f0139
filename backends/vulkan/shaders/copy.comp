// Copies that keep every bit, and conversions to and from integers. A thread takes a value, a block, or 16 bytes.

#include "common/layout.glsl"

layout(constant_id = 100) const uint SOURCE = 0;
layout(constant_id = 101) const uint SINK = 0;
// How many things there are to copy.
layout(constant_id = 102) const uint ARGS = 0;
// The size of each, or 0 to convert.
layout(constant_id = 103) const uint BYTES = 0;

bool is_integer(uint view) { return type_of(view) == I32 || type_of(view) == I64; }

uvec2 negate(uvec2 wide) { return uvec2(-wide.x, ~wide.y + uint(wide.x == 0)); }

// Toward zero, and saturating.
ivec2 to_wide(float value) {
    if (isnan(value)) return ivec2(0);
    if (abs(value) >= 9223372036854775808.0) return value < 0 ? ivec2(0, 1 << 31) : ivec2(-1, 0x7fffffff);
    float high = floor(abs(value) / 4294967296.0);
    uvec2 size = uvec2(abs(value) - high * 4294967296.0, high);
    return ivec2(value < 0 ? negate(size) : size);
}

float to_float(ivec2 wide) {
    uvec2 size = wide.y < 0 ? negate(uvec2(wide)) : uvec2(wide);
    // The bits that do not fit in a word can only break a tie, so one stands for all.
    int shift = findMSB(size.y) + 1;
    uint top = shift == 0 ? size.x : size.y << 32 - shift | size.x >> 1 >> shift - 1 | uint(size.x << 32 - shift != 0);
    return ldexp(wide.y < 0 ? -float(top) : float(top), shift);
}

// Other threads may be storing the rest of its word.
void store_byte(Address address, uint byte) {
    uint shift = low_word(address) % 4 * 8;
    atomicAnd(Words(word_around(address)).at[0], ~(255u << shift));
    atomicOr(Words(word_around(address)).at[0], byte << shift);
}

void main() {
    uint index = GROUP * THREADS + THREAD;
    if (GROUP >= GROUPS || index >= arg(ARGS)) return;
    Address to = locate(SINK, index);
    if (BYTES == 16) {
        Quads(to).at[0] = Quads(locate(SOURCE, index)).at[0];
    } else if (BYTES % 2 == 1) {
        for (uint i = 0; i < BYTES; i++) store_byte(advance(to, i, 1), load_byte(advance(locate(SOURCE, index), i, 1)));
    } else if (BYTES > 0) {
        Shorts from = Shorts(locate(SOURCE, index));
        for (uint i = 0; i < BYTES / 2; i++) Shorts(to).at[i] = from.at[i];
    } else {
        ivec2 wide = is_integer(SOURCE) ? load_wide(SOURCE, index) : to_wide(load(SOURCE, index).x);
        if (type_of(SINK) == I64) Pairs(to).at[0] = uvec2(wide);
        else if (type_of(SINK) == I32) Words(to).at[0] = uint(saturate(wide));
        else store_at(SINK, to, vec4(to_float(wide)));
    }
}
