// Where there are too few tiles to fill the device, workgroups divide the depth among them. Each leaves its part of the
// sums in memory, `TOKENS` rows of `LINES`, for `finish.comp`.

layout(constant_id = 90) const uint LINES = 128;
// How many parts there are, with the reciprocal, and their address; or 0 if workgroups finish their own sums.
layout(constant_id = 91) const uint PARTS = 0;

const uint WIDTH = LINES / MATRICES;

Quads sums_of_part(uint group) { return Quads(advance(address_arg(PARTS + 2), group, TOKENS * LINES * 4)); }

// A workgroup's tile and strip, and the range of chunks that it multiplies.
Tile find_work(out uint strip, out uvec2 chunks) {
    uint part = 0, tile_index;
    strip = divide(PARTS != 0 ? divide(GROUP, PARTS, part) : GROUP, TILES, tile_index);
    Tile tile = find_tile(tile_index);
    chunks = tile.matrix == NO_ID ? uvec2(0) : uvec2(part, part + 1) * CHUNKS / (PARTS != 0 ? arg(PARTS) : 1);
    return tile;
}
