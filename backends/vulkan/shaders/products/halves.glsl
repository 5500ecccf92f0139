// Weights as f16, for matrix units. A line with one that f16 cannot hold must be taken again, and made smaller.

const bool MAY_OVERFLOW = FORMAT != F16 && FORMAT != F8_E4M3;

// The greatest float, scale or minimum of the thread's line so far; and what its weights are multiplied by.
float greatest = 0, shrink = 1;

// By what power of two the line must be divided. No code is more than 2⁷.
int excess_of_line() { return excess_over_half(floatBitsToUint(greatest) + (IS_FLOAT ? 0 : 7 << 23)); }

// Codes 0 and 2 of a word as f16. With these bits above it, a byte is that much more than 1024: no conversion is needed.
uint two_weights(uint codes, Run run) {
    float bias = 1024 + (HAS_SIGNED_CODES ? 128 : ZERO);
    precise f16vec2 levels = unpackFloat2x16(codes & 0x00ff00ff ^ (HAS_SIGNED_CODES ? 0x64806480 : 0x64006400))
                           - float16_t(bias);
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
        return MAY_OVERFLOW ? to_halves(shrink * a, shrink * b) : to_halves(a, b);
    }
    run = run_of(0, chunk, eighth / 2);
    if (eighth % (HAS_SCALE_PER_RUN ? 2 : 4) == 0) {
        greatest = max(greatest, HAS_MINIMUM ? max(abs(run.scale), abs(run.minimum)) : abs(run.scale));
    }
    run.scale *= shrink;
    run.minimum *= shrink;
    uvec2 codes = eighth % 2 == 0 ? run.codes.xy : run.codes.zw;
    return uvec4(two_weights(codes.x, run), two_weights(codes.x >> 8, run),
                 two_weights(codes.y, run), two_weights(codes.y >> 8, run));
}
