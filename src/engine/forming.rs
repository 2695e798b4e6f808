//! Drives the machines that make a communicator from another's ranks.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::bootstrap::Network;
use super::rank::Engine;
use crate::Result;
use crate::config::Settings;
use crate::protocol::forming::{Forming, FormingStep};
use crate::protocol::{CommunicatorId, Family, Replica, UNNUMBERED};

impl Engine {
    /// Runs `forming` until it keeps a communicator: the `proposal`, or one that it opens with `settings`.
    pub(super) fn form(
        &self,
        forming: &mut impl Forming,
        proposal: Option<Network>,
        settings: &Settings,
    ) -> Result<Network> {
        let control = &self.control;
        let mut open: BTreeMap<CommunicatorId, Network> = proposal.into_iter().map(|it| (it.control.id, it)).collect();
        let mut wait = control.begin_long_wait(UNNUMBERED);
        let awaited = Cell::new(None);
        loop {
            let poll = |now, family: &mut Family| {
                let step = forming.poll(now, family)?;
                awaited.set(forming.awaited());
                Ok(Some(step).filter(|step| !matches!(step, FormingStep::Wait)))
            };
            let show_wait = || {
                wait.set_awaited(awaited.get());
                control.check_interrupt()
            };
            match control.await_machine(Settings::INTERRUPT_PERIOD, poll, show_wait)? {
                FormingStep::Wait => {}
                FormingStep::Open { tag, members } => {
                    // A rank that is cut off may keep one of these, and must not take this one's leaving for its end.
                    open.values().for_each(|earlier| earlier.control.update(Replica::consider_another));
                    let network = self.network.child(&tag, &members, settings)?;
                    forming.opened(network.control.id);
                    open.insert(network.control.id, network);
                }
                FormingStep::Close(id) => drop(open.remove(&id)),
                FormingStep::Keep(id) => return Ok(open.remove(&id).expect("a machine keeps only what is open")),
            }
        }
    }
}
