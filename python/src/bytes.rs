//! Copies byte strings to and from Python. pyo3's own conversions panic or abort when memory is short.

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

/// Becomes `bytes`, or raises `MemoryError`.
pub struct Bytes(pub Vec<u8>);

impl Bytes {
    pub fn copy_of(data: &[u8]) -> PyResult<Self> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(data.len()).map_err(|_| PyMemoryError::new_err(()))?;
        copy.extend_from_slice(data);
        Ok(Self(copy))
    }

    pub fn each(all: Vec<Vec<u8>>) -> Vec<Self> {
        all.into_iter().map(Self).collect()
    }
}

impl<'py> IntoPyObject<'py> for Bytes {
    type Target = PyBytes;
    type Output = Bound<'py, PyBytes>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        PyBytes::new_with(py, self.0.len(), |buffer| {
            buffer.copy_from_slice(&self.0);
            Ok(())
        })
    }
}
