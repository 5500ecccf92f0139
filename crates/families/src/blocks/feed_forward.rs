//! The blocks that work on each token alone: a gated network, and a mixture of them.

use super::{Block, Declare};
use crate::{Builder, Need, Storage, keys::Keys};
use tensorite_base::Result;

/// What lies between a network's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `silu(gate) · up`.
    Silu,
    /// `gelu(gate) · up`, with the approximation by `tanh`.
    Gelu,
    /// gpt-oss's `gate · sigmoid(1.702 gate) · (up + 1)`, after both are clamped at 7.
    ClampedSilu,
    /// `gelu(up)`, with no gate.
    PlainGelu,
    /// `relu(up)²`, with no gate.
    SquaredRelu,
}

impl Activation {
    fn parts(self) -> &'static [&'static str] {
        if matches!(self, Self::PlainGelu | Self::SquaredRelu) { &["up", "down"] } else { &["gate", "up", "down"] }
    }
}

/// `down(activation(gate(x), up(x)))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FeedForward {
    /// The width between the matrices.
    pub inner: usize,
    /// What joins the first two.
    pub activation: Activation,
    /// Ends the names of its modules: `_shexp` for a shared expert.
    pub suffix: &'static str,
    /// Whether the matrix `ffn_up` is the gate followed by the up.
    pub is_joined: bool,
    /// Whether the sigmoid of one more product weighs its result.
    pub has_weight: bool,
    /// Its module in a folder.
    pub source: &'static str,
}

/// Experts, of which a router chooses a few for each token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mixture {
    /// How many there are.
    pub count: usize,
    /// How many of them a token uses.
    pub used: usize,
    /// The width between each one's matrices.
    pub inner: usize,
    /// What joins the first two.
    pub activation: Activation,
    /// How the router's products become shares.
    pub scoring: Scoring,
    /// Whether the chosen experts' shares are scaled to sum to 1.
    pub normalize: bool,
    /// Then multiplies them.
    pub scale: Option<f32>,
    /// If the experts are in groups: how many there are, and from how many of them a token chooses.
    pub groups: Option<(usize, usize)>,
    /// The width that a token is projected to for the experts, if they do not take it as it is.
    pub latent: Option<usize>,
    /// Whether the router has a norm of its own, and not the experts', as in Gemma 4.
    pub has_router_norm: bool,
    /// The modules of the router and of the experts in a folder.
    pub sources: [&'static str; 2],
}

/// A function of a router's products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// Their softmax.
    Softmax,
    /// The sigmoid of each.
    Sigmoid,
}

impl FeedForward {
    pub(crate) fn new(inner: usize) -> Self {
        Self { inner, activation: Activation::Silu, suffix: "", is_joined: false, has_weight: false, source: "mlp" }
    }

    pub(crate) fn shared(inner: usize, source: &'static str) -> Self {
        Self { suffix: "_shexp", source, ..Self::new(inner) }
    }
}

impl Builder<'_> {
    /// This layer's SwiGLU network.
    pub(crate) fn feed_forward(&self) -> Result<FeedForward> {
        self.required_size("feed_forward_length").map(FeedForward::new)
    }

    /// This layer's experts if it has any, and otherwise its network.
    pub(crate) fn feed_forward_or_mixture(&mut self) -> Result<Block> {
        // Converters copy a stray count of experts into a dense model's file.
        if self.size("expert_count")?.is_none() || self.stored("ffn_gate.weight").is_some() {
            return Ok(self.feed_forward()?.declare(self));
        }
        Ok(self.mixture()?.declare(self))
    }

    /// This layer's SwiGLU experts, weighed by a softmax.
    pub(crate) fn mixture(&self) -> Result<Mixture> {
        let (keys, count) = (self.keys, self.required_size("expert_count")?);
        let used = self.required_size("expert_used_count")?;
        if used > count {
            return Err(keys.fault("expert_used_count", format_args!("is {used}, and there are {count} experts")));
        }
        // Early files lack the key.
        let stored = || self.stored("ffn_up_exps.weight")?.get(1).copied().filter(|&rows| rows > 0);
        let inner = self.size("expert_feed_forward_length")?.or_else(stored);
        Ok(Mixture {
            count,
            used,
            inner: inner.map_or_else(|| self.required_size("feed_forward_length"), Ok)?,
            activation: Activation::Silu,
            scoring: Scoring::Softmax,
            normalize: keys.get("expert_weights_norm")?.unwrap_or(true),
            scale: None,
            groups: self.expert_groups(count, used)?,
            latent: None,
            has_router_norm: false,
            sources: ["mlp.gate", "mlp.experts"],
        })
    }

    /// The same, for a family whose files say how the experts are scored and scaled.
    pub(crate) fn scored_mixture(&self, default: Scoring) -> Result<Mixture> {
        let scoring = match self.keys.get::<u32>("expert_gating_func")? {
            None | Some(0) => default,
            Some(1) => Scoring::Softmax,
            Some(2) => Scoring::Sigmoid,
            Some(_) => return Err(self.keys.unsupported("expert_gating_func", "1 is softmax, and 2 is sigmoid")),
        };
        let normalize = self.keys.get("expert_weights_norm")?.unwrap_or(false);
        Ok(Mixture { scoring, normalize, scale: self.factor("expert_weights_scale")?, ..self.mixture()? })
    }

    fn expert_groups(&self, count: usize, used: usize) -> Result<Option<(usize, usize)>> {
        let (keys, key) = (self.keys, "expert_group_count");
        let Some(groups @ 2..) = keys.get::<usize>(key)? else { return Ok(None) };
        keys.check_divisor(key, groups, count, "experts")?;
        let chosen = keys.required("expert_group_used_count", Keys::size)?;
        if count / groups < 2 || chosen > groups || chosen * (count / groups) < used {
            return Err(keys.fault(key, format_args!("is {groups}, and {chosen} of them cannot give {used} experts")));
        }
        Ok(Some((groups, chosen)))
    }
}

impl Declare for FeedForward {
    fn declare(self, model: &mut Builder<'_>) -> Block {
        let (Self { inner, suffix, source, .. }, width) = (self, model.model.width);
        for &part in self.activation.parts() {
            let shape = if part == "down" { [width, inner] } else { [inner, width] };
            match part {
                "gate" if self.is_joined => model.joint("ffn_up", 1, &[("ffn_gate", inner), ("ffn_up_half", inner)]),
                "up" if self.is_joined => model.linear("ffn_up", &format!("{source}.gate_up_proj"), [2 * inner, width]),
                _ => model.linear(&format!("ffn_{part}{suffix}"), &format!("{source}.{part}_proj"), shape),
            }
        }
        if self.has_weight {
            let name = format!("ffn_gate_inp{suffix}.weight");
            model.plain(&name, &format!("{source}_gate.weight"), &[1, width], Need::Required);
        }
        Block::FeedForward(self)
    }
}

impl Declare for Mixture {
    fn declare(self, model: &mut Builder<'_>) -> Block {
        let (Self { count, inner, sources: [router, experts], .. }, width) = (self, model.model.width);
        model.plain("ffn_gate_inp.weight", &format!("{router}.weight"), &[count, width], Need::Required);
        model.plain("ffn_gate_inp.bias", &format!("{router}.bias"), &[count], Need::Optional);
        model.plain("exp_probs_b.bias", &format!("{router}.e_score_correction_bias"), &[count], Need::Optional);

        if let (Some(latent), Some((parent, _))) = (self.latent, experts.rsplit_once('.')) {
            model.linear("ffn_latent_down", &format!("{parent}.fc1_latent_proj"), [latent, width]);
            model.linear("ffn_latent_up", &format!("{parent}.fc2_latent_proj"), [width, latent]);
        }

        // A folder has a tensor for each expert, or else their stack, with each one's gate followed by its up.
        let (width, parts) = (self.latent.unwrap_or(width), self.activation.parts());
        for (index, &part) in parts.iter().enumerate() {
            let [rows, columns] = if part == "down" { [width, inner] } else { [inner, width] };
            let stack = if part == "down" || parts.len() == 2 {
                model.origin(&format!("{experts}.{part}_proj"), &[count, rows, columns])
            } else {
                let both = model.origin(&format!("{experts}.gate_up_proj"), &[count, 2 * inner, width]);
                both.slice(1, index * inner..(index + 1) * inner)
            };
            let each = model.origin(&format!("{experts}.{{}}.{part}_proj.weight"), &[rows, columns]);
            let (name, origins) = (format!("ffn_{part}_exps"), [each.stored(Storage::Numbered(count)), stack]);
            model.declare(&format!("{name}.weight"), &[count, rows, columns], Need::Required, origins);
            model.declare(&format!("{name}.bias"), &[count, rows], Need::Optional, []);
            model.scale(&name, count);
        }
        model.joint("ffn_gate_up_exps", 1, &[("ffn_gate_exps", inner), ("ffn_up_exps", inner)]);
        Block::Mixture(self)
    }
}
