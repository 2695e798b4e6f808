//! Which algorithm a task takes. Ranks that made the same call choose ones that send the same messages.

use super::stripes::total_len;
use super::zero_copy_work::{ZeroCopyMethod, longest_tile};
use crate::Op;
use crate::engine::plan::{PIPELINE_BYTES, Plan};
use crate::engine::schedule::{Holders, Route};
use crate::engine::topology::Topology;
use crate::operation::Operation::*;
use crate::operation::{Description, Extent, Pattern, Reduction, Task};

/// Up to this many bytes, two ranks' all-reduce is one message each way, and needs no loop.
const AT_ONCE: usize = 4 << 10;
/// Below this many bytes, one exchange through a link is quicker than the two meetings that working in peers'
/// buffers takes.
const WORTH_MEETING: usize = 16 << 10;
/// Up to this many bytes over all peers, one round matters more than the bytes that it wastes.
const FLAT: usize = 32 << 10;
/// Up to this many bytes, the rounds and messages cost more than the copies do.
const SHORT: usize = 16 << 10;
/// Up to this many ranks, each may keep a link to every other.
const FEW_RANKS: usize = 16;
/// Past this many ranks on one host, a link to every other costs more than packing blocks into stripes does.
const MANY_RANKS: usize = 64;
/// A message to every peer pays only if it is longer than this many bytes.
const WORTH_A_LINK: usize = 8 << 10;
/// An all-to-all's blocks share packets if each is shorter than this.
const WORTH_A_PACKET: usize = 1 << 10;

/// All that a choice depends on, besides the task.
pub struct Circumstances<'a> {
    pub plan: &'a Plan,
    pub topology: &'a Topology,
    /// Whether the rank may block, and has one peer, with which it shares memory.
    pub trades_slots: bool,
    /// Whether the ranks of this host may be able to reach each other's buffers.
    pub may_reach_neighbours: bool,
}

/// How a task is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Pair(PairAlgorithm),
    General(General),
}

/// The short cuts for two ranks in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PairAlgorithm {
    /// An all-reduce that is one short message each way.
    ReduceAtOnce,
    /// Any other all-reduce, or a reduce-scatter.
    Reduce,
    /// An all-gather, an all-to-all or a barrier.
    Shift,
}

/// The choice for a task that takes no short cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct General {
    /// What to do in the neighbours' buffers, if they turn out to be within reach.
    pub zero_copy: Option<ZeroCopyMethod>,
    /// What to do through links.
    pub algorithm: Algorithm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Direct(Direct),
    /// Stripes go up a tree and down again, in a pipeline.
    Scheduled(Route),
    /// Long data is passed on from rank to rank, a piece at a time.
    Broadcast,
    /// A short all-to-all goes through one rank of each host.
    Relay,
}

/// The algorithms in which everything goes straight to the rank that wants it, whatever the hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direct {
    /// The ranks only find out that they made the same call.
    Agreement,
    /// Everyone sends everything to everyone: one round, and the most bytes.
    Flat,
    /// Each rank reduces a share and hands it out.
    Shares,
    /// Each rank reduces its own block.
    ReduceScatter,
    /// Partners swap totals, in log n rounds.
    Scan,
    /// Each block is sent as it is.
    Movement,
}

/// Picks how to run `task`. The shortest calls are tested for first, since they feel the cost of choosing.
#[inline(always)]
pub fn choose(circumstances: &Circumstances<'_>, task: &Task<'_>) -> Choice {
    let scales = matches!(task.reduction, Reduction::BuiltIn(Op::Avg) | Reduction::PreMulSum(_));
    let is_pair = circumstances.trades_slots && !scales;
    let is_built_in = matches!(task.reduction, Reduction::BuiltIn(_));
    if is_pair && task.operation == AllReduce && is_built_in && task.send.len() <= AT_ONCE {
        return Choice::Pair(PairAlgorithm::ReduceAtOnce);
    }
    let is_long = task.send.len().max(task.recv.len()) >= WORTH_MEETING;
    let zero_copy = if is_long && circumstances.may_reach_neighbours { zero_copy_method(task) } else { None };
    if is_pair && zero_copy.is_none() {
        match task.operation {
            AllReduce | ReduceScatter => return Choice::Pair(PairAlgorithm::Reduce),
            AllGather | AllToAll | Barrier if !task.call.is_on_nccl() => return Choice::Pair(PairAlgorithm::Shift),
            _ => {}
        }
    }
    let plan = circumstances.plan;
    let ignores_hosts = task.world.ranks <= 2 || (plan.is_local() && plan.is_small()) || task.call.is_on_nccl();
    let by_hosts = if ignores_hosts { None } else { by_topology(plan, circumstances.topology, task) };
    Choice::General(General { zero_copy, algorithm: by_hosts.unwrap_or_else(|| Algorithm::Direct(direct(task))) })
}

/// The direct algorithm for `task`. There is always one, so it also serves when elements are too long for a stripe.
#[inline]
pub fn direct(task: &Task<'_>) -> Direct {
    let peers = task.world.ranks - 1;
    match task.operation.describe().pattern {
        Pattern::Agreement => Direct::Agreement,
        Pattern::Reduction if peers <= 1 || task.send.len() <= FLAT / peers => Direct::Flat,
        Pattern::Reduction => Direct::Shares,
        Pattern::ScatteredReduction => Direct::ReduceScatter,
        Pattern::Prefix => Direct::Scan,
        Pattern::Replication | Pattern::Movement | Pattern::PointToPoint => Direct::Movement,
    }
}

/// How `task` could be done in the neighbours' buffers, if at all.
fn zero_copy_method(task: &Task<'_>) -> Option<ZeroCopyMethod> {
    let description = task.operation.describe();
    // Each rank's factor is known to it alone.
    let is_foldable =
        !matches!(task.reduction, Reduction::PreMulSum(_)) && task.call.unit().size <= longest_tile(task.world);
    // A rank does not know where its block lies in a peer's input if each pair has lengths of its own.
    let is_listed_in_pairs = description.send == Extent::Listed && description.recv == Extent::Listed;
    match description.pattern {
        Pattern::Replication => Some(ZeroCopyMethod::Push),
        _ if description.has_root() || is_listed_in_pairs => None,
        Pattern::Reduction if is_foldable => Some(ZeroCopyMethod::FoldAndPush),
        Pattern::ScatteredReduction if is_foldable => Some(ZeroCopyMethod::Fold),
        Pattern::Movement => Some(ZeroCopyMethod::Pull),
        _ => None,
    }
}

/// The algorithm that suits where the ranks are, or `None` where a direct algorithm is the best.
#[inline(never)]
fn by_topology(plan: &Plan, topology: &Topology, task: &Task<'_>) -> Option<Algorithm> {
    let description = shape_of(task);
    let Some(mut route) = plain_route(description, task.root) else {
        return if is_worth_relaying(plan, task, description) { Some(Algorithm::Relay) } else { None };
    };
    let has_two_orders = depends_on_order(task) && !topology.is_aligned;
    route.keeps_order = has_two_orders && !plan.follows_hosts;
    let total = total_len(task, route);
    if total > SHORT {
        return for_long_data(plan, topology, task, route, total);
    }
    // The direct reductions know only the fixed order.
    let needs_order_by_hosts = has_two_orders && plan.follows_hosts;
    // A few ranks on one host each run the caller's reducer, whatever their transport.
    let all_run_reducer = task.needs_closing_round() && topology.hosts.count == 1 && task.world.ranks <= 8;
    if !needs_order_by_hosts && (plan.is_small() || all_run_reducer) { None } else { Some(Algorithm::Scheduled(route)) }
}

/// The part of [`by_topology`] for a task whose `total` bytes are too many to go whole through the leaders.
fn for_long_data(plan: &Plan, topology: &Topology, task: &Task<'_>, route: Route, total: usize) -> Option<Algorithm> {
    let hosts = &topology.hosts;
    let ranks = task.world.ranks;
    let has_short_messages = total <= ranks * WORTH_A_LINK;
    let divides = match (route.input, route.output) {
        // A broadcast.
        (Holders::Root(_), Holders::All) if hosts.count > 1 || !plan.is_small() => return Some(Algorithm::Broadcast),
        // In a scatter or a gather, each block crosses once as it is.
        (Holders::Root(_), _) | (Holders::Blocks, Holders::Root(_)) => false,
        // An all-gather, with most of the data on one host or with one rank on each.
        (Holders::Blocks, _) if is_lopsided(topology, task, total) => return Some(Algorithm::Broadcast),
        (Holders::Blocks, _) if hosts.fullest == 1 => ranks > FEW_RANKS,
        // Otherwise a schedule sends the least between hosts.
        _ if hosts.count > 1 => true,
        // On one host a schedule only saves links and messages. This is an all-gather or a reduce-scatter.
        (Holders::Blocks, _) | (_, Holders::Blocks) => ranks > MANY_RANKS && has_short_messages,
        // An all-reduce or a reduce on one host.
        _ => ranks > FEW_RANKS || (ranks > 8 && has_short_messages),
    };
    if divides { Some(Algorithm::Scheduled(Route { is_divided: true, ..route })) } else { None }
}

/// The description that says how the task's data moves.
fn shape_of(task: &Task<'_>) -> Description {
    let description = task.operation.describe();
    // Every step and every chunk of an all-gather is an all-gather too, though its blocks are listed one by one.
    let gathers = [AllGather, AllGatherV, AllGatherBytes].into_iter().any(|operation| task.call.is(operation));
    if gathers && description.pattern == Pattern::Movement { AllGatherV.describe() } else { description }
}

/// The route on which an operation's data stays whole and follows the tree by hosts. There is none for an operation in
/// which each pair of ranks has data of its own, or for a scan or a barrier.
fn plain_route(description: Description, root: usize) -> Option<Route> {
    let input = match (description.pattern, description.send) {
        (Pattern::Reduction | Pattern::ScatteredReduction, _) => Holders::All,
        (Pattern::Replication, _) | (Pattern::Movement, Extent::RootEach) => Holders::Root(root),
        (Pattern::Movement, Extent::One) => Holders::Blocks,
        _ => return None,
    };
    let output = if description.send.is_per_rank() {
        Holders::Blocks
    } else if description.recv.is_root_only() {
        Holders::Root(root)
    } else {
        Holders::All
    };
    Some(Route { input, output, is_divided: false, keeps_order: false })
}

/// Whether `task` is an all-to-all of equal, short blocks, on several hosts of which some have several ranks.
fn is_worth_relaying(plan: &Plan, task: &Task<'_>, description: Description) -> bool {
    let ranks = task.world.ranks;
    let is_even = description.pattern == Pattern::Movement && description.send == Extent::Each;
    let block = task.blocks(task.world.rank).send.len();
    // A host's leader holds two copies of all that its host sends.
    let is_short = block < WORTH_A_PACKET && 2 * plan.hosts.fullest * ranks * block <= PIPELINE_BYTES;
    let is_mixed = (2..ranks).contains(&plan.hosts.count) && !plan.is_small();
    is_even && is_short && is_mixed
}

/// Whether some host has so much of an all-gather's `total` bytes that it should send them to one other host,
/// and not to all.
fn is_lopsided(topology: &Topology, task: &Task<'_>, total: usize) -> bool {
    let mut most_on_a_host: usize = 0;
    for members in &topology.members {
        most_on_a_host = most_on_a_host.max(members.iter().map(|&rank| task.blocks(rank).recv.len()).sum());
    }
    // Passed on from host to host, the data would cost each host `total` bytes, and a round for each rank's block.
    let sent = most_on_a_host.saturating_mul(topology.hosts.count - 1);
    sent > total + task.world.ranks * WORTH_A_LINK
}

/// Whether the way in which operands are grouped can change the result.
fn depends_on_order(task: &Task<'_>) -> bool {
    match task.reduction {
        Reduction::None | Reduction::BuiltIn(Op::Min | Op::Max) => false,
        Reduction::BuiltIn(_) | Reduction::PreMulSum(_) => {
            task.call.unit().data_type.is_some_and(|each| each.is_float())
        }
        Reduction::Closure(_) | Reduction::Kernel(_) => true,
    }
}
