//! Finds the caller's job, and takes it over from our own wheel, whose side is `nccl_stub._hand_off`.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::signals;
use crate::comm::hand_off::{HostHandle, PROTOCOL, Port};
use crate::{Communicator, Error, ErrorKind};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Takes over the job of `given` or of `map_shards`, or else joins the launcher's. See [`super::communicator`].
pub(super) fn communicator(py: Python<'_>, given: Option<&Bound<'_, PyAny>>) -> PyResult<Communicator> {
    let modules = py.import("sys")?.getattr("modules")?.cast_into::<PyDict>()?;
    // With the adapters' shared module not even loaded, the caller cannot be inside `map_shards`.
    if given.is_some() || modules.contains("nccl_stub._job")? {
        let wheel = compatible_wheel(py)?;
        let comm = wheel.call_method1("choose", (given,))?;
        if !comm.is_none() {
            return take_over(&wheel, &comm);
        }
    }
    let config = super::config(py)?;
    Ok(py.detach(|| Communicator::from_env(config))?)
}

/// Returns the installed wheel's hand-off module, if it speaks this build's protocol.
fn compatible_wheel(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    let version = py.import("nccl_stub")?.getattr("__version__")?;
    let theirs = match py.import("nccl_stub._hand_off") {
        Ok(wheel) => match wheel.getattr("PROTOCOL")?.extract()? {
            PROTOCOL => return Ok(wheel),
            other => format!("speaks hand-off protocol {other}"),
        },
        Err(_) => "has no hand-off".to_owned(),
    };
    let message = format_args!(
        "the installed nccl_stub {version} {theirs}, and this extension embeds nccl-stub {VERSION}, which speaks \
         hand-off protocol {PROTOCOL}: upgrade the older one"
    );
    Err(Error::new(ErrorKind::Protocol, message).into())
}

/// Returns a communicator of this build that is tied to the wheel's `comm`. The first call for a `comm` joins.
fn take_over(wheel: &Bound<'_, PyModule>, comm: &Bound<'_, PyAny>) -> PyResult<Communicator> {
    let py = wheel.py();
    let (offer, capsule): (Vec<u8>, Bound<'_, PyCapsule>) = wheel.call_method1("offer", (comm,))?.extract()?;
    // SAFETY: a capsule of this name holds a port, and is alive.
    let port = unsafe { capsule.pointer_checked(Some(Port::CAPSULE))?.cast::<Port>().as_ref() }.clone();
    let reporter = FailedJoinReporter { comm, port: &port };

    let host = HostHandle::new(&offer, port.clone(), signals::check(py)?).map_err(|error| reporter.report(error))?;
    if let Some(guest) = host.earlier_guest() {
        return Ok(guest);
    }
    // Rank 0 makes the id, and the wheel's communicator broadcasts it.
    let own_id = py.detach(|| host.make_id()).map_err(|error| reporter.report(error))?;
    let own_id = own_id.as_ref().map_or(&[][..], |id| id.as_bytes());
    let id: Vec<u8> = wheel.call_method1("share_id", (comm, own_id))?.extract()?;
    let (guest, owner) = py.detach(|| host.join(&id)).map_err(|error| reporter.report(error))?;
    wheel.call_method1("adopt", (comm, PyCapsule::new_with_value(py, owner, Port::CAPSULE)?))?;
    Ok(guest)
}

/// Ends the job when this rank cannot join, since its peers are on their way to the join and would wait for it.
struct FailedJoinReporter<'a, 'py> {
    /// The wheel's communicator.
    comm: &'a Bound<'py, PyAny>,
    port: &'a Port,
}

impl FailedJoinReporter<'_, '_> {
    /// Fails the job with `error`, and returns the exception to raise. If Python raises meanwhile, it is that one.
    fn report(&self, error: Error) -> PyErr {
        self.fail_job(error).unwrap_or_else(|other| other)
    }

    fn fail_job(&self, error: Error) -> PyResult<PyErr> {
        let error = error.context(format_args!("an extension that embeds nccl-stub {VERSION} could not join"));
        let error = error.or_of_rank(self.comm.getattr("rank")?.extract()?);
        let port = self.port;
        self.comm.py().detach(|| port.fail(&error));
        // The job may have failed before, and then that failure is the cause of this one.
        let first_failure = self.comm.call_method0("failure")?;
        if let Some(raised) = signals::take_raised() {
            return Ok(raised);
        }
        Ok(if first_failure.is_none() { error.into() } else { PyErr::from_value(first_failure) })
    }
}
