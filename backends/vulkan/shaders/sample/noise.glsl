// The noise of `sampling/noise.rs` in the base crate. A number of 64 bits is a pair of words, the low one first.

uvec2 times(uvec2 a, uvec2 b) {
    uint high, low;
    umulExtended(a.x, b.x, high, low);
    return uvec2(low, high + a.x * b.y + a.y * b.x);
}

uvec2 folded(uvec2 bits, uint shift) { return bits ^ uvec2(bits.x >> shift | bits.y << 32 - shift, bits.y >> shift); }

uvec2 split_mix(uvec2 seed, uint index) {
    uint carry;
    uvec2 bits = times(uvec2(index + 1, 0), uvec2(0x7F4A7C15, 0x9E3779B9));
    bits.x = uaddCarry(bits.x, seed.x, carry);
    bits.y += seed.y + carry;
    bits = times(folded(bits, 30), uvec2(0x1CE4E5B9, 0xBF58476D));
    return folded(times(folded(bits, 27), uvec2(0x133111EB, 0x94D049BB)), 31);
}

// Short waits decide, and `log` is inexact near 1, so they come from a series in the distance to 1.
float wait_of(uvec2 bits) {
    bool is_short = bits.y >= 0xF0000000;
    uvec2 near = is_short ? ~bits : bits;
    float x = (float(near.y) + float(near.x >> 11 | 1) / 2097152.0) / 4294967296.0;
    return is_short ? x * (1 + x * (1 / 2.0 + x * (1 / 3.0 + x * (1 / 4.0 + x * (1 / 5.0 + x / 6))))) : -log(x);
}

struct BlockNoise {
    uvec2 key;
    float shortest_wait;
};

BlockNoise block_noise(uvec2 row_key, uint block) {
    uvec2 key = split_mix(row_key, block);
    return BlockNoise(key, wait_of(key) / BLOCK);
}

float largest_noise(BlockNoise noise) { return -log(noise.shortest_wait); }

float noise_at(BlockNoise noise, uint place) {
    return -log(noise.shortest_wait + (place == noise.key.x % BLOCK ? 0 : wait_of(split_mix(noise.key, place))));
}
