// The short causal convolution, with its epilogue. Bound by memory.
//
// A thread takes a channel, and runs of `RUN` tokens by turns with the sequence's other threads. Only a sequence's first
// run reaches back into the state, so the thread that has it also stores the new one.

#include "recurrence/sequences.glsl"

layout(constant_id = 100) const uint SOURCE = 0;
layout(constant_id = 101) const uint WEIGHTS = 0;
layout(constant_id = 102) const uint WIDTH = 4;
layout(constant_id = 103) const uint RUN = 8;

// Divisors: the channels, and the threads that share one in a sequence.
const uint CHANNELS = ARGS + 2, SHARERS = ARGS + 4;
const uint TAIL = WIDTH - 1;

// The value at a place of the old state followed by the sequence's tokens.
float value_at(Sequence sequence, uint channel, uint place) {
    if (place >= TAIL) return load(SOURCE, (sequence.first + place - TAIL) * arg(CHANNELS) + channel).x;
    return sequence.from == NO_ID ? 0 : load(STATES, (sequence.from * arg(CHANNELS) + channel) * TAIL + place).x;
}

void main() {
    uint channel, sharer, index = divide(divide(GROUP * THREADS + THREAD, CHANNELS, channel), SHARERS, sharer);
    if (GROUP >= GROUPS || index >= arg(ARGS + 1)) return;
    float weights[WIDTH], window[TAIL + RUN], state[WIDTH];
    [[unroll]] for (uint i = 0; i < WIDTH; i++) weights[i] = load(WEIGHTS, channel * WIDTH + i).x;
    Sequence sequence = find_sequence(index);
    uint tokens = sequence.end - sequence.first;
    bool stores = STORES_STATES && sharer == 0 && sequence.to != NO_ID;
    [[unroll]] for (uint i = 0; i < TAIL; i++) if (stores) state[i] = value_at(sequence, channel, tokens + i);

    for (uint first = sharer * RUN; HAS_RESULTS && first < tokens; first += arg(SHARERS) * RUN) {
        [[unroll]] for (uint i = 0; i < TAIL + RUN; i++) {
            window[i] = value_at(sequence, channel, min(first + i, TAIL + tokens - 1));
        }
        [[unroll]] for (uint token = 0; token < AHEAD; token++) {
            read_ahead(token, (sequence.first + min(first + token, tokens - 1)) * arg(CHANNELS) + channel);
        }
        [[unroll]] for (uint token = 0; token < RUN; token++) {
            float sum = 0;
            [[unroll]] for (uint i = 0; i < WIDTH; i++) sum += window[token + i] * weights[i];
            if (first + token < tokens) give(token, (sequence.first + first + token) * arg(CHANNELS) + channel, sum);
        }
    }
    [[unroll]] for (uint i = 0; i < TAIL; i++) {
        if (stores) store(STATES, (sequence.to * arg(CHANNELS) + channel) * TAIL + i, vec4(state[i]));
    }
}
