//! Where a job's ranks meet, whether an id, an address or a launcher says so.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::handshake::Secret;
use super::network::{self, Host};
use crate::Result;
use crate::config::Settings;
use crate::config::launcher::JobAddress;
use crate::os::Socket;

/// A job that has only a key tries this many ports, which lie below the ones that kernels hand out.
const CANDIDATES: usize = 8;
const FIRST_CANDIDATE: u16 = 20000;
const CANDIDATE_RANGE: u16 = 12000;

pub struct Rendezvous {
    /// Ways to reach one host, best first.
    pub hosts: Vec<Host>,
    /// The rendezvous is on one of these.
    pub ports: Vec<u16>,
    pub secret: Secret,
    /// Whether the rendezvous was open before anyone was told of it. If not, rank 0 opens it.
    pub is_open: bool,
}

impl Rendezvous {
    /// A rendezvous at a place that was named, whose secret comes from the token.
    pub fn at(address: &JobAddress, settings: &Settings) -> Self {
        let token = settings.token.as_ref().map_or("", |token| &token.0);
        let JobAddress { host, key, .. } = address;
        let ports = host.port.map_or_else(|| candidates(key, settings), |port| vec![port]);
        let secret = Secret::from_text(&["secret", key, token]);
        let rendezvous = Self { hosts: vec![Host::new(&host.host)], ports, secret, is_open: false };
        if token.is_empty() && !rendezvous.is_loopback() {
            tracing::warn!(%host, "rendezvous without NCCL_STUB_TOKEN: anyone who can reach that host can join the job");
        }
        rendezvous
    }

    /// Whether every rank must be on this host.
    pub fn is_loopback(&self) -> bool {
        self.hosts.iter().all(Host::is_loopback)
    }

    /// Everywhere that the rendezvous may be, best first.
    pub fn addresses(&self) -> Result<Vec<SocketAddr>> {
        let hosts = self.hosts.iter().map(|host| host.resolve(0)).collect::<Result<Vec<_>>>()?.concat();
        Ok(self.ports.iter().flat_map(|&port| hosts.iter().map(move |host| SocketAddr::new(host.ip(), port))).collect())
    }

    /// Opens the rendezvous's listener, and gives the addresses at which this host reaches it.
    pub fn listen(&self) -> Result<(Socket, Vec<SocketAddr>)> {
        let keeps_to_loopback =
            network::chosen_addresses()?.is_some_and(|chosen| chosen.iter().all(IpAddr::is_loopback));
        // Otherwise listen everywhere: this host's own idea of its name may be wrong, or it may have none.
        let mut local = Vec::new();
        if self.is_loopback() || keeps_to_loopback {
            local.extend(self.addresses()?.iter().map(SocketAddr::ip).filter(IpAddr::is_loopback));
        }
        let (listener, port) = network::listen(&local, &self.ports)?;
        let reached = match listener.local() {
            Ok(bound) if !local.is_empty() => vec![bound],
            _ => vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()],
        };
        Ok((listener, reached))
    }
}

/// The ports on which the job with this key may meet. Another job may hold some; the secret tells them apart.
fn candidates(key: &str, settings: &Settings) -> Vec<u16> {
    let hash = usize::from(u16::from_le_bytes(Secret::from_text(&["ports", key]).prefix()));
    let (ports, count) = match settings.ports.clone() {
        Some(ports) => (ports, 8 * CANDIDATES),
        None => (FIRST_CANDIDATE..=FIRST_CANDIDATE + CANDIDATE_RANGE - 1, CANDIDATES),
    };
    let len = ports.len();
    ports.cycle().skip(hash % len).take(count.min(len)).collect()
}

pub use Rendezvous as Meeting;
