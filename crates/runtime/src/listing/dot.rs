//! A run as a drawing, in Graphviz's language.

use super::{Origin, Part};
use crate::{RunInfo, Step, text::printable};
use std::collections::{BTreeSet, HashMap};
use tensorite_base::Op;
use tensorite_graph::Role;

/// One for each of a session's devices, by turns. They are pale, so that black text can be read on them.
const COLOURS: [&str; 6] = ["#cfe2f3", "#d9ead3", "#fce5cd", "#d9d2e9", "#f4cccc", "#fff2cc"];

/// Graphviz refuses longer strings, and a character may take up to 6 bytes once it is escaped.
const LONGEST_LINE: usize = 1000;

/// What has more readers, as positions do, is drawn again beside each. Edges that pass all the layers of a model take
/// Graphviz many minutes to lay out.
const MOST_READERS: usize = 4;

impl RunInfo {
    /// The steps and ports as a graph for Graphviz's `dot`. A step is a box in its device's colour that lists the ops
    /// which it fuses, and a copy between devices is dashed.
    pub fn to_dot(&self) -> String {
        let colour = |device: usize| COLOURS[device % COLOURS.len()];
        let is_opaque = |step: &Step| step.source.is_none() && step.info.instructions.is_empty();
        let (mut lines, mut edges, mut ports) = (Vec::new(), Vec::new(), BTreeSet::new());
        let (flows, mut readers) = (self.flows(), HashMap::<_, usize>::new());
        flows.iter().flat_map(|flow| &flow.reads).for_each(|&(origin, _)| *readers.entry(origin).or_default() += 1);
        for (number, (step, flow)) in self.steps.iter().zip(flows).enumerate() {
            let mut text = vec![format!("#{number} {}", step.place())];
            match step.info.instructions.len() {
                0 | 1 => text.push(step.info.label.clone()),
                _ => text.extend(self.instructions(step).map(|own| match (own.op, &own.inputs[..]) {
                    (Op::MatMul | Op::ExpertMatMul, [_, w, ..]) => format!("{} {}", own.op.name(), w.ty()),
                    (op, _) => op.name().to_owned(),
                })),
            }
            let (style, fill) = match &step.part {
                Part::Copy(copy) => ("dashed,filled", colour(copy.to)),
                Part::Kernel { device } => ("filled", colour(*device)),
                Part::Host { .. } => ("filled", "#eeeeee"),
            };
            lines.push(format!("s{number} [label={}, style=\"{style}\", fillcolor=\"{fill}\"]", label(&text)));

            for &(origin, ty) in &flow.reads {
                let twin = if readers[&origin] > MOST_READERS { format!("_{number}") } else { String::new() };
                edges.push(match origin {
                    Origin::Step(from) => {
                        if !twin.is_empty() {
                            lines.push(format!("s{from}{twin} [label=\"#{from}\", shape=plain]"));
                        }
                        let ty = ty.map(|ty| format!(" [label=\" {ty}\"]")).unwrap_or_default();
                        format!("s{from}{twin} -> s{number}{ty}")
                    }
                    Origin::Port(storage) => {
                        let edge = format!("p{}{twin} -> s{number}", storage.0);
                        ports.insert((storage, twin));
                        edge
                    }
                });
            }
            // Of a back end that does not name its steps' instructions, only the order is known.
            if let Some(before) =
                number.checked_sub(1).filter(|&before| self.steps[before..=number].iter().any(is_opaque))
            {
                edges.push(format!("s{before} -> s{number} [style=dotted]"));
            }
            edges.extend(flow.ports.iter().map(|storage| format!("s{number} -> p{}", storage.0)));
            ports.extend(flow.ports.iter().map(|&storage| (storage, String::new())));
        }
        for (storage, twin) in ports {
            let (port, home) = &self.outline.ports[&storage];
            let (name, shape) = match port.role {
                Role::Constant => ("constant", "note"),
                Role::State => (&port.name[..], "cylinder"),
                _ => (&port.name[..], "ellipse"),
            };
            let (text, fill) = (label(&[name.to_owned(), port.ty.to_string()]), colour(*home));
            let id = storage.0;
            lines.push(format!("p{id}{twin} [label={text}, shape={shape}, style=filled, fillcolor=\"{fill}\"]"));
        }
        let body = String::from_iter(lines.iter().chain(&edges).map(|line| format!("  {line};\n")));
        format!("digraph {{\n  node [shape=box, fontname=Helvetica];\n  edge [fontname=Helvetica];\n{body}}}\n")
    }
}

/// Lines as one quoted string. Graphviz would obey quotes, backslashes and HTML's entities.
fn label(lines: &[String]) -> String {
    let escape = |line: &String| {
        let mut line = printable(line);
        if let Some((end, _)) = line.char_indices().nth(LONGEST_LINE) {
            line.replace_range(end.., "…");
        }
        line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
    };
    format!("\"{}\"", Vec::from_iter(lines.iter().map(escape)).join("\\n"))
}
