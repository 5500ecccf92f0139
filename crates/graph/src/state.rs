//! Tensors that a graph changes.

use crate::graph::{Graph, Kind, Role, Value};
use crate::layout::{part, permutation, permuted, unplaced};
use crate::ops::check_conversion;
use std::fmt;
use tensorite_base::{BinaryOp, DType, Dims, Op, Result, TensorType, View, ensure};

/// A tensor that keeps its contents between runs, such as an attention cache.
///
/// Reads and writes take effect in the order of the calls. A value that was read keeps what it saw: if it is used
/// after a later write, that costs a copy.
#[derive(Clone, Copy)]
pub struct State<'g> {
    graph: &'g Graph,
    port: usize,
    whole: TensorType,
    /// The order in which this handle sees the axes.
    axes: Dims,
}

impl Graph {
    /// Declares a tensor that the graph may read and write.
    #[track_caller]
    pub fn state(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<State<'_>> {
        let (port, ty) = self.op("state", || self.declare(name, Role::State, dtype, shape))?;
        State::declared(self, port, ty)
    }
}

impl<'g> State<'g> {
    fn declared(graph: &'g Graph, port: usize, whole: TensorType) -> Result<Self> {
        Ok(Self { graph, port, whole, axes: Dims::new(&Vec::from_iter(0..whole.shape.len()))? })
    }

    /// The type and shape.
    pub fn ty(self) -> TensorType {
        self.part().ty()
    }

    fn part(self) -> View {
        permuted(unplaced(self.whole), self.axes)
    }

    /// A handle to the same memory with its axes in another order, as in [`Value::permute`].
    #[track_caller]
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        let axes = self.graph.op("permute", || permutation(self.ty(), axes))?;
        Ok(Self { axes: Dims::new(&Vec::from_iter(axes.iter().map(|&axis| self.axes[axis])))?, ..self })
    }

    /// The contents after the writes so far.
    pub fn read(self) -> Result<Value<'g>> {
        // One value for all reads between two writes, so that its gradient counts every use.
        let Self { graph, port, whole, axes } = self;
        if let Some(&node) = graph.body.borrow().reads.get(&port).and_then(|reads| reads.get(&axes)) {
            return Ok(Value { graph, node });
        }
        let value = match axes.is_sorted() {
            true => graph.add(Kind::Read { port }, &[], whole)?,
            false => Self::declared(graph, port, whole)?.read()?.permute(&axes)?,
        };
        graph.body.borrow_mut().reads.entry(port).or_default().insert(axes, value.node);
        Ok(value)
    }

    /// Replaces the contents with a value of the same shape, converted to the state's type.
    #[track_caller]
    pub fn assign(self, value: Value<'g>) -> Result<()> {
        self.graph.op("assign", || {
            let (own, given) = (self.ty(), value.ty());
            ensure!(own.shape == given.shape, "the state is {}, and the value {}", own.shape, given.shape);
            check_conversion(given, own.dtype)?;
            self.write(Op::Copy, &[value])
        })
    }

    /// Adds a value to the contents, in place. It broadcasts to the state's shape.
    #[track_caller]
    #[allow(clippy::should_implement_trait, reason = "it changes the state, and can fail")]
    pub fn add(self, value: Value<'g>) -> Result<()> {
        self.update(BinaryOp::Add, value)
    }

    /// Multiplies the contents by a value, likewise.
    #[track_caller]
    #[allow(clippy::should_implement_trait, reason = "it changes the state, and can fail")]
    pub fn mul(self, value: Value<'g>) -> Result<()> {
        self.update(BinaryOp::Mul, value)
    }

    #[track_caller]
    fn update(self, op: BinaryOp, value: Value<'g>) -> Result<()> {
        let op = Op::Binary(op);
        self.graph.op(op.name(), || {
            let value = value.broadcast(&self.ty().shape)?;
            op.infer(&[value.ty(), self.ty()])?;
            self.write(op, &[value])
        })
    }

    /// Stores each row of `values` in the row that its id names, converted to the state's type. See [`Op::SetRows`].
    #[track_caller]
    pub fn set_rows(self, values: Value<'g>, ids: Value<'g>) -> Result<()> {
        self.graph.op("set_rows", || {
            Op::SetRows.infer(&[values.ty(), ids.ty(), self.ty()])?;
            self.write(Op::SetRows, &[values, ids])
        })
    }

    /// [`set_rows`](Self::set_rows) of values that are joined along their last axis. Each is stored where it belongs, so
    /// the joined rows never exist.
    #[track_caller]
    pub fn set_joined_rows(self, pieces: &[Value<'g>], ids: Value<'g>) -> Result<()> {
        self.graph.op("set_joined_rows", || {
            let (own, lens) = (self.ty(), Vec::from_iter(pieces.iter().map(|piece| piece.shape().row_len())));
            let are_blocks = lens.iter().all(|len| len.is_multiple_of(own.dtype.block_len()));
            let fits = !own.shape.is_empty() && are_blocks && lens.iter().sum::<usize>() == own.shape.row_len();
            ensure!(fits, "pieces of {lens:?} values are not the whole blocks of a row of {own}");
            // The last goes first. In latent attention it is ready first, and its product can then store it.
            let mut start = own.shape.row_len();
            for (&piece, len) in pieces.iter().zip(lens).rev() {
                start -= len;
                let columns = part(self.part(), own.shape.len() - 1, start, len);
                Op::SetRows.infer(&[piece.ty(), ids.ty(), columns.ty()])?;
                self.write_to(columns, Op::SetRows, &[piece, ids])?;
            }
            Ok(())
        })
    }

    pub(crate) fn write(self, op: Op, inputs: &[Value<'g>]) -> Result<()> {
        self.write_to(self.part(), op, inputs)
    }

    fn write_to(self, part: View, op: Op, inputs: &[Value<'g>]) -> Result<()> {
        self.graph.body.borrow_mut().reads.remove(&self.port);
        self.graph.add(Kind::Write { port: self.port, part, op }, inputs, part.ty()).map(drop)
    }
}

impl fmt::Debug for State<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "State({:?}: {})", self.graph.body.borrow().ports[self.port].name, self.ty())
    }
}
