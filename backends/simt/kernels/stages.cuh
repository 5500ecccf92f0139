// Runs a chain's stages on values in registers. Products' epilogues, fused chains and lone ops all come here.
//
// A whole warp calls these together. Its lanes hold neighbouring quads, so a stage whose rows are a power of two up to
// 128 long works by shuffles. A lane holds N quads, so that their operands are on the way at the same time.
#pragma once

#include "layout.cuh"

template <u32 N> struct Values {
    Quad quads[N];
    u64 index[N];
    u32 count[N];
};

#define EACH_VALUE(n, i)                                                                                               \
    EACH(n, N)                                                                                                         \
        EACH(i, 4)

DEVICE f32 exponential(f32 x) { return fast_exp2(x * LOG2_E); }
DEVICE f32 sigmoid(f32 x) { return __fdividef(1.0f, 1.0f + exponential(-x)); }

// The functions that no model spends its time in.
OUT_OF_LINE f32 rare_function(u32 kind, f32 x) {
    const Choice choice(kind);
    if (choice.is(STAGE_GELU_ERF)) return 0.5f * x * (1.0f + erff(0.70710678f * x));
    if (choice.is(STAGE_SOFTPLUS)) return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)));
    if (choice.is(STAGE_SQRT)) return sqrtf(x);
    if (choice.is(STAGE_LOG)) return logf(x);
    if (choice.is(STAGE_TANH)) return tanhf(x);
    if (choice.is(STAGE_EXP)) return expf(x);
    if (choice.is(STAGE_EXPM1)) return expm1f(x);
    if (choice.is(STAGE_LOG1P)) return log1pf(x);
    if (choice.is(STAGE_FLOOR)) return floorf(x);
    if (choice.is(STAGE_SIGN)) return f32(x > 0.0f) - f32(x < 0.0f);
    // `sinf` reduces large angles in local memory, which every kernel would then reserve.
    f32 sine, cosine;
    sincospif(0.31830989f * x, &sine, &cosine);
    return choice.is(STAGE_SIN) ? sine : cosine; // Or STAGE_COS.
}

OUT_OF_LINE f32 rare_function(u32 kind, f32 a, f32 b) {
    const Choice choice(kind);
    if (choice.is(STAGE_DIV)) return a / b;
    if (choice.is(STAGE_MAXIMUM)) return fmaxf(a, b);
    if (choice.is(STAGE_MINIMUM)) return fminf(a, b);
    if (choice.is(STAGE_KEEP)) return b == 0.0f ? 0.0f : a;
    return choice.is(STAGE_LESS) ? a < b : a == b; // Or STAGE_EQUAL.
}

// What a stage needs from memory for one quad: a binary stage's operand, or rope's cosines and sines.
struct Operands {
    Quad first, second;
};

// A token's row of a rope's table. The sine of a pair's first value is negated.
DEVICE const f32 *angles_of(const Stage &rope, u64 index) {
    const u64 token = rope.tokens.value == 1 ? 0 : modulo(divide(index, rope.token_length), rope.tokens);
    return global<f32>(rope.table) + token * 8 * divide_up<u64>(rope.dims, 4);
}

DEVICE u32 place_in_head(const Stage &rope, u64 index) {
    const u32 width = rope.width;
    return width & (width - 1) ? u32(modulo(index, rope.head_length)) : u32(index) & (width - 1);
}

DEVICE Operands gather(const Stage &stage, u64 index, u32 count) {
    if (stage.kind != STAGE_ROPE) return {stage.operand.rank ? load_quad(stage.operand, index, count) : Quad{}, {}};
    const u32 place = place_in_head(stage, index);
    if (count == 0 || place >= stage.dims) return {};
    const Quad *cosines = reinterpret_cast<const Quad *>(angles_of(stage, index) + place);
    return {cosines[0], cosines[divide_up<u32>(stage.dims, 4)]};
}

DEVICE void rotate_at(const Stage &rope, Quad &quad, u32 place, const Operands &angles) {
    const u32 half = rope.dims / 2;
    Quad partners{{quad[1], quad[0], quad[3], quad[2]}};
    if (rope.variant) {
        const u32 partner = place < half ? lane() + half / 4 : lane() - half / 4;
        EACH(i, 4) partners[i] = __shfl_sync(ALL_LANES, quad[i], partner % LANES);
    }
    EACH(i, 4) {
        if (place + i < 2 * half) quad[i] = quad[i] * angles.first[i] + partners[i] * angles.second[i];
    }
}

// A row of -inf gives zeros, so its peak must be finite.
DEVICE f32 softmax_peak(f32 peak) { return fmaxf(peak, -3.4028235e38f); }
DEVICE f32 softmax_scale(f32 total) { return total == 0.0f ? 0.0f : __fdividef(1.0f, total); }
DEVICE f32 norm_scale(f32 squares, u64 width, f32 eps) { return rsqrtf(__fdividef(squares, f32(width)) + eps); }

DEVICE void normalise(const Stage &stage, Quad &quad) {
    const u32 lanes = stage.width / 4;
    f32 total = 0.0f, scale;
    if (stage.kind == STAGE_SOFTMAX) {
        const f32 own = fmaxf(fmaxf(quad[0], quad[1]), fmaxf(quad[2], quad[3]));
        const f32 peak = softmax_peak(across_lanes(own, Max{}, lanes));
        EACH(i, 4) total += quad[i] = exponential(quad[i] - peak);
        scale = softmax_scale(across_lanes(total, Sum{}, lanes));
    } else {
        EACH(i, 4) total += quad[i] * quad[i];
        scale = norm_scale(across_lanes(total, Sum{}, lanes), stage.width, stage.a);
    }
    EACH(i, 4) quad[i] *= scale;
}

template <u32 N>
DEVICE void combine(const Stage &stage, Values<N> &values, const Quad (&gates)[N], const Operands (&operands)[N]) {
    Quad others[N];
    EACH(n, N) others[n] = stage.operand.rank ? operands[n].first : gates[n];
    Quad(&own)[N] = values.quads;
    const bool is_swapped = stage.variant;
    if (stage.kind == STAGE_ADD) {
        EACH_VALUE(n, i) own[n][i] += others[n][i];
    } else if (stage.kind == STAGE_MUL) {
        EACH_VALUE(n, i) own[n][i] *= others[n][i];
    } else if (stage.kind == STAGE_SUB) {
        EACH_VALUE(n, i) own[n][i] = is_swapped ? others[n][i] - own[n][i] : own[n][i] - others[n][i];
    } else {
        EACH_VALUE(n, i) {
            const f32 a = own[n][i], b = others[n][i];
            own[n][i] = rare_function(stage.kind, is_swapped ? b : a, is_swapped ? a : b);
        }
    }
}

template <u32 N, bool MAY_ROTATE = true>
DEVICE void apply(const Stage &stage, Values<N> &values, const Quad (&gates)[N], const Operands (&operands)[N]) {
    const auto map = [&](auto function) {
        EACH_VALUE(n, i) values.quads[n][i] = function(values.quads[n][i]);
    };
    if (stage.kind >= STAGE_ADD) {
        if (stage.kind < STAGE_RMS_NORM) return combine(stage, values, gates, operands);
        if (MAY_ROTATE && stage.kind == STAGE_ROPE) {
            EACH(n, N) rotate_at(stage, values.quads[n], place_in_head(stage, values.index[n]), operands[n]);
        } else {
            EACH(n, N) normalise(stage, values.quads[n]);
        }
        return;
    }
    const Choice kind(stage.kind);
    const f32 a = stage.a, b = stage.b;
    if (kind.is(STAGE_SILU)) return map([](f32 x) { return x * sigmoid(x); });
    if (kind.is(STAGE_AFFINE)) return map([=](f32 x) { return x * a + b; });
    // 1 + tanh z is twice the sigmoid of 2z, which has no difference to lose bits in.
    if (kind.is(STAGE_GELU)) return map([](f32 x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); });
    if (kind.is(STAGE_RELU)) return map([](f32 x) { return fmaxf(x, 0.0f); });
    if (kind.is(STAGE_SIGMOID)) return map([](f32 x) { return sigmoid(x); });
    if (kind.is(STAGE_CLAMP)) return map([=](f32 x) { return fminf(fmaxf(x, a), b); });
    if (kind.is(STAGE_NEG)) return map([](f32 x) { return -x; });
    if (kind.is(STAGE_ABS)) return map([](f32 x) { return fabsf(x); });
    map([&](f32 x) { return rare_function(stage.kind, x); });
}

template <u32 N> DEVICE void store(const Table &sink, const Values<N> &values) {
    u64 addresses[N];
    EACH(n, N) addresses[n] = locate_quad(sink, values.index[n], values.count[n]);
    EACH(n, N) store_quad_at(addresses[n], sink, values.index[n], values.count[n], values.quads[n]);
}

// Runs a chain's stages. `gates` holds the other product's values, if there is one, and `fetch(stage, n)` gives
// operands.
template <u32 N, class Fetch>
DEVICE void run_stages(const Chain &chain, Values<N> &values, Quad (&gates)[N], Fetch fetch) {
    const auto swap = [&] {
        EACH(n, N) {
            const Quad own = values.quads[n];
            values.quads[n] = gates[n];
            gates[n] = own;
        }
    };
    // Swapping lets one copy of the stages' code serve both.
    if (chain.gate_stages) swap();
#pragma unroll 1
    for (u32 stage = 0; stage < chain.count; stage++) {
        Operands operands[N];
        EACH(n, N) operands[n] = fetch(stage, n);
        apply(chain.stages[stage], values, gates, operands);
        if (stage + 1 == chain.gate_stages) swap();
    }
}

// Runs a whole chain and stores the result.
template <u32 N> DEVICE void finish(const Chain &chain, Values<N> &values, Quad (&gates)[N]) {
    run_stages(chain, values, gates,
               [&](u32 stage, u32 n) { return gather(chain.stages[stage], values.index[n], values.count[n]); });
    store(chain.sink, values);
}
