//! Tensorite's errors as exceptions.

use pyo3::prelude::*;
use tensorite::{ErrorKind, without_line};

mod classes {
    pyo3::import_exception!(tensorite._errors, Error);
    pyo3::import_exception!(tensorite._errors, InvalidError);
    pyo3::import_exception!(tensorite._errors, UnsupportedError);
    pyo3::import_exception!(tensorite._errors, MalformedError);
    pyo3::import_exception!(tensorite._errors, OutOfMemoryError);
    pyo3::import_exception!(tensorite._errors, FileError);
}

/// Either side's failure, so that `?` takes both.
pub(crate) struct Failure(PyErr);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl From<tensorite::Error> for Failure {
    fn from(error: tensorite::Error) -> Self {
        let message = without_line(&error.to_string()).to_owned();
        Self(match error.kind() {
            ErrorKind::Invalid => classes::InvalidError::new_err(message),
            ErrorKind::Unsupported => classes::UnsupportedError::new_err(message),
            ErrorKind::Malformed => classes::MalformedError::new_err(message),
            ErrorKind::OutOfMemory => classes::OutOfMemoryError::new_err(message),
            ErrorKind::Io => classes::FileError::new_err(message),
            _ => classes::Error::new_err(message),
        })
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

/// Returns an `InvalidError` unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err(tensorite::Error::invalid(format!($($message)+)).into());
        }
    }};
}

pub(crate) use require;
