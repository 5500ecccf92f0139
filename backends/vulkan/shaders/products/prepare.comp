// Prepares a product's input once, for all the workgroups that will read it. A workgroup takes a row.

#include "common/layout.glsl"
#include "common/chain.glsl"
#include "products/tiles.glsl"
#include "products/activations.glsl"

void put(uint chunk, uint quad, uvec4 words) {
    Quads(prepared_chunk(GROUP / TOKENS, chunk)).at[GROUP % TOKENS * CHUNK_QUADS + quad] = words;
}

#include "products/prepare.glsl"

void main() {
    if (GROUP >= GROUPS) return;
    Tile tile = find_tile(GROUP / TOKENS);
    if (GROUP % TOKENS >= tile.rows) return;
    float factor = prepare(row_of(tile, GROUP % TOKENS));
    if (THREAD == 0) FACTORS.at[GROUP] = factor;
}
