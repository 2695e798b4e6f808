//! What a communicator keeps for its caller, under numbers: operators, registrations and windows.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::outcome::{Failure, Outcome};
use crate::DataType;
use crate::engine::Registration;
use crate::nccl::abi::OpCode;
use crate::reduce::Scalar;

/// What belongs to one communicator.
#[derive(Default)]
pub(super) struct Resources {
    pub operators: BTreeMap<c_int, (DataType, Factor)>,
    pub registrations: BTreeSet<usize>,
    /// `None` for memory that is not shared.
    pub windows: BTreeMap<usize, Option<Window>>,
}

type Window = (Registration, Arc<File>);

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

pub(super) fn unknown_operator(OpCode(op): OpCode) -> Failure {
    Failure::argument(format_args!("operator {op} is not a live pre-multiplied sum of this communicator"))
}

impl Resources {
    pub fn factor(&self, op: OpCode, data_type: DataType) -> Outcome<Factor> {
        match self.operators.get(&op.0) {
            Some(&(own_type, factor)) if own_type == data_type => Ok(factor),
            Some((own_type, _)) => {
                Err(Failure::argument(format_args!("the operator was made for {own_type}, not {data_type}")))
            }
            None => Err(unknown_operator(op)),
        }
    }
}
