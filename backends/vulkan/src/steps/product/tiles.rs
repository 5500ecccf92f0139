//! How the rows of a product's input are gathered into tiles, for `shaders/products/tiles.glsl`.

use crate::codes::{MOST_ROUTED_EXPERTS, TILES_OF_BATCHES, TILES_OF_ONE_ROW, TILES_ROUTED};
use crate::steps::call::{Call, Use};
use crate::steps::encoder::Encoder;
use crate::steps::layout::{Axis, axes_of};
use crate::steps::{narrow, no_shader};
use tensorite_base::{DType, Result, View};
use tensorite_plan::Products;

const SMALL_TILE: usize = 32;

/// Which rows meet which matrix.
pub(super) struct Batches {
    pub rows: usize,
    /// The lengths of the input's outer axes, unless all rows meet one matrix or experts are chosen.
    outer: Vec<usize>,
    /// The ids, and how many experts there are.
    experts: Option<(View, usize)>,
}

impl Batches {
    pub(super) fn of(all: &Products) -> Result<Self> {
        let outer = &all.shape[..all.shape.len() - 2];
        let rows = narrow(all.shape[..=outer.len()].iter().product())? as usize;
        let experts = all.experts.map(|ids| (ids, all.products[0].weight.shape[0]));
        if experts.is_some_and(|(_, count)| all.weights().any(|weight| weight.shape[0] != count)) {
            return Err(no_shader("products with different numbers of experts"));
        }
        let is_one = experts.is_some() || all.weights().all(|own| own.shape[..outer.len()].iter().all(|&len| len == 1));
        Ok(Self { rows, outer: if is_one { Vec::new() } else { outer.to_vec() }, experts })
    }

    pub(super) fn has_experts(&self) -> bool {
        self.experts.is_some()
    }

    fn count(&self) -> usize {
        self.outer.iter().product()
    }

    /// How many rows a tile should have room for.
    pub(super) fn rows_together(&self) -> usize {
        match self.experts {
            // Sorting costs a dispatch, and gains nothing while few experts are chosen twice.
            Some((_, count)) if count == 0 || count > MOST_ROUTED_EXPERTS || self.rows <= count.max(8) => 1,
            // Some experts get more than their share, but beyond a small tile spare room costs more than a second one.
            Some((_, count)) => (self.rows + self.rows / 2).div_ceil(count).clamp(2, SMALL_TILE).max(self.rows / count),
            None => self.rows / self.count(),
        }
    }

    /// The walk from one batch's or expert's matrix to the next.
    pub(super) fn matrices(&self, weight: &View) -> Vec<Axis> {
        let axes = axes_of(weight);
        if self.experts.is_some() {
            return vec![axes[0]];
        }
        self.outer.iter().zip(axes).flat_map(|(&len, (own, stride))| [(own, stride), (len / own, 0)]).collect()
    }

    /// Cuts the rows into tiles of `tokens`, which takes a dispatch if they must be sorted.
    pub(super) fn cut(&self, encoder: &mut Encoder, tokens: usize) -> Result<Tiles> {
        let Some((ids, experts)) = self.experts else {
            let rows = self.rows / self.count();
            return Ok(Tiles { tokens, count: self.count() * rows.div_ceil(tokens), kind: Kind::Batches { rows } });
        };
        if tokens == 1 {
            return Ok(Tiles { tokens, count: self.rows, kind: Kind::OneRow { ids, experts } });
        }
        // Each expert may leave a tile partly empty, and so may the rows with none.
        let count = self.rows / tokens + self.rows.min(experts + 1);
        let table = encoder.scratch(DType::I32, &[count, 2 + tokens])?;
        narrow(table.shape.elements())?;
        let mut call = encoder.call();
        call.set("TOKENS", tokens).mark("TILES").divisor(count)?.address(&table, Use::Write);
        call.mark("ARGS").number(self.rows)?.number(experts)?.ids("EXPERT_IDS", &ids, experts)?;
        encoder.dispatch("products/route", call, encoder.hardware.threads_for(self.rows), 1)?;
        Ok(Tiles { tokens, count, kind: Kind::Routed { table } })
    }
}

pub(super) struct Tiles {
    pub tokens: usize,
    /// The most that there can be.
    pub count: usize,
    kind: Kind,
}

enum Kind {
    Batches { rows: usize },
    OneRow { ids: View, experts: usize },
    Routed { table: View },
}

impl Tiles {
    /// A tile for each row.
    pub(super) fn single(rows: usize) -> Self {
        Self { tokens: 1, count: rows, kind: Kind::Batches { rows } }
    }
}

impl Call<'_> {
    pub(super) fn tiles(&mut self, tiles: &Tiles) -> Result<&mut Self> {
        self.set("TOKENS", tiles.tokens).mark("TILES").divisor(tiles.count)?;
        match &tiles.kind {
            Kind::Batches { rows } => {
                self.set("TILING", TILES_OF_BATCHES).divisor(rows.div_ceil(tiles.tokens))?.number(*rows)
            }
            Kind::OneRow { ids, experts } => self.set("TILING", TILES_OF_ONE_ROW).ids("EXPERT_IDS", ids, *experts),
            Kind::Routed { table } => Ok(self.set("TILING", TILES_ROUTED).address(table, Use::Read)),
        }
    }
}
