//! Shared memory, doorbells and facts about the host, on the pretend kernel.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::interfaces::NetworkInterface;
use super::io_errors::closed;
use super::pages::Pages;
use super::poller::Interest;
use super::simulated::descriptors::{Fd, Object};
use super::simulated::kernel::{self, Process, with_kernel};
use super::simulated::network::{Host, Network};
use super::socket::Socket;

#[derive(Debug)]
pub(crate) struct Doorbell(Fd);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(with_kernel(|kernel| kernel.open(kernel.process(), Object::Doorbell { is_rung: false }))))
    }

    pub fn ring(&self) {
        kernel::preempt();
        with_kernel(|kernel| kernel.set_rung(self.0, true));
    }

    pub fn silence(&self) {
        kernel::preempt();
        with_kernel(|kernel| kernel.set_rung(self.0, false));
    }

    pub fn interest(&self) -> Interest {
        Interest { fd: self.0, is_writing: false }
    }
}

#[derive(Debug)]
pub(crate) struct Mapping {
    pages: Arc<Pages>,
    process: Process,
}

impl Mapping {
    fn of(pages: Arc<Pages>) -> Self {
        let process = with_kernel(|kernel| kernel.process());
        with_kernel(|kernel| kernel.processes[process.0].mapped_bytes += pages.len());
        Self { pages, process }
    }

    pub fn start(&self) -> *mut u8 {
        self.pages.start()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        with_kernel(|kernel| kernel.processes[self.process.0].mapped_bytes -= self.pages.len());
    }
}

pub(crate) fn listen_locally(name: &str) -> io::Result<Socket> {
    with_kernel(|kernel| kernel.listen_locally(name)).map(Socket::from_fd)
}

pub(crate) fn dial_locally(name: &str) -> io::Result<Socket> {
    kernel::preempt();
    with_kernel(|kernel| kernel.dial_locally(name)).map(Socket::from_fd)
}

pub(crate) fn offer_memory(socket: &Socket, len: usize, bell: &Doorbell) -> io::Result<Mapping> {
    let pages = Arc::new(Pages::new(len)?);
    socket.send_parcel((pages.clone(), Doorbell(bell.0)))?;
    Ok(Mapping::of(pages))
}

pub(crate) fn accept_memory(socket: &Socket, len: usize) -> io::Result<(Mapping, Doorbell)> {
    let (pages, bell): (Arc<Pages>, Doorbell) = socket.receive_parcel()?;
    assert_eq!(pages.len(), len, "the two ends of a link disagree on its size");
    Ok((Mapping::of(pages), bell))
}

pub(crate) fn send_doorbell(socket: &Socket, bell: &Doorbell) -> io::Result<()> {
    socket.send_parcel(Doorbell(bell.0))
}

pub(crate) fn receive_doorbell(socket: &Socket) -> io::Result<Doorbell> {
    socket.receive_parcel()
}

/// Shared buffers lie in real files, since a failing call relies on how the real kernel maps them.
pub(super) fn memory_file(len: usize) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("nccl-stub", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.set_len(len as u64)?;
    Ok(file)
}

pub(super) fn send_descriptors(socket: &Socket, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let copies = descriptors.iter().map(BorrowedFd::try_clone_to_owned);
    socket.send_parcel(copies.collect::<io::Result<Vec<_>>>()?)
}

pub(super) fn receive_descriptors<const N: usize>(socket: &Socket) -> io::Result<[OwnedFd; N]> {
    socket.receive_parcel::<Vec<OwnedFd>>()?.try_into().map_err(|_| closed())
}

fn own_host() -> Host {
    with_kernel(|kernel| kernel.network.host(kernel.host()))
}

pub(crate) fn kernel_identity() -> String {
    with_kernel(|kernel| kernel.host()).to_string()
}

pub(crate) fn network_namespace() -> String {
    String::new()
}

pub(crate) fn usable_processors() -> Vec<usize> {
    (0..own_host().processors).collect()
}

pub(crate) fn current_processor() -> Option<usize> {
    None
}

pub(crate) fn cache_size(level: usize) -> Option<usize> {
    Some(if level == 2 { own_host().cache_bytes } else { 16 * own_host().cache_bytes })
}

pub(crate) fn cpu_quota() -> Option<super::CpuQuota> {
    None
}

pub(crate) fn memory_limits() -> Vec<super::MemoryLimit> {
    Vec::new()
}

/// All pretend processes are one user's.
pub(crate) fn can_recognise_user() -> bool {
    true
}

pub(crate) fn is_same_user(_socket: &Socket) -> bool {
    true
}

pub(crate) fn network_interfaces() -> io::Result<Vec<NetworkInterface>> {
    let own = Network::address_of(with_kernel(|kernel| kernel.host()));
    let interface = |name: &str, address| NetworkInterface { name: name.to_owned(), address, prefix: 8, is_up: true };
    Ok(vec![interface("lo", Ipv4Addr::LOCALHOST.into()), interface("eth0", own)])
}

pub(crate) fn variable(name: &str) -> Option<OsString> {
    with_kernel(|kernel| kernel.processes[kernel.process().0].variables.get(name).map(OsString::from))
}
