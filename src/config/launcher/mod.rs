//! Reads this process's rank, and where its job's rendezvous is, from the variables that launchers set.

mod launch;
mod mpi;
mod placement;
mod slurm;
#[cfg(test)]
mod tests;
mod torchrun;

use launch::{Launch, Lookup};
pub(crate) use placement::{JobAddress, Placement};
pub(crate) use slurm::node_address as slurm_node_address;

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
    let halves = key.split_once('-').unwrap_or((key, ""));
    hex::decode([halves.0, halves.1].concat()).is_ok_and(|bytes| bytes.len() >= 16)
}

fn placement_in(lookup: Lookup) -> Result<Option<Placement>> {
    let first_of = |launchers: &'static [Launcher]| launchers.iter().find_map(|it| it.detect(lookup).transpose());
    let chosen = match (first_of(INNERMOST), first_of(&[BARE_RANK]), first_of(SCHEDULERS)) {
        (None, Some(bare), Some(scheduler)) => Some(choose(bare?, scheduler?)),
        (innermost, bare, scheduler) => innermost.or(bare).or(scheduler).or_else(|| first_of(LAST_RESORTS)),
    };
    chosen.map(|detected| detected?.placement()).transpose()
}

/// Decides between a `RANK` that torchrun did not set, and `mpirun` or `srun`. A script under the launcher may have
/// set it, or a platform may have set it for the whole pod. Only the sizes count, so that all ranks decide alike.
fn choose<'a>(bare: Detected<'a>, scheduler: Detected<'a>) -> Result<Detected<'a>> {
    let Ok((size_name, tasks)) = scheduler.size() else { return Ok(bare) };
    let Some(ranks) = bare.launch.number("WORLD_SIZE")? else { return Ok(scheduler) };
    // srun is often used to start several small jobs, and mpirun hardly ever.
    match (ranks, scheduler.launcher.name == SRUN.name) {
        _ if ranks >= tasks => Ok(bare),
        (1, false) => Ok(scheduler),
        (2.., true) => Ok(bare),
        _ => Err(Error::config(format_args!(
            "RANK is set with WORLD_SIZE={ranks}, but {} says {size_name}={tasks}: unset RANK for one job of {tasks}, \
             or number the ranks with {RANK} and {RANKS}",
            scheduler.launcher.name
        ))),
    }
}

struct Launcher {
    name: &'static str,
    /// Variables of which any one shows that this launcher was meant, if `is_launch` accepts its value.
    signs: &'static [&'static str],
    is_launch: fn(&str, &str) -> bool,
    rank: &'static str,
    /// Names for the world size, best first.
    ranks: &'static [&'static str],
    local_rank: Option<&'static str>,
    /// How many ranks this host has.
    local_ranks: Option<&'static str>,
    /// Holds a key that the launcher draws for each job, and shows to no other user.
    random_key: Option<&'static str>,
    /// Finds the rendezvous, given the world size.
    job: fn(&Launch, usize) -> Result<JobAddress>,
}

/// Launchers nest, and ranks inherit the outer one's variables, so in each list the usual inner one comes first.
const INNERMOST: &[Launcher] = &[RUN, TORCHRUN];
const SCHEDULERS: &[Launcher] = &[OPEN_MPI, MPICH, SRUN];
const BARE_RANK: Launcher = Launcher { signs: &["RANK"], ..TORCHRUN };
/// srun sets the first too, and batch scripts export the second.
const LAST_RESORTS: &[Launcher] = &[
    Launcher { name: "PMI", signs: &["PMI_RANK", "PMI_SIZE"], ..MPICH },
    Launcher { signs: &["WORLD_SIZE", "LOCAL_RANK"], ..TORCHRUN },
];

const RUN: Launcher = Launcher {
    name: "nccl-stub run",
    signs: &[RANK, RANKS, JOB],
    is_launch: |_, _| true,
    rank: RANK,
    ranks: &[RANKS],
    local_rank: None,
    local_ranks: None,
    random_key: Some(JOB),
    job: |launch, _| launch.required(JOB).map(JobAddress::on_this_host),
};

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    signs: &["TORCHELASTIC_RUN_ID"],
    is_launch: |_, _| true,
    rank: "RANK",
    ranks: &["WORLD_SIZE"],
    local_rank: Some("LOCAL_RANK"),
    local_ranks: Some("LOCAL_WORLD_SIZE"),
    random_key: None,
    job: torchrun::job,
};

const OPEN_MPI: Launcher = Launcher {
    name: "Open MPI",
    signs: &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    is_launch: |_, _| true,
    rank: "OMPI_COMM_WORLD_RANK",
    ranks: &["OMPI_COMM_WORLD_SIZE"],
    local_rank: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
    local_ranks: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
    random_key: Some(mpi::OPEN_MPI_4_KEY),
    job: mpi::open_mpi_job,
};

const MPICH: Launcher = Launcher {
    name: "MPICH",
    signs: &["MPI_LOCALNRANKS", "MPI_LOCALRANKID"],
    is_launch: |_, _| true,
    rank: "PMI_RANK",
    ranks: &["PMI_SIZE"],
    local_rank: Some("MPI_LOCALRANKID"),
    local_ranks: Some("MPI_LOCALNRANKS"),
    random_key: None,
    job: mpi::mpich_job,
};

const SRUN: Launcher = Launcher {
    name: "srun",
    signs: &["SLURM_STEP_ID", "SLURM_PROCID"],
    is_launch: slurm::is_launch,
    rank: "SLURM_PROCID",
    ranks: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
    local_rank: Some("SLURM_LOCALID"),
    local_ranks: None,
    random_key: None,
    job: slurm::job,
};

impl Launcher {
    fn detect<'a>(&'static self, lookup: Lookup<'a>) -> Result<Option<Detected<'a>>> {
        for &sign in self.signs {
            if lookup(sign)?.is_some_and(|value| (self.is_launch)(sign, &value)) {
                return Ok(Some(Detected { launcher: self, launch: Launch { launcher: self.name, sign, lookup } }));
            }
        }
        Ok(None)
    }
}

/// A launcher whose variables this process has.
struct Detected<'a> {
    launcher: &'static Launcher,
    launch: Launch<'a>,
}

impl Detected<'_> {
    /// The world size, and the variable that gives it.
    fn size(&self) -> Result<(&'static str, usize)> {
        let Self { launcher, launch } = self;
        let size = launcher.ranks.iter().find_map(|&name| Some((name, launch.number(name).transpose()?)));
        let (name, ranks) = launch.present(launcher.ranks[0], size)?;
        Ok((name, ranks?))
    }

    fn placement(&self) -> Result<Placement> {
        let Self { launcher, launch } = self;
        let rank = launch.present(launcher.rank, launch.number(launcher.rank)?)?;
        let (size_name, ranks) = self.size()?;
        if rank >= ranks {
            return Err(Error::config(format_args!("{}={rank} is not below {size_name}={ranks}", launcher.rank)));
        }
        let local_rank = match launcher.local_rank {
            Some(name) => launch.number(name)?,
            None => (launch.lookup)(JOB)?.map(|_| rank),
        };
        let mut address = match launch::named_address(launch.lookup)? {
            Some(address) => JobAddress::new(address, String::new()),
            // A rank that is alone needs nothing more from its launcher.
            None if ranks == 1 => JobAddress::on_this_host(format!("alone {}", std::process::id())),
            None => {
                let address = (launcher.job)(launch, ranks)?;
                JobAddress { key: format!("{} {}", launcher.name, address.key), ..address }
            }
        };
        if let Some(name) = launcher.random_key {
            address.random_key = (launch.lookup)(name)?.filter(|key| is_random(key));
        }
        address.rank_variable = Some(launcher.rank);
        address.may_span_hosts = match launcher.local_ranks {
            Some(name) => match launch.number(name)? {
                Some(local) => local < ranks,
                // Kubeflow's operators have told the first pod "localhost", and say nothing of hosts.
                None => (launch.lookup)("KUBERNETES_SERVICE_HOST")?.is_some(),
            },
            None => false,
        };
        Ok(Placement { launcher: launcher.name, rank, ranks, local_rank, address })
    }
}
