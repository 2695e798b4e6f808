//! Identifies a job step that LSF's `jsrun` started, and finds its first compute node.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use super::launch::{Launch, Lookup, bare_host};
use super::placement::JobAddress;
use crate::Result;

/// Two host names fit in this many bytes.
const LONGEST_HEAD: u64 = 1024;

/// jsrun sets Open MPI's variables too. If they give another size, an `mpirun` is running inside it.
pub(super) fn is_launch(_sign: &str, _value: &str, lookup: Lookup) -> Result<bool> {
    let open_mpi_size = lookup("OMPI_COMM_WORLD_SIZE")?;
    Ok(open_mpi_size.is_none() || open_mpi_size == lookup("JSM_NAMESPACE_SIZE")?)
}

pub(super) fn job(launch: &Launch, ranks: usize) -> Result<JobAddress> {
    let key = launch.id()?;
    if key.trim().is_empty() {
        return Err(launch.needs_address("neither LSB_JOBID nor PMIX_NAMESPACE is set"));
    }
    let Some(obstacle) = launch.beyond_this_host(ranks)? else { return Ok(JobAddress::on_this_host(key)) };
    if let Some(host) = launch.master_address()? {
        return Ok(JobAddress::new(host, key));
    }
    let Some(path) = (launch.lookup)("LSB_DJOB_RANKFILE")? else { return Err(launch.needs_address(obstacle)) };
    let unusable = |cause: &str| launch.needs_address(format_args!("LSB_DJOB_RANKFILE={path:?} {cause}"));
    let file = File::open(&path).map_err(|cause| unusable(&format!("cannot be read ({cause})")))?;
    // The first line is the launch node, which runs the batch script and no task.
    let line = BufReader::new(file.take(LONGEST_HEAD)).lines().nth(1).and_then(Result::ok);
    let host = line.as_deref().and_then(bare_host).ok_or_else(|| unusable("names no compute node"))?;
    launch.check_rank_0_is_on(&host)?;
    Ok(JobAddress::new(host, key))
}
