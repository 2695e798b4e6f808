//! Stand-ins for what only Linux offers. Processes then talk over TCP; threads still share memory.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};

use super::poller::{Interest, PollRegistration};
use super::socket::Socket;

/// Wakes a thread that polls it: a socket that sends to itself, since Windows can poll nothing else.
#[derive(Debug)]
pub(crate) struct Doorbell {
    /// Declared first, so that it ends before the descriptor is closed.
    registration: PollRegistration,
    socket: UdpSocket,
}

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        #[cfg(unix)]
        let socket = super::socket::clear_of_streams(socket)?;
        socket.connect(socket.local_addr()?)?;
        socket.set_nonblocking(true)?;
        Ok(Self { registration: PollRegistration::of(&socket), socket })
    }

    /// Makes the doorbell readable until it is [silenced](Self::silence).
    pub fn ring(&self) {
        let _ = self.socket.send(&[0]);
    }

    pub fn silence(&self) {
        while self.socket.recv(&mut [0]).is_ok() {}
    }

    pub fn interest(&self) -> Interest {
        self.registration.interest(false)
    }
}

#[derive(Debug)]
pub(crate) enum Mapping {}

impl Mapping {
    pub fn start(&self) -> *mut u8 {
        match *self {}
    }
}

fn unsupported<T>() -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "processes share memory only on Linux"))
}

pub(crate) fn listen_locally(_name: &str) -> io::Result<Socket> {
    unsupported()
}

pub(crate) fn dial_locally(_name: &str) -> io::Result<Socket> {
    unsupported()
}

pub(crate) fn offer_memory(_socket: &Socket, _len: usize, _bell: &Doorbell) -> io::Result<Mapping> {
    unsupported()
}

pub(crate) fn accept_memory(_socket: &Socket, _len: usize) -> io::Result<(Mapping, Doorbell)> {
    unsupported()
}

pub(crate) fn send_doorbell(_socket: &Socket, _bell: &Doorbell) -> io::Result<()> {
    unsupported()
}

pub(crate) fn receive_doorbell(_socket: &Socket) -> io::Result<Doorbell> {
    unsupported()
}

/// With nothing to tell hosts apart, all ranks count as neighbours, which only makes waits less eager.
pub(crate) fn kernel_identity() -> String {
    String::new()
}

pub(crate) fn network_namespace() -> String {
    String::new()
}

pub(crate) fn usable_processors() -> Vec<usize> {
    (0..std::thread::available_parallelism().map_or(1, usize::from)).collect()
}

pub(crate) fn current_processor() -> Option<usize> {
    None
}

pub(crate) fn cache_size(_level: usize) -> Option<usize> {
    None
}
