//! The fingerprint of a call, which every message carries so that ranks that disagree find out.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::description::{Checked, Operation};
use super::digest::digest;
use super::label::LabelHash;
use super::world::MAX_RANKS;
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
///
/// It is three words, which leaves half of a cache line for a short message's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Call {
    /// The operation, the element type, the operator, the root and some flags, packed as [fields](Field).
    kind: u64,
    /// The number of elements. For uneven blocks it is a [hash of the counts](Self::with_counts), or the
    /// [two counts](Self::with_pair_counts) between a pair of ranks.
    pub count: u64,
    label: LabelHash,
}

/// Some of the bits of a call's `kind`.
#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    bits: u32,
}

const OPERATION: Field = Field { shift: 0, bits: 8 };
/// One more than the data type's number, or zero for elements that are known only by their size.
const DATA_TYPE: Field = OPERATION.followed_by(5);
/// The operator's code in [`Call::with_operator`], or zero for none.
const OPERATOR: Field = DATA_TYPE.followed_by(4);
const ROOT: Field = OPERATOR.followed_by(MAX_RANKS.ilog2());
/// Whether NCCL carries the call's data.
const ON_NCCL: Field = ROOT.followed_by(1);
/// Whether the call is a step of `send_bytes` or `recv_bytes`.
const OF_BYTES: Field = ON_NCCL.followed_by(1);
/// Whether a pair's two counts are too large to share a word, which then holds their hash.
const IS_PAIR_HASHED: Field = OF_BYTES.followed_by(1);
const ELEMENT_SIZE: Field = Field { shift: 32, bits: 32 };

const _: () = {
    assert!(DataType::ALL.len() < 1 << DATA_TYPE.bits && 4 + Op::ALL.len() <= 1 << OPERATOR.bits);
    assert!(MAX_RANKS <= 1 << ROOT.bits && IS_PAIR_HASHED.shift < ELEMENT_SIZE.shift);
};

impl Field {
    /// The field of `bits` bits that comes next after this one.
    const fn followed_by(self, bits: u32) -> Self {
        Self { shift: self.shift + self.bits, bits }
    }

    #[inline(always)]
    const fn mask(self) -> u64 {
        ((1 << self.bits) - 1) << self.shift
    }
}

/// What a rank tells a peer in a message that belongs to no call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// The message's data is the text of this label, which the sender uses after `abandoned` calls.
    Label { label: LabelHash, abandoned: u64 },
    /// The sender was kept waiting by `rank`.
    Waited { rank: usize, nanoseconds: u64 },
    /// The sender has made `count` sends on NCCL to this peer, and `last` is the latest, without its label.
    Sent { last: Call, count: u64 },
}

/// A note travels in the place of a fingerprint, and uses its three words in its own way. [`Call::note`] reads it.
impl From<Note> for Call {
    fn from(note: Note) -> Self {
        match note {
            Note::Label { label, abandoned } => Self { kind: Self::LABEL_NOTE, count: abandoned, label },
            Note::Waited { rank, nanoseconds } => {
                Self { kind: Self::WAIT_NOTE, count: nanoseconds, label: LabelHash::NONE }.with_root(rank)
            }
            Note::Sent { last, count } => last.with(OPERATION, Self::SENT_NOTE).with_label(bytemuck::cast(count)),
        }
    }
}

impl Call {
    /// The kinds of note stand in the operation's field, with numbers that no operation has.
    const SENT_NOTE: u64 = 0xfd;
    const LABEL_NOTE: u64 = 0xfe;
    const WAIT_NOTE: u64 = 0xff;

    #[inline]
    pub fn new(operation: Operation, unit: Unit, count: usize) -> Self {
        Self { kind: operation as u64, count: count as u64, label: LabelHash::NONE }.with_unit(unit)
    }

    /// A call that has no buffers.
    pub fn bare(operation: Operation) -> Self {
        Self::new(operation, Unit { data_type: None, size: 0 }, 0)
    }

    #[inline(always)]
    fn get(self, field: Field) -> u64 {
        (self.kind & field.mask()) >> field.shift
    }

    #[inline(always)]
    fn with(self, field: Field, value: u64) -> Self {
        let others = self.kind & !field.mask();
        Self { kind: others | ((value << field.shift) & field.mask()), ..self }
    }

    #[inline(always)]
    fn with_unit(self, unit: Unit) -> Self {
        let data_type = unit.data_type.map_or(0, |data_type| data_type as u64 + 1);
        self.with(DATA_TYPE, data_type).with(ELEMENT_SIZE, unit.size as u64)
    }

    #[inline]
    pub fn with_operator(self, operator: Operator) -> Self {
        let code = match operator {
            Operator::PreMulSum => 1,
            Operator::Closure => 2,
            Operator::Kernel => 3,
            Operator::BuiltIn(op) => 4 + op as u64,
        };
        self.with(OPERATOR, code)
    }

    #[inline]
    pub fn with_root(self, root: usize) -> Self {
        self.with(ROOT, root as u64)
    }

    #[inline]
    pub fn with_label(self, label: LabelHash) -> Self {
        Self { label, ..self }
    }

    #[inline]
    pub fn label(self) -> LabelHash {
        self.label
    }

    /// The call between two ranks of an uneven all-to-all. The two counts share a word if both fit 32 bits, and are
    /// hashed otherwise.
    #[inline]
    pub fn with_pair_counts(self, sent: u64, received: u64) -> Self {
        if sent.max(received) <= u32::MAX.into() {
            return Self { count: (received << 32) | sent, ..self };
        }
        Self { count: digest([sent, received]), ..self }.with(IS_PAIR_HASHED, 1)
    }

    /// This call under the name of `operation`, of which it is a step.
    #[inline]
    pub fn renamed(self, operation: Operation) -> Self {
        self.with(OPERATION, operation as u64)
    }

    /// This call with each element of plain data counted as several numbers of the type `lane`, if one is given.
    #[inline(always)]
    pub fn flattened(self, lane: Option<DataType>) -> Self {
        let Some(lane) = lane else { return self };
        let Unit { data_type: None, size } = self.unit() else { return self };
        let count = if self.has_hashed_counts() { self.count } else { self.count * (size / lane.size()) as u64 };
        Self { count, ..self }.with_unit(lane.into())
    }

    /// Marks a step of `send_bytes` or `recv_bytes`, so that it cannot be matched with a plain send or receive.
    pub fn of_bytes(self) -> Self {
        self.with(OF_BYTES, 1)
    }

    /// The note that these words hold, if they are no call.
    pub fn note(self) -> Option<Note> {
        match self.get(OPERATION) {
            Self::LABEL_NOTE => Some(Note::Label { label: self.label, abandoned: self.count }),
            Self::SENT_NOTE => {
                let last = self.renamed(Operation::Send).with_label(LabelHash::NONE);
                Some(Note::Sent { last, count: bytemuck::cast(self.label) })
            }
            Self::WAIT_NOTE => Some(Note::Waited { rank: self.get(ROOT) as usize, nanoseconds: self.count }),
            _ => None,
        }
    }

    /// Puts a hash of the lengths of all the ranks' blocks in the place of the count. They are hashed in bytes, which
    /// [flattening](Self::flattened) does not change.
    pub fn with_counts(self, counts: &[usize]) -> Self {
        let size = self.get(ELEMENT_SIZE);
        Self { count: digest(counts.iter().map(|&count| count as u64 * size)), ..self }
    }

    /// Whether `count` holds a [hash of all the ranks' counts](Self::with_counts).
    #[inline]
    pub fn has_hashed_counts(self) -> bool {
        self.operation().is_some_and(|operation| operation.describe().checked == Checked::AllCounts)
    }

    /// The call that a peer makes to match this one. For most collectives that is the very same.
    #[inline]
    pub fn counterpart(self) -> Self {
        match self.operation() {
            Some(Operation::Send) => self.renamed(Operation::Recv),
            Some(Operation::Recv) => self.renamed(Operation::Send),
            Some(operation) if operation.describe().checked == Checked::PairCounts => {
                Self { count: self.count.rotate_left(32), ..self }
            }
            _ => self,
        }
    }

    /// Marks a call whose data NCCL carries, so that it cannot be matched with one on host buffers.
    pub fn on_nccl(self) -> Self {
        self.with(ON_NCCL, 1)
    }

    #[inline]
    pub fn is_on_nccl(self) -> bool {
        self.get(ON_NCCL) != 0
    }

    #[inline]
    pub fn is(self, operation: Operation) -> bool {
        self.get(OPERATION) == operation as u64
    }

    /// The call's operation. It is `None` only for bytes from the wire that are no call at all.
    #[inline]
    pub fn operation(self) -> Option<Operation> {
        Operation::ALL.get(self.get(OPERATION) as usize).copied()
    }

    #[inline]
    pub fn unit(self) -> Unit {
        // Zero wraps round to an index that no data type has.
        let index = (self.get(DATA_TYPE) as usize).wrapping_sub(1);
        Unit { data_type: DataType::ALL.get(index).copied(), size: self.get(ELEMENT_SIZE) as usize }
    }

    pub fn operator(self) -> Option<Operator> {
        match self.get(OPERATOR) {
            0 => None,
            1 => Some(Operator::PreMulSum),
            2 => Some(Operator::Closure),
            3 => Some(Operator::Kernel),
            code => Op::ALL.get(code as usize - 4).copied().map(Operator::BuiltIn),
        }
    }

    /// Writes the call as error messages show it, such as `reduce(7 x f64, max, root 3)`.
    fn write_unlabelled(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(operation) = self.operation() else { return f.write_str("an unknown operation") };
        let description = operation.describe();
        let unit = self.unit();
        let count = self.count;
        let root = self.get(ROOT);
        match description.checked {
            _ if self.get(OF_BYTES) != 0 => return write!(f, "{operation}_bytes"),
            _ if unit.size == 0 => return write!(f, "{operation}"),
            Checked::Name if description.has_root() => return write!(f, "{operation}(root {root})"),
            Checked::Name => return write!(f, "{operation}"),
            Checked::Type | Checked::AllCounts => write!(f, "{operation}({unit}")?,
            Checked::Count => write!(f, "{operation}({count} x {unit}")?,
            Checked::PairCounts if self.get(IS_PAIR_HASHED) != 0 => {
                write!(f, "{operation}(sending or receiving 2^32 or more x {unit}")?;
            }
            Checked::PairCounts => {
                write!(f, "{operation}(sending {} and receiving {} x {unit}", count as u32, count >> 32)?;
            }
        }
        match self.operator() {
            Some(Operator::BuiltIn(op)) => write!(f, ", {op}")?,
            Some(Operator::PreMulSum) => f.write_str(", pre-multiplied sum")?,
            Some(Operator::Closure) => f.write_str(", custom reducer")?,
            Some(Operator::Kernel) => f.write_str(", custom kernel")?,
            None => {}
        }
        if description.has_root() {
            write!(f, ", root {root}")?;
        } else if description.checked == Checked::AllCounts {
            write!(f, ", counts with hash {count:016x}")?;
        }
        f.write_str(if self.is_on_nccl() { ", on NCCL)" } else { ")" })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_unlabelled(f)?;
        self.label().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pairs_counts_are_compared_in_full() {
        let call = Call::new(Operation::AllToAllV, Unit::of::<u8>(), 0);
        let counts = [0, 1, u32::MAX.into(), 1 << 32, (1 << 32) + 1];
        let calls: Vec<_> =
            counts.iter().flat_map(|&sent| counts.map(|received| call.with_pair_counts(sent, received))).collect();
        for (index, call) in calls.iter().enumerate() {
            assert!(!calls[..index].contains(call), "{call}");
        }
    }

    #[test]
    fn no_field_runs_into_another() {
        let call = Call::new(Operation::Reduce, DataType::F64.into(), 7).with_root(MAX_RANKS - 1);
        let call = call.with_operator(Operator::BuiltIn(Op::Max));
        assert_eq!(call.to_string(), "reduce(7 x f64, max, root 1023)");
        assert_eq!(call.on_nccl().to_string(), "reduce(7 x f64, max, root 1023, on NCCL)");
    }
}
