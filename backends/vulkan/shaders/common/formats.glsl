// The formats of weights. A thread fetches a chunk of 64 values of one row, and then takes it apart in runs of 16.
//
// A block is a list of pieces of 1, 2, 4 or 16 bytes. In a packed weight, each piece is followed by the same piece of the
// next 15 rows, so threads with neighbouring rows read neighbouring, aligned bytes. Only the addresses differ from the
// standard layout, and one decoder serves both. `src/packing.rs` lists the pieces, and `crates/quant` the fields.

layout(constant_id = 30) const uint FORMAT = 0;
layout(constant_id = 31) const uint PLACEMENT = 0;
// How many chunks a thread holds at once.
layout(constant_id = 32) const uint SLOTS = 1;
layout(constant_id = 34) const uint BLOCK_BYTES = 4;

const bool IS_FLOAT = FORMAT == F32 || FORMAT == F16 || FORMAT == BF16 || FORMAT == F8_E4M3;
const bool IS_K = FORMAT >= Q2_K && FORMAT <= Q6_K;
const bool IS_IQ4 = FORMAT == IQ4_NL || FORMAT == IQ4_XS;
const bool IS_RARE = FORMAT > Q6_K && !IS_IQ4 && FORMAT != MXFP4 && !IS_FLOAT;
const bool HAS_SCALE_PER_RUN = FORMAT == Q2_K || FORMAT == Q3_K || FORMAT == Q6_K || IS_RARE;
const bool HAS_MINIMUM = FORMAT == Q4_1 || FORMAT == Q5_1 || FORMAT == Q2_K || FORMAT == Q4_K || FORMAT == Q5_K;
const bool HAS_SIGNED_CODES = FORMAT == Q8_0 || IS_IQ4 || FORMAT == MXFP4 || IS_RARE;
const bool HAS_FIFTH_BITS = FORMAT == Q5_0 || FORMAT == Q5_1;
const bool HAS_ONLY_NIBBLES = FORMAT == Q4_0 || FORMAT == Q4_1 || FORMAT == Q4_K;
// The code that stands for zero.
const uint ZERO = FORMAT == Q4_0 ? 8 : FORMAT == Q5_0 ? 16 : FORMAT == Q3_K ? 4 : FORMAT == Q6_K ? 32 : 0;
// In a block of 32, where the codes start.
const uint CODES = (FORMAT == MXFP4 ? 1 : HAS_MINIMUM ? 4 : 2) + (HAS_FIFTH_BITS ? 4 : 0);

// A row of weights. If it is packed, `start` is its panel's.
struct Line {
    Address start;
    uint lane;
    uint depth;
    // Between loose floats.
    uint stride;
};

Line line_of(Address matrix, uint row, uint row_stride, uint depth, uint stride) {
    uint lane = PLACEMENT == WEIGHTS_PACKED ? row % PANEL : 0;
    return Line(advance(matrix, row - lane, row_stride), lane, depth, stride);
}

// The piece that starts this many bytes into the standard row.
uint piece1(Line line, uint offset) {
    return load_byte(advance(line.start, PLACEMENT == WEIGHTS_PACKED ? offset * PANEL + line.lane : offset, 1));
}

uint piece2(Line line, uint offset) {
    // Blocks of an odd size may start anywhere.
    if (BLOCK_BYTES % 2 == 1) return piece1(line, offset) | piece1(line, offset + 1) << 8;
    return uint(FixedShorts(line.start).at[PLACEMENT == WEIGHTS_PACKED ? offset * 8 + line.lane : offset / 2]);
}

uint piece4(Line line, uint offset) {
    if (PLACEMENT == WEIGHTS_PACKED) return FixedWords(line.start).at[offset * 4 + line.lane];
    return piece2(line, offset) | piece2(line, offset + 2) << 16;
}

uvec4 piece16(Line line, uint offset) {
    if (PLACEMENT == WEIGHTS_PACKED) return FixedQuads(line.start).at[offset + line.lane];
    if (PLACEMENT == WEIGHTS_ALIGNED) return FixedQuads(line.start).at[offset / 16];
    uvec4 words;
    for (uint i = 0; i < 4; i++) words[i] = piece4(line, offset + 4 * i);
    return words;
}

// The 16 bytes of floats from a column on. Past the row's end they are zeros.
uvec4 float_piece(Line line, uint column) {
    if (PLACEMENT != WEIGHTS_LOOSE) return column < line.depth ? piece16(line, column * BLOCK_BYTES) : uvec4(0);
    uvec4 words = uvec4(0);
    for (uint i = 0; i < 16 / BLOCK_BYTES && column + i < line.depth; i++) {
        Address address = advance(line.start, column + i, line.stride);
        uint bits = FORMAT == F32 ? FixedWords(address).at[0]
                  : FORMAT == F8_E4M3 ? load_byte(address) : uint(FixedShorts(address).at[0]);
        words[i * BLOCK_BYTES / 4] |= bits << (i * BLOCK_BYTES % 4 * 8);
    }
    return words;
}

// 16 quantized values, each `scale * (code - ZERO) + minimum`. The codes are signed bytes, in order.
struct Run {
    uvec4 codes;
    float scale;
    float minimum;
};

// A field of `bits` from each byte.
uvec4 fields(uvec4 words, uint shift, uint bits) { return words >> shift & (((1u << bits) - 1) * 0x01010101); }

const uvec4 IQ4_LEVELS = uvec4(0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535);

// SPIR-V cannot permute bytes, and choosing among registers takes three times as long as reading this.
shared uint shared_levels[16];

// All of a workgroup's threads call this before they take a chunk apart.
void share_levels() {
    if (!IS_IQ4) return;
    if (THREAD < 16) shared_levels[THREAD] = IQ4_LEVELS[THREAD / 4] >> THREAD % 4 * 8 & 255;
    barrier();
}

// Replaces each byte by the level that it names.
uvec4 iq4_levels(uvec4 codes) {
    uvec4 words = uvec4(0);
    [[unroll]] for (uint i = 0; i < 16; i++) words[i / 4] += shared_levels[codes[i / 4] >> i % 4 * 8 & 15] << i % 4 * 8;
    return words;
}

// Subtracts from each byte, with no borrow between them.
uvec4 less(uvec4 bytes, uvec4 amounts) { return (bytes ^ 0x80808080) - amounts ^ 0x80808080; }

// Twice the 4-bit floats in one half of each byte. Their sizes are 0, 1, 2, 3, 4, 6, 8 and 12, which fit in the codes'
// places, so eight are found at once.
uvec4 fp4_levels(uvec4 words, uint shift) {
    uvec4 over_four = words & (words >> 2 & 0x11111111) * 3, negative = (words >> 3 & 0x11111111) * 15;
    uvec4 sizes = (words & 0x77777777) + over_four + (over_four & over_four << 1 & 0x22222222);
    return less(fields(sizes & ~negative, shift, 4), fields(sizes & negative, shift, 4));
}

#include "common/rare_formats.glsl"

// Registers, once loops are unrolled. A quantized chunk has its low bits from 0, its high bits from 4, and its scales.
uvec4 fetched[SLOTS][16];
const uint HIGH = 4, SCALES = 6;

void fetch_two(uint slot, uint to, Line line, uint offset) {
    fetched[slot][to] = piece16(line, offset);
    fetched[slot][to + 1] = piece16(line, offset + 16);
}

void fetch_k(uint slot, Line line, uint chunk) {
    uint block = chunk / 4 * BLOCK_BYTES, quarter = chunk % 4, side = quarter / 2;
    if (FORMAT == Q2_K) {
        fetch_two(slot, 0, line, block + 16 + 32 * side);
        fetched[slot][SCALES] = uvec4(piece4(line, block + 80), piece4(line, block + 4 * quarter), 0, 0);
    } else if (FORMAT == Q3_K) {
        fetch_two(slot, 0, line, block + 32 + 32 * side);
        fetch_two(slot, HIGH, line, block);
        uint low = piece4(line, block + 96 + 4 * (quarter % 2));
        fetched[slot][SCALES] = uvec4(piece2(line, block + 108), low, piece4(line, block + 104), 0);
    } else if (FORMAT == Q6_K) {
        fetch_two(slot, 0, line, block + 64 * side);
        fetch_two(slot, 2, line, block + 64 * side + 32);
        fetch_two(slot, HIGH, line, block + 128 + 32 * side);
        fetched[slot][SCALES] = uvec4(piece2(line, block + 208), piece4(line, block + 192 + 4 * quarter), 0, 0);
    } else {
        fetch_two(slot, 0, line, block + (FORMAT == Q5_K ? 48 : 16) + 32 * quarter);
        if (FORMAT == Q5_K) fetch_two(slot, HIGH, line, block + 16);
        fetched[slot][SCALES] = piece16(line, block);
    }
}

// Starts to read a chunk. Where a row ends halfway through one, its end comes again.
void fetch(uint slot, Line line, uint chunk) {
    if (IS_FLOAT) {
        const uint pieces = CHUNK * BLOCK_BYTES / 16;
        [[unroll]] for (uint i = 0; i < pieces; i++) {
            fetched[slot][i] = float_piece(line, chunk * CHUNK + i * (CHUNK / pieces));
        }
    } else if (IS_K) {
        fetch_k(slot, line, chunk);
    } else if (FORMAT == IQ4_XS) {
        uint block = chunk / 4 * BLOCK_BYTES;
        [[unroll]] for (uint i = 0; i < 2; i++) fetched[slot][2 * i] = piece16(line, block + 8 + 32 * (chunk % 4) + 16 * i);
        fetched[slot][SCALES].xy = uvec2(piece4(line, block), piece4(line, block + 4));
    } else if (IS_RARE) {
        [[unroll]] for (uint i = 0; i < 4; i++) {
            Run run = rare_run(line, min(4 * chunk + i, line.depth / 16 - 1));
            fetched[slot][i] = run.codes;
            fetched[slot][SCALES][i] = floatBitsToUint(run.scale);
        }
    } else {
        [[unroll]] for (uint i = 0; i < 2; i++) {
            uint block = min(2 * chunk + i, line.depth / 32 - 1) * BLOCK_BYTES;
            fetched[slot][2 * i] = piece16(line, block + CODES);
            if (FORMAT == Q8_0) fetched[slot][2 * i + 1] = piece16(line, block + CODES + 16);
            if (HAS_FIFTH_BITS) fetched[slot][HIGH + i].x = piece4(line, block + CODES - 4);
            fetched[slot][SCALES + i].x = CODES == 1 ? piece1(line, block) : HAS_MINIMUM ? piece4(line, block) : piece2(line, block);
        }
    }
}

// The words that hold the low four bits of a run's codes, and where in each byte those start.
uvec4 nibbles_of(uint slot, uint run, out uint shift) {
    shift = 4 * (IS_K ? run / 2 : run % 2);
    return fetched[slot][IS_K ? run % 2 : run / 2 * 2];
}

uvec4 low_codes(uint slot, uint run) {
    uint shift;
    uvec4 words = nibbles_of(slot, run, shift);
    return fields(words, shift, 4);
}

Run run_of_k(uint slot, uint chunk, uint run) {
    uint quarter = chunk % 4, group = 2 * quarter + run / 2;
    uvec4 low = fetched[slot][FORMAT == Q6_K ? run : run % 2], high = fetched[slot][HIGH + run % 2];
    uvec4 scales = fetched[slot][SCALES];
    vec2 d = unpackHalf2x16(scales.x);
    uint own = scales.y >> 8 * run;
    if (FORMAT == Q2_K) return Run(fields(low, group % 4 * 2, 2), d.x * float(own & 15), -d.y * float(own >> 4 & 15));
    if (FORMAT == Q3_K) {
        uint scale = own >> quarter / 2 * 4 & 15 | (scales.z >> 8 * run + 2 * quarter & 3) << 4;
        return Run(fields(low, group % 4 * 2, 2) | fields(high, group, 1) << 2, d.x * float(int(scale) - 32), 0);
    }
    if (FORMAT == Q6_K) {
        uvec4 codes = fields(low, quarter % 2 * 4, 4) | fields(high, group % 4 * 2, 2) << 4;
        return Run(codes, d.x * float(bitfieldExtract(int(own), 0, 8)), 0);
    }
    // The scales and the minima of four groups at once, a byte each.
    uvec2 late = scales.yz >> 2 & 0x30303030 | uvec2(scales.w, scales.w >> 4) & 0x0f0f0f0f;
    vec2 both = d * vec2((quarter < 2 ? scales.yz : late) >> group % 4 * 8 & 63);
    return Run(low_codes(slot, run) | (FORMAT == Q5_K ? fields(high, group, 1) << 4 : uvec4(0)), both.x, -both.y);
}

Run run_of(uint slot, uint chunk, uint run) {
    if (IS_K) return run_of_k(slot, chunk, run);
    if (IS_RARE) return Run(fetched[slot][run], uintBitsToFloat(fetched[slot][SCALES][run]), 0);
    uint block = run / 2;
    if (FORMAT == MXFP4) {
        uint exponent = fetched[slot][SCALES + block].x, scale = exponent < 2 ? 0x00200000 << exponent : exponent - 1 << 23;
        return Run(fp4_levels(fetched[slot][2 * block], run % 2 * 4), uintBitsToFloat(scale), 0);
    }
    uvec4 codes = FORMAT == Q8_0 ? fetched[slot][run] : low_codes(slot, run);
    if (IS_IQ4) codes = iq4_levels(codes);
    if (FORMAT == IQ4_XS) {
        uvec2 head = fetched[slot][SCALES].xy;
        uint group = 2 * (chunk % 4) + block, scale = head.y >> 4 * group & 15 | head.x >> 12 + 2 * group & 0x30;
        return Run(codes, unpackHalf2x16(head.x).x * float(int(scale) - 32), 0);
    }
    if (HAS_FIFTH_BITS) {
        // The product spreads four bits over four bytes.
        uvec4 nibbles = uvec4(fetched[slot][HIGH + block].x) >> uvec4(0, 4, 8, 12) + run % 2 * 16 & 15;
        codes |= nibbles * 0x02040810 & 0x10101010;
    }
    vec2 d = unpackHalf2x16(fetched[slot][SCALES + block].x);
    return Run(codes, d.x, HAS_MINIMUM ? d.y : 0);
}

// The values `4 * quad..` of a run, which for floats need not have been made.
vec4 values_of(uint slot, Run own, uint run, uint quad) {
    if (FORMAT == F32) return uintBitsToFloat(fetched[slot][4 * run + quad]);
    if (FORMAT == F8_E4M3) return from_e4m3(fetched[slot][run][quad]);
    if (IS_FLOAT) {
        uvec4 piece = fetched[slot][2 * run + quad / 2];
        return widen(FORMAT, quad % 2 == 0 ? piece.xy : piece.zw);
    }
    ivec4 codes = ivec4(own.codes[quad]) << ivec4(24, 16, 8, 0) >> 24;
    vec4 scaled = own.scale * vec4(codes - int(ZERO));
    return HAS_MINIMUM ? scaled + own.minimum : scaled;
}
