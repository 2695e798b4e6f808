//! The entry points for what callers make and later give back: operators and registrations.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::arguments::{answer, non_null};
use super::comm::Comm;
use super::handles;
use super::outcome::{DONE, Failure, Outcome};
use super::transfer::locate;
use crate::DataType;
use crate::cuda::Locator;
use crate::memory::SpanMut;
use crate::nccl::abi::{RawComm, RedOp, Residence, TypeCode};
use crate::os::lock;
use crate::reduce::Scalar;

/// What belongs to one communicator.
#[derive(Default)]
pub(super) struct Resources {
    operators: BTreeMap<c_int, (DataType, Factor)>,
    registrations: BTreeSet<usize>,
    /// `None` for memory that is not shared.
    pub windows: BTreeMap<usize, Option<Window>>,
}

type Window = (Box<dyn Send + Sync>, Arc<File>);

/// The scalar of a pre-multiplied sum.
#[derive(Clone, Copy)]
pub(super) enum Factor {
    Now(Scalar),
    /// The address from which it is read each time that the operator is used.
    Later(usize),
}

/// A positive `int` that is no built-in operator, and that no other communicator has lately been given.
pub(super) fn fresh_number() -> usize {
    const RANGE: usize = 1 << 30;
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    RANGE + NEXT.fetch_add(1, Ordering::Relaxed) % RANGE
}

fn unknown_operator(RedOp(op): RedOp) -> Failure {
    Failure::argument(format_args!("operator {op} is not a live pre-multiplied sum of this communicator"))
}

impl Comm {
    pub(super) fn factor(&self, op: RedOp, data_type: DataType) -> Outcome<Factor> {
        match lock(&self.resources).operators.get(&op.0) {
            Some(&(own_type, factor)) if own_type == data_type => Ok(factor),
            Some((own_type, _)) => {
                Err(Failure::argument(format_args!("the operator was made for {own_type}, not {data_type}")))
            }
            None => Err(unknown_operator(op)),
        }
    }
}

pub(super) unsafe fn red_op_create_pre_mul_sum(
    op: *mut RedOp,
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
    let create = || {
        let number = fresh_number() as c_int;
        lock(&comm.resources).operators.insert(number, (data_type, factor));
        Ok(RedOp(number))
    };
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(op, create) }
}

pub(super) fn red_op_destroy(op: RedOp, comm: RawComm) -> Outcome {
    lock(&handles::find(comm)?.resources).operators.remove(&op.0).map_or_else(|| Err(unknown_operator(op)), |_| DONE)
}

/// The engine gains nothing from a registration, so it is only kept for checking its end.
pub(super) unsafe fn comm_register(comm: RawComm, _: *mut c_void, _: usize, registration: *mut *mut c_void) -> Outcome {
    let comm = handles::find(comm)?;
    let register = || {
        let number = fresh_number();
        lock(&comm.resources).registrations.insert(number);
        Ok(ptr::without_provenance_mut(number))
    };
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(registration, register) }
}

pub(super) fn comm_deregister(comm: RawComm, registration: *mut c_void) -> Outcome {
    let was_there = lock(&handles::find(comm)?.resources).registrations.remove(&registration.addr());
    if was_there || registration.is_null() { DONE } else { Err(Failure::usage("there is no such registration")) }
}
