// Linear attention and the gated delta rule: a decaying matrix of state for each head.
//
// The rows of a state do not meet, so a workgroup takes `ROWS` of one head's through all of a sequence's tokens. `LANES`
// neighbouring threads keep a row in registers. Tokens pass through shared memory `BATCH` at a time, and the next batch
// arrives meanwhile. One token is bound by reading and writing the states, and many by the bandwidth of shared memory.

#include "recurrence/sequences.glsl"

// Where each head starts. Before the layout come the strides between its columns and between its tokens.
layout(constant_id = 100) const uint QUERIES = 0;
layout(constant_id = 101) const uint KEYS = 0;
layout(constant_id = 102) const uint COLUMN_DECAYS = 0;
// These are whole layouts. A head has either one decay for a token, or one for each column.
layout(constant_id = 103) const uint HEAD_DECAYS = 0;
layout(constant_id = 104) const uint VALUES = 0;
layout(constant_id = 105) const uint RATES = 0;
layout(constant_id = 106) const bool IS_DELTA = false;
layout(constant_id = 107) const uint WIDTH = 128;
layout(constant_id = 108) const uint LANES = 4;
layout(constant_id = 109) const uint BATCH = 1;
// A thread's quads of a row, which is filled up with zeros.
layout(constant_id = 110) const uint OWN = 8;

// Divisors: the workgroups of a head, and the heads.
const uint BANDS = ARGS + 2, HEADS = ARGS + 4;
#define HEIGHT arg(ARGS + 6)
#define SCALE float_arg(ARGS + 7)

const uint ROWS = THREADS / LANES, QUADS = LANES * OWN;
const uint TURNS = (BATCH * QUADS + THREADS - 1) / THREADS, VALUE_TURNS = (BATCH * ROWS + THREADS - 1) / THREADS;

shared vec4 queries[BATCH * QUADS], keys[BATCH * QUADS], column_decays[COLUMN_DECAYS != 0 ? BATCH * QUADS : 1];
shared float values[BATCH * ROWS], results[BATCH * ROWS];
// Each token's decay and rate.
shared vec2 gates[BATCH];

vec4 state[OWN], next_queries[TURNS], next_keys[TURNS], next_decays[TURNS];
float next_values[VALUE_TURNS];
vec2 next_gates;
Sequence sequence;
uint head, top;

vec4 read_quad(uint view, uint token, uint quad) {
    Address row = advance(locate(view, head), token, arg(args_of(view) - 1));
    vec4 own = vec4(0);
    [[unroll]] for (uint i = 0; i < 4; i += unit_of(view)) {
        if (4 * quad + i >= WIDTH) continue;
        if (unit_of(view) == 4) own = load_at(view, advance(row, quad, type_of(view) == F32 ? 16 : 8));
        else own[i] = load_at(view, advance(row, 4 * quad + i, arg(args_of(view) - 2))).x;
    }
    return own;
}

// The index of a head's scalar for a token of the batch. Tokens past the last stand for the last.
uint head_index(uint first, uint token) { return min(first + token, sequence.end - 1) * arg(HEADS) + head; }

// Threads take a batch's values and results by turns.
uint value_index(uint first, uint turn) {
    uint item = turn * THREADS + THREAD;
    return head_index(first, item / ROWS) * HEIGHT + min(top + item % ROWS, HEIGHT - 1);
}

void request(uint first) {
    if (first >= sequence.end) return;
    [[unroll]] for (uint i = 0; i < TURNS; i++) {
        uint item = i * THREADS + THREAD, token = min(first + item / QUADS, sequence.end - 1);
        if (HAS_RESULTS) next_queries[i] = read_quad(QUERIES, token, item % QUADS);
        next_keys[i] = read_quad(KEYS, token, item % QUADS);
        if (COLUMN_DECAYS != 0) next_decays[i] = read_quad(COLUMN_DECAYS, token, item % QUADS);
    }
    [[unroll]] for (uint i = 0; i < VALUE_TURNS; i++) next_values[i] = load(VALUES, value_index(first, i)).x;
    uint index = head_index(first, THREAD % BATCH);
    next_gates = vec2(HEAD_DECAYS != 0 ? load(HEAD_DECAYS, index).x : 0, load(RATES, index).x);
}

void stage() {
    [[unroll]] for (uint i = 0; i < TURNS; i++) {
        uint item = i * THREADS + THREAD;
        if (item >= BATCH * QUADS) continue;
        if (HAS_RESULTS) queries[item] = next_queries[i];
        keys[item] = next_keys[i];
        if (COLUMN_DECAYS != 0) column_decays[item] = exp(next_decays[i]);
    }
    [[unroll]] for (uint i = 0; i < VALUE_TURNS; i++) {
        if (i * THREADS + THREAD < BATCH * ROWS) values[i * THREADS + THREAD] = next_values[i];
    }
    if (THREAD < BATCH) gates[THREAD] = vec2(exp(next_gates.x), next_gates.y);
}

float row_sum(vec4 own) {
    float sum = sum_of(own);
    [[unroll]] for (uint step = 1; step < LANES; step *= 2) sum += subgroupShuffleXor(sum, step);
    return sum;
}

void take(uint token) {
    uint at = token * QUADS + THREAD % LANES, row = token * ROWS + THREAD / LANES;
    vec4 key[OWN], held = vec4(0), result = vec4(0);
    [[unroll]] for (uint i = 0; i < OWN; i++) {
        key[i] = keys[at + i * LANES];
        state[i] *= COLUMN_DECAYS != 0 ? column_decays[at + i * LANES] : vec4(gates[token].x);
        held += state[i] * key[i];
    }
    float change = gates[token].y * (IS_DELTA ? values[row] - row_sum(held) : values[row]);
    [[unroll]] for (uint i = 0; i < OWN; i++) {
        state[i] += change * key[i];
        if (HAS_RESULTS) result += state[i] * queries[at + i * LANES];
    }
    float sum = HAS_RESULTS ? row_sum(result) : 0;
    if (HAS_RESULTS && THREAD % LANES == 0) results[row] = sum;
}

// Loads or stores the thread's share of a slot.
void move_state(uint slot, bool stores) {
    uint row = top + THREAD / LANES, start = ((slot * arg(HEADS) + head) * HEIGHT + row) * WIDTH;
    if (slot == NO_ID || row >= HEIGHT) return;
    [[unroll]] for (uint i = 0; i < 4 * OWN; i += unit_of(STATES)) {
        uint column = 4 * (i / 4 * LANES + THREAD % LANES) + i % 4;
        if (column >= WIDTH) continue;
        if (stores) store(STATES, start + column, unit_of(STATES) == 4 ? state[i / 4] : vec4(state[i / 4][i % 4]));
        else if (unit_of(STATES) == 4) state[i / 4] = load(STATES, start + column);
        else state[i / 4][i % 4] = load(STATES, start + column).x;
    }
}

void main() {
    if (GROUP >= GROUPS) return;
    uint band;
    sequence = find_sequence(divide(divide(GROUP, BANDS, band), HEADS, head));
    top = band * ROWS;
    [[unroll]] for (uint i = 0; i < OWN; i++) state[i] = vec4(0);
    move_state(sequence.from, false);
    request(sequence.first);

    [[dont_unroll]] for (uint first = sequence.first; first < sequence.end; first += BATCH) {
        uint count = min(BATCH, sequence.end - first);
        stage();
        barrier();
        request(first + BATCH);
        [[unroll]] for (uint i = 0; i < AHEAD; i++) read_ahead(i, value_index(first, i));
        for (uint token = 0; token < count; token++) take(token);
        barrier();
        [[unroll]] for (uint i = 0; HAS_RESULTS && i < VALUE_TURNS; i++) {
            uint item = i * THREADS + THREAD;
            if (item < count * ROWS && top + item % ROWS < HEIGHT) give(i, value_index(first, i), SCALE * results[item]);
        }
    }
    if (STORES_STATES) move_state(sequence.to, true);
}
