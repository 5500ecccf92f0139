//! What the examples share: a model's folder, the choice of a device, and tensors that are bound by name.

#![forbid(unsafe_code)]

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use std::{collections::HashMap, fs, io, num::NonZeroUsize, path::Path, process::ExitCode};
use tensorite::{Array, Device, Dims, Executable, Graph, Registry, Session, StreamOptions, Tensor, TensorType, Value};

/// Where to compute.
#[derive(Debug, Default, clap::Args)]
pub struct Compute {
    /// The device, as `tensorite devices` names it [default: the best]
    #[arg(long)]
    device: Option<String>,
    /// Threads on the host [default: as many as there are cores]
    #[arg(short, long)]
    threads: Option<NonZeroUsize>,
}

impl Compute {
    /// Opens a session, which times its steps if `profile` is set.
    pub fn session(&self, profile: bool) -> Result<Session> {
        let registry = Registry::new();
        let device = self.device.as_ref().map_or_else(|| registry.best(), |name| registry.device(name))?;
        let mut options = StreamOptions::default();
        (options.threads, options.profile) = (self.threads, profile);
        // The CPU runs any op that another device lacks.
        let cpu = registry.device("cpu").ok().filter(|cpu| *cpu != device);
        Ok(Session::with_devices(&Vec::from_iter([device].into_iter().chain(cpu)), &options)?)
    }
}

/// A model's weights on a device.
#[derive(Debug)]
pub struct Weights {
    device: Device,
    /// Each with the shape that graphs see.
    tensors: HashMap<String, (Tensor, Dims)>,
}

impl Weights {
    /// None yet.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), tensors: HashMap::new() }
    }

    /// Copies a weight to the device.
    pub fn add(&mut self, name: &str, array: &Array) -> Result<()> {
        // A device packs matrices, and a convolution multiplies by its kernel as `[out, all the rest]`.
        let tensor = match array.shape()[..] {
            [out, ref rest @ ..] if rest.len() > 1 => {
                let matrix = TensorType::new(array.dtype(), &[out, rest.iter().product()])?;
                Tensor::weight(&self.device, matrix, &array.as_bytes())?
            }
            _ => array.upload_weight(&self.device)?,
        };
        self.tensors.insert(name.to_owned(), (tensor, array.shape()));
        Ok(())
    }

    /// Makes a weight an input of a graph.
    pub fn declare<'g>(&self, graph: &'g Graph, name: &str) -> Result<Value<'g>> {
        let (tensor, shape) = self.tensors.get(name).with_context(|| format!("the model has no weight {name}"))?;
        Ok(graph.input(name, tensor.dtype(), &tensor.shape())?.reshape(shape)?)
    }

    /// Compiles a graph, and binds the weights that it declares.
    pub fn compile(&self, session: &mut Session, graph: &Graph) -> Result<Executable> {
        let mut executable = session.compile(graph)?;
        let used: Vec<_> = executable.ports().filter_map(|port| self.tensors.get_key_value(&port.name)).collect();
        for (name, (tensor, _)) in used {
            executable.bind(name, tensor)?;
        }
        Ok(executable)
    }
}

/// Reads one of the JSON files in a model's folder.
pub fn read_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T> {
    let path = folder.join(name);
    let read = || -> Result<T> { Ok(serde_json::from_slice(&fs::read(&path)?)?) };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Reads `config.json`, which must be that of this type of model.
pub fn read_config<T: DeserializeOwned>(folder: &Path, model_type: &str) -> Result<T> {
    let config: serde_json::Value = read_json(folder, "config.json")?;
    let found = &config["model_type"];
    ensure!(found == model_type, "{} holds a model of type {found}, not \"{model_type}\"", folder.display());
    serde_json::from_value(config).with_context(|| format!("cannot use config.json in {}", folder.display()))
}

/// Prints a failure. A closed pipe is none.
pub fn exit_code(result: Result<()>) -> ExitCode {
    let closed = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match result {
        Err(error) if !error.downcast_ref().is_some_and(closed) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
