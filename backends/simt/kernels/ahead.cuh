// Runs a chain where time is mostly waiting: for operands, and for instructions.
//
// A thread finds its addresses before its block's wait, and afterwards asks for all of its operands at once. The code
// that finds and applies them exists once. A GPU keeps about 128 kB of instructions near, which must hold a whole
// layer, and each line beyond that takes as long to come as an operand.
#pragma once

#include "stages.cuh"

constexpr u32 MOST_AHEAD = sizeof(Chain::ahead) / sizeof(u32);
// Marks the address of one value that stands for four.
constexpr u64 REPEATED = 1;

OUT_OF_LINE u64 locate_operand(const Chain &chain, u32 slot, u64 index) {
    const Stage &stage = chain.stages[chain.ahead[slot]];
    if (stage.kind != STAGE_ROPE) return locate(stage.operand, index) | (stage.operand.strides[0] == 0 ? REPEATED : 0);
    const u32 place = place_in_head(stage, index);
    const bool wants_sines = slot > 0 && chain.ahead[slot - 1] == chain.ahead[slot];
    const f32 *angles = angles_of(stage, index) + place + (wants_sines ? 4 * divide_up<u32>(stage.dims, 4) : 0);
    return place < stage.dims ? u64(angles) : 0;
}

// Where a table's quad would be in its first row, and where the id of its own row is. Either may be 0.
struct Spot {
    u64 quad, id;
};

OUT_OF_LINE Spot find_spot(const Table &table, u64 index) {
    if (table.values.quads == QUADS_SCATTERED || table.values.dtype == TYPE_BF16) return {};
    return {locate(table.values, index),
            table.row_length.value ? locate(table.ids.layout, divide(index, table.row_length)) : 0};
}

OUT_OF_LINE Operands gather_late(const Stage &stage, u64 index, u32 count) { return gather(stage, index, count); }

OUT_OF_LINE Quad apply_to_quad(const Stage &stage, Quad quad, u64 index, Operands operands) {
    Values<1> values{{quad}, {index}, {}};
    apply(stage, values, {operands.first}, {operands});
    return values.quads[0];
}

// One quad's way through a chain. A whole warp calls these together.
struct Ahead {
    u64 index;
    u32 count;
    u64 addresses[MOST_AHEAD];
    Spot sink;
    // In the order of their stages.
    Quad operands[MOST_AHEAD];
    u32 id[2];

    DEVICE void find(const Chain &chain, u64 own_index, u32 own_count) {
        index = own_index, count = own_count, sink = {};
        EACH(slot, MOST_AHEAD) addresses[slot] = 0;
        if (count == 0) return;
        EACH(slot, MOST_AHEAD) {
            if (slot < chain.ahead_count) addresses[slot] = locate_operand(chain, slot, index);
        }
        sink = find_spot(chain.sink, index);
    }

    // Weights were last read a token ago, and are no longer in the cache.
    DEVICE void expect() const {
        EACH(slot, MOST_AHEAD) {
            if (addresses[slot]) prefetch(addresses[slot]);
        }
    }

    DEVICE void fetch(const Chain &chain) {
        EACH(slot, MOST_AHEAD) {
            operands[slot] = {};
            if (addresses[slot] & REPEATED) {
                operands[slot][0] = *global<f32>(addresses[slot] - REPEATED);
            } else if (addresses[slot]) {
                operands[slot] = *global<Quad>(addresses[slot]);
            }
        }
        id[0] = sink.id ? *global<u32>(sink.id) : 0;
        id[1] = sink.id && chain.sink.ids.layout.dtype == TYPE_I64 ? *global<u32>(sink.id + 4) : 0;
    }

    // Each stage in turn takes its operands.
    DEVICE Operands take(const Chain &chain, u32 which) {
        const Stage &stage = chain.stages[which];
        if (!(chain.ahead_set >> which & 1))
            return stage.operand.rank || stage.kind == STAGE_ROPE ? gather_late(stage, index, count) : Operands{};
        Operands own{operands[0], operands[1]};
        const bool takes_two = stage.kind == STAGE_ROPE;
        if (!takes_two && stage.operand.strides[0] == 0)
            EACH(i, 4) own.first[i] = operands[0][0];
        EACH(slot, MOST_AHEAD - 1) operands[slot] = operands[slot + 1];
        if (takes_two)
            EACH(slot, MOST_AHEAD - 2) operands[slot] = operands[slot + 1];
        return own;
    }

    DEVICE Quad apply(const Stage &stage, Quad quad, const Operands &own) const {
        if (stage.kind != STAGE_ADD && stage.kind != STAGE_MUL) return apply_to_quad(stage, quad, index, own);
        EACH(i, 4) quad[i] = stage.kind == STAGE_ADD ? quad[i] + own.first[i] : quad[i] * own.first[i];
        return quad;
    }

    DEVICE void store(const Table &table, Quad quad) const {
        const i64 row = table.ids.layout.dtype == TYPE_I64 ? i64(u64(id[1]) << 32 | id[0]) : i32(id[0]);
        // A bad id takes the slow way, which reports it.
        const bool is_found = sink.quad && (!sink.id || u64(row) < table.ids.count);
        store_quad_at(is_found ? sink.quad + row * table.row_stride : 0, table, index, count, quad);
    }

    DEVICE void finish(const Chain &chain, Quad quad) {
#pragma unroll 1
        for (u32 stage = 0; stage < chain.count; stage++) quad = apply(chain.stages[stage], quad, take(chain, stage));
        store(chain.sink, quad);
    }

    // All three, where there is no wait to fill.
    DEVICE void run(const Chain &chain, Quad quad, u64 own_index, u32 own_count) {
        find(chain, own_index, own_count), fetch(chain), finish(chain, quad);
    }
};
