//! The entry points of `nccl_stub.h`, for what NCCL's interface cannot say.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::arguments::answer;
use super::joining;
use super::outcome::{Failure, Outcome};
use super::owned::{CustomReducer, UserOperator};
use super::{group, handles};
use crate::comm::device::CommOrigin;
use crate::engine::Engine;
use crate::memory::{Span, SpanMut, apply};
use crate::nccl::abi::{CommConfig, Fold, OpCode, RawComm};
use crate::os::lock;

pub(super) unsafe fn stub_local_rank(rank: *mut c_int) -> Outcome {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(rank, || Ok(crate::local_rank()?.unwrap_or(0) as c_int)) }
}

pub(super) unsafe fn stub_comm_init_from_env(slot: *mut RawComm, config: *mut CommConfig) -> Outcome {
    // SAFETY: the caller vouches for the pointers, and the slot is used only during this call.
    let (slot, options) = unsafe { joining::read_request(slot, config, None) }?;
    let settings = joining::settings()?;
    joining::init(slot, options, crate::cuda::current_device(), move || Ok(Engine::from_env(settings)?))
}

pub(super) unsafe fn stub_comm_backend(comm: RawComm, backend: *mut c_int, reason: *mut *const c_char) -> Outcome {
    let comm = handles::find(comm)?;
    let text = comm.reason()?;
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        if let Some(reason) = reason.as_mut() {
            *reason = text.as_ptr();
        }
        answer(backend, || Ok(comm.nccl().is_some().into()))
    }
}

pub(super) unsafe fn stub_comm_faulty_rank(comm: RawComm, rank: *mut c_int) -> Outcome {
    let comm = handles::find(comm)?;
    let at_fault = comm.state().err().and_then(|failure| failure.error.rank());
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(rank, || Ok(at_fault.map_or(-1, |rank| rank as c_int))) }
}

pub(super) unsafe fn stub_comm_shrink(parent: RawComm, slot: *mut RawComm, config: *mut CommConfig) -> Outcome {
    let parent = handles::find(parent)?;
    // SAFETY: the caller keeps the slot until the shrink has ended, and vouches for the config.
    let (slot, options) = unsafe { joining::read_request(slot, config, Some(&parent)) }?;
    let _ = parent.revoke(joining::SHRINKING)?;
    group::manage(parent, move |parent| {
        let survivors = parent.engine()?.shrink()?;
        joining::issue_child(parent, survivors, CommOrigin::Joined, options, slot)
    })
}

pub(super) unsafe fn stub_red_op_create(
    op: *mut OpCode,
    fold: Option<Fold>,
    context: *mut c_void,
    element_size: usize,
    comm: RawComm,
) -> Outcome {
    let comm = handles::find(comm)?;
    let fold = fold.ok_or_else(|| Failure::argument("the reducer is null"))?;
    if !(1..=u32::MAX as usize).contains(&element_size) {
        return Err(Failure::argument(format_args!("the element size is {element_size}: expected 1 to 2^32 - 1")));
    }
    let context = context.expose_provenance();
    let combine = move |out: SpanMut<'_>, left: Span<'_>, right: Span<'_>| {
        let mut fold_bytes = |total: &mut [u8], next: &[u8]| {
            debug_assert_eq!(total.len(), next.len());
            let count = total.len() / element_size;
            // SAFETY: the caller vouches for the function and its context, and both slices hold `count` elements.
            unsafe {
                fold(total.as_mut_ptr().cast(), next.as_ptr().cast(), count, ptr::with_exposed_provenance_mut(context))
            }
        };
        // SAFETY: the function is the caller's, which can hold no span.
        unsafe { apply::whole(&mut fold_bytes, out, left, right) };
        Ok(())
    };
    let custom = Arc::new(CustomReducer { element_size, combine: Box::new(combine) });
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(op, || Ok(lock(&comm.resources).add_operator(UserOperator::Custom(custom)))) }
}
