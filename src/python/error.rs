//! The crate's errors as Python's exceptions.

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use super::signals;
use crate::{Error, ErrorKind};

/// If a signal's handler ended the wait, the result is what that raised, such as `KeyboardInterrupt`.
impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        if let Some(raised) = signals::take_raised() {
            return raised;
        }
        // If building the exception raises another, that one is the best there is to report.
        Python::attach(|py| exception(py, &error).unwrap_or_else(|other| other))
    }
}

/// Builds the Python exception for `error`, with its `kind` and `rank` attributes.
fn exception(py: Python<'_>, error: &Error) -> PyResult<PyErr> {
    let is_refusal = error.kind() == ErrorKind::InvalidArgument;
    // Without our package, a built-in class can be caught, and unpickled in any process.
    let class = match py.import("nccl_stub") {
        Ok(package) => package.getattr(if is_refusal { "InvalidArgumentError" } else { "Error" })?,
        Err(_) if is_refusal => py.get_type::<PyValueError>().into_any(),
        Err(_) => py.get_type::<PyRuntimeError>().into_any(),
    };
    let exception = class.call1((error.to_string(),))?;
    exception.setattr("kind", error.kind().name())?;
    exception.setattr("rank", error.rank())?;
    Ok(PyErr::from_value(exception))
}
