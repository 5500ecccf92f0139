//! Gives a plan its inputs while the step before it runs.
//!
//! The host may not write those then. It writes a copy, which a small graph puts in place, with the tokens that the
//! device has chosen meanwhile.

use super::step::{PENDING, Step, TOKENS};
use std::collections::HashMap;
use tensorite::{DType, Executable, Graph, Result, Session, Tensor};

pub(super) struct Staging {
    plan: Executable,
    /// All the inputs, end to end. In each token's place is a row of the chosen tokens.
    staged: Tensor,
    /// Where each starts. The tokens are first. The longest is last, since a page table is seldom full.
    starts: Vec<(String, usize)>,
    /// For each token, 1 if it is pending, and then the others' ids.
    known: Tensor,
}

impl Staging {
    /// For inputs that are all integers.
    pub(super) fn new(session: &mut Session, inputs: &HashMap<String, Tensor>, chosen: &Tensor) -> Result<Self> {
        let (graph, device, count) = (Graph::new(), chosen.device(), inputs[TOKENS].shape().elements());
        let mut inputs = Vec::from_iter(inputs.iter().map(|(name, tensor)| (name, tensor, tensor.shape().elements())));
        inputs.sort_by_key(|&(name, _, len)| (name != TOKENS, len, name));
        let staged = Tensor::zeros(device, DType::I32, &[inputs.iter().map(|input| input.2).sum()])?;
        let known = Tensor::zeros(device, DType::F32, &[2, count])?;
        let own = [("staged", &staged), ("known", &known), ("chosen", chosen)];
        let [all, terms, drawn] = own.map(|(name, tensor)| graph.input(name, tensor.dtype(), &tensor.shape()));
        let (all, terms, drawn) = (all?, terms?, drawn?.cast(DType::F32)?);

        let (mut starts, mut start) = (Vec::new(), 0);
        for &(name, tensor, len) in &inputs {
            let mut values = all.slice(0, start..start + len)?.reshape(&tensor.shape())?;
            if name == TOKENS {
                let [is_pending, others] = [0, 1].map(|row| terms.slice(0, row..row + 1)?.squeeze(0));
                // A row that failed has a negative token.
                values = ((drawn.take(0, values)?.relu()? * is_pending)? + others)?.cast(DType::I32)?;
            }
            graph.output(name, values)?;
            starts.push((name.clone(), start));
            start += len;
        }
        let mut plan = session.compile(&graph)?;
        own.into_iter().try_for_each(|(name, tensor)| plan.bind(name, tensor))?;
        inputs.into_iter().try_for_each(|(name, tensor, _)| plan.bind(name, tensor))?;
        Ok(Self { plan, staged, starts, known })
    }

    /// Has the device write a step's inputs after the work in flight, which must not hold an earlier call's.
    pub(super) fn start(&mut self, session: &mut Session, step: &Step) -> Result<()> {
        let (mut all, count) = (Vec::new(), step.shape.tokens);
        for (name, start) in &self.starts {
            all.resize(*start, 0);
            all.extend_from_slice(step.get(name));
        }
        let mut known = vec![0f32; 2 * count];
        for (index, word) in all[..count].iter_mut().enumerate() {
            let token = word.cast_unsigned();
            (*word, known[index], known[count + index]) = match token.checked_sub(PENDING) {
                Some(row) => (row.cast_signed(), 1.0, 0.0),
                None => (0, 0.0, token as f32),
            };
        }
        self.staged.write_bytes_at(0, bytemuck::cast_slice(&all))?;
        self.known.write_bytes_at(0, bytemuck::cast_slice(&known))?;
        session.run(&mut self.plan)
    }
}
