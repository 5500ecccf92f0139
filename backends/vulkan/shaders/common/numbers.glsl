// The types of values, by GGUF's numbers, and conversions among the floats.

const uint F32 = 0, F16 = 1, BF16 = 30, I32 = 26, I64 = 27;
const uint Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, IQ4_NL = 20;
const uint Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14;
const uint IQ1_S = 19, IQ1_M = 29, IQ2_XXS = 16, IQ2_XS = 17, IQ2_S = 22, IQ3_XXS = 18, IQ3_S = 21, IQ4_XS = 23;
const uint TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41, Q2_0 = 42, F8_E4M3 = 43;

// Rounds to nearest even. `packHalf2x16` may round as it likes, and then a cache would differ from the CPU's.
uvec4 to_f16(vec4 values) {
    uvec4 bits = floatBitsToUint(values), size = bits & 0x7fffffff;
    uvec4 rounded = min((size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00);
    uvec4 subnormal = uvec4(roundEven(uintBitsToFloat(min(size, 0x38800000)) * 16777216.0));
    rounded = mix(rounded, subnormal, lessThan(size, uvec4(0x38800000)));
    rounded = mix(rounded, size >> 13 & 0x3ff | 0x7e00, greaterThan(size, uvec4(0x7f800000)));
    return rounded | bits >> 16 & 0x8000;
}

uvec4 to_bf16(vec4 values) {
    uvec4 bits = floatBitsToUint(values);
    bvec4 is_nan = greaterThan(bits & 0x7fffffff, uvec4(0x7f800000));
    return mix((bits + 0x7fff + (bits >> 16 & 1)) >> 16, bits >> 16 | 0x40, is_nan);
}

// Four values as `F16` or `BF16`, and back.
uvec2 narrow(uint type, vec4 values) {
    uvec4 shorts = type == F16 ? to_f16(values) : to_bf16(values);
    return shorts.xz | shorts.yw << 16;
}

vec4 widen(uint type, uvec2 bits) {
    if (type == F16) return vec4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y));
    return uintBitsToFloat(uvec4(bits.x << 16, bits.x & 0xffff0000, bits.y << 16, bits.y & 0xffff0000));
}

// Four bytes. Their bits are an f16's with a smaller exponent, and one more set bit makes NaN of the greatest.
vec4 from_e4m3(uint word) {
    uvec4 bytes = uvec4(word) >> uvec4(0, 8, 16, 24), sizes = bytes & 0x7f;
    uvec4 halves = (sizes | sizes + 1 & 0x80) << 7 | (bytes & 0x80) << 8;
    return 256 * widen(F16, halves.xz | halves.yw << 16);
}

// By what power of two a magnitude with these bits must be divided to be below 2¹⁵, and so safe in an f16.
int excess_over_half(uint bits) { return max(int(bits >> 23) - 127 - 14, 0); }
