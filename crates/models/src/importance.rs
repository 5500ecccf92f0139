//! Importance matrices, in llama-imatrix's GGUF form.
//!
//! `NAME.in_sum2` has the summed squares of the inputs that each column of a matrix has met, and `NAME.counts` how many
//! inputs that were. A stack of matrices, such as experts, has a row of each for every matrix. The sums grow on the
//! devices, and are read once.

use crate::decoder::{Decoder, Operand, POSITIONS, Past, TOKENS};
use crate::{Model, ngrams::NGRAM_ROWS, plan::Plan};
use std::{collections::BTreeMap, fmt, iter::successors, path::Path};
use tensorite::gguf::{Gguf, Metadata};
use tensorite::{Array, DType, Error, Graph, Result, Session, StreamOptions, Tensor, Value, ensure};

/// Measures which columns of a model's matrices meet large inputs, so that quantizers can spare those.
///
/// ```no_run
/// use tensorite::{Registry, StreamOptions, gguf::Gguf};
/// use tensorite_models::{Importance, Model};
/// # let tokens = [0; 1024];
///
/// let gguf = Gguf::open("model.gguf")?;
/// let model = Model::load(&gguf, &Registry::new().best()?)?;
/// let mut importance = Importance::new(&model, &gguf, 512, &StreamOptions::default())?;
/// tokens.chunks_exact(512).try_for_each(|chunk| importance.add(chunk))?;
/// importance.save("imatrix.gguf", "text.txt")?;
/// # Ok::<(), tensorite::Error>(())
/// ```
pub struct Importance {
    model: Model,
    session: Session,
    plan: Plan,
    /// By their names in the file.
    totals: BTreeMap<String, Tensor>,
    length: usize,
    chunks: u32,
}

impl Importance {
    /// For chunks of `length` tokens. `gguf` is the model's file, by whose names the matrices go. As in llama.cpp, those
    /// of the layers are measured, and not the output matrix.
    pub fn new(model: &Model, gguf: &Gguf, length: usize, stream: &StreamOptions) -> Result<Self> {
        let (graph, layout, architecture) = (Graph::new(), &model.layout, &model.config().model);
        ensure!(layout.ranks.is_none(), "an importance matrix needs the whole model, and this one shares its layers");
        ensure!(length > 0, "a chunk has at least one token");
        layout.config.check_length(length)?;
        let past = Past::Batch { is_packed: false, is_long: architecture.is_long(length) };
        let mut decoder = Decoder::new(layout, graph.input(POSITIONS, DType::I32, &[length])?, past)?;
        let mut x = decoder.embed(graph.input(TOKENS, DType::I32, &[length])?)?;
        let mut totals = BTreeMap::new();
        for layer in 0..layout.config.layers {
            decoder.operands = Some(Default::default());
            x = decoder.layer(x, layer, false)?;
            // Each layer's sums are added before the next, so that its activations need not stay.
            for operand in decoder.operands.take().unwrap_or_default().into_inner() {
                // A file may join modules, which then share their input.
                let wholes = successors(Some(&operand.module), |part| Some(&architecture.joint_of(part)?.0.whole));
                let in_file = wholes.map(|module| format!("{module}.weight")).find(|name| gguf.tensor(name).is_some());
                let Some(name) = in_file.filter(|name| !totals.contains_key(&format!("{name}.counts"))) else {
                    continue;
                };
                let matrices =
                    layout.weights[&format!("{}.weight", operand.module)].ty.shape.iter().rev().skip(2).product();
                for (ending, value) in ["in_sum2", "counts"].into_iter().zip(measure(&operand, matrices)?) {
                    let name = format!("{name}.{ending}");
                    graph.state(&name, DType::F32, &value.shape())?.add(value)?;
                    totals.insert(name, Tensor::zeros(layout.device_of(layer), DType::F32, &value.shape())?);
                }
            }
        }
        let mut session = Session::with_devices(&layout.devices, stream)?;
        let plan = Plan::new(&mut session, &graph, |name| model.weights.get(name).or(totals.get(name)))?;
        plan.write(&mut session, POSITIONS, &Vec::from_iter(0..length as i32))?;
        Ok(Self { model: model.clone(), session, plan, totals, length, chunks: 0 })
    }

    /// Reads one more chunk, which sees none of the others.
    pub fn add(&mut self, chunk: &[u32]) -> Result<()> {
        ensure!(chunk.len() == self.length, "a chunk has {} tokens, and not {}", self.length, chunk.len());
        self.model.config().check_tokens(chunk)?;
        let tokens = Vec::from_iter(chunk.iter().map(|&id| id as i32));
        if let Some(table) = &self.model.layout.ngrams {
            self.plan.write(&mut self.session, NGRAM_ROWS, &table.read_packed(&tokens, |at| at == 0)?)?;
        }
        self.plan.write(&mut self.session, TOKENS, &tokens)?;
        self.session.run(&mut self.plan.executable)?;
        self.chunks += 1;
        self.session.synchronize()
    }

    /// The share of the matrices that have met an input. It is below 1 while there are experts that no token has chosen.
    pub fn coverage(&mut self) -> Result<f64> {
        let mut counts = Vec::<f32>::new();
        for (_, tensor) in self.totals.iter().filter(|(name, _)| name.ends_with(".counts")) {
            counts.extend(self.session.read::<f32>(tensor)?);
        }
        Ok(counts.iter().filter(|&&count| count > 0.0).count() as f64 / counts.len() as f64)
    }

    /// Writes a file that `convert` and llama-quantize read, whole or not at all. `dataset` names the text in it.
    pub fn save(&mut self, path: impl AsRef<Path>, dataset: &str) -> Result<()> {
        ensure!(self.chunks > 0, "an importance matrix needs at least one chunk");
        let (mut metadata, mut arrays) = (Metadata::new(), Vec::new());
        metadata.insert("general.type", "imatrix");
        metadata.insert("imatrix.datasets", vec![dataset.to_owned()]);
        metadata.insert("imatrix.chunk_count", self.chunks);
        metadata.insert("imatrix.chunk_size", self.length as u32);
        for (name, tensor) in &self.totals {
            let array = Array::download(&mut self.session, tensor)?;
            if !array.as_slice::<f32>()?.iter().all(|sum| sum.is_finite()) {
                return Err(Error::malformed(format!("{name} is not finite: the model may be damaged")));
            }
            arrays.push((name, array));
        }
        Array::save_gguf(path, &metadata, arrays.iter().map(|(name, array)| (name, array)))
    }

    /// The session that computes, for its threads, its limits and its profile.
    pub fn session(&mut self) -> &mut Session {
        &mut self.session
    }
}

/// The sums of squares, `[matrices, columns]`, and the counts, `[matrices, 1]`.
fn measure<'g>(&Operand { x, chosen, .. }: &Operand<'g>, matrices: usize) -> Result<[Value<'g>; 2]> {
    let (graph, columns) = (x.graph(), x.shape().row_len());
    let (squares, rows) = (x.sqr()?, x.shape().elements() / columns);
    let Some(chosen) = chosen else {
        let sums = squares.reshape(&[matrices, rows / matrices, columns])?.sum(1)?.reshape(&[matrices, columns])?;
        return Ok([sums, graph.full(&[matrices, 1], (rows / matrices) as f32)?]);
    };
    let is_chosen = graph.arange(matrices)?.unsqueeze(1)?.equal(chosen.cast(DType::F32)?.reshape(&[1, rows])?)?;
    Ok([is_chosen.matmul(squares.reshape(&[rows, columns])?)?, is_chosen.sum(1)?])
}

impl fmt::Debug for Importance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Importance({} matrices after {} chunks)", self.totals.len() / 2, self.chunks)
    }
}
