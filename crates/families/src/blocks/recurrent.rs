//! The mixers that keep a state of fixed size: a matrix for each head, and the tail of a short convolution.

use super::{Block, Declare};
use crate::{Builder, Change, Need, Origin, keys::Keys};
use tensorite_base::Result;

/// The gated delta rule (Yang et al., 2024), as Qwen has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNet {
    /// The number of query and key heads.
    pub key_heads: usize,
    /// How many value heads share each of those.
    pub ratio: usize,
    /// The values in a head of queries or keys.
    pub key_size: usize,
    /// The values in a head of values.
    pub value_size: usize,
    /// The tokens that the convolution spans.
    pub taps: usize,
    /// Whether value head `h` has key head `h % key_heads`, and not `h / ratio`.
    pub is_tiled: bool,
    /// Whether the queries, keys and values are three matrices, as in the first files of Qwen3-Next.
    pub has_separate_inputs: bool,
    /// Whether a sigmoid gates the result, and not SiLU.
    pub has_sigmoid_gate: bool,
}

/// Mamba-2 (Dao and Gu, 2024).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mamba {
    /// The number of groups, each with its own B and C.
    pub groups: usize,
    /// The heads in a group.
    pub ratio: usize,
    /// The values in a head.
    pub head_size: usize,
    /// The values in a group's B or C.
    pub state_size: usize,
    /// The tokens that the convolution spans.
    pub taps: usize,
    /// Its module in a folder.
    pub source: &'static str,
}

/// LFM2's `C · conv(B · x)`, where all three are projections of the hidden state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShortConvolution {
    /// The tokens that the convolution spans.
    pub taps: usize,
}

impl DeltaNet {
    /// The convolution's channels: the queries, the keys and the values.
    pub fn channels(&self) -> usize {
        self.key_heads * (2 * self.key_size + self.ratio * self.value_size)
    }

    /// The value heads as two axes, along one of which they share their keys.
    pub fn heads(&self) -> [usize; 2] {
        if self.is_tiled { [self.ratio, self.key_heads] } else { [self.key_heads, self.ratio] }
    }
}

impl Mamba {
    /// The values in all heads.
    pub fn inner(&self) -> usize {
        self.groups * self.ratio * self.head_size
    }

    /// The convolution's channels: the heads, B and C.
    pub fn channels(&self) -> usize {
        self.inner() + 2 * self.groups * self.state_size
    }
}

impl Builder<'_> {
    pub(crate) fn taps(&self, key: &str) -> Result<usize> {
        match self.keys.required(key, Keys::count)? {
            1 => Err(self.keys.unsupported(key, "a convolution must span two tokens or more")),
            taps => Ok(taps),
        }
    }

    /// A delta net has the same keys.
    pub(crate) fn mamba(&self, source: &'static str) -> Result<Mamba> {
        let (keys, count) = (self.keys, |key| self.keys.required(key, Keys::count));
        let (groups, heads, taps) =
            (count("ssm.group_count")?, count("ssm.time_step_rank")?, self.taps("ssm.conv_kernel")?);
        let inner = keys.required("ssm.inner_size", Keys::size)?;
        keys.check_divisor("ssm.group_count", groups, heads, "heads")?;
        keys.check_divisor("ssm.time_step_rank", heads, inner, "values")?;
        let state_size = count("ssm.state_size")?;
        Ok(Mamba { groups, ratio: heads / groups, head_size: inner / heads, state_size, taps, source })
    }

    pub(crate) fn delta_net(&self, is_tiled: bool) -> Result<DeltaNet> {
        let Mamba { groups: key_heads, ratio, head_size: value_size, state_size: key_size, taps, .. } =
            self.mamba("")?;
        let has_separate_inputs = !is_tiled && self.has("ssm_in.weight") && !self.has("attn_qkv.weight");
        Ok(DeltaNet {
            key_heads,
            ratio,
            key_size,
            value_size,
            taps,
            is_tiled,
            has_separate_inputs,
            has_sigmoid_gate: false,
        })
    }
}

impl Declare for DeltaNet {
    fn declare(self, model: &mut Builder<'_>) -> Block {
        let Self { key_heads, ratio, key_size, value_size, taps, .. } = self;
        let (width, heads, channels) = (model.model.width, key_heads * ratio, self.channels());
        let (inner, first_value) = (heads * value_size, 2 * key_heads * key_size);
        // A folder has the value heads of one key head together.
        let by_head = |origin: Origin, axis, size| match self.is_tiled {
            true => origin.split(axis, &[key_heads, ratio, size]).swap(axis, axis + 1),
            false => origin,
        };
        let by_channel = |origin: Origin| {
            origin.clone().slice(0, 0..first_value).then(by_head(origin.slice(0, first_value..channels), 0, value_size))
        };
        let stored = |model: &Builder<'_>, name, shape: &[usize]| model.origin(&format!("linear_attn.{name}"), shape);
        let matrix = |model: &mut Builder<'_>, name: &str, shape: [usize; 2], origin| {
            model.declare(&format!("{name}.weight"), &shape, Need::Required, [origin]).is_adapted = true;
            model.scale(name, 1);
        };

        if self.is_tiled {
            let rows = |name, rows| stored(model, name, &[rows, width]);
            for (name, count, origin) in [
                ("attn_qkv", channels, by_channel(rows("in_proj_qkv.weight", channels))),
                ("attn_gate", inner, by_head(rows("in_proj_z.weight", inner), 0, value_size)),
                ("ssm_beta", heads, by_head(rows("in_proj_b.weight", heads), 0, 1)),
                ("ssm_alpha", heads, by_head(rows("in_proj_a.weight", heads), 0, 1)),
            ] {
                matrix(model, name, [count, width], origin);
            }
            model.joint("attn_qkv_gate", 1, &[("attn_qkv", channels), ("attn_gate", inner)]);
            model.joint("ssm_beta_alpha", 1, &[("ssm_beta", heads), ("ssm_alpha", heads)]);
        } else {
            // Qwen3-Next stores the rows of each key head together: its query, its key, its values and their gates.
            let (values, all) = (ratio * value_size, stored(model, "in_proj_qkvz.weight", &[channels + inner, width]));
            if self.has_separate_inputs {
                matrix(model, "ssm_in", [channels + inner, width], all);
                let parts = [("ssm_q", key_size), ("ssm_k", key_size), ("ssm_v", values), ("attn_gate", values)];
                model.joint("ssm_in", key_heads, &parts);
            } else {
                // llama.cpp too prefers the later layout, if a file has both.
                ["weight", "scale", "input_scale"].into_iter().for_each(|it| model.pass_over(&format!("ssm_in.{it}")));
                let all = all.split(0, &[key_heads, 2 * (key_size + values)]);
                let part = |start: usize, len: usize| all.clone().slice(1, start..start + len);
                let inputs = part(0, key_size).then(part(key_size, key_size)).then(part(2 * key_size, values));
                matrix(model, "attn_qkv", [channels, width], inputs);
                matrix(model, "attn_gate", [inner, width], part(2 * key_size + values, values));
            }
            let both = stored(model, "in_proj_ba.weight", &[2 * heads, width]);
            matrix(model, "ssm_ba", [2 * heads, width], both);
            model.joint("ssm_ba", key_heads, &[("ssm_beta", ratio), ("ssm_alpha", ratio)]);
        }
        for (name, shape, origin) in [
            (
                "ssm_conv1d.weight",
                &[channels, taps][..],
                by_channel(stored(model, "conv1d.weight", &[channels, 1, taps])),
            ),
            ("ssm_dt.bias", &[heads], by_head(stored(model, "dt_bias", &[heads]), 0, 1)),
            ("ssm_a", &[heads], by_head(stored(model, "A_log", &[heads]), 0, 1).changed(Change::NegatedExp)),
            ("ssm_norm.weight", &[value_size], stored(model, "norm.weight", &[value_size])),
        ] {
            model.declare(name, shape, Need::Required, [origin]);
        }
        let output = by_head(stored(model, "out_proj.weight", &[width, inner]), 1, value_size);
        matrix(model, "ssm_out", [width, inner], output);
        Block::DeltaNet(self)
    }
}

impl Declare for ShortConvolution {
    fn declare(self, model: &mut Builder<'_>) -> Block {
        let width = model.model.width;
        model.linear("shortconv.in_proj", "conv.in_proj", [3 * width, width]);
        model.joint("shortconv.in_proj", 1, &["shortconv.b", "shortconv.c", "shortconv.x"].map(|part| (part, width)));
        let taps = model.origin("conv.conv.weight", &[width, 1, self.taps]);
        model.declare("shortconv.conv.weight", &[width, self.taps], Need::Required, [taps]);
        model.plain("shortconv.conv.bias", "conv.conv.bias", &[width], Need::Optional);
        model.linear("shortconv.out_proj", "conv.out_proj", [width, width]);
        Block::ShortConvolution(self)
    }
}

impl Declare for Mamba {
    fn declare(self, model: &mut Builder<'_>) -> Block {
        let (Self { groups, taps, source, .. }, width) = (self, model.model.width);
        let (heads, inner, channels) = (groups * self.ratio, self.inner(), self.channels());
        model.linear("ssm_in", &format!("{source}.in_proj"), [inner + channels + heads, width]);
        model.joint("ssm_in", 1, &[("ssm_gate", inner), ("ssm_xbc", channels), ("ssm_step", heads)]);
        let stored = |name, shape: &[usize]| model.origin(&format!("{source}.{name}"), shape);
        for (name, shape, origin) in [
            ("ssm_conv1d.weight", &[channels, taps][..], stored("conv1d.weight", &[channels, 1, taps])),
            ("ssm_dt.bias", &[heads], stored("dt_bias", &[heads])),
            ("ssm_a", &[heads, 1], stored("A_log", &[heads]).changed(Change::NegatedExp)),
            ("ssm_d", &[heads, 1], stored("D", &[heads])),
            ("ssm_norm.weight", &[groups, inner / groups], stored("norm.weight", &[inner])),
        ] {
            model.declare(name, shape, Need::Required, [origin]);
        }
        model.plain("ssm_conv1d.bias", &format!("{source}.conv1d.bias"), &[channels], Need::Optional);
        model.linear("ssm_out", &format!("{source}.out_proj"), [width, inner]);
        Block::Mamba(self)
    }
}
