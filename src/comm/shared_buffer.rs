//! Buffers that the ranks of a host can all reach.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use bytemuck::Pod;

use super::Communicator;
use super::buffer::{Allocate, Buffer, BufferMut, View, ViewMut, forward, sealed};
use crate::engine::Registration;
use crate::memory::Segment;
use crate::operation::Operation;
use crate::{Error, Result};

/// A segment starts on a page, so it is aligned to the smallest page size of any system.
const MAX_ALIGNMENT: usize = 4096;

/// Host memory from [`Communicator::alloc_shared`], which is used like a slice.
///
/// Peers touch the buffer only during a call that it is given to, and never once that call has returned, even if the
/// call failed.
///
/// The buffer may outlive its communicator. Any other communicator takes it as ordinary memory. A forked child gets a
/// copy.
pub struct SharedBuffer<T> {
    segment: Arc<Segment>,
    len: usize,
    /// Keeps the segment reachable by the peers. It is `None` if they cannot reach it at all.
    _registration: Option<Registration>,
    elements: PhantomData<T>,
}

impl Communicator {
    /// Allocates `len` zeroed elements that the other ranks can reach. Every rank calls this, each with any length.
    ///
    /// When all ranks are on one host and give a collective parts of the same allocation, they work straight on each
    /// other's memory, with no copy. The result has the same bits as on any other buffer.
    ///
    /// If a host or a control group has too little memory left, every rank gets the error, and the communicator is
    /// still usable.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let mut histograms = comm.alloc_shared::<i64>(64 * 256)?;
    /// histograms[7] += 1;
    /// comm.all_reduce_in_place(&mut histograms[..32 * 256], nccl_stub::Op::Sum)?;
    /// assert_eq!(histograms[7], comm.ranks() as i64);
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn alloc_shared<T: Pod>(&self, len: usize) -> Result<SharedBuffer<T>> {
        let alignment = align_of::<T>();
        if alignment > MAX_ALIGNMENT {
            return Err(Error::argument(format_args!(
                "elements aligned to {alignment} bytes are over the limit of {MAX_ALIGNMENT}"
            )));
        }
        let bytes = len.saturating_mul(size_of::<T>());
        let engine = self.dispatcher.engine();
        let (segment, registration) = self.setup_call(Operation::AllocShared, || engine.allocate_window(bytes))?;
        debug_assert!(segment.addresses().len() >= bytes);
        if registration.is_none() {
            // SAFETY: the memory is new, and no peer can reach it.
            unsafe { segment.commit() };
        }
        Ok(SharedBuffer { segment, len, _registration: registration, elements: PhantomData })
    }
}

impl<T: Pod> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the segment holds `len` aligned elements. Peers write only what a call has borrowed uniquely.
        unsafe { slice::from_raw_parts(self.segment.start().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the segment holds `len` aligned elements. Peers touch only what a call has borrowed, and no call can
        // borrow the buffer while this slice does.
        unsafe { slice::from_raw_parts_mut(self.segment.start().cast(), self.len) }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

forward! {
    [T: Pod] SharedBuffer<T> => [T], |shared| shared, shared;
}
