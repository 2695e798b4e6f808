//! Turns the crate's errors, and bad arguments, into the package's exceptions.

use std::fmt::Display;

use nccl_stub::{ErrorKind, MAX_RANKS};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for nccl_stub::Result<T> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, error.kind(), error.rank(), &error))
    }
}

/// The exception for an argument that is refused before anything is sent.
pub fn refusal(py: Python<'_>, message: impl Display) -> PyErr {
    exception(py, ErrorKind::InvalidArgument, None, message)
}

#[cold]
pub fn exception(py: Python<'_>, kind: ErrorKind, rank: Option<usize>, message: impl Display) -> PyErr {
    let class = if kind == ErrorKind::InvalidArgument { "InvalidArgumentError" } else { "Error" };
    let arguments = (message.to_string(), kind.name(), rank);
    let made = py.import("nccl_stub._errors").and_then(|errors| errors.call_method1(class, arguments));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// An integer argument. One that does not fit is refused by name, where Python would only say that it overflows.
#[inline]
pub fn integer<'py, T>(role: &str, value: &Bound<'py, PyAny>) -> PyResult<T>
where
    T: for<'a> FromPyObject<'a, 'py, Error = PyErr>,
{
    value.extract().map_err(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(value.py()) {
            refusal(value.py(), format_args!("{role} {value} is out of range"))
        } else {
            error
        }
    })
}

/// A list with at most one integer for each rank. `values` may be an endless iterator, so only that many are read.
pub fn integers(role: &str, values: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    let list =
        values.try_iter()?.take(MAX_RANKS + 1).map(|value| integer(role, &value?)).collect::<PyResult<Vec<_>>>()?;
    if list.len() > MAX_RANKS {
        let why = format_args!("{role} is given over {MAX_RANKS} times: expected at most once for each rank");
        return Err(refusal(values.py(), why));
    }
    Ok(list)
}
