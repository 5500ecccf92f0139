//! Matrices that a folder holds as 8-bit floats, with a scale for each block of rows and columns.
//!
//! GGUF has no type with such blocks, so they are read as the `f32` values that they stand for.

use super::layout::{Floats, read_values};
use super::shards::Stored;
use crate::json::Object;
use std::collections::BTreeMap;
use tensorite_base::{DType, Error, Result, Source};

const KEY: &str = "quantization_config";
/// Follows a matrix's name. Despite it, the scales multiply.
const SCALES: &str = "_scale_inv";
/// Follows the name of a table, whose shards all have this one scale.
const TABLE_SCALE: &str = ".weight_scale";
/// These serve only kernels that round their inputs to 8-bit floats too.
const INPUT_SCALES: [&str; 2] = ["activation_scale", ".input_scale"];

pub(super) struct Fp8 {
    /// The rows and columns that share a scale, unless a whole matrix does.
    block: [usize; 2],
}

impl Fp8 {
    pub(super) fn of(config: &Object) -> Result<Option<Self>> {
        let Some(settings) = config.object(KEY).ok().flatten() else { return Ok(None) };
        if settings.optional("quant_method")? != Some("fp8") {
            return Ok(None);
        }
        if settings.optional("expert_dtype")?.is_some_and(|dtype: &str| dtype != "fp8") {
            return Err(settings.unsupported("expert_dtype", "only experts in fp8 can be converted"));
        }
        match settings.optional::<[usize; 2]>("weight_block_size")?.unwrap_or([128; 2]) {
            block if block.contains(&0) => Err(settings.fault("weight_block_size", "must be above 0")),
            block => Ok(Some(Self { block })),
        }
    }

    /// Joins each such matrix with its scales.
    pub(super) fn apply(&self, mut stored: BTreeMap<String, Stored>) -> Result<BTreeMap<String, Stored>> {
        stored.retain(|name, _| !INPUT_SCALES.iter().any(|end| name.ends_with(end)));
        let of_tables =
            BTreeMap::from_iter(stored.extract_if(.., |name, _| name.ends_with(&format!("embedding{TABLE_SCALE}"))));
        for (name, codes) in Vec::from_iter(stored.extract_if(.., |_, tensor| tensor.is_fp8())) {
            let shared =
                name.rsplit_once(".shard_").and_then(|(table, _)| of_tables.get(&format!("{table}{TABLE_SCALE}")));
            let scaled = self.scaled(codes, stored.remove(&format!("{name}{SCALES}")).or(shared.cloned()));
            stored.insert(name.clone(), scaled.map_err(|error| error.context(format_args!("the tensor {name}")))?);
        }
        Ok(stored)
    }

    fn scaled(&self, codes: Stored, scales: Option<Stored>) -> Result<Stored> {
        let Some(scales) = scales else {
            return Err(Error::malformed(format!("it is in FP8, and its scales (*{SCALES}) are missing")));
        };
        let [ref outer @ .., rows @ (1..), columns @ (1..)] = codes.shape[..] else {
            return Err(Error::unsupported("it is in FP8, and is no matrix"));
        };
        let is_whole = scales.shape.iter().product::<usize>() == outer.iter().product::<usize>();
        let block = if is_whole { [rows, columns] } else { self.block };
        let grid = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        let (found, implied) = (&scales.shape, [outer, &grid].concat());
        if !is_whole && *found != implied {
            return Err(Error::malformed(format!("its scales are {found:?}, and {KEY} implies {implied:?}")));
        }
        let scale_type = scales.dtype().map_err(|error| error.context("its scales"))?;
        let shape = codes.shape.clone();
        Ok(Stored::computed(shape, Scaled { codes, scales, scale_type, size: [rows, columns], block, grid }))
    }
}

struct Scaled {
    codes: Stored,
    scales: Stored,
    scale_type: DType,
    /// In rows and columns: a matrix's values, a block's values, and a matrix's blocks.
    size: [usize; 2],
    block: [usize; 2],
    grid: [usize; 2],
}

impl Scaled {
    /// Which scale a value has, and how many values from it on have the same.
    fn locate(&self, at: usize) -> (usize, usize) {
        let &Self { size: [rows, columns], block, grid, .. } = self;
        let (row, column) = (at / columns, at % columns);
        let band = row / rows * grid[0] + row % rows / block[0];
        (band * grid[1] + column / block[1], (block[1] - column % block[1]).min(columns - column))
    }
}

impl Source for Scaled {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        if into.is_empty() {
            return Ok(());
        }
        let (start, end) = (offset / size_of::<f32>(), (offset + into.len()).div_ceil(size_of::<f32>()));
        let mut values = read_values(&self.codes, DType::F8_E4M3, start..end)?;
        let [first, last] = [start, end - 1].map(|at| self.locate(at).0 / self.grid[1] * self.grid[1]);
        let scales = read_values(&self.scales, self.scale_type, first..last + self.grid[1])?;
        let mut at = start;
        while at < end {
            let (scale, len) = self.locate(at);
            values[at - start..].iter_mut().take(len).for_each(|value| *value *= scales[scale - first]);
            at += len;
        }
        Floats::new(values).read_at(offset % size_of::<f32>(), into)
    }
}
