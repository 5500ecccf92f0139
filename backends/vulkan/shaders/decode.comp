// Turns rows of weights into floats: all of them, or those that ids choose. A thread takes a chunk, or of floats
// just 16 bytes, so that neighbours store together.

#include "common/layout.glsl"
#include "common/formats.glsl"

// Where each row starts.
layout(constant_id = 100) const uint SOURCE = 0;
layout(constant_id = 101) const uint SOURCE_IDS = 0;
layout(constant_id = 102) const uint SINK = 0;
// How many chunks there are; how many in a row, and the reciprocal; and the length of a row.
layout(constant_id = 103) const uint ARGS = 0;

const uint OWN = IS_FLOAT ? 16 / BLOCK_BYTES : CHUNK;

// MXFP4's two least scales are subnormal, and a device's arithmetic may take those for zero.
vec4 exact_values(Run own, uint run, uint quad) {
    uint unit = floatBitsToUint(own.scale);
    if (FORMAT != MXFP4 || unit >= 1 << 23) return values_of(0, own, run, quad);
    ivec4 codes = ivec4(own.codes[quad]) << ivec4(24, 16, 8, 0) >> 24;
    uvec4 units = uvec4(abs(codes)) * unit;
    uvec4 bits = mix(floatBitsToUint(vec4(units)) - (149 << 23), units, lessThan(units, uvec4(1 << 24)));
    return uintBitsToFloat(bits | uvec4(codes) & 0x80000000);
}

void main() {
    share_levels();
    uint item = GROUP * THREADS + THREAD;
    if (GROUP >= GROUPS || item >= arg(ARGS)) return;
    uint chunk, row = divide(item, ARGS + 1, chunk), depth = arg(ARGS + 3);
    Line line = Line(Address(0), 0, depth, BLOCK_BYTES);
    if (PLACEMENT == WEIGHTS_PACKED) {
        // The table is one matrix.
        uint id = load_id(SOURCE_IDS, row, false);
        if (id == NO_ID) return;
        line = line_of(locate(SOURCE, 0), id, arg(args_of(SOURCE) - 3), depth, 0);
    } else if (!locate_chosen(SOURCE, SOURCE_IDS, row, line.start)) {
        return;
    }

    if (IS_FLOAT) fetched[0][0] = float_piece(line, chunk * OWN);
    else fetch(0, line, chunk);
    vec4 values[OWN / 4];
    [[unroll]] for (uint run = 0; 16 * run < OWN; run++) {
        Run own = run_of(0, chunk, run);
        [[unroll]] for (uint quad = 0; quad < min(4, OWN / 4); quad++) values[4 * run + quad] = exact_values(own, run, quad);
    }
    for (uint i = 0; i < OWN && chunk * OWN + i < depth; i += unit_of(SINK)) {
        store(SINK, row * depth + chunk * OWN + i, unit_of(SINK) == 4 ? values[i / 4] : vec4(values[i / 4][i % 4]));
    }
}
