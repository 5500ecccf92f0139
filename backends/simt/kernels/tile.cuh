// Packed weights. Packing only moves bits, so it keeps the size and can be undone.
//
// A matrix is cut into panels of 16 rows, and a panel into tiles of 64 or 256 columns that follow one another. A tile
// holds the low plane of each chunk of 64 columns, then each chunk's high plane, then the rows' heads.
//
// Within a chunk, each lane of a warp has words of its own, holding just what `mma` wants of it for four steps. The
// order of a dot product's terms is free, so lane (g, t) gets the columns 16t to 16t + 15 of rows g and g + 8. It then
// needs one scale for each row. Its 16 pairs are numbered 4 · step + register, and a pair's two codes lie 16 bits
// apart, so one mask frees both.
#pragma once

#include "formats.cuh"

// A `Tile::line` for each of a lane's two rows.
struct Lines {
    u32 at[2];
};

template <class F> struct Tile {
    static constexpr u32 COLUMNS = F::LENGTH > CHUNK ? F::LENGTH : CHUNK;
    static constexpr u32 CHUNKS = COLUMNS / CHUNK, BLOCKS = COLUMNS / F::LENGTH;
    static constexpr u32 BYTES = PANEL * BLOCKS * F::BYTES;
    static constexpr u32 LOW = F::Low::BITS, HIGH = F::High::BITS;
    // The chunks in a stage of a ring: 1 to 3.5 kB. The host follows the same rule.
    static constexpr u32 SPAN = LOW == 16 ? 1 : LOW == 8 ? 2 : 4;

    static constexpr u32 HIGH_AT = 128 * LOW * CHUNKS, HEADS_AT = 128 * (LOW + HIGH) * CHUNKS;

    // Where a lane's word of a plane lies. It has as many words in a chunk as the plane has bits.
    template <u32 BITS> static DEVICE u32 word_at(u32 chunk, u32 lane, u32 word) {
        return 128 * BITS * chunk + word / 4 * 512 + lane * 4 * least(BITS, 4u) + word % 4 * 4;
    }

    static DEVICE u32 head_at(u32 row, u32 block) { return HEADS_AT + (row * BLOCKS + block) * F::HEAD; }

    template <u32 BITS> static DEVICE u32 plane_bits(const u8 *plane, u32 row, u32 column) {
        const u32 pair = column % 16 / 2 * 2 + row / 8, lane = row % 8 * 4 + column / 16 % 4;
        const u32 word = field<u32>(plane, word_at<BITS>(column / CHUNK, lane, pair * BITS / 16));
        return word >> (pair * BITS % 16 + column % 2 * 16) & ((1 << BITS) - 1);
    }

    static DEVICE u32 code(const u8 *tile, u32 row, u32 column) {
        u32 bits = 0;
        if constexpr (LOW > 0) bits = plane_bits<LOW>(tile, row, column);
        if constexpr (HIGH > 0) bits |= plane_bits<HIGH>(tile + HIGH_AT, row, column) << LOW;
        return bits;
    }

    template <u32 BITS> static DEVICE void load_words(u32 (&words)[BITS], const u8 *plane, u32 chunk) {
        if constexpr (BITS == 1) {
            words[0] = field<u32>(plane, word_at<BITS>(chunk, lane(), 0));
        } else if constexpr (BITS == 2) {
            const uint2 two = field<uint2>(plane, word_at<BITS>(chunk, lane(), 0));
            words[0] = two.x, words[1] = two.y;
        } else {
            EACH(part, BITS / 4) {
                const uint4 four = field<uint4>(plane, word_at<BITS>(chunk, lane(), 4 * part));
                words[4 * part] = four.x, words[4 * part + 1] = four.y;
                words[4 * part + 2] = four.z, words[4 * part + 3] = four.w;
            }
        }
    }

    // The bits of the f16 `2^(10 - shift) + value`, twice. Its mantissa counts whole numbers from bit `shift` up.
    static DEVICE constexpr u32 magic(u32 shift, u32 value) { return 0x10001 * ((25 - shift) << 10 | value << shift); }

    // One chunk's words for this lane, from a run of tiles in shared memory.
    struct Words {
        u32 low[LOW ? LOW : 1], high[HIGH ? HIGH : 1];
        Sixteen found[2];

        DEVICE Words(const u8 *tiles, u32 chunk) {
            const u8 *tile = tiles + chunk / CHUNKS * BYTES;
            if constexpr (F::CODES == Codes::Found)
                EACH(half, 2)
                    found[half] = F::sixteen(tile + head_at(lane() / 4 + 8 * half, 0), chunk % CHUNKS * 4 + lane() % 4);
            if constexpr (LOW > 0) load_words(low, tile, chunk % CHUNKS);
            if constexpr (HIGH > 0) load_words(high, tile + HIGH_AT, chunk % CHUNKS);
        }

        // A pair of codes, made unsigned, from bit `shift` of each half of `base` up. Small floats keep their signs.
        DEVICE u32 codes(u32 pair, u32 shift, u32 base) const {
            if constexpr (F::CODES == Codes::Found)
                return __byte_perm(found[pair % 2].at[pair / 4], base, pair / 2 % 2 ? 0x7352 : 0x7150);
            const u32 word = low[pair * LOW / 16], at = pair * LOW % 16;
            if constexpr (F::CODES == Codes::E2M1) {
                const u32 bytes = pair % 2 ? mask_and_flip(word, 0x80808080, word >> 3 & 0x0e0e0e0e) : from_e2m1(word);
                return __byte_perm(bytes, 0, pair / 2 % 2 ? 0x3414 : 0x2404);
            }
            if constexpr (F::CODES == Codes::Table) {
                const u32 both = __byte_perm(F::levels(word), F::levels(word >> 16), 0x0400 + 0x0101 * (pair % 4));
                return mask_and_flip(both, 0x00ff00ff, base);
            }
            const u32 sign = F::CODES == Codes::Signed ? 0x10001 * F::BIAS : 0;
            const u32 bits = mask_and_flip(word >> (at - shift), 0x10001 * ((1 << LOW) - 1) << shift, base | sign);
            if constexpr (HIGH == 0) return bits;
            const u32 from = pair * HIGH % 16, to = LOW + shift, own = high[pair * HIGH / 16];
            return mask_and_flip(from > to ? own >> (from - to) : own << (to - from), 0x10001 * ((1 << HIGH) - 1) << to,
                                 bits);
        }

        DEVICE u32 floats(u32 pair) const {
            if constexpr (F::CODES == Codes::E4M3) return from_e4m3(low[pair / 2] >> pair % 2 * 8);
            return F::CODES == Codes::F16 ? low[pair]
                                          : to_pair(widen(low[pair], TYPE_BF16), widen(low[pair] >> 16, TYPE_BF16));
        }
    };

    // Where a mantissa has room, a code stays where it is in its byte, which saves a shift.
    static DEVICE constexpr u32 shift_of(u32 pair) {
        return F::CODES != Codes::Table && pair * LOW % 8 + LOW + HIGH <= 10 ? pair * LOW % 8 : 0;
    }

    // The pair of f16 (scale, offset) of 16 columns of a row, with which a value is scale · (code - BIAS) + offset.
    static DEVICE u32 line(const u8 *tiles, u32 row, u32 chunk, u32 part) {
        const u8 *head = tiles + chunk / CHUNKS * BYTES + head_at(row, 16 * part / F::LENGTH);
        if constexpr (F::HAS_OWN_SCALE) {
            return to_f16(F::scale(head, (chunk % CHUNKS * 4 + part) % (F::LENGTH / 16)));
        } else {
            const Scales scales = F::scales(head, chunk % CHUNKS, part);
            const u32 d = F::MINIMUM < 0 ? scales.d ^ 0x80000000 : scales.d;
            if constexpr (F::LENGTH < 256) return d;
            return multiply_pairs(d, subtract_pairs(scales.factors | magic(0, 0), magic(0, 0) | F::SCALE_BIAS));
        }
    }

    static DEVICE Lines lines_of(const u8 *tiles, u32 chunk) {
        Lines lines{};
        if constexpr (F::HEAD > 0)
            EACH(half, 2) lines.at[half] = line(tiles, lane() / 4 + 8 * half, chunk, lane() % 4);
        return lines;
    }

    static DEVICE void unpack(u32 (&a)[4][4], const u8 *tiles, u32 chunk) {
        unpack(a, Words(tiles, chunk), lines_of(tiles, chunk));
    }

    // One chunk's weights as the `a` of four steps of `mma`. A code becomes an f16 by being laid into the mantissa of
    // a constant, which is then taken off.
    static DEVICE void unpack(u32 (&a)[4][4], const Words &words, const Lines &lines) {
        if constexpr (F::HEAD == 0) {
            EACH(pair, 16) a[pair / 4][pair % 4] = words.floats(pair);
        } else {
            EACH(pair, 16) {
                const u32 shift = shift_of(pair), own = lines.at[pair % 2];
                const u32 bits = words.codes(pair, shift, magic(shift, 0));
                const u32 code = F::CODES == Codes::E2M1 ? multiply_pairs(bits, 0x78007800)
                                                         : subtract_pairs(bits, magic(shift, F::BIAS));
                a[pair / 4][pair % 4] = F::MINIMUM ? multiply_add_pairs(code, first_twice(own), second_twice(own))
                                                   : multiply_pairs(code, first_twice(own));
            }
        }
    }

    // Where one d serves a whole tile's row, its exponent can wait for the sums. A code's bits, read as a subnormal
    // f16, then need one instruction instead of two.
    struct Normalised {
        u32 pairs[2];
        // What the sums of each of this lane's rows are to be multiplied by.
        f32 rest[2];

        DEVICE explicit Normalised(const u8 *tile) {
            // d becomes as large as leaves room for any scale. The second of a line's factors counts in 2^-10.
            constexpr f32 TOP = 32768 >> F::SCALE_BITS;
            EACH(half, 2) {
                const u32 both = F::scales(tile + head_at(lane() / 4 + 8 * half, 0), 0, 0).d;
                const f32 d = from_f16(both), offset = F::MINIMUM ? from_f16(both >> 16) : F::BIAS * d;
                const f32 size = F::MINIMUM ? fmaxf(fabsf(d), fabsf(offset) * 0x1p-14f) : fabsf(d);
                const u32 power = greatest(__float_as_uint(size) & 0x7f800000, 0x20000000u);
                const f32 up = __uint_as_float(0x7f000000 - power);
                pairs[half] = to_pair(d * (up * TOP), offset * (up * (-1024 * TOP * unit(half))));
                rest[half] = __uint_as_float(power) * (1 / (TOP * unit(half)));
            }
        }

        DEVICE void unpack(u32 (&a)[4][4], const u8 *tile, u32 chunk) const {
            constexpr u32 ZEROS = 0x3c006400, BIASES = F::MINIMUM ? 0 : 0x10001 * F::SCALE_BIAS;
            const Words words(tile, chunk);
            u32 lines[2];
            EACH(half, 2) {
                const u32 factors = F::scales(tile + head_at(lane() / 4 + 8 * half, 0), chunk, lane() % 4).factors;
                const u32 both = F::MINIMUM ? factors | ZEROS : factors * 0x10001 + ZEROS;
                lines[half] = multiply_pairs(pairs[half], subtract_pairs(both, ZEROS | BIASES));
            }
            EACH(pair, 16) {
                const u32 own = lines[pair % 2], codes = words.codes(pair, shift_of(pair % 2), 0);
                a[pair / 4][pair % 4] = multiply_add_pairs(codes, first_twice(own), second_twice(own));
            }
        }
    };

    // The same with no arithmetic: each code's bits are a subnormal f16, worth `unit(half)` times the code.
    static DEVICE void unpack_codes(u32 (&a)[4][4], const u8 *tiles, u32 chunk) {
        const Words words(tiles, chunk);
        EACH(pair, 16) {
            if constexpr (F::HEAD == 0)
                a[pair / 4][pair % 4] = words.floats(pair);
            else
                a[pair / 4][pair % 4] = words.codes(pair, shift_of(pair % 2), 0);
        }
    }

    static DEVICE constexpr f32 unit(u32 half) {
        return F::CODES == Codes::E2M1 ? 0x1p-15f : f32(1 << shift_of(half)) / (1 << 24);
    }
};

// A warp's own queue of weights in shared memory. No other warp touches it, so it needs no barrier of the block's.
// On Hopper, weights are the first to leave the cache, where they would push out activations and code.
struct Ring {
    static constexpr u32 MOST_STAGES = 8;
    u8 *memory;
    u32 stage_bytes, stages, front = 0;
#ifdef HOPPER_PATH
    Barrier *barriers;
    // Refilling every stage for the first time also flips it.
    u32 parity = 1;
#endif

    DEVICE Ring(u8 *all, const RingShape &shape, u32 warp) : stage_bytes(shape.span * shape.chunk_bytes) {
        stages = shape.stages;
        memory = all + RING_HEAD_BYTES + warp * stages * stage_bytes;
#ifdef HOPPER_PATH
        barriers = reinterpret_cast<Barrier *>(all) + warp * MOST_STAGES;
        if (lane() < stages) barriers[lane()].initialise(1);
#endif
    }

    DEVICE const u8 *tiles() const { return memory + front * stage_bytes; }

#ifdef HOPPER_PATH
    DEVICE void wait() const { barriers[front].wait(parity); }
    DEVICE void commit() const {}

    // Once nothing is on its way, frees the memory for other uses.
    static DEVICE void close(u8 *all, u32 stages) {
        __syncwarp();
        if (lane() < stages) reinterpret_cast<Barrier *>(all)[threadIdx.x / LANES * MOST_STAGES + lane()].invalidate();
    }

    // Starts to copy new weights over the front stage, which becomes the last. The warp has its values in registers
    // by now, and only writes would need a fence before the copy engine follows them.
    DEVICE void refill(u64 from, u32 bytes) {
        __syncwarp();
        if (is_elected()) barriers[front].arrive_with_copy(memory + front * stage_bytes, from, bytes, true);
        if (++front == stages) front = 0, parity ^= 1;
    }
#else
    DEVICE void wait() const { wait_for_copies(stages - 1), __syncwarp(); }
    DEVICE void commit() const { commit_copies(); }
    static DEVICE void close(u8 *, u32) {}

    DEVICE void refill(u64 from, u32 bytes) {
        constexpr u32 STRIDE = 16 * LANES, MOST = 7;
        u8 *to = memory + front * stage_bytes + 16 * lane();
        from += 16 * lane();
        __syncwarp();
        EACH(part, MOST) {
            if (16 * lane() + part * STRIDE < bytes) start_copy(to + part * STRIDE, from + part * STRIDE);
        }
        front = front + 1 == stages ? 0 : front + 1;
    }
#endif
};
