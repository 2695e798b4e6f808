//! Waits for sockets to become ready.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
#[cfg(unix)]
use std::os::fd::RawFd as Raw;
#[cfg(windows)]
use std::os::windows::io::RawSocket as Raw;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use polling::{Event, Events};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fd::{AsFd, AsRawFd, BorrowedFd};

use super::sync::lock;

/// The bits of [`Source::armed`].
const READABLE: u8 = 1;
const WRITABLE: u8 = 2;

/// No single wait is longer, so that every system can represent its timeout.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// Something to wait for: a socket that can be read, or one that can be written.
#[derive(Clone, Debug)]
pub(crate) struct Interest {
    source: Arc<Source>,
    writing: bool,
}

/// A descriptor, as its registration, its interests and its poller all see it.
#[derive(Debug)]
struct Source {
    handle: Raw,
    /// The poller to which the descriptor has been added, if there is one.
    poller: Mutex<Option<Weak<polling::Poller>>>,
    /// The [`Interest::bit`]s that the poller is waiting for.
    armed: AtomicU8,
}

/// Lets a descriptor be waited for. Its owner drops or [ends](Self::end) this before closing the descriptor.
#[derive(Debug)]
pub(super) struct PollRegistration(Arc<Source>);

impl PollRegistration {
    pub fn of(descriptor: &impl AsFd) -> Self {
        let handle = descriptor.as_fd().as_raw_fd();
        Self(Arc::new(Source { handle, poller: Mutex::new(None), armed: AtomicU8::new(0) }))
    }

    pub fn interest(&self, writing: bool) -> Interest {
        Interest { source: self.0.clone(), writing }
    }

    /// Takes the descriptor out of its poller.
    pub fn end(&self) {
        let mut added_to = lock(&self.0.poller);
        let poller = added_to.take();
        if let Some(poller) = poller.as_ref().and_then(Weak::upgrade) {
            let _ = poller.delete(self.0.borrowed());
        }
    }
}

impl Drop for PollRegistration {
    fn drop(&mut self) {
        self.end();
    }
}

impl Source {
    fn borrowed(&self) -> BorrowedFd<'static> {
        // SAFETY: the number is only waited on, and an interest is used while its socket is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.handle) }
    }
}

impl Interest {
    fn bit(&self) -> u8 {
        if self.writing { WRITABLE } else { READABLE }
    }

    /// A number that tells this interest's socket from all others that are open.
    pub fn key(&self) -> usize {
        self.source.handle as usize
    }

    /// Whether a poller is waiting for this interest, and has not yet seen it ready.
    pub fn is_armed(&self) -> bool {
        // Relaxed: only the thread that owns the poller uses the bits.
        self.source.armed.load(Ordering::Relaxed) & self.bit() != 0
    }
}

/// The system's event queue, for a thread that waits on many sockets. Each socket belongs to one poller.
pub(crate) struct Poller {
    inner: Arc<polling::Poller>,
    events: Events,
    armed: HashMap<usize, Arc<Source>>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        #[cfg(unix)]
        let inner = super::fork::open_clear_of_streams(polling::Poller::new)?;
        #[cfg(windows)]
        let inner = polling::Poller::new()?;
        Ok(Self { inner: Arc::new(inner), events: Events::new(), armed: HashMap::new() })
    }

    /// Makes one wait end when `interest` is ready. After that it must be armed again.
    pub fn arm(&mut self, interest: &Interest) -> io::Result<()> {
        let source = &interest.source;
        let key = interest.key();
        let bits = source.armed.load(Ordering::Relaxed) | interest.bit();
        let event = Event::new(key, bits & READABLE != 0, bits & WRITABLE != 0);
        let mut poller = lock(&source.poller);
        if poller.is_some() {
            self.inner.modify(source.borrowed(), event)?;
        } else {
            // SAFETY: the descriptor's `PollRegistration` deletes it before it is closed.
            unsafe { self.inner.add(source.handle, event) }?;
            *poller = Some(Arc::downgrade(&self.inner));
        }
        source.armed.store(bits, Ordering::Relaxed);
        self.armed.insert(key, source.clone());
        Ok(())
    }

    /// Returns the [keys](Interest::key) of the sockets that are ready, or none at the timeout. Those sockets are no
    /// longer [armed](Interest::is_armed).
    pub fn wait(&mut self, timeout: Duration) -> io::Result<Vec<usize>> {
        self.events.clear();
        self.inner.wait(&mut self.events, Some(timeout.min(LONGEST_WAIT)))?;
        for source in self.events.iter().filter_map(|event| self.armed.remove(&event.key)) {
            source.armed.store(0, Ordering::Relaxed);
        }
        Ok(self.events.iter().map(|event| event.key).collect())
    }
}

/// The few sockets of one step of a call, which are others in the next step. One `poll` waits for them, with no
/// descriptor of its own and nothing to register. The list's memory is reused.
#[derive(Debug, Default)]
pub(crate) struct PollList(Vec<PollFd<'static>>);

impl PollList {
    pub fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity))
    }

    /// Waits until one of `interests` is ready, `timeout` has passed or a signal comes. Returns whether the first of
    /// them may be ready.
    pub fn wait(&mut self, interests: impl Iterator<Item = Interest>, timeout: Duration) -> bool {
        self.0.clear();
        self.0.extend(interests.map(|Interest { source, writing }| {
            PollFd::from_borrowed_fd(source.borrowed(), if writing { PollFlags::OUT } else { PollFlags::IN })
        }));
        let limit = Timespec::try_from(timeout.min(LONGEST_WAIT)).ok();
        let outcome = rustix::event::poll(&mut self.0, limit.as_ref());
        if outcome.is_err_and(|errno| errno != rustix::io::Errno::INTR) {
            // The caller tries its sockets again and loops, so a pause is all that is needed to go on.
            std::thread::sleep(timeout.min(Duration::from_millis(1)));
            return true;
        }
        self.0.first().is_some_and(|first| !first.revents().is_empty())
    }
}
