// A recurrence's short convolution. A warp takes 128 channels, and runs of tokens that are no shorter than a state.
// So only the first run reads the state, and whoever has that run also stores the next.
#pragma once

#include "recurrence.cuh"

// A thread's four channels of one sequence.
struct Channels {
    u32 first, count, sharer;
    Sequence sequence;

    template <class AnyJob> DEVICE explicit Channels(const AnyJob &job) {
        const ConvolutionArgs &args = job.args;
        const u32 across = divide_up(args.channels, 4 * LANES), item = job.thread() / LANES;
        const u32 share = item / across, index = share / args.sharers;
        first = 4 * ((item - share * across) * LANES + lane()), sharer = share - index * args.sharers;
        count = quad_count(first, args.channels), sequence = {};
        job.wait_for_weights();
        if (index < args.sequences.count) sequence = sequence_of(args.sequences, index);
        sequence.loads &= sharer == 0 && count, sequence.stores &= sharer == 0 && count;
    }

    DEVICE u64 result(const ConvolutionArgs &args, u32 token) const {
        return u64(sequence.start + token) * args.channels + first;
    }
};

// For a width of 4 and dense, aligned `f32`, as in every model. A thread has N tokens on their way at once.
template <u32 N, class AnyJob> DEVICE void convolve_by_four(const AnyJob &job) {
    const ConvolutionArgs &args = job.args;
    const Sequences &all = args.sequences;
    const Channels own(job);
    const Sequence &sequence = own.sequence;
    const u64 states = all.states.heads.address + own.first * all.states.row_stride;
    const auto input = [&](u32 token) {
        const u64 address = args.x.heads.address + (sequence.start + token) * args.x.row_stride + 4 * own.first;
        return own.count && token < sequence.tokens ? *global<Quad>(address) : Quad{};
    };
    const u32 start = own.sharer * args.run, count = all.has_results ? own.count : 0;
    Ahead ahead;
    if (N == 1) ahead.find(all.chain, own.result(args, start), start < sequence.tokens ? count : 0), ahead.expect();
    // Each channel's weights; and the last three tokens, which a state keeps channel by channel.
    Quad taps[4] = {}, old[3] = {}, window[N + 3];
    if (own.count)
        EACH(i, 4) taps[i] = *global<Quad>(args.weights.heads.address + (own.first + i) * args.weights.row_stride);
    if (sequence.loads)
        EACH(n, 3) old[n] = global<Quad>(states + sequence.from)[n];
    job.wait();
    EACH(place, 12) window[place % 3][place / 3] = old[place / 4][place % 4];

    if (sequence.stores) {
        Quad last[3], next[3];
        EACH(n, 3) {
            const u32 time = sequence.tokens + n;
            last[n] = time == 0 ? window[0] : time == 1 ? window[1] : time == 2 ? window[2] : input(time - 3);
        }
        EACH(place, 12) next[place / 4][place % 4] = last[place % 3][place / 3];
        EACH(n, 3) global<Quad>(states + sequence.to)[n] = next[n];
    }
#pragma unroll 1
    for (u32 run = start; all.has_results && run < sequence.tokens; run += args.sharers * args.run) {
        if (run > 0)
            EACH(n, 3) window[n] = input(run + n - 3);
#pragma unroll 1
        for (u32 token = run, end = least(run + args.run, sequence.tokens); token < end; token += N) {
            if (N == 1 && token > start) ahead.find(all.chain, own.result(args, token), count);
            EACH(n, N) window[3 + n] = input(token + n);
            if (N == 1) ahead.fetch(all.chain);
            Values<N> results{};
            EACH_VALUE(n, i)
                EACH(tap, 4) results.quads[n][i] += window[n + tap][i] * taps[i][tap];
            EACH(n, 3) window[n] = window[n + N];
            if constexpr (N == 1) {
                ahead.finish(all.chain, results.quads[0]);
            } else {
                EACH(n, N) {
                    results.index[n] = own.result(args, token + n);
                    results.count[n] = token + n < end ? count : 0;
                }
                Quad no_gate[N]{};
                finish(all.chain, results, no_gate);
            }
        }
    }
}

// For any width, type and layout.
DEVICE void convolve_anyhow(const Job<ConvolutionArgs> &job) {
    const ConvolutionArgs &args = job.args;
    const Sequences &all = args.sequences;
    const Channels own(job);
    const Sequence &sequence = own.sequence;
    const Matrix x(args.x, 0), weights(args.weights, 0), states(all.states, 0);
    const u32 kept = args.width - 1;
    job.wait();
    // The values at a time, which counts from the state's first.
    const auto at = [&](u32 time) {
        if (time >= kept) return x.quad(sequence.start + time - kept, own.first, args.channels);
        Quad quad;
        EACH(i, 4) {
            const bool exists = sequence.loads && i < own.count;
            quad[i] = exists ? *global<f32>(states.at(own.first + i, time) + sequence.from) : 0.0f;
        }
        return quad;
    };
    for (u32 run = own.sharer * args.run; all.has_results && run < sequence.tokens; run += args.sharers * args.run) {
        for (u32 token = run; token < least(run + args.run, sequence.tokens); token++) {
            Quad result{};
            for (u32 tap = 0; tap < args.width; tap++) {
                const Quad values = at(token + tap);
                EACH(i, 4) result[i] += i < own.count ? values[i] * weights.value(own.first + i, tap) : 0.0f;
            }
            Ahead().run(all.chain, result, own.result(args, token), own.count);
        }
    }
    for (u32 time = 0; sequence.stores && time < kept; time++) {
        const Quad values = at(sequence.tokens + time);
        EACH(i, 4) {
            if (i < own.count) *global<f32>(states.at(own.first + i, time) + sequence.to) = values[i];
        }
    }
}
