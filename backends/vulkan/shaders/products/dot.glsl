// Products on the ordinary arithmetic units: for a few tokens on every device, and for many without matrix units.
//
// A thread owns `SLOTS` lines, unpacks them in registers, and multiplies them by every row of the tile. Neighbouring
// threads read the same input, which the cache broadcasts, so the main loop has no barrier and no sum across threads.
// Where lines are too few to fill the device, a workgroup's threads also divide the depth into slices.
//
// One token is bound by memory, and by the gap between dispatches: so the workgroup prepares that row itself, in
// shared memory, while its first weights are on their way. Many tokens are bound by arithmetic.

#include "products/product.glsl"

// The quads of shared memory for a row that is prepared here, or 0 if `prepare.comp` has run.
layout(constant_id = 100) const uint STAGED = 0;
// How many tokens' sums are exchanged at once.
layout(constant_id = 101) const uint SLAB = 1;
// The threads in a slice.
layout(constant_id = 102) const uint LANES = 16;

const uint SLICES = THREADS / LANES, LINES = LANES * SLOTS, WIDTH = LINES / MATRICES;

shared uvec4 staged[STAGED + 1];
shared float exchange[SLAB][THREADS * SLOTS];
float sums[TOKENS][SLOTS];

void put(uint chunk, uint quad, uvec4 words) { staged[chunk * CHUNK_QUADS + quad] = words; }

#include "products/prepare.glsl"

uvec4 get(FixedQuads prepared, uint chunk, uint token, uint quad) {
    if (STAGED > 0) return staged[chunk * CHUNK_QUADS + quad];
    return prepared.at[token * CHUNK_QUADS + quad];
}

// MXFP4's least scales give subnormal weights and sums, which a device may flush. So its sums are this much too large.
const uint LIFT = FORMAT == MXFP4 ? 256 : 1;

Run lifted_run(uint slot, uint chunk, uint run) {
    Run own = run_of(slot, chunk, run);
    uint bits = floatBitsToUint(own.scale);
    if (FORMAT == MXFP4) own.scale = bits < 1 << 23 ? uintBitsToFloat(6 + (bits >> 21) << 23) : LIFT * own.scale;
    return own;
}

#ifdef INTEGERS

int dot16(uvec4 codes, uvec4 x) {
    ivec4 a = ivec4(codes), b = ivec4(x);
    return dotPacked4x8EXT(a.x, b.x) + dotPacked4x8EXT(a.y, b.y) + dotPacked4x8EXT(a.z, b.z) + dotPacked4x8EXT(a.w, b.w);
}

void multiply(FixedQuads prepared, uint chunk) {
    [[unroll]] for (uint run = 0; run < 4; run += 2) {
        Run first[SLOTS], second[SLOTS];
        [[unroll]] for (uint slot = 0; slot < SLOTS; slot++) {
            first[slot] = lifted_run(slot, chunk, run);
            second[slot] = lifted_run(slot, chunk, run + 1);
        }
        [[unroll]] for (uint token = 0; token < TOKENS; token++) {
            ivec2 dots[SLOTS];
            [[unroll]] for (uint plane = 0; plane < PLANES; plane++) {
                uvec4 a = get(prepared, chunk, token, 4 * plane + run);
                uvec4 b = get(prepared, chunk, token, 4 * plane + run + 1);
                [[unroll]] for (uint slot = 0; slot < SLOTS; slot++) {
                    ivec2 own = ivec2(dot16(first[slot].codes, a), dot16(second[slot].codes, b));
                    dots[slot] = plane == 0 ? own : dots[slot] * 256 + own;
                }
            }
            vec4 x = uintBitsToFloat(get(prepared, chunk, token, 4 * PLANES + run / 2));
            [[unroll]] for (uint slot = 0; slot < SLOTS; slot++) {
                vec2 scales = vec2(first[slot].scale, second[slot].scale);
                vec2 offsets = HAS_MINIMUM ? vec2(first[slot].minimum, second[slot].minimum) : -float(ZERO) * scales;
                ivec2 own = dots[slot];
                sums[token][slot] += x.x * (HAS_SCALE_PER_RUN ? dot(scales, vec2(own)) : scales.x * float(own.x + own.y));
                if (!HAS_SIGNED_CODES) sums[token][slot] += HAS_SCALE_PER_RUN ? dot(offsets, x.yz) : offsets.x * x.w;
            }
        }
    }
}

#else

void multiply(FixedQuads prepared, uint chunk) {
    [[unroll]] for (uint run = 0; run < 4; run++) {
        Run runs[SLOTS];
        [[unroll]] for (uint slot = 0; slot < SLOTS; slot++) if (!IS_FLOAT) runs[slot] = lifted_run(slot, chunk, run);
        [[unroll]] for (uint quad = 0; quad < 4; quad++) {
            vec4 weights[SLOTS];
            [[unroll]] for (uint slot = 0; slot < SLOTS; slot++) weights[slot] = values_of(slot, runs[slot], run, quad);
            [[unroll]] for (uint token = 0; token < TOKENS; token++) {
                vec4 x = uintBitsToFloat(get(prepared, chunk, token, 4 * run + quad));
                [[unroll]] for (uint slot = 0; slot < SLOTS; slot++) {
                    vec4 w = weights[slot];
                    sums[token][slot] = fma(w.w, x.w, fma(w.z, x.z, fma(w.y, x.y, fma(w.x, x.x, sums[token][slot]))));
                }
            }
        }
    }
}

#endif

vec4 exchanged(uint token, uint line) {
    return vec4(exchange[token][line], exchange[token][line + 1], exchange[token][line + 2], exchange[token][line + 3]);
}

void main() {
    if (GROUP >= GROUPS) return;
    // Tiles come first, so that workgroups which share weights run together.
    uint tile_index, strip = divide(GROUP, TILES, tile_index);
    Tile tile = find_tile(tile_index);
    if (tile.rows == 0) return;
    uint lane = THREAD % LANES, slice = THREAD / LANES, chunks = tile.matrix == NO_ID ? 0 : CHUNKS;

    Line own[SLOTS];
    [[unroll]] for (uint slot = 0; slot < SLOTS; slot++) {
        own[slot] = find_line(tile, strip, WIDTH, slot * LANES + lane);
        [[unroll]] for (uint token = 0; token < TOKENS; token++) sums[token][slot] = 0;
        if (slice < chunks) fetch(slot, own[slot], slice);
    }
    if (4 * THREAD < WIDTH) read_ahead(0, tile.first_row * COLUMNS + min(strip * WIDTH + 4 * THREAD, COLUMNS - 4));
    share_levels();
    float own_factor = 0;
    if (STAGED > 0 && chunks > 0) own_factor = prepare(tile.first_row);
    if (STAGED > 0) barrier();

    [[dont_unroll]] for (uint chunk = slice; chunk < chunks;) {
        multiply(FixedQuads(prepared_chunk(tile.index, chunk)), chunk);
        chunk += SLICES;
        if (chunk >= chunks) break;
        [[unroll]] for (uint slot = 0; slot < SLOTS; slot++) fetch(slot, own[slot], chunk);
    }

    [[dont_unroll]] for (uint first = 0; first < tile.rows; first += SLAB) {
        if (first > 0) barrier();
        [[unroll]] for (uint token = 0; token < TOKENS; token++) {
            [[unroll]] for (uint slot = 0; slot < SLOTS; slot++) {
                if (token / SLAB * SLAB != first) continue;
                exchange[token % SLAB][slice * LINES + slot * LANES + lane] = sums[token][slot];
            }
        }
        barrier();
        for (uint item = THREAD; item < SLAB * LINES; item += THREADS) {
            uint token = item / LINES, line = item % LINES;
            float sum = 0;
            [[unroll]] for (uint other = 0; other < SLICES; other++) sum += exchange[token][other * LINES + line];
            exchange[token][line] = sum;
        }
        barrier();
        for (uint item = 4 * THREAD; item < min(SLAB, tile.rows - first) * WIDTH; item += 4 * THREADS) {
            uint token = item / WIDTH, line = item % WIDTH;
            float factor = (STAGED > 0 ? own_factor : factor_of(tile, first + token)) / LIFT;
            vec4 gate = GATE != 0 ? factor * exchanged(token, WIDTH + line) : vec4(0);
            finish(row_of(tile, first + token), strip * WIDTH + line, factor * exchanged(token, line), gate);
        }
    }
}
