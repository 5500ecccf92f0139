// Packs floats that lie anyhow, such as a transposed matrix, for the workgroups of a product that would each gather them
// value by value. A thread takes 16 bytes of a row, and its neighbours those of the next rows.

#include "common/layout.glsl"
#include "common/formats.glsl"

// Where each matrix starts.
layout(constant_id = 100) const uint SOURCE = 0;
// How many pieces there are; the rows of the panels, and the pieces of a row, each with the reciprocal; a matrix's rows
// and columns, each with its stride; and the panels' address.
layout(constant_id = 101) const uint ARGS = 0;

void main() {
    uint item = GROUP * THREADS + THREAD, row, piece;
    if (GROUP >= GROUPS || item >= arg(ARGS)) return;
    uint matrix = divide(divide(item, ARGS + 1, row), ARGS + 3, piece);
    Line line = line_of(locate(SOURCE, matrix), min(row, arg(ARGS + 5) - 1), arg(ARGS + 6), arg(ARGS + 7), arg(ARGS + 8));
    uint panel = (matrix * arg(ARGS + 1) + row) / PANEL, place = (panel * arg(ARGS + 3) + piece) * PANEL + row % PANEL;
    Quads(advance(address_arg(ARGS + 9), place, 16)).at[0] = float_piece(line, piece * (16 / BLOCK_BYTES));
}
