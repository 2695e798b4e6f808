//! Greetings: empty messages that show a call to other ranks, where the call's own messages would not.
//!
//! They follow the edges by which the barrier climbs its tree. So ranks whose calls differ meet on those edges and find
//! out, whichever algorithms they have chosen.

use crate::engine::endpoint::Exchange;
use crate::engine::schedule::Phase;
use crate::memory::{Span, SpanMut};
use crate::operation::Call;

/// Lists this rank's greetings, to end within `slack` more steps. They wait for nothing, so they cost no round.
/// A greeting is left out if the `opening` phase of a schedule has a message on the same edge anyway.
pub fn greet(exchange: &mut Exchange<'_>, call: Call, slack: usize, opening: Option<&Phase>) {
    let levels = exchange.schedules.topology().by_hosts().top();
    climb(exchange, call, slack, opening, levels);
}

/// Lists only the greetings that stay within a host.
pub fn greet_neighbours(exchange: &mut Exchange<'_>, call: Call) {
    let tree = exchange.schedules.topology().by_hosts();
    let levels = (1..=tree.top()).take_while(|&level| !tree.crosses_hosts(level)).count();
    climb(exchange, call, 0, None, levels);
}

/// Lists the greetings of the lowest `levels` levels. A rank hears from the other children of each node that it leads,
/// and greets the leader of the first node that it does not.
fn climb(exchange: &mut Exchange<'_>, call: Call, slack: usize, opening: Option<&Phase>, levels: usize) {
    let tree = exchange.schedules.topology().by_hosts();
    let rank = exchange.world.rank;
    for level in 1..=levels {
        let node = tree.node(level, rank);
        let leader = tree.leader(node);
        if leader != rank {
            if !opening.is_some_and(|phase| phase.sends_to(leader)) {
                exchange.start_send(leader, call, Span::EMPTY, slack);
            }
            return;
        }
        for child in &tree.children(level, node)[1..] {
            let peer = tree.leader(child);
            if !opening.is_some_and(|phase| phase.receives_from(peer)) {
                exchange.start_receive(peer, call, SpanMut::EMPTY, slack);
            }
        }
    }
}
