//! Host names, and looking them up without holding up a deadline or an interrupt.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::network;
use super::reactor::Reactor;
use crate::os;

/// A host as peers are told it. Each resolves a name for itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Host {
    Ip(IpAddr),
    Name(String),
}

impl Host {
    pub fn new(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::Name(text.to_owned()), Self::Ip)
    }

    /// The addresses, if they are known without asking a name server.
    pub fn literal(&self) -> Option<Vec<IpAddr>> {
        match self {
            Self::Ip(ip) => Some(vec![*ip]),
            // Which families a resolver gives for this name varies, and the listener may have either.
            Self::Name(name) if name.trim_end_matches('.') == "localhost" => {
                Some(network::of_allowed_family([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]))
            }
            Self::Name(_) => None,
        }
    }

    pub fn resolve_blocking(&self) -> io::Result<Vec<IpAddr>> {
        let (Self::Name(name), None) = (self, self.literal()) else { return Ok(self.literal().unwrap_or_default()) };
        let found = (name.as_str(), 0).to_socket_addrs().and_then(|found| {
            let allowed = network::of_allowed_family(found.map(|address| address.ip()));
            let none = || io::Error::other("it has no address that NCCL_SOCKET_FAMILY allows");
            Some(allowed).filter(|allowed| !allowed.is_empty()).ok_or_else(none)
        });
        found.map_err(|cause| io::Error::other(format!("cannot resolve the host name {name:?}: {cause}")))
    }

    pub async fn resolve(&self, reactor: &Reactor) -> io::Result<Vec<IpAddr>> {
        match (self.literal(), self.clone()) {
            (Some(addresses), _) => Ok(addresses),
            (None, host) => in_background(reactor, move || host.resolve_blocking()).await,
        }
    }
}

/// Runs a blocking `query` on a thread, which is left to end by itself if the caller gives up.
pub async fn in_background<T: Send + 'static>(
    reactor: &Reactor,
    query: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let thread = os::spawn("nccl-stub-name", query).map_err(io::Error::other)?;
    while !thread.is_finished() {
        reactor.pause(Duration::from_millis(2)).await;
    }
    thread.join().unwrap_or_else(|_| Err(io::Error::other("the lookup panicked")))
}
