// What recurrences have in common, and the rows of a state in registers.
//
// Each row of a head's matrix changes by itself, so heads are cut into rows for as many blocks as there are to fill.
// All arithmetic is in f32, token by token. Cutting the tokens into chunks for the tensor cores would round the state.
#pragma once

#include "ahead.cuh"
#include "turn.cuh"

OUT_OF_LINE u64 start_of(const Matrices &all, u32 head) { return locate(all.heads, head); }

OUT_OF_LINE Quad gather_columns(const Matrices &all, u64 first, u32 count) {
    Quad quad;
    EACH(i, 4) quad[i] = i < count ? load_value(first + i * all.column_stride, all.heads.dtype) : 0.0f;
    return quad;
}

// One head's matrix of an operand.
struct Matrix {
    const Matrices &all;
    u64 start;

    DEVICE Matrix(const Matrices &all, u32 head) : all(all), start(start_of(all, head)) {}
    DEVICE Matrix(const Matrices *all, u64 start) : all(*all), start(start) {}

    DEVICE u64 at(u32 row, u32 column) const { return start + row * all.row_stride + column * all.column_stride; }
    DEVICE f32 value(u32 row, u32 column) const { return load_value(at(row, column), all.heads.dtype); }

    // Zeros take the place of columns from `end` on.
    template <bool IS_PLAIN = false> DEVICE Quad quad(u32 row, u32 column, u32 end) const {
        if (column >= end) return {};
        if (IS_PLAIN || all.is_plain) return *global<Quad>(start + row * all.row_stride + 4 * column);
        return gather_columns(all, at(row, column), end - column);
    }
};

// A sequence whose start is bad has no tokens.
struct Sequence {
    u32 start, tokens;
    // How far its slots lie from the first, in bytes.
    u64 from, to;
    bool loads, stores;
};

OUT_OF_LINE Sequence sequence_of(const Sequences &all, u32 index) {
    const bool is_last = index + 1 == all.count;
    const u64 places[4] = {locate(all.starts, index), locate(all.starts, index + !is_last),
                           locate(all.from.layout, index), locate(all.to.layout, index)};
    const i64 first = integer_at(places[0], all.starts.dtype), next = integer_at(places[1], all.starts.dtype);
    const i64 ids[2] = {integer_at(places[2], all.from.layout.dtype), integer_at(places[3], all.to.layout.dtype)};
    const i64 end = is_last ? all.tokens : next;
    const bool fits = (index > 0 || first == 0) && 0 <= first && first <= end && end <= all.tokens;
    if (!fits) report(all.from.fault, end > all.tokens || end < first ? end : first, all.tokens);
    const i64 from = checked_id(all.from, ids[0], -1), to = checked_id(all.to, ids[1], -1);
    return {u32(fits ? first : 0),
            u32(fits ? end - first : 0),
            from * all.slot_stride,
            to * all.slot_stride,
            from >= 0,
            to >= 0 && all.stores_states};
}

// The sequence, the head and the rows of a block.
struct Portion {
    u32 sequence, head, first_row, end_row;

    DEVICE Portion(const RecurrenceArgs &args, u32 block) {
        const u32 across = divide_up(args.rows, args.block_rows);
        sequence = block / across / args.heads, head = block / across % args.heads;
        first_row = block % across * args.block_rows, end_row = least(first_row + args.block_rows, args.rows);
    }

    // The index among all results of a token's first.
    DEVICE u64 result(const RecurrenceArgs &args, u32 token) const {
        return (u64(token) * args.heads + head) * args.rows + first_row;
    }
};

// A thread's part of a state: 16 columns of two rows. SHARERS neighbouring lanes have the same rows.
template <u32 SHARERS> struct State {
    static constexpr u32 COLUMNS = 16 * SHARERS;
    using Vector = Quad[4];
    Quad rows[2][4];

    static DEVICE u32 row() { return threadIdx.x / SHARERS * 2; }
    static DEVICE u32 column(u32 n) { return 4 * (n * SHARERS + threadIdx.x % SHARERS); }

    template <bool IS_PLAIN>
    DEVICE void load(const RecurrenceArgs &args, const Portion &portion, const Sequence &sequence, Matrix matrix) {
        matrix.start += sequence.from;
        EACH(r, 2) {
            const u32 own = portion.first_row + row() + r;
            const u32 end = sequence.loads && own < portion.end_row ? args.columns : 0;
            EACH(n, 4) rows[r][n] = matrix.quad<IS_PLAIN>(own, column(n), end);
        }
    }

    template <bool IS_PLAIN>
    DEVICE void store(const RecurrenceArgs &args, const Portion &portion, const Sequence &sequence,
                      Matrix matrix) const {
        matrix.start += sequence.to;
        EACH(r, 2)
            EACH(n, 4) {
                const u32 own = portion.first_row + row() + r;
                if (!sequence.stores || own >= portion.end_row || column(n) >= args.columns) continue;
                if (IS_PLAIN || matrix.all.is_plain) {
                    *global<Quad>(matrix.start + own * matrix.all.row_stride + 4 * column(n)) = rows[r][n];
                } else if constexpr (!IS_PLAIN) {
                    EACH(i, 4) {
                        if (column(n) + i < args.columns) *global<f32>(matrix.at(own, column(n) + i)) = rows[r][n][i];
                    }
                }
            }
    }

    // This thread's terms of a row's product with a vector.
    DEVICE f32 dot(u32 r, const Vector &vector) const {
        f32 sums[2] = {};
        EACH(n, 4)
            EACH(i, 4) sums[i % 2] += rows[r][n][i] * vector[n][i];
        return sums[0] + sums[1];
    }

    DEVICE void decay(const Vector &decays) {
        EACH(r, 2)
            EACH(n, 4)
                EACH(i, 4) rows[r][n][i] *= decays[n][i];
    }

    // Decays all columns alike, and adds the rows' values for a key. The decay's products need not wait for the
    // shuffles, so they fill that time.
    DEVICE void learn(bool is_delta, const Vector &key, f32 decay, f32 rate, const float2 &values) {
        f32 changes[2] = {values.x, values.y};
        if (is_delta)
            EACH(r, 2) changes[r] -= decay * across_lanes(dot(r, key), Sum{}, SHARERS);
        EACH(r, 2)
            EACH(n, 4)
                EACH(i, 4) rows[r][n][i] = fmaf(changes[r] * rate, key[n][i], rows[r][n][i] * decay);
    }
};

// The rest is for a token or two of each sequence, with plain rows and one decay for a head of up to 128 columns. A
// block has up to 128 rows, whose results one warp finishes.
using PlainState = State<8>;

// Where a head starts in each operand, and last in the states. Registers are for the state, so this goes to shared
// memory.
DEVICE void find_starts(u64 *starts, const RecurrenceArgs &args, u32 head) {
    const Matrices *operands = &args.queries;
    if (threadIdx.x < 6)
        starts[threadIdx.x] = start_of(threadIdx.x < 5 ? operands[threadIdx.x] : args.sequences.states, head);
    __syncthreads();
}

// Gives the results of the thread's two rows.
DEVICE float2 absorb_token(PlainState &state, const RecurrenceArgs &args, const u64 *starts, u32 token,
                           const Portion &portion) {
    const auto operand = [&](u32 index) { return Matrix(&args.queries + index, starts[index]); };
    const Matrix queries = operand(0), keys = operand(1), log_decays = operand(2), values = operand(3),
                 rates = operand(4);
    PlainState::Vector key, query;
    EACH(n, 4) {
        key[n] = keys.quad<true>(token, PlainState::column(n), args.columns);
        query[n] = queries.quad<true>(token, PlainState::column(n), args.columns);
    }
    const u32 row = portion.first_row + PlainState::row(), last_row = portion.end_row - 1;
    const auto value = [&](const Matrix &matrix, u32 column) { return *global<f32>(matrix.at(token, column)); };
    const float2 both{value(values, least(row, last_row)), value(values, least(row + 1, last_row))};
    const f32 log_decay = value(log_decays, 0), rate = value(rates, 0);
    state.learn(args.is_delta, key, expf(log_decay), rate, both);
    const auto result = [&](u32 r) { return across_lanes(state.dot(r, query), Sum{}, 8) * args.scale; };
    return {result(0), result(1)};
}

// For a few sequences. The time is all waiting, so the state is fetched as early as may be.
template <class AnyJob> DEVICE void remember_few(const AnyJob &job) {
    const RecurrenceArgs &args = job.args;
    const Chain &chain = args.sequences.chain;
    const Portion portion(args, job.block);
    const bool is_needed = portion.first_row + warp() * 8 < portion.end_row;
    // The last warp is the likeliest to have no rows.
    const bool finishes = warp() == blockDim.x / LANES - 1 && args.sequences.has_results;
    f32 *results = scratch_of<f32>(job);
    job.wait_for_weights();
    const Sequence sequence = sequence_of(args.sequences, portion.sequence);
    u64 *starts = reinterpret_cast<u64 *>(results + 2 * 4 * LANES);
    find_starts(starts, args, portion.head);
    const u32 end = sequence.start + sequence.tokens;
    const u32 count = finishes ? quad_count(portion.first_row + 4 * lane(), portion.end_row) : 0;
    Ahead ahead;
    ahead.find(chain, portion.result(args, sequence.start) + 4 * lane(), count);
    ahead.expect();
    PlainState state;
    state.load<true>(args, portion, sequence, {&args.sequences.states, starts[5]});
    job.wait();
#pragma unroll 1
    for (u32 token = sequence.start;;) {
        f32 *own = results + token % 2 * 4 * LANES;
        if (is_needed && token < end) {
            const float2 both = absorb_token(state, args, starts, token, portion);
            if (lane() % 8 == 0) *reinterpret_cast<float2 *>(own + PlainState::row()) = both;
        }
        if (token < end) ahead.fetch(chain);
        if (token + 1 >= end) state.store<true>(args, portion, sequence, {&args.sequences.states, starts[5]});
        __syncthreads();
        if (finishes && token < end) ahead.finish(chain, ahead.count ? reinterpret_cast<Quad *>(own)[lane()] : Quad{});
        if (++token >= end) return;
        ahead.find(chain, ahead.index + u64(args.heads) * args.rows, ahead.count);
    }
}
