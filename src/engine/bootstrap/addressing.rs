//! The addresses that a rank offers its peers, and the order in which it tries theirs.

use std::io;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::lookup::Host;
use super::network::{self, Interface};
use super::reactor::Reactor;
use crate::config::Settings;
use crate::os::Socket;
use crate::{Error, Result};

/// Keeps the roster of the largest world within one frame.
const MOST_ADDRESSES: usize = 16;

/// A rank's view of the network.
#[derive(Clone, Debug)]
pub struct Addressing {
    /// The addresses at which peers may connect. With none, any will do.
    pub allowed: Vec<IpAddr>,
    preferred: Preferred,
    /// The interfaces whose addresses are offered.
    interfaces: Vec<Interface>,
    /// The address at which this rank reached the rendezvous, and so the ranks on that host.
    rendezvous: IpAddr,
}

/// The address to try first: one that the user gave, or that is known to work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Preferred {
    Host(Host),
    /// The rank is on the rendezvous's host, so each peer uses the address by which it reached that.
    Rendezvous,
    None,
}

/// Where a rank's TCP listener can be reached.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerAddress {
    preferred: Preferred,
    offered: Vec<IpAddr>,
    port: u16,
}

impl PeerAddress {
    pub fn prefers_same_host(&self, other: &Self) -> bool {
        self.preferred == other.preferred && (self.preferred != Preferred::None || self.offered == other.offered)
    }

    #[cfg(feature = "cli")]
    pub fn offered(&self) -> &[IpAddr] {
        &self.offered
    }
}

impl Addressing {
    /// For a rank whose connection to the rendezvous is `socket`. `is_private` says that the job keeps to loopback.
    pub fn new(socket: &Socket, is_private: bool, settings: &Settings) -> Result<Self> {
        let ends = socket.local().and_then(|own| Ok((own.ip(), socket.peer()?.ip())));
        let (own, rendezvous) = ends.map_err(|cause| Error::system("read a socket's address", cause))?;
        let at = |address| Preferred::Host(Host::Ip(address));
        let outward = |interfaces: Vec<Interface>| -> Vec<_> {
            interfaces.into_iter().filter(|it| !it.address.is_loopback()).take(MOST_ADDRESSES).collect()
        };
        let (allowed, preferred, interfaces) = match (&settings.advertise, network::chosen_interfaces()?) {
            (Some(advertised), _) => (vec![], Preferred::Host(Host::new(&advertised.host)), vec![]),
            _ if is_private => (vec![own], at(own), vec![]),
            (_, Some(chosen)) if chosen[0].address.is_loopback() => {
                (vec![chosen[0].address], at(chosen[0].address), vec![])
            }
            (_, Some(chosen)) => {
                let chosen = outward(chosen);
                let allowed: Vec<_> = chosen.iter().map(|interface| interface.address).collect();
                let preferred = if allowed.contains(&own) { at(own) } else { Preferred::None };
                (allowed, preferred, chosen)
            }
            (_, None) => {
                let preferred = if own.is_loopback() || own == rendezvous { Preferred::Rendezvous } else { at(own) };
                // Some sandboxes forbid listing interfaces, and one address is mostly enough.
                (vec![], preferred, outward(network::interfaces().unwrap_or_default()))
            }
        };
        Ok(Self { allowed, preferred, interfaces, rendezvous })
    }

    /// Opens a listener for peers, and gives its port.
    pub fn listen(&self, settings: &Settings) -> Result<(Socket, u16)> {
        let only = if self.allowed.len() == 1 { &self.allowed[..] } else { &[] };
        let (mut listener, port) = network::listen(only, &network::allowed_ports(settings))?;
        listener.accept_only_at(&self.allowed);
        Ok((listener, port))
    }

    /// Where a listener on `port` can be reached.
    pub fn address(&self, port: u16, settings: &Settings) -> PeerAddress {
        let port = settings.advertise.as_ref().and_then(|advertised| advertised.port).unwrap_or(port);
        let offered = self.interfaces.iter().map(|interface| interface.address).collect();
        PeerAddress { preferred: self.preferred.clone(), offered, port }
    }

    /// Where this rank may reach `peer`, likeliest first.
    pub async fn candidates(&self, reactor: &Reactor, peer: &PeerAddress) -> io::Result<Vec<SocketAddr>> {
        let mut addresses = match &peer.preferred {
            Preferred::Host(host) => host.resolve(reactor).await?,
            Preferred::Rendezvous => vec![self.rendezvous],
            Preferred::None => vec![],
        };
        let mut others: Vec<_> = peer.offered.iter().copied().filter(|other| !addresses.contains(other)).collect();
        others.sort_by_key(|&other| {
            // Many hosts have one address in common, such as Docker's bridge.
            let is_own = self.interfaces.iter().any(|own| own.address == other);
            (other != self.rendezvous, is_own, !self.interfaces.iter().any(|own| own.is_beside(other)))
        });
        addresses.extend(others);
        Ok(addresses.into_iter().map(|address| SocketAddr::new(address, peer.port)).collect())
    }
}
