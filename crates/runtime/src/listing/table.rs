//! A run as a table, with a row for each step.

use crate::{MemoryUse, RunInfo, text::printable};
use std::fmt;

impl fmt::Display for RunInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![["step", "device", "ops", "does", "gives", "reads"].map(String::from)];
        for (number, (step, flow)) in self.steps.iter().zip(self.flows()).enumerate() {
            let ports = flow.ports.iter().filter_map(|&storage| self.outline.name(storage));
            let gives = Vec::from_iter(flow.results.iter().map(ToString::to_string).chain(ports)).join(", ");
            let ops = match step.info.instructions.len() {
                0 => "-".to_owned(),
                ops => ops.to_string(),
            };
            let (place, label) = (printable(&step.place()), printable(&step.info.label));
            rows.push([format!("#{number}"), place, ops, label, gives, self.origins(&flow)]);
        }
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max);
        // One long name must not push every row apart.
        let [a, b, c, d, e] = [0, 1, 2, 3, 4].map(|column| width(column).min(WIDEST));
        for [step, device, ops, does, gives, reads] in &rows {
            writeln!(
                f,
                "{}",
                format!("{step:>a$}  {device:b$}  {ops:>c$}  {does:d$}  {gives:e$}  {reads}").trim_end()
            )?;
        }

        let copies = self.steps.iter().filter(|step| step.source.is_some()).count();
        let fused = self.steps.iter().filter(|step| step.info.instructions.len() > 1).count();
        let (steps, ops) = (self.steps.len(), self.outline.program.instructions().len());
        write!(f, "\nOps: {ops}. Steps: {steps}, of which {fused} fused and {copies} between devices.")?;
        for MemoryUse { device, inputs, states, outputs, working, staging } in &self.memory {
            if [inputs, states, outputs, working, staging].iter().any(|&&bytes| bytes > 0) {
                write!(f, "\nBytes on {}: inputs {inputs}, states {states}, ", printable(device.name()))?;
                write!(f, "outputs {outputs}, working {working}, staging {staging}.")?;
            }
        }
        let mut fallbacks = Vec::from_iter(self.fallbacks.iter().map(|fallback| printable(&fallback.to_string())));
        fallbacks.sort_unstable();
        fallbacks.dedup();
        fallbacks.iter().try_for_each(|fallback| write!(f, "\n{fallback}"))
    }
}

/// The most characters that a column is padded to.
const WIDEST: usize = 100;
