//! The work of one step, as data. What a fusion adds to a product is a list of stages, never another kernel.

use tensorite_base::{BinaryOp, Gives, Instruction, Op, Recurrence, ReduceOp, Rope, UnaryOp, View};

/// What one step computes.
#[allow(clippy::large_enum_variant, reason = "a step has one kernel, and a box would hide it from patterns")]
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// One pass.
    Chain(Pass),
    /// Passes over as many values each, in order, with no ids, unary and binary stages, and sinks of floats.
    ///
    /// Each touches another's sink only through the very same view. So they may take turns on any piece of the values,
    /// while that is in the cache.
    Sweep(Vec<Pass>),
    /// Products of one input.
    Products(Products),
    /// [`Op::Reduce`], with its result passed along a chain. Alone, it is [`Single`](Self::Single).
    Reduce {
        /// How values combine.
        op: ReduceOp,
        /// The axis that is folded.
        axis: usize,
        /// The values.
        input: View,
        /// What becomes of the result.
        chain: Chain,
    },
    /// [`Op::Recurrence`]: its results, its states, or both in one pass.
    Recurrent(Recurrent),
    /// An instruction that takes part in no fusion.
    Single(Instruction),
}

/// One pass over the tokens of an [`Op::Recurrence`]. A kernel must read each value of a state before it stores there.
#[derive(Clone, Debug, PartialEq)]
pub struct Recurrent {
    /// What a token does to a state.
    pub recurrence: Recurrence,
    /// Its own inputs, without the four that follow.
    pub inputs: Vec<View>,
    /// The slots of states.
    pub states: View,
    /// Each sequence's first token.
    pub starts: View,
    /// The slot that each sequence starts from.
    pub from: View,
    /// The slot for each sequence's last state.
    pub to: View,
    /// What becomes of the results, if they are wanted.
    pub results: Option<Chain>,
    /// Whether the last states are stored.
    pub stores_states: bool,
}

impl Recurrent {
    /// The kernel of one instruction, if it is a recurrence.
    pub(crate) fn of(Instruction { op, inputs, output }: &Instruction) -> Option<Self> {
        let (&Op::Recurrence(recurrence, gives), Some((own, &[states, starts, from, to]))) =
            (op, inputs.split_last_chunk())
        else {
            return None;
        };
        let results = (gives == Gives::Results).then(|| Chain::storing(*output));
        let stores_states = results.is_none();
        Some(Self { recurrence, inputs: own.to_vec(), states, starts, from, to, results, stores_states })
    }
}

/// Float values, read in order and passed along a chain.
///
/// If it could be part of a [`Kernel::Sweep`], it may read its sink through the very same view.
#[derive(Clone, Debug, PartialEq)]
pub struct Pass {
    /// The values, or the table of [`Op::GetRows`].
    pub input: View,
    /// The ids of [`Op::GetRows`].
    pub rows: Option<View>,
    /// What becomes of the values.
    pub chain: Chain,
}

impl Pass {
    /// How many values there are.
    pub fn length(&self) -> usize {
        let mut shape = self.input.shape;
        if let Some(ids) = self.rows {
            shape[ids.rank() - 1] = ids.shape.row_len();
        }
        shape.elements()
    }

    fn views(&self) -> impl Iterator<Item = View> + '_ {
        self.chain.views().chain([self.input]).chain(self.rows)
    }
}

/// Stages that each map a tensor's values to as many others, and where the last of them go.
///
/// Values keep their row-major order from stage to stage, and each stage gives them its own shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    /// In order.
    pub stages: Vec<Stage>,
    /// Where the result goes.
    pub sink: Sink,
}

/// One link of a [`Chain`].
#[allow(clippy::large_enum_variant, reason = "a step has a few stages, and a box would only obscure them")]
#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    /// [`Op::Unary`].
    Unary(UnaryOp),
    /// [`Op::Binary`].
    Binary {
        /// The function.
        op: BinaryOp,
        /// Its other operand: a view, or with `None` the product's [`Gate`].
        operand: Option<View>,
        /// Whether the chain's values are the second operand.
        swapped: bool,
    },
    /// [`Op::RmsNorm`].
    RmsNorm {
        /// Added to the mean square.
        eps: f32,
        /// The length of a row.
        width: usize,
    },
    /// [`Op::Softmax`].
    Softmax {
        /// The length of a row.
        width: usize,
    },
    /// [`Op::Rope`].
    Rope {
        /// The rotation.
        rope: Rope,
        /// How many heads share a position.
        heads: usize,
        /// The length of a head.
        width: usize,
        /// One for each token, or in sections for each of its pairs.
        positions: View,
        /// Divisors of the frequencies.
        factors: Option<View>,
    },
}

/// Where a [`Chain`]'s values are stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Sink {
    /// The output, or the table of [`Op::SetRows`].
    pub view: View,
    /// The ids of [`Op::SetRows`].
    pub rows: Option<View>,
}

/// [`Op::MatMul`] or [`Op::ExpertMatMul`] of one input with one or more weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Products {
    /// The values that enter the prologue, or the products if there is none.
    pub input: View,
    /// Applied to the input first; typically a norm and its weight.
    pub prologue: Vec<Stage>,
    /// The shape in which the products read the prologue's result.
    pub shape: tensorite_base::Dims,
    /// The expert ids, for [`Op::ExpertMatMul`].
    pub experts: Option<View>,
    /// The products, which are independent of each other.
    pub products: Vec<Product>,
}

/// One of [`Products`].
#[derive(Clone, Debug, PartialEq)]
pub struct Product {
    /// The weights.
    pub weight: View,
    /// A second product, which one stage of the epilogue takes as its operand.
    pub gate: Option<Gate>,
    /// What becomes of the result.
    pub epilogue: Chain,
}

/// A product of the same shape as its [`Product`], which is never stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Gate {
    /// The weights.
    pub weight: View,
    /// Applied to the result; typically an activation.
    pub stages: Vec<Stage>,
}

impl Kernel {
    /// The kernel of one instruction alone.
    pub fn unfused(instruction: &Instruction) -> Self {
        let Instruction { op, inputs, output } = instruction;
        if matches!(op, Op::MatMul | Op::ExpertMatMul) {
            let epilogue = Chain::storing(*output);
            return Self::Products(Products::of(
                instruction,
                vec![Product { weight: inputs[1], gate: None, epilogue }],
            ));
        }
        match Chain::of(&[(instruction, 0)]) {
            Some(chain) => Self::Chain(Pass { input: inputs[0], rows: None, chain }),
            None => Recurrent::of(instruction).map_or_else(|| Self::Single(instruction.clone()), Self::Recurrent),
        }
    }

    /// Those of its [`views`](Self::views) that the kernel writes.
    pub fn sinks(&self) -> Vec<View> {
        match self {
            Self::Chain(Pass { chain, .. }) | Self::Reduce { chain, .. } => vec![chain.sink.view],
            Self::Sweep(passes) => passes.iter().map(|pass| pass.chain.sink.view).collect(),
            Self::Products(all) => all.products.iter().map(|product| product.epilogue.sink.view).collect(),
            Self::Recurrent(own) => {
                own.results.iter().map(|chain| chain.sink.view).chain(own.stores_states.then_some(own.states)).collect()
            }
            Self::Single(instruction) => vec![instruction.output],
        }
    }

    /// The views that the kernel reads and writes in memory.
    pub fn views(&self) -> Vec<View> {
        // Views are large, and collecting would move each through every layer of these iterators.
        let mut views = Vec::with_capacity(6);
        let mut add = |view| views.push(view);
        match self {
            Self::Chain(pass) => pass.views().for_each(add),
            Self::Sweep(passes) => passes.iter().for_each(|pass| pass.views().for_each(&mut add)),
            Self::Reduce { input, chain, .. } => chain.views().chain([*input]).for_each(add),
            Self::Products(all) => {
                all.weights().for_each(&mut add);
                all.operands().for_each(add);
            }
            Self::Recurrent(own) => {
                own.inputs.iter().copied().chain([own.states, own.starts, own.from, own.to]).for_each(&mut add);
                own.results.iter().for_each(|chain| chain.views().for_each(&mut add));
            }
            Self::Single(instruction) => instruction.views().copied().for_each(add),
        }
        views
    }
}

impl Products {
    /// Products of the input that `first` reads, with no prologue.
    pub(crate) fn of(first: &Instruction, products: Vec<Product>) -> Self {
        let input = first.inputs[0];
        Self { input, prologue: Vec::new(), shape: input.shape, experts: first.inputs.get(2).copied(), products }
    }

    /// The weights of all products and gates.
    pub fn weights(&self) -> impl Iterator<Item = View> + '_ {
        self.products.iter().flat_map(|product| product.gate.iter().map(|gate| gate.weight).chain([product.weight]))
    }

    /// Every view in memory but the weights.
    pub fn operands(&self) -> impl Iterator<Item = View> + '_ {
        let gates = self.products.iter().filter_map(|product| product.gate.as_ref());
        let stages = self.prologue.iter().chain(gates.flat_map(|gate| &gate.stages));
        let epilogues = self.products.iter().flat_map(|product| product.epilogue.views());
        stages.flat_map(Stage::views).chain(epilogues).chain(self.experts).chain([self.input])
    }
}

impl Chain {
    /// The chain with no stage that ends in this view.
    pub fn storing(view: View) -> Self {
        Self { stages: Vec::new(), sink: Sink { view, rows: None } }
    }

    /// The chain of these instructions, each with the input through which the values arrive, if they form one.
    pub(crate) fn of(links: &[(&Instruction, usize)]) -> Option<Self> {
        let (&(last, slot), earlier) = links.split_last()?;
        let mut stages = earlier.iter().map(|&(link, slot)| Stage::of(link, slot)).collect::<Option<Vec<_>>>()?;
        let mut sink = Sink { view: last.output, rows: None };
        match (last.op, slot) {
            (Op::SetRows, 0) => sink.rows = Some(last.inputs[1]),
            (Op::Copy, _) if converts_floats(last) => {}
            _ => stages.push(Stage::of(last, slot)?),
        }
        Some(Self { stages, sink })
    }

    fn views(&self) -> impl Iterator<Item = View> + '_ {
        self.stages.iter().flat_map(Stage::views).chain([self.sink.view]).chain(self.sink.rows)
    }
}

/// A copy between equal types keeps every bit, which a trip through `f32` would not.
fn converts_floats(copy: &Instruction) -> bool {
    let (from, to) = (copy.inputs[0].dtype, copy.output.dtype);
    from.is_float() && !to.is_integer() && from != to
}

impl Stage {
    /// The stage of an instruction whose values arrive through input `slot`.
    pub(crate) fn of(instruction: &Instruction, slot: usize) -> Option<Self> {
        let Instruction { op, inputs, output } = instruction;
        let width = output.shape.row_len();
        Some(match (*op, slot) {
            (Op::Unary(op), _) => Self::Unary(op),
            (Op::Binary(op), _) => Self::Binary { op, operand: Some(inputs[1 - slot]), swapped: slot == 1 },
            (Op::RmsNorm { eps }, _) => Self::RmsNorm { eps, width },
            (Op::Softmax, _) => Self::Softmax { width },
            (Op::Rope(rope), 0) => {
                let heads = output.shape[output.rank() - 2];
                Self::Rope { rope, heads, width, positions: inputs[1], factors: inputs.get(2).copied() }
            }
            _ => return None,
        })
    }

    /// How many neighbouring values the stage needs at once.
    pub fn width(&self) -> usize {
        match *self {
            Self::Unary(_) | Self::Binary { .. } => 1,
            Self::RmsNorm { width, .. } | Self::Softmax { width } | Self::Rope { width, .. } => width,
        }
    }

    fn views(&self) -> impl Iterator<Item = View> {
        let views = match *self {
            Self::Binary { operand, .. } => [operand, None],
            Self::Rope { positions, factors, .. } => [Some(positions), factors],
            _ => [None, None],
        };
        views.into_iter().flatten()
    }
}
