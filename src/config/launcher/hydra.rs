//! Identifies a job under MPICH's `mpiexec`, which puts no job id in the environment.

use super::{Launch, localhost};
use crate::config::text::HostPort;
use crate::{Result, os};

/// One proxy process starts all of a job's ranks on a host, and makes the socket in each one's `PMI_FD`.
/// Speaking PMI on that socket would disturb an MPI library in the same process, so only its maker is asked for.
pub(super) fn job(launch: &Launch, ranks: usize) -> Result<(HostPort, String)> {
    launch.require_one_host("MPI_LOCALNRANKS", ranks)?;
    let descriptor = launch.parsed("PMI_FD", "a file descriptor", |number| number.parse().ok())?;
    match os::socket_maker(launch.present("PMI_FD", descriptor)?) {
        Ok(proxy) => Ok((localhost(), proxy.to_string())),
        Err(cause) => Err(launch.needs_address(format_args!("PMI_FD does not lead to mpiexec ({cause})"))),
    }
}
