//! What one rank sends, receives and folds to take one stripe of a collective up a [`Tree`] and down again.
//!
//! A *stripe* is the part of a collective's data that goes through the pipeline at once. On the way up, each node
//! combines what its children have. On the way down, each child gets what it wants of the result. Each level, in each
//! direction, is one [`Phase`]. Short data stays whole, with each node's leader ([`whole`]). Long data is divided among
//! each node's ranks ([`divided`]). A schedule holds fractions of a stripe and no lengths, so it serves every call that
//! takes the same [`Route`]. `algorithm/pipeline.rs` runs it.
//!
//! A [`Node`] is a set of ranks: a single rank at level 0, and all the ranks at the root. An [`Interval`] is a fraction
//! of a stripe, and a [`Share`] pairs an interval with a rank. A world has two trees. The *fixed tree* pairs ranks by
//! their numbers alone, so a sum along it has the same bits wherever the ranks run. The *tree by hosts* pairs each
//! host's ranks first, so less data crosses hosts.
//!
//! # An example
//!
//! Take a long all-reduce on two hosts of two ranks, and call the quarters of a stripe `a`, `b`, `c` and `d`.
//! Each node of the tree divides the stripe among its ranks:
//!
//! ```text
//! level 2                  0:a  2:b  1:c  3:d                  crosses hosts
//!                        /                    \
//! level 1          0:ab  1:cd              2:ab  3:cd          within each host
//!                  /        \              /        \
//! level 0      0:abcd      1:abcd      2:abcd      3:abcd      the ranks' inputs
//! ```
//!
//! Going up, a rank sends away all but its share in the parent, and folds what it receives for that share. Going down,
//! the same messages travel the other way, and carry the result. `cd>1` means that `c` and `d` are sent to rank 1:
//!
//! ```text
//! phase      level  ticks   rank 0  rank 1  rank 2  rank 3   rank 0 then holds
//! 0, up        1      0      cd>1    ab>0    cd>3    ab>2    ab, summed over its host
//! 1, up        2     1-2      b>2     d>3     a>0     c>1    a of the result
//! 2, down      2     3-4      a>2     c>3     b>0     d>1    ab of the result
//! 3, down      1      5      ab>1    cd>0    ab>3    cd>2    the whole result
//! ```
//!
//! A *tick* is one step of the pipeline: a rank starts transfers, waits for those that are due, and folds. A phase that
//! crosses hosts has two ticks, so that the network has work while the ranks fold. A new stripe enters in every tick,
//! so the phases work on different stripes at once. These are the phases of three stripes:
//!
//! ```text
//! tick        0  1  2  3  4  5  6  7
//! stripe 0    0  1  1  2  2  3
//! stripe 1       0  1  1  2  2  3
//! stripe 2          0  1  1  2  2  3
//! ```
//!
//! Between phases the data waits in [areas](Area). Rank 0 has nine: one for its input, one for what each of the four
//! phases gives, and one for each of the two operands of phases 0 and 1. The sum of `ab` over its host is made in
//! tick 0 and read until tick 2. Three stripes therefore use that area at once, and it has three entries.

mod builder;
mod cache;
mod divided;
#[cfg(test)]
mod tests;
mod whole;

use self::builder::ScheduleBuilder;
pub use self::cache::Schedules;
use super::topology::Topology;
use super::tree::{Interval, Node, Share, Tree};
use crate::operation::Side;

/// Which ranks have a collective's input, or want its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holders {
    /// Every rank has or wants the whole buffer. Inputs of this kind are folded.
    All,
    /// Every rank has or wants its own block.
    Blocks,
    /// This rank alone has or wants the whole buffer.
    Root(usize),
}

impl Holders {
    /// The interval that the ranks of `node` have or want between them, when the data stays whole.
    fn interval_of(self, tree: &Tree, node: &Node) -> Interval {
        match self {
            Self::Blocks => tree.blocks_of(node),
            Self::Root(root) if !tree.contains(node, root) => Interval::EMPTY,
            Self::Root(_) | Self::All => Interval::WHOLE,
        }
    }
}

/// All that a schedule depends on, besides the topology and the rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub input: Holders,
    pub output: Holders,
    /// Whether a node's ranks divide the data among them. An input that the root alone has is never divided.
    pub is_divided: bool,
    /// Whether the way up follows the fixed tree rather than the tree by hosts, so that the result's bits do not depend
    /// on the ranks' hosts. The way down folds nothing, so it always follows the tree by hosts.
    pub keeps_order: bool,
}

impl Route {
    /// A barrier is an all-reduce of no data.
    pub const BARRIER: Self = Self { input: Holders::All, output: Holders::All, is_divided: false, keeps_order: false };

    /// Whether the input or the output consists of a block for each rank.
    pub fn has_blocks(self) -> bool {
        self.input == Holders::Blocks || self.output == Holders::Blocks
    }
}

/// A run of ticks, both ends included, counted from the tick in which a stripe enters the pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticks {
    pub first: usize,
    pub last: usize,
}

impl Ticks {
    fn only(tick: usize) -> Self {
        Self { first: tick, last: tick }
    }

    /// How many ticks follow the first.
    pub fn lag(self) -> usize {
        self.last - self.first
    }
}

/// The scratch memory that some areas take, in terms that hold for any length of stripe.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// The sum of the [widths](Interval::width) of the areas' entries.
    pub width: usize,
    /// The number of entries. Each takes some padding besides its width, because its ends are rounded and its start is
    /// aligned once the stripe's length is known.
    pub entries: usize,
}

/// Scratch memory for one interval of a stripe. It is a ring with an entry for each stripe that uses it at once.
#[derive(Clone, Copy, Debug)]
pub struct Area {
    pub interval: Interval,
    /// Whether the area holds the collective's result, so that the caller's output can serve in its place.
    pub is_result: bool,
    /// The ticks during which a stripe keeps its entry.
    pub ticks: Ticks,
    /// The footprint of the areas before this one, which says where this one starts.
    pub preceding: Footprint,
}

impl Area {
    /// One stripe enters in each tick, so an area needs an entry for each tick that a stripe stays.
    pub fn entries(&self) -> usize {
        self.ticks.lag() + 1
    }
}

/// One of the inputs of a phase's fold. A phase that only collects data has a single operand.
#[derive(Debug)]
pub struct Operand {
    /// The depth of the operand's subtree in the binary tree that the levels are cut from. A node can have more than
    /// two children, and their depths say in which pairs the fold combines them.
    pub depth: u32,
    /// The rank from which each part of the operand comes. That may be this rank.
    pub parts: Vec<Share>,
    /// The index of the area in which the parts are put together.
    pub area: usize,
    /// Whether the fold may read the operand in the link's own memory, with no copy to the area. A message that stays
    /// in a link blocks the messages behind it. So the operand must come whole, in a phase of one tick, from a peer
    /// whose link has nothing to deliver after it in that tick.
    pub may_stay_in_link: bool,
}

/// This rank's part in one level of a tree, on the way up or down.
#[derive(Debug)]
pub struct Phase {
    /// The transfers start in the first tick and have ended by the last, in which any fold follows them.
    pub ticks: Ticks,
    /// The index of the area that has what this rank held before the phase. The sends read from it.
    pub source: usize,
    /// The interval that goes to each peer.
    pub sends: Vec<Share>,
    /// What this rank takes in. There are no operands if the rank only sends in this phase.
    pub operands: Vec<Operand>,
    /// The index of the area for what the operands give. With no operands, it is the same as `source`.
    pub target: usize,
    /// Set if the phase stays within a host, and needs no link when the host's ranks can reach each other's buffers.
    /// With [`Side::Send`], it is the first phase and can read its operands in those ranks' inputs. With
    /// [`Side::Recv`], it is the last phase and can write the result to their outputs.
    pub shortcut: Option<Side>,
}

impl Phase {
    /// Whether the phase combines operands, rather than only moving data.
    pub fn folds(&self) -> bool {
        self.operands.len() > 1
    }

    pub fn sends_to(&self, peer: usize) -> bool {
        self.sends.iter().any(|share| share.rank == peer)
    }

    pub fn receives_from(&self, peer: usize) -> bool {
        self.operands.iter().flat_map(|operand| &operand.parts).any(|part| part.rank == peer)
    }
}

/// One rank's phases for one route, and the areas that they use.
#[derive(Debug)]
pub struct Schedule {
    /// The phases in which this rank has something to do, in order.
    pub phases: Vec<Phase>,
    pub areas: Vec<Area>,
    /// The index of the area from which this rank takes its output.
    pub output_area: usize,
    /// The interval of the result that this rank wants.
    pub output_interval: Interval,
    /// Where each rank's block lies in a stripe, from the stripe's start. Empty unless the route has blocks.
    pub blocks: Vec<Share>,
    /// How many ticks a stripe takes to pass through. It is the same on every rank.
    pub ticks: usize,
    /// An upper bound on the footprint of any rank's areas. It is the same on every rank, so that all of them work
    /// out the same length of stripe.
    pub capacity: Footprint,
    /// Whether the schedule's first messages are those of the barrier, in the same order. Ranks whose calls differ find
    /// out on the barrier's edges, so any other schedule has to add empty messages on those edges
    /// (`algorithm/greeting.rs`).
    pub opens_as_barrier: bool,
}

impl Schedule {
    /// The index of the area that holds this rank's input.
    pub const INPUT_AREA: usize = 0;

    pub fn new(topology: &Topology, route: Route, rank: usize) -> Self {
        let mut builder = ScheduleBuilder::new(topology, route, rank);
        if route.is_divided {
            divided::add_phases(&mut builder);
        } else {
            whole::add_phases(&mut builder);
        }
        builder.finish()
    }
}
