//! Reads this process's rank, and where its job meets, from the variables that launchers set.

mod hydra;
mod slurm;
#[cfg(test)]
mod tests;

use std::fmt::Display;

use crate::config::text::{self, HostPort};
use crate::{Error, Result};

/// The variables of `nccl-stub run`.
pub(crate) const RANK: &str = "NCCL_STUB_RANK";
pub(crate) const RANKS: &str = "NCCL_STUB_RANKS";
pub(crate) const JOB: &str = "NCCL_STUB_JOB";

/// What a launcher says of this process.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Placement {
    pub launcher: &'static str,
    pub rank: usize,
    pub ranks: usize,
    /// The rank among those on this host.
    pub local_rank: Option<usize>,
    pub place: Place,
}

/// Where rank 0 listens.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Place {
    /// The exact host and port of `NCCL_COMM_ID`.
    Address(HostPort),
    /// Rank 0's host, with no port, and a key that a job's ranks share and that differs between jobs on that host.
    Job { host: HostPort, key: String },
}

/// This process's placement, or `None` if no launcher started it.
pub(crate) fn placement() -> Result<Option<Placement>> {
    placement_in(&text::variable)
}

/// Gives a variable's trimmed value, or `None` if it is unset or empty.
type Lookup<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

fn placement_in(lookup: Lookup) -> Result<Option<Placement>> {
    for launcher in LAUNCHERS {
        for &sign in launcher.signs {
            if lookup(sign)?.is_some_and(|value| (launcher.is_launch)(sign, &value)) {
                return Launch { launcher, sign, lookup }.placement().map(Some);
            }
        }
    }
    Ok(None)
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
    /// Finds rank 0's host and the job's key, given the world size.
    job: fn(&Launch, usize) -> Result<(HostPort, String)>,
}

/// Launchers nest, and ranks inherit the outer one's variables, so the one that is usually innermost comes first.
const LAUNCHERS: &[Launcher] = &[
    Launcher {
        name: "nccl-stub run",
        signs: &[RANK, RANKS, JOB],
        is_launch: |_, _| true,
        rank: RANK,
        ranks: &[RANKS],
        local_rank: None,
        job: |launch, _| Ok((localhost(), launch.required(JOB)?)),
    },
    TORCHRUN,
    Launcher {
        name: "Open MPI",
        signs: &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        is_launch: |_, _| true,
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
        job: open_mpi_job,
    },
    MPICH,
    Launcher {
        name: "srun",
        signs: &["SLURM_STEP_ID", "SLURM_PROCID"],
        is_launch: slurm::is_launch,
        rank: "SLURM_PROCID",
        ranks: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: Some("SLURM_LOCALID"),
        job: slurm::job,
    },
    // srun sets these too, and batch scripts export these, so they count only when nothing above does.
    Launcher { name: "PMI", signs: &["PMI_RANK", "PMI_SIZE"], ..MPICH },
    Launcher { signs: &["WORLD_SIZE", "LOCAL_RANK"], ..TORCHRUN },
];

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    signs: &["RANK", "TORCHELASTIC_RUN_ID"],
    is_launch: |_, _| true,
    rank: "RANK",
    ranks: &["WORLD_SIZE"],
    local_rank: Some("LOCAL_RANK"),
    job: torchrun_job,
};

const MPICH: Launcher = Launcher {
    name: "MPICH",
    signs: &["MPI_LOCALNRANKS", "MPI_LOCALRANKID"],
    is_launch: |_, _| true,
    rank: "PMI_RANK",
    ranks: &["PMI_SIZE"],
    local_rank: Some("MPI_LOCALRANKID"),
    job: hydra::job,
};

fn torchrun_job(launch: &Launch, ranks: usize) -> Result<(HostPort, String)> {
    // torchrun's store holds this port on rank 0's host, so no other job there has it.
    let port = launch.parsed("MASTER_PORT", "a port", |port| port.parse::<u16>().ok())?;
    let key = format!("{} {}", launch.present("MASTER_PORT", port)?, launch.optional("TORCHELASTIC_RUN_ID")?);
    if launch.number("LOCAL_WORLD_SIZE")? == Some(ranks) {
        // Each host's agent counts restarts for itself, so the count is common to all ranks only on one host.
        return Ok((localhost(), format!("{key} {}", launch.optional("TORCHELASTIC_RESTART_COUNT")?)));
    }
    let host = launch.parsed("MASTER_ADDR", "a host name or address", bare_host)?;
    Ok((launch.present("MASTER_ADDR", host)?, key))
}

fn open_mpi_job(launch: &Launch, ranks: usize) -> Result<(HostPort, String)> {
    launch.require_one_host("OMPI_COMM_WORLD_LOCAL_SIZE", ranks)?;
    // Open MPI 4's namespace has only 16 bits that vary, but it also gives each job a random number.
    let random = launch.optional("OMPI_MCA_orte_precondition_transports")?;
    Ok((localhost(), format!("{} {random}", launch.required("PMIX_NAMESPACE")?)))
}

fn localhost() -> HostPort {
    HostPort { host: "localhost".into(), port: None }
}

fn bare_host(text: &str) -> Option<HostPort> {
    HostPort::parse(text).filter(|host| host.port.is_none())
}

/// The variables of a process that `launcher` started, as `sign` shows.
struct Launch<'a> {
    launcher: &'a Launcher,
    sign: &'a str,
    lookup: Lookup<'a>,
}

impl Launch<'_> {
    fn placement(&self) -> Result<Placement> {
        let launcher = self.launcher;
        let rank = self.present(launcher.rank, self.number(launcher.rank)?)?;
        let size = launcher.ranks.iter().find_map(|name| Some((name, self.number(name).transpose()?)));
        let (size_name, ranks) = self.present(launcher.ranks[0], size)?;
        let ranks = ranks?;
        if rank >= ranks {
            return Err(Error::config(format_args!("{}={rank} is not below {size_name}={ranks}", launcher.rank)));
        }
        let local_rank = match launcher.local_rank {
            Some(name) => self.number(name)?,
            None => (self.lookup)(JOB)?.map(|_| rank),
        };
        let address = |text: &str| HostPort::parse(text).filter(|address| address.port.is_some());
        let place = match self.parsed("NCCL_COMM_ID", "host:port or [IPv6]:port", address)? {
            Some(address) => Place::Address(address),
            // A rank that is alone meets nobody, so it needs nothing more from its launcher.
            None if ranks == 1 => Place::Job { host: localhost(), key: format!("alone {}", std::process::id()) },
            None => {
                let (host, key) = (launcher.job)(self, ranks)?;
                Place::Job { host, key: format!("{} {key}", launcher.name) }
            }
        };
        Ok(Placement { launcher: launcher.name, rank, ranks, local_rank, place })
    }

    fn parsed<T>(&self, name: &str, accepts: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
        text::parse_value(name, (self.lookup)(name)?, accepts, parse)
    }

    fn number(&self, name: &str) -> Result<Option<usize>> {
        self.parsed(name, "a whole number", |number| number.parse().ok())
    }

    fn optional(&self, name: &str) -> Result<String> {
        Ok((self.lookup)(name)?.unwrap_or_default())
    }

    fn required(&self, name: &str) -> Result<String> {
        self.present(name, (self.lookup)(name)?)
    }

    fn present<T>(&self, name: &str, value: Option<T>) -> Result<T> {
        let Self { launcher: Launcher { name: launcher, .. }, sign, .. } = self;
        value.ok_or_else(|| {
            Error::config(format_args!("{sign} is set, as under {launcher}, but {name} is not: set both or neither"))
        })
    }

    fn require_one_host(&self, local_ranks: &str, ranks: usize) -> Result<()> {
        match self.number(local_ranks)? {
            Some(local) if local == ranks => Ok(()),
            Some(local) => Err(self.needs_address(format_args!("only {local} of the {ranks} ranks are on this host"))),
            None => Err(self.needs_address(format_args!("{local_ranks} is not set"))),
        }
    }

    fn needs_address(&self, cause: impl Display) -> Error {
        Error::config(format_args!(
            "cannot find rank 0 under {}, because {cause}: set NCCL_COMM_ID on every rank to rank 0's host and a free \
             port, such as node1:29400",
            self.launcher.name
        ))
    }
}
