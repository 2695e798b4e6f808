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
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

/// Whether the variable `sign` shows a task of `srun`. A batch script has task number 0 and no step id, though it is
/// not a rank.
pub(super) fn is_launch(sign: &str, value: &str) -> bool {
    if sign == "SLURM_PROCID" {
        return value != "0";
    }
    // Slurm may print the id of a special step as a negative number.
    let is_special_step = value.parse().is_ok_and(|step: i64| step < 0 || step >= FIRST_SPECIAL_STEP.into());
    !is_special_step
}

pub(super) fn job(launch: &Launch, _ranks: usize) -> Result<JobAddress> {
    let key = format!("{}.{}", launch.required("SLURM_JOB_ID")?, launch.required("SLURM_STEP_ID")?);
    let nodes = launch.parsed("SLURM_STEP_NODELIST", "a list of nodes such as gpu[01-04,07]", NodeList::parse)?;
    let NodeList { first, has_others } = launch.present("SLURM_STEP_NODELIST", nodes)?;
    if !has_others {
        return Ok(JobAddress::on_this_host(key));
    }
    // The list is sorted, whatever order these steps give their tasks, and nothing says where task 0 is.
    let is_irregular =
        launch.number("SLURM_HET_SIZE")?.is_some() || launch.optional("SLURM_DISTRIBUTION")?.starts_with("arbitrary");
    let opens = if is_irregular { Some(is_first_task_on(launch, &first)?) } else { None };
    Ok(JobAddress { is_slurm_node: true, opens, ..JobAddress::new(first, key) })
}

fn is_first_task_on(launch: &Launch, node: &HostPort) -> Result<bool> {
    let is_on_node = launch.required("SLURMD_NODENAME")? == node.host;
    Ok(is_on_node && launch.number("SLURM_LOCALID")? == Some(0))
}

/// Asks Slurm for the address that it has for a node. No variable holds it, and `slurm.conf` need not either.
pub(crate) fn node_address(node: &str) -> io::Result<String> {
    let output = os::output_of("scontrol", &["show", "node", "--", node], ANSWER_LIMIT);
    let output = output.map_err(|cause| no_address(node, &cause.to_string()))?;
    match output.split_whitespace().find_map(|field| bare_host(field.strip_prefix("NodeAddr=")?)) {
        Some(address) => Ok(address.host),
        None => Err(no_address(node, output.lines().next().unwrap_or_default())),
    }
}

fn no_address(node: &str, cause: &str) -> io::Error {
    io::Error::other(format!(
        "`scontrol show node {node}` gives no address ({cause}), so NCCL_STUB_RENDEZVOUS may be needed"
    ))
}

/// As much of a list of nodes as is needed to find the rendezvous.
struct NodeList {
    first: HostPort,
    has_others: bool,
}

impl NodeList {
    /// Reads a compressed list. For example, the first node of `rack[1-2]-gpu[03,07],login` is `rack1-gpu03`.
    fn parse(list: &str) -> Option<Self> {
        let mut name = String::new();
        let mut has_others = false;
        let mut rest = list;
        // Each turn takes the text up to a bracket, and the first number in that bracket.
        while let Some((text, after_text)) = rest.split_once('[') {
            // After a comma, the bracket is of a later name.
            if text.contains(',') {
                break;
            }
            let (ranges, after_bracket) = after_text.split_once(']')?;
            let first_number = ranges.split([',', '-']).next()?.trim();
            first_number.parse::<u64>().ok()?;
            has_others |= first_number != ranges.trim();
            name.push_str(text);
            name.push_str(first_number);
            rest = after_bracket;
        }
        name.push_str(rest.split(',').next()?);
        has_others |= rest.contains(',');

        let mut first = bare_host(&name)?;
        // Parsing has lowered the letter case, which Slurm's own commands heed.
        first.host = name.trim().to_owned();
        Some(Self { first, has_others })
    }
}
