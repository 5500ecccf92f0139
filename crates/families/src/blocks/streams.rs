//! Hyper-connections (Zhu et al., 2024), as Qwen has them. A token has several hidden states, its *streams*. A block
//! reads their gated mean, and adds its result to each with a weight.

use super::{Branch, Declare, Norm};
use crate::{Builder, keys::Keys};
use tensorite_base::Result;

/// The module that merges the streams for the output matrix, in place of a norm.
pub const OUTPUT_CONNECTION: &str = "output_hc";

/// The sizes of hyper-connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Streams {
    /// How many a token has.
    pub count: usize,
    /// The width between the two matrices that give the gates.
    pub rank: usize,
}

impl Builder<'_> {
    pub(crate) fn streams(&mut self) -> Result<()> {
        let (keys, key) = (self.keys, "hyper_connection.count");
        let count = keys.within(key, keys.required(key, Keys::count)?, 2, crate::keys::MAX_COUNT)?;
        self.model.streams = Some(Streams { count, rank: keys.required("hyper_connection.low_rank", Keys::size)? });
        Ok(())
    }

    /// A block behind the connection that has these names in GGUF and in a folder.
    pub(crate) fn connected(&mut self, name: &'static str, source: &str, block: impl Declare) -> Branch {
        let Streams { count, rank } = self.model.streams.expect("the family has read them");
        self.stream_gates(name, source);
        let [down, inject] = ["down", "inject"].map(|part| format!("{name}_{part}"));
        self.linear(&inject, &format!("{source}.block_inject_weight"), [count, self.model.hidden()]);
        self.joint(&format!("{down}_inject"), 1, &[(&down, rank), (&inject, count)]);
        Branch { connection: Some(name), ..self.between(None, block, None) }
    }

    /// The half of a connection that reads the streams.
    pub(crate) fn stream_gates(&mut self, name: &str, source: &str) {
        let (rank, hidden) = (self.model.streams.expect("the family has read them").rank, self.model.hidden());
        self.stream_norm(&format!("{name}_norm"), &format!("{source}.hc_norm"));
        self.linear(&format!("{name}_down"), &format!("{source}.input_mix_weight_down"), [rank, hidden]);
        self.linear(&format!("{name}_up"), &format!("{source}.input_mix_weight_up"), [hidden, rank]);
    }

    /// A norm of each stream, with gains of its own. A file has those end to end, or as rows.
    pub(crate) fn stream_norm(&mut self, name: &str, source: &str) {
        let (gains, hidden, width) = (format!("{name}.weight"), self.model.hidden(), self.model.width);
        self.named_norm(name, source, hidden);
        if let Some(rows) = self.stored(&gains).filter(|shape| *shape == [hidden / width, width]) {
            self.tensor(&gains).shape = rows;
        }
    }

    /// What comes before the output matrix.
    pub(crate) fn output_norm(&mut self) {
        let (norm @ Norm(_, source), first) = (self.model.output_norm, self.model.tensors.len());
        match self.model.streams {
            None => self.norm(norm, self.model.width),
            Some(_) => self.stream_gates(OUTPUT_CONNECTION, source),
        }
        // New adapters change only the layers.
        self.model.tensors[first..].iter_mut().for_each(|tensor| tensor.is_adapted = false);
    }
}
