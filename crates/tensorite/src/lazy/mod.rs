//! Lazy arrays. Each op records a fragment of a graph, and reading a value joins and runs those that lead to it.

mod cache;
mod evaluate;
mod evaluator;
mod index;
mod integers;
mod operators;
mod ops;
mod reductions;
mod shapes;
mod transforms;
mod walk;

pub use evaluator::Evaluator;
pub use index::Index;
pub use reductions::Axes;
pub use transforms::{Traced, compile, grad, value_and_grad};

use crate::{Array, DType, Dims, Element, Error, Result, Tensor, TensorType, Value, ensure};
use evaluator::Function;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{fmt, mem};
use transforms::Trace;

/// An array that is computed when it is read. It never changes, and clones share it.
///
/// ```
/// # #[cfg(feature = "cpu")] {
/// use tensorite::{Evaluator, Registry};
///
/// let evaluator = Evaluator::new(&Registry::new().best()?)?;
/// let x = evaluator.from_slice(&[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let y = (x.matmul(&x.transpose(-1, -2)?)?.sum(-1)? * 0.5)?;
/// assert_eq!(y.to_string(), "[ 8.0, 18.0]");
/// # }
/// # Ok::<(), tensorite::Error>(())
/// ```
///
/// Shapes are checked at once. Ops are those of [`Value`], with NumPy's conventions: a negative axis counts from the
/// last, and reductions drop their axes. Arithmetic on floats gives `f32`, and comparisons give 0 and 1 in `f32`.
/// Integers stay integers where they would in NumPy. They pass through `f32`, so a run fails if one reaches 2²⁴.
#[derive(Clone)]
pub struct Lazy(Arc<Cell>);

struct Cell {
    ty: TensorType,
    evaluator: Evaluator,
    /// The transforms whose arguments it depends on.
    traces: Vec<Arc<Trace>>,
    state: Mutex<State>,
}

struct State {
    contents: Contents,
    /// The call that makes it, and which result it is. It goes when the values come, unless a transform needs it.
    origin: Option<(Arc<Call>, usize)>,
}

#[derive(Clone)]
enum Contents {
    Pending,
    /// They stay here until a run shows whether the device should pack them as weights.
    Host(Arc<Array>),
    /// No other array has this tensor.
    Device {
        tensor: Tensor,
        is_packed: bool,
    },
    /// There are none, for this reason.
    Missing(Error),
}

/// A function with its arguments.
struct Call {
    function: Arc<Function>,
    arguments: Vec<Lazy>,
    results: Vec<Weak<Cell>>,
}

/// No lock here guards anything that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Lazy {
    fn new(evaluator: &Evaluator, ty: TensorType, traces: Vec<Arc<Trace>>, contents: Contents) -> Self {
        let state = Mutex::new(State { contents, origin: None });
        Self(Arc::new(Cell { ty, evaluator: evaluator.clone(), traces, state }))
    }

    /// The results of a function, whose arguments have the types that it was built for.
    fn call(
        evaluator: &Evaluator,
        function: Arc<Function>,
        arguments: Vec<Self>,
        opens: Option<&Arc<Trace>>,
    ) -> Vec<Self> {
        let mut traces = Vec::from_iter(opens.cloned());
        for trace in arguments.iter().flat_map(Self::open_traces) {
            if !traces.iter().any(|own| Arc::ptr_eq(own, trace)) {
                traces.push(Arc::clone(trace));
            }
        }
        let new = |ty| Self::new(evaluator, ty, traces.clone(), Contents::Pending);
        let results = Vec::from_iter(function.fragment.results().map(new));
        let weak = results.iter().map(|result| Arc::downgrade(&result.0)).collect();
        let call = Arc::new(Call { function, arguments, results: weak });
        for (index, result) in results.iter().enumerate() {
            result.state().origin = Some((Arc::clone(&call), index));
        }
        results
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    fn open_traces(&self) -> impl Iterator<Item = &Arc<Trace>> {
        self.0.traces.iter().filter(|trace| trace.is_open())
    }

    /// Any op of [`Value`] on this array and some others, as in `x.apply("keep", [&mask], |x, [mask]| x.keep(mask))`.
    /// The name is for messages.
    #[track_caller]
    pub fn apply<const N: usize>(
        &self,
        name: &str,
        others: [&Self; N],
        build: impl for<'g> FnOnce(Value<'g>, [Value<'g>; N]) -> Result<Value<'g>>,
    ) -> Result<Self> {
        self.apply_to(name, others, |x, others| build(x, std::array::from_fn(|index| others[index])))
    }

    #[track_caller]
    fn apply_to<'a>(
        &'a self,
        name: &str,
        others: impl IntoIterator<Item = &'a Self>,
        build: impl for<'g> FnOnce(Value<'g>, &[Value<'g>]) -> Result<Value<'g>>,
    ) -> Result<Self> {
        let arguments = [self].into_iter().chain(others);
        Ok(self.evaluator().apply(name, arguments, |_, all| Ok(vec![build(all[0], &all[1..])?]))?.remove(0))
    }

    /// Whether one is a clone of the other.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether it depends on an argument of a [`grad`] or a [`compile`] that is under way.
    pub fn is_traced(&self) -> bool {
        self.open_traces().next().is_some()
    }

    /// What computes it.
    pub fn evaluator(&self) -> &Evaluator {
        &self.0.evaluator
    }

    /// The type and shape.
    pub fn ty(&self) -> TensorType {
        self.0.ty
    }

    /// How the values are stored.
    pub fn dtype(&self) -> DType {
        self.0.ty.dtype
    }

    /// The lengths, outermost first.
    pub fn shape(&self) -> Dims {
        self.0.ty.shape
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.0.ty.shape.len()
    }

    /// Computes it now. [`Evaluator::evaluate`] takes several arrays at once.
    pub fn evaluate(&self) -> Result<()> {
        self.evaluator().evaluate([self])
    }

    /// The values, on the host.
    pub fn to_array(&self) -> Result<Array> {
        let mut array = Array::zeros(self.dtype(), &self.shape())?;
        self.read_bytes(array.as_bytes_mut()).map(|()| array)
    }

    /// The values in row-major order, converted as [`Array::cast`] converts them.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.to_array()?.to_vec()
    }

    /// Its only value.
    pub fn item<T: Element>(&self) -> Result<T> {
        ensure!(self.shape().elements() == 1, "item: needs a single value, and the array is {}", self.ty());
        Ok(self.to_vec()?[0])
    }

    /// Writes the values into the caller's memory. They must be stored as `T`.
    pub fn read_into<T: Element>(&self, values: &mut [T]) -> Result<()> {
        ensure!(self.dtype() == T::DTYPE, "an array {} cannot be read as {}", self.ty(), T::DTYPE);
        self.read_bytes(bytemuck::cast_slice_mut(values))
    }

    /// The same for any type: little-endian values, or blocks as in a GGUF file.
    pub fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        let (own, given) = (self.ty().bytes()?, bytes.len());
        ensure!(own == given, "an array {} takes {own} bytes, not {given}", self.ty());
        self.evaluate()?;
        let contents = self.state().contents.clone();
        match contents {
            Contents::Host(array) => bytes.copy_from_slice(array.as_bytes()),
            Contents::Device { tensor, .. } => self.evaluator().runner().session.read_bytes(&tensor, bytes)?,
            Contents::Missing(error) => return Err(error),
            Contents::Pending => unreachable!("it has been evaluated"),
        }
        Ok(())
    }

    /// The same values with another evaluator. They are computed now, and pass through the host.
    pub fn to(&self, evaluator: &Evaluator) -> Result<Self> {
        if self.evaluator() == evaluator { Ok(self.clone()) } else { Ok(evaluator.array(self.to_constant("to")?)) }
    }

    /// The values, for an op of the host. A gradient would be lost there without a word.
    fn to_constant(&self, op: &str) -> Result<Array> {
        ensure!(!self.is_traced(), "{op}: this is done on the host, so grad and compile cannot follow it");
        self.to_array()
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Contents::Device { tensor, is_packed: false } = mem::replace(&mut state.contents, Contents::Pending) {
            self.evaluator.spares().keep(tensor);
        }
    }
}

impl Drop for Call {
    /// A loop, since a chain of calls may be deeper than the stack.
    fn drop(&mut self) {
        let mut arrays = mem::take(&mut self.arguments);
        while let Some(array) = arrays.pop() {
            let origin = Arc::into_inner(array.0).and_then(|cell| lock(&cell.state).origin.take());
            if let Some(mut call) = origin.and_then(|(call, _)| Arc::into_inner(call)) {
                arrays.append(&mut call.arguments);
            }
        }
    }
}

/// Computes the values, and prints them as an [`Array`] does. If there are none, it prints why.
impl fmt::Display for Lazy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_array() {
            Ok(array) => fmt::Display::fmt(&array, f),
            Err(error) => write!(f, "{} ({error})", self.ty()),
        }
    }
}

impl fmt::Debug for Lazy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_array() {
            Ok(array) => fmt::Debug::fmt(&array, f),
            Err(error) => write!(f, "{} ({error})", self.ty()),
        }
    }
}
