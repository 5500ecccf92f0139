//! Holds a fused run to the same device's unfused one.
//!
//! Each value's bound must allow for the worst rounding of activations, and after two quantized products that is tens of
//! percent. But a device rounds much alike with fusion and without, so its two runs must agree far more closely.

use crate::data::{decode, places};
use crate::oracle::Expected;
use crate::slack::Slack;
use tensorite_base::{Instruction, Program, Result};

/// The share of an output's root mean square by which the two runs may differ.
const APART: f64 = 0.0025;
/// A fused kernel may also round in another way, if that leaves it at most so many times as far from the reference.
const FARTHER: f64 = 1.25;
/// The cases' values are near 1, so this much is left of a difference that should be zero.
const NOISE: f64 = 1e-5;

/// Compares what the two runs left in the external storages.
pub(crate) fn compare(program: &Program, expected: &Expected, fused: &[Vec<u8>], unfused: &[Vec<u8>]) -> Result<()> {
    for (number, Instruction { op, output, .. }) in program.instructions().iter().enumerate() {
        let external = program.externals().position(|id| id == output.storage);
        let Some(external) = external.filter(|_| output.dtype.is_float() && !output.is_empty()) else { continue };
        let computed =
            places(output).into_iter().filter(|&place| expected.slack(output.storage, place) != Slack::EXACT);
        let values = |bytes: &[u8]| {
            let own = computed.clone().flat_map(|place| &bytes[place..][..output.dtype.block_bytes()]);
            decode(output.dtype, &Vec::from_iter(own.copied()))
        };
        let (fused, unfused) = (values(&fused[external])?, values(&unfused[external])?);
        let wanted = values(expected.bytes(output.storage))?;
        let (apart, size) = (distance(&fused, &unfused), distance(&wanted, &vec![0.0; wanted.len()]));
        if apart > APART * size + NOISE && distance(&fused, &wanted) > FARTHER * distance(&unfused, &wanted) {
            let (name, share) = (op.name(), 100.0 * apart / size);
            return Err(crate::failure(format!(
                "instruction {number}, {name} to {output}: fusion changes it by {share:.2}%"
            )));
        }
    }
    Ok(())
}

/// The root mean square of the differences. The bounds have already judged any that is not finite.
fn distance(a: &[f32], b: &[f32]) -> f64 {
    let squares = a.iter().zip(b).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2));
    (squares.filter(|square| square.is_finite()).sum::<f64>() / a.len().max(1) as f64).sqrt()
}
