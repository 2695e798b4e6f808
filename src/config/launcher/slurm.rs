//! Tells a step started by `srun` from a batch script, and finds the step's first node.

use std::io;
use std::time::Duration;

use super::launch::{Launch, bare_host};
use super::placement::JobAddress;
use crate::config::text::HostPort;
use crate::{Result, os};

/// Ids from here up are Slurm's own steps, such as the shell of `salloc`.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// How long `scontrol` has to answer. The question is asked again for as long as the join lasts.
const PATIENCE: Duration = Duration::from_secs(60);

/// A batch script has task number 0 and no step id, though it is not a rank.
pub(super) fn is_launch(sign: &str, value: &str) -> bool {
    match sign {
        "SLURM_PROCID" => value != "0",
        _ => !value.parse().is_ok_and(|step: i64| step < 0 || step >= FIRST_SPECIAL_STEP.into()),
    }
}

pub(super) fn job(launch: &Launch, _ranks: usize) -> Result<JobAddress> {
    let key = format!("{}.{}", launch.required("SLURM_JOB_ID")?, launch.required("SLURM_STEP_ID")?);
    let nodes = launch.parsed("SLURM_STEP_NODELIST", "a list of nodes such as gpu[01-04,07]", first_node)?;
    let (first, has_others) = launch.present("SLURM_STEP_NODELIST", nodes)?;
    if !has_others {
        return Ok(JobAddress::on_this_host(key));
    }
    // The list is sorted, whatever order these steps give their tasks, and nothing says where task 0 is.
    let is_irregular =
        launch.number("SLURM_HET_SIZE")?.is_some() || launch.optional("SLURM_DISTRIBUTION")?.starts_with("arbitrary");
    let is_first_task = || -> Result<bool> {
        let is_on_first = launch.required("SLURMD_NODENAME")? == first.host;
        Ok(is_on_first && launch.number("SLURM_LOCALID")? == Some(0))
    };
    let opens = is_irregular.then(is_first_task).transpose()?;
    Ok(JobAddress { is_slurm_node: true, opens, ..JobAddress::new(first, key) })
}

/// The address that Slurm has for a node. No variable holds it, and `slurm.conf` need not either.
pub(crate) fn node_address(node: &str) -> io::Result<String> {
    let fail = |cause: &str| {
        io::Error::other(format!(
            "`scontrol show node {node}` gives no address ({cause}), so NCCL_STUB_RENDEZVOUS may be needed"
        ))
    };
    let text =
        os::output_of("scontrol", &["show", "node", "--", node], PATIENCE).map_err(|cause| fail(&cause.to_string()))?;
    let address = text.split_whitespace().find_map(|field| bare_host(field.strip_prefix("NodeAddr=")?));
    address.map(|address| address.host).ok_or_else(|| fail(text.lines().next().unwrap_or_default()))
}

/// The first node of a compressed list, and whether there are others.
fn first_node(list: &str) -> Option<(HostPort, bool)> {
    let (mut first, mut rest, mut several) = (String::new(), list, false);
    while let Some((text, tail)) = rest.split_once('[').filter(|(text, _)| !text.contains(',')) {
        let (ranges, tail) = tail.split_once(']')?;
        let number = ranges.split([',', '-']).next()?.trim();
        number.parse::<u64>().ok()?;
        several |= number != ranges.trim();
        first.extend([text, number]);
        rest = tail;
    }
    first.push_str(rest.split(',').next()?);
    // Slurm's own commands heed the letter case of a node's name.
    Some((HostPort { host: first.trim().to_owned(), ..bare_host(&first)? }, several || rest.contains(',')))
}
