//! Runs the all-reduces that a Python batch has collected.

use nccl_stub::{Communicator, Key, Result};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::error::{integer, refusal};
use crate::operation::Operation;
use crate::overlap::find_conflict;

/// The all-reduces of one batch, each with the key by which the ranks match it.
pub struct Entries(Vec<(Key, Py<Operation>)>);

impl Entries {
    pub fn new(py: Python<'_>, entries: Vec<(Bound<'_, PyAny>, Py<Operation>)>) -> PyResult<Self> {
        if let Some(places) = find_conflict(entries.iter().map(|(_, operation)| operation.get()).enumerate()) {
            let [low, high] = places.map(|place| &entries[place].0);
            return Err(refusal(py, format_args!("batch: the arrays of keys {low:?} and {high:?} overlap")));
        }
        entries.into_iter().map(|(name, each)| Ok((key_of(&name)?, each))).collect::<PyResult<_>>().map(Self)
    }

    pub fn must_be_awaited(&self) -> bool {
        self.0.iter().any(|(_, operation)| operation.get().must_be_awaited())
    }

    pub fn run(&self, comm: &Communicator) -> Result<()> {
        let mut buffers = self.0.iter().map(|(_, each)| each.get().target().as_target()).collect::<Result<Vec<_>>>()?;
        let batch = comm.batch();
        for ((key, operation), buffer) in self.0.iter().zip(&mut buffers) {
            batch.all_reduce_in_place(key.clone(), buffer, operation.get().op())?;
        }
        batch.finish()
    }
}

/// A key is a string, an integer, or a tuple of those.
fn key_of(key: &Bound<'_, PyAny>) -> PyResult<Key> {
    match key.cast::<PyTuple>() {
        Ok(parts) => parts.iter().map(|part| key_part(&part)).collect(),
        Err(_) => key_part(key),
    }
}

fn key_part(part: &Bound<'_, PyAny>) -> PyResult<Key> {
    match part.cast::<PyString>() {
        Ok(text) => text.to_str().map(Key::from),
        Err(_) => integer::<i128>("the key", part).map(Key::from),
    }
}
