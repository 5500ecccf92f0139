//! GGUF's metadata values as Python's, in such a way that writing one back keeps its type.

use crate::errors::Result;
use numpy::{PyArray1, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::{IntoPyObjectExt, exceptions::PyTypeError, prelude::*};
use tensorite::gguf::{Array, Value, limits};

macro_rules! numbers {
    ($($variant:ident($type:ty))+) => {
        /// The usual types are Python's own, and the others NumPy's.
        pub(crate) fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
            #[allow(unreachable_patterns, reason = "the usual types come twice")]
            match value {
                Value::U32(number) => number.into_bound_py_any(py),
                Value::F32(number) => number.into_bound_py_any(py),
                Value::Bool(flag) => flag.into_bound_py_any(py),
                Value::String(text) => text.into_bound_py_any(py),
                $(Value::$variant(number) => PyArray1::from_slice(py, &[*number]).get_item(0),)+
                $(Value::Array(Array::$variant(numbers)) => Ok(PyArray1::from_slice(py, numbers).into_any()),)+
                Value::Array(items) => {
                    items.iter().map(|item| to_python(py, &item)).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
                }
                _ => value.to_string().into_bound_py_any(py),
            }
        }

        fn of_numbers(array: &Bound<'_, PyUntypedArray>) -> PyResult<Option<Value>> {
            let flat = array.call_method0("flatten")?;
            $(if let (Ok(numbers), 0 | 1) = (flat.cast::<PyArray1<$type>>(), array.ndim()) {
                let numbers = numbers.to_vec()?;
                return Ok(Some(if array.ndim() == 0 { numbers[0].into() } else { numbers.into() }));
            })+
            Ok(None)
        }
    };
}

numbers!(U8(u8) I8(i8) U16(u16) I16(i16) U32(u32) I32(i32) U64(u64) I64(i64) F32(f32) F64(f64) Bool(bool));

/// `depth` counts the lists around the value.
pub(crate) fn from_python(given: &Bound<'_, PyAny>, depth: u64) -> Result<Value> {
    let refuse = || PyTypeError::new_err(format!("GGUF has no metadata like {:.80}", given.to_string())).into();
    let typed = given.py().import("tensorite._values")?.call_method1("metadata", (given,))?;
    if let Ok(array) = typed.cast::<PyUntypedArray>() {
        return of_numbers(array)?.ok_or_else(refuse);
    }
    if let Ok(value) =
        typed.extract::<String>().map(Value::from).or_else(|_| typed.extract::<Vec<String>>().map(Value::from))
    {
        return Ok(value);
    }
    let items = typed.extract::<Vec<Bound<'_, PyAny>>>().ok().filter(|_| depth < limits::NESTING).ok_or_else(refuse)?;
    let nested = |item| if let Value::Array(array) = from_python(item, depth + 1)? { Ok(array) } else { Err(refuse()) };
    Ok(Value::Array(Array::Array(items.iter().map(nested).collect::<Result<_>>()?)))
}
