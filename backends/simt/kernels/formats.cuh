// The weight formats. `tensorite-quant` documents each one; the layouts are ggml's.
//
// A block is a head and one or two planes of bits. The planes hold a code for each value, and the head holds what a
// run of 16 or more codes is scaled by: value = (d · scale) · (code - BIAS) ± dmin · min. That description is all that
// packing, gathering and the products know of a format. A format that does not fit it says how to find its scale, or
// keeps its whole block as the head and says how to find 16 codes: see `found.cuh`.
#pragma once

#include "layout.cuh"

// BITS of each code, from byte AT on. In each RUN bytes, the lowest fields belong to consecutive codes, then the next.
template <u32 AT, u32 BITS_, u32 RUN> struct Plane {
    static constexpr u32 BITS = BITS_;

    static DEVICE u32 position(u32 index) {
        if constexpr (BITS == 0 || BITS >= 8)
            return 8 * AT + BITS * index;
        else
            return 8 * (AT + index / (RUN * 8 / BITS) * RUN + index % RUN) + index / RUN % (8 / BITS) * BITS;
    }

    static DEVICE u32 read(const u8 *block, u32 index) {
        if constexpr (BITS == 0)
            return 0;
        else if constexpr (BITS == 16)
            return *reinterpret_cast<const u16 *>(block);
        else
            return block[position(index) / 8] >> position(index) % 8 & ((1 << BITS) - 1);
    }

    // Into a block that began as zeros.
    static DEVICE void write(u8 *block, u32 index, u32 bits) {
        if constexpr (BITS == 16)
            block[0] = bits, block[1] = bits >> 8;
        else if constexpr (BITS > 0)
            block[position(index) / 8] |= (bits & ((1 << BITS) - 1)) << position(index) % 8;
    }
};

struct Scales {
    // The pair of f16 (d, dmin).
    u32 d;
    // The integers scale + SCALE_BIAS and min, 16 bits apart.
    u32 factors;
};

enum class Codes { Unsigned, Signed, Table, Found, E2M1, F16, BF16, E4M3 };

template <class T> DEVICE T field(const u8 *head, u32 at) { return *reinterpret_cast<const T *>(head + at); }

struct Format {
    using High = Plane<0, 0, 1>;
    static constexpr Codes CODES = Codes::Unsigned;
    // The head starts here, and wraps around the end of the block.
    static constexpr u32 HEAD_AT = 0;
    static constexpr u32 BIAS = 0, SCALE_BIAS = 0;
    // The values that share a scale.
    static constexpr u32 RUN = 32;
    // The sign with which the minimum counts.
    static constexpr i32 MINIMUM = 0;
    // Whether it has `f32 scale(head, part)`, for the values from 16 · part on, in the place of `scales`.
    static constexpr bool HAS_OWN_SCALE = false;
};

template <u32 BYTES_, u32 HEAD_> struct Block32 : Format {
    static constexpr u32 LENGTH = 32, BYTES = BYTES_, HEAD = HEAD_;

    static DEVICE Scales scales(const u8 *head, u32, u32) {
        return {HEAD == 4 ? field<u32>(head, 0) : field<u16>(head, 0), 0};
    }
};

struct Q4_0 : Block32<18, 2> {
    using Low = Plane<2, 4, 16>;
    static constexpr u32 BIAS = 8;
};

struct Q4_1 : Block32<20, 4> {
    using Low = Plane<4, 4, 16>;
    static constexpr i32 MINIMUM = 1;
};

struct Q5_0 : Block32<22, 2> {
    using High = Plane<2, 1, 1>;
    using Low = Plane<6, 4, 16>;
    static constexpr u32 BIAS = 16;
};

struct Q5_1 : Block32<24, 4> {
    using High = Plane<4, 1, 1>;
    using Low = Plane<8, 4, 16>;
    static constexpr i32 MINIMUM = 1;
};

struct Q8_0 : Block32<34, 2> {
    using Low = Plane<2, 8, 32>;
    static constexpr Codes CODES = Codes::Signed;
    static constexpr u32 BIAS = 128;
};

// The levels of the four codes in the low half, one in each byte, from a table of 16 bytes.
DEVICE u32 choose_levels(u32 codes, u32 a, u32 b, u32 c, u32 d) {
    const u32 low = __byte_perm(a, b, codes & 0x7777), high = __byte_perm(c, d, codes & 0x7777);
    return __byte_perm(low, high, 0x3210 | (codes >> 1 & 0x4444));
}

struct IQ4_NL : Block32<18, 2> {
    using Low = Plane<2, 4, 16>;
    static constexpr Codes CODES = Codes::Table;
    static constexpr u32 BIAS = 128;

    // Plus BIAS.
    static DEVICE u32 levels(u32 codes) { return choose_levels(codes, 0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5); }
};

struct Q2_0 : Block32<18, 2> {
    using Low = Plane<2, 2, 1>;
    static constexpr u32 LENGTH = 64, BIAS = 1;
};

// A pair of f16 from the low bytes of both halves.
DEVICE u32 from_e4m3(u32 bytes) {
    const u32 sizes = bytes & 0x007f007f, not_numbers = (sizes + 0x00010001) & 0x00800080;
    return multiply_pairs((sizes | not_numbers) << 7 | (bytes & 0x00800080) << 8, 0x5c005c00);
}

// Four 4-bit floats from the low halves of bytes, each as the high byte of an f16 that is 2^14 times smaller.
DEVICE u32 from_e2m1(u32 bytes) { return mask_and_flip(bytes << 4, 0x80808080, bytes << 1 & 0x0e0e0e0e); }

// The levels are twice those of a 4-bit float, so the scales are halved.
struct Fp4 : Format {
    static constexpr Codes CODES = Codes::E2M1;
    static constexpr bool HAS_OWN_SCALE = true;
};

struct MXFP4 : Fp4 {
    using Low = Plane<1, 4, 16>;
    static constexpr u32 LENGTH = 32, BYTES = 17, HEAD = 1;

    static DEVICE f32 scale(const u8 *head, u32) {
        return __uint_as_float(*head < 2 ? 0x00200000 << *head : (*head - 1) << 23);
    }
};

struct NVFP4 : Fp4 {
    using Low = Plane<4, 4, 8>;
    static constexpr u32 LENGTH = 64, BYTES = 36, HEAD = 4, RUN = 16;

    // The top bit is no sign. With it, the greatest byte is a number, and without it zero.
    static DEVICE f32 scale(const u8 *head, u32 part) {
        return head[part] == 0x7f ? 0.0f : 128.0f * from_f16((head[part] & 0x7f) << 7);
    }
};

// In these, `scales` is asked for the 16 values from 64 · chunk + 16 · part on. No scale is larger than 2^SCALE_BITS.
template <u32 BYTES_, u32 HEAD_> struct Block256 : Format {
    static constexpr u32 LENGTH = 256, BYTES = BYTES_, HEAD = HEAD_;
};

struct Q2_K : Block256<84, 20> {
    using Low = Plane<16, 2, 32>;
    static constexpr u32 HEAD_AT = 80, RUN = 16, SCALE_BITS = 4;
    static constexpr i32 MINIMUM = -1;

    static DEVICE Scales scales(const u8 *head, u32 chunk, u32 part) {
        return {field<u32>(head, 0), head[4 + 4 * chunk + part] * 0x1001u & 0x000f000f};
    }
};

struct Q3_K : Block256<110, 14> {
    using High = Plane<0, 1, 32>;
    using Low = Plane<32, 2, 32>;
    static constexpr u32 HEAD_AT = 96, RUN = 16, BIAS = 4, SCALE_BIAS = 32, SCALE_BITS = 5;

    static DEVICE Scales scales(const u8 *head, u32 chunk, u32 part) {
        const u32 low = head[chunk % 2 * 4 + part] >> chunk / 2 * 4 & 15, high = head[8 + part] >> 2 * chunk & 3;
        return {field<u16>(head, 12), high << 4 | low};
    }
};

template <u32 BYTES> struct SixBitScales : Block256<BYTES, 16> {
    static constexpr u32 SCALE_BITS = 6;
    static constexpr i32 MINIMUM = -1;

    // It puts four groups' fields together at once, and then picks one.
    static DEVICE Scales scales(const u8 *head, u32 chunk, u32 part) {
        const uint4 words = field<uint4>(head, 0);
        const u32 scales = chunk < 2 ? words.y : (words.y >> 2 & 0x30303030) | (words.w & 0x0f0f0f0f);
        const u32 mins = chunk < 2 ? words.z : (words.z >> 2 & 0x30303030) | (words.w >> 4 & 0x0f0f0f0f);
        return {words.x, __byte_perm(scales, mins, 0x0400 + 0x0101 * (chunk % 2 * 2 + part / 2)) & 0x003f003f};
    }
};

struct Q4_K : SixBitScales<144> {
    using Low = Plane<16, 4, 32>;
};

struct Q5_K : SixBitScales<176> {
    using High = Plane<16, 1, 32>;
    using Low = Plane<48, 4, 32>;
};

struct Q6_K : Block256<210, 18> {
    using Low = Plane<0, 4, 64>;
    using High = Plane<128, 2, 32>;
    static constexpr u32 HEAD_AT = 192, RUN = 16, BIAS = 32, SCALE_BIAS = 128, SCALE_BITS = 7;

    static DEVICE Scales scales(const u8 *head, u32 chunk, u32 part) {
        return {field<u16>(head, 16), head[4 * chunk + part] ^ 0x80u};
    }
};

struct IQ4_XS : Block256<136, 8> {
    using Low = Plane<8, 4, 16>;
    static constexpr Codes CODES = Codes::Table;
    static constexpr u32 BIAS = IQ4_NL::BIAS, SCALE_BIAS = 32, SCALE_BITS = 5;

    static DEVICE u32 levels(u32 codes) { return IQ4_NL::levels(codes); }

    static DEVICE Scales scales(const u8 *head, u32 chunk, u32 part) {
        const uint2 words = field<uint2>(head, 0);
        const u32 run = 2 * chunk + part / 2;
        return {words.x & 0xffff, (words.y >> 4 * run & 15) | (words.x >> (12 + 2 * run) & 0x30)};
    }
};

struct TQ2_0 : Block256<66, 2> {
    using Low = Plane<0, 2, 32>;
    static constexpr u32 HEAD_AT = 64, BIAS = 1, SCALE_BITS = 0;

    static DEVICE Scales scales(const u8 *head, u32, u32) { return {field<u16>(head, 0), 1}; }
};

#include "found.cuh"

template <Codes CODES_, u32 BYTES_ = 2> struct Floats : Format {
    using Low = Plane<0, 8 * BYTES_, 1>;
    static constexpr Codes CODES = CODES_;
    static constexpr u32 LENGTH = 1, BYTES = BYTES_, HEAD = 0;
};

// The rarer formats need more registers, and a kernel that has them spills in all formats. So the products are
// compiled once with them and once without, which also shortens a driver's first translation of the PTX.
enum class Formats { Common, All };

template <class Body> DEVICE void with_common_format(u32 dtype, Body body) {
    const Choice type(dtype % 32);
    if (type.is(12)) return body(Q4_K{});
    if (dtype == TYPE_MXFP4) return body(MXFP4{});
    if (type.is(14)) return body(Q6_K{});
    if (type.is(8)) return body(Q8_0{});
    if (type.is(2)) return body(Q4_0{});
    if (type.is(13)) return body(Q5_K{});
    if (type.is(1)) return body(Floats<Codes::F16>{});
    if (type.is(30)) return body(Floats<Codes::BF16>{});
    if (type.is(23)) return body(IQ4_XS{});
    if (type.is(11)) return body(Q3_K{});
    if (type.is(10)) return body(Q2_K{});
    if (type.is(20)) return body(IQ4_NL{});
    if (type.is(6)) return body(Q5_0{});
    if (type.is(7)) return body(Q5_1{});
    return body(Q4_1{});
}

template <class Body> DEVICE void with_rare_format(u32 dtype, Body body) {
    const Choice type(dtype < 32 ? dtype : 0);
    if (type.is(21)) return body(IQ3_S{});
    if (type.is(18)) return body(IQ3_XXS{});
    if (type.is(22)) return body(IQ2_S{});
    if (type.is(17)) return body(IQ2_XS{});
    if (type.is(16)) return body(IQ2_XXS{});
    if (type.is(29)) return body(IQ1_M{});
    if (type.is(19)) return body(IQ1_S{});
    const Choice later(dtype - 32);
    if (later.is(40 - 32)) return body(NVFP4{});
    if (later.is(43 - 32)) return body(Floats<Codes::E4M3, 1>{});
    if (later.is(35 - 32)) return body(TQ2_0{});
    if (later.is(34 - 32)) return body(TQ1_0{});
    if (later.is(42 - 32)) return body(Q2_0{});
    return body(Q1_0{});
}

// Calls `body` with the format that has this number in GGUF. The commonest are tried first.
template <Formats FORMATS = Formats::All, class Body> DEVICE void with_format(u32 dtype, Body body) {
    if constexpr (FORMATS == Formats::All) {
        const bool is_common = dtype <= 14 || dtype == 20 || dtype == 23 || dtype == TYPE_BF16 || dtype == TYPE_MXFP4;
        if (!is_common) return with_rare_format(dtype, body);
    }
    with_common_format(dtype, body);
}

// One value, with the very roundings of the format's definition.
template <class F> DEVICE f32 exact_value(const u8 *head, u32 index, u32 code) {
    if constexpr (F::CODES == Codes::E4M3) return from_f16(from_e4m3(code));
    if constexpr (F::CODES == Codes::Signed) code ^= 0x80;
    if constexpr (F::CODES == Codes::E2M1) code = i32(32768.0f * from_f16(from_e2m1(code) << 8));
    if constexpr (F::CODES == Codes::Table) code = F::levels(code) & 0xff;
    if constexpr (F::CODES == Codes::Found)
        code = F::sixteen(head, index / 16).at[index / 4 % 4] >> index % 4 * 8 & 0xff;
    if constexpr (F::HEAD == 0) {
        return widen(code, F::CODES == Codes::F16 ? TYPE_F16 : TYPE_BF16);
    } else if constexpr (F::HAS_OWN_SCALE) {
        return __fmul_rn(F::scale(head, index / 16), f32(i32(code - F::BIAS)));
    } else {
        const Scales scales = F::scales(head, index / 64, index / 16 % 4);
        f32 scale = from_f16(scales.d), minimum = from_f16(scales.d >> 16);
        if constexpr (F::LENGTH == 256) {
            scale = __fmul_rn(scale, f32(i32((scales.factors & 0xffff) - F::SCALE_BIAS)));
            minimum = __fmul_rn(minimum, f32(scales.factors >> 16));
        }
        const f32 value = __fmul_rn(scale, f32(i32(code - F::BIAS)));
        return F::MINIMUM == 0 ? value : __fadd_rn(value, F::MINIMUM * minimum);
    }
}
