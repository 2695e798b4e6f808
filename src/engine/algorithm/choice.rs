//! Which algorithm a task takes. Ranks that made the same call choose alike.

use super::windows::total_len;
use crate::Op;
use crate::engine::endpoint::Exchange;
use crate::engine::plan::PIPELINE_BYTES;
use crate::engine::schedule::{Holders, Route};
use crate::engine::topology::Topology;
use crate::operation::Operation::{AllGather, AllGatherBytes, AllGatherV};
use crate::operation::{Description, Extent, Pattern, Reduction, Task};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// Everything goes straight to the rank that wants it.
    Direct,
    Scheduled(Route),
    Broadcast,
    Relay,
}

#[inline]
pub fn choose(exchange: &Exchange<'_>, task: &Task<'_>) -> Choice {
    let plan = exchange.plan;
    let is_plain = task.world.ranks <= 2 || plan.is_local() && plan.is_small() || task.call.is_on_nccl();
    if is_plain { Choice::Direct } else { by_topology(exchange, task) }
}

fn by_topology(exchange: &Exchange<'_>, task: &Task<'_>) -> Choice {
    let (plan, topology, ranks) = (exchange.plan, &exchange.schedules.topology, task.world.ranks);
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
        return if is_even && is_short && is_mixed { Choice::Relay } else { Choice::Direct };
    };
    let has_two_orders = depends_on_order(task) && !topology.is_aligned;
    let route = Route { input, output, is_divided: false, keeps_order: has_two_orders && !plan.follows_hosts };
    let total = total_len(task, route);
    // The direct reductions know only the fixed order.
    let may_go_direct = !(has_two_orders && plan.follows_hosts);
    if total <= SHORT {
        // A few ranks on one host each run the caller's reducer, whatever their transport.
        let all_fold = task.needs_closing_round() && hosts.count == 1 && ranks <= 8;
        return if may_go_direct && (plan.is_small() || all_fold) { Choice::Direct } else { Choice::Scheduled(route) };
    }
    let divides = match (input, output) {
        (Holders::Root(_), Holders::All) if hosts.count > 1 || !plan.is_small() => return Choice::Broadcast,
        // Each block crosses once as it is.
        (Holders::Root(_), _) | (Holders::Blocks, Holders::Root(_)) => false,
        (Holders::Blocks, _) if is_lopsided(topology, task, total) => return Choice::Broadcast,
        (Holders::Blocks, _) if hosts.fullest == 1 => ranks > FEW_RANKS,
        _ if hosts.count > 1 => true,
        (Holders::Blocks, _) | (_, Holders::Blocks) => ranks > MANY_RANKS && total <= ranks * WORTH_A_LINK,
        _ => ranks > FEW_RANKS || ranks > 8 && total <= ranks * WORTH_A_LINK,
    };
    if divides { Choice::Scheduled(Route { is_divided: true, ..route }) } else { Choice::Direct }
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
