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

/// The ways in which one communicator's ranks can reach each other's buffers.
#[derive(Default)]
pub struct Sharing {
    /// Set once the ranks have found out whether they are all threads of this process. If they are, it holds their
    /// lock.
    pub threads: OnceLock<Option<Arc<AccessLock>>>,
    /// How many windows have been registered. All ranks count alike, so it also numbers them.
    registered: AtomicU64,
    windows: Mutex<Vec<Arc<Window>>>,
}

/// Memory that the ranks have registered together: one segment for each rank.
struct Window {
    number: u64,
    own: Arc<Segment>,
    attachment: Attachment,
    /// Indexed by rank. Only the other ranks of this host have a segment here.
    peers: Vec<Option<PeerSegment>>,
}

impl Window {
    /// Whether peers can reach all of `span` through this window.
    fn reaches(&self, span: Span) -> bool {
        let whole = self.own.addresses();
        let part = span.addresses();
        whole.start <= part.start && part.end <= whole.end && self.attachment.holds()
    }
}

/// Keeps a window registered until it is dropped.
#[derive(Debug)]
pub struct Registration {
    sharing: Weak<Sharing>,
    number: u64,
}

/// Where a buffer lies, as its owner tells the peers: at an offset in a window, or among threads, at an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BufferLocation {
    offset: u64,
    /// The window's number above the length, so that a call's two locations fit in a message's own cache line.
    window_and_len: u64,
}

impl BufferLocation {
    const LEN_BITS: u32 = 40;
    /// The highest number that a window can have. Among threads, it stands for the whole process.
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

    /// Whether the two buffers start at the same byte.
    pub fn starts_with(self, other: Self) -> bool {
        self.window() == other.window() && self.offset == other.offset
    }
}

impl Sharing {
    pub fn has_had_windows(&self) -> bool {
        self.registered.load(Ordering::Relaxed) > 0
    }

    /// Registers a window. Every rank adds its windows in the same order, between the same calls.
    pub fn add(
        self: &Arc<Self>,
        own: Arc<Segment>,
        attachment: Attachment,
        peers: Vec<Option<PeerSegment>>,
    ) -> Registration {
        let number = self.registered.fetch_add(1, Ordering::Relaxed) + 1;
        lock(&self.windows).push(Arc::new(Window { number, own, attachment, peers }));
        Registration { sharing: Arc::downgrade(self), number }
    }

    /// Prepares to show one call's buffers to the peers.
    pub fn expose<'a>(&'a self, send: Span<'a>, recv: SpanMut<'a>) -> Exposure<'a> {
        let access_lock = self.threads.get().and_then(Option::as_deref);
        let windows = if access_lock.is_some() { [None, None] } else { self.windows_of([send, *recv]) };
        Exposure { sharing: self, access_lock, spans: [send, *recv], recv, windows }
    }

    /// The window that reaches each of `spans`, where there is one.
    fn windows_of(&self, spans: [Span; 2]) -> [Option<Arc<Window>>; 2] {
        let windows = lock(&self.windows);
        spans.map(|span| windows.iter().find(|window| window.reaches(span)).cloned())
    }
}

impl Registration {
    /// Takes the window out of the engine's use, and keeps its segments mapped whatever fails.
    pub fn hold(self) -> Option<HeldWindow> {
        let sharing = self.sharing.upgrade()?;
        let window = lock(&sharing.windows).iter().find(|window| window.number == self.number).cloned();
        window.map(HeldWindow)
    }
}

/// A window that the engine no longer uses. Its holders order their own accesses to it.
pub struct HeldWindow(Arc<Window>);

impl HeldWindow {
    /// The segment of `rank`, which may be this rank.
    ///
    /// # Safety
    /// `rank` is on this host, and the ranks keep their accesses from racing.
    pub unsafe fn segment(&self, rank: usize) -> SpanMut<'_> {
        let Window { own, peers, .. } = &*self.0;
        match &peers[rank] {
            // SAFETY: the window keeps the peer's segment mapped, and the caller keeps accesses from racing.
            Some(peer) => unsafe { peer.span() },
            // SAFETY: the window keeps this rank's segment mapped, and the caller keeps accesses from racing.
            None => unsafe { SpanMut::host(own.start(), own.addresses().len()) },
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(sharing) = self.sharing.upgrade() {
            lock(&sharing.windows).retain(|window| window.number != self.number);
        }
    }
}

/// One call's buffers. Once their locations are sent, the call either hears that every peer is done with them, or
/// [revokes](Self::revoke) them.
pub struct Exposure<'a> {
    sharing: &'a Sharing,
    access_lock: Option<&'a AccessLock>,
    /// The send and receive buffers, indexed by [`Side`].
    spans: [Span<'a>; 2],
    recv: SpanMut<'a>,
    /// The window in which each of `spans` lies.
    windows: [Option<Arc<Window>>; 2],
}

impl Exposure<'_> {
    /// Where the peers find this rank's buffer on `side`.
    pub fn location(&self, side: Side) -> BufferLocation {
        let span = self.spans[side as usize];
        match &self.windows[side as usize] {
            Some(window) => {
                BufferLocation::new(window.number, span.address() - window.own.addresses().start, span.len())
            }
            None if self.access_lock.is_some() => {
                BufferLocation::new(BufferLocation::LAST_WINDOW, span.address(), span.len())
            }
            None => BufferLocation::default(),
        }
    }

    /// Opens the way to the peers' buffers. Among threads, it fails once any rank has revoked its buffers.
    #[inline]
    pub fn enter(&self) -> Result<PeerAccess<'_>> {
        let guard = self.access_lock.map(AccessLock::enter).transpose()?;
        Ok(PeerAccess { guard, windows: &self.windows })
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
        if let Some(access_lock) = self.access_lock {
            access_lock.close(cause.clone());
        }
        for window in self.windows.iter().flatten() {
            window.own.detach(self.recv);
        }
        // The communicator has failed, so this lets go of the memory of any peer that has died.
        lock(&self.sharing.windows).clear();
    }
}

/// Access to the peers' buffers, which stay mapped while it lasts.
pub struct PeerAccess<'a> {
    /// Held only among threads.
    guard: Option<AccessGuard<'a>>,
    windows: &'a [Option<Arc<Window>>; 2],
}

impl PeerAccess<'_> {
    /// The buffer at `location`, which is in the window that holds this rank's own buffer on `side`.
    ///
    /// # Safety
    /// `rank` published `location` for this call. Only a receive buffer is written, and no byte is written while
    /// another rank uses it.
    #[inline]
    pub unsafe fn peer(&self, rank: usize, side: Side, location: BufferLocation) -> SpanMut<'_> {
        let offset = location.offset as usize;
        let len = location.len();
        if let Some(guard) = &self.guard {
            // SAFETY: the peer has exposed these bytes, and if it fails, it closes the lock before it lets go of them.
            return unsafe { guard.span(offset, len) };
        }
        let Some(window) = &self.windows[side as usize] else { return SpanMut::EMPTY };
        let Some(segment) = &window.peers[rank] else { return SpanMut::EMPTY };
        // SAFETY: the caller keeps to the bytes that the peer has exposed.
        unsafe { segment.span() }.part(offset, len)
    }
}
