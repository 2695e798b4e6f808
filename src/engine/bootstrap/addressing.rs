//! The addresses that a rank offers its peers, and the order in which it tries theirs.

use std::io;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::interface_choice::{self, Interface};
use super::lookup::Host;
use super::reactor::Reactor;
use super::rendezvous::Rendezvous;
use super::tcp::{self, BoundListener};
use crate::Result;
use crate::config::Settings;
use crate::os::Socket;

/// A rank offers no more addresses than this, which keeps the roster of the largest world within one frame.
const MOST_ADDRESSES: usize = 16;

/// A rank's view of the network.
#[derive(Clone, Debug)]
pub struct Addressing {
    /// The addresses at which peers may connect. With none, any will do.
    allowed: Vec<IpAddr>,
    /// The address that peers should try first.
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
    /// The addresses to try if the preferred one fails.
    offered: Vec<IpAddr>,
    port: u16,
}

impl Preferred {
    fn ip(address: IpAddr) -> Self {
        Self::Host(Host::Ip(address))
    }
}

impl PeerAddress {
    /// Whether peers would look for the two ranks on the same host.
    pub fn prefers_same_host(&self, other: &Self) -> bool {
        match (&self.preferred, &other.preferred) {
            (Preferred::None, Preferred::None) => self.offered == other.offered,
            (own, theirs) => own == theirs,
        }
    }

    #[cfg(feature = "cli")]
    pub fn offered(&self) -> &[IpAddr] {
        &self.offered
    }
}

impl Addressing {
    /// Chooses the addresses of a rank whose connection to `rendezvous` is `socket`.
    pub fn new(socket: &Socket, rendezvous: &Rendezvous, settings: &Settings) -> Result<Self> {
        let own_ip = socket.local().map_err(tcp::unreadable_address)?.ip();
        let rendezvous_ip = socket.peer().map_err(tcp::unreadable_address)?.ip();
        let chosen = interface_choice::chosen_interfaces()?;

        if let Some(advertised) = &settings.advertise {
            return Ok(Self::advertised(Host::new(&advertised.host), rendezvous_ip));
        }
        if rendezvous.is_private {
            return Ok(Self::only_at(own_ip, rendezvous_ip));
        }
        Ok(match chosen {
            // Loopback sorts last, so it comes first only if the user chose nothing else.
            Some(chosen) if chosen[0].address.is_loopback() => Self::only_at(chosen[0].address, rendezvous_ip),
            Some(chosen) => Self::on_chosen_interfaces(chosen, own_ip, rendezvous_ip),
            None => Self::on_any_interface(own_ip, rendezvous_ip),
        })
    }

    /// The user has said where peers reach this rank. A forwarder there may bring them in at any address.
    fn advertised(host: Host, rendezvous: IpAddr) -> Self {
        Self { allowed: Vec::new(), preferred: Preferred::Host(host), interfaces: Vec::new(), rendezvous }
    }

    /// The job keeps to this host, and the rank to one `address`.
    fn only_at(address: IpAddr, rendezvous: IpAddr) -> Self {
        Self { allowed: vec![address], preferred: Preferred::ip(address), interfaces: Vec::new(), rendezvous }
    }

    /// Peers may use only the interfaces that `NCCL_SOCKET_IFNAME` has `chosen`. The address from which this rank
    /// reached the rendezvous, `own`, is known to work, so it is preferred if it is among them.
    fn on_chosen_interfaces(chosen: Vec<Interface>, own: IpAddr, rendezvous: IpAddr) -> Self {
        let interfaces = worth_offering(chosen);
        let allowed: Vec<_> = interfaces.iter().map(|interface| interface.address).collect();
        let preferred = if allowed.contains(&own) { Preferred::ip(own) } else { Preferred::None };
        Self { allowed, preferred, interfaces, rendezvous }
    }

    /// The user has chosen nothing. This rank reached the rendezvous from the address `own`.
    fn on_any_interface(own: IpAddr, rendezvous: IpAddr) -> Self {
        let is_on_rendezvous_host = own.is_loopback() || own == rendezvous;
        let preferred = if is_on_rendezvous_host { Preferred::Rendezvous } else { Preferred::ip(own) };
        // Some sandboxes forbid listing interfaces, and the preferred address is mostly enough.
        let interfaces = worth_offering(interface_choice::interfaces().unwrap_or_default());
        Self { allowed: Vec::new(), preferred, interfaces, rendezvous }
    }

    /// The addresses at which peers may connect. With none, any will do.
    pub fn allowed(&self) -> &[IpAddr] {
        &self.allowed
    }

    /// Opens a TCP listener for peers.
    pub fn listen(&self, settings: &Settings) -> Result<BoundListener> {
        // A socket binds to one address or to all. For several it binds to all, and drops callers that come by others.
        let bind_to = if self.allowed.len() == 1 { &self.allowed[..] } else { &[] };
        let mut listener = tcp::listen(bind_to, &tcp::allowed_ports(settings))?;
        listener.socket.accept_only_at(&self.allowed);
        Ok(listener)
    }

    /// Says where peers can reach this rank's listener on `port`.
    pub fn address(&self, port: u16, settings: &Settings) -> PeerAddress {
        let advertised_port = settings.advertise.as_ref().and_then(|advertised| advertised.port);
        let offered = self.interfaces.iter().map(|interface| interface.address).collect();
        PeerAddress { preferred: self.preferred.clone(), offered, port: advertised_port.unwrap_or(port) }
    }

    /// Lists the addresses at which this rank may reach `peer`, likeliest first.
    pub async fn candidates(&self, reactor: &Reactor, peer: &PeerAddress) -> io::Result<Vec<SocketAddr>> {
        let mut addresses = match &peer.preferred {
            Preferred::Host(host) => host.resolve(reactor).await?,
            Preferred::Rendezvous => vec![self.rendezvous],
            Preferred::None => vec![],
        };
        let mut others: Vec<_> = peer.offered.iter().copied().filter(|other| !addresses.contains(other)).collect();
        others.sort_by_key(|&other| self.drawbacks_of(other));
        addresses.extend(others);
        Ok(addresses.into_iter().map(|address| SocketAddr::new(address, peer.port)).collect())
    }

    fn drawbacks_of(&self, address: IpAddr) -> AddressDrawbacks {
        AddressDrawbacks {
            is_unproven: address != self.rendezvous,
            is_also_ours: self.interfaces.iter().any(|own| own.address == address),
            is_on_other_subnet: !self.interfaces.iter().any(|own| own.is_beside(address)),
        }
    }
}

/// What speaks against trying one of a peer's addresses, gravest first. The best address sorts lowest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct AddressDrawbacks {
    /// Only the rendezvous's address is known to work from here.
    is_unproven: bool,
    /// Many hosts have one address in common, such as Docker's bridge, and it would lead back to this host.
    is_also_ours: bool,
    is_on_other_subnet: bool,
}

/// Keeps the best of the `interfaces` that other hosts can reach.
fn worth_offering(interfaces: Vec<Interface>) -> Vec<Interface> {
    interfaces.into_iter().filter(|interface| !interface.address.is_loopback()).take(MOST_ADDRESSES).collect()
}
