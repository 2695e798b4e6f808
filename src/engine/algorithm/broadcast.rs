//! A long broadcast, passed on a piece at a time: from host to host, and down a binary tree within each.

use super::agreement::agree;
use super::neighbours::Neighbours;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::engine::topology::Topology;
use crate::operation::Task;

/// Runs a broadcast, or an all-gather as a broadcast from each rank. `neighbours` reach each other's outputs.
pub async fn run<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>, neighbours: Option<&Neighbours<'_>>) -> Result<()> {
    agree(exchange, task.call).await?;
    for root in (0..task.world.ranks).filter(|&root| !task.blocks(root).recv.is_empty()) {
        pass_on(exchange, task, root, neighbours).await?;
    }
    Ok(())
}

async fn pass_on<'a>(
    exchange: &mut Exchange<'a>,
    task: &Task<'a>,
    root: usize,
    neighbours: Option<&Neighbours<'_>>,
) -> Result<()> {
    let (call, rank, recv) = (task.call, task.world.rank, task.blocks(root).recv);
    let (len, (piece, fan_out)) = (recv.len(), exchange.plan.broadcast(recv.len()));
    let (parent, children) = relatives(&exchange.schedules.topology, root, rank, fan_out);
    let mut source = if parent.is_none() { task.blocks(rank).send } else { *recv };
    if neighbours.is_some() {
        recv.copy_from(std::mem::replace(&mut source, *recv));
    }
    // A neighbour is only told that a piece is there, and takes it from its parent's output.
    let near = |peer| neighbours.filter(|neighbours| neighbours.contains(peer));
    let sent = |peer| if near(peer).is_some() { 0 } else { piece };
    // Each step receives one piece and passes on the one before.
    for offset in (0..len + piece).step_by(piece) {
        let parent = parent.filter(|_| offset < len);
        if let Some(parent) = parent {
            exchange.receive(parent, call, recv.part(offset, sent(parent)));
        }
        for child in children.into_iter().flatten().filter(|_| offset > 0) {
            exchange.send(child, call, source.part(offset - piece, sent(child)));
        }
        exchange.step().await?;
        if let Some((parent, neighbours)) = parent.and_then(|parent| Some((parent, near(parent)?))) {
            let own = recv.part(offset, piece);
            own.copy_from(*neighbours.output(&neighbours.enter()?, parent, &own.range_in(*task.recv))?);
        }
    }
    recv.copy_from(source);
    Ok(())
}

/// The parent and the children of `rank`, if each host passes the data to `fan_out` others, which is 1 or 2.
fn relatives(topology: &Topology, root: usize, rank: usize, fan_out: usize) -> (Option<usize>, [Option<usize>; 4]) {
    let Topology { hosts, members, .. } = topology;
    let entry = |host: usize| if host == hosts.of(root) { root } else { members[host][0] };
    let (host, neighbours) = (hosts.of(rank), &members[hosts.of(rank)]);
    let index = |rank| neighbours.partition_point(|&other| other < rank);
    let (parent, children) = in_heap(neighbours.len(), index(entry(host)), index(rank), 2);
    let [first, second] = children.map(|child| Some(neighbours[child?]));
    if let Some(parent) = parent {
        return (Some(neighbours[parent]), [first, second, None, None]);
    }
    let (parent, children) = in_heap(hosts.count, hosts.of(root), host, fan_out);
    (parent.map(entry), [children[0].map(entry), children[1].map(entry), first, second])
}

/// The parent and the children of `own`, in a heap of the numbers below `count` that starts at `root` and wraps round.
fn in_heap(count: usize, root: usize, own: usize, fan_out: usize) -> (Option<usize>, [Option<usize>; 2]) {
    let (place, at) = ((own + count - root) % count, |place: usize| (place + root) % count);
    let child = |nth: usize| Some(fan_out * place + nth).filter(|&child| nth <= fan_out && child < count).map(at);
    (place.checked_sub(1).map(|before| at(before / fan_out)), [child(1), child(2)])
}
