//! Tells a step started by `srun` from a batch script, and finds the step's first node.

use super::{Launch, bare_host, localhost};
use crate::Result;
use crate::config::text::HostPort;

/// Ids from here up are Slurm's own steps, such as the shell of `salloc`.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// A batch script has task number 0 and no step id, though it is not a rank.
pub(super) fn is_launch(sign: &str, value: &str) -> bool {
    match sign {
        "SLURM_PROCID" => value != "0",
        _ => !value.parse().is_ok_and(|step: i64| step < 0 || step >= FIRST_SPECIAL_STEP.into()),
    }
}

pub(super) fn job(launch: &Launch, _ranks: usize) -> Result<(HostPort, String)> {
    let key = format!("{}.{}", launch.required("SLURM_JOB_ID")?, launch.required("SLURM_STEP_ID")?);
    let host = launch.parsed("SLURM_STEP_NODELIST", "a list of nodes such as gpu[01-04,07]", meeting_host)?;
    Ok((launch.present("SLURM_STEP_NODELIST", host)?, key))
}

/// The first node of a compressed list, which runs task 0, or `localhost` if there is no other.
fn meeting_host(list: &str) -> Option<HostPort> {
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
    let first = bare_host(&first)?;
    Some(if several || rest.contains(',') { first } else { localhost() })
}
