//! The layer for multi-token prediction, between the model's own embedding and head.

use super::{Decoder, HIDDEN, LOGITS, NORMED, Scope, TOKENS};
use crate::runner::step::Rows;
use tensorite::{DType, Result};
use tensorite_families::DRAFT_MODULES;

impl Decoder<'_> {
    /// Each position has its hidden state and the token after it. Wanted rows also give their own hidden states, from
    /// which the layer can guess once more.
    pub(super) fn draft(&mut self, rows: Rows) -> Result<()> {
        let (graph, count, layer) = (self.graph, self.positions.shape()[0], self.model.layers.len());
        let embedded = self.embed(graph.input(TOKENS, DType::I32, &[count])?)?;
        let hidden = graph.input(HIDDEN, DType::F32, &[count, self.model.width])?;
        let (scope, [joining, token_norm, hidden_norm, last_norm]) = (Scope { decoder: self, layer }, DRAFT_MODULES);
        let both = scope.norm(embedded, token_norm)?.concat(1, &[scope.norm(hidden, hidden_norm)?])?;
        let x = self.layer(scope.linear(both, joining)?, layer, true)?;
        if rows == Rows::None {
            return Ok(());
        }
        let has_own = scope.parameter(&format!("{last_norm}.weight")).is_some();
        let normed = || if has_own { scope.norm(x, last_norm) } else { self.output_norm(x) };
        graph.output(NORMED, normed()?)?;
        graph.output(LOGITS, self.logits(normed()?)?).map(drop)
    }
}
