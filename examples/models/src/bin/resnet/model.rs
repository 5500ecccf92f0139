//! The network of "Deep Residual Learning for Image Recognition" (He and others), as `transformers` saves it.

use anyhow::{Result, ensure};
use serde::Deserialize;
use std::{collections::HashMap, path::Path};
use tensorite::{Array, DType, Executable, Graph, Safetensors, Session, Tensor, Value, Window};
use tensorite_examples::{Weights, read_config};

/// How many labels are reported.
const TOP: usize = 5;
/// PyTorch's default, which the configuration does not record.
const BATCH_NORM_EPS: f32 = 1e-5;

#[derive(Deserialize)]
pub(crate) struct Config {
    /// The blocks of each stage.
    depths: Vec<usize>,
    layer_type: Block,
    hidden_act: String,
    #[serde(default)]
    downsample_in_first_stage: bool,
    #[serde(default)]
    downsample_in_bottleneck: bool,
    #[serde(default)]
    id2label: HashMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Block {
    /// Two 3×3 convolutions.
    Basic,
    /// A 3×3 convolution between two of 1×1.
    Bottleneck,
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let config: Self = read_config(folder, "resnet")?;
        ensure!(config.hidden_act == "relu", "the activation is {:?}, and only relu is supported", config.hidden_act);
        Ok(config)
    }

    pub(crate) fn label(&self, id: i32) -> String {
        self.id2label.get(&id.to_string()).cloned().unwrap_or_else(|| format!("class {id}"))
    }
}

/// The compiled network, with its weights bound.
pub(crate) struct Network {
    executable: Executable,
    pixels: Tensor,
}

impl Network {
    /// For pixels of the shape `[1, height, width, 3]`.
    pub(crate) fn load(session: &mut Session, folder: &Path, config: &Config, shape: &[usize]) -> Result<Self> {
        let file = Safetensors::open(folder.join("model.safetensors"))?;
        let graph = Graph::new();
        let mut builder = Builder { graph: &graph, file: &file, weights: Weights::new(session.device()) };
        let logits = builder.logits(config, graph.input("pixels", DType::F32, shape)?)?;
        graph.output("likeliest", logits.top_k(TOP.min(logits.shape().row_len()))?)?;
        graph.output("probabilities", logits.softmax()?)?;

        let mut executable = builder.weights.compile(session, &graph)?;
        let pixels = Tensor::zeros(session.device(), DType::F32, shape)?;
        executable.bind("pixels", &pixels)?;
        Ok(Self { executable, pixels })
    }

    /// The likeliest classes with their probabilities, in order.
    pub(crate) fn classify(&mut self, session: &mut Session, pixels: &Array) -> Result<Vec<(i32, f32)>> {
        session.write(&self.pixels, pixels.as_slice::<f32>()?)?;
        session.run(&mut self.executable)?;
        let probabilities = session.read::<f32>(self.executable.output("probabilities")?)?;
        let likeliest = session.read::<i32>(self.executable.output("likeliest")?)?;
        Ok(likeliest.into_iter().map(|id| (id, probabilities[id as usize])).collect())
    }
}

/// Adds layers to a graph, and loads their weights on the way. Activations are `[batch, height, width, channels]`.
struct Builder<'g> {
    graph: &'g Graph,
    file: &'g Safetensors,
    weights: Weights,
}

impl<'g> Builder<'g> {
    fn logits(&mut self, config: &Config, pixels: Value<'g>) -> Result<Value<'g>> {
        let mut x = self.conv(pixels, "resnet.embedder.embedder", 2)?.relu()?;
        x = x.max_pool(&[3, 3], &Window::new().stride(&[2, 2]).padding(&[1, 1]))?;
        for (stage, &depth) in config.depths.iter().enumerate() {
            for block in 0..depth {
                let halves = block == 0 && (stage > 0 || config.downsample_in_first_stage);
                let name = format!("resnet.encoder.stages.{stage}.layers.{block}");
                x = self.block(config, x, &name, if halves { 2 } else { 1 })?;
            }
        }
        let shape = x.shape();
        let features = x.reshape(&[shape[1] * shape[2], shape[3]])?.mean(0)?;
        let weight = self.weight("classifier.1.weight", &self.read("classifier.1.weight")?)?;
        let bias = self.weight("classifier.1.bias", &self.read("classifier.1.bias")?)?;
        Ok((features.linear(weight) + bias)?)
    }

    fn block(&mut self, config: &Config, x: Value<'g>, name: &str, stride: usize) -> Result<Value<'g>> {
        let strides: &[usize] = match config.layer_type {
            Block::Basic => &[stride, 1],
            Block::Bottleneck if config.downsample_in_bottleneck => &[stride, 1, 1],
            Block::Bottleneck => &[1, stride, 1],
        };
        let projects = self.file.shape(&format!("{name}.shortcut.convolution.weight")).is_some();
        let shortcut = if projects { self.conv(x, &format!("{name}.shortcut"), stride)? } else { x };
        let mut y = x;
        for (layer, &stride) in strides.iter().enumerate() {
            y = self.conv(if layer == 0 { y } else { y.relu()? }, &format!("{name}.layer.{layer}"), stride)?;
        }
        Ok((y + shortcut)?.relu()?)
    }

    /// A convolution and its batch norm, as one convolution with a bias.
    fn conv(&mut self, x: Value<'g>, name: &str, stride: usize) -> Result<Value<'g>> {
        let norm = |part| -> Result<_> { Ok(self.read(&format!("{name}.normalization.{part}"))?.to_vec::<f32>()?) };
        let norm = [norm("weight")?, norm("bias")?, norm("running_mean")?, norm("running_var")?];
        // PyTorch keeps `[out, in, height, width]`.
        let mut kernel = self.read(&format!("{name}.convolution.weight"))?.permute(&[0, 2, 3, 1])?;
        let bias = fold_batch_norm(&mut kernel, &norm).map_err(|error| error.context(name.to_owned()))?;

        let window = Window::new().stride(&[stride; 2]).padding(&[kernel.shape()[1] / 2, kernel.shape()[2] / 2]);
        let kernel = self.weight(&format!("{name}.kernel"), &kernel)?;
        Ok((x.conv(kernel, &window) + self.weight(&format!("{name}.bias"), &bias)?)?)
    }

    fn read(&self, name: &str) -> Result<Array> {
        Ok(Array::from_safetensors(self.file, name)?.cast(DType::F32)?)
    }

    fn weight(&mut self, name: &str, array: &Array) -> Result<Value<'g>> {
        self.weights.add(name, array)?;
        self.weights.declare(self.graph, name)
    }
}

/// A trained batch norm scales and shifts each channel. This puts the scales into the kernel, and gives the shifts.
fn fold_batch_norm(kernel: &mut Array, norm: &[Vec<f32>; 4]) -> Result<Array> {
    let shape = kernel.shape();
    let fits = shape.elements() > 0 && norm.iter().all(|part| part.len() == shape[0]);
    ensure!(fits, "the batch norm does not fit the kernel {shape}");
    let [gain, shift, mean, variance] = norm;
    let mut bias = Vec::new();
    for (channel, filter) in kernel.as_mut_slice::<f32>()?.chunks_mut(shape.elements() / shape[0]).enumerate() {
        let scale = gain[channel] / (variance[channel] + BATCH_NORM_EPS).sqrt();
        filter.iter_mut().for_each(|weight| *weight *= scale);
        bias.push(shift[channel] - mean[channel] * scale);
    }
    Ok(Array::from_slice(&[shape[0]], &bias)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensorite_examples::Compute;

    /// One channel and one block, whose convolutions are 1×1, so that the result can be worked out by hand.
    #[test]
    fn a_tiny_network_gives_what_its_layers_define() -> Result<()> {
        let mut arrays = Vec::new();
        let mut add = |name: String, shape: &[usize], values: &[f32]| {
            arrays.push((name, Array::from_slice(shape, values).unwrap()));
        };
        let block = "encoder.stages.0.layers.0.layer";
        let layers: [(_, &[f32]); 3] = [
            ("embedder.embedder".to_owned(), &[1.0, 2.0, 3.0]),
            (format!("{block}.0"), &[2.0]),
            (format!("{block}.1"), &[-0.25]),
        ];
        for (name, kernel) in layers {
            add(format!("resnet.{name}.convolution.weight"), &[1, kernel.len(), 1, 1], kernel);
            for (part, value) in [("weight", 3.0), ("bias", 0.5), ("running_mean", 1.0), ("running_var", 36.0)] {
                add(format!("resnet.{name}.normalization.{part}"), &[1], &[value]);
            }
        }
        add("classifier.1.weight".into(), &[2, 1], &[0.0, 1.0]);
        add("classifier.1.bias".into(), &[2], &[1.0, 0.0]);
        let folder = tempfile::tempdir()?;
        Array::save_safetensors(folder.path().join("model.safetensors"), &[], arrays.iter().map(|(n, a)| (n, a)))?;
        let config = serde_json::from_str(r#"{"depths": [1], "layer_type": "basic", "hidden_act": "relu"}"#)?;

        let mut session = Compute::default().session(false)?;
        let pixels = Array::from_slice(&[1, 8, 8, 3], &[1.0f32; 192])?;
        let found =
            Network::load(&mut session, folder.path(), &config, &pixels.shape())?.classify(&mut session, &pixels)?;
        // Each norm halves. So the stem gives 3, the block adds -0.375, and the logits are 1 and 2.625.
        assert_eq!((found[0].0, found[1].0), (1, 0));
        assert!((found[0].1 - 1.0 / (1.0 + (-1.625f32).exp())).abs() < 1e-5, "{found:?}");
        Ok(())
    }

    #[test]
    fn a_norm_of_another_width_is_refused() {
        let mut kernel = Array::zeros(DType::F32, &[2, 1, 1, 1]).unwrap();
        let error = fold_batch_norm(&mut kernel, &[vec![1.0], vec![1.0], vec![1.0], vec![1.0]]).unwrap_err();
        assert!(error.to_string().contains("[2, 1, 1, 1]"));
    }
}
