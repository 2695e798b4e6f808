//! Refuses arrays that operations would use at the same time. Rust's borrows rule that out, and Python's views do not.

use std::ops::Range;

use nccl_stub::Backend;
use pyo3::prelude::*;

use crate::error::refusal;
use crate::operation::Operation;

/// One operation's use of an array.
struct Use {
    addresses: Range<usize>,
    /// The operation's place in its list.
    index: usize,
    writes: bool,
}

impl Use {
    /// Whether this use overlaps one that starts no earlier.
    fn reaches(&self, later: &Self) -> bool {
        debug_assert!(self.addresses.start <= later.addresses.start);
        self.addresses.end > later.addresses.start
    }
}

/// The places of two of `operations`, the lower first, if one writes memory that the other uses.
pub fn find_conflict<'a>(operations: impl Iterator<Item = (usize, &'a Operation)>) -> Option<[usize; 2]> {
    let mut uses = Vec::new();
    for (index, operation) in operations {
        uses.push(Use { addresses: operation.source().addresses(), index, writes: false });
        uses.push(Use { addresses: operation.target().addresses(), index, writes: true });
    }
    uses.retain(|each| !each.addresses.is_empty());
    uses.sort_unstable_by_key(|each| each.addresses.start);
    // A sweep in order of address. The lists hold the earlier uses that may reach past the start of the next.
    let mut open_reads: Vec<&Use> = Vec::new();
    let mut open_writes: Vec<&Use> = Vec::new();
    for next in &uses {
        open_writes.retain(|earlier| earlier.reaches(next));
        if next.writes {
            open_reads.retain(|earlier| earlier.reaches(next));
        }
        let reads: &[&Use] = if next.writes { &open_reads } else { &[] };
        if let Some(other) = open_writes.iter().chain(reads).find(|other| other.index != next.index) {
            return Some([next.index.min(other.index), next.index.max(other.index)]);
        }
        if next.writes { open_writes.push(next) } else { open_reads.push(next) }
    }
    None
}

/// Refuses a group in which operations that run at the same time share memory. A group's sends and receives run at
/// once, and NCCL may run its collectives at the same time too.
pub fn check_group(py: Python<'_>, operations: &[Py<Operation>], backend: Backend) -> PyResult<()> {
    let runs_at_once =
        |operation: &Operation| operation.is_transfer() || backend == Backend::Nccl && operation.is_on_device();
    let at_once = operations.iter().map(Py::get).enumerate().filter(|(_, operation)| runs_at_once(operation));
    let Some([first, second]) = find_conflict(at_once) else { return Ok(()) };
    let name = |index: usize| format!("{} (call {} of the group)", operations[index].get().name(), index + 1);
    let advice = "they run at the same time, so receive into an array of its own";
    Err(refusal(py, format_args!("group: the arrays of {} and {} overlap: {advice}", name(first), name(second))))
}
