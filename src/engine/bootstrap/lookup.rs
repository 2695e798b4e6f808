//! Host names, and looking them up without holding up a deadline or an interrupt.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::interface_choice;
use super::reactor::Reactor;
use crate::os;

/// A host as peers are told it. Each peer resolves a name for itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Host {
    Ip(IpAddr),
    Name(String),
}

impl Host {
    pub fn new(text: &str) -> Self {
        match text.parse() {
            Ok(ip) => Self::Ip(ip),
            Err(_) => Self::Name(text.to_owned()),
        }
    }

    /// The addresses, if they are known without asking a name server.
    pub fn literal(&self) -> Option<Vec<IpAddr>> {
        match self {
            Self::Ip(ip) => Some(vec![*ip]),
            // Which families a resolver gives for this name varies, and the listener may have either.
            Self::Name(name) if name.trim_end_matches('.') == "localhost" => {
                Some(interface_choice::of_allowed_family([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]))
            }
            Self::Name(_) => None,
        }
    }

    /// Whether the host is known to be this one, without asking a name server.
    pub fn is_loopback(&self) -> bool {
        self.literal().is_some_and(|addresses| addresses.iter().all(IpAddr::is_loopback))
    }

    /// Finds the host's addresses, which may block for as long as a name server takes.
    pub fn resolve_blocking(&self) -> io::Result<Vec<IpAddr>> {
        if let Some(addresses) = self.literal() {
            return Ok(addresses);
        }
        match self {
            Self::Ip(ip) => Ok(vec![*ip]),
            Self::Name(name) => ask_resolver(name)
                .map_err(|cause| io::Error::other(format!("cannot resolve the host name {name:?}: {cause}"))),
        }
    }

    /// Finds the host's addresses, on another thread if a name server must be asked.
    pub async fn resolve(&self, reactor: &Reactor) -> io::Result<Vec<IpAddr>> {
        if let Some(addresses) = self.literal() {
            return Ok(addresses);
        }
        let host = self.clone();
        in_background(reactor, move || host.resolve_blocking()).await
    }
}

fn ask_resolver(name: &str) -> io::Result<Vec<IpAddr>> {
    // The standard library resolves a name only together with a port.
    let found = (name, 0).to_socket_addrs()?;
    let allowed = interface_choice::of_allowed_family(found.map(|address| address.ip()));
    if allowed.is_empty() {
        return Err(io::Error::other("it has no address that NCCL_SOCKET_FAMILY allows"));
    }
    Ok(allowed)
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
