//! Which device holds each of a model's tensors. It comes from the file's header, and allocates nothing.

use crate::adapter::{self, Adapter};
use crate::decoder::{LOGITS, NORMED};
use crate::ngrams::NGramTable;
use crate::pieces::{self, Piece};
use crate::weights::{EMBEDDING, Inventory, OUTPUT, is_table, layer_of};
use crate::{Config, Ranks, ranks};
use std::{collections::HashMap, ops::Range, sync::Arc};
use tensorite::{DType, Device, Port, Result, TensorType, gguf::Gguf};
use tensorite_families::{Architecture, lora, rope};

/// What a file says of its model, checked.
pub(crate) struct Header<'a> {
    pub(crate) config: Config,
    pub(crate) inventory: Inventory<'a>,
    /// The layers that this process holds.
    pub(crate) own: Range<usize>,
    /// Those that hold the others, if any do.
    ranks: Option<Ranks>,
}

impl<'a> Header<'a> {
    pub(crate) fn read(gguf: &'a Gguf) -> Result<Self> {
        Self::new(gguf, Config::from_gguf(gguf)?)
    }

    pub(crate) fn new(gguf: &'a Gguf, config: Config) -> Result<Self> {
        // The tensors vouch for the sizes, so no weight or cache is allocated before this.
        let inventory = Inventory::take(gguf, &config)?;
        Ok(Self { own: 0..config.layers, config, inventory, ranks: None })
    }

    /// Leaves the other ranks' layers to them.
    pub(crate) fn shared_with(self, ranks: Option<&Ranks>) -> Result<Self> {
        let Some(ranks) = ranks.filter(|ranks| ranks.count() > 1) else { return Ok(self) };
        // The draft layer needs both the embedding and the head.
        let header = self.with_draft(false);
        Ok(Self { own: ranks::layers_of(ranks, &header)?, ranks: Some(ranks.clone()), ..header })
    }

    /// Keeps any layer for multi-token prediction only if it is wanted.
    pub(crate) fn with_draft(mut self, is_wanted: bool) -> Self {
        if !is_wanted {
            self.inventory.leave_out_draft(&self.config);
        }
        self
    }
}

/// A weight on one device. One that two devices need is there twice, so that no run copies it.
#[derive(Clone)]
pub(crate) struct Weight {
    pub(crate) ty: TensorType,
    pub(crate) device: Device,
    /// Its index in the inventory, or `None` for the rope factors and an adapter's tensors.
    pub(crate) source: Option<usize>,
    /// The rows of each piece, if the device cannot hold it in one buffer.
    pub(crate) piece_rows: Option<usize>,
}

impl Weight {
    pub(crate) fn whole(ty: TensorType, device: &Device, source: Option<usize>) -> Self {
        Self { ty, device: device.clone(), source, piece_rows: None }
    }

    /// The inputs that a graph has for it.
    pub(crate) fn pieces(&self, name: &str) -> Result<Vec<Piece>> {
        pieces::cut(name, self.ty, self.piece_rows)
    }
}

/// All that building a model's graphs takes.
#[derive(Clone)]
pub(crate) struct Layout {
    pub(crate) config: Config,
    /// Those of a session: the devices with layers in the layers' order, then those to fall back on.
    pub(crate) devices: Vec<Device>,
    /// The device of each layer. A layer of another rank has that of the nearest layer here.
    pub(crate) layers: Vec<Device>,
    /// As in the header.
    pub(crate) own: Range<usize>,
    pub(crate) ranks: Option<Ranks>,
    /// By their names in a graph, which are mostly those in the file.
    pub(crate) weights: HashMap<String, Weight>,
    /// The table that stays in the file. The process with the first layer reads it.
    pub(crate) ngrams: Option<Arc<NGramTable>>,
    /// Whether the weights include the layer for multi-token prediction. It lies with the last layer.
    pub(crate) has_draft: bool,
    /// That of the adapter whose tensors are among the weights.
    pub(crate) alpha: f32,
    /// The weights and caches that lie apart from their layers, with the ops that those layers' devices lack.
    moved: HashMap<String, Device>,
}

impl Layout {
    /// Gives each device that many consecutive layers. The embedding goes with the first layer and the head with the
    /// last, but a tensor in `moved` goes where that says. A layout that `trains` keeps the output matrix whole.
    pub(crate) fn new(
        header: &Header,
        counts: &[(Device, usize)],
        moved: &HashMap<String, Device>,
        trains: bool,
    ) -> Result<Self> {
        let held: Vec<_> = counts.iter().flat_map(|(device, count)| vec![device; *count]).collect();
        let nearest = |layer: usize| held[layer.min(header.own.end - 1).saturating_sub(header.own.start)].clone();
        let layers: Vec<_> = (0..header.config.layers).map(nearest).collect();
        let last = &layers[layers.len() - 1];
        let weight = |name: String, ty, device: &Device, source| {
            let device = moved.get(&name).unwrap_or(device);
            // Only a product can take a matrix in pieces. Looking up rows costs the CPU next to nothing.
            let stays_whole = is_table(&name) || trains && name.starts_with(OUTPUT);
            let piece_rows = pieces::most_rows(ty, device).filter(|_| !stays_whole);
            (name, Weight { piece_rows, ..Weight::whole(ty, device, source) })
        };
        let mut weights = HashMap::new();
        for (index, tensor) in header.inventory.tensors().iter().enumerate() {
            let device = &layers[home_of(&tensor.name, layers.len())];
            weights.extend([weight(tensor.name.clone(), tensor.ty, device, Some(index))]);
        }
        let embedding = &weights[&format!("{EMBEDDING}.weight")];
        let (name, head) = weight(format!("{OUTPUT}.weight"), embedding.ty, last, embedding.source);
        if head.device != embedding.device || head.piece_rows.is_some() || header.own.start > 0 {
            weights.entry(name).or_insert(head);
        }
        weights.retain(|name, _| header.own.contains(&home_of(name, layers.len())));
        for (table, factors) in rope_tables(&header.config.model) {
            let ty = TensorType::new(DType::F32, &[factors.len()])?;
            weights.extend(layers.iter().map(|device| weight(factors_on(table, device), ty, device, None)));
        }

        let mut devices = counts.to_vec();
        devices.sort_by_key(|&(_, count)| count == 0);
        let devices = devices.into_iter().map(|(device, _)| device).collect();
        let (config, moved) = (header.config.clone(), moved.clone());
        let (own, ranks) = (header.own.clone(), header.ranks.clone());
        let ngrams = header.inventory.ngrams.clone().filter(|_| own.start == 0);
        let has_draft = header.inventory.has_draft;
        Ok(Self { config, devices, layers, own, ranks, weights, ngrams, has_draft, alpha: 0.0, moved })
    }

    /// Puts an adapter's tensors beside the weights that they change, in place of any earlier adapter's.
    pub(crate) fn adapted(mut self, adapter: &Adapter) -> Result<Self> {
        lora::check_architecture(&adapter.architecture, self.config.architecture)?;
        self.weights.retain(|name, _| adapter::changed_by(name).is_none());
        for (name, array) in adapter.inputs().filter(|(name, _)| self.own.contains(&home_of(name, self.layers.len()))) {
            let changed = adapter::changed_by(&name).expect("it is an adapter's");
            let weight = self.changeable(changed);
            adapter.check(changed, weight.map(|(ty, _)| ty))?;
            let device = self.moved.get(&name).unwrap_or(weight.expect("it was checked").1).clone();
            self.weights.insert(name, Weight::whole(array.ty(), &device, None));
        }
        Ok(Self { alpha: adapter.alpha, ..self })
    }

    /// The type and device of a weight, by the name that an adapter has for it.
    fn changeable(&self, name: &str) -> Option<(TensorType, &Device)> {
        let module = name.strip_suffix(".weight")?;
        if let Some(joint) = self.config.model.joint(module) {
            let (mut ty, device) = self.changeable(&format!("{}.weight", joint.parts[0].0))?;
            let axis = ty.shape.len() - 2;
            ty.shape[axis] = joint.groups * joint.period();
            return Some((ty, device));
        }
        let weight = if name == format!("{OUTPUT}.weight") { self.head() } else { self.weights.get(name)? };
        Some((weight.ty, &weight.device))
    }

    /// Where a graph's port lies. Tokens and positions have no place: they are copied to where they are needed.
    pub(crate) fn place(&self, port: &Port) -> Option<Device> {
        if [LOGITS, NORMED].contains(&&*port.name) { Some(self.result().0) } else { self.holder(&port.name) }.cloned()
    }

    /// The device of the weight, piece or cache of this name, if it is one.
    pub(crate) fn holder(&self, name: &str) -> Option<&Device> {
        let name = pieces::weight_of(name);
        let weight = self.weights.get(name).map(|weight| &weight.device);
        weight.or_else(|| self.moved.get(name)).or_else(|| layer_of(name).map(|layer| self.device_of(layer)))
    }

    /// That of a layer, which may be the draft layer.
    pub(crate) fn device_of(&self, layer: usize) -> &Device {
        &self.layers[layer.min(self.layers.len() - 1)]
    }

    /// Whether this process holds the last layer, and so makes the logits.
    pub(crate) fn has_head(&self) -> bool {
        self.own.end == self.config.layers
    }

    /// Where a graph's result lies, and its length for a token: the logits, or else what the next rank is given.
    pub(crate) fn result(&self) -> (&Device, usize) {
        match self.has_head() {
            true => (&self.head().device, self.config.vocabulary),
            false => (&self.layers[self.own.end - 1], self.config.carried()),
        }
    }

    /// The output matrix. The logits lie on its device.
    pub(crate) fn head(&self) -> &Weight {
        &self.weights[&format!("{}.weight", self.head_module())]
    }

    /// The module that has the output matrix. The embedding may serve as both.
    pub(crate) fn head_module(&self) -> &'static str {
        if self.weights.contains_key(&format!("{OUTPUT}.weight")) { OUTPUT } else { EMBEDDING }
    }

    /// The bytes of each layer's weights.
    pub(crate) fn layer_bytes(&self) -> Result<Vec<u64>> {
        let mut bytes = vec![0; self.layers.len()];
        for (name, weight) in &self.weights {
            if layer_of(name).is_some() {
                bytes[home_of(name, self.layers.len())] += weight.ty.bytes()? as u64;
            }
        }
        Ok(bytes)
    }
}

/// Each table of rope factors, with its rotation and whether it is for long sequences.
pub(crate) fn rope_tables(model: &Architecture) -> impl Iterator<Item = ((usize, bool), &[f32])> {
    let rotations = model.rotations.iter().enumerate();
    let all = rotations.flat_map(|(index, own)| [((index, false), &own.factors), ((index, true), &own.long_factors)]);
    all.filter_map(|(table, factors)| Some((table, factors.as_deref()?)))
}

/// The name of such a table, for the layers on a device.
pub(crate) fn factors_on((rotation, is_long): (usize, bool), device: &Device) -> String {
    let number = if rotation == 0 { String::new() } else { format!(".{rotation}") };
    let length = if is_long { ".long" } else { "" };
    format!("{}{number}{length}@{}", rope::FACTORS, device.name())
}

/// The layer that a weight goes with, among so many.
pub(crate) fn home_of(name: &str, layers: usize) -> usize {
    layer_of(name)
        .unwrap_or(if is_table(name) || name.starts_with("per_layer_") { 0 } else { layers - 1 })
        .min(layers - 1)
}
