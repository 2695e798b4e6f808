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
struct EndCounters {
    /// How many bytes this end has written or read.
    count: AtomicU64,
    /// Whether the other end wants to be woken. It is in this end's line, since this end reads it after each change
    /// and the other seldom writes it.
    is_other_asleep: AtomicU32,
}

/// Which end of a stream this is. The values are the order of the ends' lines in the region.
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
    /// How many bytes this end has written or read, which may be more than it has published.
    count: u64,
    /// The other end's count when this one last looked.
    other_count: u64,
}

impl ByteRing {
    /// `region` is zeroed and starts on a cache line, and its other holder takes the other `role`.
    pub fn new(region: Region, role: Role) -> Self {
        assert!(region.span().len() > 2 * size_of::<EndCounters>());
        assert!(region.span().address().is_multiple_of(align_of::<EndCounters>()));
        Self { region, role, count: 0, other_count: 0 }
    }

    /// The writer's line, and then the reader's.
    #[inline]
    fn lines(&self) -> &[EndCounters; 2] {
        // SAFETY: `new` has checked the size and the alignment. A line is all atomics, which any bytes are valid for.
        unsafe { &*self.region.span().as_ptr().cast::<[EndCounters; 2]>() }
    }

    #[inline]
    fn own_line(&self) -> &EndCounters {
        &self.lines()[self.role as usize]
    }

    #[inline]
    fn other_line(&self) -> &EndCounters {
        &self.lines()[1 - self.role as usize]
    }

    fn bytes(&self) -> SpanMut<'_> {
        self.region.span().part(2 * size_of::<EndCounters>(), usize::MAX)
    }

    /// How many bytes this end may write or read, as far as it knows. A peer's false count cannot make it too many.
    fn known_available(&self) -> usize {
        let capacity = self.bytes().len() as u64;
        let available = match self.role {
            Role::Writer => capacity.saturating_sub(self.count.wrapping_sub(self.other_count)),
            Role::Reader => self.other_count.wrapping_sub(self.count).min(capacity),
        };
        available as usize
    }

    /// Gives `copy` the next spans of the ring that are this end's, each with its offset, for up to `wanted` bytes in
    /// all. Returns how many that was. The other end does not know of them until they are [published](Self::publish).
    fn advance(&mut self, wanted: usize, copy: impl Fn(usize, SpanMut)) -> usize {
        let wanted = wanted.min(STRIDE);
        if self.known_available() < wanted {
            // Acquire: the other end's copies come before ours.
            self.other_count = self.other_line().count.load(Ordering::Acquire);
        }
        let len = wanted.min(self.known_available());
        let position = (self.count % self.bytes().len() as u64) as usize;
        let before_wrap = self.bytes().part(position, len);
        let after_wrap = self.bytes().part(0, len - before_wrap.len());
        debug_assert_eq!(before_wrap.len() + after_wrap.len(), len);
        copy(0, before_wrap);
        copy(before_wrap.len(), after_wrap);
        self.count += len as u64;
        len
    }

    fn publish(&self) {
        // Release: our copies come before the other end's.
        self.own_line().count.store(self.count, Ordering::Release);
    }

    /// Writes some of `head`, and if that was all of it, some of `data`. Returns how many bytes that was.
    pub fn write(&mut self, head: &[u8], data: Span) -> usize {
        debug_assert!(self.role == Role::Writer);
        let mut written = self.copy_in(Span::of(head));
        if written == head.len() {
            written += self.copy_in(data);
        }
        if written > 0 {
            self.publish();
        }
        written
    }

    /// Copies as much of `from` into the ring as fits, and returns how many bytes that was.
    #[inline]
    fn copy_in(&mut self, from: Span) -> usize {
        self.advance(from.len(), |offset, span| span.copy_from(from.part(offset, span.len())))
    }

    /// Reads into the start of `into`, and returns how many bytes that was.
    pub fn read(&mut self, into: SpanMut) -> usize {
        debug_assert!(self.role == Role::Reader);
        let read = self.advance(into.len(), |offset, span| into.part(offset, span.len()).copy_from(*span));
        if read > 0 {
            self.publish();
        }
        read
    }

    /// Asks to be woken, or withdraws the request. After asking, an end calls [`sleep_fence`](super::sleep_fence) and
    /// looks once more before it sleeps.
    pub fn set_sleeping(&self, is_sleeping: bool) {
        self.other_line().is_other_asleep.store(is_sleeping.into(), Ordering::Relaxed);
    }

    /// Whether the other end must be woken for what was done before the last [`sleep_fence`](super::sleep_fence).
    pub fn must_wake_peer(&self) -> bool {
        let is_asleep = &self.own_line().is_other_asleep;
        is_asleep.load(Ordering::Relaxed) != 0 && is_asleep.swap(0, Ordering::Relaxed) != 0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn bytes_arrive_once_and_in_order_however_they_are_cut() {
        // SAFETY: the ring keeps its two ends apart.
        let [first, second] = unsafe { Region::pair(2 * size_of::<EndCounters>() + 320) };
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
