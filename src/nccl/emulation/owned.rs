//! The operators, registrations and windows that a communicator keeps for its caller, who knows them by number.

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

/// The operators, registrations and windows of one communicator, each under the number that its caller was given.
#[derive(Default)]
pub(super) struct CommResources {
    pub operators: BTreeMap<c_int, UserOperator>,
    /// The value is the address of NCCL's own handle, if NCCL was told of the buffer too.
    pub registrations: BTreeMap<usize, Option<usize>>,
    /// The value is `None` for memory that could not be shared with the other ranks.
    pub windows: BTreeMap<usize, Option<SharedWindow>>,
    /// The windows that NCCL has made, under its own handles.
    pub nccl_windows: BTreeSet<usize>,
}

/// A window's registration with the engine, and the memory file that lets other communicators share the memory too.
type SharedWindow = (Registration, Arc<File>);

/// A reduction operator that the caller has made.
#[derive(Clone)]
pub(super) enum UserOperator {
    PreMulSum { data_type: DataType, factor: Factor },
    Custom(Arc<CustomReducer>),
}

/// A C program's reducer.
pub(super) struct CustomReducer {
    pub element_size: usize,
    pub combine: Box<CombineFn>,
}

/// Writes to its first span the reduction of the other two.
type CombineFn = dyn Fn(SpanMut, Span, Span) -> Result<()> + Send + Sync;

/// The scalar of a pre-multiplied sum.
#[derive(Clone, Copy)]
pub(super) enum Factor {
    /// The scalar was copied when the operator was made.
    Value(Scalar),
    /// The scalar is read from this address each time that the operator is used.
    Address(usize),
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

impl CommResources {
    pub fn add_operator(&mut self, operator: UserOperator) -> OpCode {
        let number = fresh_number() as c_int;
        self.operators.insert(number, operator);
        OpCode(number)
    }
}
