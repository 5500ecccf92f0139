//! What sets the families of encoders apart. All have BERT's layers, with a norm after each block.

use crate::keys::Keys;
use tensorite::{Result, Rope, RopeLayout};

/// The values of `general.architecture`. RoBERTa and XLM-RoBERTa are `bert`, with their table of positions moved up.
pub(crate) const ARCHITECTURES: [&str; 3] = ["bert", "nomic-bert", "nomic-bert-moe"];

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Blocks {
    /// Without it, each position has a row of `position_embd`.
    pub(super) rope: Option<Rope>,
    /// Whether the feed-forward block is SwiGLU, and not GELU.
    pub(super) is_gated: bool,
    mixture: Option<Mixture>,
}

/// Feed-forward blocks of which each token uses a few.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Mixture {
    /// The second of each so many layers has them.
    period: usize,
    pub(super) experts: usize,
    pub(super) used: usize,
}

impl Blocks {
    pub(super) fn read(architecture: &str, keys: &Keys, head_size: usize) -> Result<Self> {
        let bert = Self::default();
        Ok(match architecture {
            "nomic-bert" => Self { rope: Some(rope(keys, head_size)?), is_gated: true, ..bert },
            "nomic-bert-moe" => Self { rope: Some(rope(keys, head_size)?), mixture: mixture(keys)?, ..bert },
            _ => bert,
        })
    }

    pub(super) fn mixture(&self, layer: usize) -> Option<Mixture> {
        self.mixture.filter(|mixture| layer % mixture.period == 1)
    }
}

fn rope(keys: &Keys, head_size: usize) -> Result<Rope> {
    for key in ["rope.scaling.factor", "rope.scale_linear", "rope.scaling.attn_factor"] {
        if keys.unless_zero(key, Keys::positive)?.is_some_and(|factor| factor != 1.0) {
            return Err(keys.unsupported(key, "an encoder's rope cannot be scaled"));
        }
    }
    if keys.size("rope.dimension_count")?.is_some_and(|dims| dims != head_size) {
        return Err(keys.unsupported("rope.dimension_count", "an encoder's rope turns the whole head"));
    }
    if !head_size.is_multiple_of(2) {
        return Err(
            keys.fault("attention.head_count", format_args!("leaves heads of {head_size}, and rope turns pairs"))
        );
    }
    Ok(Rope::new(RopeLayout::Halves, head_size, keys.positive("rope.freq_base")?.unwrap_or(10_000.0)))
}

fn mixture(keys: &Keys) -> Result<Option<Mixture>> {
    let Some(period) = keys.unless_zero("moe_every_n_layers", Keys::size)? else { return Ok(None) };
    let (experts, used) = (keys.required("expert_count", Keys::size)?, keys.required("expert_used_count", Keys::size)?);
    if used > experts {
        return Err(keys.fault("expert_used_count", format_args!("is {used}, and there are {experts} experts")));
    }
    Ok(Some(Mixture { period, experts, used }))
}
