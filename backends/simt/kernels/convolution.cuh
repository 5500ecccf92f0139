// A recurrence's short convolution. A warp takes 128 channels, and runs of tokens that are no shorter than a state.
// So only the first run reads the state, and whoever has that run also stores the next.
#pragma once

#include "recurrence.cuh"

// A thread has N tokens on their way at once.
template <u32 N, class AnyJob> DEVICE void convolve(const AnyJob &job) {
    const ConvolutionArgs &args = job.args;
    const Sequences &all = args.sequences;
    const u32 across = divide_up(args.channels, 4 * LANES), item = job.thread() / LANES, kept = args.width - 1;
    const u32 index = item / across / args.sharers, sharer = item / across % args.sharers;
    const u32 channel = 4 * (item % across * LANES + lane());
    const u32 count = index < all.count ? quad_count(channel, args.channels) : 0;
    const Matrix x(args.x, 0), weights(args.weights, 0), states(all.states, 0);
    job.wait_for_weights();
    const Sequence sequence(all, least(index, all.count - 1));
    // With the usual width, each channel's weights, and the four channels' state as it lies in memory.
    Quad taps[4] = {}, old[3] = {};
    if (args.is_usual && count) {
        EACH(i, 4) taps[i] = *global<Quad>(weights.at(channel + i, 0));
        if (sharer == 0 && sequence.loads)
            EACH(n, 3) old[n] = global<Quad>(states.at(channel, 0) + sequence.from)[n];
    }
    if (N == 1 && all.has_results) expect(all.chain, u64(sequence.start) * args.channels + channel, count);
    job.wait();
    if (index >= all.count) return;

    // The values at a time, which counts from the state's first.
    const auto at = [&](u32 time) {
        Quad quad{};
        if (time >= kept) return time - kept < sequence.tokens ? x.quad(sequence.start + time - kept, channel, args.channels) : quad;
        EACH(i, 4) {
            if (args.is_usual) {
                EACH(n, 3) quad[i] = time == n ? old[(3 * i + n) / 4][(3 * i + n) % 4] : quad[i];
            } else if (sequence.loads && i < count) {
                quad[i] = *global<f32>(states.at(channel + i, time) + sequence.from);
            }
        }
        return quad;
    };
#pragma unroll 1
    for (u32 run = sharer * args.run; all.has_results && run < sequence.tokens; run += args.sharers * args.run) {
        const u32 end = least(run + args.run, sequence.tokens);
#pragma unroll 1
        for (u32 first = run; first < end; first += N) {
            Values<N> results{};
            if (args.is_usual) {
                Quad window[N + 3];
                EACH(n, N + 3) window[n] = at(first + n);
                EACH_VALUE(n, i)
                    EACH(tap, 4) results.quads[n][i] += window[n + tap][i] * taps[i][tap];
            } else {
#pragma unroll 1
                for (u32 tap = 0; tap < args.width; tap++)
                    EACH(n, N) {
                        const Quad own = first + n < end ? at(first + n + tap) : Quad{};
                        EACH(i, 4) results.quads[n][i] += i < count ? own[i] * weights.value(channel + i, tap) : 0.0f;
                    }
            }
            EACH(n, N) {
                results.index[n] = u64(sequence.start + first + n) * args.channels + channel;
                results.count[n] = first + n < end ? count : 0;
            }
            finish_alone(all.chain, results);
        }
    }
    if (sharer > 0 || !sequence.stores || !count) return;
    if (args.is_usual) {
        Quad last[3], next[3];
        EACH(n, 3) last[n] = at(sequence.tokens + n);
        EACH(place, 12) next[place / 4][place % 4] = last[place % 3][place / 3];
        EACH(n, 3) global<Quad>(states.at(channel, 0) + sequence.to)[n] = next[n];
        return;
    }
#pragma unroll 1
    for (u32 time = 0; time < kept; time++) {
        const Quad own = at(sequence.tokens + time);
        EACH(i, 4) {
            if (i < count) *global<f32>(states.at(channel + i, time) + sequence.to) = own[i];
        }
    }
}
