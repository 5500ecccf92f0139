//! The device's part of sampling: of each row of logits, only the likeliest few and the row's total cross to the host.
//!
//! Sorting a vocabulary is slow, and finding maxima is not. The `k` largest values lie in the `k` blocks with the largest
//! maxima, so each round keeps only those blocks, until the row is short.

use std::collections::hash_map::{Entry, HashMap};
use tensorite::{DType, Executable, Graph, Padding, Result, Session, Tensor, Value};

/// The GPUs rank a row of up to this many values in one pass.
const SHORT_ROW: usize = 1024;

const LOGITS: &str = "logits";
const RESULT: &str = "shortlist";

/// The likeliest tokens of one row.
pub(crate) struct Shortlist {
    /// With their logits, best first.
    pub(crate) tokens: Vec<(u32, f32)>,
    /// The logarithm of the sum of `exp` over the row. It is not finite if a logit is NaN or infinity.
    pub(crate) log_total: f32,
}

/// Plans by their number of rows and the length of their lists.
#[derive(Default)]
pub(crate) struct Shortlists {
    plans: HashMap<[usize; 2], Executable>,
    started: Option<[usize; 2]>,
}

impl Shortlists {
    /// Starts to list up to `len` of the first `vocabulary` tokens in each row.
    pub(crate) fn start(
        &mut self,
        session: &mut Session,
        logits: &Tensor,
        vocabulary: usize,
        len: usize,
    ) -> Result<()> {
        let key = [logits.shape()[0], len.min(vocabulary)];
        let plan = match self.plans.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let graph = Graph::new();
                let rows = graph.input(LOGITS, DType::F32, &logits.shape())?.slice(1, ..vocabulary)?;
                graph.output(RESULT, shortlist(rows, key[1])?)?;
                place.insert(session.compile_placed(&graph, |_| Some(logits.device().clone()))?)
            }
        };
        plan.bind(LOGITS, logits)?;
        session.run(plan).map(|()| self.started = Some(key))
    }

    /// Waits for the lists that were started, if any were.
    pub(crate) fn finish(&mut self, session: &mut Session) -> Result<Vec<Shortlist>> {
        let Some(key @ [_, len]) = self.started.take() else { return Ok(Vec::new()) };
        let values: Vec<f32> = session.read(self.plans[&key].output(RESULT)?)?;
        let list = |row: &[f32]| Shortlist {
            tokens: row[..len].iter().map(|&id| id as u32).zip(row[len..].iter().copied()).collect(),
            log_total: row[2 * len],
        };
        Ok(values.chunks(2 * len + 1).map(list).collect())
    }
}

/// For each row, `k` ids, their logits, and the logarithm of the total.
fn shortlist<'g>(logits: Value<'g>, k: usize) -> Result<Value<'g>> {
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
    ids?.concat(1, &[values, (total.log()? + best)?])
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensorite::Registry;

    #[test]
    fn the_lists_are_those_of_a_sort_for_any_vocabulary() -> Result<()> {
        let (device, random) = (Registry::built_in().device("cpu")?, &mut fastrand::Rng::with_seed(0));
        for (vocabulary, len) in [(50, 64), (1025, 1), (1025, 128), (49_152, 64), (151_669, 1), (151_669, 128)] {
            let (mut session, mut lists, width) = (Session::new(&device)?, Shortlists::default(), vocabulary + 3);
            let mut values = Vec::from_iter((0..3 * width).map(|_| (random.f32() * 6.0).exp() / 20.0));
            // The last token is the best but for the padding, and one row is damaged.
            (values[vocabulary - 1], values[vocabulary], values[2 * width + 7]) = (25.0, 99.0, f32::NAN);
            lists.start(&mut session, &Tensor::from_slice(&device, &[3, width], &values)?, vocabulary, len)?;
            let found = lists.finish(&mut session)?;
            for (list, row) in found.iter().zip(values.chunks(width)).take(2) {
                let mut sorted = row[..vocabulary].to_vec();
                sorted.sort_by(|a, b| b.total_cmp(a));
                assert!(list.tokens.iter().map(|&(id, _)| row[id as usize]).eq(sorted.iter().copied().take(len)));
                assert!(list.tokens.iter().all(|&(id, logit)| row[id as usize] == logit));
                let total: f64 = sorted.iter().map(|&logit| f64::from(logit).exp()).sum();
                assert!((f64::from(list.log_total) - total.ln()).abs() < 1e-4, "{vocabulary}");
            }
            assert!(found[2].log_total.is_nan());
        }
        Ok(())
    }
}
