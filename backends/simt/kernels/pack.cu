// Turns matrices into tiles, and back.

#include "tile.cuh"

template <class F> struct Packer {
    using T = Tile<F>;
    const PackArgs &args;
    // Where the tile starts.
    u64 matrix, row, column;

    DEVICE Packer(const PackArgs &args, u64 tile) : args(args) {
        const u64 across = divide_up<u64>(args.depth, T::COLUMNS), panels = divide_up<u64>(args.rows, PANEL);
        const u64 panel = divide(tile, across), index = divide(panel, panels);
        matrix = locate(args.matrices, index);
        row = (panel - index * panels) * PANEL;
        column = (tile - panel * across) * T::COLUMNS;
    }

    static DEVICE u64 tiles(const PackArgs &args) {
        return args.count * divide_up<u64>(args.rows, PANEL) * divide_up<u64>(args.depth, T::COLUMNS);
    }

    // The standard block that holds a value of the tile, or null past the matrix's edge.
    DEVICE u8 *block(u32 down, u32 across) const {
        if (row + down >= args.rows || column + across >= args.depth) return nullptr;
        return global<u8>(matrix + (row + down) * args.row_stride + (column + across) / F::LENGTH * args.block_stride);
    }

    template <class P> DEVICE void pack_plane(u8 *plane) const {
#pragma unroll 1
        for (u32 index = 0; index < T::CHUNKS * P::BITS; index++) {
            const u32 chunk = index / P::BITS, word = index % P::BITS;
            u32 bits = 0;
#pragma unroll 4
            for (u32 code = 0; code < 32 / P::BITS; code++) {
                const u32 pair = word * 16 / P::BITS + code / 2;
                const u32 across = CHUNK * chunk + lane() % 4 * 16 + pair / 2 * 2 + code % 2;
                const u8 *from = block(lane() / 4 + pair % 2 * 8, across);
                if (from) bits |= P::read(from, across % F::LENGTH) << (code / 2 * P::BITS + code % 2 * 16);
            }
            *reinterpret_cast<u32 *>(plane + T::template word_at<P::BITS>(chunk, lane(), word)) = bits;
        }
    }

    // A whole tile of 16-bit floats, which a gradient packs in each run. All of a lane's reads are on their way at
    // once.
    DEVICE void pack_halves(u8 *tile) const {
        const u64 first =
            matrix + (row + lane() / 4) * args.row_stride + (column + lane() % 4 * 16) * args.block_stride;
        u32 words[16] = {};
        EACH(pair, 16)
            EACH(code, 2) {
                const u64 offset = pair % 2 * 8 * args.row_stride + (pair / 2 * 2 + code) * args.block_stride;
                words[pair] |= u32(*global<u16>(first + offset)) << 16 * code;
            }
        EACH(part, 4) {
            const u32 *own = words + 4 * part;
            *reinterpret_cast<uint4 *>(tile + T::template word_at<16>(0, lane(), 4 * part)) = {own[0], own[1], own[2],
                                                                                               own[3]};
        }
    }

    DEVICE void pack(u8 *tile) const {
        if (T::LOW == 16 && row + PANEL <= args.rows && column + CHUNK <= args.depth) return pack_halves(tile);
        if constexpr (T::LOW > 0) pack_plane<typename F::Low>(tile);
        if constexpr (T::HIGH > 0) pack_plane<typename F::High>(tile + T::HIGH_AT);
        if constexpr (F::HEAD > 0) {
            for (u32 byte = lane(); byte < T::BYTES - T::HEADS_AT; byte += LANES) {
                const u8 *from = block(byte / F::HEAD / T::BLOCKS, byte / F::HEAD % T::BLOCKS * F::LENGTH);
                tile[T::HEADS_AT + byte] = from ? from[(F::HEAD_AT + byte % F::HEAD) % F::BYTES] : 0;
            }
        }
    }

    // Products turn weights into f16. A tile in which that loses a finite one is reported.
    DEVICE void check(const u8 *tile) const {
        if constexpr (F::CODES == Codes::F16 || F::CODES == Codes::E4M3) return;
        u32 overflows = 0;
        __syncwarp();
#pragma unroll 1
        for (u32 chunk = 0; chunk < T::CHUNKS; chunk++) {
            u32 a[4][4];
            T::unpack(a, tile, chunk);
            EACH(pair, 16) overflows |= (a[pair / 4][pair % 4] & 0x7c007c00) + 0x04000400;
        }
        if (!greatest_of_lanes(overflows & 0x80008000)) return;
#pragma unroll 1
        for (u32 index = lane(); index < PANEL * T::COLUMNS; index += LANES) {
            const u32 down = index / T::COLUMNS, across = index % T::COLUMNS;
            const u8 *head = tile + T::head_at(down, across / F::LENGTH);
            const f32 value = exact_value<F>(head, across % F::LENGTH, T::code(tile, down, across));
            if (fabsf(value) > LARGEST_F16 && value - value == 0.0f)
                report(args.fault, __float_as_uint(value), 0, FAULT_WEIGHT);
        }
    }

    DEVICE void unpack(const u8 *tile) const {
        for (u32 index = lane(); index < PANEL * T::BLOCKS; index += LANES) {
            const u32 down = index / T::BLOCKS, across = index % T::BLOCKS * F::LENGTH;
            u8 *to = block(down, across);
#pragma unroll 1
            for (u32 byte = 0; byte < F::BYTES; byte++) {
                to[(F::HEAD_AT + byte) % F::BYTES] =
                    byte + 1 <= F::HEAD ? tile[T::head_at(down, index % T::BLOCKS) + byte] : 0;
            }
#pragma unroll 1
            for (u32 value = 0; T::LOW > 0 && value < F::LENGTH; value++) {
                const u32 code = T::code(tile, down, across + value);
                F::Low::write(to, value, code);
                F::High::write(to, value, code >> T::LOW);
            }
        }
    }
};

// Each warp takes a tile.
template <bool PACKS> DEVICE void move_bits(const Launch &launch) {
    const Job<PackArgs> job(launch);
    const PackArgs &args = job.args;
    job.wait();
    with_format(args.matrices.dtype, [&](auto format) {
        using P = Packer<decltype(format)>;
        for (u64 index = grid_index() / LANES; index < P::tiles(args); index += grid_size() / LANES) {
            u8 *tile = global<u8>(args.packed + index * P::T::BYTES);
            const P packer(args, index);
            if constexpr (PACKS)
                packer.pack(tile), packer.check(tile);
            else
                packer.unpack(tile);
        }
    });
}

// What lies past a matrix's edges becomes zeros.
KERNEL(pack, 256) { move_bits<true>(launch); }

// Only for matrices of whole tiles.
KERNEL(unpack, 256) { move_bits<false>(launch); }
