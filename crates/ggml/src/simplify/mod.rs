//! Rewrites what llama.cpp's graphs say into forms that fuse. For one token, each step costs a GPU as much as reading
//! megabytes of weights.
//!
//! A rule changes how one instruction gets its result, or where its readers find that. What nobody reads then goes.

mod copies;
mod norms;
mod products;
mod routing;
#[cfg(test)]
mod tests;
mod views;

use tensorite_base::{DType, Instruction, Op, Program, Result, StorageKind, TensorType, View};

/// Says whether it applied to the instruction at an index.
type Rule = fn(&mut Draft, usize) -> Option<()>;

const RULES: [Rule; 12] = [
    routing::choose_by_scores,
    routing::share_by_softmax,
    routing::sum_for_each_share,
    routing::sort_only_the_chosen,
    routing::sum_the_experts,
    copies::store_in_pieces,
    copies::read_the_source,
    copies::write_the_destination,
    products::split_by_columns,
    norms::give_floats_their_own,
    norms::scale_after_the_product,
    norms::join_queries_and_keys,
];

/// A program with the same external storages, which it leaves with the same values but for rounding.
pub(crate) fn simplify(program: &Program) -> Result<Program> {
    let mut draft = Draft::default();
    program.storages().iter().for_each(|storage| _ = draft.program.add_storage(storage.kind, storage.bytes));
    draft.start_over(program.instructions().to_vec());
    RULES.into_iter().for_each(|rule| draft.apply(rule));
    draft.instructions.iter().try_for_each(|own| draft.program.push(own.op, &own.inputs, own.output))?;
    Ok(draft.program)
}

#[derive(Default)]
struct Draft {
    /// Only the storages, until the end.
    program: Program,
    instructions: Vec<Instruction>,
    /// For each storage, as they were before the current rule started.
    users: Vec<Users>,
    /// What the rule puts before the instruction that it is looking at.
    added: Vec<Instruction>,
}

/// Ascending indices of instructions, each once.
#[derive(Default)]
struct Users {
    writers: Vec<usize>,
    readers: Vec<usize>,
}

impl Draft {
    fn apply(&mut self, rule: Rule) {
        let mut additions = Vec::new();
        for index in 0..self.instructions.len() {
            if rule(self, index).is_some() {
                additions.push((index, std::mem::take(&mut self.added)));
            }
            self.added.clear();
        }
        if !additions.is_empty() {
            let count = self.instructions.len() + additions.iter().map(|own| own.1.len()).sum::<usize>();
            let (mut additions, mut all) = (additions.into_iter().peekable(), Vec::with_capacity(count));
            for (index, instruction) in std::mem::take(&mut self.instructions).into_iter().enumerate() {
                if let Some((_, added)) = additions.next_if(|own| own.0 == index) {
                    all.extend(added);
                }
                all.push(instruction);
            }
            self.start_over(all);
        }
    }

    /// Keeps the instructions that are needed, and finds who uses each storage.
    fn start_over(&mut self, mut instructions: Vec<Instruction>) {
        let mut is_read: Vec<_> = self.program.storages().iter().map(|own| own.kind == StorageKind::External).collect();
        // The lists keep their memory, since there are thousands.
        self.users.resize_with(is_read.len(), Users::default);
        for users in &mut self.users {
            users.writers.clear();
            users.readers.clear();
        }
        let mut needed = Vec::from_iter(instructions.iter().rev().map(|own| {
            let is_needed = is_read[own.output.storage.0];
            own.inputs.iter().for_each(|input| is_read[input.storage.0] |= is_needed);
            is_needed
        }));
        instructions.retain(|_| needed.pop() == Some(true));
        self.instructions = instructions;
        for (index, Instruction { inputs, output, .. }) in self.instructions.iter().enumerate() {
            self.users[output.storage.0].writers.push(index);
            for input in inputs {
                let readers = &mut self.users[input.storage.0].readers;
                readers.extend((readers.last() != Some(&index)).then_some(index));
            }
        }
    }

    fn readers(&self, view: View) -> impl Iterator<Item = &Instruction> {
        self.users[view.storage.0].readers.iter().map(|&reader| &self.instructions[reader])
    }

    /// The instructions that write a view's storage, if it is a temporary.
    fn writers(&self, view: View) -> &[usize] {
        let is_temporary = self.program.storages()[view.storage.0].kind == StorageKind::Temporary;
        if is_temporary { &self.users[view.storage.0].writers } else { &[] }
    }

    /// The one instruction that writes the temporary in which a view lies, if the instruction at `now` could do that
    /// work instead: its inputs have not changed by then.
    fn source(&self, view: View, now: usize) -> Option<Instruction> {
        let &[writer] = self.writers(view) else { return None };
        (writer < now && self.can_wait(writer, now)).then(|| self.instructions[writer].clone())
    }

    /// The same, if the view has all of that instruction's `f32` results, in order.
    fn maker(&self, view: View, now: usize) -> Option<Instruction> {
        let is_whole = |own: &View| own.dtype == DType::F32 && own.is_contiguous() && own.span() == view.span();
        self.source(view, now).filter(|maker| is_whole(&view) && is_whole(&maker.output))
    }

    /// The same, if nothing else wants them.
    fn own_maker(&self, view: View, now: usize) -> Option<Instruction> {
        self.maker(view, now).filter(|_| self.readers(view).count() == 1)
    }

    fn can_wait(&self, index: usize, until: usize) -> bool {
        self.instructions[index].inputs.iter().all(|input| {
            let writers = &self.users[input.storage.0].writers;
            writers.get(writers.partition_point(|&writer| writer < index)).is_none_or(|&writer| writer >= until)
        })
    }

    /// Adds an instruction, and gives its result in a new temporary.
    fn value(&mut self, op: Op, inputs: &[View]) -> Option<View> {
        let ty: TensorType = op.infer(&Vec::from_iter(inputs.iter().map(View::ty))).ok()?;
        let output = self.program.add_tensor(StorageKind::Temporary, ty).ok()?;
        self.users.push(Users::default());
        self.added.push(Instruction { op, inputs: inputs.into(), output });
        Some(output)
    }

    /// Puts another instruction at an index, unless its output would overwrite an input too early.
    fn replace(&mut self, index: usize, op: Op, inputs: &[View], output: View) -> Option<()> {
        let instruction = Instruction { op, inputs: inputs.into(), output };
        instruction.check().ok().map(|()| self.instructions[index] = instruction)
    }

    /// Has the instructions from `now` on read the second view of each pair for the first, if all of them can. Each
    /// first view lies in a temporary that nothing writes again.
    fn redirect(&mut self, now: usize, pairs: &[(View, View)]) -> Option<()> {
        let mut changes = Vec::new();
        for (old, _) in pairs {
            for &reader in self.users[old.storage.0].readers.iter().filter(|&&reader| reader >= now) {
                for (slot, &input) in self.instructions[reader].inputs.iter().enumerate() {
                    if input.storage == old.storage {
                        changes.push((
                            reader,
                            slot,
                            pairs.iter().find_map(|&(from, to)| views::moved(input, from, to))?,
                        ));
                    }
                }
            }
        }
        changes.into_iter().for_each(|(reader, slot, view)| self.instructions[reader].inputs[slot] = view);
        Some(())
    }

    /// The ranges of columns that are read of an instruction's result, in order and apart, if it alone writes a
    /// temporary.
    fn read_columns(&self, index: usize) -> Option<Vec<std::ops::Range<usize>>> {
        let result = self.instructions[index].output;
        (self.writers(result) == [index] && result.is_contiguous()).then_some(())?;
        let views = self.readers(result).flat_map(|own| &own.inputs).filter(|own| own.storage == result.storage);
        let mut ranges = views.map(|&view| views::columns(view, result)).collect::<Option<Vec<_>>>()?;
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let meets = next.start < last.end;
            last.end = if meets { last.end.max(next.end) } else { last.end };
            meets
        });
        Some(ranges)
    }
}
