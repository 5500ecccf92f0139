// Products of many tokens with f32 weights, such as a router's or an adapter's, on the ordinary arithmetic units.
//
// A block takes a square of results and a thread four by four of them. In the small square, for operands that are thin,
// the threads also divide the depth. Either operand may be transposed, as in a gradient. Shared memory is the bound.

#include "stages.cuh"

constexpr u32 THREADS = 256;
// The quads of each operand that a thread carries to shared memory in one round.
constexpr u32 CARRIED = 4;

template <u32 SIDE, bool ARE_PLAIN> struct Square {
    // A thread's rows, and its tokens, are QUADS apart. DEPTH counts the quads of a row in one round.
    static constexpr u32 QUADS = SIDE / 4, SLICES = THREADS / (QUADS * QUADS), DEPTH = CARRIED * THREADS / SIDE;
    // One more quad puts neighbouring rows in different banks.
    static constexpr u32 PITCH = DEPTH + 1;

    // A square's rows of the input or of the weights.
    struct Operand {
        u64 *starts;
        Quad *staged;
        u64 stride;
        u32 dtype;
        Quad next[CARRIED];

        // Neighbouring threads go along the axis whose values lie together.
        DEVICE bool is_dense() const { return ARE_PLAIN || stride <= sizeof(f32); }
        DEVICE u32 row(u32 i) const { return is_dense() ? (i * THREADS + threadIdx.x) / DEPTH : threadIdx.x % SIDE; }
        DEVICE u32 quad(u32 i) const { return is_dense() ? threadIdx.x % DEPTH : (i * THREADS + threadIdx.x) / SIDE; }

        DEVICE void request(u32 first, u32 depth) {
            EACH(i, CARRIED) {
                const u32 column = first + 4 * quad(i);
                if constexpr (ARE_PLAIN)
                    next[i] = column < depth ? global<Quad>(starts[row(i)])[column / 4] : Quad{};
                else
                    EACH(n, 4)
                        next[i][n] = column + n < depth ? load_value(starts[row(i)] + (column + n) * stride, dtype) : 0;
            }
        }

        DEVICE void stage() const {
            EACH(i, CARRIED) staged[row(i) * PITCH + quad(i)] = next[i];
        }
    };

    static DEVICE void multiply(const Job<DotArgs> &job) {
        const DotArgs &args = job.args;
        const Product &product = args.product;
        const u32 across = divide_up(product.rows, SIDE), down = divide_up(product.tokens, SIDE);
        const u32 first_row = job.block % across * SIDE, first_token = job.block / across % down * SIDE;
        const u32 group = job.block / across / down, depth = product.depth;
        u64 *starts = scratch_of<u64>(job);
        Quad *staged = reinterpret_cast<Quad *>(starts + 2 * SIDE);
        Operand x{starts, staged, args.input_stride, args.input.x.dtype, {}};
        Operand w{starts + SIDE, staged + SIDE * PITCH, args.weight_stride, TYPE_F32, {}};
        if (threadIdx.x < SIDE) {
            // A row or a token that does not exist repeats the last.
            const u64 token = u64(group) * product.tokens + least(first_token + threadIdx.x, product.tokens - 1);
            x.starts[threadIdx.x] = locate(args.input.x, token * depth);
            w.starts[threadIdx.x] =
                locate(product.matrices[0], group) + least(first_row + threadIdx.x, product.rows - 1) * args.row_stride;
        }
        __syncthreads();
        // Only plain rows can have a factor or a norm.
        const u64 factors = ARE_PLAIN && args.input.factor.rank ? args.input.factor.address : 0;
        if (ARE_PLAIN && SIDE == 16 && first_token == 0) {
            // A router was last read a step ago, and each round would wait for memory.
            for (u32 column = threadIdx.x / SIDE * 32; column < depth; column += THREADS / SIDE * 32) {
                prefetch(w.starts[threadIdx.x % SIDE] + 4 * column);
                if (factors && threadIdx.x % SIDE == 0) prefetch(factors + 4 * column);
            }
        }
        job.wait();

        const u32 row = threadIdx.x % QUADS, token = threadIdx.x / QUADS % QUADS, slice = threadIdx.x / QUADS / QUADS;
        f32 sums[4][4] = {}, squares[CARRIED] = {};
        Quad factor;
        const auto request = [&](u32 first) {
            x.request(first, depth), w.request(first, depth);
            const u32 column = first + 4 * x.quad(0);
            factor = factors && column < depth ? global<Quad>(factors)[column / 4] : Quad{{1, 1, 1, 1}};
        };
        request(0);
        for (u32 first = 0; first < depth; first += 4 * DEPTH) {
            if constexpr (ARE_PLAIN)
                EACH(i, CARRIED)
                    EACH(n, 4) squares[i] += x.next[i][n] * x.next[i][n], x.next[i][n] *= factor[n];
            x.stage(), w.stage();
            __syncthreads();
            request(first + 4 * DEPTH);
#pragma unroll 4
            for (u32 step = 0; step < DEPTH / SLICES; step++) {
                Quad inputs[4], weights[4];
                EACH(i, 4) {
                    inputs[i] = x.staged[(token + i * QUADS) * PITCH + step * SLICES + slice];
                    weights[i] = w.staged[(row + i * QUADS) * PITCH + step * SLICES + slice];
                }
                EACH(n, 4)
                    EACH(t, 4)
                        EACH(r, 4) sums[t][r] += inputs[t][n] * weights[r][n];
            }
            __syncthreads();
        }

        // Each slice's sums as [token][row], and then each token's squares.
        Quad *all_squares = staged + SLICES * SIDE * QUADS;
        EACH(t, 4)
            EACH(r, 4)
                reinterpret_cast<f32 *>(staged)[(slice * SIDE + token + t * QUADS) * SIDE + row + r * QUADS] =
                    sums[t][r];
        EACH(i, CARRIED) reinterpret_cast<f32 *>(all_squares)[i * THREADS + threadIdx.x] = squares[i];
        __syncthreads();
#pragma unroll 1
        for (u32 item = threadIdx.x; item < SIDE * QUADS; item += THREADS) {
            const u32 own = first_token + item / QUADS, first = first_row + item % QUADS * 4;
            const u32 count = own < product.tokens ? quad_count(first, product.rows) : 0;
            Values<1> values{{}, {(u64(group) * product.tokens + own) * product.rows + first}, {count}};
            EACH(other, SLICES)
                EACH(i, 4) values.quads[0][i] += staged[other * SIDE * QUADS + item][i];
            if (ARE_PLAIN && args.input.is_normalised) {
                f32 total = 0.0f;
                EACH(part, DEPTH / 4)
                    EACH(i, 4) total += all_squares[item / QUADS * (DEPTH / 4) + part][i];
                EACH(i, 4) values.quads[0][i] *= norm_scale(total, depth, args.input.eps);
            }
            Quad no_gate[1]{};
            finish(product.chain, values, no_gate);
        }
    }
};

KERNEL(floats_16, THREADS) { Square<16, false>::multiply(Job<DotArgs>(launch)); }
KERNEL(floats_64, THREADS) { Square<64, false>::multiply(Job<DotArgs>(launch)); }
KERNEL(plain_floats_16, THREADS, 2) { Square<16, true>::multiply(Job<DotArgs>(launch)); }
KERNEL(plain_floats_64, THREADS, 2) { Square<64, true>::multiply(Job<DotArgs>(launch)); }
