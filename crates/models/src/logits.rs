//! What no result may rest on.

use tensorite::{Error, Result};

/// The error for logits with NaN or infinity.
pub fn damaged_logits() -> Error {
    Error::malformed("the logits are not finite (NaN or infinity): the model may be damaged")
}

/// Gives it if they have any.
pub fn check_logits(logits: &[f32]) -> Result<()> {
    // With no early exit, it is vectorized.
    logits.iter().fold(true, |all, logit| all & logit.is_finite()).then_some(()).ok_or_else(damaged_logits)
}
