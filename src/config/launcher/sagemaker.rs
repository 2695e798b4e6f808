//! Reads a SageMaker training job, which runs its program once on each host.

use std::fs;
use std::path::PathBuf;

use serde::Deserialize;

use super::launch::{Launch, Numbers, VariableLookup, bare_host};
use super::placement::JobAddress;
use crate::{Error, Result};

/// The part of SageMaker's `resourceconfig.json` that places this host.
#[derive(Deserialize)]
struct ResourceConfig {
    current_host: String,
    /// The hosts are in the same order on every host, so a host's index is its rank.
    hosts: Vec<String>,
}

/// A job's name may be set for other reasons, so it counts only beside the file that SageMaker writes.
pub(super) fn is_launch(sign: &str, _value: &str, lookup: VariableLookup) -> Result<bool> {
    Ok(sign != "TRAINING_JOB_ARN" || resource_file(lookup)?.exists())
}

pub(super) fn numbers(launch: &Launch) -> Result<Numbers> {
    let ResourceConfig { current_host, hosts } = resources(launch)?;
    let Some(rank) = hosts.iter().position(|host| *host == current_host) else {
        return Err(Error::config(format_args!(
            "SageMaker's current host (SM_CURRENT_HOST) is {current_host:?}, which is not among its hosts (SM_HOSTS)"
        )));
    };
    Ok(Numbers { rank, ranks: hosts.len(), local_rank: Some(0) })
}

/// Each job has a network of its own, so its name only guards against a mistake.
pub(super) fn job(launch: &Launch, _ranks: usize) -> Result<JobAddress> {
    let first = resources(launch)?.hosts.first().and_then(|host| bare_host(host));
    let first = first.ok_or_else(|| launch.needs_address("the first of SM_HOSTS is not a host name"))?;
    Ok(JobAddress::new(first, launch.optional("TRAINING_JOB_NAME")?))
}

/// The training toolkit copies the file into variables. A container without the toolkit has only the file.
fn resources(launch: &Launch) -> Result<ResourceConfig> {
    if launch.sign != "TRAINING_JOB_ARN" {
        let accepts = r#"a JSON list such as ["algo-1","algo-2"]"#;
        let hosts = launch.parsed("SM_HOSTS", accepts, |text| serde_json::from_str(text).ok())?;
        let hosts = launch.present("SM_HOSTS", hosts)?;
        return Ok(ResourceConfig { current_host: launch.required("SM_CURRENT_HOST")?, hosts });
    }
    let path = resource_file(launch.lookup)?;
    let read = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    read.map_err(|cause| launch.needs_size(format_args!("{} cannot be read ({cause})", path.display())))
}

fn resource_file(lookup: VariableLookup) -> Result<PathBuf> {
    let folder = lookup("SM_INPUT_CONFIG_DIR")?.unwrap_or_else(|| "/opt/ml/input/config".into());
    Ok(PathBuf::from(folder).join("resourceconfig.json"))
}
