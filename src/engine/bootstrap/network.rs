//! Interfaces, names and ports.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::config::text;
use crate::os::Socket;
use crate::{Error, Result};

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

    /// Whether this can only mean the machine that reads it. A name that merely resolves to loopback here
    /// may still be how other machines reach this one.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Ip(ip) => ip.is_loopback(),
            Self::Name(name) => name.trim_end_matches('.') == "localhost",
        }
    }

    pub fn resolve(&self, port: u16) -> Result<Vec<SocketAddr>> {
        let name = match self {
            Self::Ip(ip) => return Ok(vec![SocketAddr::new(*ip, port)]),
            Self::Name(name) => name,
        };
        let mut addresses: Vec<SocketAddr> = match self.is_loopback() {
            // Which families a resolver gives for this name varies, and the listener may have either.
            true => vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()],
            false => (name.as_str(), port)
                .to_socket_addrs()
                .map_err(|cause| Error::system(format_args!("resolve the host name {name:?}"), cause))?
                .collect(),
        };
        let allowed = family()?;
        addresses.retain(|address| allowed(&address.ip()));
        if addresses.is_empty() {
            return Err(Error::config(format_args!("{name:?} has no address that NCCL_SOCKET_FAMILY allows")));
        }
        Ok(addresses)
    }
}

fn family() -> Result<fn(&IpAddr) -> bool> {
    let parse = |family: &str| match family.to_ascii_uppercase().as_str() {
        "AF_INET" => Some(IpAddr::is_ipv4 as fn(&IpAddr) -> bool),
        "AF_INET6" => Some(IpAddr::is_ipv6 as _),
        _ => None,
    };
    Ok(text::parsed("NCCL_SOCKET_FAMILY", "AF_INET or AF_INET6", parse)?.unwrap_or(|_| true))
}

/// The addresses that `NCCL_SOCKET_IFNAME` picks, or `None` if it is not set.
pub fn chosen_addresses() -> Result<Option<Vec<IpAddr>>> {
    if text::variable("NCCL_SOCKET_IFNAME")?.is_none() {
        return Ok(None);
    }
    Ok(Some(interfaces()?.into_iter().map(|(_, address)| address).collect()))
}

/// The usable interfaces and their addresses, best first. There is at least one.
pub fn interfaces() -> Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs().map_err(|cause| Error::system("list the network interfaces", cause))?;
    // A link-local IPv6 address means nothing without its interface, which peers cannot know.
    let all = all.into_iter().filter(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    let mut all: Vec<_> = all.map(|interface| (interface.ip(), interface.name)).map(|(ip, name)| (name, ip)).collect();
    let (filter, allowed) = (text::variable("NCCL_SOCKET_IFNAME")?, family()?);
    let mut names: Vec<_> = all.iter().map(|(name, _)| name.clone()).collect();
    all.retain(|(name, address)| allowed(address) && filter.as_ref().is_none_or(|filter| matches(filter, name)));
    if all.is_empty() {
        names.sort();
        names.dedup();
        let (filter, names) = (filter.unwrap_or_default(), names.join(", "));
        return Err(Error::config(format_args!(
            "no address fits NCCL_SOCKET_IFNAME={filter:?} and NCCL_SOCKET_FAMILY; the interfaces here are: {names}"
        )));
    }
    all.sort_by_key(|(name, address)| {
        let is_bridge = name.starts_with("docker") || name.starts_with("virbr");
        (address.is_loopback(), is_bridge, !name.starts_with("ib"), address.is_ipv6())
    });
    Ok(all)
}

/// NCCL's syntax: prefixes with commas between. A leading `^` excludes, and then `=` asks for whole names.
fn matches(filter: &str, name: &str) -> bool {
    let (filter, name) = (filter.to_ascii_lowercase(), name.to_ascii_lowercase());
    let (excludes, filter) = filter.strip_prefix('^').map_or((false, &*filter), |rest| (true, rest.trim_start()));
    let (is_exact, filter) = filter.strip_prefix('=').map_or((false, filter), |rest| (true, rest));
    let mut patterns = filter.split(',').map(str::trim).filter(|pattern| !pattern.is_empty());
    patterns.any(|pattern| if is_exact { name == pattern } else { name.starts_with(pattern) }) != excludes
}

/// The ports to try for a listener. Port 0 lets the kernel choose.
pub fn allowed_ports(settings: &Settings) -> Vec<u16> {
    settings.ports.clone().unwrap_or(0..=0).collect()
}

/// Listens on the first free one of `ports`, at the first of `addresses` that this host has, or with
/// none on every interface.
pub fn listen(addresses: &[IpAddr], ports: &[u16]) -> Result<(Socket, u16)> {
    let everywhere = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let mut last = io::Error::from(ErrorKind::AddrNotAvailable);
    for &address in if addresses.is_empty() { &everywhere } else { addresses } {
        for &port in ports {
            let opened = Socket::listen(SocketAddr::new(address, port));
            match opened.and_then(|listener| Ok((listener.local()?.port(), listener))) {
                Ok((port, listener)) => return Ok((listener, port)),
                Err(cause) => last = cause,
            }
            if last.kind() != ErrorKind::AddrInUse {
                break;
            }
        }
        if last.kind() == ErrorKind::AddrInUse {
            break;
        }
    }
    Err(match ports {
        [0] => Error::system("listen on a TCP port", last),
        [port] => Error::system(format_args!("listen on port {port}"), last),
        [first, .., end] if last.kind() == ErrorKind::AddrInUse => {
            Error::system(format_args!("listen on any port in {first}-{end}: the range is used up"), last)
        }
        _ => Error::system("listen on any of the allowed ports", last),
    })
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn interface_filters_mean_what_they_mean_to_nccl() {
        for (filter, expected) in [
            ("eth", ["eth0", "eth10"].as_slice()),
            ("=eth1, LO", &["lo"]),
            ("^eth1,docker", &["eth0", "lo"]),
            ("^=eth1,lo,", &["eth0", "eth10", "docker0"]),
        ] {
            let chosen: Vec<_> =
                ["eth0", "eth10", "lo", "docker0"].into_iter().filter(|name| matches(filter, name)).collect();
            assert_eq!(chosen, expected, "{filter}");
        }
    }
}
