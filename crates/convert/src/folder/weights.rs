//! Gives each tensor its GGUF name and layout, and checks it against the configuration.

use super::config::{Config, Experts};
use super::layout::{Interleaved, Stacked};
use super::shards::Stored;
use crate::Weight;
use std::collections::BTreeMap;
use tensorite_base::{DType, Error, Result, Source, TensorType};

const EMBEDDING: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// Old checkpoints hold rope's tables, which follow from the configuration.
const ROPE_TABLES: &str = "rotary_emb.";

/// Fails if a tensor is missing, has another shape than the configuration implies, or would be left behind.
pub(super) fn gather(config: &Config, mut stored: BTreeMap<String, Stored>) -> Result<Vec<Weight<'static>>> {
    if config.tied == Some(true) {
        tie(&mut stored)?;
    }
    let mut gatherer = Gatherer { config, stored, weights: Vec::new() };
    let (width, vocabulary) = (config.width as usize, config.vocabulary as usize);
    gatherer.add(EMBEDDING, "token_embd.weight", &[vocabulary, width], false)?;
    (0..config.layers).try_for_each(|layer| gatherer.layer(&format!("layers.{layer}"), &format!("blk.{layer}")))?;
    gatherer.add("norm.weight", "output_norm.weight", &[width], false)?;
    if config.tied == Some(false) || gatherer.stored.contains_key(HEAD) {
        gatherer.add(HEAD, "output.weight", &[vocabulary, width], false)?;
    }
    match gatherer.stored.keys().find(|name| !name.contains(ROPE_TABLES)) {
        Some(name) => Err(Error::unsupported(format!("the tensor {name:?} has no place in config.json's model"))),
        None => Ok(gatherer.weights),
    }
}

/// As in Transformers, either tensor serves as both, and a head that differs from the embedding stays.
fn tie(stored: &mut BTreeMap<String, Stored>) -> Result<()> {
    let Some(head) = stored.remove(HEAD) else { return Ok(()) };
    match stored.get(EMBEDDING) {
        None => stored.insert(EMBEDDING.into(), head),
        Some(embedding) if embedding.equals(&head)? => None,
        Some(_) => stored.insert(HEAD.into(), head),
    };
    Ok(())
}

struct Gatherer<'a> {
    config: &'a Config,
    /// Those not taken yet.
    stored: BTreeMap<String, Stored>,
    weights: Vec<Weight<'static>>,
}

impl Gatherer<'_> {
    fn layer(&mut self, from: &str, to: &str) -> Result<()> {
        let Config { family, experts, unbiased: [qkv, output, feed_forward], .. } = self.config;
        let [width, hidden, head] =
            [self.config.width, self.config.feed_forward, self.config.head_size].map(|n| n as usize);
        let [queries, keys] =
            [self.config.heads, self.config.kv_heads].map(|heads| head.saturating_mul(heads as usize));

        let mut norms = vec![("input_layernorm", "attn_norm", width), ("post_attention_layernorm", "ffn_norm", width)];
        if family.head_norm {
            norms.extend([("self_attn.q_norm", "attn_q_norm", head), ("self_attn.k_norm", "attn_k_norm", head)]);
        }
        for (old, new, len) in norms {
            self.add(&format!("{from}.{old}.weight"), &format!("{to}.{new}.weight"), &[len], false)?;
        }

        let mut matrices = vec![
            ("self_attn.q_proj", "attn_q", [queries, width], qkv),
            ("self_attn.k_proj", "attn_k", [keys, width], qkv),
            ("self_attn.v_proj", "attn_v", [keys, width], qkv),
            ("self_attn.o_proj", "attn_output", [width, queries], output),
        ];
        match experts {
            Some(experts) => matrices.push(("mlp.gate", "ffn_gate_inp", [experts.count as usize, width], feed_forward)),
            None => matrices.extend([
                ("mlp.gate_proj", "ffn_gate", [hidden, width], feed_forward),
                ("mlp.up_proj", "ffn_up", [hidden, width], feed_forward),
                ("mlp.down_proj", "ffn_down", [width, hidden], feed_forward),
            ]),
        }
        for (old, new, shape, unbiased) in matrices {
            let interleave = family.interleaved && matches!(new, "attn_q" | "attn_k");
            self.add(&format!("{from}.{old}.weight"), &format!("{to}.{new}.weight"), &shape, interleave)?;
            let bias = format!("{from}.{old}.bias");
            match unbiased {
                // Transformers makes a missing one zero.
                _ if !self.stored.contains_key(&bias) => {}
                None => self.add(&bias, &format!("{to}.{new}.bias"), &shape[..1], interleave)?,
                Some(_) if self.take(&bias, &shape[..1])?.0.is_zero()? => {}
                Some(reason) => {
                    return Err(Error::unsupported(format!(
                        "there is a tensor {bias}, and {reason}: Transformers would drop it and llama.cpp would not"
                    )));
                }
            }
        }
        experts.as_ref().map_or(Ok(()), |experts| self.experts(&format!("{from}.mlp.experts"), to, experts))
    }

    fn experts(&mut self, from: &str, to: &str, experts: &Experts) -> Result<()> {
        let [count, hidden, width] = [experts.count, experts.width, self.config.width].map(|n| n as usize);
        let name = |part| format!("{to}.ffn_{part}_exps.weight");

        // Transformers 5 may save the experts already stacked, each one's gate followed by its up.
        let fused = format!("{from}.gate_up_proj");
        if self.stored.contains_key(&fused) {
            let (stored, dtype) = self.take(&fused, &[count, 2 * hidden, width])?;
            let part_bytes = dtype.row_bytes(hidden * width)?;
            for (half, part) in ["gate", "up"].into_iter().enumerate() {
                let parts = (0..count).map(|expert| stored.skip((2 * expert + half) * part_bytes)).collect();
                self.push(&name(part), dtype, &[count, hidden, width], Stacked { parts, part_bytes })?;
            }
            return self.add(&format!("{from}.down_proj"), &name("down"), &[count, width, hidden], false);
        }

        for (part, [rows, columns]) in [("gate", [hidden, width]), ("up", [hidden, width]), ("down", [width, hidden])] {
            let each =
                (0..count).map(|expert| self.take(&format!("{from}.{expert}.{part}_proj.weight"), &[rows, columns]));
            let (parts, dtypes): (Vec<_>, Vec<_>) = each.collect::<Result<_>>()?;
            if dtypes.iter().any(|&dtype| dtype != dtypes[0]) {
                return Err(Error::unsupported(format!("the tensors {from}.*.{part}_proj.weight differ in type")));
            }
            let stacked = Stacked { parts, part_bytes: dtypes[0].row_bytes(rows * columns)? };
            self.push(&name(part), dtypes[0], &[count, rows, columns], stacked)?;
        }
        Ok(())
    }

    fn add(&mut self, from: &str, to: &str, shape: &[usize], interleave: bool) -> Result<()> {
        let (stored, dtype) = self.take(from, shape)?;
        if interleave {
            let (row_bytes, head_size) =
                (dtype.row_bytes(shape[1..].iter().product())?, self.config.head_size as usize);
            return self.push(to, dtype, shape, Interleaved { stored, row_bytes, head_size });
        }
        self.push(to, dtype, shape, stored)
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<(Stored, DType)> {
        take(&mut self.stored, name, shape)
    }

    fn push(&mut self, name: &str, dtype: DType, shape: &[usize], source: impl Source + 'static) -> Result<()> {
        let ty = TensorType::new(dtype, shape)?;
        self.weights.push(Weight { name: name.to_owned(), ty, plain: DType::F32, source: Box::new(source) });
        Ok(())
    }
}

/// Removes a tensor that must be there, and of this shape.
pub(super) fn take(all: &mut BTreeMap<String, Stored>, name: &str, shape: &[usize]) -> Result<(Stored, DType)> {
    let stored = all.remove(name).ok_or_else(|| Error::malformed(format!("the tensor {name} is missing")))?;
    let dtype = stored.dtype().map_err(|error| error.context(format_args!("the tensor {name}")))?;
    if stored.shape != shape {
        let found = &stored.shape;
        return Err(Error::malformed(format!("the tensor {name} is {found:?}, and config.json implies {shape:?}")));
    }
    Ok((stored, dtype))
}
