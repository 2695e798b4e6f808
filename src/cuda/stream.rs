//! Streams and events: ordering them, and waiting for them under a deadline.

use super::context::{Context, current_device};
use super::driver::{Driver, Handle, call};
use super::wait::poll_until;
use crate::Result;
use crate::memory::{Span, Stream, WaitCheck};

/// Under capture, makes an event's record or wait a node of the graph, which acts at each launch.
const EXTERNAL: u32 = 1;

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

/// Waits for all the work that is on `stream`. `buffer` says which device a default stream is of.
pub(crate) fn finish(stream: Stream, buffer: Span, check_wait: WaitCheck<'_>) -> Result<()> {
    let watch = Watch { stream, context: Some(Context::of_stream(stream, buffer, None)?) };
    poll_until(check_wait, || watch.is_idle())
}

/// Asks a stream whether it has finished.
pub(crate) struct Watch {
    stream: Stream,
    /// `None` where there is no GPU, and so no work on a default stream.
    context: Option<Context>,
}

impl Watch {
    /// On a thread with no context, a default stream is that of `device`.
    pub fn new(stream: Stream, device: usize) -> Result<Self> {
        let context = match current_device() {
            None if stream.is_default() => Driver::if_loaded().and_then(|_| Context::primary(device).ok()),
            _ => Some(Context::of_stream(stream, Span::EMPTY, None)?),
        };
        Ok(Self { stream, context })
    }

    pub fn is_idle(&self) -> Result<bool> {
        let Some(context) = &self.context else { return Ok(true) };
        let _entered = context.enter()?;
        // SAFETY: the stream is the caller's to vouch for.
        context.driver.is_ready("cuStreamQuery", unsafe { (context.driver.cuStreamQuery)(self.stream.0) })
    }
}

/// A point in a stream's work. One that was never recorded counts as reached.
pub(crate) struct Event {
    context: Context,
    handle: Handle,
}

impl Event {
    pub fn new(context: &Context) -> Result<Self> {
        const WITHOUT_TIMING: u32 = 2;
        let _entered = context.enter()?;
        let mut handle = 0;
        // SAFETY: the call writes a handle to the local.
        unsafe { call!(context.driver, cuEventCreate(&mut handle, WITHOUT_TIMING))? };
        Ok(Self { context: context.clone(), handle })
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// A new event that is reached when `stream`, which is of `context`, has done its work so far.
    pub fn at_end_of(stream: Stream, context: &Context) -> Result<Self> {
        let event = Self::new(context)?;
        event.record(stream)?;
        Ok(event)
    }

    /// Moves the event to the end of `stream`, which is of the event's context.
    pub fn record(&self, stream: Stream) -> Result<()> {
        self.record_with(stream, 0)
    }

    /// Has each launch of the graph that `stream` is capturing [record](Self::record) the event.
    pub fn record_at_launch(&self, stream: Stream) -> Result<()> {
        self.record_with(stream, EXTERNAL)
    }

    fn record_with(&self, stream: Stream, flags: u32) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is live, and the stream is the caller's to vouch for.
        unsafe { call!(self.context.driver, cuEventRecordWithFlags(self.handle, stream.0, flags)) }
    }

    /// Makes later work on `stream` wait for the event.
    pub fn hold_back(&self, stream: Stream) -> Result<()> {
        self.hold_back_with(stream, 0)
    }

    /// Has each launch of the graph that `stream` is capturing wait for the event as it is then.
    pub fn hold_back_at_launch(&self, stream: Stream) -> Result<()> {
        self.hold_back_with(stream, EXTERNAL)
    }

    fn hold_back_with(&self, stream: Stream, flags: u32) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is live, and the stream is the caller's to vouch for.
        unsafe { call!(self.context.driver, cuStreamWaitEvent(stream.0, self.handle, flags)) }
    }

    pub fn is_reached(&self) -> Result<bool> {
        let driver = self.context.driver;
        // SAFETY: the event is live.
        driver.is_ready("cuEventQuery", unsafe { (driver.cuEventQuery)(self.handle) })
    }

    /// Waits on the host until the event is reached, or `check_wait` fails.
    pub fn wait(&self, check_wait: WaitCheck<'_>) -> Result<()> {
        poll_until(check_wait, || self.is_reached())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver does not wait for it, and frees it once it is reached.
        unsafe { (self.context.driver.cuEventDestroy_v2)(self.handle) };
    }
}
