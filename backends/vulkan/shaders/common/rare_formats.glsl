// The formats with scales of other kinds, or with codes that index a codebook. It is a part of `formats.glsl`.
//
// `rare_run` reads and decodes at once, so each format is one short function, at the price of waiting for its bytes.

// Where the address of the format's codebook is.
layout(constant_id = 33) const uint BOOK = 0;

// The word of a block that holds this bit of a field, shifted so that the bit comes first.
uint bits_at(Line line, uint field, uint bit) { return piece4(line, field + bit / 32 * 4) >> bit % 32; }

float half_at(Line line, uint offset) { return unpackHalf2x16(piece2(line, offset)).x; }
float stepped(float d, uint step, float unit) { return d * (unit * float(2 * step + 1)); }

// Each of 16 bits as a byte.
uvec4 spread(uint bits) { return (uvec4(bits) >> uvec4(0, 4, 8, 12) & 15) * 0x00204081 & 0x01010101; }

// The codebook's entries of 8 bytes, and of 4.
uvec4 entries(uvec2 indices) {
    FixedPairs book = FixedPairs(address_arg(BOOK));
    return uvec4(book.at[indices.x], book.at[indices.y]);
}

uvec4 entries(uvec4 indices) {
    FixedWords book = FixedWords(address_arg(BOOK));
    return uvec4(book.at[indices.x], book.at[indices.y], book.at[indices.z], book.at[indices.w]);
}

uvec2 two_bytes(uint bits) { return uvec2(bits, bits >> 8) & 255; }
uvec4 four_bytes(uint bits) { return uvec4(bits) >> uvec4(0, 8, 16, 24) & 255; }

// No magnitude is zero, so negating one carries nothing out of its byte.
uvec4 with_signs(uvec4 sizes, uint signs) { return (sizes ^ spread(signs) * 255) + spread(signs); }

// Two sets of seven signs, each with an eighth that makes their number even.
uint with_parity(uvec2 signs) {
    signs = signs & 127 | uvec2(bitCount(signs & 127) & 1) << 7;
    return signs.x | signs.y << 8;
}

// In eighths: each level from -1 to 1 and one more, or with bit 11 of its index one less.
uvec4 shifted_entries(uvec2 indices) {
    return less((entries(indices & 2047) & 0x1f1f1f1f) << 3 | 0x01010101, (indices.xxyy >> 11 & 1) * 0x02020202);
}

Run codebook_run(Line line, uint block, uint part) {
    uint pair = part / 2, second = part % 2;
    if (FORMAT == IQ1_M) {
        uvec2 words = uvec2(piece4(line, block + 48), piece4(line, block + 52));
        uvec2 tops = words >> 12 & 15 | words >> 24 & 0xf0;
        uint step = (part < 8 ? words.x : words.y) >> part / 4 % 2 * 16 + part % 4 * 3 & 7;
        uint high = bits_at(line, block + 32, 8 * part);
        uvec2 indices = two_bytes(bits_at(line, block, 16 * part)) | (uvec2(high, high >> 4) & 15) << 8;
        return Run(shifted_entries(indices), stepped(unpackHalf2x16(tops.x | tops.y << 8).x, step, 0.125), 0);
    }
    float d = half_at(line, block);
    if (FORMAT == IQ1_S) {
        uint high = bits_at(line, block + 34, 16 * pair);
        uvec2 tops = uvec2(high, high >> 3) >> 6 * second & 7 | high >> 12 & 8;
        uvec2 indices = two_bytes(bits_at(line, block + 2, 16 * part)) | tops << 8;
        return Run(shifted_entries(indices), stepped(d, high >> 12 & 7, 0.125), 0);
    }
    if (FORMAT == IQ2_XXS || FORMAT == IQ3_XXS) {
        bool is_2 = FORMAT == IQ2_XXS;
        uint rest = piece4(line, block + (is_2 ? 6 + 8 * pair : 66 + 4 * pair));
        uint low = piece4(line, block + 2 + (is_2 ? 8 * pair : 4 * part));
        uvec4 sizes = is_2 ? entries(two_bytes(low >> 16 * second)) : entries(four_bytes(low));
        uint signs = with_parity(uvec2(rest, rest >> 7) >> 14 * second);
        return Run(with_signs(sizes, signs), stepped(d, rest >> 28, is_2 ? 0.125 : 0.25), 0);
    }
    if (FORMAT == IQ2_XS) {
        uvec2 own = uvec2(piece4(line, block + 2 + 4 * part)) >> uvec2(0, 16);
        uint step = bits_at(line, block + 66, 4 * part) & 15;
        return Run(with_signs(entries(own & 511), with_parity(own >> 9)), stepped(d, step, 0.125), 0);
    }
    uint high = bits_at(line, block + 66, 4 * part);
    if (FORMAT == IQ2_S) {
        uvec4 sizes = entries(two_bytes(bits_at(line, block + 2, 16 * part)) | (uvec2(high, high >> 2) & 3) << 8);
        uint step = bits_at(line, block + 74, 4 * part) & 15;
        return Run(with_signs(sizes, bits_at(line, block + 34, 16 * part)), stepped(d, step, 0.125), 0);
    }
    uvec4 sizes = entries(four_bytes(piece4(line, block + 2 + 4 * part)) | (uvec4(high) >> uvec4(0, 1, 2, 3) & 1) << 8);
    uint step = piece4(line, block + 106) >> 4 * pair & 15;
    return Run(with_signs(sizes, bits_at(line, block + 74, 16 * part)), stepped(d, step, 1), 0);
}

// A byte is a fraction in base 3. Multiplying drops the digits before the wanted one, and then carries it out.
uvec4 ternary_digits(Line line, uint block, uint part) {
    uvec4 bytes = part < 15 ? piece16(line, block + (part < 10 ? part % 2 * 16 : 32)) : uvec4(piece4(line, block + 48));
    uint digit = part < 10 ? part / 2 : part - 10;
    uvec4 powers = part == 15 ? uvec4(1, 3, 9, 27) : uvec4(digit == 4 ? 81 : 0x1b090301 >> 8 * digit & 255);
    uvec4 even = ((bytes & 0x00ff00ff) * powers & 0x00ff00ff) * 3;
    uvec4 odd = ((bytes >> 8 & 0x00ff00ff) * powers & 0x00ff00ff) * 3;
    return even >> 8 & 0x00030003 | odd & 0x03000300;
}

// The 16 values of a row from `16 * index` on.
Run rare_run(Line line, uint index) {
    const uint parts = (FORMAT == NVFP4 || FORMAT == Q2_0 ? 64 : FORMAT == Q1_0 ? 128 : 256) / 16;
    const uvec4 ones = uvec4(0x01010101);
    uint block = index / parts * BLOCK_BYTES, part = index % parts;
    if (FORMAT == NVFP4) {
        uint scale = piece4(line, block) >> 8 * part & 255;
        uvec2 both = uvec2(piece4(line, block + 4 + 8 * part), piece4(line, block + 8 + 8 * part));
        uvec4 codes = fp4_levels(uvec4(both, both >> 4), 0);
        return Run(codes, scale == 0x7f ? 0 : 128 * unpackHalf2x16((scale & 0x7f) << 7).x, 0);
    }
    if (FORMAT == Q2_0) {
        uvec4 bytes = four_bytes(piece4(line, block + 2 + 4 * part));
        return Run(less((bytes | bytes << 6 | bytes << 12 | bytes << 18) & 0x03030303, ones), half_at(line, block), 0);
    }
    if (FORMAT == Q1_0) return Run(less(2 * spread(bits_at(line, block + 2, 16 * part)), ones), half_at(line, block), 0);
    if (FORMAT == TQ1_0) return Run(less(ternary_digits(line, block, part), ones), half_at(line, block + 52), 0);
    if (FORMAT == TQ2_0) {
        uvec4 codes = fields(piece16(line, block + part / 8 * 32 + part % 2 * 16), part / 2 % 4 * 2, 2);
        return Run(less(codes, ones), half_at(line, block + 64), 0);
    }
    return codebook_run(line, block, part);
}
