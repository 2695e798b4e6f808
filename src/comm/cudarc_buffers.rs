//! Makes buffers of cudarc's slices and views.
//!
//! Only cudarc's own types are accepted, and not its traits, because anyone may implement those with a false length.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr};
use cudarc::driver::{DeviceSlice, SyncOnDrop, ValidAsZeroBits};

use super::buffer::{Allocate, Borrowed, Buffer, BufferMut, View, ViewMut, sealed};
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::Unit;
use crate::{Error, ErrorKind, Result};

/// Describes a cudarc buffer for one call. cudarc's `guard` records the buffer's use when it is dropped, which the call
/// does after its work is on the stream.
fn borrowed<'a, T: Pod, S>(span: S, guard: SyncOnDrop<'a>, stream: &CudaStream) -> Borrowed<'a, S> {
    let stream =
        if stream.context().is_primary() { Stream(stream.cu_stream().expose_provenance()) } else { Stream::FOREIGN };
    Borrowed { span, unit: Unit::of::<T>(), stream, guard: Some(Box::new(guard)) }
}

macro_rules! readable {
    ($($buffer:ty),*) => {$(
        impl<T: Pod> Buffer for $buffer {
            type Element = T;
        }

        impl<T: Pod> sealed::Read for $buffer {
            fn view(&self) -> View<'_> {
                let stream = DeviceSlice::stream(self);
                let (address, guard) = self.device_ptr(stream);
                // SAFETY: the view keeps the buffer borrowed, and cudarc orders later uses and the freeing after its
                // stream.
                borrowed::<T, _>(unsafe { Span::device(address, self.len() * size_of::<T>()) }, guard, stream)
            }
        }

        impl<T: Pod + DeviceRepr + ValidAsZeroBits> Allocate for $buffer {
            type Owned = CudaSlice<T>;
        }

        impl<T: Pod + DeviceRepr + ValidAsZeroBits> sealed::Make<CudaSlice<T>> for $buffer {
            fn make(&self, len: usize) -> Result<CudaSlice<T>> {
                allocate(DeviceSlice::stream(self), len)
            }
        }
    )*};
}

macro_rules! writable {
    ($($buffer:ty),*) => {$(
        impl<T: Pod> BufferMut for $buffer {}

        impl<T: Pod> sealed::Write for $buffer {
            fn view_mut(&mut self) -> ViewMut<'_> {
                // SAFETY: the buffer keeps its stream alive, and is borrowed for as long as the view.
                let stream = unsafe { &*Arc::as_ptr(DeviceSlice::stream(self)) };
                let len = self.len();
                let (address, guard) = self.device_ptr_mut(stream);
                // SAFETY: the view keeps the buffer borrowed uniquely, and cudarc orders later uses and the freeing
                // after its stream.
                borrowed::<T, _>(unsafe { SpanMut::device(address, len * size_of::<T>()) }, guard, stream)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);

fn allocate<T: Pod + DeviceRepr + ValidAsZeroBits>(stream: &Arc<CudaStream>, len: usize) -> Result<CudaSlice<T>> {
    let made = if len == 0 { stream.null() } else { stream.alloc_zeros(len) };
    made.map_err(|cause| {
        Error::new(ErrorKind::Cuda, format_args!("cannot allocate {len} x {}: {cause}", Unit::of::<T>()))
    })
}
