//! Identifies a job under MPICH's `mpiexec`, which puts no job id in the environment.

use super::{Launch, localhost};
use crate::Result;
use crate::text::HostPort;

/// One proxy process starts all of a job's ranks on a host, and makes the socket in each one's `PMI_FD`.
/// Speaking PMI on that socket would disturb an MPI library in the same process, so only its maker is asked for.
pub(super) fn job(launch: &Launch, ranks: usize) -> Result<(HostPort, String)> {
    launch.require_one_host("MPI_LOCALNRANKS", ranks)?;
    let descriptor = launch.parsed("PMI_FD", "a file descriptor", |number| number.parse().ok())?;
    match socket_maker(launch.present("PMI_FD", descriptor)?) {
        Ok(proxy) => Ok((localhost(), proxy.to_string())),
        Err(cause) => Err(launch.needs_address(format_args!("PMI_FD does not lead to mpiexec ({cause})"))),
    }
}

/// The id of the process that made a socket pair which this process inherited.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn socket_maker(descriptor: i32) -> std::io::Result<u32> {
    let mut maker = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of_val(&maker) as libc::socklen_t;
    // SAFETY: the kernel checks the descriptor, and writes at most `size` bytes.
    match unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut maker).cast(), &mut size)
    } {
        0 if maker.pid > 0 => Ok(maker.pid as u32),
        0 => Err(std::io::Error::other("its maker is not visible from this process")),
        _ => Err(std::io::Error::last_os_error()),
    }
}

#[cfg(not(target_os = "linux"))]
fn socket_maker(_descriptor: i32) -> std::io::Result<u32> {
    Err(std::io::ErrorKind::Unsupported.into())
}
