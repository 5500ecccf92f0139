//! What the arrays of one device share, and how new ones come to be.

use super::cache::{Recent, Spares};
use super::{Contents, Lazy, evaluate::Runner, lock};
use crate::{Array, DType, Device, Element, Graph, Result, Session, Value, ensure};
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use tensorite_graph::Fragment;

/// About how many bytes of fragments are kept, and how many a node takes.
const FUNCTION_BYTES: usize = 32 << 20;
const NODE_BYTES: usize = 512;

/// Makes [`Lazy`] arrays on a device, computes them, and keeps their plans. Clones share all that, and any thread may
/// use them; runs take turns.
#[derive(Clone)]
pub struct Evaluator(Arc<Shared>);

struct Shared {
    device: Device,
    runner: Mutex<Runner>,
    functions: Mutex<Recent<Name, Arc<Function>>>,
    next_id: AtomicUsize,
    spares: Mutex<Spares>,
}

/// A fragment with a number, which stands for all of its structure in the keys of plans.
pub(super) struct Function {
    pub(super) id: usize,
    pub(super) fragment: Fragment,
    pub(super) is_view: bool,
    pub(super) changes_rows: bool,
    /// About how many bytes it takes, with its constants.
    pub(super) weight: usize,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Name {
    Structure(Vec<u8>),
    /// The gradients of the calls that a walk's key describes.
    Gradients(Vec<usize>),
}

impl Evaluator {
    /// An evaluator with a session of its own.
    pub fn new(device: &Device) -> Result<Self> {
        Session::new(device).map(Self::with_session)
    }

    /// Arrays lie on the session's first device, and its others run the ops that this lacks.
    pub fn with_session(session: Session) -> Self {
        Self(Arc::new(Shared {
            device: session.device().clone(),
            runner: Mutex::new(Runner::new(session)),
            functions: Mutex::new(Recent::new(FUNCTION_BYTES)),
            next_id: AtomicUsize::new(0),
            spares: Mutex::default(),
        }))
    }

    /// Where its arrays lie.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// An array of these values. They go to the device when a run first needs them, packed if it takes them as weights.
    pub fn array(&self, values: Array) -> Lazy {
        Lazy::new(self, values.ty(), Vec::new(), Contents::Host(Arc::new(values)))
    }

    /// A copy of these values, which are in row-major order.
    pub fn from_slice<T: Element>(&self, shape: &[usize], values: &[T]) -> Result<Lazy> {
        Array::from_slice(shape, values).map(|values| self.array(values))
    }

    /// An array with no axes. Its value is data, so one plan serves them all.
    pub fn scalar<T: Element>(&self, value: T) -> Result<Lazy> {
        self.from_slice(&[], &[value])
    }

    /// Zeros, which take no memory until something changes them.
    #[track_caller]
    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Lazy> {
        if dtype.is_quantized() {
            return Ok(self.array(Array::zeros(DType::F32, shape)?.cast(dtype)?));
        }
        self.array(Array::zeros(dtype, &[])?).broadcast(shape)
    }

    /// The integers of a range, in `i32`.
    pub fn arange(&self, range: std::ops::Range<i32>) -> Result<Lazy> {
        Array::collect(&[range.len()], range).map(|values| self.array(values))
    }

    /// [`Lazy::apply`] for any number of arrays and of results.
    #[track_caller]
    pub fn apply<'a>(
        &self,
        name: &str,
        arguments: impl IntoIterator<Item = &'a Lazy>,
        build: impl for<'g> FnOnce(&'g Graph, &[Value<'g>]) -> Result<Vec<Value<'g>>>,
    ) -> Result<Vec<Lazy>> {
        let arguments = Vec::from_iter(arguments.into_iter().cloned());
        self.check(name, &arguments)?;
        let fragment = Fragment::new(name, arguments.iter().map(Lazy::ty), build)?;
        Ok(Lazy::call(self, self.function(fragment), arguments, None))
    }

    /// How many plans it has compiled. A loop in which this grows has shapes or slices that keep changing.
    pub fn plans_compiled(&self) -> usize {
        self.runner().compiled
    }

    pub(super) fn check<'a>(&self, name: &str, arrays: impl IntoIterator<Item = &'a Lazy>) -> Result<()> {
        arrays.into_iter().map(Lazy::evaluator).try_for_each(|other| {
            let (own, found) = (self.device().name(), other.device().name());
            let cause = if own == found { "have different evaluators" } else { "are on different devices" };
            ensure!(other == self, "{name}: the arrays {cause} ({own} and {found}); move one with `to`");
            Ok(())
        })
    }

    /// The one function that has this fragment's structure.
    pub(super) fn function(&self, fragment: Fragment) -> Arc<Function> {
        let structure = fragment.structure();
        let (weight, name) = (2 * structure.len() + NODE_BYTES * fragment.size(), Name::Structure(structure));
        let mut functions = self.functions();
        if let Some(known) = functions.get(&name) {
            return Arc::clone(known);
        }
        let (id, is_view, changes_rows) =
            (self.0.next_id.fetch_add(1, Relaxed), fragment.is_view(), fragment.changes_rows());
        Arc::clone(functions.insert(name, Arc::new(Function { id, fragment, is_view, changes_rows, weight }), weight))
    }

    pub(super) fn functions(&self) -> MutexGuard<'_, Recent<Name, Arc<Function>>> {
        lock(&self.0.functions)
    }

    pub(super) fn runner(&self) -> MutexGuard<'_, Runner> {
        lock(&self.0.runner)
    }

    pub(super) fn spares(&self) -> MutexGuard<'_, Spares> {
        lock(&self.0.spares)
    }
}

impl PartialEq for Evaluator {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Evaluator {}

impl fmt::Debug for Evaluator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Evaluator").field(&self.device().name()).finish()
    }
}
