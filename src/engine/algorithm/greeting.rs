//! The messages that show a call to other ranks, where its own would not.

use crate::engine::endpoint::Exchange;
use crate::engine::schedule::Stage;
use crate::memory::{Span, SpanMut};
use crate::operation::Call;

/// Lists the messages with which the barrier climbs its tree, to end within `slack` more steps. They wait for
/// nothing, so they cost no round. Those that the `first` stage of a schedule has anyway are left out.
pub fn greet(exchange: &mut Exchange<'_>, call: Call, slack: usize, first: Option<&Stage>) {
    climb(exchange, call, slack, first, exchange.schedules.topology.by_hosts().top());
}

/// Lists those of them that stay within a host.
pub fn greet_neighbours(exchange: &mut Exchange<'_>, call: Call) {
    let tree = exchange.schedules.topology.by_hosts();
    climb(exchange, call, 0, None, (1..=tree.top()).take_while(|&level| !tree.crosses_hosts(level)).count());
}

fn climb(exchange: &mut Exchange<'_>, call: Call, slack: usize, first: Option<&Stage>, levels: usize) {
    let sends_to = |peer| first.iter().flat_map(|stage| &stage.sends).any(|share| share.rank == peer);
    let parts = || first.iter().flat_map(|stage| &stage.operands).flat_map(|operand| &operand.parts);
    let (tree, rank) = (exchange.schedules.topology.by_hosts(), exchange.world.rank);
    for level in 1..=levels {
        let node = tree.node(level, rank);
        let leader = tree.leader(node);
        if leader != rank {
            if !sends_to(leader) {
                exchange.start_send(leader, call, Span::EMPTY, slack);
            }
            return;
        }
        let children = tree.children(level, node)[1..].iter().map(|child| tree.leader(child));
        for child in children.filter(|&child| parts().all(|part| part.rank != child)) {
            exchange.start_receive(child, call, SpanMut::EMPTY, slack);
        }
    }
}
