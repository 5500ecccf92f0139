//! The numbers by which GPU kernels know a chain's stages. Each build of kernels declares them from [`stage_codes`].

use crate::Stage;
use tensorite_base::{BinaryOp, UnaryOp};

// Codes fit six bits, and 0 is no stage. They rise from functions of one value, through those of two, to those of rows.
// The first kind ends below 32, so a kernel can tell the codes on either side apart by the bits of one word.
const FIRST_UNARY: usize = 1;
const FIRST_BINARY: usize = 32;
/// The code of [`Stage::RmsNorm`].
pub const STAGE_RMS_NORM: usize = 61;
const SOFTMAX: usize = 62;
/// The code of [`Stage::Rope`].
pub const STAGE_ROPE: usize = 63;

impl Stage {
    /// Its number among [`stage_codes`].
    pub fn code(&self) -> usize {
        match self {
            Self::Unary(op) => FIRST_UNARY + op.tag(),
            Self::Binary { op, .. } => FIRST_BINARY + op.tag(),
            Self::RmsNorm { .. } => STAGE_RMS_NORM,
            Self::Softmax { .. } => SOFTMAX,
            Self::Rope { .. } => STAGE_ROPE,
        }
    }
}

/// Each stage's name in kernels, such as `STAGE_GELU_ERF`, with its code.
pub fn stage_codes() -> impl Iterator<Item = (String, usize)> {
    let unary = UnaryOp::ALL.iter().map(|op| (op.name(), FIRST_UNARY + op.tag()));
    let binary = BinaryOp::ALL.iter().map(|op| (op.name(), FIRST_BINARY + op.tag()));
    let all = unary.chain(binary).chain([("rms_norm", STAGE_RMS_NORM), ("softmax", SOFTMAX), ("rope", STAGE_ROPE)]);
    all.map(|(name, code)| (format!("STAGE_{}", name.to_uppercase()), code))
}

/// The functions that a kernel's source never names. It would take each for another, so a test must find none.
pub fn functions_missing_from(source: &str) -> Vec<String> {
    let words = || source.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let missing = stage_codes().filter(|(name, code)| *code < STAGE_RMS_NORM && words().all(|word| word != name));
    missing.map(|(name, _)| name).collect()
}

#[test]
fn codes_rise_and_a_missing_function_is_noticed() {
    assert!(stage_codes().map(|(_, code)| code).is_sorted_by(|a, b| a < b));
    let source = Vec::from_iter(stage_codes().map(|(name, _)| name).filter(|name| name != "STAGE_GELU")).join(", ");
    assert_eq!(functions_missing_from(&source), ["STAGE_GELU"]);
}
