//! `tensorite.Array`: making one, reading it, and indexing it.

use crate::devices::evaluator;
use crate::errors::{Result, require};
use crate::values::{self, Operand, host, to_numpy, type_name, type_object};
use crate::waiting::{computing, lock};
use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::types::{PyBool, PyBytes, PyDict, PyInt, PySlice, PyTuple};
use pyo3::{intern, prelude::*};
use std::sync::Mutex;
use tensorite::{ErrorKind, Index, Lazy, without_line};

/// An array that is computed when it is read.
#[pyclass(frozen, module = "tensorite")]
pub(crate) struct Array(Mutex<Lazy>);

impl From<Lazy> for Array {
    fn from(array: Lazy) -> Self {
        Self(Mutex::new(array))
    }
}

impl Array {
    pub(crate) fn lazy(&self) -> Lazy {
        lock(&self.0).clone()
    }

    /// Values never change, so an assignment gives the Python object another.
    pub(crate) fn replace(&self, array: Lazy) {
        let _earlier = std::mem::replace(&mut *lock(&self.0), array);
    }

    /// For another library, whose ops would pass for constants.
    fn exported<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let message = "grad and compile cannot follow another library's ops; to read the values, call numpy()";
        require!(!self.lazy().is_traced(), "{message}");
        to_numpy(py, &self.lazy())
    }

    pub(crate) fn map(&self, op: impl FnOnce(&Lazy) -> tensorite::Result<Lazy>) -> Result<Self> {
        Ok(op(&self.lazy())?.into())
    }
}

pub(crate) fn lazies(arrays: &[Bound<'_, Array>]) -> Vec<Lazy> {
    arrays.iter().map(|array| array.get().lazy()).collect()
}

pub(crate) fn arrays(lazies: Vec<Lazy>) -> Vec<Array> {
    lazies.into_iter().map(Array::from).collect()
}

#[pyfunction]
pub(crate) fn array(py: Python<'_>, values: &Bound<'_, PyAny>, device: Option<&str>) -> Result<Array> {
    Ok(evaluator(py, device)?.array(host(values)?).into())
}

#[pyfunction]
#[pyo3(signature = (data, dtype, shape, device = None))]
pub(crate) fn from_bytes(
    data: &[u8],
    dtype: &Bound<'_, PyAny>,
    shape: Vec<usize>,
    device: Option<&str>,
) -> Result<Array> {
    let values = tensorite::Array::from_bytes(values::dtype(dtype)?, &shape, data)?;
    Ok(evaluator(dtype.py(), device)?.array(values).into())
}

#[pyfunction]
pub(crate) fn eval(py: Python<'_>, arrays: Vec<Bound<'_, Array>>) -> Result<()> {
    let mut rest = lazies(&arrays);
    while let Some(evaluator) = rest.first().map(|first| first.evaluator().clone()) {
        let own = Vec::from_iter(rest.extract_if(.., |array| *array.evaluator() == evaluator));
        computing(py, || evaluator.evaluate(&own))?;
    }
    Ok(())
}

/// The entries of an index. Arrays of the host are checked now, and those of booleans become their places.
fn entries(array: &Lazy, given: &Bound<'_, PyAny>) -> Result<Vec<Index>> {
    let py = given.py();
    let mut items = given.cast::<PyTuple>().map_or_else(|_| vec![given.clone()], |tuple| tuple.iter().collect());
    let is_plain = |item: &Bound<'_, PyAny>| {
        let is_integer = item.is_instance_of::<PyInt>() && !item.is_instance_of::<PyBool>();
        is_integer
            || item.is_instance_of::<PySlice>()
            || item.is_instance_of::<Array>()
            || item.is_none()
            || item.is(py.Ellipsis())
    };
    if !items.iter().all(is_plain) {
        items = py.import("tensorite._values")?.call_method1("index", (items, array.shape().to_vec()))?.extract()?;
    }
    let entry = |item: &Bound<'_, PyAny>| {
        let bound = |name| item.getattr(name)?.extract::<Option<isize>>();
        Ok(match () {
            () if item.is_instance_of::<PyInt>() => Index::At(item.extract()?),
            () if item.is_instance_of::<PySlice>() => {
                let [start, end, step] = [intern!(py, "start"), intern!(py, "stop"), intern!(py, "step")].map(bound);
                Index::Slice(start?, end?, step?.unwrap_or(1))
            }
            () if item.is_none() => Index::NewAxis,
            () if item.is(py.Ellipsis()) => Index::Ellipsis,
            () => Index::Take(item.extract::<Operand>()?.on(array.evaluator())?),
        })
    };
    items.iter().map(entry).collect()
}

#[pymethods]
impl Array {
    /// NumPy's operators then leave the work to ours.
    #[classattr]
    fn __array_priority__() -> f64 {
        100.0
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.lazy().shape().iter())
    }

    #[getter]
    fn ndim(&self) -> usize {
        self.lazy().rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.lazy().shape().elements()
    }

    #[getter]
    fn nbytes(&self) -> Result<usize> {
        Ok(self.lazy().ty().bytes()?)
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        type_object(py, self.lazy().dtype())
    }

    #[getter]
    fn device(&self) -> String {
        self.lazy().evaluator().device().name().into()
    }

    fn astype(&self, dtype: &Bound<'_, PyAny>) -> Result<Self> {
        let (array, to) = (self.lazy(), values::dtype(dtype)?);
        if numpy::dtype::<bool>(dtype.py()).as_any().eq(dtype)? {
            return self.map(|x| 1.0 - x.equal(&x.evaluator().scalar(0.0f32)?)?);
        }
        computing(dtype.py(), || array.cast(to)).map(Self::from)
    }

    fn to(&self, py: Python<'_>, device: &str) -> Result<Self> {
        let (array, evaluator) = (self.lazy(), evaluator(py, Some(device))?);
        computing(py, || array.to(&evaluator)).map(Self::from)
    }

    fn copy(&self) -> Self {
        self.lazy().into()
    }

    fn _is(&self, other: &Self) -> bool {
        self.lazy().is(&other.lazy())
    }

    fn __copy__(&self) -> Self {
        self.copy()
    }

    fn __deepcopy__(&self, _memo: &Bound<'_, PyAny>) -> Self {
        self.copy()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Result<(Bound<'py, PyAny>, Bound<'py, PyTuple>)> {
        let arguments = (self.tobytes(py)?, self.lazy().dtype().name(), self.shape(py)?).into_pyobject(py)?;
        Ok((py.import("tensorite")?.getattr("from_bytes")?, arguments))
    }

    fn numpy<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_numpy(py, &self.lazy())
    }

    fn tolist<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Ok(self.numpy(py)?.call_method0(intern!(py, "tolist"))?)
    }

    fn item<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        require!(self.size() == 1, "a single value is needed, and the array is {}", self.lazy().ty());
        Ok(self.numpy(py)?.call_method0(intern!(py, "item"))?)
    }

    fn tobytes<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyBytes>> {
        let array = self.lazy();
        Ok(PyBytes::new_with(py, self.nbytes()?, |bytes| Ok(computing(py, || array.read_bytes(bytes))?))?)
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        require!(copy != Some(false), "the values cannot be read without a copy");
        let values = self.exported(py)?;
        Ok(dtype.map_or(Ok(values.clone()), |dtype| values.call_method1("astype", (dtype,)))?)
    }

    #[pyo3(signature = (**options))]
    fn __dlpack__<'py>(&self, py: Python<'py>, options: Option<&Bound<'py, PyDict>>) -> Result<Bound<'py, PyAny>> {
        Ok(py.import("tensorite._values")?.call_method("capsule", (self.exported(py)?,), options)?)
    }

    /// What is exported is on the host, whatever the device.
    fn __dlpack_device__(&self) -> (i32, i32) {
        (1, 0)
    }

    fn __bool__(&self, py: Python<'_>) -> Result<bool> {
        Ok(self.item(py)?.is_truthy()?)
    }

    fn __float__(&self, py: Python<'_>) -> Result<f64> {
        Ok(self.item(py)?.extract()?)
    }

    fn __int__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Ok(self.item(py)?.call_method0("__int__")?)
    }

    fn __index__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let ty = self.lazy().ty();
        if !ty.dtype.is_integer() || !ty.shape.is_empty() {
            return Err(PyTypeError::new_err(format!("an index is one integer, and the array is {ty}")).into());
        }
        self.item(py)
    }

    fn __str__(&self, py: Python<'_>) -> Result<String> {
        let array = self.lazy();
        // Printing tells any other failure, in the place of the values.
        computing(py, || match array.evaluate() {
            Err(error) if error.kind() == ErrorKind::Interrupted => Err(error),
            _ => Ok(array.to_string()),
        })
    }

    fn __repr__(&self, py: Python<'_>) -> Result<String> {
        let lines = self.__str__(py)?.replace('\n', "\n      ").replace("      \n", "\n");
        Ok(format!("array({lines}, dtype={})", type_name(self.lazy().dtype())))
    }

    fn __format__(&self, py: Python<'_>, form: &str) -> Result<String> {
        if form.is_empty() {
            self.__str__(py)
        } else {
            Ok(self.item(py)?.call_method1("__format__", (form,))?.extract()?)
        }
    }

    fn __len__(&self) -> PyResult<usize> {
        self.lazy().shape().first().copied().ok_or_else(|| PyTypeError::new_err("an array with no axes has no length"))
    }

    fn __iter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let builtins = this.py().import("builtins")?;
        builtins.call_method1("map", (this.getattr("__getitem__")?, builtins.call_method1("range", (this.len()?,))?))
    }

    fn __getitem__(&self, index: &Bound<'_, PyAny>) -> Result<Self> {
        let array = self.lazy();
        let found = array.index(&entries(&array, index)?);
        Ok(found.map_err(|error| PyIndexError::new_err(without_line(&error.to_string()).to_owned()))?.into())
    }

    fn __setitem__(&self, index: &Bound<'_, PyAny>, values: Operand) -> Result<()> {
        let array = self.lazy();
        self.replace(array.with(&entries(&array, index)?, &values.beside(&array)?)?);
        Ok(())
    }
}
