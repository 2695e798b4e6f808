//! Asks the kernel who is behind a socket.

use std::io;

use super::socket::Socket;

/// The process at the other end of a local socket. Its id is 0 if it is in a namespace that this one cannot see.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(super) fn credentials(descriptor: i32) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel checks the descriptor, and writes at most `size` bytes.
    let status =
        unsafe { libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size) };
    if status == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}

/// The id of the process that made a socket pair which this process inherited.
#[cfg(target_os = "linux")]
pub(crate) fn socket_maker(descriptor: i32) -> io::Result<u32> {
    match credentials(descriptor)?.pid {
        0 => Err(io::Error::other("its maker is not visible from this process")),
        maker => Ok(maker as u32),
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn socket_maker(_descriptor: i32) -> io::Result<u32> {
    Err(io::ErrorKind::Unsupported.into())
}

/// The id of the process that listens where a local `socket` has connected.
#[cfg(all(target_os = "linux", not(nccl_stub_simulated)))]
pub(super) fn listening_process(socket: &Socket) -> Option<u32> {
    socket_maker(std::os::fd::AsRawFd::as_raw_fd(&**socket)).ok()
}

#[cfg(any(not(target_os = "linux"), nccl_stub_simulated))]
pub(super) fn listening_process(_socket: &Socket) -> Option<u32> {
    None
}
