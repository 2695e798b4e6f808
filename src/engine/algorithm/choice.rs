//! Which algorithm a task takes. Ranks that made the same call choose ones that send the same messages.

use super::windows::total_len;
use super::zero_copy;
use crate::Op;
use crate::engine::plan::{PIPELINE_BYTES, Plan};
use crate::engine::schedule::{Holders, Route};
use crate::engine::topology::Topology;
use crate::operation::Operation::*;
use crate::operation::{Description, Extent, Pattern, Reduction, Task};

/// Up to this many bytes, two ranks' all-reduce is one message each way, and needs no loop.
const AT_ONCE: usize = 4 << 10;
/// Below this, one exchange through a link is quicker than the two meetings that working in peers' buffers takes.
const WORTH_MEETING: usize = 16 << 10;
/// Up to this many bytes over all peers, one round matters more than the bytes that it wastes.
const FLAT: usize = 32 << 10;
/// Up to this many bytes, the rounds and messages cost more than the copies do.
const SHORT: usize = 16 << 10;
/// Up to this many ranks, each may keep a link to every other.
const FEW_RANKS: usize = 16;
/// Past this many ranks on one host, a link to every other costs more than packing blocks into windows does.
const MANY_RANKS: usize = 64;
/// A message to every peer pays only if it is longer than this.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Pair(Pair),
    General(General),
}

/// The short cuts for two ranks in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pair {
    ReduceAtOnce,
    Reduce,
    Shift,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct General {
    /// What to do in the neighbours' buffers, if they turn out to be within reach.
    pub zero_copy: Option<zero_copy::Method>,
    pub algorithm: Algorithm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Direct(Direct),
    Scheduled(Route),
    Broadcast,
    Relay,
}

/// The algorithms in which everything goes straight to the rank that wants it, whatever the hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direct {
    Agreement,
    /// Everyone sends everything to everyone: one round, and the most bytes.
    Flat,
    /// Each rank reduces a share and hands it out.
    Shares,
    ReduceScatter,
    Scan,
    Movement,
}

#[inline(always)]
pub fn choose(circumstances: &Circumstances<'_>, task: &Task<'_>) -> Choice {
    let scales = matches!(task.reduction, Reduction::BuiltIn(Op::Avg) | Reduction::PreMulSum(_));
    let is_pair = circumstances.trades_slots && !scales;
    let is_built_in = matches!(task.reduction, Reduction::BuiltIn(_));
    if is_pair && task.operation == AllReduce && is_built_in && task.send.len() <= AT_ONCE {
        return Choice::Pair(Pair::ReduceAtOnce);
    }
    let is_long = task.send.len().max(task.recv.len()) >= WORTH_MEETING;
    let zero_copy = if is_long && circumstances.may_reach_neighbours { zero_copy_method(task) } else { None };
    if is_pair && zero_copy.is_none() {
        match task.operation {
            AllReduce | ReduceScatter => return Choice::Pair(Pair::Reduce),
            AllGather | AllToAll | Barrier if !task.call.is_on_nccl() => return Choice::Pair(Pair::Shift),
            _ => {}
        }
    }
    let plan = circumstances.plan;
    let ignores_hosts = task.world.ranks <= 2 || plan.is_local() && plan.is_small() || task.call.is_on_nccl();
    let by_hosts = if ignores_hosts { None } else { by_topology(plan, circumstances.topology, task) };
    Choice::General(General { zero_copy, algorithm: by_hosts.unwrap_or_else(|| Algorithm::Direct(direct(task))) })
}

/// It also serves a task whose elements are too long for a schedule's windows.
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

fn zero_copy_method(task: &Task<'_>) -> Option<zero_copy::Method> {
    let description = task.operation.describe();
    // Each rank's factor is known to it alone.
    let is_foldable =
        !matches!(task.reduction, Reduction::PreMulSum(_)) && task.call.unit().size <= zero_copy::block(task.world);
    let is_listed_in_pairs = description.send == Extent::Listed && description.recv == Extent::Listed;
    match description.pattern {
        Pattern::Replication => Some(zero_copy::Method::Push),
        _ if description.has_root() || is_listed_in_pairs => None,
        Pattern::Reduction if is_foldable => Some(zero_copy::Method::FoldAndPush),
        Pattern::ScatteredReduction if is_foldable => Some(zero_copy::Method::Fold),
        Pattern::Movement => Some(zero_copy::Method::Pull),
        _ => None,
    }
}

/// `None` where a direct algorithm is the best.
#[inline(never)]
fn by_topology(plan: &Plan, topology: &Topology, task: &Task<'_>) -> Option<Algorithm> {
    let ranks = task.world.ranks;
    // Every step and every chunk of an all-gather is one too, though its blocks are listed one by one.
    let gathers = [AllGather, AllGatherV, AllGatherBytes].into_iter().any(|operation| task.call.is(operation));
    let (description, hosts) = (
        if gathers && task.operation.describe().pattern == Pattern::Movement { AllGatherV } else { task.operation }
            .describe(),
        &topology.hosts,
    );
    let Some((input, output)) = holders(description, task.root) else {
        let is_even = (description.pattern, description.send) == (Pattern::Movement, Extent::Each);
        let block = task.blocks(task.world.rank).send.len();
        let is_short = block < WORTH_A_PACKET && 2 * hosts.fullest * ranks * block <= PIPELINE_BYTES;
        let is_mixed = (2..ranks).contains(&hosts.count) && !plan.is_small();
        return (is_even && is_short && is_mixed).then_some(Algorithm::Relay);
    };
    let has_two_orders = depends_on_order(task) && !topology.is_aligned;
    let route = Route { input, output, is_divided: false, keeps_order: has_two_orders && !plan.follows_hosts };
    let total = total_len(task, route);
    // The direct reductions know only the fixed order.
    let may_go_direct = !(has_two_orders && plan.follows_hosts);
    if total <= SHORT {
        // A few ranks on one host each run the caller's reducer, whatever their transport.
        let all_fold = task.needs_closing_round() && hosts.count == 1 && ranks <= 8;
        return if may_go_direct && (plan.is_small() || all_fold) { None } else { Some(Algorithm::Scheduled(route)) };
    }
    let divides = match (input, output) {
        (Holders::Root(_), Holders::All) if hosts.count > 1 || !plan.is_small() => return Some(Algorithm::Broadcast),
        // Each block crosses once as it is.
        (Holders::Root(_), _) | (Holders::Blocks, Holders::Root(_)) => false,
        (Holders::Blocks, _) if is_lopsided(topology, task, total) => return Some(Algorithm::Broadcast),
        (Holders::Blocks, _) if hosts.fullest == 1 => ranks > FEW_RANKS,
        _ if hosts.count > 1 => true,
        (Holders::Blocks, _) | (_, Holders::Blocks) => ranks > MANY_RANKS && total <= ranks * WORTH_A_LINK,
        _ => ranks > FEW_RANKS || ranks > 8 && total <= ranks * WORTH_A_LINK,
    };
    divides.then_some(Algorithm::Scheduled(Route { is_divided: true, ..route }))
}

/// Who has an operation's input and who wants its output, unless each pair of ranks has data of its own.
fn holders(description: Description, root: usize) -> Option<(Holders, Holders)> {
    let everyone = if description.recv.is_root_only() { Holders::Root(root) } else { Holders::All };
    match (description.pattern, description.send) {
        (Pattern::Reduction, _) => Some((Holders::All, everyone)),
        (Pattern::ScatteredReduction, _) => Some((Holders::All, Holders::Blocks)),
        (Pattern::Replication, _) => Some((Holders::Root(root), Holders::All)),
        (Pattern::Movement, Extent::One) => Some((Holders::Blocks, everyone)),
        (Pattern::Movement, Extent::RootEach) => Some((Holders::Root(root), Holders::Blocks)),
        _ => None,
    }
}

/// Whether some host has so much of an all-gather's `total` bytes that it should send them to one other, and not to all.
fn is_lopsided(topology: &Topology, task: &Task<'_>, total: usize) -> bool {
    let bytes_on = |members: &Vec<usize>| members.iter().map(|&rank| task.blocks(rank).recv.len()).sum::<usize>();
    let sent = topology.members.iter().map(bytes_on).max().unwrap_or(0).saturating_mul(topology.hosts.count - 1);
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
