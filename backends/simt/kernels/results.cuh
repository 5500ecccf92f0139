// From a tile's sums to a product's results, for gemm.cuh and splits.cu.
#pragma once

#include "ahead.cuh"

constexpr u32 WARPS = GEMM_WARPS, THREADS = WARPS * LANES, TILE_QUADS = WARPS * PANEL / 4;
// The floats between two tokens' sums in shared memory. The spare four keep the lanes of a store in different banks.
constexpr u32 PITCH = WARPS * PANEL + 4;

DEVICE Batch batch_of(const Prepared &prepared, u32 index) {
    if (prepared.batches) return global<Batch>(prepared.batches)[index];
    const u32 per_group = divide_up(prepared.tokens, prepared.batch_rows), group = index / per_group;
    const u32 first = index % per_group * prepared.batch_rows;
    return {i32(group), group * prepared.group_slots + first, least(prepared.batch_rows, prepared.tokens - first)};
}

// A prepared token's scale, and its row of the input.
struct Origin {
    f32 scale;
    u32 row;

    static DEVICE u32 row_of(const Prepared &prepared, const Batch &batch, u32 token) {
        const u32 slot = batch.slot + token;
        return prepared.batches ? global<u32>(prepared.slot_rows)[slot]
                                : slot - batch.matrix * (prepared.group_slots - prepared.tokens);
    }

    DEVICE Origin(const Prepared &prepared, const Batch &batch, u32 token)
        : scale(batch.matrix < 0 ? 0.0f : global<f32>(prepared.scales)[batch.slot + token]),
          row(row_of(prepared, batch, token)) {}
};

// In a block of gemm.cuh, they follow the arguments. The two ways to finish its tile are out of line, where they take
// no registers from the products, so they are given places: the compiler would not know that a pointer is to shared
// memory.
constexpr u32 ORIGINS_PLACE = Job<GemmArgs>::BYTES;

// One block's sums for a tile that several share, as [token][row].
DEVICE Quad *split_sums(const GemmArgs &args, u32 tile, u32 split) {
    return global<Quad>(args.partials) + (u64(tile) * args.splits + split) * args.prepared.batch_rows * TILE_QUADS;
}

// A warp holds a tile's results for one token, or with a gate for two. This is a lane's place among them.
struct Seat {
    u32 token, column, gate_column;

    DEVICE explicit Seat(u32 has_gate)
        : token(has_gate * (lane() / 16)), column(4 * (lane() - 16 * token)),
          gate_column(column + has_gate * 2 * TILE_QUADS) {}
};

// Runs the epilogue on a quad whose operands have been fetched.
DEVICE void finish_quad(const Chain &chain, Ahead &ahead, Quad quad, Quad gate, f32 scale) {
    EACH(i, 4) quad[i] *= scale, gate[i] *= scale;
#pragma unroll 1
    for (u32 index = 0; index < chain.count; index++) {
        const Stage &stage = chain.stages[index];
        const bool is_of_gate = index < chain.gate_stages;
        Operands operands = ahead.take(chain, index);
        if (!stage.operand.rank && stage.kind != STAGE_ROPE) operands.first = gate;
        const Quad result = ahead.apply(stage, is_of_gate ? gate : quad, operands);
        EACH(i, 4) gate[i] = is_of_gate ? result[i] : gate[i], quad[i] = is_of_gate ? quad[i] : result[i];
    }
    ahead.store(chain.sink, quad);
}

// For any layout. Each quad finds its own addresses.
OUT_OF_LINE void finish_by_quads(u32 tile_place, u32 first_row, u32 tokens) {
    const Product &product = shared_at<GemmArgs>(0)->product;
    const Origin *origins = shared_at<Origin>(ORIGINS_PLACE);
    const f32 *tile = shared_at<f32>(tile_place);
    const Seat seat(product.has_gate);
#pragma unroll 1
    for (u32 first = warp() << product.has_gate; first < tokens; first += WARPS << product.has_gate) {
        const u32 token = least(first + seat.token, tokens - 1), row = first_row + seat.column;
        const auto sums = [&](u32 column) { return *reinterpret_cast<const Quad *>(tile + token * PITCH + column); };
        Ahead ahead;
        ahead.find(product.chain, u64(origins[token].row) * product.rows + row,
                   first + seat.token < tokens ? quad_count(row, product.rows) : 0);
        ahead.fetch(product.chain);
        finish_quad(product.chain, ahead, sums(seat.column), sums(seat.gate_column), origins[token].scale);
    }
}

// For layouts in which an address is the sum of a token's part and a column's. Working out a stage and its addresses
// costs far more than applying it, so a lane finds its column's part and one token's, and takes eight tokens at a time.
template <u32 TOKENS> OUT_OF_LINE void finish_by_rows(u32 tile_place, u32 first_row, u32 tokens) {
    const Product &product = shared_at<GemmArgs>(0)->product;
    f32 *tile = shared_at<f32>(tile_place);
    constexpr u32 TURNS = TOKENS / WARPS, N = TURNS < 8 ? TURNS : 8;
    const Chain &chain = product.chain;
    const u32 has_gate = uniform(product.has_gate), own_warp = warp(), own_token = lane() * WARPS + own_warp;
    const Seat seat(has_gate);
    const bool exists = first_row + seat.column < product.rows;
    const u32 column = exists ? first_row + seat.column : 0;
    const Origin origin = shared_at<Origin>(ORIGINS_PLACE)[least(own_token, tokens - 1)];
    const u64 start = u64(origin.row) * product.rows,
              sink_of_token = own_token < tokens ? locate(chain.sink, start) : 0;
    const auto of_column = [&](const Layout &layout) { return locate(layout, column) - layout.address; };
#pragma unroll 1
    for (u32 first = 0; first * WARPS + own_warp < tokens; first += N << has_gate) {
        u32 base = first + N * seat.token;
        const auto turn = [&](u32 n) { return base + n; };
        const auto sums = [&](u32 n, u32 at) -> Quad & {
            return *reinterpret_cast<Quad *>(tile + (base % TURNS * WARPS + own_warp) * PITCH + at + n * WARPS * PITCH);
        };
        Values<N> values;
        const auto start_on = [&](u32 at) {
            EACH(n, N) {
                const f32 scale = __shfl_sync(ALL_LANES, origin.scale, turn(n));
                values.quads[n] = sums(n, at);
                EACH(i, 4) values.quads[n][i] *= scale;
            }
        };
        const auto apply_stage = [&](const Stage &stage) {
            // Or all that follows from it would be kept in registers.
            settle(base);
            if (stage.kind == STAGE_ROPE) {
                const u32 place = place_in_head(stage, column), sines = divide_up<u32>(stage.dims, 4);
                const u64 of_token = u64(angles_of(stage, start));
                Operands angles[4];
                EACH(part, N / 4) {
                    EACH(n, 4) {
                        const Quad *cosines = global<Quad>(from_lane(of_token, turn(4 * part + n))) +
                                              (place < stage.dims ? place / 4 : 0);
                        angles[n] = {cosines[0], cosines[sines]};
                    }
                    EACH(n, 4) rotate_at(stage, values.quads[4 * part + n], place, angles[n]);
                }
                return;
            }
            Quad others[N];
            if (const Layout &operand = stage.operand; operand.rank) {
                const u64 of_token = locate(operand, start), offset = of_column(operand);
                if (operand.strides[0] == 0) {
                    const f32 own = *global<f32>(of_token);
                    EACH(n, N) others[n][0] = __shfl_sync(ALL_LANES, own, turn(n));
                    EACH_VALUE(n, i) others[n][i] = others[n][0];
                } else {
                    EACH(n, N) others[n] = *global<Quad>(from_lane(of_token, turn(n)) + offset);
                }
            } else if (stage.kind >= STAGE_ADD) {
                EACH(n, N) others[n] = sums(n, seat.gate_column);
            }
            Operands operands[N];
            EACH(n, N) operands[n].first = others[n];
            apply<N, false>(stage, values, others, operands);
        };
        // The gate's results wait in the tile, which leaves their registers to the operands.
#pragma unroll 1
        for (u32 is_gate = has_gate, index = 0;; is_gate = false) {
            start_on(is_gate ? seat.gate_column : seat.column);
#pragma unroll 1
            for (; index < (is_gate ? chain.gate_stages : chain.count); index++) apply_stage(chain.stages[index]);
            if (!is_gate) break;
            if (base < TURNS)
                EACH(n, N) sums(n, seat.gate_column) = values.quads[n];
        }
        const u64 offset = of_column(chain.sink.values);
        const u32 dtype = chain.sink.values.dtype;
        EACH(n, N) {
            const u64 address = from_lane(sink_of_token, turn(n));
            if (address && exists) store_whole_quad(address + offset, dtype, values.quads[n]);
        }
    }
}
