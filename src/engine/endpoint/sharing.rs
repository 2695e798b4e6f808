//! Which of the caller's memory a rank's peers can reach, and how a failing call takes it back.
//!
//! Processes reach the windows that they have registered together. Threads of one process reach any buffer.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use bytemuck::{Pod, Zeroable};

use crate::memory::{AccessGuard, AccessLock, Attachment, PeerSegment, Segment, Span, SpanMut};
use crate::operation::Side;
use crate::os::lock;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Sharing {
    /// Once the ranks have found out: their gate, if they are all threads of this process.
    pub threads: OnceLock<Option<Arc<AccessLock>>>,
    /// How many windows have been registered. All ranks count alike, so it also numbers them.
    registered: AtomicU64,
    windows: Mutex<Vec<Arc<Window>>>,
}

/// One segment of each rank's.
struct Window {
    number: u64,
    own: Arc<Segment>,
    attachment: Attachment,
    /// By rank.
    peers: Vec<Option<PeerSegment>>,
}

/// Keeps a window registered.
#[derive(Debug)]
pub struct Registration(Weak<Sharing>, u64);

/// Where a buffer lies: in a window, from an offset; or among threads, at an address. Its owner publishes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Location {
    offset: u64,
    /// The window's number above the length, so that a call's two locations fit in a message's own cache line.
    window_and_len: u64,
}

impl Location {
    const LEN_BITS: u32 = 40;
    /// Stands for the whole process among threads.
    const LAST_WINDOW: u64 = u64::MAX >> Self::LEN_BITS;

    /// A buffer whose length or window does not fit is out of reach, and so takes the ordinary path.
    fn new(window: u64, offset: usize, len: usize) -> Self {
        if window > Self::LAST_WINDOW || len as u64 >> Self::LEN_BITS != 0 {
            return Self::default();
        }
        Self { offset: offset as u64, window_and_len: window << Self::LEN_BITS | len as u64 }
    }

    /// The window's number, or 0 if peers cannot reach the buffer.
    pub fn window(self) -> u64 {
        self.window_and_len >> Self::LEN_BITS
    }

    fn len(self) -> usize {
        (self.window_and_len & ((1 << Self::LEN_BITS) - 1)) as usize
    }

    pub fn starts_with(self, other: Self) -> bool {
        self.window() == other.window() && self.offset == other.offset
    }
}

impl Sharing {
    pub fn has_had_windows(&self) -> bool {
        self.registered.load(Ordering::Relaxed) > 0
    }

    /// Every rank adds its windows in the same order, between the same calls.
    pub fn add(
        self: &Arc<Self>,
        own: Arc<Segment>,
        attachment: Attachment,
        peers: Vec<Option<PeerSegment>>,
    ) -> Registration {
        let number = self.registered.fetch_add(1, Ordering::Relaxed) + 1;
        lock(&self.windows).push(Arc::new(Window { number, own, attachment, peers }));
        Registration(Arc::downgrade(self), number)
    }

    /// Prepares to show one call's buffers to the peers.
    pub fn expose<'a>(&'a self, send: Span<'a>, recv: SpanMut<'a>) -> Exposure<'a> {
        let gate = self.threads.get().and_then(Option::as_deref);
        let windows = if gate.is_some() { [None, None] } else { self.windows_of([send, *recv]) };
        Exposure { sharing: self, gate, spans: [send, *recv], recv, windows }
    }

    fn windows_of(&self, spans: [Span; 2]) -> [Option<Arc<Window>>; 2] {
        let windows = lock(&self.windows);
        spans.map(|span| {
            let (part, holds) = (span.addresses(), |window: &Window| window.attachment.holds());
            let covers = |whole: std::ops::Range<usize>| whole.start <= part.start && part.end <= whole.end;
            windows.iter().find(|window| covers(window.own.addresses()) && holds(window)).cloned()
        })
    }
}

impl Registration {
    /// Takes the window out of the engine's use, and keeps its segments mapped whatever fails.
    pub fn hold(self) -> Option<HeldWindow> {
        let sharing = self.0.upgrade()?;
        let window = lock(&sharing.windows).iter().find(|window| window.number == self.1).cloned();
        window.map(HeldWindow)
    }
}

/// A window whose use is its holders' own affair.
pub struct HeldWindow(Arc<Window>);

impl HeldWindow {
    /// # Safety
    /// `rank` is on this host, and the ranks keep their accesses from racing.
    pub unsafe fn segment(&self, rank: usize) -> SpanMut<'_> {
        let Window { own, peers, .. } = &*self.0;
        // SAFETY: the window keeps both kinds of segment mapped. The rest is the caller's promise.
        unsafe { peers[rank].as_ref().map_or(SpanMut::host(own.start(), own.addresses().len()), |peer| peer.span()) }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.upgrade().iter().for_each(|sharing| lock(&sharing.windows).retain(|window| window.number != self.1));
    }
}

/// One call's buffers. Once their locations are sent, the call either hears that every peer is done with them, or
/// [revokes](Self::revoke) them.
pub struct Exposure<'a> {
    sharing: &'a Sharing,
    gate: Option<&'a AccessLock>,
    spans: [Span<'a>; 2],
    recv: SpanMut<'a>,
    windows: [Option<Arc<Window>>; 2],
}

impl Exposure<'_> {
    pub fn location(&self, side: Side) -> Location {
        let span = self.spans[side as usize];
        let (window, start) = match &self.windows[side as usize] {
            Some(window) => (window.number, window.own.addresses().start),
            None if self.gate.is_some() => (Location::LAST_WINDOW, 0),
            None => return Location::default(),
        };
        Location::new(window, span.address() - start, span.len())
    }

    /// Opens the way to the peers' buffers. Among threads, it fails once any has revoked its own.
    #[inline]
    pub fn enter(&self) -> Result<Access<'_>> {
        Ok(Access { pass: self.gate.map(AccessLock::enter).transpose()?, windows: &self.windows })
    }

    /// Fails if another communicator's failure has detached these buffers during the call.
    pub fn check(&self) -> Result<()> {
        if self.windows.iter().flatten().all(|window| window.attachment.holds()) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Aborted, "its buffer was detached by a failure on another communicator"))
    }

    /// Makes sure that no peer touches these buffers again, however long it has been stopped.
    #[cold]
    pub fn revoke(&self, cause: Error) {
        self.gate.into_iter().for_each(|gate| gate.close(cause.clone()));
        self.windows.iter().flatten().for_each(|window| window.own.detach(self.recv));
        // The communicator has failed, so this lets go of the memory of any peer that has died.
        lock(&self.sharing.windows).clear();
    }
}

/// While it lasts, the peers' buffers stay mapped.
pub struct Access<'a> {
    pass: Option<AccessGuard<'a>>,
    windows: &'a [Option<Arc<Window>>; 2],
}

impl Access<'_> {
    /// The buffer at `location`, which is in the window that holds this rank's own buffer on `side`.
    ///
    /// # Safety
    /// `rank` published `location` for this call. A receive buffer alone is written, and no byte while another rank uses it.
    #[inline]
    pub unsafe fn peer(&self, rank: usize, side: Side, location: Location) -> SpanMut<'_> {
        let len = location.len();
        let segment = || self.windows[side as usize].as_ref()?.peers[rank].as_ref();
        // SAFETY: the caller's promise. A thread that fails closes the gate.
        unsafe {
            match &self.pass {
                Some(pass) => pass.span(location.offset as usize, len),
                None => segment().map_or(SpanMut::EMPTY, |each| each.span().part(location.offset as usize, len)),
            }
        }
    }
}
