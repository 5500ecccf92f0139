// A tile is up to `TOKENS` rows of a product's input that meet the same matrix.
//
// Without experts, each batch is cut into tiles. With experts and few rows, each row is a tile. With many,
// `route.comp` has sorted them into tiles and left a table.

layout(constant_id = 40) const uint TOKENS = 1;
layout(constant_id = 41) const uint TILING = 0;
layout(constant_id = 42) const uint EXPERT_IDS = 0;
// The most tiles that there can be, with the reciprocal. Then for batches, the tiles in each with the reciprocal, and
// the rows in each; or the address of the table.
layout(constant_id = 43) const uint TILES = 0;

// A tile's entry in the table is its expert, its number of rows, and those rows.
const uint ENTRY_WORDS = 2 + TOKENS;

struct Tile {
    uint index;
    // The batch or the expert. `NO_ID` gives zeros.
    uint matrix;
    uint first_row;
    uint rows;
};

Tile find_tile(uint index) {
    if (TILING == TILES_OF_ONE_ROW) return Tile(index, load_id(EXPERT_IDS, index, true), index, 1);
    if (TILING == TILES_ROUTED) {
        FixedWords table = FixedWords(address_arg(TILES + 2));
        return Tile(index, table.at[index * ENTRY_WORDS], 0, table.at[index * ENTRY_WORDS + 1]);
    }
    uint within, batch = divide(index, TILES + 2, within), rows = arg(TILES + 4);
    return Tile(index, batch, batch * rows + within * TOKENS, min(TOKENS, rows - within * TOKENS));
}

uint row_of(Tile tile, uint token) {
    if (TILING == TILES_ROUTED) return FixedWords(address_arg(TILES + 2)).at[tile.index * ENTRY_WORDS + 2 + token];
    return tile.first_row + token;
}
