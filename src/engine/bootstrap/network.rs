//! Interfaces and ports.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::config::{Settings, text};
pub(crate) use crate::os::NetworkInterface as Interface;
use crate::os::{self, Socket};
use crate::protocol::Timers;
use crate::{Error, Result};

const IFNAME: &str = "NCCL_SOCKET_IFNAME";

/// The test that `NCCL_SOCKET_FAMILY` sets for addresses.
pub fn family() -> Result<fn(&IpAddr) -> bool> {
    let parse = |family: &str| match family.to_ascii_uppercase().as_str() {
        "AF_INET" => Some(IpAddr::is_ipv4 as fn(&IpAddr) -> bool),
        "AF_INET6" => Some(IpAddr::is_ipv6 as _),
        _ => None,
    };
    Ok(text::parsed("NCCL_SOCKET_FAMILY", "AF_INET or AF_INET6", parse)?.unwrap_or(|_| true))
}

/// Those of `addresses` that pass [`family`]. A bad value of its variable is for the caller to have refused.
pub fn of_allowed_family(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<IpAddr> {
    addresses.into_iter().filter(family().unwrap_or(|_| true)).collect()
}

/// The interfaces that `NCCL_SOCKET_IFNAME` picks, or `None` if it is not set.
pub fn chosen_interfaces() -> Result<Option<Vec<Interface>>> {
    text::variable(IFNAME)?.map(|_| interfaces()).transpose()
}

/// The usable interfaces, best first. There is at least one.
pub fn interfaces() -> Result<Vec<Interface>> {
    let all = os::network_interfaces().map_err(|cause| Error::system("list the network interfaces", cause))?;
    let filter = text::variable(IFNAME)?;
    let allowed = family()?;
    let is_usable = |found: &&Interface| {
        // A link-local IPv6 address means nothing without its interface, which peers cannot know.
        let has_meaning = !matches!(found.address, IpAddr::V6(address) if address.is_unicast_link_local());
        let is_chosen = allowed(&found.address) && filter.as_ref().is_none_or(|filter| matches(filter, &found.name));
        found.is_up && has_meaning && is_chosen
    };
    let mut usable: Vec<_> = all.iter().filter(is_usable).cloned().collect();
    if usable.is_empty() {
        let names = all.iter().map(|found| found.name.clone() + if found.is_up { "" } else { " (down)" });
        return Err(Error::config(format_args!(
            "no address fits {} and NCCL_SOCKET_FAMILY; the interfaces here are: {}",
            text::assignment(IFNAME, &filter.unwrap_or_default()),
            Vec::from_iter(BTreeSet::from_iter(names)).join(", ")
        )));
    }
    usable.sort_by_key(|Interface { name, address, .. }| {
        let is_bridge = name.starts_with("docker") || name.starts_with("virbr");
        (address.is_loopback(), is_bridge, !name.starts_with("ib"), address.is_ipv6())
    });
    Ok(usable)
}

/// NCCL's syntax: prefixes with commas between. A leading `^` excludes, and then `=` asks for whole names.
fn matches(filter: &str, name: &str) -> bool {
    let (filter, name) = (filter.to_ascii_lowercase(), name.to_ascii_lowercase());
    let (excludes, filter) = filter.strip_prefix('^').map_or((false, &*filter), |rest| (true, rest.trim_start()));
    let (is_exact, filter) = filter.strip_prefix('=').map_or((false, filter), |rest| (true, rest));
    let mut patterns = filter.split(',').map(str::trim).filter(|pattern| !pattern.is_empty());
    patterns.any(|pattern| if is_exact { name == pattern } else { name.starts_with(pattern) }) != excludes
}

/// Whether `socket` is a TCP connection to an address that is not this host's.
pub fn leaves_host(socket: &Socket) -> bool {
    let Ok(peer) = socket.peer() else { return false };
    let peer = peer.ip().to_canonical();
    !peer.is_loopback() && !socket.local().is_ok_and(|own| own.ip().to_canonical() == peer)
}

/// Sets up either end of a connection to the rendezvous, which cannot be made again.
pub fn tune_for_rendezvous(socket: &Socket, settings: &Settings) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let timers = Timers::new(settings.timeout, settings.host_timeout, 1);
    if leaves_host(socket) { socket.watch_host(timers.keep_alive, timers.silence) } else { Ok(()) }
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
