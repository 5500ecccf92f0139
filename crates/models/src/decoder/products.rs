//! A module's weights applied to a value, with its pieces, scale and bias, and as the adapter changes it.

use super::Decoder;
use crate::adapter::{DOWN, REPLACEMENT, UP};
use tensorite::{Result, Value};
use tensorite_families::{Joint, lora};

/// Its `.scale` is the gain of Gemma 4's norm before it, and no factor of the matrix.
pub(super) const ROUTER: &str = "ffn_gate_inp";

/// What a module's matrix, or its `chosen` experts, were multiplied by.
pub(crate) struct Operand<'g> {
    pub(crate) module: String,
    pub(crate) x: Value<'g>,
    pub(crate) chosen: Option<Value<'g>>,
}

impl<'g> Decoder<'g> {
    pub(super) fn norm(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        let normed = if self.model.has_layer_norms { Value::layer_norm } else { Value::rms_norm };
        self.modules.biased(normed(x, self.model.norm_eps)?.mul(self.gain(module)?)?, module)
    }

    pub(super) fn gain(&self, module: &str) -> Result<Value<'g>> {
        self.modules.find(module, &format!("weight.{REPLACEMENT}")).map_or_else(|| self.modules.weight(module), Ok)
    }

    pub(super) fn rows(&self, table: &str, tokens: Value<'g>) -> Result<Value<'g>> {
        let rows = self.modules.weight(table)?.get_rows(tokens)?;
        self.adapted(rows, table, |down| down.get_rows(tokens), Value::linear)
    }

    pub(super) fn linear(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        self.modules.biased(self.product(x, module, module, None)?, module)
    }

    /// Each row of `x: [tokens, used, inputs]` through the expert that `chosen` names for it.
    pub(super) fn experts(&self, x: Value<'g>, module: &str, chosen: Value<'g>) -> Result<Value<'g>> {
        let product = self.product(x, module, module, Some(chosen))?;
        self.modules.find(module, "bias").map_or(Ok(product), |biases| product + of_experts(biases, chosen))
    }

    /// `x` times the matrix of `owner`, or its `chosen` experts, as the adapter changes it for `module`.
    pub(super) fn product(
        &self,
        x: Value<'g>,
        owner: &str,
        module: &str,
        chosen: Option<Value<'g>>,
    ) -> Result<Value<'g>> {
        let times = |x: Value<'g>, weight| chosen.map_or_else(|| x.linear(weight), |ids| x.expert_matmul(weight, ids));
        self.operands.iter().for_each(|all| all.borrow_mut().push(Operand { module: module.into(), x, chosen }));
        let name = format!("{owner}.weight");
        let pieces = self.layout.weights[&name].pieces(&name)?;
        let results = pieces.iter().map(|piece| times(x, self.modules.named(&piece.name).expect("it was declared")));
        let results = results.collect::<Result<Vec<_>>>()?;
        let mut result = results[0].concat(x.shape().len() - 1, &results[1..])?;
        if let Some(scale) = self.modules.find(owner, "scale").filter(|_| !owner.ends_with(ROUTER)) {
            result = result.mul(chosen.map_or(Ok(scale), |ids| of_experts(scale.unsqueeze(1)?, ids))?)?;
        }
        self.adapted(result, module, |down| times(x, down), times)
    }

    /// A module's result plus the adapter's changes to it, and to the joints that it is part of. `narrow` applies the
    /// first half of a pair.
    fn adapted(
        &self,
        mut result: Value<'g>,
        module: &str,
        narrow: impl Fn(Value<'g>) -> Result<Value<'g>>,
        times: impl Fn(Value<'g>, Value<'g>) -> Result<Value<'g>>,
    ) -> Result<Value<'g>> {
        let (mut module, mut path) = (module, Vec::new());
        loop {
            if let [Some(down), Some(up)] = [DOWN, UP].map(|half| self.modules.find(module, &format!("weight.{half}")))
            {
                let scale = lora::scale(self.layout.alpha, up.shape().row_len());
                let up = path.iter().rev().try_fold(up, |up, &(joint, part)| rows_of_part(up, joint, part))?;
                result = times(narrow(down)?.affine(scale, 0.0)?, up)?.add(result)?;
            }
            let Some((joint, part)) = self.model.joint_of(module) else { return Ok(result) };
            path.push((joint, part));
            module = &joint.whole;
        }
    }
}

/// The rows of `table: [experts, len]` that `chosen: [tokens, used]` names.
fn of_experts<'g>(table: Value<'g>, chosen: Value<'g>) -> Result<Value<'g>> {
    let ids = chosen.shape();
    table.get_rows(chosen.reshape(&[ids.elements()])?)?.reshape(&[ids[0], ids[1], table.shape().row_len()])
}

fn rows_of_part<'g>(whole: Value<'g>, joint: &Joint, part: usize) -> Result<Value<'g>> {
    let (shape, rows) = (whole.shape(), joint.parts[part].1.clone());
    let (outer, columns) = (&shape[..shape.len() - 2], shape.row_len());
    let grouped = whole.reshape(&[outer, &[joint.groups, joint.period(), columns]].concat())?;
    grouped.slice(outer.len() + 1, rows.clone())?.reshape(&[outer, &[joint.groups * rows.len(), columns]].concat())
}
