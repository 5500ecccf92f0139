// The forms in which products read their input.
//
// A prepared tile is its chunks in order, each with that chunk of every row, so a kernel reads it at fixed offsets.
// Rows are filled up with zeros. A chunk of one row is this many quads of words:
//
//   f32, f16      16 and 8. A row of f16 is scaled by a power of two, so that nothing overflows.
//   f16, crossed  The same with the middle two of every four swapped, the order in which codes become f16 fastest.
//   i8            4 of codes; then for each 32 values, their scale and the sums of the first 16, the last 16 and all.
//   i16           The same with the codes' high bytes first. For devices that promise more than 8 bits.
//
// Each row also has a factor for its results, which undoes that power of two and applies the norm.

layout(constant_id = 50) const uint FORM = 0;
// The length of a row, and the addresses of the prepared tiles and of their factors.
layout(constant_id = 51) const uint INPUT = 0;

const bool IS_INTEGER = FORM == FORM_I8 || FORM == FORM_I16;
const bool IS_HALF = FORM == FORM_F16 || FORM == FORM_F16_CROSSED;
const uint PLANES = FORM == FORM_I16 ? 2 : 1;
const uint CHUNK_QUADS = IS_INTEGER ? 4 * PLANES + 2 : IS_HALF ? 8 : 16;

#define DEPTH arg(INPUT)
#define CHUNKS ((DEPTH + CHUNK - 1) / CHUNK)
#define FACTORS Floats(address_arg(INPUT + 3))

Address prepared_chunk(uint tile, uint chunk) {
    return advance(address_arg(INPUT + 1), tile * CHUNKS + chunk, TOKENS * CHUNK_QUADS * 16);
}
