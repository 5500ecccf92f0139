// Weights as f16, for matrix units.
//
// If f16 cannot hold one, all are taken again, once for each band of sizes. One factor for a whole line would lose its
// small weights.

const bool MAY_OVERFLOW = FORMAT != F16 && FORMAT != F8_E4M3;

// What a float or a scale must stay below, since no code is more than 2⁷.
const float TOP = IS_FLOAT ? 32768.0 : 256.0;
// The ratio of a band's ends. Seven such steps reach every float, and leave `shrink` a normal number.
const float BAND = 262144.0;

// The greatest float, scale or minimum of the thread's line so far.
float greatest = 0;
// What the weights of the present band are multiplied by, from 1 down. With 0, all are taken as they are.
float shrink = 0;

// Whether the line has a weight above the present band.
bool has_larger() { return !isinf(greatest) && greatest * (shrink == 0 ? 1 : shrink) >= TOP; }

// `shrink` for the sizes of the band, and 0 for others. What is not finite belongs to every band.
vec4 band_factors(vec4 sizes) {
    vec4 own = sizes * shrink, factors = mix(vec4(shrink), vec4(0), lessThan(own, vec4(shrink == 1 ? 0 : TOP / BAND)));
    return mix(mix(factors, vec4(0), greaterThanEqual(own, vec4(TOP))), vec4(shrink), isinf(own));
}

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
        if (MAY_OVERFLOW && shrink != 0) a *= band_factors(abs(a)), b *= band_factors(abs(b));
        return to_halves(a, b);
    }
    run = run_of(0, chunk, eighth / 2);
    float size = HAS_MINIMUM ? max(abs(run.scale), abs(run.minimum)) : abs(run.scale);
    if (eighth % (HAS_SCALE_PER_RUN ? 2 : 4) == 0) greatest = max(greatest, size);
    if (shrink != 0) {
        float factor = band_factors(vec4(size)).x;
        run.scale *= factor, run.minimum *= factor;
    }
    uvec2 codes = eighth % 2 == 0 ? run.codes.xy : run.codes.zw;
    return uvec4(two_weights(codes.x, run), two_weights(codes.x >> 8, run),
                 two_weights(codes.y, run), two_weights(codes.y >> 8, run));
}
