//! Borrowed runs of bytes in host or device memory.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr::{self, NonNull};
use std::slice;

use bytemuck::Pod;

/// Bytes that may be read for `'a`.
///
/// Spans are to bytes what `&[Cell<u8>]` is: they may alias, which is how in-place collectives share code with the
/// rest, and so they cannot leave their thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    kind: MemoryKind,
    borrow: PhantomData<&'a [u8]>,
}

/// Bytes that may be read and written for `'a`. It dereferences to the [`Span`] of the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpanMut<'a>(Span<'a>);

/// Where a span's bytes are. It takes a whole word, because a span with padding is copied in overlapping pieces, which
/// stalls the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
enum MemoryKind {
    Host,
    Device,
}

impl<'a> Span<'a> {
    pub const EMPTY: Self =
        Self { start: NonNull::dangling().as_ptr(), len: 0, kind: MemoryKind::Host, borrow: PhantomData };

    /// The bytes of `elements`.
    #[inline]
    pub fn of<T: Pod>(elements: &'a [T]) -> Self {
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Self::host(elements.as_ptr().cast(), size_of_val(elements)) }
    }

    /// # Safety
    /// For `'a`, the `len` bytes at `start` stay allocated, and only this thread's spans write them.
    /// With `len` 0, `start` may be null.
    #[inline]
    pub unsafe fn host(start: *const u8, len: usize) -> Self {
        if len == 0 { Self::EMPTY } else { Self { start, len, ..Self::EMPTY } }
    }

    /// # Safety
    /// As for [`host`](Self::host), for CUDA device memory, until the operation's stream has run the work that
    /// was put on it during `'a`.
    pub unsafe fn device(address: u64, len: usize) -> Self {
        Self { start: ptr::without_provenance(address as usize), len, kind: MemoryKind::Device, ..Self::EMPTY }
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
        self.kind == MemoryKind::Device
    }

    /// Where the bytes start, for a foreign library or for comparing.
    #[inline]
    pub fn address(self) -> usize {
        self.start.expose_provenance()
    }

    #[inline]
    pub fn addresses(self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    /// Where this span lies in `whole`, of which it is a part.
    #[inline]
    pub fn range_in(self, whole: Span<'_>) -> Range<usize> {
        let start = self.address() - whole.address();
        start..start + self.len
    }

    /// The start of a host span, for a kernel.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        assert!(!self.on_device());
        self.start
    }

    /// Up to `len` bytes from `offset`: fewer, or none, where the span ends first.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset), ..self }
    }

    /// Whether the two spans share a byte.
    #[inline]
    pub fn overlaps(self, other: Span<'_>) -> bool {
        let this = self.addresses();
        let that = other.addresses();
        self.kind == other.kind && this.start.max(that.start) < this.end.min(that.end)
    }

    /// Calls `read` with the bytes of a host span. The closure is `Send` and spans are not, so it holds no span with
    /// which to change the bytes meanwhile.
    #[inline]
    pub fn read<T>(self, read: impl FnOnce(&[u8]) -> T + Send) -> T {
        // SAFETY: the bytes are allocated, and nothing can write them during the call.
        read(unsafe { slice::from_raw_parts(self.as_ptr(), self.len) })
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
}

impl<'a> SpanMut<'a> {
    pub const EMPTY: Self = Self(Span::EMPTY);

    /// The bytes of `elements`.
    #[inline]
    pub fn of<T: Pod>(elements: &'a mut [T]) -> Self {
        // SAFETY: the slice is borrowed uniquely for `'a`, and any bytes make a valid `Pod`.
        unsafe { Self::host(elements.as_mut_ptr().cast(), size_of_val(elements)) }
    }

    #[inline]
    pub fn of_cells(cells: &'a [Cell<u8>]) -> Self {
        // SAFETY: cells may be written through a shared reference, which cannot reach another thread.
        unsafe { Self::host(cells.as_ptr().cast_mut().cast(), cells.len()) }
    }

    /// # Safety
    /// For `'a`, the `len` bytes at `start` stay allocated and writable, and only this thread's spans use them.
    /// With `len` 0, `start` may be null.
    #[inline]
    pub unsafe fn host(start: *mut u8, len: usize) -> Self {
        // SAFETY: the caller promises all that a `Span` needs, and more.
        Self(unsafe { Span::host(start, len) })
    }

    /// # Safety
    /// As for [`Span::device`], for memory that is writable and that nothing else uses.
    pub unsafe fn device(address: u64, len: usize) -> Self {
        // SAFETY: the caller promises all that a `Span` needs, and more.
        Self(unsafe { Span::device(address, len) })
    }

    /// The start of a host span, for a kernel.
    #[inline]
    pub fn as_mut_ptr(self) -> *mut u8 {
        self.as_ptr().cast_mut()
    }

    /// See [`Span::part`].
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self(self.0.part(offset, len))
    }

    /// Copies a host span of the same length into this one. A span copied onto itself costs nothing.
    #[inline]
    pub fn copy_from(self, source: Span<'_>) {
        debug_assert_eq!(self.len, source.len);
        if self.start != source.start {
            // SAFETY: both are host spans of at least that length, and `copy` allows overlap.
            unsafe { ptr::copy(source.as_ptr(), self.as_mut_ptr(), self.len.min(source.len)) }
        }
    }

    /// Calls `write` with the bytes of a host span. The closure is `Send` and spans are not, so it holds no span with
    /// which to use the bytes meanwhile.
    #[inline]
    pub fn write<T>(self, write: impl FnOnce(&mut [u8]) -> T + Send) -> T {
        // SAFETY: the bytes are writable, and nothing else can reach them during the call.
        write(unsafe { slice::from_raw_parts_mut(self.as_mut_ptr(), self.len) })
    }
}

impl<'a> Deref for SpanMut<'a> {
    type Target = Span<'a>;

    #[inline]
    fn deref(&self) -> &Span<'a> {
        &self.0
    }
}

impl<'a> From<SpanMut<'a>> for Span<'a> {
    #[inline]
    fn from(span: SpanMut<'a>) -> Self {
        span.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_never_leaves_its_span() {
        let bytes: Vec<u8> = (0..10).collect();
        let span = Span::of(&bytes);
        assert_eq!(span.part(2, 3).read(<[u8]>::to_vec), [2, 3, 4]);
        assert_eq!(span.part(8, usize::MAX).read(<[u8]>::to_vec), [8, 9]);
        assert_eq!(span.part(usize::MAX, usize::MAX).read(<[u8]>::to_vec), [0; 0]);
    }

    #[test]
    fn parts_of_one_span_may_alias() {
        let mut bytes = [1u8, 2, 3, 4];
        let whole = SpanMut::of(&mut bytes);
        let to = whole.part(1, 3);
        let from = whole.part(0, 3);
        assert!(to.overlaps(*from) && !whole.part(0, 1).overlaps(*to));
        to.copy_from(*from);
        assert_eq!(bytes, [1, 1, 2, 3]);
    }
}
