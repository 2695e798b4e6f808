//! What a communicator keeps for its caller, under numbers: operators, registrations and windows.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::outcome::Failure;
use crate::engine::Registration;
use crate::memory::{Span, SpanMut};
use crate::nccl::abi::OpCode;
use crate::reduce::Scalar;
use crate::{DataType, Result};

/// What belongs to one communicator.
#[derive(Default)]
pub(super) struct Resources {
    pub operators: BTreeMap<c_int, Operator>,
    /// The address of NCCL's own handle, for those that it has made.
    pub registrations: BTreeMap<usize, Option<usize>>,
    /// `None` for memory that is not shared.
    pub windows: BTreeMap<usize, Option<Window>>,
    /// The windows that NCCL has made, under its own handles.
    pub nccl_windows: BTreeSet<usize>,
}

type Window = (Registration, Arc<File>);

#[derive(Clone)]
pub(super) enum Operator {
    PreMulSum(DataType, Factor),
    Custom(Arc<Custom>),
}

/// A C program's reducer.
pub(super) struct Custom {
    pub element_size: usize,
    pub combine: Box<Combine>,
}

type Combine = dyn Fn(SpanMut, Span, Span) -> Result<()> + Send + Sync;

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
    Failure::argument(format_args!("operator {op} is not a live operator of this communicator"))
}

impl Resources {
    pub fn add_operator(&mut self, operator: Operator) -> OpCode {
        let number = fresh_number() as c_int;
        self.operators.insert(number, operator);
        OpCode(number)
    }
}
