// What all kernels for products share: which weights a workgroup takes, and what becomes of its sums.
//
// A workgroup multiplies a tile by a strip of lines, which are rows of weights. In a gated product the second half of
// them are the gate's.

#include "common/layout.glsl"
#include "common/chain.glsl"
#include "common/formats.glsl"
#include "products/tiles.glsl"
#include "products/activations.glsl"

// Where each matrix starts. Before the layout come the strides between its rows and between its columns.
layout(constant_id = 70) const uint WEIGHTS = 0;
layout(constant_id = 71) const uint GATE = 0;
// How many of the chain's stages are the gate's.
layout(constant_id = 72) const uint GATE_STAGES = 0;
// How many rows a matrix has.
layout(constant_id = 73) const uint PRODUCT = 0;
// If rows were prepared one by one, and tiles gather them: how many neighbours are the same row, with the reciprocal.
layout(constant_id = 74) const uint REPEATS = 0;

const uint MATRICES = GATE != 0 ? 2 : 1;

#define COLUMNS arg(PRODUCT)

Line line_in(uint matrices, Tile tile, uint column) {
    uint at = args_of(matrices);
    return line_of(locate(matrices, tile.matrix), min(column, COLUMNS - 1), arg(at - 2), DEPTH, arg(at - 1));
}

// A line of the strip that gives `width` columns of the result. That is a power of two.
Line find_line(Tile tile, uint strip, uint width, uint line) {
    uint column = strip * width + (line & width - 1);
    if (GATE != 0 && line >= width) return line_in(GATE, tile, column);
    return line_in(WEIGHTS, tile, column);
}

// Passes four neighbouring results along the chain.
void finish(uint row, uint column, vec4 values, vec4 gate) {
    uint start = row * COLUMNS + column;
    for (uint i = 0; i < 4 && column + i < COLUMNS; i += UNIT) {
        sink(start + i, apply(GATE_STAGES, STAGES, start + i, values, apply(0, GATE_STAGES, start + i, gate, gate)));
        values = values.yzwx;
        gate = gate.yzwx;
    }
}

// Which of the prepared rows a token is.
uint prepared_row(Tile tile, uint token) {
    uint repeat;
    return REPEATS != 0 ? divide(row_of(tile, token), REPEATS, repeat) : tile.index * TOKENS + token;
}

float factor_of(Tile tile, uint token) { return tile.matrix == NO_ID ? 0 : FACTORS.at[prepared_row(tile, token)]; }
