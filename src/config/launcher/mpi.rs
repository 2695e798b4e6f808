//! Identifies a job under Open MPI's or MPICH's `mpirun`. Neither says where rank 0 is.

use super::launch::Launch;
use super::placement::JobAddress;
use crate::{Result, os};

pub(super) const OPEN_MPI_4_KEY: &str = "OMPI_MCA_orte_precondition_transports";

pub(super) fn open_mpi_job(launch: &Launch, ranks: usize) -> Result<JobAddress> {
    // Open MPI 4's namespace has only 16 bits that vary, but it also gives each job a random number.
    let random = launch.optional(OPEN_MPI_4_KEY)?;
    let key = || Ok(format!("{} {random}", launch.required("PMIX_NAMESPACE")?));
    let Some(obstacle) = beyond_this_host(launch, "OMPI_COMM_WORLD_LOCAL_SIZE", ranks)? else {
        return key().map(JobAddress::on_this_host);
    };
    // Users who also run PyTorch under mpirun pass this on already.
    match launch.host("MASTER_ADDR")?.filter(|host| !host.is_loopback()) {
        Some(host) => Ok(JobAddress::new(host, key()?)),
        None => Err(launch.needs_address(obstacle)),
    }
}

/// MPICH puts no job id in the environment. One proxy process starts all of a job's ranks on a host, and makes the
/// socket in each one's `PMI_FD`. Speaking PMI on that socket would disturb an MPI library in the same process, so
/// only its maker is asked for.
pub(super) fn mpich_job(launch: &Launch, ranks: usize) -> Result<JobAddress> {
    if let Some(obstacle) = beyond_this_host(launch, "MPI_LOCALNRANKS", ranks)? {
        return Err(launch.needs_address(obstacle));
    }
    let descriptor = launch.parsed("PMI_FD", "a file descriptor", |number| number.parse().ok())?;
    match os::socket_maker(launch.present("PMI_FD", descriptor)?) {
        Ok(proxy) => Ok(JobAddress::on_this_host(proxy.to_string())),
        Err(cause) => Err(launch.needs_address(format_args!("PMI_FD does not lead to mpiexec ({cause})"))),
    }
}

/// Why the job cannot be taken to be on this host alone.
fn beyond_this_host(launch: &Launch, local_ranks: &str, ranks: usize) -> Result<Option<String>> {
    Ok(match launch.number(local_ranks)? {
        Some(local) if local == ranks => None,
        Some(local) => Some(format!("only {local} of the {ranks} ranks are on this host")),
        None => Some(format!("{local_ranks} is not set")),
    })
}
