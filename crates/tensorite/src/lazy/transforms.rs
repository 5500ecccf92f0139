//! Functions of functions. Each follows what a function does with marked arguments, and makes one call of it all.

use super::evaluator::{Function, Name};
use super::{Contents, Evaluator, Lazy, cache::Recent, lock, walk::Walk};
use crate::{Error, Result, TensorType, Value, ensure};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use tensorite_graph::Fragment;

/// A compiled function keeps its traces for at least this many sets of shapes.
const SHAPES: usize = 256;

/// Marks the arrays that depend on a transform's arguments. While it is open, they keep their calls.
#[derive(Default)]
pub(super) struct Trace {
    is_closed: AtomicBool,
}

impl Trace {
    pub(super) fn is_open(&self) -> bool {
        !self.is_closed.load(Relaxed)
    }
}

/// Closes its trace, even in a panic.
#[derive(Default)]
struct Opened(Arc<Trace>);

impl Drop for Opened {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Relaxed);
    }
}

impl Opened {
    /// The calls between arguments and results. The arguments are its first leaves, and the rest were captured.
    fn walk(&self, name: &str, arguments: &[Lazy], results: &[Lazy]) -> Result<(Evaluator, Walk)> {
        let roots = Vec::from_iter(arguments.iter().chain(results));
        let evaluator = roots.first().ok_or_else(|| Error::invalid(format!("{name}: the function has no arrays")))?;
        evaluator.evaluator().check(name, roots.iter().copied())?;
        let own = rustc_hash::FxHashSet::from_iter(arguments.iter().map(|argument| Arc::as_ptr(&argument.0)));
        let walk = Walk::new(&roots, |array| {
            let is_marked = array.0.traces.iter().any(|trace| Arc::ptr_eq(trace, &self.0));
            (is_marked && !own.contains(&Arc::as_ptr(&array.0))).then(|| array.state().origin.clone())?
        });
        Ok((evaluator.evaluator().clone(), walk))
    }
}

fn leaves(walk: &Walk) -> Vec<Lazy> {
    walk.leaves.iter().map(|(leaf, _)| leaf.clone()).collect()
}

/// The gradient of the single number that `function` gives, with respect to each argument.
///
/// ```
/// # #[cfg(feature = "cpu")] {
/// use tensorite::{Evaluator, Registry, grad};
///
/// let x = Evaluator::new(&Registry::new().best()?)?.from_slice(&[2], &[1.0f32, -3.0])?;
/// let gradients = grad(&[x], |x| x[0].sqr()?.sum(..))?;
/// assert_eq!(gradients[0].to_vec::<f32>()?, [2.0, -6.0]);
/// # }
/// # Ok::<(), tensorite::Error>(())
/// ```
#[track_caller]
pub fn grad(arguments: &[Lazy], function: impl FnOnce(&[Lazy]) -> Result<Lazy>) -> Result<Vec<Lazy>> {
    value_and_grad(arguments, |arguments| Ok(vec![function(arguments)?])).map(|(_, gradients)| gradients)
}

/// A function's results, and the [`grad`] of the first of them. The function may read and print its values.
#[track_caller]
pub fn value_and_grad(
    arguments: &[Lazy],
    function: impl FnOnce(&[Lazy]) -> Result<Vec<Lazy>>,
) -> Result<(Vec<Lazy>, Vec<Lazy>)> {
    let (trace, mut marked) = (Opened::default(), Vec::new());
    for argument in arguments {
        ensure!(argument.dtype().is_float(), "grad: an argument must be of floats, and one is {}", argument.ty());
        let evaluator = argument.evaluator();
        let same = evaluator.function(Fragment::new("grad", [argument.ty()], |_, own| Ok(own.into()))?);
        marked.extend(Lazy::call(evaluator, same, vec![argument.clone()], Some(&trace.0)));
    }
    let results = function(&marked)?;
    ensure!(!results.is_empty(), "grad: the function gave no array");
    let (evaluator, walk) = trace.walk("grad", &marked, &results)?;
    let mut leaves = leaves(&walk);
    leaves[..arguments.len()].clone_from_slice(arguments);

    let mut key = walk.key();
    key.extend([arguments.len(), results.len()].iter().chain(&walk.roots));
    // No step need use a root, so nothing else may tell its type.
    for array in marked.iter().chain(&results) {
        key.extend([array.dtype().id() as usize, array.rank()].iter().chain(&*array.shape()));
    }
    let name = Name::Gradients(key);
    let known = evaluator.functions().get(&name).cloned();
    let function = match known {
        Some(function) => function,
        None => {
            let function = evaluator.function(Fragment::new("grad", leaves.iter().map(Lazy::ty), |graph, leaves| {
                let (values, of) = (walk.build(graph, leaves)?, &leaves[..arguments.len()]);
                let results = Vec::from_iter(walk.roots[of.len()..].iter().map(|&root| values[root]));
                let gradients = results[0].gradients(of)?.into_iter().zip(of);
                let or_zeros =
                    |(found, of): (_, &Value)| Option::map_or_else(found, || graph.full(&of.shape(), 0.0), Ok);
                results.iter().copied().map(Ok).chain(gradients.map(or_zeros)).collect()
            })?);
            evaluator.functions().insert(name, Arc::clone(&function), function.weight);
            function
        }
    };
    let mut values = Lazy::call(&evaluator, function, leaves, None);
    let gradients = values.split_off(results.len());
    Ok((values, gradients))
}

/// What a function does with arguments of some types and shapes, recorded once. See [`compile`].
#[derive(Clone)]
pub struct Traced {
    evaluator: Evaluator,
    function: Arc<Function>,
    arguments: Vec<TensorType>,
    captured: Vec<Lazy>,
}

impl Traced {
    /// Calls `function` with arrays that are like these, but have no values.
    #[track_caller]
    pub fn new(like: &[Lazy], function: impl FnOnce(&[Lazy]) -> Result<Vec<Lazy>>) -> Result<Self> {
        let (trace, why) =
            (Opened::default(), "it has no values, since it depends on an argument of a compiled function");
        let blank = |like: &Lazy| {
            Lazy::new(like.evaluator(), like.ty(), vec![Arc::clone(&trace.0)], Contents::Missing(Error::invalid(why)))
        };
        let blanks = Vec::from_iter(like.iter().map(blank));
        let (evaluator, walk) = trace.walk("compile", &blanks, &function(&blanks)?)?;
        let mut leaves = leaves(&walk);
        let fragment = Fragment::new("compile", leaves.iter().map(Lazy::ty), |graph, leaves| {
            let values = walk.build(graph, leaves)?;
            Ok(walk.roots[like.len()..].iter().map(|&root| values[root]).collect())
        })?;
        let (function, captured) = (evaluator.function(fragment), leaves.split_off(like.len()));
        Ok(Self { evaluator, function, arguments: like.iter().map(Lazy::ty).collect(), captured })
    }

    /// The function's results for these arguments.
    pub fn call(&self, arguments: &[Lazy]) -> Result<Vec<Lazy>> {
        let fits = arguments.iter().map(Lazy::ty).eq(self.arguments.iter().copied());
        ensure!(fits, "the function was traced for arguments of other types or shapes");
        self.evaluator.check("a compiled function", arguments)?;
        Ok(Lazy::call(&self.evaluator, Arc::clone(&self.function), [arguments, &self.captured].concat(), None))
    }

    /// False if it has captured the argument of a transform that is under way, and so serves only for now.
    pub fn is_reusable(&self) -> bool {
        self.captured.iter().all(|array| !array.is_traced())
    }
}

/// A function that calls `function` once for each set of types and shapes, and from then on repeats its ops in one call.
///
/// `function` cannot read values that depend on its arguments. What it captures stays as it was at that first call.
pub fn compile(function: impl Fn(&[Lazy]) -> Result<Vec<Lazy>>) -> impl Fn(&[Lazy]) -> Result<Vec<Lazy>> {
    let known = Mutex::new(Recent::<Vec<TensorType>, Arc<Traced>>::new(SHAPES));
    move |arguments| {
        let types = Vec::from_iter(arguments.iter().map(Lazy::ty));
        let found = lock(&known).get(&types).cloned();
        if let Some(traced) = found.filter(|it| arguments.iter().all(|own| *own.evaluator() == it.evaluator)) {
            return traced.call(arguments);
        }
        let traced = Arc::new(Traced::new(arguments, &function)?);
        if traced.is_reusable() {
            lock(&known).insert(types, Arc::clone(&traced), 1);
        }
        traced.call(arguments)
    }
}
