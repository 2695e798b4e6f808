//! Identifies a job under Open MPI's or MPICH's `mpirun`. Neither says where rank 0 is.

use super::launch::{JobSpread, Launch, VariableLookup};
use super::placement::JobAddress;
use crate::{Result, os};

/// The variable in which Open MPI 4 gives its ranks a random key.
pub(super) const OPEN_MPI_4_KEY: &str = "OMPI_MCA_orte_precondition_transports";

pub(super) fn open_mpi_job(launch: &Launch, ranks: usize) -> Result<JobAddress> {
    let JobSpread::MaybeWider { why } = launch.spread(ranks)? else {
        return Ok(JobAddress::on_this_host(open_mpi_key(launch)?));
    };
    match launch.master_address()? {
        Some(host) => Ok(JobAddress::new(host, open_mpi_key(launch)?)),
        None => Err(launch.needs_address(why)),
    }
}

fn open_mpi_key(launch: &Launch) -> Result<String> {
    launch.required("PMIX_NAMESPACE")?;
    launch.id()
}

/// MPICH puts no job id in the environment. One proxy process starts all of a job's ranks on a host, and makes the
/// socket in each one's `PMI_FD`. Speaking PMI on that socket would disturb an MPI library in the same process, so
/// only its maker is asked for.
pub(super) fn mpich_job(launch: &Launch, ranks: usize) -> Result<JobAddress> {
    if let JobSpread::MaybeWider { why } = launch.spread(ranks)? {
        return Err(launch.needs_address(why));
    }
    let descriptor = launch.parsed("PMI_FD", "a file descriptor", |number| number.parse().ok())?;
    match os::socket_maker(launch.present("PMI_FD", descriptor)?) {
        Ok(proxy) => Ok(JobAddress::on_this_host(proxy.to_string())),
        Err(cause) => Err(launch.needs_address(format_args!("PMI_FD does not lead to mpiexec ({cause})"))),
    }
}

/// A program that calls `MPI_Init` with no launcher gets PMIx's variables too, and so does a task of srun.
pub(super) fn is_pmix_launch(_sign: &str, rank: &str, lookup: VariableLookup) -> Result<bool> {
    let namespace = lookup("PMIX_NAMESPACE")?.unwrap_or_default();
    let is_singleton = namespace.starts_with("singleton") || lookup("OMPI_MCA_ess")?.as_deref() == Some("singleton");
    let is_of_srun = namespace.starts_with("slurm.pmix.") && lookup("SLURM_STEP_ID")?.is_some();
    let may_be_no_launch = is_singleton || is_of_srun;
    // A rank other than 0 has peers in any case.
    Ok(rank != "0" || !may_be_no_launch)
}
