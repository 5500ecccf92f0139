// Recurrences over many tokens.
//
// Each token waits for the one before it, so the warps that hold the state do nothing else. While they work on one
// chunk of tokens, as many others bring the next into shared memory, and as many again finish the results of the last.

#include "convolution.cuh"

constexpr u32 HOLDERS = STATE_WARPS * LANES;

// One of two in shared memory. The host follows its sizes.
template <u32 SHARERS> struct Chunk {
    using Own = State<SHARERS>;
    // The spare four keep the lanes of a store in different banks.
    static constexpr u32 QUADS = Own::COLUMNS / 4, ROWS = 2 * HOLDERS / SHARERS, PITCH = ROWS + 4;

    // For each token: its key, query and decays; its values; each sharer's terms of its results; its decay and rate.
    Quad *vectors;
    f32 *values, *terms;
    float2 *scalars;
    u32 kinds;

    DEVICE Chunk(const Job<RecurrenceArgs> &job, u32 index) : kinds(job.args.log_decays.column_stride ? 3 : 2) {
        const u32 tokens = job.args.chunk, floats = kinds * Own::COLUMNS + ROWS + SHARERS * PITCH + 4;
        vectors = scratch_of<Quad>(job) + index % 2 * tokens * floats / 4;
        values = vectors[tokens * kinds * QUADS].at, terms = values + tokens * ROWS;
        scalars = reinterpret_cast<float2 *>(terms + tokens * SHARERS * PITCH);
    }

    template <bool IS_DELTA> DEVICE void absorb(Own &state, u32 tokens) const {
        kinds == 3 ? absorb<IS_DELTA, true>(state, tokens) : absorb<IS_DELTA, false>(state, tokens);
    }

    template <bool IS_DELTA, bool BY_COLUMN> DEVICE void absorb(Own &state, u32 tokens) const {
        constexpr u32 KINDS = BY_COLUMN ? 3 : 2;
        const auto read = [&](typename Own::Vector &vector, u32 token, u32 kind) {
            EACH(n, 4) vector[n] = vectors[(token * KINDS + kind) * QUADS + Own::column(n) / 4];
        };
        // A token's operands are read before the last token's results are stored, which the compiler may not do.
        typename Own::Vector key, query, decays;
        float2 scalar, value;
        const auto read_next = [&](u32 token) {
            read(key, token, 0);
            scalar = scalars[token], value = *reinterpret_cast<float2 *>(values + token * ROWS + Own::row());
        };
        read_next(0);
#pragma unroll 4
        for (u32 token = 0; token < tokens; token++) {
            read(query, token, 1);
            if constexpr (BY_COLUMN) read(decays, token, 2), state.decay(decays);
            state.learn(IS_DELTA, key, BY_COLUMN ? 1.0f : scalar.x, scalar.y, value);
            read_next(least(token + 1, tokens - 1));
            f32 *own = terms + (token * SHARERS + threadIdx.x % SHARERS) * PITCH + Own::row();
            *reinterpret_cast<float2 *>(own) = {state.dot(0, query), state.dot(1, query)};
        }
    }
};

// What the rest of a block does.
template <u32 SHARERS> struct Server {
    using C = Chunk<SHARERS>;
    const RecurrenceArgs &args;
    const Portion &portion;
    Matrix keys{args.keys, portion.head}, queries{args.queries, portion.head}, values{args.values, portion.head};
    Matrix log_decays{args.log_decays, portion.head}, rates{args.rates, portion.head};
    u32 thread = threadIdx.x % HOLDERS;

    // Copies the columns from `first` up to `end`, as QUADS for each token, of which there are `pitch` apart.
    template <u32 QUADS>
    DEVICE void copy(Quad *to, u32 pitch, const Matrix &from, u32 start, u32 tokens, u32 first, u32 end) const {
        constexpr u32 STEP = HOLDERS / QUADS;
        const u32 column = first + thread % QUADS * 4;
        u64 address = from.at(start + thread / QUADS, column);
        to += thread / QUADS * pitch + thread % QUADS;
        const u64 stride = STEP * from.all.row_stride;
        const bool is_plain = from.all.is_plain;
#pragma unroll 1
        for (u32 token = thread / QUADS; token < tokens; token += STEP, to += STEP * pitch, address += stride) {
            if (is_plain)
                start_copy(to, address, column < end);
            else
                *to = from.quad(start + token, column, end);
        }
    }

    DEVICE void fetch(const C &chunk, u32 start, u32 tokens) const {
        const u32 pitch = chunk.kinds * C::QUADS;
        copy<C::QUADS>(chunk.vectors, pitch, keys, start, tokens, 0, args.columns);
        copy<C::QUADS>(chunk.vectors + C::QUADS, pitch, queries, start, tokens, 0, args.columns);
        copy<C::ROWS / 4>(reinterpret_cast<Quad *>(chunk.values), C::ROWS / 4, values, start, tokens, portion.first_row,
                          portion.end_row);
        commit_copies();
#pragma unroll 1
        for (u32 item = thread; chunk.kinds == 3 && item < tokens * C::QUADS; item += HOLDERS) {
            Quad quad = log_decays.quad(start + item / C::QUADS, item % C::QUADS * 4, args.columns);
            EACH(i, 4) quad[i] = expf(quad[i]);
            chunk.vectors[item / C::QUADS * pitch + 2 * C::QUADS + item % C::QUADS] = quad;
        }
        if (thread < tokens) {
            const f32 log_decay = args.columns ? log_decays.value(start + thread, 0) : 0.0f;
            const f32 rate = rates.value(start + thread, 0);
            chunk.scalars[thread] = {expf(log_decay), rate};
        }
        wait_for_copies(0);
    }

    DEVICE void finish(const C &chunk, u32 start, u32 tokens) const {
        constexpr u32 QUADS = C::ROWS / 4;
#pragma unroll 1
        for (u32 item = thread; item - lane() < tokens * QUADS; item += HOLDERS) {
            const u32 token = least(item / QUADS, tokens - 1), row = item % QUADS * 4;
            const u32 count = item < tokens * QUADS ? quad_count(portion.first_row + row, portion.end_row) : 0;
            Quad result{};
            EACH(sharer, SHARERS) {
                const Quad own = *reinterpret_cast<Quad *>(chunk.terms + (token * SHARERS + sharer) * C::PITCH + row);
                EACH(i, 4) result[i] += own[i];
            }
            EACH(i, 4) result[i] *= args.scale;
            Ahead().run(args.sequences.chain, result, portion.result(args, start + token) + row, count);
        }
    }
};

template <u32 SHARERS> DEVICE void remember_many(const Launch &launch) {
    const Job<RecurrenceArgs> job(launch);
    const RecurrenceArgs &args = job.args;
    const Portion portion(args, job.block);
    const Server<SHARERS> server{args, portion};
    // How many rounds behind the fetching this warp works.
    const u32 lag = warp() / STATE_WARPS == 0 ? 1 : warp() / STATE_WARPS == 1 ? 0 : 2;
    job.wait();
    const Sequence sequence = sequence_of(args.sequences, portion.sequence);
    const u32 chunks = divide_up(sequence.tokens, args.chunk);
    State<SHARERS> state{};
    if (lag == 1) state.template load<false>(args, portion, sequence, {args.sequences.states, portion.head});
#pragma unroll 1
    for (u32 round = 0; round < chunks + 2; round++) {
        if (const u32 index = round - lag; index < chunks) {
            const Chunk<SHARERS> chunk(job, index);
            const u32 start = sequence.start + index * args.chunk;
            const u32 tokens = least(args.chunk, sequence.tokens - index * args.chunk);
            if (lag == 0) server.fetch(chunk, start, tokens);
            if (lag == 1 && args.is_delta) chunk.template absorb<true>(state, tokens);
            if (lag == 1 && !args.is_delta) chunk.template absorb<false>(state, tokens);
            if (lag == 2 && args.sequences.has_results) server.finish(chunk, start, tokens);
        }
        __syncthreads();
    }
    if (lag == 1) state.template store<false>(args, portion, sequence, {args.sequences.states, portion.head});
}

// For a token or two of many sequences. Moving the states bounds it, if blocks are small enough for some to work while
// others start. So a block takes its rows in passes, and its results wait in memory for the last.
KERNEL(remember_in_passes, HOLDERS, 4) {
    const Job<RecurrenceArgs> job(launch);
    const RecurrenceArgs &args = job.args;
    const Portion portion(args, job.block);
    u64 *starts = scratch_of<u64>(job);
    find_starts(starts, args, portion.head);
    job.wait();
    const Sequence sequence = sequence_of(args.sequences, portion.sequence);
    const u32 end = sequence.start + sequence.tokens;
    // The rows of later passes come meanwhile, a line of the cache for each thread.
    for (u32 row = portion.first_row + (HOLDERS + threadIdx.x) / 4; row < portion.end_row; row += HOLDERS / 4) {
        const u32 column = threadIdx.x % 4 * 32;
        if (sequence.loads && column < args.columns)
            prefetch(Matrix(&args.sequences.states, starts[5]).at(row, column) + sequence.from);
    }
    const auto results = [&](u32 token) {
        return global<f32>(args.results) + (u64(token) * args.heads + portion.head) * divide_up(args.rows, 4u) * 4;
    };
#pragma unroll 1
    for (Portion pass = portion; pass.first_row < portion.end_row; pass.first_row += HOLDERS / 4) {
        const Matrix states(&args.sequences.states, starts[5]);
        const u32 row = pass.first_row + PlainState::row();
        PlainState state;
        state.load<true>(args, pass, sequence, states);
#pragma unroll 1
        for (u32 token = sequence.start; token < end; token++) {
            const float2 both = absorb_token(state, args, starts, token, pass);
            if (lane() % 8 == 0 && row < portion.end_row) *reinterpret_cast<float2 *>(results(token) + row) = both;
        }
        state.store<true>(args, pass, sequence, states);
    }
    __syncthreads();
    const u32 row = portion.first_row + 4 * lane(), count = quad_count(row, portion.end_row);
#pragma unroll 1
    for (u32 token = sequence.start + warp(); token < end && args.sequences.has_results; token += STATE_WARPS) {
        const Quad own = count ? *reinterpret_cast<Quad *>(results(token) + row) : Quad{};
        Ahead().run(args.sequences.chain, own, portion.result(args, token) + 4 * lane(), count);
    }
}

KERNEL(remember_32, 3 * HOLDERS) { remember_many<2>(launch); }
KERNEL(remember_128, 3 * HOLDERS) { remember_many<8>(launch); }
KERNEL(remember_512, 3 * HOLDERS) { remember_many<32>(launch); }
KERNEL(convolution_by_four, 128, 3) { convolve_by_four<4>(Job<ConvolutionArgs>(launch)); }
KERNEL(convolution_of_few, 128, 5) { convolve_by_four<1>(Job<ConvolutionArgs>(launch)); }
KERNEL(convolution, 128) { convolve_anyhow(Job<ConvolutionArgs>(launch)); }
