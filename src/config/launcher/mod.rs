//! Reads this process's rank, and where its job's rendezvous is, from the variables that launchers set.
//!
//! `table` describes each launcher, `launch` reads the variables of one, and this file decides which of them numbers
//! the ranks. Launchers nest, as when `srun` starts torchrun, so a process may have the variables of several.

mod flux;
mod launch;
mod lsf;
mod mpi;
mod pals;
mod placement;
mod sagemaker;
mod slurm;
mod table;
#[cfg(test)]
mod tests;
mod torchrun;

use launch::{Launch, Numbers, VariableLookup};
pub(crate) use placement::{JobAddress, Placement, StandIn};
pub(crate) use slurm::node_address as slurm_node_address;
use table::{BARE_RANK, INNERMOST, INSIDE_SRUN, LAST_RESORTS, Launcher, SCHEDULERS, SRUN};

use super::text::{self, HostPort};
use crate::{Error, Result};

/// The variables of `nccl-stub run`.
pub(crate) const RANK: &str = "NCCL_STUB_RANK";
pub(crate) const RANKS: &str = "NCCL_STUB_RANKS";
pub(crate) const JOB: &str = "NCCL_STUB_JOB";

/// This process's placement, or `None` if no launcher started it.
pub(crate) fn placement() -> Result<Option<Placement>> {
    placement_in(&text::variable)
}

/// The part of the placement that needs no search for the rendezvous.
pub(crate) fn numbers() -> Result<Option<Numbers>> {
    let Some(chosen) = detect(&text::variable)? else { return Ok(None) };
    Ok(Some(chosen.launch.numbers()?))
}

/// The address that the user gave the rendezvous, if any.
pub(crate) fn named_address() -> Result<Option<HostPort>> {
    launch::named_address(&text::variable)
}

/// The job of the ranks that join by an id which only names `address`.
pub(crate) fn job_at(address: HostPort) -> Result<JobAddress> {
    let random_key = text::variable(JOB)?.filter(|key| is_random(key));
    Ok(JobAddress { random_key, ..JobAddress::new(address, String::new()) })
}

/// Whether `key` has the form of one that a launcher drew: 128 bits or more, in hexadecimal.
fn is_random(key: &str) -> bool {
    // Open MPI writes its key in two halves, with a dash between.
    hex::decode(key.replacen('-', "", 1)).is_ok_and(|bytes| bytes.len() >= 16)
}

fn placement_in(lookup: VariableLookup) -> Result<Option<Placement>> {
    let Some(chosen) = detect(lookup)? else { return Ok(None) };
    Ok(Some(chosen.placement()?))
}

/// The launcher that numbers the ranks.
struct Chosen<'a> {
    launch: Launch<'a>,
    /// Tells this job from others with the same variables, where an outer launcher started just these ranks.
    outer_id: String,
}

impl<'a> From<Launch<'a>> for Chosen<'a> {
    fn from(launch: Launch<'a>) -> Self {
        Self { launch, outer_id: String::new() }
    }
}

/// Finds the launcher that numbers the ranks, from the innermost to the least certain.
fn detect(lookup: VariableLookup<'_>) -> Result<Option<Chosen<'_>>> {
    if let Some(launch) = first_of(INNERMOST, lookup)? {
        return Ok(Some(launch.into()));
    }
    Ok(match (first_of(&[BARE_RANK], lookup)?, scheduler(lookup)?) {
        (Some(bare), Some(scheduler)) => Some(choose(bare, scheduler)?),
        (Some(only), None) | (None, Some(only)) => Some(only.into()),
        (None, None) => first_of(LAST_RESORTS, lookup)?.map(Chosen::from),
    })
}

/// Finds the first of `launchers` whose variables show that it started this process.
fn first_of<'a>(launchers: &'static [Launcher], lookup: VariableLookup<'a>) -> Result<Option<Launch<'a>>> {
    for launcher in launchers {
        for &sign in launcher.signs {
            if let Some(value) = lookup(sign)?
                && (launcher.is_launch)(sign, &value, lookup)?
            {
                return Ok(Some(Launch { launcher, sign, lookup }));
            }
        }
    }
    Ok(None)
}

/// Finds the scheduler or `mpirun` that started this process. A lone task of `srun` is often only the shell from which
/// another launcher was run, so that launcher is preferred.
fn scheduler(lookup: VariableLookup<'_>) -> Result<Option<Launch<'_>>> {
    let Some(launch) = first_of(SCHEDULERS, lookup)? else { return Ok(None) };
    let is_lone_task = launch.launcher.name == SRUN.name && launch.is_of_one_rank();
    if is_lone_task && let Some(inner) = first_of(INSIDE_SRUN, lookup)? {
        // srun's own plugins set these variables too, and then agree with it.
        if !inner.is_of_one_rank() {
            return Ok(Some(inner));
        }
    }
    Ok(Some(launch))
}

/// Decides between a `RANK` that torchrun did not set, and the like of `mpirun` or `srun`. A script under the launcher
/// may have set it, or a platform may have set it for the whole pod. Only the sizes count, so that all ranks decide
/// alike.
fn choose<'a>(bare: Launch<'a>, scheduler: Launch<'a>) -> Result<Chosen<'a>> {
    let Ok(tasks) = scheduler.size() else { return Ok(bare.into()) };
    let Some(ranks) = bare.number("WORLD_SIZE")? else { return Ok(scheduler.into()) };
    if ranks == tasks.ranks {
        // Scripts copy one MASTER_PORT from each other, and the scheduler may put two of their jobs on one node.
        return Ok(Chosen { launch: bare, outer_id: scheduler.id()? });
    }
    // Each task starts several ranks.
    if ranks > tasks.ranks {
        return Ok(bare.into());
    }
    let starts_many_jobs = scheduler.launcher.starts_many_jobs;
    // A platform has numbered the whole pod as a world of one, and `mpirun` runs inside it.
    if ranks == 1 && !starts_many_jobs {
        return Ok(scheduler.into());
    }
    // A script has divided the tasks among smaller jobs.
    if ranks >= 2 && starts_many_jobs {
        return Ok(bare.into());
    }
    Err(Error::config(format_args!(
        "RANK is set with WORLD_SIZE={ranks}, but {} says {tasks}: unset RANK for one job of {}, or number the \
         ranks with {RANK} and {RANKS}",
        scheduler.launcher.name, tasks.ranks
    )))
}

impl Chosen<'_> {
    fn placement(&self) -> Result<Placement> {
        let launcher = self.launch.launcher;
        let Numbers { rank, ranks, local_rank } = self.launch.numbers()?;
        let mut address = self.address(ranks)?;
        if let Some(name) = launcher.random_key {
            address.random_key = self.launch.variable(name)?.filter(|key| is_random(key));
        }
        address.rank_variable = Some(launcher.rank);
        address.may_span_hosts = self.may_span_hosts(ranks)?;
        Ok(Placement { launcher: launcher.name, rank, ranks, local_rank, address })
    }

    /// Where the rendezvous is: at the address that the user gave, or else where the launcher puts rank 0.
    fn address(&self, ranks: usize) -> Result<JobAddress> {
        let Self { launch, outer_id } = self;
        if let Some(address) = launch::named_address(launch.lookup)? {
            return Ok(JobAddress::new(address, String::new()));
        }
        // A rank that is alone needs nothing more from its launcher.
        if ranks == 1 {
            return Ok(JobAddress::on_this_host(format!("alone {}", std::process::id())));
        }
        let address = (launch.launcher.job)(launch, ranks)?;
        Ok(JobAddress { key: format!("{} {}{outer_id}", launch.launcher.name, address.key), ..address })
    }

    /// Whether the launcher's variables suggest that some ranks are on other hosts.
    fn may_span_hosts(&self, ranks: usize) -> Result<bool> {
        let Some(name) = self.launch.launcher.local_ranks else { return Ok(false) };
        match self.launch.number(name)? {
            Some(local_ranks) => Ok(local_ranks < ranks),
            // Kubeflow's operators have told the first pod "localhost", and say nothing of hosts.
            None => Ok(self.launch.variable("KUBERNETES_SERVICE_HOST")?.is_some()),
        }
    }
}
