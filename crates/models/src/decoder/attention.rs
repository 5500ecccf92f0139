//! Grouped-query and latent attention, up to the output matrix. Each adds the tokens to its cache on the way.

use super::{Past, Scope};
use crate::cache::{self, hadamard};
use crate::layout::factors_on;
use tensorite::{DType, Result, Value};
use tensorite_families::blocks::{Attention, HeadNorm, Latent};

/// Transformers gives the norms on latents this, whatever the model's other norms have.
const LATENT_EPS: f32 = 1e-6;

/// What the op needs of either block.
#[derive(Clone, Copy, Default)]
struct Scores<'g> {
    scale: f32,
    cap: Option<f32>,
    has_window: bool,
    cache_of: Option<usize>,
    /// `[tokens, slots]`, to be added in place of the usual mask.
    sparse: Option<Value<'g>>,
}

impl<'g> Scope<'_, 'g> {
    /// `[t, width]` to `[t, heads · value_size]`.
    pub(super) fn attention(&self, x: Value<'g>, block: &Attention) -> Result<Value<'g>> {
        let &Attention { heads, kv_heads, key_size, value_size, cap, has_window, cache_of, .. } = block;
        let tokens = x.shape()[0];
        let rotated = |y: Value<'g>, norm, heads| {
            let y = if block.head_norm == Some(HeadNorm::Together) { self.norm(y, norm)? } else { y };
            let y = y.reshape(&[tokens, heads, key_size])?;
            self.rope(if block.head_norm == Some(HeadNorm::Each) { self.norm(y, norm)? } else { y }, block.rope)
        };
        let queries = self.linear(x, if block.has_gate { "attn_q_heads" } else { "attn_q" })?;
        let mut queries = rotated(queries, "attn_q_norm", heads)?;
        if let Some((strength, period)) = block.growth {
            // Adding a half keeps a multiple of the period from rounding below it.
            let periods =
                self.decoder.positions.cast(DType::F32)?.affine(1.0 / period as f32, 0.5 / period as f32)?.floor()?;
            queries = queries.mul(periods.log1p()?.affine(strength, 1.0)?.reshape(&[tokens, 1, 1])?)?;
        }
        let keys_and_values = || {
            let plain = self.linear(x, "attn_k")?;
            let keys = rotated(plain, "attn_k_norm", kv_heads)?;
            let values = if block.values_are_keys { plain } else { self.linear(x, "attn_v")? };
            let values = values.reshape(&[tokens, kv_heads, value_size])?;
            let values = if block.has_value_norm { values.rms_norm(self.decoder.model.norm_eps)? } else { values };
            Ok(vec![vec![keys], vec![values]])
        };
        let scale = block.scale.unwrap_or((key_size as f32).sqrt().recip());
        let sparse = block.indexer.map_or(Ok(None), |indexer| self.sparse_mask(x, &indexer, block.rope))?;
        let attended =
            self.attend(queries, keys_and_values, value_size, Scores { scale, cap, has_window, cache_of, sparse })?;
        let attended = attended.reshape(&[tokens, heads * value_size])?;
        if block.has_gate { self.linear(x, "attn_q_gate")?.sigmoid()?.mul(attended) } else { Ok(attended) }
    }

    /// Likewise. Queries go into the latent's space, and the results come back from it, so it is all that is cached.
    pub(super) fn latent_attention(&self, x: Value<'g>, block: &Latent) -> Result<Value<'g>> {
        let (&Latent { heads, rank, scale, rope, .. }, tokens) = (block, x.shape()[0]);
        let latent =
            |module, norm| self.linear(x, module)?.rms_norm(LATENT_EPS)?.mul(self.decoder.gain(&self.named(norm))?);
        let apart = |y: Value<'g>, heads| y.reshape(&[tokens, heads, y.shape().row_len() / heads]);
        let by_head = |y: Value<'g>, module| self.linear(y.transpose(0, 1)?, module)?.transpose(0, 1);

        let source = if block.query_rank.is_some() { latent("attn_q_a", "attn_q_a_norm")? } else { x };
        let turning = self.rope(apart(self.linear(x, "attn_k_rope")?, 1)?, rope)?;
        let keys = vec![apart(latent("attn_kv_latent", "attn_kv_a_norm")?, 1)?, turning];
        let plain = apart(self.linear(source, "attn_q_plain")?, heads)?;
        let turning = self.rope(apart(self.linear(source, "attn_q_rope")?, heads)?, rope)?;
        let queries = by_head(plain, "attn_k_b")?.concat(2, &[turning])?;
        let attended = self.attend(queries, || Ok(vec![keys]), rank, Scores { scale, ..Scores::default() })?;
        by_head(attended, "attn_v_b")?.reshape(&[tokens, heads * block.value_size])
    }

    pub(super) fn rope(&self, x: Value<'g>, rotation: Option<usize>) -> Result<Value<'g>> {
        self.rope_at(x, rotation, self.decoder.positions)
    }

    pub(super) fn rope_at(&self, x: Value<'g>, rotation: Option<usize>, positions: Value<'g>) -> Result<Value<'g>> {
        let (Some(index), decoder) = (rotation, self.decoder) else { return Ok(x) };
        let is_long = match decoder.past {
            Past::Cache(_, shape) => shape.is_long,
            Past::Batch { is_long, .. } => is_long,
        };
        let factors = decoder.modules.named(&factors_on((index, is_long), decoder.layout.device_of(self.layer)));
        x.rope(decoder.model.rotations[index].rope, positions, factors)
    }

    /// `own` gives the batch's keys, and then its values unless they are the first `value_size` of each key. Either
    /// may be in pieces.
    fn attend(
        &self,
        queries: Value<'g>,
        own: impl FnOnce() -> Result<Vec<Vec<Value<'g>>>>,
        value_size: usize,
        Scores { scale, cap, has_window, cache_of, sparse }: Scores<'g>,
    ) -> Result<Value<'g>> {
        let decoder = self.decoder;
        let reach = if has_window { decoder.masks.windowed } else { decoder.masks.full };
        let matrix = match decoder.past {
            Past::Cache(capacity, _) => hadamard::matrix(decoder.model, self.layer, capacity),
            Past::Batch { .. } => None,
        };
        let matrix = matrix.map(|(name, size)| decoder.graph.input(&name, DType::F16, &[size, size])).transpose()?;
        let spread = |y: Value<'g>| {
            let Some(matrix) = matrix else { return Ok(y) };
            let (shape, size) = (y.shape(), matrix.shape()[0]);
            y.reshape(&[shape.elements() / size, size])?.linear(matrix)?.reshape(&shape)
        };

        let joined = |pieces: &[Value<'g>]| pieces[0].concat(2, &pieces[1..]);
        let queries = spread(queries)?;
        if cache_of.is_none() {
            let all: Vec<_> = match decoder.past {
                // Rounded as a cache rounds them, which is also what the GPUs' fast kernels take.
                Past::Batch { .. } => {
                    own()?.iter().map(|pieces| joined(pieces)?.cast(DType::F16)).collect::<Result<_>>()?
                }
                Past::Cache(capacity, _) => {
                    let tensors = cache::tensors(decoder.model, self.layer, capacity)?;
                    let stored = tensors.iter().zip(own()?).map(|((name, ty), pieces)| {
                        let by_slot = decoder.graph.state(name, ty.dtype, &ty.shape)?.permute(&[1, 0, 2])?;

                        let pieces = if matrix.is_some() { vec![spread(joined(&pieces)?)?] } else { pieces };
                        by_slot.set_joined_rows(&pieces, reach.slots)?;
                        by_slot.read()
                    });
                    stored.collect::<Result<_>>()?
                }
            };
            let values = all.get(1).map_or_else(|| all[0].slice(2, ..value_size), |&values| Ok(values))?;
            decoder.attended.borrow_mut().insert(self.layer, [all[0], values]);
        }
        let [keys, values] = decoder.attended.borrow()[&cache_of.unwrap_or(self.layer)];
        let by_head =
            |all: Value<'g>| all.unsqueeze(1)?.broadcast(&[&queries.shape()[..2], &all.shape()[1..]].concat());
        let (mut op, sinks) = (tensorite::Attention::new(scale, reach.mask), self.parameter("attn_sinks.weight"));
        op.soft_cap = cap.unwrap_or(0.0);
        spread(reach.attend(op, [queries, keys, values], sinks, sparse.map(by_head).transpose()?)?)
    }
}
