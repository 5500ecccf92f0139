//! Which instructions must keep their order, found from the bytes that they read and write.

use std::collections::BTreeMap;
use std::ops::Range;
use tensorite_base::Program;

/// More pieces and readers than any fusion looks at together.
const CROWD: usize = 32;

/// For each instruction, those that must run before and after it. Orders that follow from others may be left out.
pub(crate) struct Dependencies {
    pub before: Vec<Vec<usize>>,
    pub after: Vec<Vec<usize>>,
}

/// The last writer of some bytes, and their readers since.
#[derive(Clone, Default)]
struct Users {
    writer: Option<usize>,
    readers: Vec<usize>,
}

/// A storage's history: each entry holds from its offset to the next one's.
#[derive(Clone, Default)]
struct History(BTreeMap<usize, Users>);

impl History {
    /// The entries that cover exactly `span`, cut to fit.
    fn within(&mut self, span: Range<usize>) -> impl Iterator<Item = &mut Users> {
        for edge in [span.start, span.end] {
            if !self.0.contains_key(&edge) {
                let users = self.0.range(..edge).next_back().map(|(_, users)| users.clone());
                self.0.insert(edge, users.unwrap_or_default());
            }
        }
        self.0.range_mut(span).map(|(_, users)| users)
    }

    /// Records an access, and adds the instructions that it must follow to `before`.
    fn access(&mut self, span: Range<usize>, index: usize, writes: bool, before: &mut Vec<usize>) {
        // A read that meets a crowd counts as a write. That only adds order, and it clears the crowd, which keeps
        // the work linear.
        let crowd: usize = self.within(span.clone()).map(|users| 1 + users.readers.len()).sum();
        let writes = writes || crowd > CROWD;
        for users in self.within(span.clone()) {
            before.extend(users.writer);
            if writes { before.append(&mut users.readers) } else { users.readers.push(index) }
        }
        if writes {
            self.0.extract_if(span.clone(), |_, _| true).for_each(drop);
            self.0.insert(span.start, Users { writer: Some(index), readers: Vec::new() });
        }
    }
}

impl Dependencies {
    pub(crate) fn of(program: &Program) -> Self {
        let count = program.instructions().len();
        let mut found = Self { before: vec![Vec::new(); count], after: vec![Vec::new(); count] };
        let mut histories = vec![History::default(); program.storages().len()];
        for (index, instruction) in program.instructions().iter().enumerate() {
            let output = &instruction.output;
            if output.is_empty() {
                continue;
            }
            let before = &mut found.before[index];
            for input in instruction.inputs.iter().filter(|input| program.writes(input.storage) && !input.is_empty()) {
                histories[input.storage.0].access(input.span(), index, false, before);
            }
            histories[output.storage.0].access(output.span(), index, true, before);
            before.retain(|&earlier| earlier != index);
            before.sort_unstable();
            before.dedup();
            before.iter().for_each(|&earlier| found.after[earlier].push(index));
        }
        found
    }
}
