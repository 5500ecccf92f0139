// Products of many tokens with f32 weights, such as an adapter's, on the ordinary arithmetic units.
//
// A block takes a square of results and a thread four by four of them. In the small square, for operands that are thin,
// the threads also divide the depth. Either operand may be transposed, as in a gradient. Shared memory is the bound.

#include "stages.cuh"

constexpr u32 THREADS = 256;
// The values of each operand that a thread carries to shared memory in one round.
constexpr u32 CARRIED = 8;

template <u32 SIDE> struct Square {
    static constexpr u32 QUADS = SIDE / 4, SLICES = THREADS / (QUADS * QUADS), DEPTH = CARRIED * THREADS / SIDE;
    // One more quad spreads a column over the banks.
    static constexpr u32 PITCH = QUADS + 1;

    // A square's rows of the input or of the weights.
    struct Operand {
        u64 *starts;
        Quad *staged;
        u64 stride;
        u32 dtype;
        f32 next[CARRIED];

        // Neighbouring threads go along the axis whose values lie together.
        DEVICE bool is_dense() const { return stride <= sizeof(f32); }
        DEVICE u32 row(u32 i) const { return is_dense() ? (i * THREADS + threadIdx.x) / DEPTH : threadIdx.x % SIDE; }
        DEVICE u32 column(u32 i) const { return is_dense() ? threadIdx.x % DEPTH : (i * THREADS + threadIdx.x) / SIDE; }

        DEVICE void request(u32 first, u32 depth) {
            EACH(i, CARRIED)
                next[i] =
                    first + column(i) < depth ? load_value(starts[row(i)] + (first + column(i)) * stride, dtype) : 0;
        }

        DEVICE void stage() const {
            EACH(i, CARRIED) staged[column(i) * PITCH + row(i) / 4][row(i) % 4] = next[i];
        }
    };

    static DEVICE void multiply(const Job<DotArgs> &job) {
        const DotArgs &args = job.args;
        const Product &product = args.product;
        const u32 across = divide_up(product.rows, SIDE), down = divide_up(product.tokens, SIDE);
        const u32 first_row = job.block % across * SIDE, first_token = job.block / across % down * SIDE;
        const u32 group = job.block / across / down;
        u64 *starts = scratch_of<u64>(job);
        Quad *staged = reinterpret_cast<Quad *>(starts + 2 * SIDE);
        Operand x{starts, staged, args.input_stride, args.input.x.dtype, {}};
        Operand w{starts + SIDE, staged + DEPTH * PITCH, args.weight_stride, TYPE_F32, {}};
        if (threadIdx.x < SIDE) {
            // A row or a token that does not exist repeats the last.
            const u64 token = u64(group) * product.tokens + least(first_token + threadIdx.x, product.tokens - 1);
            x.starts[threadIdx.x] = locate(args.input.x, token * product.depth);
            w.starts[threadIdx.x] =
                locate(product.matrices[0], group) + least(first_row + threadIdx.x, product.rows - 1) * args.row_stride;
        }
        __syncthreads();
        job.wait();

        const u32 quad = threadIdx.x % QUADS, tokens = threadIdx.x / QUADS % QUADS, slice = threadIdx.x / QUADS / QUADS;
        Quad sums[4] = {};
        x.request(0, product.depth), w.request(0, product.depth);
        for (u32 first = 0; first < product.depth; first += DEPTH) {
            x.stage(), w.stage();
            __syncthreads();
            x.request(first + DEPTH, product.depth), w.request(first + DEPTH, product.depth);
            EACH(step, DEPTH / SLICES) {
                const u32 at = (step * SLICES + slice) * PITCH;
                const Quad inputs = x.staged[at + tokens], weights = w.staged[at + quad];
                EACH(token, 4)
                    EACH(i, 4) sums[token][i] += inputs[token] * weights[i];
            }
            __syncthreads();
        }

        EACH(token, 4) staged[(slice * SIDE + 4 * tokens + token) * QUADS + quad] = sums[token];
        __syncthreads();
#pragma unroll 1
        for (u32 item = threadIdx.x; item < SIDE * QUADS; item += THREADS) {
            const u32 token = first_token + item / QUADS, row = first_row + item % QUADS * 4;
            const u32 count = token < product.tokens ? quad_count(row, product.rows) : 0;
            Values<1> values{{}, {(u64(group) * product.tokens + token) * product.rows + row}, {count}};
            EACH(other, SLICES)
                EACH(i, 4) values.quads[0][i] += staged[other * SIDE * QUADS + item][i];
            Quad no_gate[1]{};
            finish(product.chain, values, no_gate);
        }
    }
};

KERNEL(floats_16, THREADS) { Square<16>::multiply(Job<DotArgs>(launch)); }
KERNEL(floats_64, THREADS) { Square<64>::multiply(Job<DotArgs>(launch)); }
