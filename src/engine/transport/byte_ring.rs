//! A stream of bytes from one rank to another, through memory that they share.
//!
//! The writer counts the bytes that it has written, and the reader those that it has read. The bytes between the two
//! counts are the reader's, and the rest the writer's.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::memory::{Region, Span, SpanMut};

/// How much is copied before the other end is told, so that both ends copy at once.
const STRIDE: usize = 32 << 10;

/// One end's cache line. All zeros is the starting state.
#[repr(C, align(64))]
struct Line {
    /// How many bytes this end has written or read.
    count: AtomicU64,
    /// Whether the other end wants its bell rung. This end reads it after each change, and it is seldom written.
    is_other_asleep: AtomicU32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Writer = 0,
    Reader = 1,
}

/// One end of a ring.
pub struct ByteRing {
    /// The writer's line, the reader's, and then the bytes.
    region: Region,
    role: Role,
    count: u64,
    /// The other end's count when this one last looked.
    other_count: u64,
}

impl ByteRing {
    /// `region` is zeroed and starts on a cache line, and its other holder takes the other `role`.
    pub fn new(region: Region, role: Role) -> Self {
        assert!(
            region.span().len() > 2 * size_of::<Line>() && region.span().address().is_multiple_of(align_of::<Line>())
        );
        Self { region, role, count: 0, other_count: 0 }
    }

    /// This end's line, and the other's.
    fn lines(&self) -> [&Line; 2] {
        // SAFETY: `new` has checked the size and the alignment. A line is all atomics, which any bytes are valid for.
        let lines = unsafe { &*self.region.span().as_ptr().cast::<[Line; 2]>() };
        [&lines[self.role as usize], &lines[1 - self.role as usize]]
    }

    fn bytes(&self) -> SpanMut<'_> {
        self.region.span().part(2 * size_of::<Line>(), usize::MAX)
    }

    /// How many bytes this end may write or read, as far as it knows. A peer's false count cannot make it too many.
    fn known_room(&self) -> usize {
        let capacity = self.bytes().len() as u64;
        let room = match self.role {
            Role::Writer => capacity.saturating_sub(self.count.wrapping_sub(self.other_count)),
            Role::Reader => self.other_count.wrapping_sub(self.count).min(capacity),
        };
        room as usize
    }

    /// Gives `copy` the next runs of the ring that are this end's, each with its offset, for up to `wanted` bytes in
    /// all. Returns how many that was. The other end does not know of them until they are [published](Self::publish).
    fn advance(&mut self, wanted: usize, copy: impl Fn(usize, SpanMut)) -> usize {
        let wanted = wanted.min(STRIDE);
        if self.known_room() < wanted {
            // Acquire: the other end's copies come before ours.
            self.other_count = self.lines()[1].count.load(Ordering::Acquire);
        }
        let len = wanted.min(self.known_room());
        let first = self.bytes().part((self.count % self.bytes().len() as u64) as usize, len);
        copy(0, first);
        copy(first.len(), self.bytes().part(0, len - first.len()));
        self.count += len as u64;
        len
    }

    fn publish(&self) {
        // Release: our copies come before the other end's.
        self.lines()[0].count.store(self.count, Ordering::Release);
    }

    /// Writes some of `head`, and if that was all of it, some of `data`. Returns how many bytes that was.
    pub fn write(&mut self, head: &[u8], data: Span) -> usize {
        debug_assert!(self.role == Role::Writer);
        let mut write =
            |from: Span| self.advance(from.len(), |offset, run| run.copy_from(from.part(offset, run.len())));
        let mut written = write(Span::of(head));
        if written == head.len() {
            written += write(data);
        }
        if written > 0 {
            self.publish();
        }
        written
    }

    /// Reads into the start of `into`, and returns how many bytes that was.
    pub fn read(&mut self, into: SpanMut) -> usize {
        debug_assert!(self.role == Role::Reader);
        let read = self.advance(into.len(), |offset, run| into.part(offset, run.len()).copy_from(*run));
        if read > 0 {
            self.publish();
        }
        read
    }

    /// Asks to be woken, or withdraws the request. After asking, an end calls [`sleep_fence`](super::sleep_fence) and
    /// looks once more before it sleeps.
    pub fn set_sleeping(&self, is_sleeping: bool) {
        self.lines()[1].is_other_asleep.store(is_sleeping.into(), Ordering::Relaxed);
    }

    /// Whether the other end's bell must be rung for what was done before the last [`sleep_fence`](super::sleep_fence).
    pub fn must_wake_peer(&self) -> bool {
        let is_asleep = &self.lines()[0].is_other_asleep;
        is_asleep.load(Ordering::Relaxed) != 0 && is_asleep.swap(0, Ordering::Relaxed) != 0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn bytes_arrive_once_and_in_order_however_they_are_cut() {
        // SAFETY: the ring keeps its two ends apart.
        let [first, second] = unsafe { Region::pair(2 * size_of::<Line>() + 320) };
        let mut writer = ByteRing::new(first, Role::Writer);
        let mut reader = ByteRing::new(second, Role::Reader);
        let sent: Vec<u8> = (0..200_000).map(|index| (index % 251) as u8).collect();
        let mut received = vec![0u8; sent.len()];
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut random = fastrand::Rng::with_seed(1);
                let mut rest = &sent[..];
                while !rest.is_empty() {
                    let (head, tail) = rest.split_at(random.usize(..60).min(rest.len()));
                    rest = &rest[writer.write(head, Span::of(tail).part(0, random.usize(..500)))..];
                    std::thread::yield_now();
                }
            });
            let mut random = fastrand::Rng::with_seed(2);
            let mut read = 0;
            while read < sent.len() {
                read += reader.read(SpanMut::of(&mut received).part(read, random.usize(..500)));
                std::thread::yield_now();
            }
        });
        assert!(received == sent);
    }
}
