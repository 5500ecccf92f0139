//! Whether a device can compute a node. ggml asks the same about every layer, each time that it builds a graph.

use crate::content::Speller;
use crate::graph::Tensor;
use crate::translate;
use rustc_hash::FxHashMap;
use tensorite_base::{Device, catch_panic};

/// The answers that are remembered before all are forgotten. A model's graph needs about a hundred.
const CAPACITY: usize = 1 << 12;

#[derive(Default)]
pub(crate) struct Support {
    speller: Speller,
    answers: FxHashMap<Box<[u64]>, bool>,
}

impl Support {
    /// The answer comes from the translation that would run.
    pub(crate) fn can_compute(&mut self, device: &dyn Device, node: &Tensor) -> bool {
        let content = self.speller.alone(node);
        if let Some(&answer) = self.answers.get(content) {
            return answer;
        }
        let supported =
            || translate::alone(node, device.info())?.instructions().iter().try_for_each(|own| device.supports(own));
        let answer = catch_panic(supported).is_ok();
        if self.answers.len() == CAPACITY {
            self.answers.clear();
        }
        self.answers.insert(content.into(), answer);
        answer
    }
}
