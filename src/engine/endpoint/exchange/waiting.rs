//! What the wait loop needs of an exchange: whom it waits for, and how it spins, sleeps and is woken.

use std::time::Duration;

use super::Exchange;
use crate::engine::control::Control;
use crate::engine::endpoint::peers::Peers;
use crate::engine::endpoint::pipes::Pipes;
use crate::engine::endpoint::wait::{MEMORY_SPIN_COST, SOCKET_SPIN_COST, Step, Unfinished};
use crate::engine::transport::{LinkDirection, Progress, Ticket};
use crate::{Result, os};

impl<'a> Step<'a> for Exchange<'a> {
    #[inline]
    fn control(&self) -> &'a Control {
        self.control
    }

    fn pipes(&self) -> &'a Pipes {
        self.pipes
    }

    #[inline]
    fn number(&self) -> u64 {
        self.number
    }

    #[inline]
    fn is_cooperative(&self) -> bool {
        self.is_cooperative
    }

    #[inline]
    fn attempt(&mut self) -> Result<Progress> {
        self.advance()
    }

    #[inline]
    fn note_moved(&self) {
        self.control.step();
    }

    #[inline]
    fn spin_cost(&self) -> Option<u32> {
        let cost = if self.peers.has_sockets { SOCKET_SPIN_COST } else { MEMORY_SPIN_COST };
        self.peers.spins.then_some(cost)
    }

    #[inline]
    fn wake_peers(&mut self) {
        Exchange::wake_peers(self);
    }

    /// Spinning is futile while a listed peer is on this rank's processor. A scheduler can leave the peer there for
    /// many milliseconds, even while another processor is idle.
    fn reconsider_spinning(&mut self) {
        let processor = os::current_processor();
        if self.plan.is_crowded {
            return;
        }
        let Some(processor) = processor else { return };
        // Every peer is asked, even after one is found here, because asking also tells it where this rank is.
        let mut has_peer_here = false;
        for transfer in self.listed() {
            has_peer_here |= self.peers.links[transfer.peer].shares_processor(processor);
        }
        self.peers.spins = !has_peer_here;
    }

    fn set_sleeping(&self, is_sleeping: bool) {
        for transfer in self.listed() {
            // Asking a peer whose transfer is done would only cost a needless wake.
            if is_sleeping && transfer.is_done {
                continue;
            }
            self.peers.links[transfer.peer].set_sleeping(is_sleeping);
        }
    }

    fn sleep(&mut self, ticket: Ticket, timeout: Duration) {
        let Peers { links, poll_list, .. } = &mut *self.peers;
        let sends = self.sends.iter().filter(|send| !send.is_done);
        let receives = self.receives.iter().filter(|receive| !receive.is_done);
        let writable = sends.filter_map(|send| links[send.peer].interest(LinkDirection::Send));
        let readable = receives.filter_map(|receive| links[receive.peer].interest(LinkDirection::Receive));
        self.control.wakeup.sleep(ticket, poll_list, writable.chain(readable), timeout);
    }

    fn unfinished(&self) -> impl Iterator<Item = Unfinished<'_>> {
        self.listed().filter(|transfer| !transfer.is_done).map(|transfer| {
            let link = &self.peers.links[transfer.peer];
            Unfinished { peer: transfer.peer, may_deliver_late: link.may_deliver_late(), ended: link.ended() }
        })
    }

    fn add_wait(&mut self, waited: Duration, peer: Option<usize>) {
        self.peers.notes.add_wait(waited, peer);
    }
}
