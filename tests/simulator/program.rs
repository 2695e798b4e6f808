//! Correct programs of mixed calls. A step means something in a world of any size, so survivors can run it too.

use std::time::Duration;

use fastrand::Rng;

use crate::scenario::weighted;

/// The lengths in bytes at which the engine changes its method or its messages.
const THRESHOLDS: [usize; 15] = [
    0,
    4,
    32,
    512,
    1 << 10,
    4 << 10,
    8 << 10,
    16 << 10,
    32 << 10,
    64 << 10,
    128 << 10,
    256 << 10,
    512 << 10,
    1 << 20,
    3 << 20,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Barrier,
    AllReduce,
    /// An all-reduce with the caller's closure.
    Custom,
    Reduce,
    Scan,
    ExclusiveScan,
    Broadcast,
    AllGather,
    AllGatherV,
    ReduceScatter,
    ReduceScatterV,
    AllToAll,
    AllToAllV,
    Gather,
    Scatter,
    /// An all-gather of lengths that the receivers do not know.
    AllGatherBytes,
    /// One rank sends another some messages.
    Burst,
    /// Each rank sends to one and receives from another, in a group with a collective.
    Ring,
    /// The same with no group: one thread sends, one receives, and one makes a collective.
    Overlap,
    /// The same in requests, which start with the receives.
    Started,
}

const OPERATIONS: [(u32, Operation); 20] = [
    (3, Operation::Barrier),
    (6, Operation::AllReduce),
    (1, Operation::Custom),
    (2, Operation::Reduce),
    (1, Operation::Scan),
    (1, Operation::ExclusiveScan),
    (4, Operation::Broadcast),
    (2, Operation::AllGather),
    (1, Operation::AllGatherV),
    (2, Operation::ReduceScatter),
    (1, Operation::ReduceScatterV),
    (4, Operation::AllToAll),
    (1, Operation::AllToAllV),
    (3, Operation::Gather),
    (2, Operation::Scatter),
    (1, Operation::AllGatherBytes),
    (3, Operation::Burst),
    (2, Operation::Ring),
    (1, Operation::Overlap),
    (1, Operation::Started),
];

#[derive(Clone, Debug)]
pub struct Call {
    pub operation: Operation,
    /// The number of `u32`s in one rank's block.
    pub count: usize,
    pub is_in_place: bool,
    /// Whether the buffers come from `alloc_shared`.
    pub is_shared: bool,
    /// Whether it runs as a background request.
    pub is_request: bool,
    pub label: String,
    /// Taken modulo the world size, as is `other`.
    pub root: usize,
    /// The far end of a burst, or the distance round a ring.
    pub other: usize,
    pub messages: usize,
    /// Makes this call's data unlike any other's.
    pub key: u32,
    /// The data is zero wherever an index has any of these bits, so that it is packed between hosts.
    pub gaps: u32,
}

#[derive(Clone, Debug)]
pub enum Action {
    Call(Call),
    /// Adds a child, whose colour is the rank divided by `divisor`, or the remainder of that.
    Split {
        divisor: usize,
        by_remainder: bool,
    },
    /// Adds a child of the ranks whose bits are set, in falling order.
    Subgroup {
        members: u64,
    },
    /// Drops the communicator, unless it is the whole job's.
    Drop,
}

#[derive(Clone, Debug)]
pub struct Step {
    /// 0 for the whole job's communicator, and otherwise the number of the child, from 1. Ranks outside it sit out.
    pub communicator: usize,
    pub action: Action,
    /// A rank of the whole job that comes late, and by how much.
    pub late: Option<(usize, Duration)>,
}

pub fn generate(random: &mut Rng, ranks: usize) -> Vec<Step> {
    // Each program draws from a few kinds of step, and keeps to a few roots and labels. That makes the runs of one-sided
    // traffic, which leave a link in its oddest states.
    let mut operations: Vec<_> = (0..random.usize(2..6)).map(|_| weighted(random, &OPERATIONS)).collect();
    operations.push(weighted(random, &OPERATIONS[..2]));
    let most_bytes = weighted(random, &[(600, 32 << 10), (330, 256 << 10), (65, 6 << 20), (5, 40 << 20)]);
    let roots = [random.usize(..ranks), random.usize(..ranks)];
    let labels = if random.bool() { vec![String::new(), label(random, 'a'), label(random, 'b')] } else { Vec::new() };
    let has_children = random.u8(..3) == 0;
    let shares = random.u8(..8) == 0;

    let mut children = 0;
    let mut steps = Vec::new();
    for index in 0..random.usize(2..12) {
        let communicator = random.usize(..=children);
        let action = if has_children && children < 3 && (index == 0 || random.u8(..4) == 0) {
            children += 1;
            if random.bool() {
                Action::Split { divisor: random.usize(1..4), by_remainder: random.bool() }
            } else {
                Action::Subgroup { members: random.u64(..) | random.u64(..) }
            }
        } else if communicator > 0 && random.u8(..10) == 0 {
            Action::Drop
        } else {
            let operation = operations[random.usize(..operations.len())];
            Action::Call(Call {
                operation,
                count: count(random, operation, ranks, most_bytes),
                is_in_place: random.bool(),
                is_shared: shares && random.bool(),
                is_request: random.u8(..12) == 0,
                label: random.choice(&labels).cloned().unwrap_or_default(),
                root: roots[usize::from(random.u8(..4) == 0)],
                other: if random.bool() { roots[1] } else { random.usize(..ranks) },
                messages: random.usize(1..10),
                key: random.u32(..),
                gaps: weighted(random, &[(4, 0), (1, 0x4), (1, 0x7c), (1, 0x4000)]),
            })
        };
        let lateness = Duration::from_millis(weighted(random, &[(8, 3), (6, 30), (2, 700), (1, 2500)]));
        let late_rank = if random.bool() { roots[0] } else { random.usize(..ranks) };
        steps.push(Step { communicator, action, late: (random.u8(..3) == 0).then_some((late_rank, lateness)) });
    }
    steps
}

/// Up to 32 bytes travel in a message's own cache line, and more take a slot.
fn label(random: &mut Rng, letter: char) -> String {
    letter.to_string().repeat(weighted(random, &[(1, 8), (1, 32), (3, 33), (1, 300)]))
}

/// A count near a threshold, for one block or for all together, such that all ranks' buffers fit `most_bytes`.
fn count(random: &mut Rng, operation: Operation, ranks: usize, most_bytes: usize) -> usize {
    use Operation::*;
    let blocks = match operation {
        AllGather | AllGatherV | AllGatherBytes | ReduceScatter | ReduceScatterV | AllToAll | AllToAllV => {
            ranks * ranks
        }
        Burst | Ring | Overlap | Started => 4 * ranks,
        _ => ranks,
    };
    let fitting = THRESHOLDS.partition_point(|&bytes| bytes * blocks <= most_bytes);
    // The longest that fit are the likeliest, since only they fill a link.
    let threshold = THRESHOLDS[if random.bool() { fitting - 1 } else { random.usize(..fitting) }] / 4;
    let threshold = if random.u8(..4) == 0 { threshold / ranks } else { threshold };
    (threshold + random.usize(..3)).saturating_sub(1)
}
