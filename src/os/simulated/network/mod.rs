//! Pretend hosts, the paths between them, and stream sockets that behave as Linux's do where the protocol can tell:
//! bounded buffers, retransmission that backs off, keep-alive probes, and a reset for a close with unread data.
//!
//! | File | Job |
//! |---|---|
//! | `stream.rs` | The state of one end of a connection |
//! | `system_calls.rs` | What a process asks of its sockets |
//! | `wire.rs` | What happens to packets as time passes |
//! | `faults.rs` | What a test does to the network |
//!
//! A seed's history depends on the order in which these files draw random numbers and set events.

mod faults;
mod stream;
mod system_calls;
mod wire;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

pub use self::stream::{Addresses, KeepAlive, Stream};
pub use self::wire::Packet;
use super::descriptors::Fd;

/// The ports that the kernel picks by itself start where Linux's do.
const FIRST_EPHEMERAL_PORT: u16 = 32768;
const EPHEMERAL_PORTS: u16 = 32000;

/// A pretend machine.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// Ranks spin only if their host has a processor for each.
    pub processors: usize,
    /// The size of a core's own cache, which sets the size of messages.
    pub cache_bytes: usize,
    /// How long a packet takes between this host and the switch.
    pub latency: Duration,
    /// How much a TCP connection that starts here holds each way.
    pub socket_buffer: usize,
    /// Whether a proxy ends each connection to another host, and so answers for the far end.
    pub has_proxy: bool,
    /// How soon the host's firewall forgets an idle connection, after which it drops that connection's packets.
    pub forgets_after: Option<Duration>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            processors: 1,
            cache_bytes: 128 << 10,
            latency: Duration::from_micros(50),
            socket_buffer: 1 << 20,
            has_proxy: false,
            forgets_after: None,
        }
    }
}

/// What happens to the packets between two hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Path {
    /// The packets arrive.
    #[default]
    Up,
    /// The packets vanish.
    Down,
    /// A firewall answers each packet with a reset.
    Rejecting,
}

/// The hosts of a run, the state of the paths between them, and who listens where.
#[derive(Default)]
pub struct Network {
    hosts: Vec<Host>,
    /// A pair that is not listed has [`Path::Up`].
    paths: BTreeMap<HostPair, Path>,
    /// Outages are kept apart from `paths`, so that the end of an outage does not mend a path that was cut for good.
    links_down: BTreeSet<HostPair>,
    /// The open listeners, by host and name.
    listeners: BTreeMap<(usize, ListenerName), Fd>,
    ports_given: u16,
}

/// What a listener is found by, on its host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ListenerName {
    Port(u16),
    Local(String),
}

/// A listening socket.
pub struct Listener {
    /// The connections that have been made and not yet accepted.
    backlog: VecDeque<Fd>,
    /// `None` for a local socket.
    address: Option<SocketAddr>,
    name: ListenerName,
}

impl Listener {
    pub fn is_readable(&self) -> bool {
        !self.backlog.is_empty()
    }
}

/// Two hosts, in no order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HostPair {
    lower: usize,
    higher: usize,
}

impl HostPair {
    fn new(first: usize, second: usize) -> Self {
        Self { lower: first.min(second), higher: first.max(second) }
    }
}

impl Network {
    /// Adds a host, and returns its number.
    pub fn add_host(&mut self, host: Host) -> usize {
        self.hosts.push(host);
        self.hosts.len() - 1
    }

    pub fn host(&self, number: usize) -> Host {
        self.hosts[number]
    }

    pub fn address_of(host: usize) -> IpAddr {
        Ipv4Addr::new(10, 0, 0, host as u8 + 1).into()
    }

    /// The host that `address` leads to from the host `own`.
    fn host_at(&self, address: IpAddr, own: usize) -> Option<usize> {
        match address {
            IpAddr::V4(address) if address.is_loopback() => Some(own),
            _ => (0..self.hosts.len()).find(|&host| Self::address_of(host) == address),
        }
    }

    fn new_port(&mut self) -> u16 {
        self.ports_given = (self.ports_given + 1) % EPHEMERAL_PORTS;
        FIRST_EPHEMERAL_PORT + self.ports_given
    }

    /// How long a packet takes from one host to the switch, and on to the other host.
    fn latency(&self, first: usize, second: usize) -> Duration {
        if first == second { Duration::ZERO } else { self.hosts[first].latency + self.hosts[second].latency }
    }

    fn path(&self, hosts: HostPair) -> Path {
        if self.links_down.contains(&hosts) {
            return Path::Down;
        }
        self.paths.get(&hosts).copied().unwrap_or_default()
    }
}
