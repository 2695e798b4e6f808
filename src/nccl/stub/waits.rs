//! Waits under a deadline: for a communicator's background work, and for a stream.

use std::time::Duration;

use super::handle::HandleState;
use super::{CommHandle, NcclStub, RawStream, Status, group};
use crate::cuda::{self, poll_until};
use crate::memory::{Stream, WaitCheck};
use crate::{Error, ErrorKind, Result};

impl NcclStub {
    /// Waits until the communicator is no longer [in progress](Status::InProgress). It does not wait for a stream.
    ///
    /// A timeout leaves the communicator as it is: wait again, or abort it. An abort ends the wait at once.
    /// Inside an open group it is refused, since nothing is started until the group ends.
    ///
    /// On the CPU backend, a timeout after the init names the rank that is late, and so does an abort that follows it.
    pub fn busy_wait(&self, comm: &CommHandle, timeout: Duration) -> Result<()> {
        refuse_open_group("busy_wait")?;
        let check_wait = self.0.wait_check(timeout, "a communicator that is still in progress");
        self.busy_wait_with(comm, &naming_late_rank(self.state_of(comm)?, timeout, check_wait))
    }

    /// Like [`busy_wait`](Self::busy_wait), but until `check_wait` fails, in place of a timeout.
    pub(crate) fn busy_wait_with(&self, comm: &CommHandle, check_wait: WaitCheck<'_>) -> Result<()> {
        let state = self.state_of(comm)?;
        poll_until(check_wait, || Ok(state.poll()? == Status::Success))
    }

    /// Waits until `comm` has put its work on `stream`, and the stream has finished. Results can then be trusted.
    ///
    /// It fails as soon as `comm` does or is aborted, where the stream alone would end without an error and leave
    /// undefined data. A timeout is as in [`busy_wait`](Self::busy_wait). With no CUDA driver there is no stream to
    /// wait for, and host buffers are done when the communicator is.
    ///
    /// # Safety
    /// `stream` is a default stream, or stays alive during the call.
    pub unsafe fn wait_for_stream(&self, comm: &CommHandle, stream: RawStream, timeout: Duration) -> Result<()> {
        refuse_open_group("wait_for_stream")?;
        let state = self.state_of(comm)?;
        let check_wait = self.0.wait_check(timeout, "a communicator's stream");
        let check_wait = naming_late_rank(state, timeout, check_wait);
        let mut watch = None;
        poll_until(&check_wait, || {
            if state.poll()? == Status::InProgress {
                return Ok(false);
            }
            let watch = match &watch {
                Some(watch) => watch,
                None => watch.insert(cuda::Watch::new(Stream(stream.0.addr()), self.comm_cu_device(comm)?)?),
            };
            // A failure frees the stream, so the communicator is asked again afterwards.
            Ok(watch.is_idle()? && state.poll()? == Status::Success)
        })
    }

    /// [`wait_for_stream`](Self::wait_for_stream) for a stream of the `cudarc` crate, which makes the call safe.
    #[cfg(feature = "cuda")]
    pub fn synchronize(&self, comm: &CommHandle, stream: &cudarc::driver::CudaStream, timeout: Duration) -> Result<()> {
        // A default stream is that of the thread's context.
        stream.context().bind_to_thread().map_err(|cause| Error::new(ErrorKind::Cuda, cause))?;
        // SAFETY: the stream is borrowed.
        unsafe { self.wait_for_stream(comm, RawStream(stream.cu_stream().cast()), timeout) }
    }

    /// The [timeout](crate::Config::timeout) of the waits that are given none.
    pub(crate) fn timeout(&self) -> Duration {
        self.0.settings.timeout
    }
}

fn refuse_open_group(wait: &str) -> Result<()> {
    if group::is_open() {
        return Err(Error::argument(format_args!(
            "{wait} cannot be called while this thread has a group open: end it first"
        )));
    }
    Ok(())
}

/// Wraps `check_wait` so that its timeout names the rank that is late, where the backend can tell.
fn naming_late_rank(
    state: &HandleState,
    timeout: Duration,
    check_wait: impl Fn(Duration) -> Result<()>,
) -> impl Fn(Duration) -> Result<()> {
    move |waited| match check_wait(waited) {
        Err(error) if error.kind() == ErrorKind::Timeout => Err(state.late_rank(timeout).unwrap_or(error)),
        outcome => outcome,
    }
}
