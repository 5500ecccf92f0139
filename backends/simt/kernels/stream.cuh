// Products with one to eight tokens. Memory bounds their speed, so the point is never to let it idle.
//
// A product has about one part for each multiprocessor, and a part is a range of panels. The block's warps share the
// panels' slabs of 256 columns, and each streams its own through a ring, which it fills while other blocks still work
// on the step before. Asking for more than that at once holds up the small reads that everyone waits for.
//
// A warp keeps one slab of the input in registers while its panels pass, and adds its sums to its own
// part of shared memory. A norm is only a factor of the results, so the input is read once and with no barrier.
#pragma once

#include "ahead.cuh"
#include "eight_tokens.cuh"
#include "slabs.cuh"

constexpr u32 WARPS = STREAM_WARPS;
// A multiprocessor's share of an H100's memory.
constexpr u32 BYTES_PER_CYCLE = 12;

// A lone token leaves the eight columns of `b` free to keep runs apart: each has 16 values of every other chunk, and
// zeros for the rest. The tensor cores then multiply bare codes, and scales are applied to their sums, not to weights.
struct OneToken {
    // A finisher is a warp that runs the epilogue: here for 128 rows of the part.
    static constexpr u32 TOKENS = 1, FINISHERS = 2;
    Eight next;
    Steps b;
    // For each two chunks, the input's own sums in this lane's two columns.
    f32 totals[2][2];
    f32 scale;

    DEVICE OneToken(const StreamArgs &args, u32 group) {
        const Row row(args.input, group, args.product.depth);
        row.prefetch_factors();
        if (threadIdx.x == 0) own_board().notes.x = row.x, own_board().notes.factor = row.factor;
    }

    static DEVICE Row row(const StreamArgs &args) {
        return {own_board().notes.x, own_board().notes.factor, args.product.depth};
    }

    // A slab is fetched in two goes: as much as there are registers for while the last is used, and then the rest.
    DEVICE void fetch_some(const StreamArgs &args, u32 slab) { next.fetch_values(row(args), slab); }
    DEVICE void fetch_rest(const StreamArgs &args, u32 slab) { next.fetch_factors(row(args), slab); }

    // Starts on the slab that was fetched, and adds this lane's share of its squares.
    DEVICE void take(f32 &squares) {
        u32 pairs[4];
        scale = next.convert(pairs, squares);
        const u32 part = lane() % 4, column = lane() / 4;
        EACH(own, 4)
            EACH(chunks, 2)
                EACH(source, 2) {
                    const u32 pair = __shfl_sync(ALL_LANES, pairs[own], 16 * chunks + 2 * column + source);
                    EACH(odd, 2)
                        b[2 * chunks + odd][2 * source + own / 2][own % 2] = column == 4 * odd + part ? pair : 0;
                }
        constexpr u32 ONES = 0x3c003c00;
        EACH(chunks, 2) {
            f32 sums[4] = {};
            EACH(step, 4) {
                const u32(&even)[2] = b[2 * chunks][step], (&odd)[2] = b[2 * chunks + 1][step];
                mma(sums, {ONES, ONES, ONES, ONES}, even[0] | odd[0], even[1] | odd[1]);
            }
            totals[chunks][0] = sums[0], totals[chunks][1] = sums[1];
        }
    }

    static DEVICE f32 gather_squares(f32 squares) { return across_lanes(squares, Sum{}); }

    // Adds the chunks of one stage of a ring, those from `first` up to `end`, to the sums of this lane's two rows.
    template <class F> DEVICE void multiply(f32 (&sums)[4], const u8 *tiles, u32 first, u32 end) const {
        using T = Tile<F>;
        f32 runs[2][4] = {};
        // Each step waits for the one before it, so two chains take turns. Past the end, any codes meet zeros.
        constexpr u32 CHAINS = (T::SPAN + 1) / 2;
        EACH(odd, T::SPAN / CHAINS) {
            // But there, a float may be a NaN.
            if (F::HEAD == 0 && odd > 0 && first + odd >= end) break;
            u32 a[CHAINS][4][4];
            EACH(chain, CHAINS) T::unpack_codes(a[chain], tiles, 2 * chain + odd);
            EACH(step, 4)
                EACH(chain, CHAINS) {
                    const u32(&own)[2] = b[first + 2 * chain + odd][step];
                    mma(runs[chain], a[chain][step], own[0], own[1]);
                }
        }
        if constexpr (F::HEAD == 0) {
            EACH(half, 2) sums[half] += runs[0][2 * half] + runs[0][2 * half + 1];
        } else {
            // Where a scale serves 32 values, it serves both of this lane's columns.
            constexpr u32 LINES = F::RUN == 16 ? 2 : 1;
            EACH(chunks, T::SPAN / 2)
                EACH(half, 2)
                    EACH(column, LINES) {
                        const u32 within = 2 * chunks | lane() % 4 / 2;
                        const u32 line = T::line(tiles, lane() / 4 + 8 * half, within, lane() % 2 * 2 + column);
                        const f32 *run = runs[chunks] + 2 * half, *own = totals[first / 2 + chunks];
                        const f32 codes = LINES == 2 ? run[column] : run[0] + run[1],
                                  total = LINES == 2 ? own[column] : own[0] + own[1];
                        const f32 centred = F::BIAS ? codes - F::BIAS * T::unit(half) * total : codes;
                        if (T::CHUNKS < SLAB && first + within >= end) continue;
                        sums[2 + half] += from_f16(line) * centred;
                        if (F::MINIMUM) sums[half] += from_f16(line >> 16) * total;
                    }
        }
    }

    template <class F> DEVICE void add(f32 *partial, const f32 (&sums)[4], u32) const {
        f32 rows[2];
        EACH(half, 2) rows[half] = sums[half] + sums[2 + half] * (1.0f / Tile<F>::unit(half));
        // Even lanes gather the upper row, and odd ones the lower.
        const bool is_odd = lane() % 2;
        f32 &total = partial[lane() / 4 + 8 * is_odd];
        const f32 before = total;
        f32 sum = (is_odd ? rows[1] : rows[0]) + __shfl_xor_sync(ALL_LANES, is_odd ? rows[0] : rows[1], 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        if (lane() % 4 < 2) total = before + sum * scale;
    }
};

// Each column of `b` is a token. One that does not exist repeats the last.
struct FewTokens {
    static constexpr u32 TOKENS = 8, FINISHERS = TOKENS;
    const Slab *slabs;
    u32 token;
    uint4 next[2 * SLAB];
    float2 next_sums;
    Steps b;
    // Of this lane's two columns of sums.
    f32 scales[2];

    DEVICE FewTokens(const StreamArgs &args, u32 group)
        : slabs(global<Slab>(args.slabs) + u64(group) * divide_up(args.ring.chunks, SLAB)),
          token(least(lane() / 4, args.product.tokens - 1)) {}

    DEVICE void fetch_some(const StreamArgs &, u32) {}

    DEVICE void fetch_rest(const StreamArgs &, u32 slab) {
        EACH(n, 2 * SLAB) next[n] = slabs[slab].steps[n][4 * token + lane() % 4];
        next_sums = slabs[slab].sums[token];
    }

    DEVICE void take(f32 &squares) {
        EACH(n, 2 * SLAB) set_two_steps(b, n, next[n]);
        EACH(column, 2) scales[column] = __shfl_sync(ALL_LANES, next_sums.x, (lane() % 4 * 2 + column) * 4);
        squares += next_sums.y;
    }

    static DEVICE f32 gather_squares(f32 squares) { return squares; }

    template <class F> DEVICE void multiply(f32 (&sums)[4], const u8 *tiles, u32 first, u32 end) const {
        multiply_stage<F>(sums, b, tiles, first, end);
    }

    template <class F> DEVICE void add(f32 *partial, const f32 (&sums)[4], u32 tokens) const {
        f32 *own = partial + lane() % 4 * 2 * PANEL + lane() / 4;
        const auto exists = [&](u32 i) { return lane() % 4 * 2 + i % 2 < tokens; };
        f32 totals[4];
        EACH(i, 4) totals[i] = exists(i) ? own[i % 2 * PANEL + i / 2 * 8] : 0.0f;
        EACH(i, 4) totals[i] += sums[i] * scales[i % 2];
        EACH(i, 4) {
            if (exists(i)) own[i % 2 * PANEL + i / 2 * 8] = totals[i];
        }
    }
};

// A warp's share of its block's work. A slot is a panel, or with a gate each panel has two: its own, then the gate's.
// The warps form teams, which divide the slots. A team's members divide its units: each slab of each slot, by slab.
struct Share {
    u32 member, first_slot, slots, first_unit, end_unit;

    DEVICE Share(const StreamArgs &args, u32 rows, u32 warp) : member(warp & ((1 << args.sharing) - 1)) {
        const u32 all = divide_up(rows, PANEL) << args.product.has_gate, first_warp = warp - member;
        first_slot = all * first_warp / WARPS, slots = all * (first_warp + (1 << args.sharing)) / WARPS - first_slot;
        const u32 units = divide_up(args.ring.chunks, SLAB) * slots;
        first_unit = units * member >> args.sharing, end_unit = units * (member + 1) >> args.sharing;
    }

    DEVICE u32 slot_of(u32 unit, u32 slab) const { return first_slot + unit - slab * slots; }
};

// Fills a ring in the order in which it is emptied: by slab, by slot, and by stage. Every 32 stages, each lane works
// out where one of the next lies, which leaves next to nothing to do for each.
struct Feeder {
    const StreamArgs &args;
    u32 next = 0, own_bytes, own_matrix;
    u64 own_address;

    static DEVICE u64 *own_matrices() { return own_board().notes.matrices + threadIdx.x / LANES * 2; }

    // Finds the place within a matrix, since an expert's may not be known yet. Gives this lane's slab.
    DEVICE u32 look_ahead(const Share &share, u32 first_panel) {
        const u32 span = args.ring.span, chunks = args.ring.chunks, has_gate = args.product.has_gate;
        const u32 unit = share.first_unit + (next + lane()) * span / SLAB;
        const u32 slab = unit / greatest(share.slots, 1u), slot = share.slot_of(unit, slab);
        const u32 chunk = slab * SLAB + lane() * span % SLAB;
        own_bytes = unit < share.end_unit && chunk < chunks ? least(span, chunks - chunk) * args.ring.chunk_bytes : 0;
        own_address = (u64(first_panel + (slot >> has_gate)) * chunks + chunk) * args.ring.chunk_bytes;
        own_matrix = slot & has_gate;
        return slab;
    }

    DEVICE void start(Ring &ring, i64 matrix, u32 stages) {
        if (matrix < 0) return;
        u64 *matrices = own_matrices();
        if (lane() <= args.product.has_gate) matrices[lane()] = locate(args.product.matrices[lane()], matrix);
        __syncwarp();
        own_address += matrices[own_matrix];
        fill(ring, stages);
    }

    DEVICE void fill(Ring &ring, u32 stages) {
#pragma unroll 1
        while (next < stages) send(ring);
    }

    DEVICE void feed(Ring &ring) {
        if (next % LANES == 0) {
            const Notes &notes = own_board().notes;
            look_ahead({args, notes.rows, threadIdx.x / LANES}, notes.first_panel);
            own_address += own_matrices()[own_matrix];
        }
        send(ring);
    }

    DEVICE void send(Ring &ring) {
        ring.refill(__shfl_sync(ALL_LANES, own_address, next), __shfl_sync(ALL_LANES, own_bytes, next));
        ring.commit();
        next++;
    }
};

// Adds up what the warps that shared a panel left, `stride` floats apart.
DEVICE Quad add_shares(const f32 *first, u32 stride, u32 sharers) {
    Quad total{};
#pragma unroll 8
    for (u32 sharer = 0; sharer < sharers; sharer++) {
        const Quad own = *reinterpret_cast<const Quad *>(first + sharer * stride);
        EACH(i, 4) total[i] += own[i];
    }
    return total;
}

// The token of a finisher, and this lane's first row within the part.
template <class Tokens> struct Finisher {
    u32 token, row;

    DEVICE explicit Finisher(u32 index)
        : token(Tokens::TOKENS == 1 ? 0 : index), row(4 * (lane() + (Tokens::TOKENS == 1 ? index * LANES : 0))) {}
};

template <class Tokens> DEVICE void finish_product() {
    constexpr u32 FINISHERS = Tokens::FINISHERS;
    const Notes &notes = own_board().notes;
    const StreamArgs &args = *shared_at<StreamArgs>(notes.args);
    const Product &product = args.product;
    const u32 tokens = Tokens::TOKENS == 1 ? 1 : product.tokens, has_gate = product.has_gate, own_warp = warp();
    if (Tokens::TOKENS == 1 ? 4 * LANES * own_warp >= notes.rows : own_warp >= tokens) return;
    const auto [token, row] = Finisher<Tokens>(own_warp);
    const u32 count = quad_count(row, notes.rows);
    const u64 result = notes.result + u64(token) * product.rows + row;
    const u64 *sinks = shared_at<u64>(notes.sinks) + threadIdx.x;
    const Operands *operands = shared_at<Operands>(notes.sinks + FINISHERS * LANES * sizeof(u64)) + threadIdx.x;
    Values<1> values{{}, {result}, {count}};
    Quad gates[1]{};
    if (count && notes.has_matrix) {
        const u32 slot_floats = tokens * PANEL, sharers = 1 << args.sharing;
        const f32 *sums =
            shared_at<f32>(notes.partials) + (row / PANEL << has_gate) * slot_floats + token * PANEL + row % PANEL;
        values.quads[0] = add_shares(sums, notes.sharer_floats, sharers);
        if (has_gate) gates[0] = add_shares(sums + slot_floats, notes.sharer_floats, sharers);
        if (args.input.is_normalised) {
            const Quad total = add_shares(notes.squares + token * WARPS, 4, WARPS / 4);
            const f32 scale = norm_scale((total[0] + total[1]) + (total[2] + total[3]), product.depth, args.input.eps);
            EACH(i, 4) values.quads[0][i] *= scale, gates[0][i] *= scale;
        }
    }
    run_stages(product.chain, values, gates, [&](u32 stage, u32) {
        if (stage < args.ready_stages) return operands[stage * FINISHERS * LANES];
        const Stage &own = product.chain.stages[stage];
        return own.operand.rank || own.kind == STAGE_ROPE ? gather_late(own, result, count) : Operands{};
    });
    store_quad_at(*sinks, product.chain.sink, result, count, values.quads[0]);
}

template <class Tokens, Formats FORMATS> DEVICE void stream_product(const Turn<StreamArgs> &job) {
    const StreamArgs &args = job.args;
    const Product &product = args.product;
    const Task &task = job.task;
    const u32 tokens = Tokens::TOKENS == 1 ? 1 : product.tokens, own_warp = warp();
    const u32 group = job.block < args.parts ? 0 : job.block / args.parts, part = job.block - group * args.parts;
    const u32 first_panel = part * args.panels + least(part, args.longer_parts) * args.unit;
    const u32 first_row = first_panel * PANEL, sharers = 1 << args.sharing;
    const u32 end_row =
        least(first_row + (args.panels + (part < args.longer_parts ? args.unit : 0)) * PANEL, product.rows);
    const Share share(args, end_row - first_row, own_warp);

    // Shared memory: the rings, the sums as [sharer][slot][token][row], and the epilogue's places and operands.
    u8 *rings = job.scratch();
    Ring ring(rings, args.ring, own_warp);
    f32 *partials = reinterpret_cast<f32 *>(rings + RING_HEAD_BYTES + WARPS * ring.stages * ring.stage_bytes);
    const u32 slot_floats = tokens * PANEL,
              sharer_floats = (divide_up(end_row - first_row, PANEL) << product.has_gate) * slot_floats;
    u64 *sinks = reinterpret_cast<u64 *>(partials + sharers * sharer_floats) + lane();
    Operands *operands = reinterpret_cast<Operands *>(sinks - lane() + Tokens::FINISHERS * LANES) + lane();

    // All that can be worked out is, before the wait.
    Tokens input(args, group);
    Feeder feeder{args};
    u32 slab = uniform(feeder.look_ahead(share, first_panel)), slot = share.slot_of(share.first_unit, slab);
    const bool has_experts = product.experts.layout.rank, starts_early = task.weights_need != task.needs;
    const auto choose = [&]() -> i64 { return has_experts ? load_id(product.experts, group, -1) : group; };
    i64 matrix = 0;
    if (starts_early) {
        if (task.weights_need) job.watch(task.weights_need), __syncthreads();
        feeder.start(ring, matrix = choose(), Tokens::TOKENS == 1 || own_warp == 0);
    }
    const u32 finisher = own_warp % Tokens::FINISHERS;
    const auto [token, row] = Finisher<Tokens>(finisher);
    const u32 count = token < tokens ? quad_count(first_row + row, end_row) : 0;
    const u64 result = (u64(group) * tokens + token) * product.rows + first_row + row;
    Notes &notes = own_board().notes;
    if (threadIdx.x == 0) {
        notes.result = result, notes.first_panel = first_panel, notes.rows = end_row - first_row;
        notes.sharer_floats = sharer_floats, notes.args = task.offset, notes.rings = task.scratch;
        notes.partials = place_of(partials), notes.sinks = place_of(sinks);
    }
    // Several tokens wait long, for their slabs to be made. Meanwhile the warps take turns to ask, at memory's pace.
    const u32 pace = ring.stage_bytes / BYTES_PER_CYCLE;
    u32 due = cycles() + own_warp * pace;
    const auto ask = [&] {
        if (!starts_early || matrix < 0 || feeder.next == ring.stages) return false;
        if (__shfl_sync(ALL_LANES, i32(cycles() - due) >= 0, 0)) feeder.send(ring), due += WARPS * pace;
        return true;
    };
    if constexpr (Tokens::TOKENS > 1) job.pass_time(ask);
    job.wait(Tokens::TOKENS == 1 ? task.needs : 0);

    input.fetch_some(args, slab), input.fetch_rest(args, slab);
    if (!starts_early) feeder.start(ring, matrix = choose(), 0);
    if (threadIdx.x == 0) notes.has_matrix = matrix >= 0;
    u32 left = matrix >= 0 ? share.end_unit - share.first_unit : 0;
    if (left) feeder.fill(ring, 1);
    // While the input is on its way, a finisher's warps each get ready one stage of its epilogue, and the last its
    // store.
    constexpr u32 READY_STAGES = WARPS / Tokens::FINISHERS - 1;
    if (const u32 stage = own_warp / Tokens::FINISHERS; stage == READY_STAGES) {
        sinks[finisher * LANES] = locate_quad(product.chain.sink, result, count);
    } else if (stage < args.ready_stages) {
        operands[own_warp * LANES] = gather(product.chain.stages[stage], result, count);
    }
    if (left) feeder.fill(ring, ring.stages);
    f32 *own_partials = partials + share.member * sharer_floats;
#pragma unroll 1
    for (u32 index = 4 * lane(); index < share.slots * slot_floats; index += 4 * LANES)
        *reinterpret_cast<Quad *>(own_partials + share.first_slot * slot_floats + index) = {};
    __syncwarp();
    f32 own_squares = 0.0f;
    while (left) {
        f32 squares = 0.0f;
        input.take(squares);
        // Several warps may take a slab, and its squares count once.
        if (slot == 0) own_squares += squares;
        const u32 chunks = args.ring.chunks - slab * SLAB, end = least(slot + left, share.first_slot + share.slots);
        left -= end - slot, slab++;
        if (left) input.fetch_some(args, slab);
        with_format<FORMATS>(product.matrices[0].dtype, [&](auto format) {
            using F = decltype(format);
#pragma unroll 1
            for (; slot < end; slot++) {
                f32 sums[4] = {};
                EACH(stage, SLAB / Tile<F>::SPAN) {
                    ring.wait();
                    if (stage * Tile<F>::SPAN < chunks)
                        input.template multiply<F>(sums, ring.tiles(), stage * Tile<F>::SPAN, chunks);
                    feeder.feed(ring);
                }
                input.template add<F>(own_partials + slot * slot_floats, sums, tokens);
            }
        });
        if (!left) break;
        input.fetch_rest(args, slab), slot = share.first_slot;
    }
    if (args.input.is_normalised) {
        constexpr u32 LANES_PER_TOKEN = LANES / Tokens::TOKENS;
        own_squares = Tokens::gather_squares(own_squares);
        if (lane() % LANES_PER_TOKEN == 0)
            notes.squares[lane() / LANES_PER_TOKEN * WARPS + threadIdx.x / LANES] = own_squares;
    }
    Ring::close(shared_at<u8>(notes.rings), args.ring.stages);
    __syncthreads();
    finish_product<Tokens>();
}
