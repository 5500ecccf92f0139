// Gives a row of the input its form. The shader defines `put(chunk, quad, words)` first, which stores it.

#include "common/workgroup.glsl"

layout(constant_id = 60) const uint SOURCE = 0;
// Where the norm's epsilon is, if there is a norm; and how many neighbouring threads have a group of values that it
// takes together. With 0 it takes whole rows, and is left for the row's factor.
layout(constant_id = 61) const uint NORM = 0;
layout(constant_id = 62) const uint NORM_THREADS = 0;
// The other stages that the values pass first, and how many of them come before the norm.
layout(constant_id = 63) const uint BEFORE_NORM = 0;
layout(constant_id = 64) const uint PROLOGUE_0 = 0;
layout(constant_id = 65) const uint PROLOGUE_1 = 0;
layout(constant_id = 66) const uint PROLOGUE_2 = 0;
layout(constant_id = 67) const uint PROLOGUE_3 = 0;
layout(constant_id = 68) const uint PROLOGUE_4 = 0;
layout(constant_id = 69) const uint PROLOGUE_5 = 0;

vec4 apply_prologue(bool is_after_norm, uint index, vec4 values) {
#define APPLY_EARLY(position) if (PROLOGUE_##position != 0 && is_after_norm == position >= BEFORE_NORM) \
    values = apply_stage(PROLOGUE_##position, index, values, vec4(0))
    APPLY_EARLY(0); APPLY_EARLY(1); APPLY_EARLY(2); APPLY_EARLY(3); APPLY_EARLY(4); APPLY_EARLY(5);
    return values;
}

// Takes four values of a row from memory to the norm, or on from there. Past the row's end they are zeros. Nothing
// branches, so that many reads are on their way at once.
vec4 carry(bool is_after_norm, uint row, uint column, vec4 quad) {
    [[unroll]] for (uint i = 0; i < 4; i += unit_of(SOURCE)) {
        uint index = row * DEPTH + min(column + i, DEPTH - unit_of(SOURCE));
        vec4 values = !is_after_norm ? load(SOURCE, index) : unit_of(SOURCE) == 4 ? quad : vec4(quad[i]);
        values = apply_prologue(is_after_norm, index, values);
        values = column + i < DEPTH ? values : vec4(0);
        if (unit_of(SOURCE) == 4) quad = values;
        else quad[i] = values.x;
    }
    return quad;
}

// 16 values of a row, after the prologue. `squares` gathers those of the values that reach the norm.
void read_run(uint row, uint run, out vec4 values[4], inout float squares) {
    float own = 0;
    [[unroll]] for (uint quad = 0; quad < 4; quad++) {
        values[quad] = carry(false, row, 16 * run + 4 * quad, vec4(0));
        own += dot(values[quad], values[quad]);
    }
    squares += own;
    [[unroll]] for (uint step = 1; step < NORM_THREADS; step *= 2) own += subgroupShuffleXor(own, step);
    float factor = NORM_THREADS != 0 ? inversesqrt(own / float(16 * NORM_THREADS) + float_arg(NORM)) : 1;
    [[unroll]] for (uint quad = 0; NORM != 0 && quad < 4; quad++) {
        values[quad] = carry(true, row, 16 * run + 4 * quad, factor * values[quad]);
    }
}

// The bits of the greatest magnitude. NaN counts as the greatest, so it is not lost.
uint top_of(vec4 values) {
    uvec4 sizes = floatBitsToUint(values) & 0x7fffffff;
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

uint to_bytes(ivec4 codes) { return uint(codes.x & 255 | (codes.y & 255) << 8 | (codes.z & 255) << 16 | codes.w << 24); }

// Two neighbouring threads have the runs that share a scale.
void put_integers(uint chunk, uint run, vec4 values[4]) {
    float limit = FORM == FORM_I16 ? 127 * 256 : 127;
    uint bits = max(max(top_of(values[0]), top_of(values[1])), max(top_of(values[2]), top_of(values[3])));
    float top = uintBitsToFloat(max(bits, subgroupShuffleXor(bits, 1)));
    float scale = top / limit, inverse = top > 1e-33 ? limit / top : 0;
    uvec4 high, low;
    int sum = 0;
    [[unroll]] for (uint quad = 0; quad < 4; quad++) {
        ivec4 codes = ivec4(roundEven(values[quad] * inverse));
        sum += codes.x + codes.y + codes.z + codes.w;
        // The low byte is signed too.
        high[quad] = to_bytes(codes + 128 >> 8);
        low[quad] = to_bytes(codes);
    }
    if (PLANES == 2) put(chunk, run, high);
    put(chunk, 4 * (PLANES - 1) + run, low);
    int other = subgroupShuffleXor(sum, 1);
    if (run % 2 == 0) put(chunk, 4 * PLANES + run / 2, floatBitsToUint(scale * vec4(1, sum, other, sum + other)));
}

// For values in the range of f16. Some devices cut off what does not fit, so it is rounded away first, as in Veltkamp's
// splitting. That takes a tenth of the instructions of `narrow`.
uvec2 round_to_halves(vec4 values) {
    precise vec4 large = 8193 * values, rounded = large - (large - values);
    values = mix(rounded, values, isinf(values));
    return uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
}

// The whole workgroup prepares a row, and gets its factor.
float prepare(uint row) {
    float squares = 0, unused = 0;
    int exponent = 0;
    vec4 values[4];
    if (IS_HALF) {
        uint top = 0;
        for (uint item = THREAD; item < 4 * CHUNKS; item += THREADS) {
            read_run(row, item, values, squares);
            top = max(max(top, max(top_of(values[0]), top_of(values[1]))), max(top_of(values[2]), top_of(values[3])));
        }
        // The greatest value comes to between 2¹⁴ and 2¹⁵.
        exponent = max(int(workgroup_max(top) >> 23) - 127 - 14, -126);
    }
    for (uint item = THREAD; item < 4 * CHUNKS; item += THREADS) {
        uint chunk = item / 4, run = item % 4;
        // A thread with only one run still has it.
        if (!IS_HALF) read_run(row, item, values, squares);
        else if (4 * CHUNKS > THREADS) read_run(row, item, values, unused);
        if (IS_INTEGER) {
            put_integers(chunk, run, values);
        } else if (IS_HALF) {
            uvec2 halves[4];
            [[unroll]] for (uint quad = 0; quad < 4; quad++) {
                vec4 scaled = values[quad] * ldexp(1.0, -exponent);
                halves[quad] = round_to_halves(FORM == FORM_F16_CROSSED ? scaled.xzyw : scaled);
            }
            put(chunk, 2 * run, uvec4(halves[0], halves[1]));
            put(chunk, 2 * run + 1, uvec4(halves[2], halves[3]));
        } else {
            [[unroll]] for (uint quad = 0; quad < 4; quad++) put(chunk, 4 * run + quad, floatBitsToUint(values[quad]));
        }
    }
    float factor = ldexp(1.0, exponent);
    if (NORM != 0 && NORM_THREADS == 0) factor *= inversesqrt(workgroup_sum(squares) / float(DEPTH) + float_arg(NORM));
    return factor;
}
