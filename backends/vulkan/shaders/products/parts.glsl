// Where there are too few tiles to fill the device, workgroups divide the depth among them. Each leaves its part of the
// sums in memory, `TOKENS` rows of `LINES`, for `finish.comp`.

layout(constant_id = 90) const uint LINES = 128;
// How many parts there are, with the reciprocal, and their address; or 0 if workgroups finish their own sums.
layout(constant_id = 91) const uint PARTS = 0;

const uint WIDTH = LINES / MATRICES;

Quads sums_of_part(uint group) { return Quads(advance(address_arg(PARTS + 2), group, TOKENS * LINES * 4)); }

// The tile and the strip that a number stands for. Neighbouring workgroups run together, so they should share what they
// read: the weights if all tiles meet the same, and else the tile.
Tile find_whole(uint whole, out uint strip) {
    uint index, strips = (COLUMNS + WIDTH - 1) / WIDTH;
    if (TILING != TILES_ROUTED) strip = divide(whole, TILES, index);
    else index = whole / strips, strip = whole % strips;
    return index < arg(TILES) ? find_tile(index) : Tile(0, NO_ID, 0, 0);
}

// A workgroup's tile and strip, and the range of chunks that it multiplies.
Tile find_work(out uint strip, out uvec2 chunks) {
    uint part = 0;
    Tile tile = find_whole(PARTS != 0 ? divide(GROUP, PARTS, part) : GROUP, strip);
    chunks = tile.matrix == NO_ID ? uvec2(0) : uvec2(part, part + 1) * CHUNKS / (PARTS != 0 ? arg(PARTS) : 1);
    return tile;
}
