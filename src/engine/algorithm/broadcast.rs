//! A long broadcast, passed on a piece at a time: from host to host, and down a binary tree within each.

use super::agreement::agree;
use super::neighbours::Neighbours;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::engine::plan::BroadcastShape;
use crate::engine::topology::Topology;
use crate::operation::Task;

/// Runs a broadcast, or an all-gather as a broadcast from each rank. If there are `neighbours`, they reach each other's
/// outputs, and copy pieces from there.
pub async fn run<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>, neighbours: Option<&Neighbours<'_>>) -> Result<()> {
    agree(exchange, task.call).await?;
    for root in (0..task.world.ranks).filter(|&root| !task.blocks(root).recv.is_empty()) {
        pass_on(exchange, task, root, neighbours).await?;
    }
    Ok(())
}

/// Broadcasts the block of `root`.
async fn pass_on<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    root: usize,
    neighbours: Option<&Neighbours<'_>>,
) -> Result<()> {
    let call = task.call;
    let rank = task.world.rank;
    let recv = task.blocks(root).recv;
    let BroadcastShape { piece, fan_out } = exchange.plan.broadcast(recv.len());
    let TreeEdges { parent, children } = edges(exchange.schedules.topology(), root, rank, fan_out);
    let mut source = if parent.is_none() { task.blocks(rank).send } else { *recv };
    if neighbours.is_some() {
        // The neighbours read the root's output, so that must be filled first.
        recv.copy_from(source);
        source = *recv;
    }
    // A neighbour gets an empty message, which says that it can copy the piece from its parent's output.
    let message_len = |peer| if neighbours.is_some_and(|neighbours| neighbours.contains(peer)) { 0 } else { piece };
    // Each step receives one piece and passes on the one before.
    for offset in (0..recv.len() + piece).step_by(piece) {
        let sender = if offset < recv.len() { parent } else { None };
        if let Some(sender) = sender {
            exchange.receive(sender, call, recv.part(offset, message_len(sender)));
        }
        if offset > 0 {
            for child in children.into_iter().flatten() {
                exchange.send(child, call, source.part(offset - piece, message_len(child)));
            }
        }
        exchange.step().await?;
        if let Some(sender) = sender
            && let Some(neighbours) = neighbours
            && neighbours.contains(sender)
        {
            let own = recv.part(offset, piece);
            let access = neighbours.enter()?;
            own.copy_from(*neighbours.output(&access, sender, &own.range_in(*task.recv))?);
        }
    }
    // This copies only on the root, since every other rank's source is its output.
    recv.copy_from(source);
    Ok(())
}

/// Where a member of a tree gets the data, and the at most `CHILDREN` members to which it passes the data on.
struct TreeEdges<const CHILDREN: usize> {
    parent: Option<usize>,
    children: [Option<usize>; CHILDREN],
}

/// The edges of `rank` in a broadcast from `root`, if each host passes the data to `fan_out` others.
///
/// The data enters a host at one rank: the root on its own host, and elsewhere the lowest. That rank serves the other
/// hosts first, and is the top of a binary tree within its own.
fn edges(topology: &Topology, root: usize, rank: usize, fan_out: usize) -> TreeEdges<4> {
    let Topology { hosts, members, .. } = topology;
    let entry_rank = |host: usize| if host == hosts.of(root) { root } else { members[host][0] };
    let host = hosts.of(rank);
    let neighbours = &members[host];
    let entry_index = neighbours.partition_point(|&other| other < entry_rank(host));
    let own_index = neighbours.partition_point(|&other| other < rank);

    let within_host = heap_edges(neighbours.len(), entry_index, own_index, 2);
    let [first_near, second_near] = within_host.children.map(|child| child.map(|index| neighbours[index]));
    if let Some(parent) = within_host.parent {
        return TreeEdges { parent: Some(neighbours[parent]), children: [first_near, second_near, None, None] };
    }
    let among_hosts = heap_edges(hosts.count, hosts.of(root), host, fan_out);
    let [first_far, second_far] = among_hosts.children.map(|child| child.map(entry_rank));
    TreeEdges { parent: among_hosts.parent.map(entry_rank), children: [first_far, second_far, first_near, second_near] }
}

/// The edges of `own` in a heap of the numbers below `count`, which starts at `root` and wraps round.
fn heap_edges(count: usize, root: usize, own: usize, fan_out: usize) -> TreeEdges<2> {
    debug_assert!(matches!(fan_out, 1 | 2));
    let position = (own + count - root) % count;
    let parent = if position == 0 { None } else { Some(((position - 1) / fan_out + root) % count) };
    let mut children = [None; 2];
    for (nth, child) in children.iter_mut().enumerate().take(fan_out) {
        let child_position = fan_out * position + nth + 1;
        if child_position < count {
            *child = Some((child_position + root) % count);
        }
    }
    TreeEdges { parent, children }
}
