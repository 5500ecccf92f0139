//! The network of "Robust Speech Recognition via Large-Scale Weak Supervision" (Radford and others), as two graphs.
//!
//! The encoder runs once for a window of sound, and leaves the keys and values that the decoder looks at in states.
//! The decoder runs once for each token. Its position is an input, so one compiled graph serves them all.

use anyhow::{Result, ensure};
use serde::Deserialize;
use std::{collections::HashMap, path::Path};
use tensorite::{
    Array, Attention, DType, Executable, Graph, Mask, Role, Safetensors, Session, State, Tensor, Value, Window,
};
use tensorite_examples::{Weights, read_config};

/// The encoder has a position for every two frames of the spectrogram.
pub(crate) const FRAMES_PER_POSITION: usize = 2;
const LAYER_NORM_EPS: f32 = 1e-5;

#[derive(Deserialize)]
pub(crate) struct Config {
    pub(crate) vocab_size: usize,
    pub(crate) num_mel_bins: usize,
    pub(crate) max_target_positions: usize,
    max_source_positions: usize,
    d_model: usize,
    encoder_layers: usize,
    encoder_attention_heads: usize,
    decoder_layers: usize,
    decoder_attention_heads: usize,
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let config: Self = read_config(folder, "whisper")?;
        let width = config.d_model;
        for heads in [config.encoder_attention_heads, config.decoder_attention_heads] {
            ensure!(heads > 0 && width.is_multiple_of(heads), "a width of {width} cannot have {heads} heads");
        }
        Ok(config)
    }

    /// The frames that the encoder takes at once: 30 seconds.
    pub(crate) fn window(&self) -> usize {
        self.max_source_positions.saturating_mul(FRAMES_PER_POSITION)
    }
}

pub(crate) struct Model {
    pub(crate) config: Config,
    session: Session,
    encoder: Executable,
    decoder: Executable,
    mel: Tensor,
    token: Tensor,
    position: Tensor,
}

impl Model {
    pub(crate) fn load(mut session: Session, folder: &Path, config: Config) -> Result<Self> {
        let device = session.device().clone();
        let file = Safetensors::open(folder.join("model.safetensors"))?;
        let mut weights = Weights::new(&device);
        for name in file.names() {
            let array = Array::from_safetensors(&file, name)?;
            // PyTorch keeps a convolution's kernel as `[out, in, time]`.
            let array = if array.shape().len() == 3 { array.permute(&[0, 2, 1])? } else { array };
            weights.add(name.strip_prefix("model.").unwrap_or(name), &array)?;
        }

        let (first, second) = (Graph::new(), Graph::new());
        Builder { graph: &first, weights: &weights, config: &config }.encoder()?;
        Builder { graph: &second, weights: &weights, config: &config }.decoder()?;
        let mut encoder = weights.compile(&mut session, &first)?;
        let mut decoder = weights.compile(&mut session, &second)?;

        // States of one name share a tensor, which is how the decoder sees what the encoder wrote.
        let mut states = HashMap::new();
        for executable in [&mut encoder, &mut decoder] {
            for port in Vec::from_iter(executable.ports().filter(|port| port.role == Role::State).cloned()) {
                if !states.contains_key(&port.name) {
                    states.insert(port.name.clone(), Tensor::zeros(&device, port.ty.dtype, &port.ty.shape)?);
                }
                executable.bind(&port.name, &states[&port.name])?;
            }
        }
        let mel = Tensor::zeros(&device, DType::F32, &[1, config.window(), config.num_mel_bins])?;
        let (token, position) = (Tensor::zeros(&device, DType::I32, &[1])?, Tensor::zeros(&device, DType::I32, &[1])?);
        encoder.bind("mel", &mel)?;
        decoder.bind("token", &token)?;
        decoder.bind("position", &position)?;
        Ok(Self { config, session, encoder, decoder, mel, token, position })
    }

    /// Encodes the first window of a spectrogram. Zeros fill what it lacks.
    pub(crate) fn listen(&mut self, spectrogram: &[f32]) -> Result<()> {
        let padded = spectrogram.iter().copied().chain(std::iter::repeat(0.0));
        self.session.write(&self.mel, &Vec::from_iter(padded.take(self.mel.shape().elements())))?;
        Ok(self.session.run(&mut self.encoder)?)
    }

    /// The logits of what follows a token. The tokens before its position are those that were last given there.
    pub(crate) fn next(&mut self, token: usize, position: usize) -> Result<Vec<f32>> {
        self.session.write(&self.token, &[i32::try_from(token)?])?;
        self.session.write(&self.position, &[i32::try_from(position)?])?;
        self.session.run(&mut self.decoder)?;
        Ok(self.session.read(self.decoder.output("logits")?)?)
    }
}

/// Adds layers to a graph. Activations are `[positions, width]`.
struct Builder<'g> {
    graph: &'g Graph,
    weights: &'g Weights,
    config: &'g Config,
}

impl<'g> Builder<'g> {
    fn encoder(&self) -> Result<()> {
        let config = self.config;
        let mut x = self.graph.input("mel", DType::F32, &[1, config.window(), config.num_mel_bins])?;
        for (name, stride) in [("encoder.conv1", 1), ("encoder.conv2", FRAMES_PER_POSITION)] {
            let window = Window::new().stride(&[stride]).padding(&[1]);
            x = (x.conv(self.weight(name)?, &window) + self.bias(name)?)?.gelu_erf()?;
        }
        x = (x.squeeze(0) + self.weight("encoder.embed_positions")?)?;
        for layer in 0..config.encoder_layers {
            let (name, heads) = (format!("encoder.layers.{layer}.self_attn"), config.encoder_attention_heads);
            let normed = self.norm(x, &format!("{name}_layer_norm"))?;
            let keys_values = self.keys_values(normed, &name, heads)?;
            x = (x + self.attention(normed, &name, keys_values, None)?)?;
            x = (x + self.feed_forward(x, &format!("encoder.layers.{layer}"))?)?;
        }
        x = self.norm(x, "encoder.layer_norm")?;
        for layer in 0..config.decoder_layers {
            let name = format!("decoder.layers.{layer}.encoder_attn");
            let [keys, values] = self.cache(&name, config.max_source_positions)?;
            let [new_keys, new_values] = self.keys_values(x, &name, config.decoder_attention_heads)?;
            keys.assign(new_keys)?;
            values.assign(new_values)?;
        }
        Ok(())
    }

    fn decoder(&self) -> Result<()> {
        let config = self.config;
        let token = self.graph.input("token", DType::I32, &[1])?;
        let position = self.graph.input("position", DType::I32, &[1])?;
        let embedding = self.weight("decoder.embed_tokens")?;
        let (rows, tokens) = (embedding.shape(), config.vocab_size);
        ensure!(rows[..] == [tokens, config.d_model], "the embedding is {rows}, and config.json has {tokens} tokens");
        let mut x = (embedding.get_rows(token) + self.weight("decoder.embed_positions")?.get_rows(position)?)?;
        for layer in 0..config.decoder_layers {
            let name = format!("decoder.layers.{layer}.self_attn");
            let normed = self.norm(x, &format!("{name}_layer_norm"))?;
            let [keys, values] = self.cache(&name, config.max_target_positions)?;
            let [new_keys, new_values] = self.keys_values(normed, &name, config.decoder_attention_heads)?;
            keys.set_rows(new_keys, position)?;
            values.set_rows(new_values, position)?;
            x = (x + self.attention(normed, &name, [keys.read()?, values.read()?], Some(position))?)?;

            let name = format!("decoder.layers.{layer}.encoder_attn");
            let normed = self.norm(x, &format!("{name}_layer_norm"))?;
            let [keys, values] = self.cache(&name, config.max_source_positions)?;
            x = (x + self.attention(normed, &name, [keys.read()?, values.read()?], None)?)?;
            x = (x + self.feed_forward(x, &format!("decoder.layers.{layer}"))?)?;
        }
        Ok(self.graph.output("logits", self.norm(x, "decoder.layer_norm")?.linear(embedding)?)?)
    }

    /// The decoder's keys and values, seen as `[positions, heads, size]`. In memory each head is one piece.
    fn cache(&self, name: &str, positions: usize) -> Result<[State<'g>; 2]> {
        let heads = self.config.decoder_attention_heads;
        let shape = [heads, positions, self.config.d_model / heads];
        let state = |part| self.graph.state(&format!("{name}.{part}"), DType::F32, &shape)?.permute(&[1, 0, 2]);
        Ok([state("keys")?, state("values")?])
    }

    fn keys_values(&self, x: Value<'g>, name: &str, heads: usize) -> Result<[Value<'g>; 2]> {
        let shape = [x.shape()[0], heads, self.config.d_model / heads];
        let keys = x.linear(self.weight(&format!("{name}.k_proj"))?)?;
        Ok([keys.reshape(&shape)?, self.linear(x, &format!("{name}.v_proj"))?.reshape(&shape)?])
    }

    /// With `last`, the keys after that position are not seen.
    fn attention(
        &self,
        x: Value<'g>,
        name: &str,
        [keys, values]: [Value<'g>; 2],
        last: Option<Value<'g>>,
    ) -> Result<Value<'g>> {
        let (heads, size) = (keys.shape()[1], keys.shape()[2]);
        let queries = self.linear(x, &format!("{name}.q_proj"))?.reshape(&[x.shape()[0], heads, size])?;
        let mask = if last.is_some() { Mask::Causal } else { Mask::None };
        let attended = queries.attention(Attention::new((size as f32).sqrt().recip(), mask), keys, values, last)?;
        self.linear(attended.reshape(&x.shape())?, &format!("{name}.out_proj"))
    }

    fn feed_forward(&self, x: Value<'g>, layer: &str) -> Result<Value<'g>> {
        let normed = self.norm(x, &format!("{layer}.final_layer_norm"))?;
        self.linear(self.linear(normed, &format!("{layer}.fc1"))?.gelu_erf()?, &format!("{layer}.fc2"))
    }

    fn norm(&self, x: Value<'g>, name: &str) -> Result<Value<'g>> {
        Ok((x.layer_norm(LAYER_NORM_EPS) * self.weight(name)? + self.bias(name)?)?)
    }

    fn linear(&self, x: Value<'g>, name: &str) -> Result<Value<'g>> {
        Ok((x.linear(self.weight(name)?) + self.bias(name)?)?)
    }

    fn weight(&self, name: &str) -> Result<Value<'g>> {
        self.weights.declare(self.graph, &format!("{name}.weight"))
    }

    fn bias(&self, name: &str) -> Result<Value<'g>> {
        self.weights.declare(self.graph, &format!("{name}.bias"))
    }
}
