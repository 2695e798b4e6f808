//! The host's side of handing a job to a wheel that embeds the crate.
#![allow(unsafe_code)]

use nccl_stub::hand_off::Port;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::bytes::Bytes;
use crate::communicator::Communicator;

#[pyfunction]
pub fn offer_to_guest<'py>(py: Python<'py>, comm: &Communicator) -> PyResult<(Bytes, Bound<'py, PyCapsule>)> {
    let (offer, port) = comm.call(py, |comm| comm.offer_to_guest())?;
    Ok((Bytes(offer), PyCapsule::new_with_value(py, port, Port::CAPSULE)?))
}

#[pyfunction]
pub fn adopt_guest(py: Python<'_>, comm: &Communicator, capsule: &Bound<'_, PyCapsule>) -> PyResult<()> {
    // SAFETY: a capsule of this name holds a port, and is alive.
    let guest = unsafe { capsule.pointer_checked(Some(Port::CAPSULE))?.cast::<Port>().as_ref() }.clone();
    comm.call(py, |comm| {
        comm.adopt_guest(guest);
        Ok(())
    })
}
