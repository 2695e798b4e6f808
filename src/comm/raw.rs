//! Buffers whose element type is known only at run time, for bindings and tensor runtimes.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;

use super::buffer::{Borrowed, Buffer, BufferMut, View, ViewMut, sealed};
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::Unit;
use crate::{DataType, Error, Result};

/// The element type of raw buffers. A closure that reduces them takes bytes.
#[derive(Debug)]
pub enum Dynamic {}

/// The contents of a [`RawBuffer`] or a [`RawBufferMut`], whose span has the type `S`.
#[derive(Clone, Copy, Debug)]
struct RawParts<S> {
    span: S,
    unit: Unit,
    stream: Stream,
}

// SAFETY: a raw buffer stands for a byte slice. It gives out a span to write only through a unique borrow.
unsafe impl<S> Send for RawParts<S> {}
// SAFETY: a shared borrow of a raw buffer gives out only a span to read, as one of a byte slice does.
unsafe impl<S> Sync for RawParts<S> {}

impl<S: Copy> RawParts<S> {
    /// Checks that `span` could be a buffer, and holds a whole number of elements.
    fn new<'a>(span: S, unit: Unit, stream: Stream) -> Result<Self>
    where
        S: Into<Span<'a>>,
    {
        let start = span.into().address();
        let len = span.into().len();
        if unit.size == 0 || !len.is_multiple_of(unit.size) {
            return Err(Error::argument(format_args!("{len} bytes are not a whole number of {unit}s")));
        }
        let is_null = len > 0 && start == 0;
        let is_too_long = len > isize::MAX as usize || start.checked_add(len).is_none();
        if is_null || is_too_long {
            return Err(Error::argument(format_args!("there can be no buffer of {len} bytes at address {start:#x}")));
        }
        Ok(Self { span, unit, stream })
    }

    #[inline]
    fn borrowed<'a, T>(&self, span: T) -> Borrowed<'a, T> {
        Borrowed { span, unit: self.unit, stream: self.stream, guard: None }
    }
}

/// Defines what [`RawBuffer`] and [`RawBufferMut`] have in common. `$access` is the words for what the caller of an
/// unsafe constructor promises of the memory.
macro_rules! raw_buffer {
    ($(#[$docs:meta])* $name:ident, $span:ident, $bytes:ty, $pointer:ty, $as_pointer:ident, $access:literal) => {
        $(#[$docs])*
        #[derive(Debug)]
        pub struct $name<'a>(RawParts<$span<'a>>, PhantomData<$bytes>);

        impl<'a> $name<'a> {
            /// Makes a buffer of host `bytes` that hold elements of `data_type`, at any alignment.
            pub fn new(data_type: DataType, bytes: $bytes) -> Result<Self> {
                // SAFETY: the slice is borrowed for `'a`.
                unsafe { Self::host(data_type, bytes.$as_pointer().cast(), bytes.len()) }
            }

            /// Makes a buffer of the `bytes` bytes of host memory at `start`.
            ///
            /// # Safety
            #[doc = concat!("The memory is initialised and ", $access, " during every call that is given this buffer.")]
            pub unsafe fn host(data_type: DataType, start: $pointer, bytes: usize) -> Result<Self> {
                // SAFETY: the caller vouches for the memory.
                let span = unsafe { $span::host(start.cast(), bytes) };
                RawParts::new(span, data_type.into(), Stream::default()).map(|raw| Self(raw, PhantomData))
            }

            /// Makes a buffer of the `bytes` bytes of CUDA device memory at `address`, whose use is ordered by `stream`
            /// (a `CUstream`; null is the default stream).
            ///
            /// # Safety
            #[doc = concat!("The memory is on the communicator's device, and is ", $access, " until the stream has")]
            /// run the work that a call puts on it. The stream lives until then too.
            pub unsafe fn device(data_type: DataType, address: u64, bytes: usize, stream: *mut c_void) -> Result<Self> {
                // SAFETY: the caller vouches for the memory.
                let span = unsafe { $span::device(address, bytes) };
                RawParts::new(span, data_type.into(), Stream(stream.expose_provenance())).map(|raw| Self(raw, PhantomData))
            }

            /// Views the same memory as elements of `size` bytes each, such as structs. They have no data type, so only
            /// a closure or a kernel can reduce them.
            pub fn records(self, size: usize) -> Result<Self> {
                RawParts::new(self.0.span, Unit { data_type: None, size }, self.0.stream).map(|raw| Self(raw, PhantomData))
            }
        }

        impl Buffer for $name<'_> {
            type Element = Dynamic;
        }

        impl sealed::Read for $name<'_> {
            #[inline]
            fn view(&self) -> View<'_> {
                self.0.borrowed(self.0.span.into())
            }
        }
    };
}

raw_buffer! {
    /// Host or device memory to read, with a run-time data type. A length that is not a whole number of
    /// elements is refused.
    RawBuffer, Span, &'a [u8], *const c_void, as_ptr, "written by nothing else"
}

raw_buffer! {
    /// Host or device memory to write, with a run-time data type.
    ///
    /// ```
    /// use nccl_stub::{Communicator, Config, DataType, Op, RawBufferMut};
    ///
    /// let comm = Communicator::from_env(Config::new())?;
    /// let mut tensor = [0u8; 24];
    /// comm.all_reduce_in_place(&mut RawBufferMut::new("bf16".parse()?, &mut tensor)?, Op::Sum)?;
    /// assert!(RawBufferMut::new(DataType::F64, &mut tensor[..20]).is_err());
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    RawBufferMut, SpanMut, &'a mut [u8], *mut c_void, as_mut_ptr, "writable, and used by nothing else"
}

impl<'a> RawBufferMut<'a> {
    /// Erases the type of a host buffer. The buffer's guard is dropped, since only device buffers need one.
    pub(super) fn of(buffer: &'a mut (impl BufferMut + Send + ?Sized)) -> Self {
        let Borrowed { span, unit, stream, .. } = buffer.view_mut();
        debug_assert!(!span.on_device());
        Self(RawParts { span, unit, stream }, PhantomData)
    }
}

impl BufferMut for RawBufferMut<'_> {}

impl sealed::Write for RawBufferMut<'_> {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        self.0.borrowed(self.0.span)
    }
}
