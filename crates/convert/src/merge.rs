//! Adds a LoRA adapter's changes to a model's weights, piece by piece as those are read.

use crate::{Model, Weight};
use std::{collections::BTreeSet, mem, sync::Arc};
use tensorite_base::{DType, Dims, Error, Result, Source, TensorType};
use tensorite_families::lora::{self, DOWN, UP};
use tensorite_families::{Architecture, EMBEDDING, Family, OUTPUT, is_table};
use tensorite_gguf::Gguf;
use tensorite_quant::dequantize;

/// `file` is the model's, unless it comes from a folder.
pub(crate) fn merge(model: &mut Model<'_>, file: Option<&Gguf>, adapter: &Gguf) -> Result<()> {
    let (architecture, alpha) = lora::check_file(adapter)?;
    lora::check_architecture(architecture, model.metadata.require("general.architecture")?)?;
    let pair_of = |name| str::rsplit_once(name, '.').filter(|(_, half)| [DOWN, UP].contains(half));
    let changed = BTreeSet::from_iter(adapter.tensors().map(|own| pair_of(own.name()).map_or(own.name(), |own| own.0)));
    if [EMBEDDING, OUTPUT].iter().any(|module| changed.contains(&*format!("{module}.weight"))) {
        untie(model);
    }
    // Only an adapter for a file that joins other modules than this one needs the family.
    let is_known = changed.iter().all(|name| model.find(name).is_some());
    let family = Family::named(architecture).filter(|_| !is_known).map(|family| {
        let vocabulary = model.find(&format!("{EMBEDDING}.weight")).map_or(1, |at| model.weights[at].ty.shape[0]);
        file.map_or_else(
            || family.describe_keys(&model.metadata, vocabulary),
            |it| family.describe(it, || Ok(vocabulary)),
        )
    });
    let family = family.transpose()?;

    for name in changed {
        let shape_of = |name: &str| Some(adapter.tensor(name)?.ty().ok()?.shape);
        let (shape, targets) = targets(model, family.as_ref(), name);
        lora::check_change(name, shape, shape_of)?;
        let halves = [DOWN, UP].map(|half| format!("{name}.{half}"));
        let Some(rank) = shape_of(&halves[1]).map(|up| up.row_len()) else {
            let (norm, weight) = (values(adapter, name)?, &mut model.weights[targets[0].0]);
            (weight.ty.dtype, weight.source) = (DType::F32, Box::new(Replaced(norm)));
            continue;
        };
        let (mut down, mut up) = (values(adapter, &halves[0])?, values(adapter, &halves[1])?);
        if is_table(name) {
            let columns = up.len() / rank;
            (up, down) = (down, (0..up.len()).map(|at| up[at % columns * rank + at / columns]).collect());
        }
        up.iter_mut().for_each(|value| *value *= lora::scale(alpha, rank));
        let pair = Arc::new(Pair { down, up, rank, rows: shape.map_or(0, rows_of) });
        for (index, rows) in targets {
            let name = &model.weights[index].name;
            // Gemma 4's router has the gain of a norm under that name.
            if model.find(&name.replace(".weight", ".scale")).is_some() && !name.contains("ffn_gate_inp") {
                return Err(Error::unsupported(format!(
                    "{name} has a scale: merge into weights that are not quantized"
                )));
            }
            let Weight { ty, source, .. } = &mut model.weights[index];
            let base = mem::replace(source, Box::new(&[][..]));
            (*source, ty.dtype) = (Box::new(Merged { base, ty: *ty, pair: Arc::clone(&pair), rows }), DType::F32);
        }
    }
    Ok(())
}

impl Model<'_> {
    fn find(&self, name: &str) -> Option<usize> {
        self.weights.iter().position(|weight| weight.name == name)
    }
}

/// An adapter changes an embedding's two uses apart, so one that is also the output matrix must become two tensors.
fn untie(model: &mut Model<'_>) {
    let name = format!("{OUTPUT}.weight");
    let Some(index) = model.find(&format!("{EMBEDDING}.weight")).filter(|_| model.find(&name).is_none()) else {
        return;
    };
    let Weight { ty, plain, source, .. } = &mut model.weights[index];
    let shared = Shared(mem::replace(source, Box::new(&[][..])).into());
    *source = Box::new(Shared(Arc::clone(&shared.0)));
    let output = Weight { name, ty: *ty, plain: *plain, source: Box::new(shared) };
    model.weights.push(output);
}

/// For each row of a weight, the row of a change that it gets, if any.
type Rows = Vec<Option<usize>>;

fn rows_of(shape: Dims) -> usize {
    shape.iter().rev().nth(1).copied().unwrap_or(1)
}

/// The shape that a weight of this name has, and the weights that hold its rows: itself, a whole that it is part of, or
/// its own parts.
fn targets(model: &Model<'_>, family: Option<&Architecture>, name: &str) -> (Option<Dims>, Vec<(usize, Rows)>) {
    let all = |count| Rows::from_iter((0..count).map(Some));
    let mut found = Vec::new();
    let count = match (model.find(name), family.zip(name.strip_suffix(".weight"))) {
        (Some(index), _) => {
            let shape = model.weights[index].ty.shape;
            return (Some(shape), vec![(index, all(rows_of(shape)))]);
        }
        (None, Some((family, module))) => {
            let as_part = family.joint_of(module).map(|(joint, part)| joint.groups * joint.parts[part].1.len());
            let count = as_part.or(family.joint(module).map(|joint| joint.groups * joint.period())).unwrap_or(0);
            found.extend(in_whole(model, family, module, all(count)));
            if found.is_empty() {
                in_parts(model, family, module, all(count), &mut found);
            }
            count
        }
        (None, None) => 0,
    };
    let fits = |(index, rows): &(usize, Rows)| rows_of(model.weights[*index].ty.shape) == rows.len();
    let is_whole = found.iter().all(fits) && found.iter().flat_map(|own| &own.1).flatten().count() == count;
    let mut shape = found.first().map(|own| model.weights[own.0].ty.shape).filter(|shape| is_whole && shape.len() > 1);
    shape.iter_mut().flat_map(|shape| shape.iter_mut().rev().nth(1)).for_each(|rows| *rows = count);
    (shape, found)
}

fn in_whole(model: &Model<'_>, family: &Architecture, module: &str, rows: Rows) -> Option<(usize, Rows)> {
    let (joint, part) = family.joint_of(module)?;
    let (own, mut spread) = (&joint.parts[part].1, vec![None; joint.groups * joint.period()]);
    for (group, rows) in spread.chunks_mut(joint.period()).zip(rows.chunks(own.len())) {
        group[own.clone()].copy_from_slice(rows);
    }
    match model.find(&format!("{}.weight", joint.whole)) {
        Some(index) => Some((index, spread)),
        None => in_whole(model, family, &joint.whole, spread),
    }
}

fn in_parts(model: &Model<'_>, family: &Architecture, module: &str, rows: Rows, found: &mut Vec<(usize, Rows)>) {
    let Some(joint) = family.joint(module) else { return };
    for (part, own) in &joint.parts {
        let rows = rows.chunks(joint.period()).flat_map(|group| &group[own.clone()]).copied().collect();
        match model.find(&format!("{part}.weight")) {
            Some(index) => found.push((index, rows)),
            None => in_parts(model, family, part, rows, found),
        }
    }
}

fn values(adapter: &Gguf, name: &str) -> Result<Vec<f32>> {
    let tensor = adapter.tensor(name).expect("the file was checked");
    let ty = tensor.ty()?;
    let values = read(&tensor, ty.dtype, 0, ty.shape.elements())?;
    let damaged = || Error::malformed(format!("the adapter's tensor {name} is not finite: it is damaged"));
    values.iter().all(|value| value.is_finite()).then_some(values).ok_or_else(damaged)
}

/// `len` values from `start` on, both in whole blocks.
fn read(source: &dyn Source, dtype: DType, start: usize, len: usize) -> Result<Vec<f32>> {
    let (mut bytes, mut values) = (vec![0; dtype.row_bytes(len)?], vec![0.0; len]);
    source.read_at(dtype.row_bytes(start)?, &mut bytes)?;
    dequantize(dtype, &bytes, &mut values).map(|()| values)
}

fn write(values: &[f32], into: &mut [u8]) {
    into.as_chunks_mut().0.iter_mut().zip(values).for_each(|(bytes, value)| *bytes = value.to_le_bytes());
}

/// A change as `up · down`, with its scale. A stack of matrices has a pair for each.
struct Pair {
    /// `[matrices, rank, columns]`.
    down: Vec<f32>,
    /// `[matrices, rows, rank]`.
    up: Vec<f32>,
    rank: usize,
    rows: usize,
}

/// A weight with one more change, as `f32`.
struct Merged<'a> {
    base: Box<dyn Source + Send + 'a>,
    /// That of `base`.
    ty: TensorType,
    pair: Arc<Pair>,
    rows: Rows,
}

impl Source for Merged<'_> {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (mut at, columns, Pair { down, up, rank, rows }) = (offset / 4, self.ty.shape.row_len(), &*self.pair);
        let mut values = read(&*self.base, self.ty.dtype, at, into.len() / 4)?;
        // A piece can begin and end inside a row.
        let (first, rest) = values.split_at_mut((columns - at % columns).min(into.len() / 4));
        for run in [first].into_iter().chain(rest.chunks_mut(columns)) {
            let (matrix, row) = (at / columns / self.rows.len(), at / columns % self.rows.len());
            let factors = self.rows[row].map_or(&[][..], |row| &up[(matrix * rows + row) * rank..][..*rank]);
            for (factor, down) in factors.iter().zip(down[matrix * rank * columns..].chunks(columns)) {
                run.iter_mut().zip(&down[at % columns..]).for_each(|(value, down)| *value += factor * down);
            }
            at += run.len();
        }
        write(&values, into);
        Ok(())
    }
}

/// A norm of the adapter's.
struct Replaced(Vec<f32>);

impl Source for Replaced {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        write(&self.0[offset / 4..], into);
        Ok(())
    }
}

struct Shared<'a>(Arc<dyn Source + Send + 'a>);

impl Source for Shared<'_> {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.0.read_at(offset, into)
    }
}
