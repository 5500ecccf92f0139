// Adds up the parts of a product's sums, in order, and passes them along its chain. A thread takes four results.

#include "products/product.glsl"
#include "products/parts.glsl"

// How many parts are read at once.
layout(constant_id = 100) const uint BATCH = 2;

void main() {
    const uint quads = WIDTH / 4;
    uint item = GROUP * THREADS + THREAD, quad = item % quads, token = item / quads % TOKENS;
    if (GROUP >= GROUPS) return;
    uint whole = item / quads / TOKENS, strip;
    Tile tile = find_whole(whole, strip);
    if (strip * WIDTH >= COLUMNS || token >= tile.rows) return;

    vec4 values = vec4(0), gate = vec4(0);
    for (uint first = 0; first < arg(PARTS); first += BATCH) {
        uvec4 own[BATCH], gates[BATCH];
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            Quads sums = sums_of_part(whole * arg(PARTS) + min(first + i, arg(PARTS) - 1));
            own[i] = sums.at[token * (LINES / 4) + quad];
            if (GATE != 0) gates[i] = sums.at[token * (LINES / 4) + quads + quad];
        }
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            if (first + i < arg(PARTS)) values += uintBitsToFloat(own[i]);
            if (first + i < arg(PARTS) && GATE != 0) gate += uintBitsToFloat(gates[i]);
        }
    }
    finish(row_of(tile, token), strip * WIDTH + 4 * quad, values, gate);
}
