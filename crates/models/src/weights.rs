//! Which tensors a model has.

use crate::config::{Config, Family};
use crate::{rope, stored::Stored};
use std::collections::HashSet;
use tensorite::{Error, Result, gguf::Gguf};

pub(crate) const EMBEDDING: &str = "token_embd";
pub(crate) const OUTPUT: &str = "output";
/// A layer's queries, keys and values as one module.
pub(crate) const JOINED: &str = "attn_qkv";

/// The tensors of a file, each checked against the metadata.
pub(crate) struct Inventory<'a> {
    gguf: &'a Gguf,
    found: Vec<Stored<'a>>,
    /// The names in the file that are accounted for.
    used: HashSet<&'a str>,
}

impl<'a> Inventory<'a> {
    pub(crate) fn new(gguf: &'a Gguf) -> Self {
        Self { gguf, found: Vec::new(), used: [rope::FACTORS].into() }
    }

    /// A decoder's tensors. Fails if one is missing, has the wrong shape, or has no part in the model.
    pub(crate) fn take(gguf: &'a Gguf, family: &Family, config: &Config) -> Result<Self> {
        let &Config { vocabulary, width, feed_forward, heads, key_size, value_size, .. } = config;
        let mut all = Self::new(gguf);
        all.weight(EMBEDDING, &[vocabulary, width])?;
        all.weight("output_norm", &[width])?;
        if all.optional(&format!("{OUTPUT}.weight"), &[vocabulary, width])? {
            all.scales(OUTPUT, 1)?;
        }
        all.optional(&format!("{OUTPUT}.bias"), &[vocabulary])?;
        for layer in 0..config.layers {
            let name = |part| format!("blk.{layer}.{part}");
            all.weight(&name("attn_norm"), &[width])?;
            all.projections(layer, config)?;
            all.scaled(&name("attn_output"), width, heads.saturating_mul(value_size))?;
            if family.head_norm {
                all.weight(&name("attn_q_norm"), &[key_size])?;
                all.weight(&name("attn_k_norm"), &[key_size])?;
            }
            all.weight(&name("ffn_norm"), &[width])?;
            if let Some(experts) = config.experts {
                all.weight(&name("ffn_gate_inp"), &[experts.count, width])?;
            }
            for (part, [outputs, inputs]) in [
                ("ffn_gate", [feed_forward, width]),
                ("ffn_up", [feed_forward, width]),
                ("ffn_down", [width, feed_forward]),
            ] {
                match config.experts {
                    Some(experts) => all.experts(&name(part), [experts.count, outputs, inputs])?,
                    None => all.scaled(&name(part), outputs, inputs)?,
                }
            }
        }
        all.refuse_strays(config.architecture, config.layers)?;
        Ok(all)
    }

    /// A layer's queries, keys and values. If the file joins them, they are loaded apart all the same.
    fn projections(&mut self, layer: usize, config: &Config) -> Result<()> {
        let parts = config.projections().map(|(part, rows)| (format!("blk.{layer}.attn_{part}"), rows));
        let (joined, total) = (format!("blk.{layer}.{JOINED}"), parts[2].1.end);
        let Some(matrix) = self.checked(&format!("{joined}.weight"), &[total, config.width])? else {
            return parts.iter().try_for_each(|(module, rows)| self.scaled(module, rows.len(), config.width));
        };
        let bias = self.checked(&format!("{joined}.bias"), &[total])?;
        let scale = self.scale(&joined, 1)?;
        for (module, rows) in parts {
            self.found.push(matrix.rows(format!("{module}.weight"), rows.clone())?);
            match &bias {
                Some(bias) => self.found.push(bias.rows(format!("{module}.bias"), rows)?),
                None => drop(self.optional(&format!("{module}.bias"), &[rows.len()])?),
            }
            self.found.extend(scale.as_ref().map(|scale| scale.rows(format!("{module}.scale"), 0..1)).transpose()?);
        }
        Ok(())
    }

    /// A stack of matrices. Mixtral's first files have a tensor for each.
    fn experts(&mut self, module: &str, shape: [usize; 3]) -> Result<()> {
        let (stack, name) = (format!("{module}_exps"), |expert| format!("{module}.{expert}.weight"));
        if self.gguf.tensor(&name(0)).is_some() {
            let each = (0..shape[0]).map(|expert| self.required(&name(expert), &shape[1..]));
            let each = each.collect::<Result<Vec<_>>>()?;
            self.found.push(Stored::stack(format!("{stack}.weight"), each)?);
        } else {
            self.weight(&stack, &shape)?;
        }
        self.scales(&stack, shape[0])
    }

    fn scaled(&mut self, module: &str, outputs: usize, inputs: usize) -> Result<()> {
        self.linear(module, outputs, inputs)?;
        self.scales(module, 1)
    }

    fn scales(&mut self, module: &str, count: usize) -> Result<()> {
        self.scale(module, count).map(|scale| self.found.extend(scale))
    }

    /// The factor that NVFP4 files have for each of a module's matrices. That of its input serves only kernels that
    /// round activations to four bits.
    fn scale(&mut self, module: &str, count: usize) -> Result<Option<Stored<'a>>> {
        self.checked(&format!("{module}.input_scale"), &[count])?;
        self.checked(&format!("{module}.scale"), &[count])
    }

    pub(crate) fn linear(&mut self, module: &str, outputs: usize, inputs: usize) -> Result<()> {
        self.weight(module, &[outputs, inputs])?;
        self.optional(&format!("{module}.bias"), &[outputs]).map(drop)
    }

    pub(crate) fn weight(&mut self, module: &str, shape: &[usize]) -> Result<()> {
        self.required(&format!("{module}.weight"), shape).map(|weight| self.found.push(weight))
    }

    pub(crate) fn optional(&mut self, name: &str, shape: &[usize]) -> Result<bool> {
        Ok(self.checked(name, shape)?.map(|tensor| self.found.push(tensor)).is_some())
    }

    fn required(&mut self, name: &str, shape: &[usize]) -> Result<Stored<'a>> {
        self.checked(name, shape)?.ok_or_else(|| Error::malformed(format!("the tensor {name} is missing")))
    }

    fn checked(&mut self, name: &str, shape: &[usize]) -> Result<Option<Stored<'a>>> {
        let Some(tensor) = self.gguf.tensor(name) else { return Ok(None) };
        let ty = tensor.ty()?;
        let fault = |problem: String| Err(Error::malformed(format!("the tensor {name} is {ty}, {problem}")));
        if ty.shape[..] != *shape {
            return fault(format!("and the metadata implies {shape:?}"));
        }
        if !(ty.dtype.is_float() || ty.dtype.is_quantized() && shape.len() > 1) {
            return fault("and must be of a float type, or a quantized one if it is a matrix".into());
        }
        self.used.insert(tensor.name());
        Stored::whole(tensor).map(Some)
    }

    /// A tensor that nothing reads means a variant of the family, which would run and give wrong answers.
    pub(crate) fn refuse_strays(&self, architecture: &str, layers: usize) -> Result<()> {
        self.gguf.tensors().find(|tensor| !self.used.contains(tensor.name())).map_or(Ok(()), |stray| {
            let name = stray.name();
            Err(Error::unsupported(format!(
                "the tensor {name} has no part in a {architecture} model of {layers} layers"
            )))
        })
    }

    pub(crate) fn tensors(&self) -> &[Stored<'a>] {
        &self.found
    }
}
