//! Reads one launcher's variables, with errors that name them.

use std::fmt::{self, Display};
use std::io::ErrorKind;
use std::net::TcpListener;

use super::table::{Launcher, Numbering};
use super::{JOB, RANK, RANKS};
use crate::config::text::{self, HostPort};
use crate::{Error, Result};

/// Gives a variable's trimmed value, or `None` if it is unset or empty.
pub(super) type VariableLookup<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

/// The variables of a process that `launcher` started, as the variable `sign` shows.
pub(super) struct Launch<'a> {
    pub(super) launcher: &'static Launcher,
    pub(super) sign: &'static str,
    pub(super) lookup: VariableLookup<'a>,
}

/// A process's place among the ranks.
pub(crate) struct Numbers {
    pub rank: usize,
    pub ranks: usize,
    /// The rank among those on this host.
    pub local_rank: Option<usize>,
}

/// The world size, which is shown with the variable that gave it.
pub(super) struct Size {
    pub ranks: usize,
    variable: Option<&'static str>,
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.variable {
            Some(variable) => write!(f, "{variable}={}", self.ranks),
            None => write!(f, "the job's size of {}", self.ranks),
        }
    }
}

/// Where a job's ranks are, as far as the launcher's variables say.
pub(super) enum JobSpread {
    ThisHost,
    /// Rank 0 may be on another host. The clause `why` is for [`Launch::needs_address`].
    MaybeWider {
        why: String,
    },
}

impl Launch<'_> {
    /// Reads the world size alone.
    pub fn size(&self) -> Result<Size> {
        let names = match self.launcher.numbering {
            Numbering::SizeIn(names) => names,
            Numbering::By(numbers) => return Ok(Size { ranks: numbers(self)?.ranks, variable: None }),
        };
        for &name in names {
            if let Some(ranks) = self.number(name)? {
                return Ok(Size { ranks, variable: Some(name) });
            }
        }
        Err(self.missing(names[0]))
    }

    /// Whether the launcher is known to have started a single process.
    pub fn is_of_one_rank(&self) -> bool {
        self.size().is_ok_and(|size| size.ranks == 1)
    }

    /// Reads this process's numbers, and checks that its rank is in the world.
    pub fn numbers(&self) -> Result<Numbers> {
        let launcher = self.launcher;
        let numbers = match launcher.numbering {
            Numbering::By(numbers) => numbers(self)?,
            Numbering::SizeIn(_) => {
                let rank = self.present(launcher.rank, self.number(launcher.rank)?)?;
                let local_rank = match launcher.local_rank {
                    Some(name) => self.number(name)?,
                    // Only `nccl-stub run` sets this variable, and it keeps to one host.
                    None if self.variable(JOB)?.is_some() => Some(rank),
                    None => None,
                };
                Numbers { rank, ranks: self.size()?.ranks, local_rank }
            }
        };
        if numbers.rank >= numbers.ranks {
            return Err(Error::config(format_args!(
                "{}={} is not below {}",
                launcher.rank,
                numbers.rank,
                self.size()?
            )));
        }
        Ok(numbers)
    }

    /// Text that tells this launch from the launcher's others. It is blank if the launcher gives none.
    pub fn id(&self) -> Result<String> {
        let mut id = String::new();
        for name in self.launcher.launch_id {
            id.push(' ');
            id.push_str(&self.optional(name)?);
        }
        Ok(id)
    }

    /// Whether all the job's `ranks` are known to be on this host.
    pub fn spread(&self, ranks: usize) -> Result<JobSpread> {
        let Some(name) = self.launcher.local_ranks else {
            return Ok(JobSpread::MaybeWider { why: "no variable says where it is".into() });
        };
        let why = match self.number(name)? {
            Some(local) if local == ranks => return Ok(JobSpread::ThisHost),
            Some(local) => format!("only {local} of the {ranks} ranks are on this host"),
            None => format!("{name} is not set"),
        };
        Ok(JobSpread::MaybeWider { why })
    }

    /// Rank 0's host, where a user who also runs PyTorch under this launcher passes that on already.
    pub fn master_address(&self) -> Result<Option<HostPort>> {
        Ok(self.host("MASTER_ADDR")?.filter(|host| !host.is_loopback()))
    }

    /// Fails on rank 0 if it is not on `host`, which is only its usual place. No other rank would find it elsewhere.
    pub fn check_rank_0_is_on(&self, host: &HostPort) -> Result<()> {
        if self.numbers()?.rank != 0 {
            return Ok(());
        }
        // Only the host that has an address can listen on it. The listener is closed at once.
        match TcpListener::bind((host.host.as_str(), 0)) {
            Err(cause) if cause.kind() == ErrorKind::AddrNotAvailable => {
                Err(self.needs_address(format_args!("it is not on the job's first node, {host}")))
            }
            _ => Ok(()),
        }
    }

    /// The trimmed value of a variable, or `None` if it is unset or empty.
    pub fn variable(&self, name: &str) -> Result<Option<String>> {
        (self.lookup)(name)
    }

    /// Reads a variable with `parse`, as [`text::parsed`] does.
    pub fn parsed<T>(&self, name: &str, accepts: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
        text::parse_value(name, self.variable(name)?, accepts, parse)
    }

    pub fn number(&self, name: &str) -> Result<Option<usize>> {
        self.parsed(name, "a whole number", |number| number.parse().ok())
    }

    pub fn host(&self, name: &str) -> Result<Option<HostPort>> {
        self.parsed(name, "a host name or address", bare_host)
    }

    /// The value of a variable, or no text if it is unset.
    pub fn optional(&self, name: &str) -> Result<String> {
        Ok(self.variable(name)?.unwrap_or_default())
    }

    pub fn required(&self, name: &str) -> Result<String> {
        self.present(name, self.variable(name)?)
    }

    /// Returns the `value` that was read from the variable `name`, which must be set.
    pub fn present<T>(&self, name: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| self.missing(name))
    }

    fn missing(&self, name: &str) -> Error {
        let launcher = self.launcher.name;
        let sign = self.sign;
        Error::config(format_args!("{sign} is set, as under {launcher}, but {name} is not: set both or neither"))
    }

    /// The error for a job whose launcher does not say where rank 0 is.
    pub fn needs_address(&self, cause: impl Display) -> Error {
        Error::config(format_args!(
            "cannot find rank 0 under {}, because {cause}: set NCCL_STUB_RENDEZVOUS (or NCCL_COMM_ID) on every rank to \
             rank 0's host and a free port, such as node1:29400",
            self.launcher.name
        ))
    }

    /// The error for a job whose launcher does not say how many ranks it has. Falling back to a world of one would have
    /// each rank work alone on its part of the data.
    pub fn needs_size(&self, cause: impl Display) -> Error {
        Error::config(format_args!(
            "{} is set, as under {}, but {cause}: set {RANK} to each process's rank, {RANKS} to the number of ranks, \
             and NCCL_STUB_RENDEZVOUS to rank 0's host and a free port. For a process that is meant to work alone, set \
             {RANK}=0 and {RANKS}=1",
            self.sign, self.launcher.name
        ))
    }
}

/// Reads a host that has no port.
pub(super) fn bare_host(text: &str) -> Option<HostPort> {
    HostPort::parse(text).filter(|host| host.port.is_none())
}

/// The address that the user gave the rendezvous, which overrides a launcher's.
pub(super) fn named_address(lookup: VariableLookup) -> Result<Option<HostPort>> {
    for name in ["NCCL_STUB_RENDEZVOUS", "NCCL_COMM_ID"] {
        let address = text::parse_value(name, lookup(name)?, "host:port or [IPv6]:port", host_with_port)?;
        if address.is_some() {
            return Ok(address);
        }
    }
    Ok(None)
}

fn host_with_port(text: &str) -> Option<HostPort> {
    HostPort::parse(text).filter(|address| address.port.is_some())
}
