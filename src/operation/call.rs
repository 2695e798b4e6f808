//! The fingerprint of a call, which every message carries so that ranks that disagree find out.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::description::{Checked, Operation};
use super::digest::digest;
use super::label::LabelHash;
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
    /// The low half is the root; or a hash of the counts; or, between two ranks of an uneven all-to-all, the count
    /// that goes the other way. The high half is the hash of the label.
    detail: u64,
}

/// What a rank tells a peer in a message that belongs to no call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// The message's data is the text of this label.
    Label(LabelHash),
    /// The sender was kept waiting by `rank`.
    Waited { rank: usize, nanoseconds: u64 },
}

impl From<Note> for Call {
    fn from(note: Note) -> Self {
        match note {
            Note::Label(label) => Self { kind: Self::LABEL_NOTE, count: 0, detail: 0 }.with_label(label),
            Note::Waited { rank, nanoseconds } => {
                Self { kind: Self::WAIT_NOTE, count: nanoseconds, detail: rank as u64 }
            }
        }
    }
}

impl Call {
    const ON_NCCL: u64 = 1 << 24;
    const OF_BYTES: u64 = 1 << 25;
    /// These two are past the number of any operation.
    const LABEL_NOTE: u64 = 0xfe;
    const WAIT_NOTE: u64 = 0xff;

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
        self.with_detail(root as u32)
    }

    #[inline]
    fn with_detail(self, detail: u32) -> Self {
        Self { detail: self.detail >> 32 << 32 | u64::from(detail), ..self }
    }

    #[inline]
    pub fn with_label(self, label: LabelHash) -> Self {
        Self { detail: u64::from(self.detail as u32) | u64::from(label.0) << 32, ..self }
    }

    #[inline]
    pub fn label(self) -> LabelHash {
        LabelHash((self.detail >> 32) as u32)
    }

    /// The call between two ranks of an uneven all-to-all. `received` may be cut short, since the peer's
    /// message has it in full.
    #[inline]
    pub fn with_pair_counts(self, sent: u64, received: u64) -> Self {
        Self { count: sent, ..self }.with_detail(received.try_into().unwrap_or(u32::MAX))
    }

    /// The same call as a step of `operation`.
    #[inline]
    pub fn renamed(self, operation: Operation) -> Self {
        Self { kind: self.kind & !0xff | operation as u64, ..self }
    }

    /// The same call with each element taken as a run of `lane`, if there is one.
    #[inline(always)]
    pub fn flattened(self, lane: Option<DataType>) -> Self {
        let Some(data_type) = lane.filter(|_| self.unit().data_type.is_none()) else { return self };
        let flat = Self::new(Operation::Barrier, data_type.into(), 0).kind;
        let count = self.count * (self.unit().size / data_type.size()) as u64;
        Self { kind: self.kind & 0xffff_00ff | flat & !0xff, count, ..self }
    }

    /// Marks a step of `send_bytes` or `recv_bytes`, so that it cannot be matched with a plain send or receive.
    pub fn of_bytes(self) -> Self {
        Self { kind: self.kind | Self::OF_BYTES, ..self }
    }

    pub fn note(self) -> Option<Note> {
        match self.kind {
            Self::LABEL_NOTE => Some(Note::Label(self.label())),
            Self::WAIT_NOTE => Some(Note::Waited { rank: self.detail as usize, nanoseconds: self.count }),
            _ => None,
        }
    }

    /// Adds a hash of every rank's count.
    pub fn with_counts(self, counts: &[usize]) -> Self {
        self.with_detail(digest(counts.iter().map(|&count| count as u64)) as u32)
    }

    /// The call that a peer makes to match this one. For most collectives that is the very same.
    #[inline]
    pub fn counterpart(self) -> Self {
        match self.operation() {
            Some(Operation::Send) => self.renamed(Operation::Recv),
            Some(Operation::Recv) => self.renamed(Operation::Send),
            Some(operation) if operation.describe().checked == Checked::PairCounts => {
                self.with_pair_counts((self.detail as u32).into(), self.count)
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

    fn write_unlabelled(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(operation) = self.operation() else { return f.write_str("an unknown operation") };
        let (description, unit, count, detail) = (operation.describe(), self.unit(), self.count, self.detail as u32);
        match description.checked {
            _ if self.kind & Self::OF_BYTES != 0 => return write!(f, "{operation}_bytes"),
            _ if unit.size == 0 => return write!(f, "{operation}"),
            Checked::Name if description.has_root() => return write!(f, "{operation}(root {detail})"),
            Checked::Name => return write!(f, "{operation}"),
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
            write!(f, ", counts with hash {detail:08x}")?;
        }
        f.write_str(if self.is_on_nccl() { ", on NCCL)" } else { ")" })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_unlabelled(f).and_then(|()| self.label().fmt(f))
    }
}
