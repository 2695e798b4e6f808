//! Identifies a job by torchrun's variables, which Kubernetes operators and scripts set too.

use super::StandIn;
use super::launch::Launch;
use super::placement::JobAddress;
use crate::Result;

pub(super) fn job(launch: &Launch, ranks: usize) -> Result<JobAddress> {
    // torchrun's store holds this port on rank 0's host, so no other job there has it.
    // Beside a service called "master", Kubernetes sets the variable to the like of tcp://10.0.0.1:29500.
    let port = launch.parsed("MASTER_PORT", "a port", |port| port.rsplit(':').next()?.parse::<u16>().ok())?;
    let key = format!("{} {}", launch.present("MASTER_PORT", port)?, launch.optional("TORCHELASTIC_RUN_ID")?);
    if launch.number("LOCAL_WORLD_SIZE")? == Some(ranks) {
        // Each host's agent counts restarts for itself, so the count is common to all ranks only on one host.
        return Ok(JobAddress::on_this_host(format!("{key} {}", launch.optional("TORCHELASTIC_RESTART_COUNT")?)));
    }
    let stand_in = match launch.numbers()?.local_rank {
        None => StandIn::Nobody,
        Some(0) => StandIn::ThisProcess,
        Some(_) => StandIn::Another,
    };
    let host = launch.present("MASTER_ADDR", launch.host("MASTER_ADDR")?)?;
    Ok(JobAddress { stand_in, ..JobAddress::new(host, key) })
}
