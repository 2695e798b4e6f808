//! What a collective can read and write: the buffer traits, and host memory.

use bytemuck::Pod;

use crate::memory::{Span, SpanMut, Stream};
use crate::operation::Unit;
use crate::{Error, ErrorKind, Result};

/// Memory that a collective can read: a slice, array, `Vec`, boxed slice or
/// [`SharedBuffer`](crate::SharedBuffer) of any [`Pod`] type, a
/// [`RawBuffer`](crate::RawBuffer), or with the `cuda` feature one of cudarc's buffers.
pub trait Buffer: sealed::Read {
    /// The type of the elements.
    type Element;
}

/// Memory that a collective can write.
pub trait BufferMut: Buffer + sealed::Write {}

/// A buffer in a kind of memory that the library can allocate, to receive data whose length is not known.
pub trait Allocate: Buffer + sealed::Make<Self::Owned> {
    /// What is allocated: a `Vec` for host buffers, and a `CudaSlice` for cudarc's.
    type Owned: BufferMut<Element = Self::Element> + Send;
}

/// A value of any type that is kept only so that its destructor runs at the right time.
pub trait Guard {}

impl<T> Guard for T {}

/// A buffer that is borrowed for one call, through a span of type `S`.
#[expect(missing_debug_implementations, reason = "public only so that the sealed traits can name it")]
pub struct Borrowed<'a, S> {
    pub(crate) span: S,
    /// The size and the data type of one element.
    pub(crate) unit: Unit,
    /// The stream that orders a device buffer's use.
    pub(crate) stream: Stream,
    /// A value that the buffer's owner needs kept until the call's work is on the stream. Host buffers have none.
    pub(crate) guard: Option<Box<dyn Guard + 'a>>,
}

/// A buffer that is borrowed to be read.
pub type View<'a> = Borrowed<'a, Span<'a>>;
/// A buffer that is borrowed to be written.
pub type ViewMut<'a> = Borrowed<'a, SpanMut<'a>>;

impl<'a, S> Borrowed<'a, S> {
    #[inline]
    fn host<T: 'static>(span: S) -> Self {
        Self { span, unit: Unit::of::<T>(), stream: Stream::default(), guard: None }
    }

    /// A view of `span` with this buffer's unit and stream. A task has a side to send and a side to receive, and a call
    /// that is given only one buffer makes the other side with this.
    #[inline]
    pub(super) fn with_span<Other>(&self, span: Other) -> Borrowed<'a, Other> {
        Borrowed { span, unit: self.unit, stream: self.stream, guard: None }
    }
}

/// The methods behind the public buffer traits. Users cannot name these traits, and so cannot implement a buffer with a
/// false length.
pub(super) mod sealed {
    use super::{Result, View, ViewMut};

    pub trait Read {
        fn view(&self) -> View<'_>;
    }

    pub trait Write {
        fn view_mut(&mut self) -> ViewMut<'_>;
    }

    pub trait Make<Owned> {
        /// Allocates `len` initialised elements in the same kind of memory as this buffer, and on the same stream.
        fn make(&self, len: usize) -> Result<Owned>;
    }
}

impl<T: Pod> Buffer for [T] {
    type Element = T;
}

impl<T: Pod> BufferMut for [T] {}

impl<T: Pod + Send> Allocate for [T] {
    type Owned = Vec<T>;
}

impl<T: Pod> sealed::Read for [T] {
    #[inline]
    fn view(&self) -> View<'_> {
        View::host::<T>(Span::of(self))
    }
}

impl<T: Pod> sealed::Write for [T] {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::host::<T>(SpanMut::of(self))
    }
}

impl<T: Pod> sealed::Make<Vec<T>> for [T] {
    fn make(&self, len: usize) -> Result<Vec<T>> {
        bytemuck::try_zeroed_vec(len)
            .map_err(|()| Error::new(ErrorKind::System, format_args!("cannot allocate {len} x {}", Unit::of::<T>())))
    }
}

/// Implements the buffer traits for a type that holds or points to another buffer.
///
/// Each line reads `[generics] Outer => Inner, |this| shared, unique;`, where the two expressions borrow the inner
/// buffer from `this`. A line without `unique` makes a buffer that can only be read.
macro_rules! forward {
    ($([$($generics:tt)*] $outer:ty => $inner:ty, |$this:ident| $shared:expr $(, $unique:expr)?;)*) => {$(
        impl<$($generics)*> Buffer for $outer where $inner: Buffer {
            type Element = <$inner as Buffer>::Element;
        }

        impl<$($generics)*> sealed::Read for $outer where $inner: Buffer {
            #[inline]
            fn view(&self) -> View<'_> {
                let $this = self;
                <$inner as sealed::Read>::view($shared)
            }
        }

        impl<$($generics)*> Allocate for $outer where $inner: Allocate {
            type Owned = <$inner as Allocate>::Owned;
        }

        impl<$($generics)*, Owned> sealed::Make<Owned> for $outer where $inner: sealed::Make<Owned> {
            fn make(&self, len: usize) -> Result<Owned> {
                let $this = self;
                <$inner as sealed::Make<Owned>>::make($shared, len)
            }
        }

        forward!(@write [$($generics)*] $outer => $inner, |$this| $($unique)?);
    )*};
    (@write [$($generics:tt)*] $outer:ty => $inner:ty, |$this:ident|) => {};
    (@write [$($generics:tt)*] $outer:ty => $inner:ty, |$this:ident| $unique:expr) => {
        impl<$($generics)*> BufferMut for $outer where $inner: BufferMut {}

        impl<$($generics)*> sealed::Write for $outer where $inner: BufferMut {
            #[inline]
            fn view_mut(&mut self) -> ViewMut<'_> {
                let $this = self;
                <$inner as sealed::Write>::view_mut($unique)
            }
        }
    };
}

pub(super) use forward;

forward! {
    [T, const N: usize] [T; N] => [T], |array| array, array;
    [T] Vec<T> => [T], |vector| vector, vector;
    [B: ?Sized] Box<B> => B, |boxed| boxed, boxed;
    [B: ?Sized] &mut B => B, |reference| reference, reference;
    [B: ?Sized] &B => B, |reference| reference;
}
