//! Sockets on the pretend network.

use std::any::Any;
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::io_errors::closed;
use super::poller::Interest;
use super::records::{ByteStream, Records};
use super::simulated::descriptors::Fd;
use super::simulated::kernel::{self, Kernel, with_kernel};
use super::simulated::network::KeepAlive;

#[derive(Debug)]
pub(crate) struct Socket {
    pub(super) fd: Fd,
    pub records: Records,
}

/// Makes a call before which the thread may lose the processor.
fn system_call<T>(call: impl FnOnce(&mut Kernel) -> T) -> T {
    kernel::preempt();
    with_kernel(call)
}

impl Socket {
    pub(super) fn from_fd(fd: Fd) -> Self {
        Self { fd, records: Records::default() }
    }

    pub fn listen(address: SocketAddr) -> io::Result<Self> {
        system_call(|kernel| kernel.listen(address)).map(Self::from_fd)
    }

    /// A pretend host has one address that others can reach.
    pub fn accept_only_at(&mut self, _addresses: &[IpAddr]) {}

    pub fn accept(&self) -> io::Result<Self> {
        system_call(|kernel| kernel.accept(self.fd)).map(Self::from_fd)
    }

    pub fn dial(address: SocketAddr) -> io::Result<Self> {
        system_call(|kernel| kernel.dial(address)).map(Self::from_fd)
    }

    pub fn connected(&self) -> io::Result<()> {
        system_call(|kernel| kernel.connected(self.fd))
    }

    pub fn local(&self) -> io::Result<SocketAddr> {
        with_kernel(|kernel| kernel.local_address(self.fd))
    }

    pub fn peer(&self) -> io::Result<SocketAddr> {
        with_kernel(|kernel| kernel.peer_address(self.fd))
    }

    pub fn set_tcp_nodelay(&self, _is_prompt: bool) -> io::Result<()> {
        Ok(())
    }

    pub fn stop_pacing(&self) {}

    /// The pretend network alters no bytes, so this is only ever called on a connection that has ended.
    pub fn reset_on_close(&self) {}

    pub fn keep_alive(&self, period: Duration, limit: Duration) -> io::Result<()> {
        with_kernel(|kernel| kernel.set_keep_alive(self.fd, KeepAlive { period, limit, limits_sending: false }));
        Ok(())
    }

    pub fn watch_host(&self, period: Duration, limit: Duration) -> io::Result<()> {
        with_kernel(|kernel| kernel.set_keep_alive(self.fd, KeepAlive { period, limit, limits_sending: true }));
        Ok(())
    }

    pub fn write(&self, head: &[u8], data: &[u8]) -> io::Result<usize> {
        self.records.write(self, head, data)
    }

    pub fn read(&self, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        self.records.read(self, head, tail)
    }

    pub fn peek_byte(&self) -> io::Result<u8> {
        self.peek()
    }

    pub fn interest(&self, is_writing: bool) -> Interest {
        Interest { fd: self.fd, is_writing }
    }

    /// Passes `parcel` to the other end of a local socket, where a real one passes descriptors.
    pub(super) fn send_parcel(&self, parcel: impl Any) -> io::Result<()> {
        system_call(|kernel| kernel.pass_parcel(self.fd, Box::new(parcel)))
    }

    pub(super) fn receive_parcel<T: Any>(&self) -> io::Result<T> {
        self.read(&mut [0], &mut [])?;
        let parcel = with_kernel(|kernel| kernel.take_parcel(self.fd)).ok_or_else(closed)?;
        parcel.downcast().map(|parcel| *parcel).map_err(|_| closed())
    }
}

impl ByteStream for Socket {
    fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        system_call(|kernel| kernel.write(self.fd, parts))
    }

    fn receive(&self, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        match system_call(|kernel| kernel.read(self.fd, head, tail))? {
            0 => Err(closed()),
            read => Ok(read),
        }
    }

    fn peek(&self) -> io::Result<u8> {
        system_call(|kernel| kernel.peek(self.fd))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        system_call(|kernel| kernel.close(self.fd));
    }
}
