// Products of many tokens on the matrix units, with KHR cooperative matrices.
//
// A workgroup takes `TOKENS` rows and as many lines as it has threads. For each chunk, every thread turns its line into
// f16 in shared memory, and then asks for the next chunk, which arrives while the subgroups multiply this one. It is
// bound by the matrix units and by the bandwidth of shared memory, about equally.

#include "common/matrices.glsl"
#include "products/product.glsl"
#include "products/halves.glsl"
#include "products/parts.glsl"
#include "common/workgroup.glsl"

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
// Each token's factor and row.
shared float factors[TOKENS];
shared uint rows[TOKENS];
shared bool has_overflowed;
uvec4 inputs[COPIES];
// The rows that the thread gathers those from.
uint sources[COPIES];
Sums sums[HIGH_BY * WIDE_BY];

#define SIDE (gl_SubgroupID % ACROSS * WIDE_BY * N)

// Subgroups take the tile's matrices by turns.
uint top_of(uint matrix) { return (matrix * DOWN + gl_SubgroupID / ACROSS) * M; }

void request(Tile tile, Line line, uint chunk) {
    fetch(0, line, chunk);
    FixedQuads together = FixedQuads(advance(prepared_chunk(tile.index, chunk), THREAD, 16));
    Address apart = advance(address_arg(INPUT + 1), 8 * chunk + THREAD % 8, 16);
    [[unroll]] for (uint i = 0; i < COPIES; i++) {
        inputs[i] = REPEATS == 0 ? together.at[i * THREADS] : FixedQuads(advance(apart, sources[i], 128 * CHUNKS)).at[0];
    }
}

void multiply_staged(uint k) {
    Right weights[WIDE_BY];
    [[unroll]] for (uint j = 0; j < WIDE_BY; j++) {
        coopMatLoad(weights[j], staged, (SIDE + j * N) * PITCH + k, PITCH, BY_COLUMNS);
    }
    [[unroll]] for (uint i = 0; i < HIGH_BY; i++) {
        Left x;
        coopMatLoad(x, staged, (LINES + top_of(i)) * PITCH + k, PITCH, BY_ROWS);
        [[unroll]] for (uint j = 0; j < WIDE_BY; j++) sums[i * WIDE_BY + j] = coopMatMulAdd(x, weights[j], sums[i * WIDE_BY + j]);
    }
}

void multiply(Tile tile, Line line, uvec2 chunks) {
    [[unroll]] for (uint i = 0; i < HIGH_BY * WIDE_BY; i++) sums[i] = Sums(0);
    if (chunks.x < chunks.y) request(tile, line, chunks.x);
    [[dont_unroll]] for (uint chunk = chunks.x; chunk < chunks.y; chunk++) {
        [[unroll]] for (uint i = 0; i < COPIES; i++) staged[(LINES + i * THREADS / 8 + THREAD / 8) * PITCH + THREAD % 8] = inputs[i];
        [[unroll]] for (uint i = 0; i < 8; i++) staged[THREAD * PITCH + i] = eight_weights(chunk, i);
        // A small tile is multiplied too soon to hide the wait, so it asks before the barrier, and without a branch.
        if (TOKENS <= 64) request(tile, line, min(chunk + 1, chunks.y - 1));
        barrier();
        if (TOKENS > 64 && chunk + 1 < chunks.y) request(tile, line, chunk + 1);
        // Two steps at a time let one's loads pass the other's products.
        [[dont_unroll]] for (uint k = 0; k < CHUNK / 8; k += K / 4) multiply_staged(k), multiply_staged(k + K / 8);
        barrier();
    }
}

// A line's sum for one token, in f32. It is some 40 times slower, and for weights that no trained model has.
float multiply_exactly(Tile tile, Line line, uvec2 chunks, uint token) {
    float sum = 0;
    [[dont_unroll]] for (uint chunk = chunks.x; chunk < chunks.y; chunk++) {
        fetch(0, line, chunk);
        FixedPairs x = FixedPairs(REPEATS == 0 ? advance(prepared_chunk(tile.index, chunk), token, 128)
                                               : advance(address_arg(INPUT + 1), prepared_row(tile, token) * CHUNKS + chunk, 128));
        [[unroll]] for (uint quad = 0; quad < CHUNK / 4; quad++) {
            Run run;
            if (!IS_FLOAT) run = run_of(0, chunk, quad / 4);
            vec4 own = widen(F16, x.at[quad]);
            sum += dot(values_of(0, run, quad / 4, quad % 4), FORM == FORM_F16_CROSSED ? own.xzyw : own);
        }
    }
    return sum;
}

// The sums of four lines, for a token of the slab.
vec4 results(uint token, uint quad) { return factors[token] * uintBitsToFloat(staged[token % SLAB * SLAB_PITCH + quad]); }

// Stores the slab's tokens. A thread keeps to four lines.
void leave(uint strip, uint first, uint end) {
    const uint quads = (PARTS != 0 ? LINES : WIDTH) / 4, step = THREADS / quads;
    uint quad = THREAD % quads, column = strip * WIDTH + 4 * quad;
    for (uint token = first + THREAD / quads; token < end; token += step) {
        vec4 values = results(token, quad);
        if (PARTS != 0) sums_of_part(GROUP).at[token * quads + quad] = floatBitsToUint(values);
        else finish(rows[token], column, values, GATE != 0 ? results(token, quads + quad) : vec4(0));
    }
}

void main() {
    if (GROUP >= GROUPS) return;
    uint strip;
    uvec2 chunks;
    Tile tile = find_work(strip, chunks);
    if (tile.rows == 0) return;
    Line line = find_line(tile, strip, WIDTH, THREAD);
    // Experts' tiles are soon done, so they ask early. Others are larger, and need every register until then.
    const bool asks_early = TILING == TILES_ROUTED;
    uint token = min(THREAD, tile.rows - 1), row = asks_early ? row_of(tile, token) : 0;
    float factor = asks_early ? factor_of(tile, token) : 0;
    [[unroll]] for (uint i = 0; REPEATS != 0 && i < COPIES; i++) {
        sources[i] = prepared_row(tile, min((i * THREADS + THREAD) / 8, tile.rows - 1));
    }
    share_levels();
    if (THREAD == 0) has_overflowed = false;
    multiply(tile, line, chunks);
    if (MAY_OVERFLOW && has_large_weight()) has_overflowed = true;
    if (THREAD < TOKENS) {
        factors[THREAD] = asks_early ? factor : factor_of(tile, min(THREAD, tile.rows - 1));
        rows[THREAD] = asks_early ? row : row_of(tile, min(THREAD, tile.rows - 1));
    }

    [[dont_unroll]] for (uint first = 0; first < tile.rows; first += SLAB) {
        [[unroll]] for (uint i = 0; i < HIGH_BY * WIDE_BY; i++) {
            uint token = top_of(i / WIDE_BY) - first, quad = (SIDE + i % WIDE_BY * N) / 4;
            if (token < SLAB) coopMatStore(sums[i], staged, token * SLAB_PITCH + quad, SLAB_PITCH, BY_ROWS);
        }
        barrier();
        if (MAY_OVERFLOW && has_overflowed) {
            [[dont_unroll]] for (uint token = first; token < min(first + SLAB, tile.rows); token++) {
                staged[token % SLAB * SLAB_PITCH + THREAD / 4][THREAD % 4] = floatBitsToUint(multiply_exactly(tile, line, chunks, token));
            }
            barrier();
        }
        leave(strip, first, min(first + SLAB, tile.rows));
        barrier();
    }
}
