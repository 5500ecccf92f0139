//! Whether a device's results can be told from the reference's, on data that nobody chose to be well conditioned.

use super::Fault;
use crate::data::{decode, index_in, places};
use crate::failure;
use crate::oracle::{Expected, first_difference};
use crate::slack::Slack;
use std::collections::BTreeMap;
use tensorite_base::{
    Backend, DType, Device, Dims, Error, Instruction, Op, Program, Result, StorageId, StorageKind, View,
};
use tensorite_reference::ReferenceBackend;

/// How far the whole plan may lie from its steps, as a share of a result's largest value. It normally has their very
/// bits, but a back end may choose other kernels for it, and their rounding then piles up.
const WHOLE: f32 = 0.125;

/// What one instruction stores.
struct Stored {
    view: View,
    /// That of the values, which for a write of rows is not the table's.
    shape: Dims,
    /// Where each value or block starts.
    places: Vec<usize>,
}

impl Stored {
    fn values(&self, storage: &[u8]) -> Result<Vec<f32>> {
        let size = self.view.dtype.block_bytes();
        let mut bytes = Vec::with_capacity(self.places.len() * size);
        self.places.iter().for_each(|&place| bytes.extend_from_slice(&storage[place..][..size]));
        decode(self.view.dtype, &bytes)
    }

    fn position(&self, index: usize) -> String {
        format!("at {} of {} {}", index_in(self.shape, index), self.view.dtype, self.shape)
    }
}

/// Judges a step, given its external storages before the run, and those of them that may have changed after it.
pub(super) fn judge(
    device: &dyn Device,
    step: &Program,
    before: Vec<Vec<u8>>,
    after: &BTreeMap<StorageId, Vec<u8>>,
) -> Result<(), Fault> {
    let (reference, mut expected) =
        (ReferenceBackend::new().devices()?.remove(0), Expected::start(step, before, device));
    let (mut results, mut first_nan) = (Vec::new(), None);
    for (index, instruction) in step.instructions().iter().enumerate().filter(|(_, own)| !own.output.is_empty()) {
        let Instruction { op, inputs, output } = instruction;
        let shape = if *op == Op::SetRows { inputs[0].shape } else { output.shape };
        let stored = Stored { view: *output, shape, places: expected.step(&*reference, instruction)? };
        widen(&mut expected, instruction, &stored)?;
        if first_nan.is_none() && stored.values(expected.bytes(output.storage))?.iter().any(|value| value.is_nan()) {
            // Now, since the rest of the step may overwrite the inputs.
            let is_tainted = |view| expected.values(view).is_ok_and(|all| all.iter().any(|value| !value.is_finite()));
            first_nan = Some((index, inputs.iter().position(|input| !input.overlaps(output) && is_tainted(input))));
        }
        if step.storages()[output.storage.0].kind == StorageKind::External {
            // Only the last of several writes to the same places can be seen.
            results.retain(|(_, old): &(_, Stored)| old.view != stored.view || old.places != stored.places);
            results.push((index, stored));
        }
    }

    for (index, stored) in &results {
        let (storage, op) = (stored.view.storage, step.instructions()[*index].op.name());
        let (found, wanted) = (stored.values(&after[&storage])?, stored.values(expected.bytes(storage))?);
        // Then the data are at fault, whatever the device has made of them.
        if let (Some(at), Some((index, tainted))) = (wanted.iter().position(|value| value.is_nan()), first_nan) {
            let op = step.instructions()[index].op;
            let whose = if found[at].is_nan() { "as on the reference" } else { "though only on the reference" };
            let error = Error::invalid(format!("{} yields NaN, {whose}, first {}", op.name(), stored.position(at)));
            return Err(Fault { instruction: Some(index), tainted: tainted.map(|input| (index, input)), error });
        }
        let bound = |at: usize| expected.slack(storage, stored.places[at / stored.view.dtype.block_len()]).bound();
        let mut wrong = (0..found.len()).filter(|&at| differs(found[at], wanted[at], bound(at)));
        if let Some(at) = wrong.next() {
            let error = failure(format!(
                "{op} differs from the reference in {} of {} values: {} it gives {:?}, not {:?}, \
                 and rounding explains {:.1e}",
                1 + wrong.count(),
                found.len(),
                stored.position(at),
                found[at],
                wanted[at],
                bound(at),
            ));
            return Err(Fault { instruction: Some(*index), tainted: None, error });
        }
    }

    for (&storage, found) in after {
        let mut rest = found.clone();
        for (_, Stored { view, places, .. }) in results.iter().filter(|(_, stored)| stored.view.storage == storage) {
            for value in places.iter().map(|&place| place..place + view.dtype.block_bytes()) {
                rest[value.clone()].copy_from_slice(&expected.bytes(storage)[value]);
            }
        }
        if let Some(at) = first_difference(&rest, expected.bytes(storage)) {
            return Err(failure(format!("it overwrites byte {at} of a tensor, which is not among its results")).into());
        }
    }
    Ok(())
}

/// Where the bound is not finite, as after a division by nearly zero, any number is as good as another.
fn differs(found: f32, wanted: f32, bound: f64) -> bool {
    match (found.is_nan(), wanted.is_nan()) {
        // A value near the end of its type may overflow on one side only, and `f16` ends soonest.
        (false, false) if wanted.is_infinite() => found * wanted.signum() < half::f16::MAX.to_f32() / 2.0,
        (false, false) => found != wanted && (f64::from(found) - f64::from(wanted)).abs() > bound,
        (found, wanted) => found != wanted,
    }
}

/// Allows for what the cases avoid: rounded values that become blocks or integers, and ids that repeat.
fn widen(expected: &mut Expected, Instruction { op, inputs, output }: &Instruction, stored: &Stored) -> Result<()> {
    if matches!(op, Op::Copy | Op::SetRows) && inputs[0].dtype.is_float() && !output.dtype.is_float() {
        let (source, len) = (expected.operand(&inputs[0])?, output.dtype.block_len());
        for (&place, (values, slack)) in
            stored.places.iter().zip(source.values.chunks(len).zip(source.slack.chunks(len)))
        {
            let drift = slack.iter().map(|slack| slack.bound()).fold(0.0, f64::max);
            let largest = f64::from(values.iter().fold(0.0, |largest, value| value.abs().max(largest))) + drift;
            // Each side may be a step of its own grid away from its own value.
            let steps = match output.dtype {
                dtype if dtype.is_integer() => 1.0,
                DType::Q8_0 => 2.0 * largest / 127.0,
                _ => 2.0 * largest / 7.0,
            };
            if drift > 0.0 {
                expected.allow(output.storage, place, Slack::up_to(drift + steps));
            }
        }
    }
    if *op == Op::SetRows {
        let mut sorted = stored.places.clone();
        sorted.sort_unstable();
        for pair in sorted.windows(2).filter(|pair| pair[0] == pair[1]) {
            expected.allow(output.storage, pair[0], Slack::up_to(f64::INFINITY));
        }
    }
    Ok(())
}

/// Compares what the whole plan left in a storage with what its steps did, one at a time.
pub(super) fn judge_whole(program: &Program, storage: StorageId, found: &[u8], wanted: &[u8]) -> Result<(), Fault> {
    let writers = program.instructions().iter().enumerate().rev().filter(|(_, own)| own.output.storage == storage);
    for (index, Instruction { output, .. }) in
        writers.filter(|(_, own)| found[own.output.span()] != wanted[own.output.span()])
    {
        let stored = Stored { view: *output, shape: output.shape, places: places(output) };
        let (found, wanted) = (stored.values(found)?, stored.values(wanted)?);
        let largest =
            wanted.iter().filter(|value| value.is_finite()).fold(0.0, |largest, value| value.abs().max(largest));
        if let Some(at) = (0..found.len()).find(|&at| differs(found[at], wanted[at], f64::from(WHOLE * largest))) {
            let (position, found, wanted) = (stored.position(at), found[at], wanted[at]);
            let error = failure(format!(
                "every step is right alone, but the whole plan is not: {position} it gives {found:?}, not {wanted:?}"
            ));
            return Err(Fault { instruction: Some(index), tainted: None, error });
        }
    }
    Ok(())
}
