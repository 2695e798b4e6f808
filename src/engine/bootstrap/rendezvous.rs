//! Where a job's ranks find each other, whether an id, an address or a launcher says so.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::admission::Admission;
use super::handshake::Secret;
use super::lookup::Host;
use super::network;
use crate::Result;
use crate::config::Settings;
use crate::config::credential::Credential;
use crate::config::launcher::{JobAddress, StandIn};
use crate::os::Socket;

/// A job that has only a key tries this many ports, which lie below the ones that kernels hand out.
const CANDIDATES: usize = 8;
const FIRST_CANDIDATE: u16 = 20000;
const CANDIDATE_RANGE: u16 = 12000;

#[derive(Clone)]
pub struct Rendezvous {
    /// Ways to reach one host, best first.
    pub hosts: Vec<Host>,
    /// The rendezvous is on one of these.
    pub ports: Vec<u16>,
    pub admission: Admission,
    /// Whether every rank must be on this host.
    pub is_private: bool,
    /// What a launcher or the user said, if a rank is to open the rendezvous. An id's is open from the start.
    pub named: Option<JobAddress>,
    /// Whether this rank is a survivor, which joins again to admit replacements.
    pub is_readmission: bool,
}

impl Rendezvous {
    /// The rendezvous that an id's maker has opened.
    pub fn of_id(hosts: Vec<Host>, port: u16, random: &[u8], credential: Credential) -> Self {
        let is_private = hosts.iter().all(|host| host.literal().is_some_and(|all| all.iter().all(IpAddr::is_loopback)));
        let admission =
            Admission { identity: Secret::from_text(&["id"]).derive(random), credential, is_on_candidate_port: false };
        Self { hosts, ports: vec![port], admission, is_private, named: None, is_readmission: false }
    }

    /// A rendezvous at an address that was named.
    pub fn at(address: &JobAddress, settings: &Settings) -> Self {
        let JobAddress { host, key, .. } = address;
        Self {
            hosts: vec![Host::new(&host.host)],
            ports: host.port.map_or_else(|| candidates(key, settings), |port| vec![port]),
            admission: Admission {
                identity: Secret::from_text(&["address", key]),
                credential: Credential::at_address(settings, address.random_key.as_deref()),
                is_on_candidate_port: host.port.is_none(),
            },
            is_private: host.is_loopback() && !address.may_span_hosts,
            named: Some(address.clone()),
            is_readmission: false,
        }
    }

    /// The rank that opens the rendezvous, if that is known beforehand.
    pub fn opener(&self) -> Option<usize> {
        self.named.as_ref().filter(|named| named.opens.is_none()).map(|_| 0)
    }

    pub fn is_opened_by(&self, rank: usize) -> bool {
        self.named.as_ref().is_some_and(|named| named.opens.unwrap_or(rank == 0))
    }

    pub fn stand_in(&self) -> StandIn {
        self.named.as_ref().map_or(StandIn::Nobody, |named| named.stand_in)
    }

    /// Every candidate port at each of `hosts`, best first.
    pub fn addresses(&self, hosts: &[IpAddr]) -> Vec<SocketAddr> {
        self.ports.iter().flat_map(|&port| hosts.iter().map(move |&host| SocketAddr::new(host, port))).collect()
    }

    /// Opens the rendezvous's listener, and gives the addresses at which this host reaches it.
    pub fn listen(&self) -> Result<(Socket, Vec<SocketAddr>)> {
        let local = self.local_addresses()?;
        let (listener, port) = network::listen(&local, &self.ports)?;
        let reached = match listener.local() {
            Ok(bound) if !local.is_empty() => vec![bound],
            _ => LOOPBACK.map(|host| SocketAddr::new(host, port)).to_vec(),
        };
        Ok((listener, reached))
    }

    /// Where something on this host listens on a candidate port other than `own`.
    pub fn taken_addresses(&self, own: Option<u16>) -> Result<Vec<SocketAddr>> {
        let local = self.local_addresses()?;
        let taken = self.ports.iter().filter(|&&port| Some(port) != own && network::listen(&local, &[port]).is_err());
        let hosts = if local.is_empty() { &LOOPBACK[..] } else { &local };
        Ok(taken.flat_map(|&port| hosts.iter().map(move |&host| SocketAddr::new(host, port))).collect())
    }

    /// The loopback addresses to listen at. With none it listens everywhere: this host's own idea of its name may be
    /// wrong, or it may have none.
    fn local_addresses(&self) -> Result<Vec<IpAddr>> {
        let keeps_to_loopback = network::chosen_interfaces()?.is_some_and(|chosen| chosen[0].address.is_loopback());
        if !self.is_private && !keeps_to_loopback {
            return Ok(Vec::new());
        }
        Ok(self.hosts.iter().flat_map(Host::resolve_blocking).flatten().filter(IpAddr::is_loopback).collect())
    }
}

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// The ports that the job with this key may use. Another job may hold some; the secret tells them apart.
fn candidates(key: &str, settings: &Settings) -> Vec<u16> {
    let hash = usize::from(u16::from_le_bytes(Secret::from_text(&["ports", key]).prefix()));
    let (ports, count) = match settings.ports.clone() {
        Some(ports) => (ports, 8 * CANDIDATES),
        None => (FIRST_CANDIDATE..=FIRST_CANDIDATE + CANDIDATE_RANGE - 1, CANDIDATES),
    };
    let len = ports.len();
    ports.cycle().skip(hash % len).take(count.min(len)).collect()
}
