// Adds up the parts of a product's sums, in order, and passes them along its chain. A thread takes four results.

#include "products/product.glsl"
#include "products/parts.glsl"

void main() {
    const uint quads = WIDTH / 4;
    uint item = GROUP * THREADS + THREAD, quad = item % quads, token = item / quads % TOKENS;
    uint whole = item / quads / TOKENS, tile_index, strip = divide(whole, TILES, tile_index);
    if (GROUP >= GROUPS || strip * WIDTH >= COLUMNS) return;
    Tile tile = find_tile(tile_index);
    if (token >= tile.rows) return;

    vec4 values = vec4(0), gate = vec4(0);
    for (uint part = 0; part < arg(PARTS); part++) {
        Quads sums = sums_of_part(whole * arg(PARTS) + part);
        values += uintBitsToFloat(sums.at[token * (LINES / 4) + quad]);
        if (GATE != 0) gate += uintBitsToFloat(sums.at[token * (LINES / 4) + quads + quad]);
    }
    float factor = factor_of(tile, token);
    finish(tile, token, strip * WIDTH + 4 * quad, factor * values, factor * gate);
}
