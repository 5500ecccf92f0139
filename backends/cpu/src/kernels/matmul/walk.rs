//! The orders in which a strip is walked. Each takes `P` panels and `R` tokens at a time through one slab.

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
    /// Whether the last tokens go two at a time, if that is less work than a whole tile. Experts often have few.
    const TAKES_PAIRS: bool = false;

    /// Adds the slabs' products with `R` records.
    fn add<const P: usize, const R: usize>(&mut self, s: S, round: Round<Self::Unpacked, P>, target: Target<P, R>);
}

/// What a [`Cached`] kernel multiplies at once.
pub(super) struct Round<'a, U, const P: usize> {
    pub slabs: [&'a [u8]; P],
    pub unpacked: &'a [U; P],
    pub columns: usize,
    pub records: &'a [i32],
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
        let count = if R <= 2 { R } else { tokens.count };
        for (group, panels) in strip.groups::<P>().enumerate() {
            for slab in 0..strip.slabs() {
                // Once most of a slab's hints would pass the stream's end, they go to its part of the next strip.
                let is_ending = group * panel_bytes + slab * bytes + bytes / 2 + near >= stream_bytes;
                let ahead = if is_ending { near + (P - 1) * stream_bytes } else { near };
                let slabs = slabs(&panels, slab, bytes, &mut spares);
                for first in (0..count).step_by(R) {
                    let records = tokens.records(slab, first, R, M::RECORD);
                    Target::<P, R>::new(tile, first, &panels).add(s, M::multiply(s, slabs, records, ahead));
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
    let (rounds, bytes) = (tokens.count.div_ceil(R), slab_bytes(strip.view.dtype));
    let whole = if M::TAKES_PAIRS && (tokens.count % R).next_multiple_of(2) < R { tokens.count / R } else { rounds };
    let mut groups = [None; PANELS];
    groups.iter_mut().zip(strip.groups::<P>()).for_each(|(group, panels)| *group = Some(panels));
    vectorized!(s, {
        groups.iter().flatten().flatten().for_each(|panel| panel.prefetch(0, bytes, 0, 1));
        for slab in 0..strip.slabs() {
            let columns = strip.columns(slab);
            for (group, panels) in groups.iter().flatten().enumerate() {
                let slabs = slabs(panels, slab, bytes, &mut spares);
                for p in 0..P {
                    unpack(s, slabs[p], &mut unpacked[p]);
                }
                for round in 0..whole.max(1) {
                    panels.iter().for_each(|panel| panel.prefetch(slab + 1, bytes, round, whole.max(1)));
                    if round == whole {
                        break;
                    }
                    let records = tokens.records(slab, round * R, R, M::RECORD);
                    if group == 0 {
                        let next = records.as_ptr_range().end.cast::<u8>();
                        (0..size_of_val(records) / 64).for_each(|line| prefetch(next.wrapping_add(64 * line)));
                    }
                    let target = Target::<P, R>::new(tile, round * R, panels);
                    kernel.add(s, Round { slabs, unpacked, columns, records }, target);
                }
                if const { M::TAKES_PAIRS && R > 2 } {
                    for first in (whole * R..tokens.count).step_by(2) {
                        let records = tokens.records(slab, first, 2, M::RECORD);
                        let target = Target::<P, 2>::new(tile, first, panels);
                        kernel.add(s, Round { slabs, unpacked, columns, records }, target);
                    }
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
    let (rounds, bytes) = (tokens.count.div_ceil(R), slab_bytes(strip.view.dtype));
    let lines = (R * M::RECORD).div_ceil(16 * strip.rows.div_ceil(LANES * P));
    vectorized!(s, {
        for slab in 0..strip.slabs() {
            let mut groups = [None; PANELS];
            for ((group, spares), panels) in groups.iter_mut().zip(&mut spares).zip(strip.groups::<P>()) {
                *group = Some((slabs(&panels, slab, bytes, spares), panels));
            }
            for round in 0..rounds {
                let records = tokens.records(slab, round * R, R, M::RECORD);
                let next = records.as_ptr_range().end.cast::<u8>();
                for (group, (slabs, panels)) in groups.iter().flatten().enumerate() {
                    panels.iter().for_each(|panel| panel.prefetch(slab + 1, bytes, round, rounds));
                    (group * lines..(group + 1) * lines).for_each(|line| prefetch(next.wrapping_add(64 * line)));
                    let target = Target::<P, R>::new(tile, round * R, panels);
                    let (unpacked, columns) = (&[(); P], strip.columns(slab));
                    kernel.add(s, Round { slabs: *slabs, unpacked, columns, records }, target);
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
