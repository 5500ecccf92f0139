//! Measures what the hardware can do at most, with loops that do nothing else.

use crate::pool::Pool;
use crate::region::Region;
use crate::simd::{LANES, Simd, Token};
use std::hint::black_box;
use std::time::Instant;
use tensorite_base::{Limits, Result};

/// Each limit is the best of this many tries, since interference can only slow one down.
const TRIES: usize = 7;
/// Larger than any last-level cache that a few threads can use.
const STREAMED_BYTES: usize = 768 << 20;
const BYTES_PER_TASK: usize = 2 << 20;
/// Cores read fastest from several places at once.
const STREAMS: usize = 4;
/// Independent sums: enough to cover a multiplication's latency on every port.
const SUMS: usize = 6;
const ROUNDS: usize = 200_000;

pub(crate) fn measure(token: Token, pool: &mut Pool) -> Result<Limits> {
    let mut region = Region::new(0)?;
    region.reserve(STREAMED_BYTES)?;
    region.fill(1);
    let tasks = 16 * pool.threads();
    let mut rate = |tasks: usize, work: usize, task: &(dyn Fn(usize) + Sync)| {
        let try_once = |_| {
            let start = Instant::now();
            pool.run(tasks, &|index, _| task(index));
            tasks as f64 * work as f64 / start.elapsed().as_secs_f64()
        };
        (0..TRIES).map(try_once).fold(0.0, f64::max)
    };
    let mut limits = Limits::default();
    limits.bytes_per_second = rate(STREAMED_BYTES / BYTES_PER_TASK, BYTES_PER_TASK, &|index| {
        with_simd!(token, |s| read(s, &region[index * BYTES_PER_TASK..][..BYTES_PER_TASK]));
    });
    let float_ops = 2 * LANES * 2 * SUMS * ROUNDS;
    limits.float_ops_per_second = rate(tasks, float_ops, &|_| with_simd!(token, |s| multiply_floats(s)));
    limits.integer_ops_per_second = rate(tasks, 4 * float_ops, &|_| with_simd!(token, |s| multiply_bytes(s)));
    #[cfg(target_arch = "x86_64")]
    if let Token::Amx(amx) = token {
        limits.integer_ops_per_second = rate(tasks, tiles::OPS, &|_| tiles::multiply(amx));
    }
    Ok(limits)
}

fn read<S: Simd>(s: S, bytes: &[u8]) {
    vectorized!(s, {
        let lines = bytes.as_chunks().0;
        let share = lines.len() / STREAMS;
        let mut seen = s.splat_int(0);
        for index in 0..share {
            for stream in 0..STREAMS {
                seen = s.or(seen, s.load_int(&lines[stream * share + index]));
            }
        }
        black_box(s.store_int(seen));
    })
}

/// Updates `2 * SUMS` vectors in each round: as two halves of the round where the registers hold only `SUMS`.
#[inline(always)]
fn keep_busy<S: Simd, V: Copy>(start: V, update: impl Fn(V) -> V) {
    let mut sums: [V; 2 * SUMS] = black_box([start; 2 * SUMS]);
    let live = if S::REGISTERS > 2 * SUMS { 2 * SUMS } else { SUMS };
    for _ in 0..ROUNDS {
        for index in 0..2 * SUMS {
            sums[index % live] = update(sums[index % live]);
        }
    }
    black_box(std::array::from_fn::<V, { 2 * SUMS }, _>(|index| sums[index % live]));
}

fn multiply_floats<S: Simd>(s: S) {
    vectorized!(s, {
        let factor = s.splat(black_box(0.5));
        keep_busy::<S, _>(
            factor,
            #[inline(always)]
            |sum| s.mul_add(sum, factor, factor),
        );
    })
}

fn multiply_bytes<S: Simd>(s: S) {
    vectorized!(s, {
        let codes = s.splat_int(black_box(0x0305_0709));
        keep_busy::<S, _>(
            codes,
            #[inline(always)]
            |sum| s.dot_bytes(sum, codes, sum),
        );
    })
}

#[cfg(target_arch = "x86_64")]
mod tiles {
    use crate::simd::amx::{Amx, Products, TOKENS};
    use crate::simd::{Bytes, LANES};

    /// Long enough to hide the stores of the sums, and within the first-level cache.
    const GROUPS: usize = 512;
    const ROUNDS: usize = 2000;
    pub(super) const OPS: usize = 2 * TOKENS * 2 * LANES * 4 * GROUPS * ROUNDS;

    #[repr(align(64))]
    struct Operands([Bytes; GROUPS], [i32; GROUPS], Products);

    pub(super) fn multiply(amx: Amx) {
        let (mut all, tiles) = (Operands([[3; 64]; GROUPS], [5; GROUPS], [[[0; 64]; 2]; TOKENS]), amx.tiles::<16>());
        for _ in 0..ROUNDS {
            tiles.multiply::<false>(&all.1, 0, [&all.0; 2], &mut all.2);
        }
    }
}
