//! Rotary embedding for long contexts. Every scheme here comes down to a divisor for each pair's frequency.

use crate::{Builder, keys::Keys};
use std::f64::consts::TAU;
use tensorite_base::{DType, Error, Result, Rope, RopeLayout, Source, TensorType};
use tensorite_gguf::Gguf;

/// The tensor of divisors in which converters store Llama 3's scaling.
pub const FACTORS: &str = "rope_freqs.weight";
pub(crate) const SHARPENING: &str = "rope.scaling.yarn_log_multiplier";

/// How the queries and keys of some layers turn.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation {
    /// The op.
    pub rope: Rope,
    /// The divisors of its frequencies, if it has any.
    pub factors: Option<Vec<f32>>,
    /// Those that take their place in a [long](crate::Architecture::is_long) sequence, if any do.
    pub long_factors: Option<Vec<f32>>,
}

impl Rotation {
    pub(crate) fn new(rope: Rope, factors: Option<Vec<f32>>) -> Result<Self> {
        match factors.iter().flatten().find(|factor| !factor.is_normal() || **factor < 0.0) {
            Some(factor) => {
                Err(Error::malformed(format!("the rope's settings and tables divide a frequency by {factor}")))
            }
            None => Ok(Self { rope, factors, long_factors: None }),
        }
    }
}

impl Builder<'_> {
    /// The model's rotation, scaled as the file says. The result is its place among the architecture's.
    pub(crate) fn rope(&mut self, layout: RopeLayout) -> Result<Option<usize>> {
        let rotation = self.scaled_rope(layout, true)?;
        Ok(self.add_rotation(rotation))
    }

    /// A second one for the layers with a window, which is never scaled.
    pub(crate) fn window_rope(&mut self, head: usize, base: f32) -> Result<Option<usize>> {
        let dims = self.keys.count("rope.dimension_count")?.unwrap_or(head);
        let dims = turned(&self.keys, "rope.dimension_count_swa", dims, head)?;
        let rope = Rope::new(RopeLayout::Halves, dims, self.keys.positive("rope.freq_base_swa")?.unwrap_or(base));
        Ok(self.add_rotation(Rotation::new(rope, None)?))
    }

    /// For a family whose layers with a window turn as the others do.
    pub(crate) fn refuse_window_rope(&self, base: f32) -> Result<()> {
        if self.keys.positive("rope.freq_base_swa")?.is_some_and(|own| own != base) {
            return Err(self.keys.unsupported("rope.freq_base_swa", "this family's layers share one rope"));
        }
        Ok(())
    }

    pub(crate) fn add_rotation(&mut self, rotation: Rotation) -> Option<usize> {
        self.model.rotations.push(rotation);
        Some(self.model.rotations.len() - 1)
    }

    pub(crate) fn plain_rope(&self, layout: RopeLayout) -> Result<Rope> {
        let (keys, head) = (self.keys, self.head_size("attention.key_length")?);
        let dims = turned(&keys, "rope.dimension_count", head, head)?;
        let mut rope = Rope::new(layout, dims, keys.positive("rope.freq_base")?.unwrap_or(10_000.0));
        rope.magnitude = keys.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
        Ok(rope)
    }

    /// The key with which DeepSeek and Mistral change YaRN's magnitude, and the logarithm of YaRN's stretch.
    pub(crate) fn yarn_sharpening(&self) -> Result<Option<(f32, f32)>> {
        let log = self.factor("rope.scaling.factor")?.unwrap_or(1.0).max(1.0).ln();
        let is_yarn = self.keys.get("rope.scaling.type")? == Some("yarn");
        Ok(self.factor(SHARPENING)?.filter(|_| is_yarn).map(|strength| (strength, log)))
    }

    /// `rounds` is YaRN's `truncate` for a file that does not say.
    pub(crate) fn scaled_rope(&mut self, layout: RopeLayout, rounds: bool) -> Result<Rotation> {
        let (keys, mut rope) = (self.keys, self.plain_rope(layout)?);
        let dims = rope.dims;
        let mut factors = self.file.map(|gguf| stored_factors(gguf, FACTORS, dims / 2)).transpose()?.flatten();
        self.pass_over(FACTORS);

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
                    original_context: original_context.unwrap_or(self.model.trained_context),
                    fast_turns: turns("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0).into(),
                    slow_turns: turns("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0).into(),
                    rounds: keys.get("rope.scaling.yarn_truncate")?.unwrap_or(rounds),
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
        Rotation::new(rope, factors)
    }
}

/// How many of a head's values turn.
fn turned(keys: &Keys<'_>, key: &str, default: usize, head: usize) -> Result<usize> {
    match keys.size(key)?.unwrap_or(default) {
        dims if dims.is_multiple_of(2) && dims <= head => Ok(dims),
        dims => Err(keys.fault(key, format_args!("is {dims}, and must be even and at most {head}"))),
    }
}

pub(crate) fn stored_factors(gguf: &Gguf, name: &str, pairs: usize) -> Result<Option<Vec<f32>>> {
    let Some(tensor) = gguf.tensor(name) else { return Ok(None) };
    let (found, wanted) = (tensor.ty()?, TensorType::new(DType::F32, &[pairs])?);
    if found != wanted {
        return Err(Error::malformed(format!("the tensor {name} is {found}, and the metadata implies {wanted}")));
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
    yarn.scale(&Rope::new(RopeLayout::Halves, 64, 150_000.0), &mut factors);
    for (pair, factor) in factors.into_iter().enumerate() {
        let slowed = (1.0 - factor.recip()) / (1.0 - 1.0 / 32.0);
        assert!((slowed - ((pair as f32 - 8.0928) / (17.3980 - 8.0928)).clamp(0.0, 1.0)).abs() < 1e-4, "{pair}");
    }
}
