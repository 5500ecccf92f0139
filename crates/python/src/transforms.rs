//! `grad` and `compile` for Python's functions from a list of arrays to another.

use crate::array::{Array, arrays, lazies};
use crate::errors::Result;
use pyo3::prelude::*;
use tensorite::{Error, Lazy};

type Callback<'a> = &'a mut dyn FnMut(&[Lazy]) -> tensorite::Result<Vec<Lazy>>;

/// Lends `function` to a transform. What it raises reaches the caller as it is.
fn calling<T>(function: &Bound<'_, PyAny>, transform: impl FnOnce(Callback) -> tensorite::Result<T>) -> Result<T> {
    let mut raised = None;
    let outcome = transform(&mut |arguments| {
        let results = function.call1((arrays(arguments.into()),)).and_then(|results| results.extract::<Vec<_>>());
        results.map(|results| lazies(&results)).map_err(|error| {
            raised = Some(error);
            Error::invalid("the function has raised an exception")
        })
    });
    raised.map_or_else(|| Ok(outcome?), |error| Err(error.into()))
}

#[pyfunction]
pub(crate) fn value_and_grad(
    function: &Bound<'_, PyAny>,
    arguments: Vec<Bound<'_, Array>>,
) -> Result<(Vec<Array>, Vec<Array>)> {
    let (values, gradients) = calling(function, |function| tensorite::value_and_grad(&lazies(&arguments), function))?;
    Ok((arrays(values), arrays(gradients)))
}

#[pyclass(frozen, module = "tensorite._native")]
pub(crate) struct Traced(tensorite::Traced);

#[pyfunction]
pub(crate) fn trace(function: &Bound<'_, PyAny>, like: Vec<Bound<'_, Array>>) -> Result<Traced> {
    calling(function, |function| tensorite::Traced::new(&lazies(&like), function)).map(Traced)
}

#[pymethods]
impl Traced {
    fn call(&self, arguments: Vec<Bound<'_, Array>>) -> Result<Vec<Array>> {
        Ok(arrays(self.0.call(&lazies(&arguments))?))
    }

    fn is_reusable(&self) -> bool {
        self.0.is_reusable()
    }
}
