//! The lane for a pair's sends and receives: a stream of bytes each way.
//!
//! It shares no buffer and no lock with the pair's link for collectives, and its two directions share none with each
//! other. So a send or a receive that waits holds up only later ones with the same peer, in the same direction.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use super::byte_ring::{ByteRing, Role};
use super::tcp::moved;
use super::wakeup::Wakeup;
use crate::memory::{Region, Span, SpanMut};
use crate::operation::{Call, LabelHash};
use crate::os::{Interest, Socket};

pub struct Pipe {
    pub writer: Shared<PipeEnd>,
    pub reader: Shared<PipeReader>,
    /// The last of this rank's sends that NCCL carried, and how many there have been, until the peer has been told.
    pub nccl_send: Mutex<Option<(Call, u64)>>,
    pub nccl_sends: AtomicU64,
    pub nccl_receives: AtomicU64,
}

/// One direction, which one call at a time may use. No call waits for it while it holds another.
pub struct Shared<T> {
    end: Mutex<T>,
    /// Whether a call has found it in use.
    is_wanted: AtomicBool,
}

enum Medium {
    Memory { ring: ByteRing, peer_wakeup: Arc<Wakeup> },
    Tcp(Arc<Socket>),
}

pub struct PipeEnd {
    medium: Medium,
    role: Role,
    /// Why the connection ended. The control channel knows better, so this is no error yet.
    ended: Option<io::Error>,
    /// The label whose text went through this end last.
    pub label: LabelHash,
}

pub struct PipeReader {
    pub end: PipeEnd,
    /// What was read before any receive asked for it.
    early: VecDeque<VecDeque<u8>>,
}

impl Pipe {
    pub(super) fn in_memory(outgoing: Region, incoming: Region, peer_wakeup: &Arc<Wakeup>) -> Self {
        let medium =
            |region, role| Medium::Memory { ring: ByteRing::new(region, role), peer_wakeup: peer_wakeup.clone() };
        Self::new(medium(outgoing, Role::Writer), medium(incoming, Role::Reader))
    }

    pub(super) fn over_tcp(socket: Socket) -> Self {
        let socket = Arc::new(socket);
        Self::new(Medium::Tcp(socket.clone()), Medium::Tcp(socket))
    }

    fn new(outgoing: Medium, incoming: Medium) -> Self {
        let end = |medium, role| PipeEnd { medium, role, ended: None, label: LabelHash::NONE };
        Self {
            writer: Shared::new(end(outgoing, Role::Writer)),
            reader: Shared::new(PipeReader { end: end(incoming, Role::Reader), early: VecDeque::new() }),
            nccl_send: Mutex::new(None),
            nccl_sends: AtomicU64::new(0),
            nccl_receives: AtomicU64::new(0),
        }
    }
}

impl<T> Shared<T> {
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
        self.try_take().or_else(|| {
            self.is_wanted.store(true, Ordering::SeqCst);
            self.try_take()
        })
    }

    /// Gives the end back, and wakes the calls that have asked for it.
    pub fn give_back(&self, end: MutexGuard<'_, T>, wakeup: &Wakeup) {
        drop(end);
        if self.is_wanted.load(Ordering::SeqCst) && self.is_wanted.swap(false, Ordering::SeqCst) {
            wakeup.wake();
        }
    }
}

impl PipeEnd {
    /// Writes some of `head` and then of the host span `data`, and returns how many bytes that was. After 0, the next
    /// call must begin with the same bytes.
    pub fn write(&mut self, head: &[u8], data: Span) -> usize {
        match &mut self.medium {
            Medium::Memory { ring, .. } => ring.write(head, data),
            Medium::Tcp(socket) => {
                let outcome = data.read(|data| socket.write(head, data));
                moved(outcome, &mut self.ended).unwrap_or(0)
            }
        }
    }

    fn read(&mut self, into: SpanMut) -> usize {
        match &mut self.medium {
            Medium::Memory { ring, .. } => ring.read(into),
            Medium::Tcp(socket) => moved(into.write(|into| socket.read(into, &mut [])), &mut self.ended).unwrap_or(0),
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
    /// Reads into the start of the host span `into`, which is not empty, and returns how many bytes that was. What had
    /// been read ahead is added to `allowance`.
    pub fn read(&mut self, into: SpanMut, allowance: &AtomicUsize) -> usize {
        let Some(oldest) = self.early.front_mut() else { return self.end.read(into) };
        let read = into.write(|into| io::Read::read(oldest, into).unwrap_or(0));
        if oldest.is_empty() {
            self.early.pop_front();
        }
        allowance.fetch_add(read, Ordering::Relaxed);
        read
    }

    /// Takes in what has arrived, as far as `allowance` goes, so that a sender which has filled the pipe can go on. It
    /// passes through `bytes`.
    pub fn read_ahead(&mut self, allowance: &AtomicUsize, bytes: &mut [u8]) {
        self.end.set_sleeping(true);
        super::sleep_fence();
        loop {
            let take = |left: usize| Some(left - left.min(bytes.len()));
            let taken =
                allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).unwrap_or(0).min(bytes.len());
            let read = if taken == 0 { 0 } else { self.end.read(SpanMut::of(&mut bytes[..taken])) };
            allowance.fetch_add(taken - read, Ordering::Relaxed);
            if read == 0 {
                return;
            }
            self.early.push_back(bytes[..read].to_vec().into());
            self.end.wake_peer();
        }
    }
}
