//! Where a job's ranks find each other, whether an id, an address or a launcher says so.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use super::admission::AdmissionPolicy;
use super::lookup::Host;
use super::secret::Secret;
use super::{interface_choice, tcp};
use crate::Result;
use crate::config::Settings;
use crate::config::credential::Credential;
use crate::config::launcher::{JobAddress, StandIn};
use crate::os::Socket;

/// A job whose address has no port tries this many *candidate ports*, which follow from its key.
const CANDIDATES: usize = 8;
/// A range that the user gave is likely to be shared with the ranks' own listeners, so more of it is tried.
const CANDIDATES_IN_GIVEN_RANGE: usize = 8 * CANDIDATES;
/// By default candidate ports lie below the ones that kernels hand out.
const CANDIDATE_RANGE: RangeInclusive<u16> = 20000..=31999;

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Where a job's rendezvous is, who opens it, and what it takes to get in.
#[derive(Clone)]
pub struct Rendezvous {
    /// Ways to reach one host, best first.
    pub(super) hosts: Vec<Host>,
    /// The rendezvous is on one of these ports.
    pub(super) ports: Vec<u16>,
    pub(super) admission: AdmissionPolicy,
    /// Whether every rank must be on this host.
    pub(super) is_private: bool,
    /// What a launcher or the user said, if a rank is to open the rendezvous. It is `None` for an id, whose
    /// rendezvous is open from the start.
    pub(super) named: Option<JobAddress>,
    /// Whether this rank is a survivor, which joins again to admit replacements.
    pub(super) is_readmission: bool,
}

/// The listener of a rendezvous that this rank opens.
pub struct RendezvousListener {
    pub socket: Socket,
    /// Where this host reaches the listener. There is at least one address, and all have the same port.
    pub addresses: Vec<SocketAddr>,
}

impl RendezvousListener {
    pub fn port(&self) -> u16 {
        self.addresses[0].port()
    }
}

impl Rendezvous {
    /// The rendezvous that an id's maker has opened.
    pub fn of_id(hosts: Vec<Host>, port: u16, random: &[u8], credential: Credential) -> Self {
        let is_private = hosts.iter().all(Host::is_loopback);
        let identity = Secret::from_text(&["id"]).derive(random);
        let admission = AdmissionPolicy { identity, credential, is_on_candidate_port: false };
        Self { hosts, ports: vec![port], admission, is_private, named: None, is_readmission: false }
    }

    /// A rendezvous at an address that a launcher or the user has named.
    pub fn at(address: &JobAddress, settings: &Settings) -> Self {
        let JobAddress { host, key, .. } = address;
        Self {
            hosts: vec![Host::new(&host.host)],
            ports: match host.port {
                Some(port) => vec![port],
                None => candidate_ports(key, settings),
            },
            admission: AdmissionPolicy {
                identity: Secret::from_text(&["address", key]),
                credential: Credential::at_address(settings, address.random_key.as_deref()),
                is_on_candidate_port: host.port.is_none(),
            },
            is_private: host.is_loopback() && !address.may_span_hosts,
            named: Some(address.clone()),
            is_readmission: false,
        }
    }

    /// Whether an id's maker runs the rendezvous, and not a rank at a named address.
    pub fn is_of_id(&self) -> bool {
        self.named.is_none()
    }

    /// The environment variable that gave the ranks their numbers, if one did.
    pub fn rank_variable(&self) -> Option<&'static str> {
        self.named.as_ref()?.rank_variable
    }

    /// The rank that opens the rendezvous, if that is known beforehand.
    pub fn opener(&self) -> Option<usize> {
        let falls_to_rank_0 = self.named.as_ref()?.opens.is_none();
        falls_to_rank_0.then_some(0)
    }

    /// Whether this process, whose number is `rank`, opens the rendezvous.
    pub fn is_opened_by(&self, rank: usize) -> bool {
        self.named.as_ref().is_some_and(|named| named.opens.unwrap_or(rank == 0))
    }

    pub fn stand_in(&self) -> StandIn {
        self.named.as_ref().map_or(StandIn::Nobody, |named| named.stand_in)
    }

    /// Every candidate port at each of `hosts`, best first.
    pub fn addresses(&self, hosts: &[IpAddr]) -> Vec<SocketAddr> {
        self.ports.iter().flat_map(|&port| with_port(hosts, port)).collect()
    }

    /// Opens the rendezvous's listener, on the first of its ports that is free.
    pub fn listen(&self) -> Result<RendezvousListener> {
        let local = self.local_addresses()?;
        let listener = tcp::listen(&local, &self.ports)?;
        let addresses = match listener.socket.local() {
            Ok(bound) if !local.is_empty() => vec![bound],
            // A listener on every interface is reached over loopback, by one family or both.
            _ => with_port(&LOOPBACK, listener.port).collect(),
        };
        Ok(RendezvousListener { socket: listener.socket, addresses })
    }

    /// The addresses of whatever listens on this host on a candidate port other than `own_port`.
    pub fn taken_addresses(&self, own_port: Option<u16>) -> Result<Vec<SocketAddr>> {
        let local = self.local_addresses()?;
        let hosts = if local.is_empty() { &LOOPBACK[..] } else { &local };
        let mut taken = Vec::new();
        for &port in &self.ports {
            if Some(port) == own_port {
                continue;
            }
            let is_free = tcp::listen(&local, &[port]).is_ok();
            if !is_free {
                taken.extend(with_port(hosts, port));
            }
        }
        Ok(taken)
    }

    /// The loopback addresses to listen at. With none the rendezvous listens everywhere, because this host's own idea
    /// of its name may be wrong, or it may have none.
    fn local_addresses(&self) -> Result<Vec<IpAddr>> {
        let keeps_to_loopback =
            interface_choice::chosen_interfaces()?.is_some_and(|chosen| chosen[0].address.is_loopback());
        if !self.is_private && !keeps_to_loopback {
            return Ok(Vec::new());
        }
        Ok(self.hosts.iter().flat_map(Host::resolve_blocking).flatten().filter(IpAddr::is_loopback).collect())
    }
}

fn with_port(hosts: &[IpAddr], port: u16) -> impl Iterator<Item = SocketAddr> {
    hosts.iter().map(move |&host| SocketAddr::new(host, port))
}

/// The ports that the job with this `key` may use: a run of ports that starts where the key's hash says. Another job
/// may hold some of them, and the handshake tells the two apart.
fn candidate_ports(key: &str, settings: &Settings) -> Vec<u16> {
    let range = settings.ports.clone().unwrap_or(CANDIDATE_RANGE);
    debug_assert!(!range.is_empty(), "the settings refuse an empty range");
    let wanted = if settings.ports.is_some() { CANDIDATES_IN_GIVEN_RANGE } else { CANDIDATES };
    let count = wanted.min(range.len());
    let hash = usize::from(u16::from_le_bytes(Secret::from_text(&["ports", key]).prefix()));
    let start = hash % range.len();
    range.cycle().skip(start).take(count).collect()
}
