//! Rope's sines and cosines, which one launch computes for all the steps that follow it.

use super::encoder::{Block, Encoder};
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

impl RopeTable {
    pub(super) fn depends_on(&self, view: &View) -> bool {
        self.factors.iter().chain([&self.positions]).any(|source| source.overlaps(view))
    }
}

impl Encoder<'_> {
    /// Where the table is. Unless an earlier step left it there, a launch makes it.
    pub(super) fn rope_table(&mut self, wanted: RopeTable) -> Result<u64> {
        if let Some(&(_, address)) = self.rope_tables.iter().find(|known| known.0 == wanted) {
            return Ok(address);
        }
        let RopeTable { rope, positions, factors } = wanted;
        let (tokens, pairs, pitch) = (positions.shape.elements(), rope.dims / 2, rope.dims.next_multiple_of(4));
        let turns = |pair| f64::from(rope.scale) * f64::from(rope.base).powf(-(pair as f64) / pairs as f64) / TAU;
        let args = RopeTableArgs {
            positions: self.layout(&positions, 1),
            frequencies: self.constant(&(0..pairs).map(turns).collect::<Vec<_>>()),
            factors: factors.map_or(Layout::zeroed(), |factors| self.layout(&factors, 1)),
            table: self.lasting_scratch(&[tokens, 2 * pitch, size_of::<f32>()]),
            tokens: tokens as u64,
            dims: rope.dims as u32,
            has_halves: (rope.layout == RopeLayout::Halves).into(),
            magnitude: rope.magnitude,
            pitch: pitch as u32,
        };
        self.launch_over(Block(Function("map", c"rope_table"), 256, 0), tokens.saturating_mul(pairs), args)?;
        self.rope_tables.push((wanted, args.table));
        Ok(args.table)
    }
}
