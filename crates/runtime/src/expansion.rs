//! Replaces ops that their device declines with simpler ones that it runs.

use crate::partition::{Home, Target, anchor, externals};
use tensorite_base::{Instruction, Result};
use tensorite_graph::{Expander, Lowered, has_expansion};

/// Expands the instructions of a graph whose external storages, in order, lie at `homes`.
pub(crate) fn expand(lowered: &mut Lowered, homes: &[Home], devices: &[impl Target]) -> Result<()> {
    let program = &lowered.program;
    if !program.instructions().iter().any(|instruction| has_expansion(instruction.op)) {
        return Ok(());
    }
    let (externals, mut expander) = (externals(program, homes), Expander::new(program));
    let (mut instructions, mut place, mut expanded) = (Vec::new(), 0, 0);
    for instruction in program.instructions() {
        // An op with no weight or state of its own most likely runs beside the last that had one.
        place = anchor(instruction, &externals).unwrap_or(place);
        let (device, mut trial, mut pieces) = (&devices[place], expander.trial(), Vec::new());
        // An expansion has limits of its own, such as on the tokens of a recurrence. Past them, the op stays whole.
        let is_split = split(instruction, device, &mut trial, &mut pieces).is_ok_and(|is_split| is_split);
        if is_split && is_better(instruction, &pieces, device, devices) {
            expander.absorb(trial);
            instructions.extend(pieces);
            expanded += 1;
        } else {
            instructions.push(instruction.clone());
        }
    }
    if expanded == 0 {
        return Ok(());
    }
    tracing::debug!(expanded, "made ops that a device declines from simpler ones");
    expander.finish(lowered, &instructions)
}

/// Adds the pieces of an instruction that the device declines, and says whether it has any.
fn split(
    whole: &Instruction,
    device: &impl Target,
    expander: &mut Expander,
    pieces: &mut Vec<Instruction>,
) -> Result<bool> {
    if !has_expansion(whole.op) || device.supports(whole).is_ok() {
        return Ok(false);
    }
    let Some(own) = expander.expand(whole)? else { return Ok(false) };
    for piece in own {
        if !split(&piece, device, expander, pieces)? {
            pieces.push(piece);
        }
    }
    Ok(true)
}

/// Whether the pieces can all run, and send fewer bytes to other devices than the whole would.
fn is_better<T: Target>(whole: &Instruction, pieces: &[Instruction], device: &T, devices: &[T]) -> bool {
    let runs_anywhere = |instruction: &Instruction| devices.iter().any(|other| other.supports(instruction).is_ok());
    let bytes = |instruction: &Instruction| instruction.views().map(|view| view.span().len() as u128).sum::<u128>();
    let declined = Vec::from_iter(pieces.iter().filter(|piece| device.supports(piece).is_err()));
    let is_cheaper = declined.iter().map(|piece| bytes(piece)).sum::<u128>() < bytes(whole);
    declined.into_iter().all(runs_anywhere) && (is_cheaper || !runs_anywhere(whole))
}
