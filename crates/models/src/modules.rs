//! A model's weights as the inputs of one graph.

use std::collections::HashMap;
use tensorite::{Error, Graph, Result, TensorType, Value};

/// Finds parameters as files name them: `MODULE.weight` and `MODULE.bias`.
pub(crate) struct Modules<'g>(HashMap<String, Value<'g>>);

impl<'g> Modules<'g> {
    pub(crate) fn declare(graph: &'g Graph, weights: impl Iterator<Item = (String, TensorType)>) -> Result<Self> {
        weights
            .map(|(name, ty)| graph.input(&name, ty.dtype, &ty.shape).map(|input| (name, input)))
            .collect::<Result<_>>()
            .map(Self)
    }

    pub(crate) fn named(&self, name: &str) -> Option<Value<'g>> {
        self.0.get(name).copied()
    }

    pub(crate) fn find(&self, module: &str, parameter: &str) -> Option<Value<'g>> {
        self.named(&format!("{module}.{parameter}"))
    }

    pub(crate) fn weight(&self, module: &str) -> Result<Value<'g>> {
        self.find(module, "weight").ok_or_else(|| Error::malformed(format!("the tensor {module}.weight is missing")))
    }

    /// `x` plus the module's bias, if it has one.
    pub(crate) fn biased(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        self.find(module, "bias").map_or(Ok(x), |bias| x.add(bias))
    }
}
