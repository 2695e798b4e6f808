//! The fingerprint of a call, which every message carries so that ranks that disagree find out.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::description::{Checked, Operation};
use crate::{DataType, Op};

/// The type of a buffer's elements: a built-in one, or plain data known only by its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Unit {
    pub data_type: Option<DataType>,
    pub size: usize,
}

impl Unit {
    #[inline]
    pub fn of<T: 'static>() -> Self {
        Self { data_type: DataType::of::<T>(), size: size_of::<T>() }
    }
}

impl From<DataType> for Unit {
    #[inline]
    fn from(data_type: DataType) -> Self {
        Self { data_type: Some(data_type), size: data_type.size() }
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.data_type {
            Some(data_type) => data_type.fmt(f),
            None => write!(f, "{}-byte element", self.size),
        }
    }
}

/// How a reduction combines its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    BuiltIn(Op),
    /// NCCL's pre-multiplied sum.
    PreMulSum,
    /// The caller's closure over host slices.
    Closure,
    /// The caller's own GPU kernel.
    Kernel,
}

/// What ranks must agree on for one call. It is plain data, and goes on the wire as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Call {
    /// One byte each for the operation, data type, operator and route, then the element size.
    /// Zero means "none" for the data type and the operator.
    kind: u64,
    /// The number of elements.
    pub count: u64,
    /// The root; or a hash of the counts; or, between two ranks of an uneven all-to-all, the count
    /// that goes the other way.
    pub detail: u64,
}

impl Call {
    const ON_NCCL: u64 = 1 << 24;

    #[inline]
    pub fn new(operation: Operation, unit: Unit, count: usize) -> Self {
        let data_type = unit.data_type.map_or(0, |data_type| data_type as u64 + 1);
        Self { kind: operation as u64 | data_type << 8 | (unit.size as u64) << 32, count: count as u64, detail: 0 }
    }

    /// A call that has no buffers.
    pub fn bare(operation: Operation) -> Self {
        Self::new(operation, Unit { data_type: None, size: 0 }, 0)
    }

    #[inline]
    pub fn with_operator(self, operator: Operator) -> Self {
        let code = match operator {
            Operator::PreMulSum => 1,
            Operator::Closure => 2,
            Operator::Kernel => 3,
            Operator::BuiltIn(op) => 4 + op as u64,
        };
        Self { kind: self.kind | code << 16, ..self }
    }

    #[inline]
    pub fn with_root(self, root: usize) -> Self {
        Self { detail: root as u64, ..self }
    }

    /// Adds a hash (FNV-1a over words) of every rank's count.
    pub fn with_counts(self, counts: &[usize]) -> Self {
        let step = |hash: u64, &count: &usize| (hash ^ count as u64).wrapping_mul(0x100_0000_01b3);
        Self { detail: counts.iter().fold(0xcbf2_9ce4_8422_2325, step), ..self }
    }

    /// The call that a peer makes to match this one. For most collectives that is the very same.
    #[inline]
    pub fn counterpart(self) -> Self {
        let renamed = |operation: Operation| Self { kind: self.kind & !0xff | operation as u64, ..self };
        match self.operation() {
            Some(Operation::Send) => renamed(Operation::Recv),
            Some(Operation::Recv) => renamed(Operation::Send),
            Some(operation) if operation.describe().checked == Checked::PairCounts => {
                Self { count: self.detail, detail: self.count, ..self }
            }
            _ => self,
        }
    }

    /// Marks a call whose data NCCL carries, so that it cannot be matched with one on host buffers.
    pub fn on_nccl(self) -> Self {
        Self { kind: self.kind | Self::ON_NCCL, ..self }
    }

    #[inline]
    pub fn is_on_nccl(self) -> bool {
        self.kind & Self::ON_NCCL != 0
    }

    #[inline]
    pub fn is(self, operation: Operation) -> bool {
        self.kind as u8 == operation as u8
    }

    /// `None` only for bytes from the wire that are no call at all.
    pub fn operation(self) -> Option<Operation> {
        Operation::ALL.get(usize::from(self.kind as u8)).copied()
    }

    #[inline]
    pub fn unit(self) -> Unit {
        let index = usize::from((self.kind >> 8) as u8).wrapping_sub(1);
        Unit { data_type: DataType::ALL.get(index).copied(), size: (self.kind >> 32) as usize }
    }

    pub fn operator(self) -> Option<Operator> {
        match (self.kind >> 16) as u8 {
            0 => None,
            1 => Some(Operator::PreMulSum),
            2 => Some(Operator::Closure),
            3 => Some(Operator::Kernel),
            code => Op::ALL.get(usize::from(code - 4)).copied().map(Operator::BuiltIn),
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(operation) = self.operation() else { return f.write_str("an unknown operation") };
        let (description, unit, count, detail) = (operation.describe(), self.unit(), self.count, self.detail);
        match description.checked {
            _ if unit.size == 0 => return operation.fmt(f),
            Checked::Name if description.has_root() => return write!(f, "{operation}(root {detail})"),
            Checked::Name => return operation.fmt(f),
            Checked::Type => write!(f, "{operation}({unit}")?,
            Checked::Count | Checked::AllCounts => write!(f, "{operation}({count} x {unit}")?,
            Checked::PairCounts => write!(f, "{operation}(sending {count} and receiving {detail} x {unit}")?,
        }
        match self.operator() {
            Some(Operator::BuiltIn(op)) => write!(f, ", {op}")?,
            Some(Operator::PreMulSum) => f.write_str(", pre-multiplied sum")?,
            Some(Operator::Closure) => f.write_str(", custom reducer")?,
            Some(Operator::Kernel) => f.write_str(", custom kernel")?,
            None => {}
        }
        if description.has_root() {
            write!(f, ", root {detail}")?;
        } else if description.checked == Checked::AllCounts {
            write!(f, ", counts with hash {detail:016x}")?;
        }
        f.write_str(if self.is_on_nccl() { ", on NCCL)" } else { ")" })
    }
}
