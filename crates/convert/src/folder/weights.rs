//! Fills the tensors that a family declares from a folder's, and checks those against the configuration.

use super::layout::{Floats, Mxfp4, Stacked, Viewed, changed};
use super::shards::Stored;
use crate::Weight;
use std::collections::{BTreeMap, BTreeSet};
use tensorite_base::{DType, Error, Result, Source, TensorType};
use tensorite_families::{Architecture, Change, EMBEDDING, Folder, Need, Origin, Storage, View};

const HEAD: &str = "lm_head.weight";

/// Old checkpoints hold rope's tables and GPT-2's masks, which follow from the configuration.
const BUFFERS: [&str; 3] = ["rotary_emb.", ".attn.bias", ".attn.masked_bias"];

/// How the names of the parts that take images and sound begin.
const TOWERS: [&str; 7] = [
    "vision_tower.",
    "vision_embedder.",
    "visual.",
    "multi_modal_projector.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
];

/// The order of a layer's tensors, before any others. A checkpoint knows its model by a digest of the converted file's
/// tensors, so a run could not resume if this changed.
const ORDER: &str = "attn_norm ffn_norm attn_q_norm attn_k_norm attn_q attn_k attn_v attn_output \
    ffn_gate_inp ffn_gate ffn_up ffn_down ffn_gate_exps ffn_up_exps ffn_down_exps";

/// Takes off the names of the modules that wrap a text model.
pub(super) fn unwrapped(stored: BTreeMap<String, Stored>) -> BTreeMap<String, Stored> {
    let wrappers = ["language_model.", "model.", "backbone.", "transformer."];
    let inner =
        |name: &str| wrappers.iter().fold(name, |name, wrapper| name.strip_prefix(wrapper).unwrap_or(name)).to_owned();
    stored.into_iter().map(|(name, stored)| (inner(&name), stored)).collect()
}

/// Moves the tensors that GGUF has as keys into those.
pub(super) fn take_buffers(folder: &mut Folder<'_>, stored: &BTreeMap<String, Stored>) -> Result<()> {
    for (key, name) in &folder.buffers {
        let Some(buffer) = stored.get(name) else { continue };
        let counts = buffer.counts(folder.keys.require::<&[u64]>(key)?.len());
        folder.keys.insert(*key, counts.map_err(|error| error.context(format_args!("the tensor {name}")))?);
    }
    Ok(())
}

/// Fails if a tensor is missing, has another shape than the configuration implies, or would be left behind.
pub(super) fn gather(
    folder: &Folder<'_>,
    model: &Architecture,
    stored: &BTreeMap<String, Stored>,
    needs_head: bool,
) -> Result<Vec<Weight<'static>>> {
    let mut stored = stored.clone();
    if folder.json.optional("tie_word_embeddings")? == Some(true) {
        tie(&mut stored, model)?;
    }
    let used = folder.buffers.iter().map(|(_, name)| name.clone()).collect();
    let (mut gatherer, mut weights) = (Gatherer { stored, used }, Vec::new());
    for tensor in &model.tensors {
        let is_there = |origin: &&Origin| gatherer.stored.contains_key(&first_name(origin));
        let is_head = |origin: &&Origin| origin.name == HEAD && needs_head;
        let needed = tensor.origins.first().filter(|origin| tensor.need == Need::Required || is_head(origin));
        let Some(origin) = tensor.origins.iter().find(is_there).or(needed) else { continue };
        let (dtype, source) =
            gatherer.read(origin, tensor.shape.iter().fold(1, |all, &len| len.saturating_mul(all)))?;
        match folder.denies(&origin.name).filter(|_| tensor.need == Need::Optional) {
            _ if tensor.need == Need::Unused => {}
            None => weights.push(weight(&tensor.name, dtype, &tensor.shape, source)?),
            Some(_) if gatherer.stored[&origin.name].is_zero()? => {}
            Some(reason) => {
                return Err(Error::unsupported(format!(
                    "there is a tensor {}, and {reason}: Transformers would drop it and llama.cpp would not",
                    origin.name
                )));
            }
        }
    }
    order_layers(&mut weights);
    for (name, factors) in &folder.tables {
        weights.push(weight(name, DType::F32, &[factors.len()], Box::new(Floats::new(factors.clone())))?);
    }

    let is_tower = |name: &str| folder.has_towers && TOWERS.iter().any(|tower| name.starts_with(tower));
    if gatherer.stored.keys().any(|name| is_tower(name)) {
        tracing::warn!("this model also takes images or sound; only its text model is used");
    }
    let is_stray = |name: &&String| {
        !gatherer.used.contains(*name) && !BUFFERS.iter().any(|part| name.contains(part)) && !is_tower(name)
    };
    match gatherer.stored.keys().find(is_stray) {
        Some(name) => Err(Error::unsupported(format!("the tensor {name:?} has no place in config.json's model"))),
        None => Ok(weights),
    }
}

fn order_layers(weights: &mut [Weight<'_>]) {
    fn layer_and_module<'a>(weight: &'a Weight<'_>) -> Option<(&'a str, &'a str)> {
        let mut parts = weight.name.strip_prefix("blk.")?.split('.');
        parts.next().zip(parts.next())
    }
    let are_together = |a: &Weight<'_>, b: &Weight<'_>| {
        layer_and_module(a).zip(layer_and_module(b)).is_some_and(|((a, _), (b, _))| a == b)
    };
    for layer in weights.chunk_by_mut(are_together) {
        layer.sort_by_cached_key(|weight| {
            let module = layer_and_module(weight).map(|(_, module)| module);
            ORDER.split(' ').take_while(|&earlier| Some(earlier) != module).count()
        });
    }
}

fn weight(name: &str, dtype: DType, shape: &[usize], source: Box<dyn Source + Send>) -> Result<Weight<'static>> {
    Ok(Weight { name: name.to_owned(), ty: TensorType::new(dtype, shape)?, plain: DType::F32, source })
}

/// The name of a tensor that shows whether a folder has this origin.
fn first_name(origin: &Origin) -> String {
    match origin.storage {
        Storage::Floats => origin.name.clone(),
        Storage::Numbered(_) | Storage::Shards => origin.name.replace("{}", "0"),
        Storage::SideBySide([first, _]) => origin.name.replace("{}", first),
        Storage::Mxfp4 => format!("{}_blocks", origin.name),
    }
}

/// As in Transformers, either tensor serves as both, and a head that differs from the embedding stays.
fn tie(stored: &mut BTreeMap<String, Stored>, model: &Architecture) -> Result<()> {
    let Some(head) = stored.remove(HEAD) else { return Ok(()) };
    let embedding = model.tensors.iter().find(|tensor| tensor.name == format!("{EMBEDDING}.weight"));
    let name = &embedding.expect("every model has it").origins[0].name;
    match stored.get(name) {
        None => stored.insert(name.clone(), head),
        Some(embedding) if embedding.equals(&head)? => None,
        Some(_) => stored.insert(HEAD.into(), head),
    };
    Ok(())
}

struct Gatherer {
    stored: BTreeMap<String, Stored>,
    /// The names of those that have a place.
    used: BTreeSet<String>,
}

impl Gatherer {
    /// The type and the bytes of a tensor of `len` values.
    fn read(&mut self, origin: &Origin, len: usize) -> Result<(DType, Box<dyn Source + Send>)> {
        let Origin { name, shape, views, .. } = origin;
        match origin.storage {
            Storage::Floats => {
                let (stored, dtype) = self.floats(name, shape)?;
                let viewed = Viewed::new(stored, dtype.block_bytes(), views);
                Ok(match origin.change {
                    Change::Same => (dtype, Box::new(viewed)),
                    change => (DType::F32, Box::new(changed(&viewed, dtype, len, change)?)),
                })
            }
            Storage::Numbered(count) => {
                let (dtype, all) = self.stack(name, (0..count).map(|number| (number.to_string(), shape.clone())))?;
                Ok((dtype, Box::new(all)))
            }
            Storage::Shards => {
                let (dtype, all) = self.stack(name, self.shards(name, shape)?)?;
                Ok((dtype, Box::new(all)))
            }
            Storage::SideBySide(words) => {
                let (dtype, both) = self.stack(name, words.map(|word| (word.into(), shape.clone())))?;
                let by_row = View { offset: 0, axes: vec![(shape[0], shape[1]), (2, len / 2), (shape[1], 1)] };
                Ok((dtype, Box::new(Viewed::new(both, dtype.block_bytes(), &[by_row]))))
            }
            Storage::Mxfp4 => {
                let codes = self.bytes(&format!("{name}_blocks"), &[shape, &[Mxfp4::CODE_BYTES][..]].concat())?;
                let scales = Viewed::new(self.bytes(&format!("{name}_scales"), shape)?, 1, views);
                Ok((DType::MXFP4, Box::new(Mxfp4 { scales, codes: Viewed::new(codes, Mxfp4::CODE_BYTES, views) })))
            }
        }
    }

    /// Tensors of one type, each by what stands for the `{}` in its name and by its shape. There is at least one.
    fn stack(&mut self, name: &str, each: impl IntoIterator<Item = (String, Vec<usize>)>) -> Result<(DType, Stacked)> {
        let each = each.into_iter().map(|(word, shape)| self.floats(&name.replace("{}", &word), &shape));
        let (parts, dtypes): (Vec<_>, Vec<_>) = each.collect::<Result<_>>()?;
        if dtypes.iter().any(|&dtype| dtype != dtypes[0]) {
            return Err(Error::unsupported(format!("the tensors {} differ in type", name.replace("{}", "*"))));
        }
        Ok((dtypes[0], Stacked::new(parts)))
    }

    /// The numbers and shapes of a table's shards. Together they have at least the rows of `shape`.
    fn shards(&self, name: &str, shape: &[usize]) -> Result<Vec<(String, Vec<usize>)>> {
        let numbers = (0..if name.contains("{}") { usize::MAX } else { 1 }).map(|number| number.to_string());
        let shards = Vec::from_iter(numbers.map_while(|number| {
            let rows = *self.stored.get(&name.replace("{}", &number))?.shape.first()?;
            Some((number, vec![rows, shape[1]]))
        }));
        let rows = shards.iter().fold(0, |all, (_, shape)| shape[0].saturating_add(all));
        if rows < shape[0] {
            let (name, next) = (name.replace("{}", "*"), shards.len());
            let problem =
                format!("{name} has {rows} rows in its first {next} shards, and the model needs {}", shape[0]);
            return Err(Error::malformed(problem));
        }
        Ok(shards)
    }

    /// Several of GGUF's tensors may come from one, so it stays.
    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<(Stored, DType)> {
        self.used.insert(name.into());
        floats(name, self.stored.get(name).cloned(), shape)
    }

    fn bytes(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        self.used.insert(name.into());
        let stored = shaped(name, self.stored.get(name).cloned(), shape)?;
        stored.is_bytes().then_some(stored).ok_or_else(|| Error::malformed(format!("the tensor {name} must be U8")))
    }
}

/// Removes a tensor that must be there, and of this shape.
pub(super) fn take(all: &mut BTreeMap<String, Stored>, name: &str, shape: &[usize]) -> Result<(Stored, DType)> {
    floats(name, all.remove(name), shape)
}

fn floats(name: &str, stored: Option<Stored>, shape: &[usize]) -> Result<(Stored, DType)> {
    let dtype = stored.as_ref().map(Stored::dtype).transpose();
    let dtype = dtype.map_err(|error| error.context(format_args!("the tensor {name}")))?;
    Ok((shaped(name, stored, shape)?, dtype.expect("it is there")))
}

fn shaped(name: &str, stored: Option<Stored>, shape: &[usize]) -> Result<Stored> {
    let stored = stored.ok_or_else(|| Error::malformed(format!("the tensor {name} is missing")))?;
    if stored.shape != shape {
        let found = &stored.shape;
        return Err(Error::malformed(format!("the tensor {name} is {found:?}, and config.json implies {shape:?}")));
    }
    Ok(stored)
}
