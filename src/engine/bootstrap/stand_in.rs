//! Decides when a rank opens the rendezvous in the place of a rank 0 that is on another host.

use std::net::SocketAddr;
use std::time::Duration;

use super::network;
use super::rendezvous::Rendezvous;
use crate::os::Socket;
use crate::protocol::Timers;

/// The first rank on its host, while it calls the rendezvous in vain.
#[derive(Default)]
pub struct Understudy {
    /// How long the join had lasted at the last look, and the candidate ports that were taken then.
    last_look: Option<(Duration, Vec<SocketAddr>)>,
}

impl Understudy {
    /// Gives the listener to serve on, if one of `addresses` is this host's, and no candidate port here has been taken
    /// lately. One that has may be the rendezvous, which the next call will show.
    pub fn poll(&mut self, rendezvous: &Rendezvous, addresses: &[SocketAddr], waited: Duration) -> Option<Socket> {
        let looked_at = self.last_look.as_ref().map_or(Duration::ZERO, |(looked_at, _)| *looked_at);
        if waited < looked_at + Timers::REPLY / 2 {
            return None;
        }
        let is_here = addresses.iter().any(|address| network::listen(&[address.ip()], &[0]).is_ok());
        let opened = if is_here { rendezvous.listen().ok() } else { None };
        let own_port = opened.as_ref().map(|(_, reached)| reached[0].port());
        let taken = if is_here { rendezvous.taken_addresses(own_port).ok()? } else { Vec::new() };
        let is_settled = self.last_look.as_ref().is_some_and(|(_, before)| *before == taken);
        self.last_look = Some((waited, taken));
        opened.filter(|_| is_settled).map(|(listener, _)| listener)
    }
}
