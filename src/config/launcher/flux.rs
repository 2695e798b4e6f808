//! Finds the first node of a job that `flux run` or `flux submit` started.

use std::time::Duration;

use super::launch::{Launch, bare_host};
use super::placement::JobAddress;
use crate::{Result, os};

/// How long Flux has to say which nodes the job has.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) fn job(launch: &Launch, _ranks: usize) -> Result<JobAddress> {
    launch.required("FLUX_JOB_ID")?;
    let key = launch.id()?;
    if launch.number("FLUX_JOB_NNODES")? == Some(1) {
        return Ok(JobAddress::on_this_host(key));
    }
    if let Some(host) = launch.master_address()? {
        return Ok(JobAddress::new(host, key));
    }
    let failed = |cause: &str| launch.needs_address(format_args!("`flux hostlist` gives no host ({cause})"));
    let output = os::output_of("flux", &["hostlist", "--nth=0", "local"], PATIENCE);
    let output = output.map_err(|cause| failed(&cause.to_string()))?;
    let host = bare_host(&output).ok_or_else(|| failed(&format!("it printed {output:?}")))?;
    launch.check_rank_0_is_on(&host)?;
    Ok(JobAddress::new(host, key))
}
