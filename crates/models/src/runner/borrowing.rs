//! Lets a step of several sequences run on the plan of a larger one.
//!
//! On a GPU, compiling a plan takes as long as several steps, and a batch that fills or drains passes through dozens of
//! shapes. So a shape gets its own plan only once its padding has cost about a step.

use super::paged::Segment;
use super::step::{Lone, Rows, Shape};

/// Even with no more tokens, another plan is taken to waste this much of a step, so a lasting shape gets its own.
const LEAST_WASTE: f32 = 0.1;

/// The shapes that have borrowed, with their models, and the steps that each has wasted.
#[derive(Default)]
pub(super) struct Borrowing(Vec<((usize, Shape), f32)>);

impl Borrowing {
    /// The shape among a model's `compiled` ones to use in place of the segments' own, if that is better.
    pub(super) fn choose(
        &mut self,
        key @ (_, own): (usize, Shape),
        segments: &[Segment],
        compiled: impl Iterator<Item = Shape> + Clone,
    ) -> Option<Shape> {
        // A lone reply must round alike whatever has run before.
        if segments.len() < 2 || compiled.clone().any(|shape| shape == own) {
            return None;
        }
        let fitting = compiled.filter(|&other| other.tokens <= 2 * own.tokens && holds(other, own, segments));
        let other = fitting.min_by_key(|other| (other.tokens, other.row_count()))?;
        let before = self.0.extract_if(.., |known| known.0 == key).next().map_or(0.0, |known| known.1);
        let wasted = before + (1.0 - own.tokens as f32 / other.tokens as f32).max(LEAST_WASTE);
        (wasted <= 1.0).then(|| self.0.push((key, wasted))).map(|()| other)
    }
}

/// Whether a plan of the `other` shape can compute segments whose `own` is this.
fn holds(other: Shape, own: Shape, segments: &[Segment]) -> bool {
    let has_rows = match other.rows {
        Rows::Listed(most) => segments.iter().map(|own| own.rows).sum::<usize>() <= most,
        Rows::Last => false,
        rows => rows == own.rows,
    };
    let has_lone = match other.lone {
        Lone::Among(most) => segments.iter().take_while(|own| own.tokens.len() == 1).count() <= most,
        lone => lone == own.lone,
    };
    // Recurrent layers see the padding as one more sequence.
    let has_states = own.sequences == 1 || other.sequences > segments.len();
    let Shape { tokens, rows, sequences, lone, .. } = own;
    other.tokens >= tokens
        && has_rows
        && has_lone
        && has_states
        && Shape { tokens, rows, sequences, lone, ..other } == own
}
