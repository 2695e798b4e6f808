//! A reducer for device buffers that launches the caller's own GPU kernel.

use std::cell::RefCell;
use std::ffi::c_void;
use std::fmt::{self, Display};

use super::reducer::catch_panic;
use super::reducer::sealed::{ErasedReducer, Reduce};
use crate::operation::Reduction;
use crate::{Error, ErrorKind, Result};

/// A [`Reducer`](crate::Reducer) for device buffers, on either backend.
///
/// Its closure launches work on [`Operands::stream`] that folds `next` into `total`, element by element, and
/// need not wait for it. The rules are those of a host closure: it is called on parts of the buffers, must be
/// associative, and gets `total` from lower ranks than `next`. An error or a panic fails the operation on every rank.
///
/// ```no_run
/// # use nccl_stub::{Communicator, Kernel, RawBufferMut};
/// # fn launch_merge(_: u64, _: u64, _: usize, _: *mut std::ffi::c_void) -> std::io::Result<()> { Ok(()) }
/// # fn merge(comm: &Communicator, splits: &mut RawBufferMut<'_>) -> nccl_stub::Result<()> {
/// let merge = Kernel::new(|pair| launch_merge(pair.total, pair.next, pair.count, pair.stream));
/// comm.all_reduce_in_place(splits, merge)?;
/// comm.synchronize()
/// # }
/// ```
#[derive(Clone, Copy)]
pub struct Kernel<F>(F);

/// What one launch of a [`Kernel`] combines. The addresses are aligned to 256 bytes, and the device's primary
/// context is current.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operands {
    /// The device address of the first operand, which the result replaces.
    pub total: u64,
    /// The device address of the second operand.
    pub next: u64,
    /// The number of elements in each operand, which is at least 1.
    pub count: usize,
    /// The buffers' stream (a `CUstream`).
    pub stream: *mut c_void,
}

impl<F> Kernel<F> {
    /// A reducer that calls `launch` for each pair of operands.
    pub fn new<E: Display>(launch: F) -> Self
    where
        F: FnMut(Operands) -> Result<(), E>,
    {
        Self(launch)
    }
}

impl<T, E: Display, F: FnMut(Operands) -> Result<(), E>> Reduce<T> for Kernel<F> {
    fn with_erased(self, rank: usize, run: impl FnOnce(ErasedReducer<'_>) -> Result<()>) -> Result<()> {
        let launch = RefCell::new(self.0);
        let reduction = Reduction::Kernel(&|total, next, count, stream| {
            let operands = Operands {
                total: total.address() as u64,
                next: next.address() as u64,
                count,
                stream: std::ptr::with_exposed_provenance_mut(stream.0),
            };
            let launched = catch_panic(rank, "reducer", || launch.borrow_mut()(operands))?;
            launched.map_err(|cause| {
                Error::of_rank(ErrorKind::Aborted, rank, format_args!("failed in its reducer: {cause}"))
            })
        });
        run(ErasedReducer { reduction })
    }
}

impl<F> fmt::Debug for Kernel<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Kernel(..)")
    }
}
