//! The entry points for what callers make and later give back: operators and registrations.

use std::ffi::c_void;
use std::ptr;

use super::arguments::{answer, locate, non_null};
use super::comm::Comm;
use super::outcome::{DONE, Failure, Outcome};
use super::owned::{Factor, UserOperator, fresh_number, unknown_operator};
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
    let comm = handles::find(comm)?;
    let data_type = DataType::try_from(data_type)?;
    comm.idle_executor()?;
    let scalar = non_null("the scalar", scalar)?;
    // SAFETY: the caller vouches for the scalar, for as long as its residence says.
    let (span, _place) = unsafe { locate(Locator::new(), scalar.as_ptr(), data_type.size()) };
    let factor = match residence {
        Residence::DEVICE => Factor::Address(span.address()),
        Residence::HOST_IMMEDIATE if span.on_device() => {
            return Err(Failure::argument("the scalar is in device memory, but its residence says the host"));
        }
        Residence::HOST_IMMEDIATE => {
            let mut value = Scalar::default();
            SpanMut::of(&mut value).part(0, span.len()).copy_from(span);
            Factor::Value(value)
        }
        Residence(other) => return Err(Failure::argument(format_args!("the residence is {other}: expected 0 or 1"))),
    };
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(op, || Ok(lock(&comm.resources).add_operator(UserOperator::PreMulSum { data_type, factor }))) }
}

pub(super) fn red_op_destroy(op: OpCode, comm: RawComm) -> Outcome {
    let comm = handles::find(comm)?;
    let removed = lock(&comm.resources).operators.remove(&op.0);
    if removed.is_some() { DONE } else { Err(unknown_operator(op)) }
}

/// NCCL is told of the device buffers that it will carry. The engine gains nothing from a registration, so that of any
/// other buffer is kept only to check the deregistration.
pub(super) unsafe fn comm_register(
    comm: RawComm,
    buffer: *mut c_void,
    bytes: usize,
    registration: *mut *mut c_void,
) -> Outcome {
    let comm = handles::find(comm)?;
    // SAFETY: the caller vouches for the buffer and the pointer.
    unsafe { answer(registration, || register(&comm, buffer, bytes)) }
}

/// Returns the handle of a new registration.
///
/// # Safety
/// The `bytes` at `buffer` stay allocated until they are deregistered.
unsafe fn register(comm: &Comm, buffer: *mut c_void, bytes: usize) -> Outcome<*mut c_void> {
    let mut nccl_handle = None;
    if let Some(nccl) = comm.nccl()
        && !nccl.has_ended()
        && let Some(register) = nccl.live().stub.table().comm_register
        && Locator::new().place(buffer.addr()) == Place::Device
    {
        let mut handle = ptr::null_mut();
        // SAFETY: the caller vouches for the buffer, and the call writes a pointer to the local.
        library::call(nccl, "ncclCommRegister", |raw| unsafe { register(raw, buffer, bytes, &mut handle) })?;
        nccl_handle = Some(handle.expose_provenance());
    }
    let number = fresh_number();
    lock(&comm.resources).registrations.insert(number, nccl_handle);
    Ok(ptr::without_provenance_mut(number))
}

pub(super) fn comm_deregister(comm: RawComm, registration: *mut c_void) -> Outcome {
    let comm = handles::find(comm)?;
    let removed = lock(&comm.resources).registrations.remove(&registration.addr());
    let Some(nccl_handle) = removed else {
        return if registration.is_null() { DONE } else { Err(Failure::usage("there is no such registration")) };
    };
    if let Some(nccl) = comm.nccl()
        && let Some(handle) = nccl_handle
        && let Some(deregister) = nccl.live().stub.table().comm_deregister
    {
        let handle = ptr::with_exposed_provenance_mut(handle);
        // SAFETY: NCCL made the handle for this communicator, and only one thread has taken it out.
        library::release(nccl, "ncclCommDeregister", |raw| unsafe { deregister(raw, handle) })?;
    }
    DONE
}
