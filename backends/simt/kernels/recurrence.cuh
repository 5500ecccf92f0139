// What recurrences have in common, and the rows of a state in registers.
//
// Each row of a head's matrix changes by itself, so heads are cut into rows for as many blocks as there are to fill.
// All arithmetic is in f32, token by token. Cutting the tokens into chunks for the tensor cores would round the state.
#pragma once

#include "stages.cuh"
#include "turn.cuh"

// One head's matrix of an operand.
struct Matrix {
    const Matrices &all;
    u64 start;

    DEVICE Matrix(const Matrices &all, u32 head) : all(all), start(locate(all.heads, head)) {}

    DEVICE u64 at(u32 row, u32 column) const { return start + row * all.row_stride + column * all.column_stride; }
    DEVICE f32 value(u32 row, u32 column) const { return load_value(at(row, column), all.heads.dtype); }

    // Zeros take the place of columns from `end` on.
    DEVICE Quad quad(u32 row, u32 column, u32 end) const {
        if (column >= end) return {};
        if (all.is_plain) return *global<Quad>(at(row, column));
        Quad quad;
        EACH(i, 4) quad[i] = column + i < end ? value(row, column + i) : 0.0f;
        return quad;
    }
};

// A sequence whose start is bad has no tokens.
struct Sequence {
    u32 start, tokens;
    // How far its slots lie from the first, in bytes.
    u64 from, to;
    bool loads, stores;

    DEVICE Sequence(const Sequences &all, u32 index) {
        const i64 first = load_integer(all.starts, index);
        const i64 end = index + 1 < all.count ? load_integer(all.starts, index + 1) : all.tokens;
        const i64 ids[2] = {load_integer(all.from.layout, index), load_integer(all.to.layout, index)};
        const bool fits = (index > 0 || first == 0) && 0 <= first && first <= end && end <= all.tokens;
        if (!fits) report(all.from.fault, end > all.tokens || end < first ? end : first, all.tokens);
        start = fits ? first : 0, tokens = fits ? end - first : 0;
        const i64 slots[2] = {checked_id(all.from, ids[0], -1), checked_id(all.to, ids[1], -1)};
        loads = slots[0] >= 0, stores = slots[1] >= 0 && all.stores_states;
        from = slots[0] * all.slot_stride, to = slots[1] * all.slot_stride;
    }
};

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

    DEVICE void load(const RecurrenceArgs &args, const Portion &portion, const Sequence &sequence) {
        Matrix matrix(args.sequences.states, portion.head);
        matrix.start += sequence.from;
        EACH(r, 2) {
            const u32 own = portion.first_row + row() + r;
            EACH(n, 4) rows[r][n] = matrix.quad(own, column(n), sequence.loads && own < portion.end_row ? args.columns : 0);
        }
    }

    DEVICE void store(const RecurrenceArgs &args, const Portion &portion, const Sequence &sequence) const {
        Matrix matrix(args.sequences.states, portion.head);
        matrix.start += sequence.to;
        EACH(r, 2)
            EACH(n, 4) {
                const u32 own = portion.first_row + row() + r;
                if (!sequence.stores || own >= portion.end_row || column(n) >= args.columns) continue;
                if (matrix.all.is_plain) {
                    *global<Quad>(matrix.at(own, column(n))) = rows[r][n];
                    continue;
                }
                EACH(i, 4) {
                    if (column(n) + i < args.columns) *global<f32>(matrix.at(own, column(n) + i)) = rows[r][n][i];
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

// For a token or two of each sequence, with one decay for a head of up to 128 columns. The time is all waiting, so the
// state is fetched as early as may be. A block has up to 128 rows, whose results one warp finishes.
template <class AnyJob> DEVICE void remember_few(const AnyJob &job) {
    using Own = State<8>;
    const RecurrenceArgs &args = job.args;
    const Chain &chain = args.sequences.chain;
    const Portion portion(args, job.block);
    const Matrix queries(args.queries, portion.head), keys(args.keys, portion.head), values(args.values, portion.head);
    const Matrix log_decays(args.log_decays, portion.head), rates(args.rates, portion.head);
    const u32 row = portion.first_row + Own::row(), count = quad_count(portion.first_row + 4 * lane(), portion.end_row);
    const bool is_needed = portion.first_row + warp() * 8 < portion.end_row;
    f32 *results = scratch_of<f32>(job);
    job.wait_for_weights();
    const Sequence sequence(args.sequences, portion.sequence);
    Own state;
    state.load(args, portion, sequence);
    if (warp() == 0 && args.sequences.has_results) expect(chain, portion.result(args, sequence.start) + 4 * lane(), count);
    job.wait();
#pragma unroll 1
    for (u32 token = sequence.start; token < sequence.start + sequence.tokens; token++) {
        f32 *own = results + token % 2 * 4 * LANES;
        if (is_needed) {
            Own::Vector key, query;
            EACH(n, 4) {
                const bool exists = Own::column(n) < args.columns;
                key[n] = exists ? *global<Quad>(keys.at(token, Own::column(n))) : Quad{};
                query[n] = exists ? *global<Quad>(queries.at(token, Own::column(n))) : Quad{};
            }
            const auto value = [&](u32 r) { return values.value(token, least(row + r, portion.end_row - 1)); };
            const float2 both{value(0), value(1)};
            const f32 log_decay = log_decays.value(token, 0), rate = rates.value(token, 0);
            state.learn(args.is_delta, key, expf(log_decay), rate, both);
            EACH(r, 2) {
                const f32 sum = across_lanes(state.dot(r, query), Sum{}, 8);
                if (lane() % 8 == 0) own[Own::row() + r] = sum * args.scale;
            }
        }
        if (token + 1 == sequence.start + sequence.tokens) state.store(args, portion, sequence);
        __syncthreads();
        if (warp() == 0 && args.sequences.has_results) {
            const Quad quad = count ? reinterpret_cast<Quad *>(own)[lane()] : Quad{};
            Values<1> finished{{quad}, {portion.result(args, token) + 4 * lane()}, {count}};
            finish_alone(chain, finished);
        }
    }
    if (sequence.tokens == 0) state.store(args, portion, sequence);
}
