//! The orders in which a strip is walked. Each takes `P` panels and `R` tokens at a time through one slab.

use super::ahead::Ahead;
use super::formats::Fields;
use super::panel::{SLAB_BYTES, slab_bytes};
use super::slab::PREFETCH_BYTES;
use super::strip::{PANELS, Panel, Strip, Sums, Target, Tokens};
use crate::region::Scratch;
use crate::simd::{LANES, Simd, prefetch};
use std::array::from_fn;

/// Arithmetic on slabs that are on their way from memory.
pub(super) trait Streamed<S: Simd> {
    type Format: Fields;
    /// The length of a token's record.
    const RECORD: usize;

    /// The slabs' products with `R` records. Those whose turn comes soon lie so many bytes `ahead` of them.
    fn multiply<const P: usize, const R: usize>(
        s: S,
        slabs: [&[u8]; P],
        records: &[i32],
        ahead: usize,
    ) -> [[S::Float; P]; R];
}

/// Arithmetic on slabs that are in the cache.
pub(super) trait Cached<S: Simd> {
    /// What is made of a slab that many tokens will use.
    type Unpacked: bytemuck::Pod;
    const RECORD: usize;
    /// How many steps [`add`](Self::add) takes of [`Round::ahead`].
    const STEPS: usize;

    /// Adds the slabs' products with `R` records.
    fn add<const P: usize, const R: usize>(&mut self, s: S, round: Round<Self::Unpacked, P>, target: Target<P, R>);
}

/// What a [`Cached`] kernel multiplies at once.
pub(super) struct Round<'a, U, const P: usize> {
    pub slabs: [&'a [u8]; P],
    pub unpacked: &'a [U; P],
    pub columns: usize,
    pub records: &'a [i32],
    pub ahead: &'a mut Ahead,
}

/// Tokens, cut into tiles of at most `R`. Their sizes differ by one at most, so that none is wasteful or too small to
/// keep the multipliers busy.
#[derive(Clone, Copy)]
struct Rounds<const R: usize> {
    count: usize,
    size: usize,
    /// So many of the first have one token more.
    longer: usize,
}

impl<const R: usize> Rounds<R> {
    /// The smallest tile that has code of its own. The large tiles of matrix instructions have only one size.
    const LEAST: usize = if R <= 6 { R.div_ceil(2) } else { R };

    #[inline(always)]
    fn new(tokens: usize) -> Self {
        let count = tokens.div_ceil(R).max(1);
        let size = (tokens / count).max(Self::LEAST);
        Self { count, size, longer: tokens.saturating_sub(count * size) }
    }

    /// A round's first token, and how many it has.
    #[inline(always)]
    fn tile(self, round: usize) -> (usize, usize) {
        (round * self.size + round.min(self.longer), self.size + usize::from(round < self.longer))
    }
}

/// Calls a function whose last parameter is the size of one of [`Rounds`]' tiles, of which the largest has `R` tokens.
macro_rules! with_size {
    ($size:expr, $function:ident $arguments:tt) => {
        with_size!($size, $function $arguments, 1 2 3 4 5)
    };
    ($size:expr, $function:ident $arguments:tt, $($smaller:literal)+) => {
        $(if const { Rounds::<R>::LEAST <= $smaller && $smaller < R } && $size == $smaller {
            $function::<S, M, P, $smaller> $arguments
        } else)+ {
            $function::<S, M, P, R> $arguments
        }
    };
}

/// Where a tile's products go: to the sums from a token on, for some panels.
type Place<'a, const P: usize> = (&'a mut [Sums], usize, &'a [Panel<'a>; P]);

#[inline(always)]
fn add_streamed<S: Simd, M: Streamed<S>, const P: usize, const R: usize>(
    s: S,
    slabs: [&[u8]; P],
    records: &[i32],
    ahead: usize,
    (tile, first, panels): Place<P>,
) {
    Target::<P, R>::new(tile, first, panels).add(s, M::multiply(s, slabs, &records[..R * M::RECORD], ahead));
}

#[inline(always)]
fn add_cached<S: Simd, M: Cached<S>, const P: usize, const R: usize>(
    s: S,
    kernel: &mut M,
    round: Round<M::Unpacked, P>,
    (tile, first, panels): Place<P>,
) {
    let records = &round.records[..R * M::RECORD];
    kernel.add(s, Round { records, ..round }, Target::<P, R>::new(tile, first, panels));
}

/// For few tokens, where memory is the bound: reads each panel from its start to its end.
pub(super) fn stream<S: Simd, M: Streamed<S>, const P: usize, const R: usize>(
    s: S,
    strip: &Strip,
    tokens: Tokens,
    tile: &mut [Sums],
    mut scratch: Scratch,
) {
    let mut spares = from_fn(|_| scratch.take(SLAB_BYTES));
    let (bytes, panel_bytes) = (slab_bytes(M::Format::DTYPE), strip.panel_bytes());
    let (near, stream_bytes) = (PREFETCH_BYTES / P, strip.rows.div_ceil(LANES * P) * panel_bytes);
    vectorized!(s, {
        // The smallest tiles are chosen only for exactly their tokens, and are faster with no loop around them.
        let rounds = Rounds::<R>::new(if R <= 2 { R } else { tokens.count });
        for (group, panels) in strip.groups::<P>().enumerate() {
            let panels = &panels;
            for slab in 0..strip.slabs() {
                // Once most of a slab's hints would pass the stream's end, they go to its part of the next strip.
                let is_ending = group * panel_bytes + slab * bytes + bytes / 2 + near >= stream_bytes;
                let ahead = if is_ending { near + (P - 1) * stream_bytes } else { near };
                let slabs = slabs(panels, slab, bytes, &mut spares);
                for round in 0..rounds.count {
                    let (first, size) = rounds.tile(round);
                    let records = tokens.records(slab, first, R, M::RECORD);
                    with_size!(size, add_streamed(s, slabs, records, ahead, (tile, first, panels)));
                }
            }
        }
    });
}

/// For many tokens, where arithmetic is the bound: unpacks each slab once, and keeps it in the first-level cache
/// while all tokens pass. Going slab by slab keeps their records in the second-level cache for the other panels.
pub(super) fn gemm<S: Simd, M: Cached<S>, const P: usize, const R: usize>(
    s: S,
    mut kernel: M,
    unpack: fn(S, &[u8], &mut M::Unpacked),
    strip: &Strip,
    tokens: Tokens,
    tile: &mut [Sums],
    mut scratch: Scratch,
) {
    let mut spares = from_fn(|_| scratch.take(SLAB_BYTES));
    let unpacked: &mut [M::Unpacked; P] = bytemuck::from_bytes_mut(scratch.take(P * size_of::<M::Unpacked>()));
    let (rounds, bytes) = (Rounds::<R>::new(tokens.count), slab_bytes(strip.view.dtype));
    let share = Ahead::share(bytes, rounds.count * M::STEPS);
    let mut groups = [None; PANELS];
    groups.iter_mut().zip(strip.groups::<P>()).for_each(|(group, panels)| *group = Some(panels));
    vectorized!(s, {
        groups.iter().flatten().for_each(|panels| Ahead::new(panels, 0, bytes, bytes).step::<P>());
        for slab in 0..strip.slabs() {
            let columns = strip.columns(slab);
            for (group, panels) in groups.iter().flatten().enumerate() {
                let slabs = slabs(panels, slab, bytes, &mut spares);
                for p in 0..P {
                    unpack(s, slabs[p], &mut unpacked[p]);
                }
                let ahead = &mut Ahead::new(panels, slab + 1, bytes, share);
                for round in 0..rounds.count {
                    let (first, size) = rounds.tile(round);
                    let records = tokens.records(slab, first, R, M::RECORD);
                    if group == 0 {
                        let next = records[size * M::RECORD..].as_ptr().cast::<u8>();
                        (0..size_of_val(records) / 64).for_each(|line| prefetch(next.wrapping_add(64 * line)));
                    }
                    let round = Round { slabs, unpacked, columns, records, ahead };
                    with_size!(size, add_cached(s, &mut kernel, round, (tile, first, panels)));
                }
            }
        }
    });
}

/// For many tokens and weights that need no unpacking. Here the records are the larger operand, so a tile of them
/// stays in the first-level cache while all panels pass, and the next tile arrives bit by bit meanwhile.
pub(super) fn by_tokens<S: Simd, M: Cached<S, Unpacked = ()>, const P: usize, const R: usize>(
    s: S,
    mut kernel: M,
    strip: &Strip,
    tokens: Tokens,
    tile: &mut [Sums],
    mut scratch: Scratch,
) {
    let mut spares: [[_; P]; PANELS] =
        from_fn(|group| from_fn(|_| scratch.take(if group * P < PANELS { SLAB_BYTES } else { 0 })));
    let (rounds, bytes) = (Rounds::<R>::new(tokens.count), slab_bytes(strip.view.dtype));
    let share = Ahead::share(bytes, rounds.count * M::STEPS);
    let lines = (R * M::RECORD).div_ceil(16 * strip.rows.div_ceil(LANES * P));
    vectorized!(s, {
        for slab in 0..strip.slabs() {
            let mut groups = [None; PANELS];
            for ((group, spares), panels) in groups.iter_mut().zip(&mut spares).zip(strip.groups::<P>()) {
                let ahead = Ahead::new(&panels, slab + 1, bytes, share);
                *group = Some((slabs(&panels, slab, bytes, spares), panels, ahead));
            }
            for round in 0..rounds.count {
                let (first, size) = rounds.tile(round);
                let records = tokens.records(slab, first, R, M::RECORD);
                let next = records[size * M::RECORD..].as_ptr().cast::<u8>();
                for (group, (slabs, panels, kept)) in groups.iter_mut().flatten().enumerate() {
                    (group * lines..(group + 1) * lines).for_each(|line| prefetch(next.wrapping_add(64 * line)));
                    let (unpacked, columns, mut ahead) = (&[(); P], strip.columns(slab), *kept);
                    let round = Round { slabs: *slabs, unpacked, columns, records, ahead: &mut ahead };
                    with_size!(size, add_cached(s, &mut kernel, round, (tile, first, panels)));
                    *kept = ahead;
                }
            }
        }
    });
}

#[inline(always)]
fn slabs<'a, const P: usize>(
    panels: &[Panel<'a>; P],
    slab: usize,
    bytes: usize,
    spares: &'a mut [&mut [u8]; P],
) -> [&'a [u8]; P] {
    let mut slabs: [&[u8]; P] = [&[]; P];
    for (p, spare) in spares.iter_mut().enumerate() {
        slabs[p] = panels[p].slab(slab, bytes, spare);
    }
    slabs
}
