//! Decides when a rank opens the rendezvous in the place of a rank 0 that is on another host.
//!
//! torchrun names a host for the rendezvous, and does not promise that rank 0 runs there. The first rank on that host
//! then stands in for rank 0.

use std::net::SocketAddr;
use std::time::Duration;

use super::rendezvous::{Rendezvous, RendezvousListener};
use super::tcp;
use crate::os::Socket;
use crate::protocol::Timers;

/// The state of the first rank on a host, while it calls the rendezvous in vain.
#[derive(Default)]
pub struct StandInCandidate {
    /// How long the join had lasted when the candidate ports were last checked.
    checked_at: Duration,
    /// The candidate ports that were taken at that check, or `None` before the first.
    taken: Option<Vec<SocketAddr>>,
}

impl StandInCandidate {
    /// Returns the listener to serve on, if one of the rendezvous's `addresses` is this host's, and the same candidate
    /// ports are taken as at the last check. A port that was taken since may be the rendezvous's, which the next call
    /// will show.
    pub fn poll(&mut self, rendezvous: &Rendezvous, addresses: &[SocketAddr], waited: Duration) -> Option<Socket> {
        if waited < self.checked_at + Timers::REPLY / 2 {
            return None;
        }
        let mut listener = None;
        let mut taken = Vec::new();
        // Only the host that has an address can listen at it.
        let is_on_named_host = addresses.iter().any(|address| tcp::listen(&[address.ip()], &[0]).is_ok());
        if is_on_named_host {
            listener = rendezvous.listen().ok();
            let own_port = listener.as_ref().map(RendezvousListener::port);
            taken = rendezvous.taken_addresses(own_port).ok()?;
        }
        let is_unchanged = self.taken.as_ref() == Some(&taken);
        self.checked_at = waited;
        self.taken = Some(taken);
        if !is_unchanged {
            return None;
        }
        listener.map(|listener| listener.socket)
    }
}
