//! The entry points for what callers make and later give back: operators and registrations.

use std::ffi::c_void;
use std::ptr;

use super::arguments::{answer, locate, non_null};
use super::outcome::{DONE, Failure, Outcome};
use super::owned::{Factor, Operator, fresh_number, unknown_operator};
use super::{handles, library};
use crate::DataType;
use crate::cuda::{Locator, Place};
use crate::memory::SpanMut;
use crate::nccl::abi::{OpCode, RawComm, Residence, TypeCode};
use crate::os::lock;
use crate::reduce::Scalar;

pub(super) unsafe fn red_op_create_pre_mul_sum(
    op: *mut OpCode,
    scalar: *mut c_void,
    data_type: TypeCode,
    residence: Residence,
    comm: RawComm,
) -> Outcome {
    let (comm, data_type) = (handles::find(comm)?, DataType::try_from(data_type)?);
    comm.idle_executor()?;
    // SAFETY: the caller vouches for the scalar, for as long as its residence says.
    let (span, _) = unsafe { locate(Locator::new(), non_null("the scalar", scalar)?.as_ptr(), data_type.size()) };
    let factor = match residence {
        Residence::DEVICE => Factor::Later(span.address()),
        Residence::HOST_IMMEDIATE if span.on_device() => {
            return Err(Failure::argument("the scalar is in device memory, but its residence says the host"));
        }
        Residence::HOST_IMMEDIATE => {
            let mut value = Scalar::default();
            SpanMut::of(&mut value).part(0, span.len()).copy_from(span);
            Factor::Now(value)
        }
        Residence(other) => return Err(Failure::argument(format_args!("the residence is {other}: expected 0 or 1"))),
    };
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(op, || Ok(lock(&comm.resources).add_operator(Operator::PreMulSum(data_type, factor)))) }
}

pub(super) fn red_op_destroy(op: OpCode, comm: RawComm) -> Outcome {
    lock(&handles::find(comm)?.resources).operators.remove(&op.0).map_or_else(|| Err(unknown_operator(op)), |_| DONE)
}

/// NCCL is told of the device buffers that it will carry. The engine gains nothing from a registration, so any other
/// is only kept for checking its end.
pub(super) unsafe fn comm_register(
    comm: RawComm,
    buffer: *mut c_void,
    bytes: usize,
    registration: *mut *mut c_void,
) -> Outcome {
    let comm = handles::find(comm)?;
    let register = || {
        let mut theirs = None;
        if let Some(nccl) = comm.nccl().filter(|nccl| !nccl.has_ended())
            && let Some(register) = nccl.live().stub.table().comm_register
            && Locator::new().place(buffer.addr()) == Place::Device
        {
            let mut handle = ptr::null_mut();
            // SAFETY: the caller vouches for the buffer, and the call writes a pointer to the local.
            library::call(nccl, "ncclCommRegister", |raw| unsafe { register(raw, buffer, bytes, &mut handle) })?;
            theirs = Some(handle.expose_provenance());
        }
        let number = fresh_number();
        lock(&comm.resources).registrations.insert(number, theirs);
        Ok(ptr::without_provenance_mut(number))
    };
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(registration, register) }
}

pub(super) fn comm_deregister(comm: RawComm, registration: *mut c_void) -> Outcome {
    let comm = handles::find(comm)?;
    let removed = lock(&comm.resources).registrations.remove(&registration.addr());
    let Some(theirs) = removed else {
        return if registration.is_null() { DONE } else { Err(Failure::usage("there is no such registration")) };
    };
    if let Some((nccl, handle)) = comm.nccl().zip(theirs)
        && let Some(deregister) = nccl.live().stub.table().comm_deregister
    {
        let handle = ptr::with_exposed_provenance_mut(handle);
        // SAFETY: NCCL made the handle for this communicator, and only one thread has taken it out.
        library::release(nccl, "ncclCommDeregister", |raw| unsafe { deregister(raw, handle) })?;
    }
    DONE
}
