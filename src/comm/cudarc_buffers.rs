//! cudarc's slices and views as buffers. They are its own types and not its traits, which anyone may implement
//! with a false length.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr};
use cudarc::driver::{DeviceSlice, SyncOnDrop, ValidAsZeroBits};

use super::buffer::{Allocate, Buffer, BufferMut, View, sealed};
use crate::memory::{Span, Stream};
use crate::operation::Unit;
use crate::{Error, ErrorKind, Result};

/// The guard records the buffer's use when it is dropped, which is after the work is on the stream.
fn view<'a, T: Pod>((address, guard): (u64, SyncOnDrop<'a>), len: usize, stream: &CudaStream) -> View<'a> {
    // SAFETY: the view keeps the buffer borrowed, and cudarc orders later uses and the freeing after its stream.
    let span = unsafe { Span::device(address, len * size_of::<T>()) };
    let stream =
        if stream.context().is_primary() { Stream(stream.cu_stream().expose_provenance()) } else { Stream::FOREIGN };
    View { span, unit: Unit::of::<T>(), stream, guard: Some(Box::new(guard)) }
}

macro_rules! readable {
    ($($buffer:ty),*) => {$(
        impl<T: Pod> Buffer for $buffer {
            type Element = T;
        }

        impl<T: Pod> sealed::Read for $buffer {
            fn view(&self) -> View<'_> {
                let stream = DeviceSlice::stream(self);
                view::<T>(self.device_ptr(stream), self.len(), stream)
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
            fn view_mut(&mut self) -> View<'_> {
                // SAFETY: the buffer keeps its stream alive, and is borrowed for as long as the view.
                let (stream, len) = (unsafe { &*Arc::as_ptr(DeviceSlice::stream(self)) }, self.len());
                view::<T>(self.device_ptr_mut(stream), len, stream)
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
