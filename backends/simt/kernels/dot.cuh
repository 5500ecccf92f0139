// Products with f32 weights, which tensor cores would round. In the models that we run, these are the experts' routers.
//
// A block takes four rows of weights and up to TOKENS tokens, and its threads share the columns.
#pragma once

#include "ahead.cuh"

template <u32 TOKENS, class AnyJob> DEVICE void dot_rows(const AnyJob &job) {
    const DotArgs &args = job.args;
    const Product &product = args.product;
    const u32 across = divide_up(product.rows, 4u), batches = divide_up(product.tokens, TOKENS);
    const u32 first_row = job.block % across * 4, first_token = job.block / across % batches * TOKENS;
    const u32 group = job.block / across / batches, tokens = least(TOKENS, product.tokens - first_token);
    const u64 first_input = u64(group) * product.tokens + first_token;
    const bool has_experts = product.experts.layout.rank;
    if (has_experts) job.wait();
    const i64 matrix = has_experts ? load_id(product.experts, group, -1) : group;
    // A row or a token that does not exist repeats the last.
    u64 rows[4], inputs[TOKENS];
    const u64 start = locate(product.matrices[0], greatest<i64>(matrix, 0));
    EACH(row, 4) rows[row] = start + least(first_row + row, product.rows - 1) * args.row_stride;
    EACH(token, TOKENS)
        inputs[token] = token < tokens ? locate(args.input.x, (first_input + token) * product.depth) : 0;
    const Quad *factors = args.input.factor.rank ? global<Quad>(args.input.factor.address) : nullptr;
    Ahead ahead;
    const u32 count = threadIdx.x < tokens ? quad_count(first_row, product.rows) : 0;
    ahead.find(product.chain, (first_input + lane()) * product.rows + first_row, count);
    if (!has_experts) {
        ahead.expect();
        if (args.are_plain && 32 * threadIdx.x < product.depth)
            EACH(row, 4) prefetch(rows[row] + 128 * threadIdx.x);
        job.wait();
    }

    Quad sums[TOKENS] = {};
    f32 squares[TOKENS] = {};
    const u32 depth = matrix < 0 ? 0 : product.depth;
    if (args.are_plain) {
#pragma unroll 1
        for (u32 quad = threadIdx.x; quad < depth / 4; quad += blockDim.x) {
            Quad w[4], x[TOKENS];
            EACH(row, 4) w[row] = global<Quad>(rows[row])[quad];
            EACH(token, TOKENS) x[token] = token < tokens ? global<Quad>(inputs[token])[quad] : Quad{};
            const Quad factor = factors ? factors[quad] : Quad{{1, 1, 1, 1}};
            EACH(token, TOKENS)
                EACH(i, 4) squares[token] += x[token][i] * x[token][i], x[token][i] *= factor[i];
            EACH(token, TOKENS)
                EACH(row, 4)
                    EACH(i, 4) sums[token][row] += x[token][i] * w[row][i];
        }
    } else {
        for (u32 column = threadIdx.x; column < depth; column += blockDim.x) {
            EACH(token, TOKENS) {
                const f32 x =
                    token < tokens ? load_value(inputs[token] + column * args.input_stride, args.input.x.dtype) : 0.0f;
                EACH(row, 4) sums[token][row] += x * *global<f32>(rows[row] + column * args.weight_stride);
            }
        }
    }
    ahead.fetch(product.chain);
    // Each warp's sums and then its squares, for each token.
    Quad *partials = scratch_of<Quad>(job);
    EACH(token, TOKENS) {
        if (token >= tokens) break;
        EACH(row, 4) sums[token][row] = across_lanes(sums[token][row], Sum{});
        if (args.input.is_normalised) squares[token] = across_lanes(squares[token], Sum{});
        Quad *own = partials + 2 * (threadIdx.x / LANES * TOKENS + token);
        if (lane() == 0) own[0] = sums[token], own[1][0] = squares[token];
    }
    __syncthreads();
    if (threadIdx.x >= LANES) return;
    Quad result{};
    f32 total = 0.0f;
#pragma unroll 4
    for (u32 other = 0; other < (count ? blockDim.x / LANES : 0); other++) {
        const Quad *own = partials + 2 * (other * TOKENS + lane());
        EACH(row, 4) result[row] += own[0][row];
        total += own[1][0];
    }
    if (args.input.is_normalised && matrix >= 0)
        EACH(row, 4) result[row] *= norm_scale(total, product.depth, args.input.eps);
    ahead.finish(product.chain, result);
}
