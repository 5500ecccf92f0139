// Products with f32 weights, which tensor cores would round. In the models that we run, these are the experts' routers.
//
// A block takes four rows of weights and up to eight tokens, and its threads share the columns.

#include "stages.cuh"

KERNEL(dot, 256) {
    constexpr u32 TOKENS = 8;
    const Job<DotArgs> job(launch);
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
    EACH(token, TOKENS) inputs[token] = token < tokens ? locate(args.x, (first_input + token) * product.depth) : 0;
    if (!has_experts) job.wait();

    Quad sums[TOKENS] = {};
    const u32 depth = matrix < 0 ? 0 : product.depth;
    if (args.are_plain) {
#pragma unroll 2
        for (u32 quad = threadIdx.x; quad < depth / 4; quad += blockDim.x) {
            Quad w[4], x[TOKENS];
            EACH(row, 4) w[row] = global<Quad>(rows[row])[quad];
            EACH(token, TOKENS) x[token] = token < tokens ? global<Quad>(inputs[token])[quad] : Quad{};
            EACH(token, TOKENS)
                EACH(row, 4)
                    EACH(i, 4) sums[token][row] += x[token][i] * w[row][i];
        }
    } else {
        for (u32 column = threadIdx.x; column < depth; column += blockDim.x) {
            EACH(token, TOKENS) {
                const f32 x =
                    token < tokens ? load_value(inputs[token] + column * args.input_stride, args.x.dtype) : 0.0f;
                EACH(row, 4) sums[token][row] += x * *global<f32>(rows[row] + column * args.weight_stride);
            }
        }
    }
    Quad *partials = job.scratch<Quad>();
    EACH(token, TOKENS) {
        if (token >= tokens) break;
        EACH(row, 4) sums[token][row] = across_lanes(sums[token][row], Sum{});
        if (lane() == 0) partials[threadIdx.x / LANES * TOKENS + token] = sums[token];
    }
    __syncthreads();
    if (threadIdx.x >= LANES) return;
    const u32 count = lane() < tokens ? quad_count(first_row, product.rows) : 0;
    Values<1> values{{}, {(first_input + lane()) * product.rows + first_row}, {count}};
    for (u32 other = 0; other < blockDim.x / LANES && count; other++) {
        EACH(row, 4) values.quads[0][row] += partials[other * TOKENS + lane()][row];
    }
    Quad no_gate[1]{};
    finish(product.chain, values, no_gate);
}
