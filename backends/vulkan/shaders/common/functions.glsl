// Functions that GLSL lacks, or does not promise to compute well enough.

// The cosine and sine of a number of turns. Vulkan's own need only be right to 11 bits.
vec2 on_circle(float turns) {
    float quarters = roundEven(4 * turns);
    precise float rest = turns - quarters / 4;
    float x = rest * 6.283185307179586, xx = x * x;
    // Taylor's series, which within an eighth of a turn are right to 25 bits.
    vec2 point = vec2(1 + xx * (-1.0 / 2 + xx * (1.0 / 24 + xx * (-1.0 / 720 + xx * (1.0 / 40320)))),
                      x + x * xx * (-1.0 / 6 + xx * (1.0 / 120 + xx * (-1.0 / 5040 + xx * (1.0 / 362880)))));
    int quadrant = int(quarters);
    if ((quadrant & 1) != 0) point = vec2(-point.y, point.x);
    return (quadrant & 2) != 0 ? -point : point;
}

// The sines of angles if `axis` is 1, and their cosines if it is 0.
vec4 projected(vec4 angles, uint axis) {
    precise vec4 turns = angles * 0.15915494309189535, rest = turns - roundEven(turns);
    return vec4(on_circle(rest.x)[axis], on_circle(rest.y)[axis], on_circle(rest.z)[axis], on_circle(rest.w)[axis]);
}

// The share of the normal distribution below `x`, within 1e-7 (Abramowitz and Stegun, formula 26.2.17).
vec4 normal_below(vec4 x) {
    vec4 t = 1 / (1 + 0.2316419 * abs(x));
    vec4 series = t * (0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576014 + t * 0.530702715))));
    vec4 tail = series * exp(-0.5 * x * x);
    return mix(1 - tail, tail, lessThan(x, vec4(0)));
}

vec4 expm1(vec4 x) {
    vec4 series = vec4(1);
    [[unroll]] for (int term = 9; term > 1; term--) series = 1 + series * x * (1.0 / term);
    return mix(exp(x) - 1, x * series, lessThan(abs(x), vec4(0.5)));
}

// Between 1/2 and 2, `log` has only an absolute bound, so there this is the series of 2 atanh(x / (2 + x)).
vec4 log1p(vec4 x) {
    vec4 ratio = x / (2 + x), series = vec4(0);
    [[unroll]] for (int power = 15; power > 0; power -= 2) series = 2.0 / power + series * ratio * ratio;
    return mix(log(1 + x), ratio * series, lessThanEqual(abs(x - 0.25), vec4(0.75)));
}

// `result`, unless one of the two is NaN: then the other.
vec4 past_nan(vec4 result, vec4 a, vec4 b) { return mix(mix(result, b, isnan(a)), a, isnan(b)); }
