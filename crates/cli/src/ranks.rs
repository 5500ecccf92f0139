//! How the ranks of one job agree on what they work on, and how those above 0 serve `run` and `bench`.

use crate::{
    compute::ComputeArgs,
    locate::{ModelArg, Needs},
};
use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest;
use serde_json::json;
use std::num::NonZeroUsize;
use tensorite::{Source, gguf::Gguf};
use tensorite_models::{ContextOptions, Logits, Ranks};

/// So many bytes of each tensor tell one model from another, without a rank reading layers that are not its own.
const SAMPLE: usize = 256;

/// The sizes that the model is placed for, and what must be the same on every rank.
type Order = (usize, NonZeroUsize, Vec<(String, String)>);

/// On rank 0, has the others load their layers. They wait for this, so a download or a mistake happens once.
pub(crate) fn order_loading(ranks: &Ranks, same: &[(&str, String)], options: &ContextOptions) -> Result<()> {
    ranks.broadcast(json!([options.length, options.batch, same]).to_string().as_bytes())?;
    Ok(())
}

/// On a rank above 0, loads its layers when it is told to, and computes them until it is dismissed.
pub(crate) fn serve(ranks: &Ranks, model: &ModelArg, compute: &ComputeArgs) -> Result<()> {
    let (length, batch, first): Order = serde_json::from_slice(&ranks.broadcast(&[])?).context(OTHER_PROGRAM)?;
    let ((mut compute, _), gguf) = (compute.prepare()?, model.open_for(Needs::Logits)?);
    compare(&first, &compute.identity(&gguf)?)?;
    compute.set_batch(Some(batch));
    let model = compute.load(&gguf, length, Logits::Last)?;
    drop(gguf);
    Ok(model.serve(compute.stream())?)
}

/// Has rank 0 do something before the others, so that a download or a mistake happens once. All ranks call it.
pub(crate) fn first_then_others<T>(ranks: Option<&Ranks>, work: impl Fn() -> Result<T>) -> Result<T> {
    let early = ranks.is_none_or(|ranks| ranks.own() == 0).then(&work).transpose()?;
    ranks.map(|ranks| ranks.broadcast(&[])).transpose()?;
    early.map_or_else(work, Ok)
}

/// Fails on a rank that has other files or options than rank 0. All ranks call it.
pub(crate) fn agree(ranks: &Ranks, same: &[(&str, String)]) -> Result<()> {
    let first = ranks.broadcast(json!(same).to_string().as_bytes())?;
    compare(&serde_json::from_slice::<Vec<_>>(&first).context(OTHER_PROGRAM)?, same)
}

const OTHER_PROGRAM: &str = "rank 0 runs another command, or another version of this program";

fn compare(first: &[(String, String)], own: &[(&str, String)]) -> Result<()> {
    ensure!(first.len() == own.len(), OTHER_PROGRAM);
    for ((_, first), (name, own)) in first.iter().zip(own) {
        ensure!(first == own, "it differs from rank 0 in its {name}");
    }
    Ok(())
}

/// A digest of the tensors' names, types and first bytes.
pub(crate) fn fingerprint(gguf: &Gguf) -> Result<String> {
    let mut all = digest::Context::new(&digest::SHA256);
    for tensor in gguf.tensors() {
        let mut start = vec![0; tensor.ty()?.bytes()?.min(SAMPLE)];
        tensor.read_at(0, &mut start)?;
        all.update(format!("{tensor:?}").as_bytes());
        all.update(&start);
    }
    Ok(format!("{:?}", all.finish()))
}
