//! The graphs of training: one that gives a batch's loss and sums its gradients, and one that applies the sums.

use super::{TrainerOptions, banks::Bank, batch::Shape};
use crate::decoder::{Decoder, POSITIONS, Past, TOKENS};
use crate::layout::Layout;
use tensorite::train::clip_by_norm;
use tensorite::{DType, Device, DeviceInfo, DeviceKind, Error, Graph, Result, Value};

pub(super) const ROWS: &str = "rows";
pub(super) const TARGETS: &str = "targets";
pub(super) const WEIGHTS: &str = "weights";
pub(super) const LOSS: &str = "loss";
pub(super) const RATE: &str = "rate";
pub(super) const STEP: &str = "step";
pub(super) const COUNT: &str = "count";
pub(super) const NORM: &str = "norm";

/// What is kept for a parameter, or for a bank of them, has its name, with one of these endings.
pub(super) const GRADIENT: &str = ".gradient";
pub(super) const MOMENTS: [&str; 2] = [".first_moment", ".second_moment"];

/// The sum of a batch's losses. Its gradient is added to that of each of `parameters`, of which there may be none.
pub(super) fn loss(layout: &Layout, shape: Shape, parameters: &[String], recompute: bool) -> Result<Graph> {
    let graph = Graph::new();
    graph.enlarge_pieces(layout.layers.iter().chain([&layout.head().device]).map(piece_factor).min().unwrap_or(1));
    let ids = |name, len| graph.input(name, DType::I32, &[len]);
    let (tokens, positions) = (ids(TOKENS, shape.tokens)?, ids(POSITIONS, shape.tokens)?);
    let (rows, targets) = (ids(ROWS, shape.rows)?, ids(TARGETS, shape.rows)?);
    let mut decoder =
        Decoder::new(layout, positions, Past::Batch { is_packed: shape.is_packed, is_long: shape.is_long })?;
    let mut x = on(&layout.layers[0], &graph, || decoder.embed(tokens))?;
    for layer in 0..layout.config.layers {
        let build = || on(&layout.layers[layer], &graph, || decoder.layer(x, layer, false));
        x = if recompute { graph.recomputed(build) } else { build() }?;
    }
    let x = decoder.output_norm(if shape.rows < shape.tokens { x.get_rows(rows)? } else { x })?;
    let matrix = decoder.modules.weight(layout.head_module())?;
    let weights = graph.input(WEIGHTS, DType::F32, &[shape.rows])?;
    let losses = on(&layout.head().device, &graph, || {
        x.linear_cross_entropy_with(matrix, targets, |products| decoder.finish_logits(products))
    })?;
    let loss = losses.mul(weights)?.sum(0)?.reshape(&[])?;
    graph.output(LOSS, loss)?;

    let values = Vec::from_iter(parameters.iter().map(|name| decoder.modules.named(name).expect("it is a weight")));
    for (name, gradient) in parameters.iter().zip(loss.gradients(&values)?) {
        let gradient =
            gradient.ok_or_else(|| Error::unsupported(format!("cannot train {name}: it has no gradient")))?;
        graph.state(&format!("{name}{GRADIENT}"), DType::F32, &gradient.shape())?.add(gradient)?;
    }
    Ok(graph)
}

/// A GPU needs larger pieces to be busy, and a small one has little room for them.
fn piece_factor(device: &Device) -> u8 {
    let memory = device.raw().memory().filter(|_| device.info().kind > DeviceKind::Cpu);
    memory.map_or(1, |memory| (memory.total >> 30).min(16) as u8)
}

/// Builds work for a device. Activations of 8 bits would move a step's loss by up to a percent; those of 11 do not.
fn on<'g>(device: &Device, graph: &Graph, build: impl FnOnce() -> Result<Value<'g>>) -> Result<Value<'g>> {
    if device.info().capability(DeviceInfo::HALF_PRODUCTS).is_some() { build() } else { graph.precisely(build) }
}

/// One step of the optimizer, along the mean of the gradients that were summed. It clears the sums.
pub(super) fn update(banks: &[Bank], options: &TrainerOptions) -> Result<Graph> {
    let graph = Graph::new();
    let scalar = |name| graph.input(name, DType::F32, &[]);
    let (rate, step, count) = (scalar(RATE)?, scalar(STEP)?, scalar(COUNT)?);
    let state = |bank: &Bank, part| graph.state(&format!("{}{part}", bank.name), DType::F32, &bank.shape());

    let sums = banks.iter().map(|bank| state(bank, GRADIENT)).collect::<Result<Vec<_>>>()?;
    let means = sums.iter().map(|sum| sum.read()?.div(count)).collect::<Result<Vec<_>>>()?;
    let (clipped, norm) = clip_by_norm(&means, options.clip)?;
    graph.output(NORM, norm)?;
    let with_moments = banks
        .iter()
        .zip(clipped)
        .map(|(bank, gradient)| Ok((state(bank, "")?, gradient, [state(bank, MOMENTS[0])?, state(bank, MOMENTS[1])?])));
    options.optimizer.step(&with_moments.collect::<Result<Vec<_>>>()?, rate, step)?;
    sums.iter().try_for_each(|sum| sum.assign(graph.full(&sum.ty().shape, 0.0)?))?;
    Ok(graph)
}
