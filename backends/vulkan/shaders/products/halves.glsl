// Weights as f16, for matrix units.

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
        uint quad = eighth % 2 * 2;
        return uvec4(narrow(F16, values_of(0, run, eighth / 2, quad)), narrow(F16, values_of(0, run, eighth / 2, quad + 1)));
    }
    run = run_of(0, chunk, eighth / 2);
    uvec2 codes = eighth % 2 == 0 ? run.codes.xy : run.codes.zw;
    return uvec4(two_weights(codes.x, run), two_weights(codes.x >> 8, run),
                 two_weights(codes.y, run), two_weights(codes.y >> 8, run));
}
