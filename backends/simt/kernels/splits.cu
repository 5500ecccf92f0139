// Finishes the tiles whose columns several blocks of gemm.cuh have shared. It adds their sums in one order.
//
// Waiting for memory is all that this takes, so each thread has a single quad. The last block of a tile could do it
// with no launch, but alone it would take several times as long.

#include "results.cuh"

KERNEL(add_splits, THREADS) {
    const Job<GemmArgs> job(launch);
    const GemmArgs &args = job.args;
    const Prepared &prepared = args.prepared;
    const Product &product = args.product;
    const u32 step = WARPS << product.has_gate, slices = prepared.batch_rows / step, tile = job.block / slices;
    const Seat seat(product.has_gate);
    const u32 row = tile / prepared.batch_count * (4 * TILE_QUADS >> product.has_gate) + seat.column;
    const u32 first = job.block % slices * step + (warp() << product.has_gate);
    // Without experts, all addresses are found before the wait.
    if (prepared.batches) job.wait();
    const Batch batch = batch_of(prepared, tile % prepared.batch_count);
    if (first >= batch.count) return;
    const u32 token = least(first + seat.token, batch.count - 1);
    Ahead ahead;
    ahead.find(product.chain, u64(Origin::row_of(prepared, batch, token)) * product.rows + row,
               first + seat.token < batch.count ? quad_count(row, product.rows) : 0);
    const Quad *parts = split_sums(args, tile, 0) + token * TILE_QUADS;
    const u32 splits = args.splits, stride = prepared.batch_rows * TILE_QUADS;
    if (!prepared.batches) ahead.expect(), job.wait();

    const f32 scale = Origin(prepared, batch, token).scale;
    ahead.fetch(product.chain);
    const auto add_up = [&](u32 column) {
        Quad own[MOST_SPLITS], total{};
        EACH(split, MOST_SPLITS) own[split] = split < splits ? parts[split * stride + column / 4] : Quad{};
        EACH(split, MOST_SPLITS)
            EACH(i, 4) total[i] += own[split][i];
        return total;
    };
    const Quad sums = add_up(seat.column);
    finish_quad(product.chain, ahead, sums, product.has_gate ? add_up(seat.gate_column) : Quad{}, scale);
}
