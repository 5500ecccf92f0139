//! Log-probabilities on a GPU: of each row of logits, only the likeliest few and the row's total cross to the host.
//!
//! Sorting a vocabulary is slow, and finding maxima is not. The `k` largest values lie in the `k` blocks with the largest
//! maxima, so each round keeps only those blocks, until the row is short.

use tensorite::{DType, Padding, Result, Value};
use tensorite_text::LogProbabilities;

/// The GPUs rank a row of up to this many values in one pass.
const SHORT_ROW: usize = 1024;

/// The likeliest tokens of one row.
pub(crate) struct Shortlist {
    /// With their logits, best first.
    tokens: Vec<(u32, f32)>,
    /// The logarithm of the sum of `exp` over the row.
    log_total: f32,
    /// The logit of the token that was drawn.
    chosen: f32,
}

impl Shortlist {
    /// From a row of what [`shortlist`] gives.
    pub(crate) fn new(row: &[f32]) -> Self {
        let len = row.len() / 2 - 1;
        let tokens = row[..len].iter().map(|&id| id as u32).zip(row[len..].iter().copied()).collect();
        Self { tokens, log_total: row[2 * len], chosen: row[2 * len + 1] }
    }

    pub(crate) fn log_probabilities(&self, top: usize) -> LogProbabilities {
        LogProbabilities::of_shortlist(self.chosen, &self.tokens[..top.min(self.tokens.len())], self.log_total)
    }
}

/// For each row, `k` ids, their logits, the logarithm of the total, and the logit of its `chosen` token.
pub(crate) fn shortlist<'g>(logits: Value<'g>, k: usize, chosen: Value<'g>) -> Result<Value<'g>> {
    let (graph, rows) = (logits.graph(), logits.shape()[0]);
    let (mut values, mut ids) = (logits, graph.arange(logits.shape()[1])?.broadcast(&logits.shape())?);
    let mut whole = None;
    while values.shape()[1] > SHORT_ROW.max(4 * k) {
        let (len, block) = (values.shape()[1], values.shape()[1].div_ceil(SHORT_ROW.max(2 * k)).next_power_of_two());
        let blocks = |all: Value<'g>, filler| {
            let lacking = len.next_multiple_of(block) - len;
            all.pad(1, 0, lacking, Padding::Value(filler))?.reshape(&[rows, len.div_ceil(block), block])
        };
        let by_block = blocks(values, f32::NEG_INFINITY)?;
        whole.get_or_insert(by_block);
        let best = by_block.max(2)?.squeeze(2)?.top_k(k)?;
        ids = match values.shape() == logits.shape() {
            true => ((best.cast(DType::F32)?.unsqueeze(2)? * block as f32)? + graph.arange(block))?,
            false => blocks(ids, 0.0)?.get_rows(best)?,
        }
        .reshape(&[rows, k * block])?;
        values = by_block.get_rows(best)?.reshape(&[rows, k * block])?;
    }
    let order = values.top_k(k)?;
    let [ids, values] = [ids, values].map(|all| all.unsqueeze(2)?.get_rows(order)?.squeeze(2));
    // Summing each block first gives a single row enough parts to fill a GPU.
    let (values, whole) = (values?, whole.map_or_else(|| logits.unsqueeze(1), Ok)?);
    let best = values.slice(1, ..1)?;
    let total = (whole - best.unsqueeze(2))?.exp()?.sum(2)?.squeeze(2)?.sum(1)?;
    // A row that failed has a negative token.
    let chosen = chosen.cast(DType::F32)?.relu()?.cast(DType::I32)?.unsqueeze(1)?;
    ids?.concat(1, &[values, (total.log()? + best)?, logits.unsqueeze(2)?.get_rows(chosen)?.squeeze(2)?])
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensorite::{Graph, Registry, Session};

    #[test]
    fn the_lists_are_those_of_a_sort_for_any_vocabulary() -> Result<()> {
        let (device, random) = (Registry::built_in().device("cpu")?, &mut fastrand::Rng::with_seed(0));
        for (vocabulary, len) in [(50, 50), (1025, 1), (1025, 256), (49_152, 64), (151_669, 8), (151_669, 256)] {
            let (mut session, graph, width) = (Session::new(&device)?, Graph::new(), vocabulary + 3);
            let mut values = Vec::from_iter((0..2 * width).map(|_| (random.f32() * 6.0).exp() / 20.0));
            // The last token is the best but for the padding.
            (values[vocabulary - 1], values[vocabulary]) = (25.0, 99.0);
            let logits = graph.constant(&[2, width], &values)?.slice(1, ..vocabulary)?;
            graph.output("lists", shortlist(logits, len, graph.indices(&[2], &[7, -1])?)?)?;
            let mut plan = session.compile(&graph)?;
            let found: Vec<f32> = session.run(&mut plan).and_then(|()| session.read(plan.output("lists")?))?;
            for ((list, row), chosen) in
                found.chunks(2 * len + 2).map(Shortlist::new).zip(values.chunks(width)).zip([7, 0])
            {
                let mut sorted = row[..vocabulary].to_vec();
                sorted.sort_by(|a, b| b.total_cmp(a));
                assert!(list.tokens.iter().map(|&(id, _)| row[id as usize]).eq(sorted.iter().copied().take(len)));
                assert!(list.tokens.iter().all(|&(id, logit)| row[id as usize] == logit) && list.chosen == row[chosen]);
                let total: f64 = sorted.iter().map(|&logit| f64::from(logit).exp()).sum();
                assert!((f64::from(list.log_total) - total.ln()).abs() < 1e-4, "{vocabulary}");
            }
        }
        Ok(())
    }
}
