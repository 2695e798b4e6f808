//! Drives the machines that make a communicator from another's ranks.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::bootstrap::Network;
use super::control::LongWait;
use super::rank::Engine;
use crate::Result;
use crate::config::Settings;
use crate::protocol::forming::{Forming, FormingStep};
use crate::protocol::{CommunicatorId, Replica, UNNUMBERED};

impl Engine {
    /// Runs `forming` until it keeps a communicator: the `proposal`, or a communicator that it opens with `settings`.
    pub(super) fn form(
        &self,
        forming: &mut impl Forming,
        proposal: Option<Network>,
        settings: &Settings,
    ) -> Result<Network> {
        let mut open = BTreeMap::<CommunicatorId, Network>::new();
        if let Some(proposal) = proposal {
            open.insert(proposal.control.id, proposal);
        }
        let mut wait = self.control.begin_long_wait(UNNUMBERED);
        loop {
            match self.await_step(forming, &mut wait)? {
                FormingStep::Wait => {}
                FormingStep::Open { tag, members } => {
                    // A rank that is cut off may keep one of the earlier communicators. When this rank leaves that
                    // communicator, the other rank must not conclude that this rank has ended.
                    for earlier in open.values() {
                        earlier.control.update(Replica::consider_another);
                    }
                    let network = self.network.child(&tag, &members, settings)?;
                    forming.opened(network.control.id);
                    open.insert(network.control.id, network);
                }
                FormingStep::Close(id) => drop(open.remove(&id)),
                FormingStep::Keep(id) => return Ok(open.remove(&id).expect("a machine keeps only what is open")),
            }
        }
    }

    /// Polls `forming` until it asks for something other than a wait. Meanwhile `wait` shows which rank it waits for.
    fn await_step(&self, forming: &mut impl Forming, wait: &mut LongWait<'_>) -> Result<FormingStep> {
        // Showing the wait takes the lock under which the machine is polled, so it is done between polls.
        let awaited = Cell::new(None);
        self.control.await_machine(
            Settings::INTERRUPT_PERIOD,
            |now, family| {
                let step = forming.poll(now, family)?;
                awaited.set(forming.awaited());
                match step {
                    FormingStep::Wait => Ok(None),
                    step => Ok(Some(step)),
                }
            },
            || {
                wait.set_awaited(awaited.get());
                self.control.check_interrupt()
            },
        )
    }
}
