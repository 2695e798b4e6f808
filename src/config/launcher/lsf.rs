//! Identifies a job step that LSF's `jsrun` started, and finds its first compute node.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use super::launch::{JobSpread, Launch, VariableLookup, bare_host};
use super::placement::JobAddress;
use crate::Result;
use crate::config::text::HostPort;

/// Two host names fit in this many bytes.
const LONGEST_HEAD: u64 = 1024;

/// jsrun sets Open MPI's variables too. If they give another size, an `mpirun` is running inside it.
pub(super) fn is_launch(_sign: &str, _value: &str, lookup: VariableLookup) -> Result<bool> {
    let open_mpi_size = lookup("OMPI_COMM_WORLD_SIZE")?;
    Ok(open_mpi_size.is_none() || open_mpi_size == lookup("JSM_NAMESPACE_SIZE")?)
}

pub(super) fn job(launch: &Launch, ranks: usize) -> Result<JobAddress> {
    let key = launch.id()?;
    if key.trim().is_empty() {
        return Err(launch.needs_address("neither LSB_JOBID nor PMIX_NAMESPACE is set"));
    }
    let JobSpread::MaybeWider { why } = launch.spread(ranks)? else { return Ok(JobAddress::on_this_host(key)) };
    if let Some(host) = launch.master_address()? {
        return Ok(JobAddress::new(host, key));
    }
    let Some(path) = launch.variable("LSB_DJOB_RANKFILE")? else { return Err(launch.needs_address(why)) };
    let host = first_compute_node(&path)
        .map_err(|cause| launch.needs_address(format_args!("LSB_DJOB_RANKFILE={path:?} {cause}")))?;
    launch.check_rank_0_is_on(&host)?;
    Ok(JobAddress::new(host, key))
}

/// Reads LSF's list of hosts at `path`. An error is a clause about that file.
fn first_compute_node(path: &str) -> Result<HostPort, String> {
    let file = File::open(path).map_err(|cause| format!("cannot be read ({cause})"))?;
    // The first line is the launch node, which runs the batch script and no task.
    let line = BufReader::new(file.take(LONGEST_HEAD)).lines().nth(1).and_then(Result::ok);
    line.as_deref().and_then(bare_host).ok_or_else(|| "names no compute node".into())
}
