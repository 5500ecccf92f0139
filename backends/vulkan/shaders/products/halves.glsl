// Weights as f16, for matrix units.

const bool MAY_OVERFLOW = FORMAT != F16 && FORMAT != F8_E4M3;

// What a float or a scale must stay below, since no code is more than 2⁷.
const float TOP = IS_FLOAT ? 32768.0 : 256.0;

// The greatest float, scale or minimum of the thread's line so far.
float greatest = 0;

// Whether f16 may not have held a weight of the line.
bool has_large_weight() { return greatest >= TOP; }

// The codes from bit `shift` of each half of a word, as f16. Laid into the mantissa of a power of two, a code is that much
// more than it: no conversion is needed.
uint two_weights(uint codes, uint shift, Run run) {
    const uint mask = HAS_ONLY_NIBBLES ? 0x000f000f : 0x00ff00ff, zero = HAS_SIGNED_CODES ? 128 : ZERO;
    uint power = 0x04000400 * (25 - shift), sign = HAS_SIGNED_CODES ? 0x00800080 : 0;
    // An instruction has room for one constant. The top bit of `GROUPS` is 0, but keeps the second in a register.
    uint bits = codes & mask << shift ^ (power | sign | GROUPS >> 31);
    precise f16vec2 levels = unpackFloat2x16(bits) - unpackFloat2x16(power | 0x10001 * zero << shift);
    f16vec2 scale = f16vec2(run.scale);
    return packFloat2x16(HAS_MINIMUM ? fma(levels, scale, f16vec2(run.minimum)) : levels * scale);
}

// Eight values of the fetched chunk. Quantized ones come in the crossed order.
uvec4 eight_weights(uint chunk, uint eighth) {
    if (FORMAT == F16) return fetched[0][eighth];
    Run run;
    if (IS_FLOAT) {
        vec4 a = values_of(0, run, eighth / 2, eighth % 2 * 2), b = values_of(0, run, eighth / 2, eighth % 2 * 2 + 1);
        greatest = max(greatest, max_of(max(abs(a), abs(b))));
        return to_halves(a, b);
    }
    run = run_of(0, chunk, eighth / 2);
    float size = HAS_MINIMUM ? max(abs(run.scale), abs(run.minimum)) : abs(run.scale);
    if (eighth % (HAS_SCALE_PER_RUN ? 2 : 4) == 0) greatest = max(greatest, size);
    uint shift = 0;
    if (HAS_ONLY_NIBBLES) run.codes = nibbles_of(0, eighth / 2, shift);
    uvec2 codes = eighth % 2 == 0 ? run.codes.xy : run.codes.zw;
    return uvec4(two_weights(codes.x, shift, run), two_weights(codes.x >> 8, shift, run),
                 two_weights(codes.y, shift, run), two_weights(codes.y >> 8, shift, run));
}
