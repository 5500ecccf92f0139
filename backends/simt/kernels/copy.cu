// Copies and gathers that involve integers or blocks. Those between float types are chains with no stage.

#include "tile.cuh"

// Keeps the bits, or converts to or from integers. Each thread takes a value or a block.
KERNEL(copy, 256) {
    const Job<CopyArgs> job(launch);
    const CopyArgs &args = job.args;
    const u32 from_type = args.source.values.dtype, to_type = args.sink.values.dtype;
    job.wait();
    for (u64 index = grid_index(); index < args.length; index += grid_size()) {
        const u64 from = locate(args.source.values, index), to = locate(args.sink.values, index);
        if (from_type == to_type) {
            if (args.bytes % 2) {
                for (u32 byte = 0; byte < args.bytes; byte++) global<u8>(to)[byte] = global<u8>(from)[byte];
            } else {
                for (u32 half = 0; half < args.bytes / 2; half++) global<u16>(to)[half] = global<u16>(from)[half];
            }
            continue;
        }
        i64 integer = 0;
        if (from_type == TYPE_I32 || from_type == TYPE_I64) {
            integer = load_integer(args.source.values, index);
        } else if (const f32 value = load_value(from, from_type); value == value) {
            integer = __float2ll_rz(value);
        }
        if (to_type == TYPE_I64) {
            *global<i64>(to) = integer;
        } else if (to_type == TYPE_I32) {
            *global<i32>(to) = greatest(least(integer, 0x7fffffffll), -0x80000000ll);
        } else {
            store_value(to, to_type, f32(integer));
        }
    }
}

// N quads of a packed source, from a multiple of as many values, which has this address in the standard layout.
template <class F, u32 N> DEVICE void decode_packed(Quad (&quads)[N], const CopyArgs &args, u64 address, u32 first) {
    using T = Tile<F>;
    // The source starts with a panel.
    const u64 offset = address - args.source.values.address, row = divide(offset, args.row_bytes);
    const u64 column = (offset - row * args.row_bytes) / F::BYTES * F::LENGTH + first;
    const u64 panel = args.source.values.address + row / PANEL * PANEL * args.row_bytes;
    const u8 *tile = global<u8>(panel + column / T::COLUMNS * T::BYTES);
    // Shown to be multiples, they let the values share their words and their scale.
    const u32 across = column % T::COLUMNS / (4 * N) * (4 * N), within = first / (4 * N) * (4 * N);
    const u8 *head = tile + T::head_at(row % PANEL, across / F::LENGTH);
    EACH(i, 4 * N) quads[i / 4][i % 4] = exact_value<F>(head, within + i, T::code(tile, row % PANEL, across + i));
}

// Four values of a source that is quantized or packed, from a multiple of four.
template <class F> DEVICE Quad decode_quad(const CopyArgs &args, u64 index) {
    using T = Tile<F>;
    Quad quad{};
    if (F::CODES == Codes::E4M3 && !args.depth) {
        // Its rows may have any length.
        EACH(i, 4) {
            const u64 own = index + i < args.length ? locate(args.source, index + i) : 0;
            if (own) quad[i] = from_f16(from_e4m3(*global<u8>(own)));
        }
        return quad;
    }
    const u64 address = locate(args.source, index / F::LENGTH);
    if (!address) return quad;
    const u32 first = index % F::LENGTH;
    if (args.depth) {
        Quad own[1];
        return decode_packed<F>(own, args, address, first), own[0];
    } else if constexpr (F::CODES == Codes::Found) {
        EACH(i, 4) quad[i] = exact_value<F>(global<u8>(address), first + i, 0);
    } else if constexpr (F::HEAD > 0) {
        const u8 *block = global<u8>(address);
        alignas(16) u8 head[F::HEAD];
        EACH(byte, F::HEAD) head[byte] = block[(F::HEAD_AT + byte) % F::BYTES];
        EACH(i, 4) {
            quad[i] = exact_value<F>(head, first + i,
                                     F::Low::read(block, first + i) | F::High::read(block, first + i) << T::LOW);
        }
    }
    return quad;
}

OUT_OF_LINE Quad any_quad(const CopyArgs &args, u64 index) {
    const u32 dtype = args.source.values.dtype;
    if ((dtype == TYPE_F32 || dtype == TYPE_F16 || dtype == TYPE_BF16) && !args.depth)
        return load_quad(args.source, index, 4);
    Quad quad;
    with_format(dtype, [&](auto format) { quad = decode_quad<decltype(format)>(args, index); });
    return quad;
}

// To floats. Each thread takes a quad.
KERNEL(decode, 256) {
    const Job<CopyArgs> job(launch);
    job.wait();
    for (u64 index = 4 * grid_index(); index < job.args.length; index += 4 * grid_size()) {
        store_quad(job.args.sink, index, quad_count(index, job.args.length), any_quad(job.args, index));
    }
}

// The same for a packed source in a common format, as a gradient reads whole. Each thread takes 16 values.
KERNEL(decode_tiles, 256) {
    const Job<CopyArgs> job(launch);
    const CopyArgs &args = job.args;
    job.wait();
    for (u64 index = 16 * grid_index(); index < args.length; index += 16 * grid_size()) {
        Quad quads[4] = {};
        with_common_format(args.source.values.dtype, [&](auto format) {
            using F = decltype(format);
            if (const u64 address = locate(args.source, index / F::LENGTH))
                decode_packed<F>(quads, args, address, index % F::LENGTH);
        });
        EACH(n, 4) store_quad(args.sink, index + 4 * n, 4, quads[n]);
    }
}

DEVICE f32 inverse(f32 scale) { return scale == 0.0f ? 0.0f : 1.0f / scale; }
DEVICE u16 storable(f32 value) { return to_f16(fminf(fmaxf(value, -65504.0f), 65504.0f)); }

// One block, by the rules of `tensorite_quant::round`, to the bit.
template <class F> DEVICE void round_block(const f32 (&values)[32], u8 *block) {
    constexpr u32 TOP = (1 << (F::Low::BITS + F::High::BITS)) - 1;
    f32 extreme = 0.0f, low = values[0], high = values[0];
    for (const f32 value : values) {
        extreme = fabsf(value) > fabsf(extreme) ? value : extreme;
        low = value < low ? value : low, high = value > high ? value : high;
    }
    constexpr f32 LOWEST = F::CODES == Codes::Table ? -127.0f : -f32(F::BIAS);
    f32 d = F::CODES == Codes::Signed ? fabsf(extreme) / 127.0f : F::MINIMUM ? (high - low) / TOP : extreme / LOWEST;
    const f32 scale = F::CODES == Codes::Signed && extreme != 0.0f ? 127.0f / fabsf(extreme) : inverse(d);
    f32 along = 0.0f, norm = 0.0f;
    for (u32 byte = 0; byte < F::BYTES; byte++) block[byte] = 0;
#pragma unroll 1
    for (u32 index = 0; index < 32; index++) {
        const f32 value = values[index], position = __fmul_rn(F::MINIMUM ? value - low : value, scale);
        u32 code = 0;
        if constexpr (F::CODES == Codes::Signed) {
            code = i32(rintf(fminf(fmaxf(position, -127.0f), 127.0f)));
        } else if constexpr (F::CODES == Codes::Table) {
            const f32 halves = rintf(fminf(fmaxf(__fadd_rn(2.0f * position, 255.5f), 0.0f), 511.0f));
            while (code < 15 && halves >= (F::levels(code) & 0xff) + (F::levels(code + 1) & 0xff)) code++;
            const f32 level = f32(F::levels(code) & 0xff) - F::BIAS,
                      weighted = __fmul_rn(__fmul_rn(value, value), level);
            along = __fadd_rn(along, __fmul_rn(weighted, value)), norm = __fadd_rn(norm, __fmul_rn(weighted, level));
        } else {
            code = u32(fminf(fmaxf(__fadd_rn(position, 0.5f - LOWEST), 0.0f), TOP));
        }
        F::Low::write(block, index, code);
        F::High::write(block, index, code >> F::Low::BITS);
    }
    if constexpr (F::CODES == Codes::Table) d = norm > 0.0f ? along / norm : 0.0f;
    reinterpret_cast<u16 *>(block)[0] = storable(d);
    if constexpr (F::MINIMUM != 0) reinterpret_cast<u16 *>(block)[1] = storable(low);
}

// To blocks of 32. Each thread takes a block.
KERNEL(encode, 256) {
    const Job<CopyArgs> job(launch);
    const CopyArgs &args = job.args;
    job.wait();
    for (u64 index = grid_index(); index < args.length / 32; index += grid_size()) {
        f32 values[32];
#pragma unroll 1
        for (u32 first = 0; first < 32; first += 4) {
            const Quad quad = any_quad(args, 32 * index + first);
            EACH(i, 4) values[first + i] = quad[i] == quad[i] ? fminf(fmaxf(quad[i], -1e9f), 1e9f) : 0.0f;
        }
        const u64 to = locate(args.sink, index);
        if (!to) continue;
        with_format(args.sink.values.dtype, [&](auto format) {
            using F = decltype(format);
            if constexpr (F::LENGTH == 32 && !F::HAS_OWN_SCALE) {
                // Two ids may name one row, so the bits are gathered first, and each byte is stored once.
                alignas(2) u8 block[F::BYTES];
                round_block<F>(values, block);
                EACH(half, F::BYTES / 2) global<u16>(to)[half] = field<u16>(block, 2 * half);
            }
        });
    }
}
