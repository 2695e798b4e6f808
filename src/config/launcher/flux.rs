//! Finds the first node of a job that `flux run` or `flux submit` started.

use std::time::Duration;

use super::launch::{Launch, bare_host};
use super::placement::JobAddress;
use crate::config::text::HostPort;
use crate::{Result, os};

/// How long Flux has to say which nodes the job has.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

pub(super) fn job(launch: &Launch, _ranks: usize) -> Result<JobAddress> {
    launch.required("FLUX_JOB_ID")?;
    let key = launch.id()?;
    if launch.number("FLUX_JOB_NNODES")? == Some(1) {
        return Ok(JobAddress::on_this_host(key));
    }
    if let Some(host) = launch.master_address()? {
        return Ok(JobAddress::new(host, key));
    }
    let host =
        first_node().map_err(|cause| launch.needs_address(format_args!("`flux hostlist` gives no host ({cause})")))?;
    launch.check_rank_0_is_on(&host)?;
    Ok(JobAddress::new(host, key))
}

/// Asks Flux for the first node of this process's job. An error says why there is no answer.
fn first_node() -> Result<HostPort, String> {
    let output = os::output_of("flux", &["hostlist", "--nth=0", "local"], ANSWER_LIMIT);
    let output = output.map_err(|cause| cause.to_string())?;
    bare_host(&output).ok_or_else(|| format!("it printed {output:?}"))
}
