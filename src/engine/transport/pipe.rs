//! The lane for a pair's sends and receives: a stream of bytes each way.
//!
//! It shares no buffer and no lock with the pair's link for collectives, and its two directions share none with each
//! other. So a send or a receive that waits holds up only later ones with the same peer, in the same direction.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use super::byte_ring::{ByteRing, Role};
use super::nccl_counts::NcclCounts;
use super::tcp::bytes_moved;
use super::wakeup::Wakeup;
use crate::memory::{Region, Span, SpanMut};
use crate::operation::LabelHash;
use crate::os::{Interest, Socket};

/// One rank's two ends of the streams to and from a peer.
pub struct Pipe {
    writer: SharedEnd<PipeEnd>,
    reader: SharedEnd<PipeReader>,
    nccl_counts: NcclCounts,
}

/// One end of a pipe, which one call at a time may use. A call never blocks on its lock, so it can hold several ends
/// without a deadlock.
pub struct SharedEnd<T> {
    end: Mutex<T>,
    /// Whether a call has found the end in use, and wants a wake when it is given back.
    is_wanted: AtomicBool,
}

/// What a stream runs over.
enum Medium {
    Memory { ring: ByteRing, peer_wakeup: Arc<Wakeup> },
    Tcp(Arc<Socket>),
}

/// The writing or the reading end of one stream.
pub struct PipeEnd {
    medium: Medium,
    role: Role,
    /// Why the connection ended. The control channel knows better, so this is no error yet.
    ended: Option<io::Error>,
    last_label: LabelHash,
}

/// The reading end of a stream, with the bytes that have been read ahead from it.
pub struct PipeReader {
    end: PipeEnd,
    /// The bytes that were read before any receive asked for them, oldest first, in the pieces that they came in.
    early: VecDeque<VecDeque<u8>>,
}

impl Pipe {
    pub(super) fn in_memory(outgoing: Region, incoming: Region, peer_wakeup: &Arc<Wakeup>) -> Self {
        Self::new(
            Medium::Memory { ring: ByteRing::new(outgoing, Role::Writer), peer_wakeup: peer_wakeup.clone() },
            Medium::Memory { ring: ByteRing::new(incoming, Role::Reader), peer_wakeup: peer_wakeup.clone() },
        )
    }

    pub(super) fn over_tcp(socket: Socket) -> Self {
        let socket = Arc::new(socket);
        Self::new(Medium::Tcp(socket.clone()), Medium::Tcp(socket))
    }

    fn new(outgoing: Medium, incoming: Medium) -> Self {
        let writer = PipeEnd::new(outgoing, Role::Writer);
        let reader = PipeReader { end: PipeEnd::new(incoming, Role::Reader), early: VecDeque::new() };
        Self { writer: SharedEnd::new(writer), reader: SharedEnd::new(reader), nccl_counts: NcclCounts::default() }
    }

    #[inline]
    pub fn writer(&self) -> &SharedEnd<PipeEnd> {
        &self.writer
    }

    #[inline]
    pub fn reader(&self) -> &SharedEnd<PipeReader> {
        &self.reader
    }

    #[inline]
    pub fn nccl_counts(&self) -> &NcclCounts {
        &self.nccl_counts
    }
}

impl<T> SharedEnd<T> {
    fn new(end: T) -> Self {
        Self { end: Mutex::new(end), is_wanted: AtomicBool::new(false) }
    }

    /// The end, unless another call has it.
    pub fn try_take(&self) -> Option<MutexGuard<'_, T>> {
        match self.end.try_lock() {
            Ok(end) => Some(end),
            // A panic that leaves a call fails the communicator, so the end is not used again.
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Like [`try_take`](Self::try_take), for a call that will wait for the end.
    pub fn take_or_ask(&self) -> Option<MutexGuard<'_, T>> {
        if let Some(end) = self.try_take() {
            return Some(end);
        }
        self.is_wanted.store(true, Ordering::SeqCst);
        // The holder may have given the end back before it could see the request.
        self.try_take()
    }

    /// Gives the end back, and wakes the calls that have asked for it.
    pub fn give_back(&self, end: MutexGuard<'_, T>, wakeup: &Wakeup) {
        drop(end);
        // Looking first saves the swap when no call has asked.
        let was_wanted = self.is_wanted.load(Ordering::SeqCst) && self.is_wanted.swap(false, Ordering::SeqCst);
        if was_wanted {
            wakeup.wake();
        }
    }
}

impl PipeEnd {
    fn new(medium: Medium, role: Role) -> Self {
        Self { medium, role, ended: None, last_label: LabelHash::NONE }
    }

    /// The label whose text was last written through this end, and which the peer therefore knows.
    #[inline]
    pub fn last_label(&self) -> LabelHash {
        self.last_label
    }

    #[inline]
    pub fn set_last_label(&mut self, label: LabelHash) {
        self.last_label = label;
    }

    /// Writes some of `head` and then of the host span `data`, and returns how many bytes that was. After 0, the next
    /// call must begin with the same bytes.
    pub fn write(&mut self, head: &[u8], data: Span) -> usize {
        debug_assert!(self.role == Role::Writer);
        match &mut self.medium {
            Medium::Memory { ring, .. } => ring.write(head, data),
            Medium::Tcp(socket) => {
                let outcome = data.read(|data| socket.write(head, data));
                bytes_moved(outcome, &mut self.ended).unwrap_or(0)
            }
        }
    }

    fn read(&mut self, into: SpanMut) -> usize {
        debug_assert!(self.role == Role::Reader);
        match &mut self.medium {
            Medium::Memory { ring, .. } => ring.read(into),
            Medium::Tcp(socket) => {
                let outcome = into.write(|into| socket.read(into, &mut []));
                bytes_moved(outcome, &mut self.ended).unwrap_or(0)
            }
        }
    }

    /// How many bytes have passed this end that no read or write has counted yet.
    pub fn uncounted(&self) -> usize {
        match (&self.medium, self.role) {
            (Medium::Tcp(socket), Role::Reader) => socket.records.arrived(),
            (Medium::Tcp(socket), Role::Writer) => socket.records.departed(),
            (Medium::Memory { .. }, _) => 0,
        }
    }

    pub fn uses_socket(&self) -> bool {
        matches!(self.medium, Medium::Tcp(_))
    }

    /// Asks the peer to wake this rank, or withdraws the request.
    pub fn set_sleeping(&self, is_sleeping: bool) {
        if let Medium::Memory { ring, .. } = &self.medium {
            ring.set_sleeping(is_sleeping);
        }
    }

    /// Wakes the peer if it has asked.
    pub fn wake_peer(&self) {
        if let Medium::Memory { ring, peer_wakeup } = &self.medium {
            super::sleep_fence();
            if ring.must_wake_peer() {
                peer_wakeup.wake();
            }
        }
    }

    /// The socket to sleep on. A connection that has ended is always ready, so it offers nothing.
    pub fn interest(&self) -> Option<Interest> {
        match &self.medium {
            Medium::Tcp(socket) if self.ended.is_none() => Some(socket.interest(self.role == Role::Writer)),
            _ => None,
        }
    }

    pub fn ended(&self) -> Option<&io::Error> {
        self.ended.as_ref()
    }

    /// Whether something that a departed peer sent may still be on its way.
    pub fn may_deliver_late(&self) -> bool {
        self.role == Role::Reader && self.interest().is_some()
    }
}

impl PipeReader {
    #[inline]
    pub fn end(&self) -> &PipeEnd {
        &self.end
    }

    /// Reads into the start of the host span `into`, which is not empty, and returns how many bytes that was. Bytes
    /// that had been read ahead come first, and go back to `allowance`.
    pub fn read(&mut self, into: SpanMut, allowance: &AtomicUsize) -> usize {
        // A socket would take a read of nothing for the end of the stream.
        debug_assert!(!into.is_empty());
        let Some(oldest) = self.early.front_mut() else { return self.end.read(into) };
        let read = into.write(|into| io::Read::read(oldest, into).unwrap_or(0));
        if oldest.is_empty() {
            self.early.pop_front();
        }
        allowance.fetch_add(read, Ordering::Relaxed);
        read
    }

    /// Takes in what has arrived, as far as `allowance` goes, so that a sender which has filled the pipe can go on. The
    /// bytes pass through `buffer`. The peer is also asked to wake this rank when it writes more.
    pub fn read_ahead(&mut self, allowance: &AtomicUsize, buffer: &mut [u8]) {
        self.end.set_sleeping(true);
        super::sleep_fence();
        loop {
            let reserved = reserve(allowance, buffer.len());
            let read = if reserved == 0 { 0 } else { self.end.read(SpanMut::of(&mut buffer[..reserved])) };
            allowance.fetch_add(reserved - read, Ordering::Relaxed);
            if read == 0 {
                return;
            }
            self.early.push_back(buffer[..read].to_vec().into());
            self.end.wake_peer();
        }
    }
}

/// Takes up to `wanted` bytes off `allowance`, and returns how many it got.
fn reserve(allowance: &AtomicUsize, wanted: usize) -> usize {
    let before = allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| Some(left.saturating_sub(wanted)));
    before.unwrap_or(0).min(wanted)
}
