//! Turns groups of instructions into kernels, by following values that never need to reach memory.

use crate::{Chain, Gate, Kernel, Pass, Product, Products, Recurrent, Stage, Step};
use tensorite_base::{DType, Gives, Instruction, Op, Program, StorageKind, View};

/// Longer chains gain nothing more, and the limit keeps planning linear.
const MAX_LINKS: usize = 8;
/// A product runs where its last link is, and its operands stay in memory until then. So that is at most this many
/// instructions later: more than a layer has, but not the end of a backward pass.
const MAX_DELAY: usize = 64;

/// An instruction's index, and the input through which a value arrives in it.
pub(crate) type Link = (usize, usize);

/// An instruction, and the links that its result passes along.
#[derive(Clone)]
pub(crate) struct Path {
    pub head: usize,
    pub links: Vec<Link>,
}

impl Path {
    pub(crate) fn instructions(&self) -> impl Iterator<Item = usize> + '_ {
        [self.head].into_iter().chain(self.links.iter().map(|link| link.0))
    }

    pub(crate) fn last(&self) -> usize {
        self.links.last().map_or(self.head, |link| link.0)
    }
}

/// A program, with who reads and writes each storage.
pub(crate) struct Flow<'a> {
    program: &'a Program,
    writers: Vec<Vec<usize>>,
    readers: Vec<Vec<Link>>,
}

impl<'a> Flow<'a> {
    pub(crate) fn of(program: &'a Program) -> Self {
        let storages = program.storages().len();
        let mut flow = Self { program, writers: vec![Vec::new(); storages], readers: vec![Vec::new(); storages] };
        for (index, instruction) in program.instructions().iter().enumerate() {
            if !instruction.output.is_empty() {
                flow.writers[instruction.output.storage.0].push(index);
                for (slot, input) in instruction.inputs.iter().enumerate() {
                    flow.readers[input.storage.0].push((index, slot));
                }
            }
        }
        flow
    }

    pub(crate) fn instruction(&self, index: usize) -> &'a Instruction {
        &self.program.instructions()[index]
    }

    pub(crate) fn is_product(&self, index: usize) -> bool {
        matches!(self.instruction(index).op, Op::MatMul | Op::ExpertMatMul)
    }

    fn is_temporary(&self, view: &View) -> bool {
        self.program.storages()[view.storage.0].kind == StorageKind::Temporary
    }

    /// The users of an instruction's result, if they all take it whole and in order, and nobody else can see it.
    pub(crate) fn users(&self, index: usize) -> Option<&[Link]> {
        let result = &self.instruction(index).output;
        let users = &self.readers[result.storage.0];
        let takes_whole = |&(user, slot): &Link| {
            let view = &self.instruction(user).inputs[slot];
            user > index && view.dtype == result.dtype && view.is_contiguous() && view.span() == result.span()
        };
        let private = self.is_temporary(result) && self.writers[result.storage.0].len() == 1;
        (private && result.dtype == DType::F32 && result.is_contiguous() && users.iter().all(takes_whole))
            .then_some(users)
    }

    /// Follows a result for as long as it has one user that is `free`.
    pub(crate) fn follow(&self, head: usize, free: impl Fn(usize) -> bool) -> Path {
        let (mut path, mut has_waited) = (Path { head, links: Vec::new() }, false);
        while let Some(&[(user, slot)]) = self.users(path.last())
            && path.links.len() < MAX_LINKS
            && (user - head <= MAX_DELAY || !self.is_product(head))
            && free(user)
            && self.chain(&[(user, slot)]).is_some()
        {
            // A long sum of products would keep all its terms in memory until the last was made. So a path waits for
            // one, and the next starts a path of its own.
            let waits = self.awaits_product(user, path.last());
            if waits && has_waited {
                break;
            }
            has_waited |= waits;
            path.links.push((user, slot));
        }
        path
    }

    /// Whether an instruction reads the result of a product that comes after `since`.
    fn awaits_product(&self, index: usize, since: usize) -> bool {
        let mut writers =
            self.instruction(index).inputs.iter().filter_map(|input| self.writers[input.storage.0].last());
        writers.any(|&writer| (since + 1..index).contains(&writer) && self.is_product(writer))
    }

    /// This product and the next few that read the same input, and the same experts.
    pub(crate) fn siblings(&self, product: usize, most: usize) -> impl Iterator<Item = usize> + '_ {
        let first = self.instruction(product);
        let readers = &self.readers[first.inputs[0].storage.0];
        let later = readers[readers.partition_point(|link| link.0 < product)..].iter().take(most);
        later.filter(|link| link.1 == 0).map(|link| link.0).filter(move |&index| {
            let other = self.instruction(index);
            other.op == first.op && other.inputs[0] == first.inputs[0] && other.inputs.get(2) == first.inputs.get(2)
        })
    }

    fn chain(&self, links: &[Link]) -> Option<Chain> {
        Chain::of(&links.iter().map(|&(index, slot)| (self.instruction(index), slot)).collect::<Vec<_>>())
    }

    fn stages(&self, links: &[Link]) -> Option<Vec<Stage>> {
        links.iter().map(|&(index, slot)| Stage::of(self.instruction(index), slot)).collect()
    }

    /// The step of a path that starts with a stage, a reduction or a choice of rows.
    pub(crate) fn chain_step(&self, path: &Path) -> Option<Step> {
        let head = self.instruction(path.head);
        let input = head.inputs[0];
        let kernel = match head.op {
            Op::Reduce { op, axis } => Kernel::Reduce { op, axis, input, chain: self.chain(&path.links)? },
            // Other tables may be packed weights, which only a kernel of their own can read.
            Op::GetRows if input.dtype == DType::F32 && self.is_temporary(&input) => {
                Kernel::Chain(Pass { input, rows: Some(head.inputs[1]), chain: self.chain(&path.links)? })
            }
            _ => Kernel::Chain(Pass {
                input,
                rows: None,
                chain: self.chain(&[&[(path.head, 0)], &path.links[..]].concat())?,
            }),
        };
        Some(Step { instructions: path.instructions().collect(), kernel })
    }

    /// The step of sibling products, each with its path, after the path that computes their input.
    pub(crate) fn products_step(&self, prologue: Option<&Path>, paths: &[Path]) -> Option<Step> {
        let mut products = Vec::new();
        let mut gates = Vec::new();
        let mut instructions: Vec<_> = prologue.into_iter().flat_map(Path::instructions).collect();
        // Where two paths meet, the earlier product becomes the gate of the later one.
        for (position, path) in paths.iter().enumerate().rev() {
            if gates.contains(&path.head) {
                continue;
            }
            let mut product = self.product(path)?;
            instructions.extend(path.instructions());
            let meeting = paths[..position].iter().find_map(|other| {
                let meets = |(at, link): (usize, &Link)| Some((at, path.links.iter().position(|l| l.0 == link.0)?));
                other.links.iter().enumerate().find_map(meets).map(|meeting| (other, meeting))
            });
            if let Some((other, (gate_links, stage))) = meeting {
                let gate = Path { head: other.head, links: other.links[..gate_links].to_vec() };
                product.gate = Some(self.gate(&gate, &mut product, stage)?);
                instructions.extend(gate.instructions());
                gates.push(gate.head);
            }
            products.insert(0, product);
        }
        instructions.sort_unstable();
        if instructions.windows(2).any(|pair| pair[0] == pair[1]) {
            return None;
        }
        let mut products = Products::of(self.instruction(paths.first()?.head), products);
        if let Some(path) = prologue {
            products.input = self.instruction(path.head).inputs[0];
            products.prologue = self.stages(&[&[(path.head, 0)], &path.links[..]].concat())?;
        }
        Some(Step { instructions, kernel: Kernel::Products(products) })
    }

    fn product(&self, path: &Path) -> Option<Product> {
        Some(Product { weight: self.instruction(path.head).inputs[1], gate: None, epilogue: self.epilogue(path)? })
    }

    fn epilogue(&self, path: &Path) -> Option<Chain> {
        match path.links[..] {
            [] => Some(Chain::storing(self.instruction(path.head).output)),
            _ => self.chain(&path.links),
        }
    }

    /// The instruction that stores the states of the recurrence whose results this one gives, if it is the next to
    /// touch them.
    pub(crate) fn states_of(&self, results: usize) -> Option<usize> {
        let own = self.instruction(results);
        let Op::Recurrence(recurrence, Gives::Results) = own.op else { return None };
        let op = Op::Recurrence(recurrence, Gives::States);
        let writers = &self.writers[own.inputs[op.updates()?].storage.0];
        let next = writers.get(writers.partition_point(|&writer| writer < results)).copied();
        next.filter(|&next| self.instruction(next).op == op && self.instruction(next).inputs == own.inputs)
    }

    /// The step of a path that starts with a recurrence's results, and of the instruction that stores its states.
    pub(crate) fn recurrent_step(&self, path: &Path, states: Option<usize>) -> Option<Step> {
        let own = Recurrent::of(self.instruction(path.head)).filter(|own| !own.stores_states)?;
        let kernel = Recurrent { results: Some(self.epilogue(path)?), stores_states: states.is_some(), ..own };
        let mut instructions: Vec<_> = path.instructions().chain(states).collect();
        instructions.sort_unstable();
        Some(Step { instructions, kernel: Kernel::Recurrent(kernel) })
    }

    /// Makes `path`'s result the operand of one stage of `product`.
    fn gate(&self, path: &Path, product: &mut Product, stage: usize) -> Option<Gate> {
        let weight = self.instruction(path.head).inputs[1];
        let Stage::Binary { operand, .. } = product.epilogue.stages.get_mut(stage)? else { return None };
        *operand = None;
        (weight.shape == product.weight.shape).then_some(Gate { weight, stages: self.stages(&path.links)? })
    }
}
