// Products of many tokens on the matrix units, with KHR cooperative matrices.
//
// A workgroup takes `TOKENS` rows and as many lines as it has threads. For each chunk, every thread turns its line into
// f16 in shared memory, and then asks for the next chunk, which arrives while the subgroups multiply this one. It is
// bound by the matrix units and by the bandwidth of shared memory, about equally.

#include "common/matrices.glsl"
#include "products/product.glsl"
#include "products/halves.glsl"
#include "products/parts.glsl"

// The subgroups form a grid with this many along the tokens.
layout(constant_id = 100) const uint DOWN = 1;

const uint ACROSS = SUBGROUPS / DOWN;
// A subgroup's matrices, along the tokens and along the lines.
const uint HIGH_BY = TOKENS / DOWN / M, WIDE_BY = LINES / ACROSS / N;
// A chunk is 8 quads. One more puts neighbouring rows in different banks.
const uint PITCH = 9;
const uint COPIES = TOKENS * 8 / THREADS;
// The sums leave through the same memory, this many tokens at a time.
const uint SLAB = 32, SLAB_PITCH = LINES / 4 + 1;

// The lines, then the tile.
shared uvec4 staged[(LINES + TOKENS) * PITCH];
uvec4 inputs[COPIES];

void request(Tile tile, Line line, uint chunk) {
    fetch(0, line, chunk);
    FixedQuads prepared = FixedQuads(advance(prepared_chunk(tile.index, chunk), THREAD, 16));
    [[unroll]] for (uint i = 0; i < COPIES; i++) inputs[i] = prepared.at[i * THREADS];
}

void main() {
    if (GROUP >= GROUPS) return;
    uint strip;
    uvec2 chunks;
    Tile tile = find_work(strip, chunks);
    if (tile.rows == 0) return;
    Line line = find_line(tile, strip, WIDTH, THREAD);
    uint top = gl_SubgroupID / ACROSS * HIGH_BY * M, side = gl_SubgroupID % ACROSS * WIDE_BY * N;

    Sums sums[HIGH_BY * WIDE_BY];
    [[unroll]] for (uint i = 0; i < HIGH_BY * WIDE_BY; i++) sums[i] = Sums(0);
    if (chunks.x < chunks.y) request(tile, line, chunks.x);
    [[dont_unroll]] for (uint chunk = chunks.x; chunk < chunks.y; chunk++) {
        [[unroll]] for (uint i = 0; i < 8; i++) staged[THREAD * PITCH + i] = eight_weights(chunk, i);
        [[unroll]] for (uint i = 0; i < COPIES; i++) {
            staged[(LINES + i * (THREADS / 8) + THREAD / 8) * PITCH + THREAD % 8] = inputs[i];
        }
        // A small tile is multiplied too soon to hide the wait, so it asks before the barrier, and without a branch.
        if (TOKENS <= 16) request(tile, line, min(chunk + 1, chunks.y - 1));
        barrier();
        if (TOKENS > 16 && chunk + 1 < chunks.y) request(tile, line, chunk + 1);
        for (uint k = 0; k < CHUNK / 8; k += K / 8) {
            Right weights[WIDE_BY];
            [[unroll]] for (uint j = 0; j < WIDE_BY; j++) {
                coopMatLoad(weights[j], staged, (side + j * N) * PITCH + k, PITCH, BY_COLUMNS);
            }
            [[unroll]] for (uint i = 0; i < HIGH_BY; i++) {
                Left x;
                coopMatLoad(x, staged, (LINES + top + i * M) * PITCH + k, PITCH, BY_ROWS);
                [[unroll]] for (uint j = 0; j < WIDE_BY; j++) {
                    sums[i * WIDE_BY + j] = coopMatMulAdd(x, weights[j], sums[i * WIDE_BY + j]);
                }
            }
        }
        barrier();
    }

    [[dont_unroll]] for (uint first = 0; first < tile.rows; first += SLAB) {
        [[unroll]] for (uint i = 0; i < HIGH_BY * WIDE_BY; i++) {
            uint token = top + i / WIDE_BY * M - first, quad = (side + i % WIDE_BY * N) / 4;
            if (token < SLAB) coopMatStore(sums[i], staged, token * SLAB_PITCH + quad, SLAB_PITCH, BY_ROWS);
        }
        barrier();
        const uint quads = (PARTS != 0 ? LINES : WIDTH) / 4;
        for (uint item = THREAD; item < min(SLAB, tile.rows - first) * quads; item += THREADS) {
            uint token = first + item / quads, at = item / quads * SLAB_PITCH + item % quads;
            if (PARTS != 0) {
                sums_of_part(GROUP).at[first * quads + item] = staged[at];
            } else {
                float factor = factor_of(tile, token);
                vec4 gate = GATE != 0 ? factor * uintBitsToFloat(staged[at + quads]) : vec4(0);
                finish(tile, token, strip * WIDTH + item % quads * 4, factor * uintBitsToFloat(staged[at]), gate);
            }
        }
        barrier();
    }
}
