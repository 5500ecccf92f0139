//! A compiled graph with tensors for all its ports, for work that keeps no cache.

use std::collections::BTreeMap;
use tensorite::{Element, Executable, Graph, Result, Session, Tensor};

pub(crate) struct Plan {
    pub(crate) executable: Executable,
    /// The tensors of the ports that are its own.
    own: BTreeMap<String, Tensor>,
}

impl Plan {
    /// Binds the tensors that `shared` knows, where they lie, and makes the others.
    pub(crate) fn new<'a>(
        session: &mut Session,
        graph: &Graph,
        shared: impl Fn(&str) -> Option<&'a Tensor>,
    ) -> Result<Self> {
        let mut executable = session.compile_placed(graph, |port| Some(shared(&port.name)?.device().clone()))?;
        let mut own = BTreeMap::new();
        for port in Vec::from_iter(executable.ports().cloned()) {
            let tensor = match shared(&port.name) {
                Some(tensor) => tensor,
                None => own.entry(port.name.clone()).or_insert(Tensor::zeros(
                    session.device(),
                    port.ty.dtype,
                    &port.ty.shape,
                )?),
            };
            executable.bind(&port.name, tensor)?;
        }
        Ok(Self { executable, own })
    }

    pub(crate) fn write<T: Element>(&self, session: &mut Session, name: &str, values: &[T]) -> Result<()> {
        session.write(&self.own[name], values)
    }

    /// Runs it, and gives an output that is one number.
    pub(crate) fn run(&mut self, session: &mut Session, result: &str) -> Result<f32> {
        session.run(&mut self.executable)?;
        Ok(session.read::<f32>(&self.own[result])?[0])
    }
}
