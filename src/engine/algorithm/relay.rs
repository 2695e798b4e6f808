//! A short all-to-all, relayed by each host's lowest rank, so that two hosts swap one message and not one for each
//! pair of their ranks.

use super::greeting::greet;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::operation::Task;

pub async fn all_to_all<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>) -> Result<()> {
    let (call, rank, topology) = (task.call, task.world.rank, &exchange.schedules.topology);
    let (neighbours, block) = (&topology.members[topology.hosts.of(rank)], task.blocks(rank).send.len());
    // A row has a block for each rank, host by host. This rank's own row comes first.
    let (row, all) = (task.world.ranks * block, || topology.members.iter().flatten().enumerate());
    let table = neighbours.len() * row;
    let scratch = exchange.scratch.work.take(2 * table);
    let (rows, spare) = (scratch.part(0, table), scratch.part(table, table));
    all().for_each(|(at, &to)| rows.part(at * block, block).copy_from(task.blocks(to).send));

    greet(exchange, call, 0, None);
    if rank != neighbours[0] {
        exchange.start_send(neighbours[0], call, *rows.part(0, row), 0);
        exchange.step().await?;
        exchange.start_receive(neighbours[0], call, rows.part(0, row), 0);
        exchange.step().await?;
    } else {
        let others = || neighbours.iter().enumerate().skip(1);
        others().for_each(|(at, &peer)| exchange.start_receive(peer, call, rows.part(at * row, row), 0));
        exchange.step().await?;

        // What goes to a host, and what comes from it, has a run of blocks from each sender.
        let (mut first, own) = (0, neighbours.len());
        for members in &topology.members {
            let run = members.len() * block;
            for sender in 0..own {
                spare.part(own * first + sender * run, run).copy_from(*rows.part(sender * row + first, run));
            }
            first += run;
        }
        let mut start = 0;
        for members in &topology.members {
            let len = own * members.len() * block;
            let (outgoing, incoming) = (*spare.part(start, len), rows.part(start, len));
            if members[0] == rank {
                incoming.copy_from(outgoing);
            } else {
                exchange.start_send(members[0], call, outgoing, 0);
                exchange.start_receive(members[0], call, incoming, 0);
            }
            start += len;
        }
        exchange.step().await?;

        for (sender, receiver) in (0..task.world.ranks).flat_map(|sender| (0..own).map(move |to| (sender, to))) {
            let arrived = rows.part((sender * own + receiver) * block, block);
            spare.part(receiver * row + sender * block, block).copy_from(*arrived);
        }
        others().for_each(|(at, &peer)| exchange.start_send(peer, call, *spare.part(at * row, row), 0));
        exchange.step().await?;
        rows.part(0, row).copy_from(*spare.part(0, row));
    }
    all().for_each(|(at, &from)| task.blocks(from).recv.copy_from(*rows.part(at * block, block)));
    Ok(())
}
