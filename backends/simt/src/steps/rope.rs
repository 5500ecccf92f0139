//! Rope's sines and cosines, which one launch computes for all the steps that follow it.

use super::encoder::{Block, Derived, Encoder};
use crate::args::{Layout, RopeTableArgs};
use crate::kernels::Function;
use bytemuck::Zeroable;
use std::f64::consts::TAU;
use tensorite_base::{Result, Rope, RopeLayout, View};

/// What a table is made from.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct RopeTable {
    pub rope: Rope,
    pub positions: View,
    pub factors: Option<View>,
}

impl Encoder<'_> {
    /// Where the table is. Unless an earlier step left it there, a launch makes it.
    pub(super) fn rope_table(&mut self, wanted: RopeTable) -> Result<u64> {
        let RopeTable { rope, positions, factors } = wanted;
        let (tokens, pairs, pitch) = (positions.shape[0], rope.dims / 2, rope.dims.next_multiple_of(4));
        let turns = |pair| f64::from(rope.scale) * f64::from(rope.base).powf(-(pair as f64) / pairs as f64) / TAU;
        self.derive(Derived::Rope(wanted), &[tokens, 2 * pitch, size_of::<f32>()], |encoder, table| {
            let args = RopeTableArgs {
                positions: encoder.layout(&positions, 1),
                frequencies: encoder.push(&(0..pairs).map(turns).collect::<Vec<_>>(), size_of::<f64>()),
                factors: factors.map_or(Layout::zeroed(), |factors| encoder.layout(&factors, 1)),
                table,
                tokens: tokens as u64,
                dims: rope.dims as u32,
                has_halves: (rope.layout != RopeLayout::Interleaved).into(),
                is_sectioned: (rope.layout == RopeLayout::Sectioned).into(),
                magnitude: rope.magnitude,
                pitch: pitch as u32,
            };
            encoder.launch_over(Block(Function("map", c"rope_table"), 256, 0), tokens.saturating_mul(pairs), args)
        })
    }
}
