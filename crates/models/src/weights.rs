//! Which tensors a model has.

use crate::{Config, ngrams::NGramTable, stored::Stored};
use std::{collections::HashSet, sync::Arc};
use tensorite::{Error, Result, TensorType, gguf::Gguf};
use tensorite_families::{Architecture, Joint, LAYER_EMBEDDING, Need, Tensor};
pub(crate) use tensorite_families::{EMBEDDING, OUTPUT, is_table};

/// The tensors of a file, each checked against the metadata.
pub(crate) struct Inventory<'a> {
    gguf: &'a Gguf,
    found: Vec<Stored<'a>>,
    /// The names in the file that are accounted for.
    used: HashSet<&'a str>,
    /// It is not among the tensors, since no device holds it.
    pub(crate) ngrams: Option<Arc<NGramTable>>,
    /// Whether the tensors include a whole layer for multi-token prediction.
    pub(crate) has_draft: bool,
}

impl<'a> Inventory<'a> {
    pub(crate) fn new(gguf: &'a Gguf) -> Self {
        Self { gguf, found: Vec::new(), used: HashSet::new(), ngrams: None, has_draft: false }
    }

    /// A decoder's tensors. Fails if one is missing, has the wrong shape, or has no part in the model.
    pub(crate) fn take(gguf: &'a Gguf, config: &Config) -> Result<Self> {
        let (mut all, model) = (Self::new(gguf), &*config.model);
        let is_draft = |name: &&str| layer_of(name).is_some_and(|layer| model.draft_layers.contains(&layer));
        let (drafts, others): (Vec<_>, Vec<_>) = model.tensors.iter().partition(|tensor| is_draft(&&*tensor.name));
        others.into_iter().try_for_each(|tensor| all.add(model, tensor))?;
        if model.draft.is_some() {
            all.has_draft = true;
            if let Err(error) = drafts.into_iter().try_for_each(|tensor| all.add(model, tensor)) {
                tracing::warn!("the layer for multi-token prediction is not used: {error}");
                all.leave_out_draft(config);
            }
        }
        let table = format!("{LAYER_EMBEDDING}.weight");
        if let Some((ngrams, tensor)) = model.ngrams.as_ref().zip(gguf.tensor(&table)) {
            all.found.retain(|stored| stored.name != table);
            all.ngrams = Some(Arc::new(NGramTable::open(ngrams, tensor)?));
        }
        all.used.extend(gguf.tensors().map(|tensor| tensor.name()).filter(is_draft));
        // A scale is no use without its matrix.
        if gguf.tensor(&format!("{OUTPUT}.weight")).is_none() {
            all.used.remove(&*format!("{OUTPUT}.scale"));
        }
        all.refuse_strays(config.architecture, config.layers)?;
        Ok(all)
    }

    fn add(&mut self, model: &Architecture, tensor: &Tensor) -> Result<()> {
        match (self.find(model, &tensor.name, &tensor.shape)?, tensor.need) {
            (None, Need::Required) => Err(missing(&tensor.name)),
            (None, _) | (_, Need::Unused) => Ok(()),
            (Some(stored), _) => self.add_apart(model, stored),
        }
    }

    /// Keeps the layer for multi-token prediction from being loaded.
    pub(crate) fn leave_out_draft(&mut self, config: &Config) {
        self.found.retain(|stored| layer_of(&stored.name) != Some(config.layers));
        self.has_draft = false;
    }

    /// A tensor by its own name, or else as part of a joint, or as the experts that Mixtral's first files have apart.
    fn find(&mut self, model: &Architecture, name: &str, shape: &[usize]) -> Result<Option<Stored<'a>>> {
        let (own, (module, parameter)) = (self.checked(name, shape)?, name.rsplit_once('.').unwrap_or((name, "")));
        if own.is_some() {
            return Ok(own);
        }
        if let Some(stem) = name.strip_suffix("_exps.weight")
            && self.gguf.tensor(&format!("{stem}.0.weight")).is_some()
        {
            let each = (0..shape[0]).map(|expert| self.required(&format!("{stem}.{expert}.weight"), &shape[1..]));
            return Stored::stack(name.into(), each.collect::<Result<_>>()?).map(Some);
        }
        let Some((joint, index)) = model.joint_of(module) else { return Ok(None) };
        let mut shape = shape.to_vec();
        row_axis(parameter, shape.len()).into_iter().for_each(|axis| shape[axis] = joint.groups * joint.period());
        let whole = self.find(model, &format!("{}.{parameter}", joint.whole), &shape)?;
        whole.map(|whole| part(&whole, joint, index, parameter)).transpose()
    }

    /// Adds a tensor, or its parts if it is the whole of a joint.
    fn add_apart(&mut self, model: &Architecture, stored: Stored<'a>) -> Result<()> {
        let (module, parameter) = stored.name.rsplit_once('.').unwrap_or_default();
        let Some(joint) = model.joint(module) else {
            self.found.push(stored);
            return Ok(());
        };
        (0..joint.parts.len()).try_for_each(|index| self.add_apart(model, part(&stored, joint, index, parameter)?))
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
        self.checked(name, shape)?.ok_or_else(|| missing(name))
    }

    fn checked(&mut self, name: &str, shape: &[usize]) -> Result<Option<Stored<'a>>> {
        let Some(tensor) = self.gguf.tensor(name) else { return Ok(None) };
        let ty = tensor.ty()?;
        let fault = |problem: String| Err(Error::malformed(format!("the tensor {name} is {ty}, {problem}")));
        // ggml has no outer axes of length 1, so writers differ on them.
        let inner = |shape: &[usize]| Vec::from_iter(shape.iter().copied().skip_while(|&len| len == 1));
        if inner(&ty.shape) != inner(shape) {
            return fault(format!("and the metadata implies {shape:?}"));
        }
        if !(ty.dtype.is_float() || ty.dtype.is_quantized() && shape.len() > 1) {
            return fault("and must be of a float type, or a quantized one if it is a matrix".into());
        }
        self.used.insert(tensor.name());
        Ok(Some(Stored::whole(tensor, TensorType::new(ty.dtype, shape)?)))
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

fn missing(name: &str) -> Error {
    Error::malformed(format!("the tensor {name} is missing"))
}

/// The axis that has a module's outputs, in a parameter of this rank. A scale has none.
fn row_axis(parameter: &str, rank: usize) -> Option<usize> {
    match parameter {
        "weight" => Some(rank - 2),
        "bias" => Some(rank - 1),
        _ => None,
    }
}

fn part<'a>(whole: &Stored<'a>, joint: &Joint, index: usize, parameter: &str) -> Result<Stored<'a>> {
    let (module, rows) = &joint.parts[index];
    let name = format!("{module}.{parameter}");
    match row_axis(parameter, whole.ty.shape.len()) {
        Some(axis) => whole.rows(name, axis, rows, joint.period()),
        None => Ok(whole.renamed(name)),
    }
}

/// The layer that a tensor's name says.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}
