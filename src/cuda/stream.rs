//! Streams and events: waiting for them under a deadline, and refusing graph capture.

use super::driver::{CAPTURE_IMPLICIT, Driver, Handle, INVALID_CONTEXT, call};
use super::{Context, poll_until};
use crate::memory::{Patience, Span, Stream};
use crate::{Error, Result};

impl Stream {
    /// The calling thread's own default stream.
    pub(crate) const PER_THREAD: Self = Self(2);
    /// Stands for a stream that is known not to be of a primary context. It is never given to the driver.
    pub(crate) const FOREIGN: Self = Self(usize::MAX);

    /// Whether this is the null, legacy or per-thread stream, whose meaning depends on the calling thread.
    pub(crate) fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }
}

/// Fails if `stream` is being captured into a graph: the host's part of a call cannot be replayed.
pub(crate) fn refuse_capture(stream: Stream) -> Result<()> {
    let (driver, mut status) = (Driver::get()?, 0);
    // SAFETY: the stream is the caller's to vouch for, and the call writes a status to the local.
    match unsafe { (driver.cuStreamIsCapturing)(stream.0, &mut status) } {
        CAPTURE_IMPLICIT => status = 1,
        INVALID_CONTEXT if stream.is_default() => {}
        code => driver.check("cuStreamIsCapturing", code)?,
    }
    if status == 0 {
        return Ok(());
    }
    Err(Error::argument(
        "the stream is being captured into a CUDA graph, which cannot replay the host's part of this call: \
         make the call outside the capture",
    ))
}

/// Lets this thread ask about events while another captures a graph, which would otherwise spoil the capture.
pub(crate) fn ignore_captures() {
    const RELAXED: u32 = 2;
    if let Ok(driver) = Driver::get() {
        // SAFETY: the call swaps the mode with the temporary.
        unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut { RELAXED }) };
    }
}

/// Waits for all the work that is on `stream`. `buffer` says which device a default stream is of.
pub(crate) fn finish(stream: Stream, buffer: Span, patience: Patience<'_>) -> Result<()> {
    let context = Context::of_stream(stream, buffer, None)?;
    let (driver, _entered) = (context.driver, context.enter()?);
    // SAFETY: the stream is the caller's to vouch for.
    poll_until(patience, || driver.is_ready("cuStreamQuery", unsafe { (driver.cuStreamQuery)(stream.0) }))
}

/// A point in a stream's work. One that was never recorded counts as reached.
pub(crate) struct Event {
    context: Context,
    handle: Handle,
}

impl Event {
    pub fn new(context: &Context) -> Result<Self> {
        const WITHOUT_TIMING: u32 = 2;
        let (_entered, mut handle) = (context.enter()?, 0);
        // SAFETY: the call writes a handle to the local.
        unsafe { call!(context.driver, cuEventCreate(&mut handle, WITHOUT_TIMING))? };
        Ok(Self { context: context.clone(), handle })
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Moves the event to the end of `stream`, which is of the event's context.
    pub fn record(&self, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is live, and the stream is the caller's to vouch for.
        unsafe { call!(self.context.driver, cuEventRecord(self.handle, stream.0)) }
    }

    /// Makes later work on `stream` wait for the event.
    pub fn hold_back(&self, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: as for `record`.
        unsafe { call!(self.context.driver, cuStreamWaitEvent(stream.0, self.handle, 0)) }
    }

    pub fn is_reached(&self) -> Result<bool> {
        let driver = self.context.driver;
        // SAFETY: the event is live.
        driver.is_ready("cuEventQuery", unsafe { (driver.cuEventQuery)(self.handle) })
    }

    pub fn wait(&self, patience: Patience<'_>) -> Result<()> {
        poll_until(patience, || self.is_reached())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver does not wait for it, and frees it once it is reached.
        unsafe { (self.context.driver.cuEventDestroy_v2)(self.handle) };
    }
}
