//! Rotary embedding for long contexts. Every scheme here comes down to a divisor for each pair's frequency.

use crate::config::{Config, Family};
use crate::keys::Keys;
use std::f64::consts::TAU;
use tensorite::{DType, Error, Result, Rope, Source, TensorType, gguf::Gguf};

/// The tensor of divisors in which converters store Llama 3's scaling.
pub(crate) const FACTORS: &str = "rope_freqs.weight";

/// The model's rotation, and the divisors of its frequencies if it has any.
pub(crate) fn read(gguf: &Gguf, family: &Family, config: &Config) -> Result<(Rope, Option<Vec<f32>>)> {
    let keys = Keys::new(gguf.metadata(), config.architecture);
    let head = config.key_size;
    let dims = keys.size("rope.dimension_count")?.unwrap_or(head);
    if !dims.is_multiple_of(2) || dims > head {
        return Err(keys.fault("rope.dimension_count", format_args!("is {dims}, and must be even and at most {head}")));
    }
    let mut rope = Rope::new(family.rope_layout, dims, keys.positive("rope.freq_base")?.unwrap_or(10_000.0));
    rope.magnitude = keys.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
    let mut factors = stored_factors(gguf, dims / 2)?;

    // Old files have the second key, and some write 0 for no scaling.
    let stretch = keys.non_negative("rope.scaling.factor")?.or(keys.non_negative("rope.scale_linear")?);
    let stretch = stretch.filter(|&stretch| stretch > 0.0).unwrap_or(1.0);
    match keys.get("rope.scaling.type")?.unwrap_or("linear") {
        "none" => {}
        "linear" => rope.scale = stretch.recip(),
        "yarn" => {
            let original_context = keys.unless_zero("rope.scaling.original_context_length", Keys::size)?;
            let turns = |key| keys.unless_zero(key, Keys::positive);
            let yarn = Yarn {
                stretch: stretch.into(),
                original_context: original_context.unwrap_or(config.trained_context),
                fast_turns: turns("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0).into(),
                slow_turns: turns("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0).into(),
                rounds: keys.get("rope.scaling.yarn_truncate")?.unwrap_or(true),
            };
            yarn.scale(&rope, factors.get_or_insert_with(|| vec![1.0; dims / 2]));
            // `yarn_attn_factor` has no part in this. Converters also fill it from a setting that Transformers ignores,
            // and llama.cpp does not read it for these families.
            rope.magnitude *= 1.0 + 0.1 * stretch.max(1.0).ln();
        }
        other => {
            return Err(Error::unsupported(format!(
                "cannot scale rope by {other:?}; the types are none, linear, yarn"
            )));
        }
    }
    if let Some(factor) = factors.iter().flatten().find(|factor| !factor.is_normal() || **factor < 0.0) {
        return Err(Error::malformed(format!("{FACTORS} and the rope settings divide a frequency by {factor}")));
    }
    Ok((rope, factors))
}

fn stored_factors(gguf: &Gguf, pairs: usize) -> Result<Option<Vec<f32>>> {
    let Some(tensor) = gguf.tensor(FACTORS) else { return Ok(None) };
    let (found, wanted) = (tensor.ty()?, TensorType::new(DType::F32, &[pairs])?);
    if found != wanted {
        return Err(Error::malformed(format!("the tensor {FACTORS} is {found}, and the metadata implies {wanted}")));
    }
    let mut bytes = vec![[0; 4]; pairs];
    tensor.read_at(0, bytes.as_flattened_mut())?;
    Ok(Some(bytes.into_iter().map(f32::from_le_bytes).collect()))
}

/// YaRN (Peng et al., 2023). Pairs that turn many times within the original context keep their frequency, those that
/// turn less than once are slowed by the whole stretch, and those between are blended.
struct Yarn {
    stretch: f64,
    original_context: usize,
    fast_turns: f64,
    slow_turns: f64,
    /// Whether the blend starts and ends at whole pairs.
    rounds: bool,
}

impl Yarn {
    fn scale(&self, rope: &Rope, factors: &mut [f32]) {
        let pair_that_turns = |turns: f64| {
            let wavelength = self.original_context as f64 / turns;
            rope.dims as f64 / 2.0 * (wavelength / TAU).log(rope.base.into())
        };
        let (first, last) = (pair_that_turns(self.fast_turns), pair_that_turns(self.slow_turns));
        let (first, last) = if self.rounds { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(rope.dims as f64 - 1.0));
        let span = if first == last { 1e-3 } else { last - first };
        for (pair, factor) in factors.iter_mut().enumerate() {
            let slowed = ((pair as f64 - first) / span).clamp(0.0, 1.0);
            *factor /= (1.0 - slowed + slowed / self.stretch) as f32;
        }
    }
}

#[test]
fn the_ramp_of_gpt_oss_is_not_rounded() {
    let yarn = Yarn { stretch: 32.0, original_context: 4096, fast_turns: 32.0, slow_turns: 1.0, rounds: false };
    let mut factors = [1.0; 32];
    yarn.scale(&Rope::new(tensorite::RopeLayout::Halves, 64, 150_000.0), &mut factors);
    for (pair, factor) in factors.into_iter().enumerate() {
        let slowed = (1.0 - factor.recip()) / (1.0 - 1.0 / 32.0);
        assert!((slowed - ((pair as f32 - 8.0928) / (17.3980 - 8.0928)).clamp(0.0, 1.0)).abs() < 1e-4, "{pair}");
    }
}
