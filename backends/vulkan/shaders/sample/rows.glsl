// What both steps of sampling share. They work as `kernels/sample.cu` of the SIMT back ends describes.

#include "common/base.glsl"
#include "common/workgroup.glsl"

// For each operand an address and a row's stride, and then the length of a row.
layout(constant_id = 100) const uint ARGS = 0;

const uint LOGITS = 0, DRAWS = 1, MASKS = 2, TOKENS = 3, MASKED_LOGITS = 4, MAXIMA = 5;
const uint TEMPERATURE = 0, TOP_P = 1, TOP_P_TEMPERATURE = 2, DEPTH = 3, TOP_K = 4, FLAGS = 5, KEY = 6;
const uint TOP_K_LEADS = 1, DEPTH_LEADS = 2, IS_MASKED = 4;
const uint BLOCK = 64;
const uint INFINITY_BITS = 0x7f800000, SIGN = 0x80000000;

#define WIDTH arg(ARGS + 18)
#define BLOCKS ((WIDTH + BLOCK - 1) / BLOCK)

Address row_of(uint operand, uint row) {
    return advance(address_arg(ARGS + 3 * operand), row, arg(ARGS + 3 * operand + 2));
}

uint rule(uint row, uint field) { return FixedWords(row_of(DRAWS, row)).at[field]; }

// Whether a float is above 0. Its bits say so even where a compiler assumes that there is no NaN.
bool is_positive(uint bits) { return bits > 0 && bits <= INFINITY_BITS; }

// A rank is greater for a greater logit, and among equals for a lower token.
uint order_of(uint bits) { return bits > SIGN ? ~bits : bits | SIGN; }
uvec2 rank_of(uint bits, uint token) { return uvec2(order_of(bits), ~token); }
bool is_above(uvec2 a, uvec2 b) { return a.x > b.x || a.x == b.x && a.y > b.y; }
uvec2 higher(uvec2 a, uvec2 b) { return is_above(a, b) ? a : b; }
