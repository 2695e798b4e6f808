//! What can combine a reduction's operands.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::Pod;

use super::raw::Dynamic;
use crate::memory::apply::{self, MAX_ALIGNMENT};
use crate::operation::Reduction;
use crate::{DataType, Error, ErrorKind, Op, Result, Value};

/// Combines the operands of a reduction over elements of type `T`: an [`Op`] if they are [`Value`]s, a closure, or for
/// device buffers a [`Kernel`](crate::Kernel).
///
/// A closure `|total: &mut [T], next: &[T]|` folds `next` into `total`, element by element. It is called on
/// parts of the buffers, and must be associative. It need not be commutative: `total` always comes from
/// lower ranks than `next`. If it panics, the operation fails on every rank.
///
/// ```
/// use nccl_stub::bytemuck::{Pod, Zeroable};
/// use nccl_stub::{Communicator, Config};
///
/// #[derive(Clone, Copy, Pod, Zeroable)]
/// #[bytemuck(crate = "nccl_stub::bytemuck")] // Not needed if your crate depends on bytemuck itself.
/// #[repr(C)]
/// struct Split { gain: f32, feature: u32 }
///
/// let comm = Communicator::from_env(Config::new())?;
/// let mut best = [Split { gain: 0.5, feature: 7 }];
/// comm.all_reduce_in_place(&mut best, |best: &mut [Split], next: &[Split]| {
///     for (best, next) in best.iter_mut().zip(next) {
///         if next.gain > best.gain {
///             *best = *next;
///         }
///     }
/// })?;
/// # Ok::<(), nccl_stub::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot reduce elements of type `{T}`",
    note = "an `Op` takes numbers and arrays of them. For a struct, give a closure `|total: &mut [{T}], next: &[{T}]|`",
    note = "or if all its fields are of one number type, view the buffer as that with `bytemuck::cast_slice_mut`"
)]
pub trait Reducer<T>: sealed::Reduce<T> {}

#[diagnostic::do_not_recommend]
impl<T, R: sealed::Reduce<T>> Reducer<T> for R {}

#[expect(missing_debug_implementations, reason = "public only so that a public trait can name it")]
pub(super) mod sealed {
    use crate::Result;

    /// A reducer without its type, as a task holds it. The wrapper keeps the private `Reduction` out of a public trait.
    pub struct ErasedReducer<'a> {
        pub(in crate::comm) reduction: crate::operation::Reduction<'a>,
    }

    pub trait Reduce<T> {
        /// The data type of the numbers that make up an element, such as `f32` for `[f32; 2]`. A built-in operator
        /// works on those numbers. A closure or a kernel takes whole elements, and has `None`.
        const LANE: Option<crate::DataType> = None;

        /// The built-in operator that this is, if it is one.
        fn built_in(&self) -> Option<crate::Op> {
            None
        }

        /// Calls `run` with this reducer in the form that a task holds. That form borrows from this method's frame, and
        /// so cannot be returned. `rank` is blamed if the caller's reducer fails.
        fn with_erased(self, rank: usize, run: impl FnOnce(ErasedReducer<'_>) -> Result<()>) -> Result<()>;
    }
}

use sealed::{ErasedReducer, Reduce};

impl<T: Value + Pod> Reduce<T> for Op {
    const LANE: Option<DataType> = Some(T::LANE);

    fn built_in(&self) -> Option<Op> {
        Some(*self)
    }

    #[inline(always)]
    fn with_erased(self, _: usize, run: impl FnOnce(ErasedReducer<'_>) -> Result<()>) -> Result<()> {
        run(ErasedReducer { reduction: Reduction::BuiltIn(self) })
    }
}

impl Reduce<Dynamic> for Op {
    fn built_in(&self) -> Option<Op> {
        Some(*self)
    }

    #[inline(always)]
    fn with_erased(self, rank: usize, run: impl FnOnce(ErasedReducer<'_>) -> Result<()>) -> Result<()> {
        Reduce::<u8>::with_erased(self, rank, run)
    }
}

impl<T: Pod, F: FnMut(&mut [T], &[T])> Reduce<T> for F {
    fn with_erased(self, rank: usize, run: impl FnOnce(ErasedReducer<'_>) -> Result<()>) -> Result<()> {
        let alignment = align_of::<T>();
        if alignment > MAX_ALIGNMENT {
            return Err(Error::argument(format_args!(
                "elements aligned to {alignment} bytes are over the limit of {MAX_ALIGNMENT}"
            )));
        }
        let fold = RefCell::new(self);
        let reduction = Reduction::Closure(&|out, left, right| {
            // SAFETY: the closure is the caller's, which can hold no span.
            catch_panic(rank, "reducer", || unsafe { apply::in_tiles(&mut *fold.borrow_mut(), out, left, right) })
        });
        run(ErasedReducer { reduction })
    }
}

impl<F: FnMut(&mut [u8], &[u8])> Reduce<Dynamic> for F {
    fn with_erased(self, rank: usize, run: impl FnOnce(ErasedReducer<'_>) -> Result<()>) -> Result<()> {
        // Only the engine knows the size of these elements, so what it gives is not cut up any further.
        let fold = RefCell::new(self);
        let reduction = Reduction::Closure(&|out, left, right| {
            // SAFETY: the closure is the caller's, which can hold no span.
            catch_panic(rank, "reducer", || unsafe { apply::whole(&mut *fold.borrow_mut(), out, left, right) })
        });
        run(ErasedReducer { reduction })
    }
}

/// Runs the caller's `code`, and turns a panic into the error that the other ranks are told. `role` is the error's word
/// for the code, such as "reducer".
pub(super) fn catch_panic<T>(rank: usize, role: &str, code: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(code)).map_err(|panic| {
        let text = match panic.downcast_ref::<String>() {
            Some(formatted) => formatted.as_str(),
            None => panic.downcast_ref::<&str>().copied().unwrap_or("no message"),
        };
        Error::of_rank(ErrorKind::Aborted, rank, format_args!("panicked in its {role}: {text}"))
    })
}
