//! A model's weights on its devices.

use crate::layout::{Header, Layout, factors_on, rope_tables};
use crate::weights::{EMBEDDING, is_table, layer_of};
use crate::{Adapter, Config, adapter};
use std::{collections::HashMap, fmt, sync::Arc};
use tensorite::{Device, Result, Tensor, gguf::Gguf};

/// A language model, ready to run. Clones share the weights, and so do all its [`Context`](crate::Context)s.
#[derive(Clone)]
pub struct Model {
    pub(crate) layout: Arc<Layout>,
    /// By their names in a graph.
    pub(crate) weights: Arc<HashMap<String, Tensor>>,
}

impl Model {
    /// Checks the file's metadata against its tensors, then loads them. The file is not needed afterwards, unless it
    /// has a table of n-grams: the model then keeps it open, and it must not change.
    ///
    /// This device does all the work. A [`Placement`](crate::Placement) uses others where it lacks memory or an op.
    pub fn load(gguf: &Gguf, device: &Device) -> Result<Self> {
        let header = Header::read(gguf)?;
        Self::new(&header, Layout::new(&header, &[(device.clone(), header.config.layers)], &HashMap::new(), false)?)
    }

    pub(crate) fn new(header: &Header, layout: Layout) -> Result<Self> {
        let mut weights = header.inventory.load(&layout.weights)?;
        for (table, factors) in rope_tables(&layout.config.model) {
            for name in layout.devices.iter().map(|device| factors_on(table, device)) {
                if let Some(weight) = layout.weights.get(&name) {
                    weights.insert(name, Tensor::from_slice(&weight.device, &weight.ty.shape, factors)?);
                }
            }
        }
        tracing::debug!(config = ?layout.config, "loaded a model");
        Ok(Self { layout: Arc::new(layout), weights: Arc::new(weights) })
    }

    /// This model as an adapter changes it, in place of any adapter that it has. The two share all other weights.
    pub fn with_adapter(&self, adapter: &Adapter) -> Result<Self> {
        let (layout, mut tensors) = (Layout::clone(&self.layout).adapted(adapter)?, Vec::new());
        for (name, array) in adapter.inputs().filter(|(name, _)| layout.weights.contains_key(name)) {
            let tensor = array.upload_weight(&layout.weights[&name].device)?;
            tensors.push((name, tensor));
        }
        Ok(self.adapted(layout, tensors))
    }

    /// With these tensors as its adapter's, in a layout that has them.
    pub(crate) fn adapted(&self, layout: Layout, tensors: impl IntoIterator<Item = (String, Tensor)>) -> Self {
        let mut weights = HashMap::clone(&self.weights);
        weights.retain(|name, _| adapter::changed_by(name).is_none());
        weights.extend(tensors);
        Self { layout: Arc::new(layout), weights: Arc::new(weights) }
    }

    /// The family and sizes.
    pub fn config(&self) -> &Config {
        &self.layout.config
    }

    /// The devices that hold its layers in this process, in their order.
    pub fn devices(&self) -> Vec<Device> {
        let mut devices = self.layout.layers.clone();
        devices.dedup();
        devices
    }

    /// The bytes of weights that generating one token reads on a device. Its memory bandwidth bounds that time.
    pub fn bytes_per_token(&self, device: &Device) -> u64 {
        self.bytes_read(|name, tensor| tensor.device() == device && layer_of(name) != Some(self.config().layers))
    }

    /// Those that a guess of the layer for multi-token prediction reads, if the model has one.
    #[doc(hidden)]
    pub fn bytes_per_guess(&self) -> Option<u64> {
        let head = format!("{}.", self.layout.head_module());
        let is_read = |name: &str, _: &Tensor| layer_of(name) == Some(self.config().layers) || name.starts_with(&head);
        self.layout.has_draft.then(|| self.bytes_read(is_read))
    }

    fn bytes_read(&self, is_read: impl Fn(&str, &Tensor) -> bool) -> u64 {
        let (config, tied) = (self.config(), self.layout.head_module() == EMBEDDING);
        let read = self.weights.iter().filter(|(name, tensor)| is_read(name, tensor)).map(|(name, tensor)| {
            let bytes = tensor.ty().bytes().expect("it was allocated");
            match layer_of(name).and_then(|layer| config.model.layer(layer).mixture()) {
                _ if is_table(name) && !(tied && name.starts_with(EMBEDDING)) => bytes / tensor.shape()[0],
                Some(experts) if name.contains("_exps.") => bytes / experts.count * experts.used,
                _ => bytes,
            }
        });
        read.map(|bytes| bytes as u64).sum()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Layout { config, devices, .. } = &*self.layout;
        f.debug_struct("Model").field("config", config).field("devices", devices).finish_non_exhaustive()
    }
}
