//! What only Linux offers: anonymous shared memory passed over abstract sockets, and facts about the host.
//!
//! Neither has a name in any file system, so nothing is left behind and `/dev/shm` is not needed.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};
use once_cell::race::OnceBox;
use rustix::event::EventfdFlags;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use socket2::{Domain, SockAddr};

use super::io_errors::closed;
use super::poller::{Interest, PollRegistration};
use super::socket::{BACKLOG, Socket, clear_of_streams};

/// Wakes a thread that polls it. A peer process can ring it too.
#[derive(Debug)]
pub(crate) struct Doorbell {
    /// Declared first, so that it ends before the descriptor is closed.
    registration: PollRegistration,
    event: OwnedFd,
}

impl Doorbell {
    fn of(event: OwnedFd) -> Self {
        Self { registration: PollRegistration::of(&event), event }
    }

    pub fn new() -> io::Result<Self> {
        let event = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self::of(clear_of_streams(event)?))
    }

    /// Makes the doorbell readable until it is [silenced](Self::silence).
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }

    pub fn interest(&self) -> Interest {
        self.registration.interest(false)
    }
}

/// Memory that two processes share. It starts as zeros, aligned to a page.
#[derive(Debug)]
pub(crate) struct Mapping(MmapRaw);

impl Mapping {
    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    fn of(file: &File, len: usize) -> io::Result<Self> {
        // Touching a page past the end of the file would be a SIGBUS.
        if file.metadata()?.len() != len as u64 {
            return Err(io::Error::other("the shared memory has the wrong size"));
        }
        MmapOptions::new().len(len).map_raw(file).map(Self)
    }
}

/// Abstract sockets belong to a network namespace, so reaching one is the test for "same host".
fn address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0nccl-stub-{name}"))
}

pub(crate) fn listen_locally(name: &str) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX)?;
    socket.bind(&address(name)?)?;
    socket2::Socket::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Connects to the local listener `name`. `WouldBlock` means that the listener's queue is full.
pub(crate) fn dial_locally(name: &str) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX)?;
    socket.connect(&address(name)?)?;
    Ok(socket)
}

/// An anonymous file of `len` zeros, which no one can shorten.
pub(super) fn memory_file(len: usize) -> io::Result<File> {
    // A file size limit applies to this memory too, and passing it raises a signal.
    let size_limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if size_limit.is_some_and(|limit| limit < len as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let file = File::from(rustix::fs::memfd_create("nccl-stub", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    let file = clear_of_streams(file)?;
    file.set_len(len as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// Makes `len` bytes of shared memory, and sends them and `bell` to the other end of `socket`.
pub(crate) fn offer_memory(socket: &Socket, len: usize, bell: &Doorbell) -> io::Result<Mapping> {
    let file = memory_file(len)?;
    let mapping = Mapping::of(&file, len)?;
    send_descriptors(socket, &[file.as_fd(), bell.event.as_fd()])?;
    Ok(mapping)
}

/// Takes what [`offer_memory`] sent.
pub(crate) fn accept_memory(socket: &Socket, len: usize) -> io::Result<(Mapping, Doorbell)> {
    let [memory, bell] = receive_descriptors(socket)?;
    Ok((Mapping::of(&memory.into(), len)?, Doorbell::of(bell)))
}

pub(crate) fn send_doorbell(socket: &Socket, bell: &Doorbell) -> io::Result<()> {
    send_descriptors(socket, &[bell.event.as_fd()])
}

pub(crate) fn receive_doorbell(socket: &Socket) -> io::Result<Doorbell> {
    receive_descriptors(socket).map(|[bell]| Doorbell::of(bell))
}

/// The most descriptors that one message carries.
const MOST_DESCRIPTORS: usize = 2;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS));

/// Passes `descriptors` to the other end of a local `socket`.
///
/// `WouldBlock` means that this user has as many descriptors in flight as one process may have open.
pub(super) fn send_descriptors(socket: &Socket, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    debug_assert!(descriptors.len() <= MOST_DESCRIPTORS);
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    match rustix::net::sendmsg(&**socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL) {
        Err(rustix::io::Errno::TOOMANYREFS) => Err(io::ErrorKind::WouldBlock.into()),
        Err(errno) => Err(errno.into()),
        Ok(_) => Ok(()),
    }
}

/// Takes the `N` descriptors that [`send_descriptors`] passed.
pub(super) fn receive_descriptors<const N: usize>(socket: &Socket) -> io::Result<[OwnedFd; N]> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        rustix::net::recvmsg(&**socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    // The kernel drops the descriptors that this process has no free number for.
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    let descriptors = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    let descriptors = descriptors.flatten().map(clear_of_streams).collect::<io::Result<Vec<_>>>()?;
    // The end of the stream comes as a message with no descriptors.
    descriptors.try_into().map_err(|_| closed())
}

/// Text that is the same for all processes under one kernel, whatever their containers.
pub(crate) fn kernel_identity() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Text that tells one kernel's network namespaces apart.
pub(crate) fn network_namespace() -> String {
    fs::read_link("/proc/thread-self/ns/net").unwrap_or_default().to_string_lossy().into_owned()
}

/// The processors on which this thread may run.
pub(crate) fn usable_processors() -> Vec<usize> {
    let Ok(allowed) = rustix::thread::sched_getaffinity(None) else { return Vec::new() };
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|&processor| allowed.is_set(processor)).collect()
}

/// The processor on which this thread is running.
pub(crate) fn current_processor() -> Option<usize> {
    // rustix's version finds the vDSO by itself, which crashes under Valgrind.
    // SAFETY: the call takes no arguments.
    usize::try_from(unsafe { libc::sched_getcpu() }).ok()
}

/// The size in bytes of the cache at `level`, as one core sees it.
pub(crate) fn cache_size(level: usize) -> Option<usize> {
    // These cells never block, so a forked child cannot inherit one that is held.
    static SIZES: [OnceBox<Option<usize>>; 4] = [const { OnceBox::new() }; _];
    *SIZES.get(level)?.get_or_init(|| Box::new(read_cache_size(level)))
}

fn read_cache_size(level: usize) -> Option<usize> {
    // The first level has two entries, data and instructions, so from the second on the index is the level.
    let size = fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{level}/size")).ok()?;
    let kibibytes: usize = size.trim().strip_suffix('K')?.parse().ok()?;
    Some(kibibytes << 10)
}
