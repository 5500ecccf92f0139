//! A model's weights on a device.

use crate::config::{Config, Family};
use crate::rope;
use crate::weights::{EMBEDDING, Inventory, OUTPUT};
use std::{collections::HashMap, fmt, sync::Arc};
use tensorite::{Device, Result, Rope, Tensor, gguf::Gguf};

/// A language model, ready to run. Clones share the weights, and so do all its [`Context`](crate::Context)s.
#[derive(Clone)]
pub struct Model {
    config: Config,
    device: Device,
    pub(crate) family: &'static Family,
    pub(crate) rope: Rope,
    /// By their names in the file.
    pub(crate) weights: Arc<HashMap<String, Tensor>>,
    bytes_per_token: u64,
}

impl Model {
    /// Checks the file's metadata against its tensors, then loads them. The file is not needed afterwards.
    pub fn load(gguf: &Gguf, device: &Device) -> Result<Self> {
        let family = Family::of(gguf)?;
        let config = Config::read(gguf, family)?;
        // The tensors vouch for the sizes, so nothing is allocated by a size before this.
        let inventory = Inventory::take(gguf, family, &config)?;
        let (rope, factors) = rope::read(gguf, family, &config)?;
        let mut weights = inventory.load(device)?;
        if let Some(factors) = factors {
            weights.insert(rope::FACTORS.to_owned(), Tensor::from_slice(device, &[factors.len()], &factors)?);
        }
        let bytes_per_token = bytes_per_token(&config, &weights)?;
        tracing::debug!(?config, ?rope, device = device.name(), "loaded a model");
        Ok(Self { config, device: device.clone(), family, rope, weights: Arc::new(weights), bytes_per_token })
    }

    /// The family and sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The bytes of weights that generating one token reads. Memory bandwidth over this bounds the speed.
    pub fn bytes_per_token(&self) -> u64 {
        self.bytes_per_token
    }
}

fn bytes_per_token(config: &Config, weights: &HashMap<String, Tensor>) -> Result<u64> {
    let tied = !weights.contains_key(&format!("{OUTPUT}.weight"));
    let read = weights.iter().map(|(name, tensor)| {
        let bytes = tensor.ty().bytes()?;
        Ok(match config.experts {
            _ if name.starts_with(EMBEDDING) && !tied => bytes / config.vocabulary,
            Some(experts) if tensor.shape().len() == 3 => bytes / experts.count * experts.used,
            _ => bytes,
        } as u64)
    });
    read.sum()
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("config", &self.config).field("device", &self.device).finish_non_exhaustive()
    }
}
