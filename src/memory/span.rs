//! A run of bytes in host or device memory, with its lifetime erased.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

/// Bytes that an operation reads or writes.
///
/// Unlike slices, spans may alias, which is how in-place collectives share code with the rest.
/// Making one is the unsafe step; everything derived from it stays inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    start: *mut u8,
    len: usize,
    memory: Memory,
}

/// A whole word, because a span with padding is copied in overlapping pieces, which stalls the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
enum Memory {
    Host,
    Device,
}

// SAFETY: whoever makes a span vouches for its memory on any thread that uses it.
unsafe impl Send for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: NonNull::dangling().as_ptr(), len: 0, memory: Memory::Host };

    /// # Safety
    /// While this span or any part of it is in use, the `len` bytes at `start` stay allocated and
    /// nothing but spans writes them. If it is used as a destination, they are writable and nothing
    /// but spans reads them. With `len` 0, `start` may be null.
    #[inline]
    pub unsafe fn host(start: *const u8, len: usize) -> Self {
        if len == 0 { Self::EMPTY } else { Self { start: start.cast_mut(), len, memory: Memory::Host } }
    }

    /// # Safety
    /// As for [`host`](Self::host), for CUDA device memory, in the order of the operation's stream.
    pub unsafe fn device(address: u64, len: usize) -> Self {
        Self { start: ptr::without_provenance_mut(address as usize), len, memory: Memory::Device }
    }

    #[inline]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn on_device(self) -> bool {
        self.memory == Memory::Device
    }

    /// Up to `len` bytes from `offset`: fewer, or none, where the span ends first.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset), ..self }
    }

    /// Whether the two spans share a byte.
    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        let (this, that) = (self.start.addr(), other.start.addr());
        self.memory == other.memory && this.max(that) < (this + self.len).min(that + other.len)
    }

    /// Asks the processor to fetch these bytes. It is a hint, so they may be changing meanwhile.
    #[inline]
    pub fn prefetch(self) {
        #[cfg(target_arch = "x86_64")]
        for offset in (0..self.len).step_by(64) {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: a prefetch accesses nothing, and every x86-64 processor has it.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(self.start.wrapping_add(offset).cast()) }
        }
    }

    /// Copies a host span of the same length into this one. A span copied onto itself costs nothing.
    #[inline]
    pub fn copy_from(self, source: Self) {
        debug_assert!(!self.on_device() && !source.on_device() && self.len == source.len);
        if self.start != source.start {
            // SAFETY: both are valid by the constructor's contract, and `copy` allows overlap.
            unsafe { ptr::copy(source.start, self.start, self.len.min(source.len)) }
        }
    }
}

/// A CUDA stream handle (`CUstream`) as a number. Zero is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stream(pub usize);

/// Brings pieces of device buffers to host memory and back, for the CPU engine.
///
/// A *track* is one sequence of pieces, and there is one for each rank. Each track has its own host
/// memory for loads and for stores, so pieces on different tracks can be in use together. No piece is
/// longer than the size that the stager was made for. Copies run on `stream`, in the order of the calls.
/// A stager that has to wait for the stream calls `patience` as it does, and gives up with its error.
pub(crate) trait Stager: Send {
    /// A host copy of `piece`, valid until the next load on `track`. `next` is the piece that this track
    /// loads next (or empty), so that its copy can run during the exchange.
    fn load(
        &mut self,
        track: usize,
        piece: Span,
        next: Span,
        stream: Stream,
        patience: Patience<'_>,
    ) -> crate::Result<Span>;

    /// Host memory for the `len` bytes that `track` stores next. Asking again gives the same memory.
    fn room(&mut self, track: usize, len: usize, patience: Patience<'_>) -> crate::Result<Span>;

    /// Starts to copy `track`'s room into `piece`. The room stays readable until the next is asked for.
    fn store(&mut self, track: usize, piece: Span, stream: Stream) -> crate::Result<()>;

    /// Starts to copy what `track` last loaded, as it is now, into `piece`.
    fn store_loaded(&mut self, track: usize, piece: Span, stream: Stream) -> crate::Result<()>;

    /// Starts a copy from one device span to another.
    fn copy(&mut self, to: Span, from: Span, stream: Stream) -> crate::Result<()>;
}

/// Given how long a wait has lasted, says whether it may go on.
pub(crate) type Patience<'a> = &'a dyn Fn(std::time::Duration) -> crate::Result<()>;
