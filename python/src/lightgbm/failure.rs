//! The ways in which a callback from LightGBM can fail, and the Python exceptions that they become.

use std::fmt;

use nccl_stub::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::error::exception;
use crate::waiting::conclude;

/// Why a callback stopped LightGBM.
pub enum Failure {
    /// A collective failed.
    Call(Error),
    /// Python code that the callback ran has raised.
    Raised(PyErr),
    /// LightGBM sent something that the follower does not expect, and that the text describes.
    Unexpected(&'static str),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Call(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(error) => error.fmt(formatter),
            Self::Raised(error) => error.fmt(formatter),
            Self::Unexpected(what) => write!(formatter, "this version of LightGBM cannot be followed: it gave {what}"),
        }
    }
}

impl Failure {
    pub fn raise<T>(self, py: Python<'_>) -> PyResult<T> {
        match self {
            Self::Call(error) => conclude(py, Err(error)),
            Self::Raised(error) => Err(error),
            Self::Unexpected(_) => Err(exception(py, ErrorKind::Unavailable, None, self)),
        }
    }
}
