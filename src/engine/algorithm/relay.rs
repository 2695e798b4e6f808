//! A short all-to-all, relayed by each host's lowest rank, so that two hosts swap one message and not one for each
//! pair of their ranks.
//!
//! A *row* is all that one rank sends, or all that it receives: a block for each rank, host by host. Every rank sends
//! its row to its host's leader. The leaders swap what their hosts have for each other, and send each rank the row
//! that it receives.

use super::greeting::greet;
use crate::Result;
use crate::engine::endpoint::Exchange;
use crate::memory::SpanMut;
use crate::operation::Task;

pub async fn all_to_all<'a>(exchange: &mut Exchange<'a>, task: &Task<'a>) -> Result<()> {
    let relay = Relay::new(exchange, task);
    let own_row = relay.row(relay.rows, 0);
    for (index, &receiver) in relay.members.iter().flatten().enumerate() {
        own_row.part(index * relay.block_len, relay.block_len).copy_from(task.blocks(receiver).send);
    }

    greet(exchange, task.call, 0, None);
    let leader = relay.neighbours[0];
    if task.world.rank == leader {
        relay.collect_rows(exchange).await?;
        relay.swap_with_other_hosts(exchange).await?;
        relay.hand_out_rows(exchange).await?;
    } else {
        exchange.start_send(leader, task.call, *own_row, 0);
        exchange.step().await?;
        exchange.start_receive(leader, task.call, own_row, 0);
        exchange.step().await?;
    }

    for (index, &sender) in relay.members.iter().flatten().enumerate() {
        task.blocks(sender).recv.copy_from(*own_row.part(index * relay.block_len, relay.block_len));
    }
    Ok(())
}

/// The sizes and the scratch memory of one relayed all-to-all.
struct Relay<'a, 't> {
    task: &'t Task<'a>,
    /// The ranks on each host.
    members: &'a [Vec<usize>],
    /// The ranks on this host. The first is the leader.
    neighbours: &'a [usize],
    block_len: usize,
    row_len: usize,
    /// Space for a row for each neighbour, in which data arrives. This rank's own row comes first.
    rows: SpanMut<'a>,
    /// As much space again, in which the leader reorders blocks before it sends them.
    outgoing: SpanMut<'a>,
}

impl<'a, 't> Relay<'a, 't> {
    fn new(exchange: &Exchange<'a>, task: &'t Task<'a>) -> Self {
        let topology = exchange.schedules.topology();
        let neighbours = topology.neighbours(task.world.rank);
        let block_len = task.blocks(task.world.rank).send.len();
        let row_len = task.world.ranks * block_len;
        let rows_len = neighbours.len() * row_len;
        let scratch = exchange.scratch.work.take(2 * rows_len);
        let rows = scratch.part(0, rows_len);
        let outgoing = scratch.part(rows_len, rows_len);
        Self { task, members: &topology.members, neighbours, block_len, row_len, rows, outgoing }
    }

    /// The row that the neighbour with this `index` has in `buffer`.
    fn row(&self, buffer: SpanMut<'a>, index: usize) -> SpanMut<'a> {
        buffer.part(index * self.row_len, self.row_len)
    }

    /// Receives the row that each other rank of this host sends.
    async fn collect_rows(&self, exchange: &mut Exchange<'a>) -> Result<()> {
        for (index, &peer) in self.neighbours.iter().enumerate().skip(1) {
            exchange.start_receive(peer, self.task.call, self.row(self.rows, index), 0);
        }
        exchange.step().await
    }

    /// Swaps one message with each other host's leader. A message has, for each sender, a block for each receiver.
    /// Afterwards `rows` has that form too, for all the world's senders and this host's receivers.
    async fn swap_with_other_hosts(&self, exchange: &mut Exchange<'a>) -> Result<()> {
        let senders = self.neighbours.len();
        let mut start_in_row = 0;
        for receivers in self.members {
            let len = receivers.len() * self.block_len;
            for sender in 0..senders {
                let blocks = self.row(self.rows, sender).part(start_in_row, len);
                self.outgoing.part(senders * start_in_row + sender * len, len).copy_from(*blocks);
            }
            start_in_row += len;
        }

        let mut start = 0;
        for ranks in self.members {
            let len = senders * ranks.len() * self.block_len;
            let outgoing = *self.outgoing.part(start, len);
            let incoming = self.rows.part(start, len);
            let leader = ranks[0];
            if leader == self.task.world.rank {
                incoming.copy_from(outgoing);
            } else {
                exchange.start_send(leader, self.task.call, outgoing, 0);
                exchange.start_receive(leader, self.task.call, incoming, 0);
            }
            start += len;
        }
        debug_assert_eq!(start, self.rows.len());
        exchange.step().await
    }

    /// Sorts what has arrived into a row for each rank of this host, and sends each its row.
    async fn hand_out_rows(&self, exchange: &mut Exchange<'a>) -> Result<()> {
        let receivers = self.neighbours.len();
        for sender in 0..self.task.world.ranks {
            for receiver in 0..receivers {
                let block = self.rows.part((sender * receivers + receiver) * self.block_len, self.block_len);
                self.row(self.outgoing, receiver).part(sender * self.block_len, self.block_len).copy_from(*block);
            }
        }
        for (index, &peer) in self.neighbours.iter().enumerate().skip(1) {
            exchange.start_send(peer, self.task.call, *self.row(self.outgoing, index), 0);
        }
        exchange.step().await?;
        self.row(self.rows, 0).copy_from(*self.row(self.outgoing, 0));
        Ok(())
    }
}
