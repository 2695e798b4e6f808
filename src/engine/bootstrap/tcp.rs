//! Opens TCP listeners, and inspects and tunes TCP connections.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::config::Settings;
use crate::os::Socket;
use crate::protocol::Timers;
use crate::{Error, Result};

/// A TCP listener, and the port that it got.
pub struct BoundListener {
    pub socket: Socket,
    pub port: u16,
}

/// The ports to try for a listener. Port 0 lets the kernel choose.
pub fn allowed_ports(settings: &Settings) -> Vec<u16> {
    settings.ports.clone().unwrap_or(0..=0).collect()
}

/// Listens on the first free one of `ports`, at the first of `addresses` that this host has. With no addresses it
/// listens on every interface.
pub fn listen(addresses: &[IpAddr], ports: &[u16]) -> Result<BoundListener> {
    // The IPv6 wildcard takes IPv4 callers too. The IPv4 one is for hosts that have no IPv6.
    let wildcards = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let addresses = if addresses.is_empty() { &wildcards } else { addresses };
    let mut last_cause = io::Error::from(ErrorKind::AddrNotAvailable);
    for &address in addresses {
        for &port in ports {
            match bind(SocketAddr::new(address, port)) {
                Ok(listener) => return Ok(listener),
                Err(cause) => last_cause = cause,
            }
            // Any other error is about the address, so no other port would do better.
            if last_cause.kind() != ErrorKind::AddrInUse {
                break;
            }
        }
        // This host has the address, and every port there is taken.
        if last_cause.kind() == ErrorKind::AddrInUse {
            break;
        }
    }
    Err(listen_error(ports, last_cause))
}

fn bind(address: SocketAddr) -> io::Result<BoundListener> {
    let socket = Socket::listen(address)?;
    let port = socket.local()?.port();
    Ok(BoundListener { socket, port })
}

fn listen_error(ports: &[u16], cause: io::Error) -> Error {
    match ports {
        [0] => Error::system("listen on a TCP port", cause),
        [port] => Error::system(format_args!("listen on port {port}"), cause),
        [first, .., last] if cause.kind() == ErrorKind::AddrInUse => {
            Error::system(format_args!("listen on any port in {first}-{last}: the range is used up"), cause)
        }
        _ => Error::system("listen on any of the allowed ports", cause),
    }
}

/// The error for a connected socket that does not give the address of one of its ends.
pub fn unreadable_address(cause: io::Error) -> Error {
    Error::system("read a socket's address", cause)
}

/// Whether `socket` is a TCP connection to an address that is not this host's.
pub fn leaves_host(socket: &Socket) -> bool {
    let Ok(peer) = socket.peer() else { return false };
    let peer = peer.ip().to_canonical();
    !peer.is_loopback() && !socket.local().is_ok_and(|own| own.ip().to_canonical() == peer)
}

/// Sets up either end of a connection to the rendezvous. That connection cannot be made again, so it is given up only
/// after the longest silence that a host is allowed.
pub fn tune_for_rendezvous(socket: &Socket, settings: &Settings) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    let timers = Timers::new(settings.timeout, settings.host_timeout, 1);
    if leaves_host(socket) {
        socket.watch_host(timers.keep_alive, timers.silence)?;
    }
    Ok(())
}
