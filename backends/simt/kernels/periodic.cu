// Chains over many tokens. Working out a stage and its addresses costs far more than applying it, so a thread takes the
// same quad of several periods. A row that is too wide for a warp has a quad for each thread of several.

#include "stages.cuh"

constexpr u32 N = PERIODS;

// Periods past the end repeat the last.
DEVICE void load_periods(Quad (&quads)[N], u64 address, u64 step, bool is_repeated, u32 periods) {
    EACH(n, N) {
        const u64 own = address + least(n, periods - 1) * step;
        if (is_repeated) {
            quads[n][0] = *global<f32>(own);
        } else {
            quads[n] = *global<Quad>(own);
        }
    }
    if (is_repeated)
        EACH_VALUE(n, i) quads[n][i] = quads[n][0];
}

// For a table with ids, how many bytes further on each period's row lies. Elsewhere 0, and for a bad id -1.
DEVICE void find_rows(i64 (&offsets)[N], const Table &table, u64 index, u64 step, u32 periods) {
    const u64 ids = table.row_length.value ? locate(table.ids.layout, divide(index, table.row_length)) : 0;
    EACH(n, N) offsets[n] = ids ? integer_at(ids + least(n, periods - 1) * step, table.ids.layout.dtype) : 0;
    if (ids)
        EACH(n, N) offsets[n] = checked_id(table.ids, offsets[n], 0) < 0 ? -1 : offsets[n] * i64(table.row_stride);
}

KERNEL(map_periods, PERIODIC_THREADS) {
    const Job<PeriodicArgs> job(launch);
    const PeriodicArgs &args = job.args;
    const MapArgs &pass = args.pass;
    const Chain &chain = pass.chain;
    const u32 width = args.width, warps = pass.holders / LANES, own_row = warp() / warps;
    const u32 place = 4 * (threadIdx.x - own_row * pass.holders), group = job.block / args.across;
    const u64 offset = u64((job.block - group * args.across) * pass.block_rows + own_row) * width + place;
    const u64 wanted = u64(group) * N * args.period + offset;
    // A thread with no quad repeats the first, and stores nothing.
    u32 stored = 0;
    EACH(n, N) stored += place < width && offset < args.period && wanted + n * args.period < pass.length;
    const u64 index = stored ? wanted : 0;
    const u32 periods = greatest(stored, 1u);
    Quad *shared = scratch_of<Quad>(job);

    Values<N> values;
    EACH(n, N) values.index[n] = index;
    const u64 source = locate(pass.source.values, index);
    job.wait();
    i64 rows[N];
    find_rows(rows, pass.source, index, args.ids_steps[0], periods);
    EACH(n, N)
        values.quads[n] =
            rows[n] < 0 ? Quad{} : *global<Quad>(source + least(n, periods - 1) * args.source_step + rows[n]);
#pragma unroll 1
    for (u32 which = 0; which < chain.count; which++) {
        const Stage &stage = chain.stages[which];
        const bool is_wide = stage.width > 4 * LANES;
        if (stage.kind == STAGE_ROPE) {
            const u32 in_head = place_in_head(stage, index), half = stage.dims / 2;
            const bool turns = in_head < 2 * half;
            const u64 angles = u64(angles_of(stage, index) + (turns ? in_head : 0));
            Quad partners[N], factors[N];
            load_periods(factors, angles + 4 * stage.dims, args.steps[which], false, periods);
            const i32 distance = !turns ? 0 : in_head < half ? i32(half / 4) : -i32(half / 4);
            if (!stage.variant) {
                EACH_VALUE(n, i) partners[n][i] = values.quads[n][i ^ 1];
            } else {
                __syncthreads();
                EACH(n, N) shared[n * blockDim.x + threadIdx.x] = values.quads[n];
                __syncthreads();
                EACH(n, N) partners[n] = shared[n * blockDim.x + threadIdx.x + (stored ? distance : 0)];
            }
            EACH_VALUE(n, i) partners[n][i] *= factors[n][i];
            load_periods(factors, angles, args.steps[which], false, periods);
            if (turns)
                EACH_VALUE(n, i) values.quads[n][i] = values.quads[n][i] * factors[n][i] + partners[n][i];
        } else if (is_wide) {
            Quad squares{};
            EACH_VALUE(n, i) squares[n] += stored ? values.quads[n][i] * values.quads[n][i] : 0.0f;
            EACH(n, N) squares[n] = across_lanes(squares[n], Sum{});
            __syncthreads();
            if (lane() == 0) shared[threadIdx.x / LANES] = squares;
            __syncthreads();
            squares = lane() < warps ? shared[own_row * warps + lane()] : Quad{};
            EACH(n, N) {
                const f32 scale = norm_scale(across_lanes(squares[n], Sum{}), width, stage.a);
                EACH(i, 4) values.quads[n][i] *= scale;
            }
        } else {
            Quad others[N] = {};
            Operands operands[N] = {};
            if (const Layout &operand = stage.operand; operand.rank)
                load_periods(others, locate(operand, index), args.steps[which], operand.strides[0] == 0, periods);
            EACH(n, N) operands[n].first = others[n];
            apply<N, false>(stage, values, others, operands);
        }
    }

    const Table &sink = chain.sink;
    const u64 first = locate(sink.values, index);
    find_rows(rows, sink, index, args.ids_steps[1], periods);
    EACH(n, N) {
        if (n >= stored || rows[n] < 0) continue;
        store_whole_quad(first + n * args.sink_step + rows[n], sink.values.dtype, values.quads[n]);
    }
}
