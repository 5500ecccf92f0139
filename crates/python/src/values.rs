//! Python's numbers, types and arrays, on their way in and out.

use crate::errors::{Failure, Result};
use crate::{array::Array, waiting::computing};
use numpy::{PyArrayDyn, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::types::{PyFloat, PyInt, PyString, PyTuple};
use pyo3::{exceptions::PyTypeError, prelude::*};
use tensorite::{DType, Element, Evaluator, Lazy, f16};

const NUMPY_NAMES: [(&str, DType); 5] = [
    ("float32", DType::F32),
    ("float16", DType::F16),
    ("bfloat16", DType::BF16),
    ("int32", DType::I32),
    ("int64", DType::I64),
];

/// A NumPy type, or the name of one of its or of ours.
pub(crate) fn dtype(given: &Bound<'_, PyAny>) -> Result<DType> {
    let is_ours = |name: &String| name.parse::<DType>().is_ok() || name == "bfloat16";
    let name = match given.extract::<String>().ok().filter(is_ours) {
        Some(name) => name,
        None => given.py().import("tensorite._values")?.call_method1("type_name", (given,))?.extract()?,
    };
    Ok(NUMPY_NAMES.iter().find(|(own, _)| *own == name).map_or_else(|| name.parse(), |&(_, dtype)| Ok(dtype))?)
}

pub(crate) fn type_name(dtype: DType) -> &'static str {
    NUMPY_NAMES.iter().find(|(_, own)| *own == dtype).map_or(dtype.name(), |(name, _)| name)
}

/// NumPy's type if it has one, and otherwise the name.
pub(crate) fn type_object(py: Python<'_>, dtype: DType) -> Bound<'_, PyAny> {
    match dtype {
        DType::F32 => numpy::dtype::<f32>(py).into_any(),
        DType::F16 => numpy::dtype::<f16>(py).into_any(),
        DType::I32 => numpy::dtype::<i32>(py).into_any(),
        DType::I64 => numpy::dtype::<i64>(py).into_any(),
        _ => PyString::new(py, type_name(dtype)).into_any(),
    }
}

/// What an op takes in the place of an array.
pub(crate) enum Operand {
    Array(Lazy),
    Float(f32),
    Integer(i64),
    Host(tensorite::Array),
}

impl<'py> FromPyObject<'_, 'py> for Operand {
    type Error = Failure;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> Result<Self> {
        Ok(match given.cast::<Array>() {
            Ok(array) => Self::Array(array.get().lazy()),
            Err(_) if given.is_instance_of::<PyFloat>() => Self::Float(given.extract()?),
            Err(_) if given.is_instance_of::<PyInt>() => {
                given.extract().map(Self::Integer).or_else(|_| given.extract().map(Self::Float))?
            }
            Err(_) => Self::Host(host(&given)?),
        })
    }
}

impl Operand {
    /// As in NumPy, a Python integer takes the kind of the array that it meets.
    pub(crate) fn beside(self, other: &Lazy) -> tensorite::Result<Lazy> {
        match self {
            Self::Integer(number) if !other.dtype().is_integer() => other.evaluator().scalar(number as f32),
            other_kind => other_kind.on(other.evaluator()),
        }
    }

    pub(crate) fn on(self, evaluator: &Evaluator) -> tensorite::Result<Lazy> {
        match self {
            Self::Array(array) => Ok(array),
            Self::Float(number) => evaluator.scalar(number),
            Self::Integer(number) => {
                i32::try_from(number).map_or_else(|_| evaluator.scalar(number), |it| evaluator.scalar(it))
            }
            Self::Host(values) => Ok(evaluator.array(values)),
        }
    }
}

/// A copy of whatever NumPy or DLPack can read.
pub(crate) fn host(given: &Bound<'_, PyAny>) -> Result<tensorite::Array> {
    fn typed<T: Element + numpy::Element>(given: &Bound<'_, PyAny>) -> Option<Result<tensorite::Array>> {
        let array = given.cast::<PyArrayDyn<T>>().ok().filter(|array| array.is_c_contiguous() && array.is_aligned())?;
        let values = array.try_readonly().ok()?;
        Some(tensorite::Array::from_slice(array.shape(), values.as_slice().ok()?).map_err(Failure::from))
    }
    let any =
        |it| typed::<f32>(it).or_else(|| typed::<i64>(it)).or_else(|| typed::<i32>(it)).or_else(|| typed::<f16>(it));
    if let Some(array) = any(given) {
        return array;
    }
    let plain = given.py().import("tensorite._values")?.call_method1("plain", (given,))?;
    any(&plain).unwrap_or_else(|| Err(PyTypeError::new_err("the values cannot be read").into()))
}

/// A new NumPy array of the values. The types that NumPy lacks become `float32`.
pub(crate) fn to_numpy<'py>(py: Python<'py>, array: &Lazy) -> Result<Bound<'py, PyAny>> {
    fn typed<'py, T: Element + numpy::Element>(py: Python<'py>, array: &Lazy) -> Result<Bound<'py, PyAny>> {
        // The crate's own constructors panic when memory runs out.
        static EMPTY: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        let arguments = (PyTuple::new(py, array.shape().iter())?, numpy::dtype::<T>(py));
        let result = EMPTY.import(py, "numpy", "empty")?.call1(arguments)?;
        let mut place = result.cast::<PyArrayDyn<T>>().map_err(PyErr::from)?.readwrite();
        let values = place.as_slice_mut().map_err(PyErr::from)?;
        computing(py, || match array.dtype() == T::DTYPE {
            true => array.read_into(values),
            false => array.to_vec().map(|converted| values.copy_from_slice(&converted)),
        })?;
        drop(place);
        Ok(result)
    }
    match array.dtype() {
        DType::F16 => typed::<f16>(py, array),
        DType::I32 => typed::<i32>(py, array),
        DType::I64 => typed::<i64>(py, array),
        _ => typed::<f32>(py, array),
    }
}

/// One integer, or a sequence of them.
pub(crate) struct Numbers<T>(pub(crate) Vec<T>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for Numbers<T> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match !given.is_instance_of::<PyInt>() && given.len().is_ok() {
            true => given.extract().map(Self),
            false => given.extract().map(|number| Self(vec![number])).map_err(Into::into),
        }
    }
}

/// The numbers of a call such as `reshape(2, 3)` or `reshape((2, 3))`.
pub(crate) fn spread(arguments: &Bound<'_, PyTuple>) -> PyResult<Vec<isize>> {
    if arguments.len() == 1 { Ok(arguments.get_item(0)?.extract::<Numbers<_>>()?.0) } else { arguments.extract() }
}
