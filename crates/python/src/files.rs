//! GGUF and safetensors files.

use crate::values::type_object;
use crate::waiting::computing;
use crate::{array::Array, devices::evaluator, errors::Result, metadata};
use pyo3::types::{PyDict, PyTuple};
use pyo3::{IntoPyObjectExt, prelude::*};
use std::path::PathBuf;
use tensorite::{Safetensors, gguf};

#[pyclass(frozen, module = "tensorite._native")]
pub(crate) struct Gguf(gguf::Gguf);

#[pymethods]
impl Gguf {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> Result<Self> {
        Ok(Self(py.detach(|| gguf::Gguf::open(path))?))
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let all = PyDict::new(py);
        self.0.metadata().iter().try_for_each(|(key, value)| all.set_item(key, metadata::to_python(py, value)?))?;
        Ok(all)
    }

    /// Each one's type and shape, by its name.
    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let all = PyDict::new(py);
        for tensor in self.0.tensors() {
            let dtype = tensor
                .ty()
                .map_or_else(|_| tensor.type_name().into_bound_py_any(py), |ty| Ok(type_object(py, ty.dtype)))?;
            all.set_item(tensor.name(), (dtype, PyTuple::new(py, tensor.shape())?))?;
        }
        Ok(all)
    }

    fn read(&self, py: Python<'_>, name: &str, device: Option<&str>) -> Result<Array> {
        Ok(evaluator(py, device)?.array(py.detach(|| tensorite::Array::from_gguf(&self.0, name))?).into())
    }
}

#[pyfunction]
pub(crate) fn load_safetensors<'py>(
    py: Python<'py>,
    path: PathBuf,
    device: Option<&str>,
) -> Result<Bound<'py, PyDict>> {
    let (evaluator, file, all) = (evaluator(py, device)?, py.detach(|| Safetensors::open(path))?, PyDict::new(py));
    for name in file.names() {
        all.set_item(
            name,
            Array::from(evaluator.array(py.detach(|| tensorite::Array::from_safetensors(&file, name))?)),
        )?;
        py.check_signals()?;
    }
    Ok(all)
}

type Named<T> = Vec<(String, T)>;

fn fetch(py: Python<'_>, arrays: Named<Bound<'_, Array>>) -> Result<Named<tensorite::Array>> {
    let one = |(name, array): (_, Bound<'_, Array>)| {
        py.check_signals()?;
        let array = array.get().lazy();
        Ok((name, computing(py, || array.to_array())?))
    };
    arrays.into_iter().map(one).collect()
}

#[pyfunction]
pub(crate) fn save_gguf(
    py: Python<'_>,
    path: PathBuf,
    arrays: Named<Bound<'_, Array>>,
    metadata: Named<Bound<'_, PyAny>>,
) -> Result<()> {
    let entries = metadata.into_iter().map(|(key, value)| Ok((key, metadata::from_python(&value, 0)?)));
    let (metadata, arrays) = (entries.collect::<Result<gguf::Metadata>>()?, fetch(py, arrays)?);
    Ok(py.detach(|| tensorite::Array::save_gguf(path, &metadata, arrays.iter().map(|(name, array)| (name, array))))?)
}

#[pyfunction]
pub(crate) fn save_safetensors(
    py: Python<'_>,
    path: PathBuf,
    arrays: Named<Bound<'_, Array>>,
    metadata: Named<String>,
) -> Result<()> {
    let (metadata, arrays) =
        (Vec::from_iter(metadata.iter().map(|(key, value)| (&**key, &**value))), fetch(py, arrays)?);
    Ok(py.detach(|| {
        tensorite::Array::save_safetensors(path, &metadata, arrays.iter().map(|(name, array)| (name, array)))
    })?)
}
