//! Reads one launcher's variables, with errors that name them.

use std::fmt::{self, Display};
use std::io::ErrorKind;
use std::net::UdpSocket;

use super::table::{Launcher, Numbering};
use super::{JOB, RANK, RANKS};
use crate::config::text::{self, HostPort};
use crate::{Error, Result};

/// Gives a variable's trimmed value, or `None` if it is unset or empty.
pub(super) type Lookup<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

/// The variables of a process that `launcher` started, as the variable `sign` shows.
pub(super) struct Launch<'a> {
    pub launcher: &'static Launcher,
    pub sign: &'static str,
    pub lookup: Lookup<'a>,
}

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

impl Launch<'_> {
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
        self.present(names[0], None)
    }

    pub fn numbers(&self) -> Result<Numbers> {
        let launcher = self.launcher;
        let numbers = match launcher.numbering {
            Numbering::By(numbers) => numbers(self)?,
            Numbering::SizeIn(_) => {
                let rank = self.present(launcher.rank, self.number(launcher.rank)?)?;
                let local_rank = match launcher.local_rank {
                    Some(name) => self.number(name)?,
                    // `nccl-stub run` keeps to one host, and only it sets this.
                    None => (self.lookup)(JOB)?.map(|_| rank),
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
        self.launcher.launch_id.iter().map(|name| Ok(format!(" {}", self.optional(name)?))).collect()
    }

    /// Why the job cannot be taken to be on this host alone.
    pub fn beyond_this_host(&self, ranks: usize) -> Result<Option<String>> {
        let Some(name) = self.launcher.local_ranks else { return Ok(Some("no variable says where it is".into())) };
        Ok(match self.number(name)? {
            Some(local) if local == ranks => None,
            Some(local) => Some(format!("only {local} of the {ranks} ranks are on this host")),
            None => Some(format!("{name} is not set")),
        })
    }

    /// Rank 0's host, where a user who also runs PyTorch under this launcher passes that on already.
    pub fn master_address(&self) -> Result<Option<HostPort>> {
        Ok(self.host("MASTER_ADDR")?.filter(|host| !host.is_loopback()))
    }

    /// For a `host` that is only the usual place of rank 0. If it is elsewhere, no other rank would find it.
    pub fn check_rank_0_is_on(&self, host: &HostPort) -> Result<()> {
        if self.numbers()?.rank != 0 {
            return Ok(());
        }
        match UdpSocket::bind((host.host.as_str(), 0)) {
            Err(cause) if cause.kind() == ErrorKind::AddrNotAvailable => {
                Err(self.needs_address(format_args!("it is not on the job's first node, {host}")))
            }
            _ => Ok(()),
        }
    }

    pub fn parsed<T>(&self, name: &str, accepts: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
        text::parse_value(name, (self.lookup)(name)?, accepts, parse)
    }

    pub fn number(&self, name: &str) -> Result<Option<usize>> {
        self.parsed(name, "a whole number", |number| number.parse().ok())
    }

    pub fn host(&self, name: &str) -> Result<Option<HostPort>> {
        self.parsed(name, "a host name or address", bare_host)
    }

    pub fn optional(&self, name: &str) -> Result<String> {
        Ok((self.lookup)(name)?.unwrap_or_default())
    }

    pub fn required(&self, name: &str) -> Result<String> {
        self.present(name, (self.lookup)(name)?)
    }

    pub fn present<T>(&self, name: &str, value: Option<T>) -> Result<T> {
        let launcher = self.launcher.name;
        let sign = self.sign;
        value.ok_or_else(|| {
            Error::config(format_args!("{sign} is set, as under {launcher}, but {name} is not: set both or neither"))
        })
    }

    pub fn needs_address(&self, cause: impl Display) -> Error {
        Error::config(format_args!(
            "cannot find rank 0 under {}, because {cause}: set NCCL_STUB_RENDEZVOUS (or NCCL_COMM_ID) on every rank to \
             rank 0's host and a free port, such as node1:29400",
            self.launcher.name
        ))
    }

    /// This process is a rank, so a world of one would have it work alone on its share of the data.
    pub fn needs_size(&self, cause: impl Display) -> Error {
        Error::config(format_args!(
            "{} is set, as under {}, but {cause}: set {RANK} to each process's rank, {RANKS} to the number of ranks, \
             and NCCL_STUB_RENDEZVOUS to rank 0's host and a free port. For a process that is meant to work alone, set \
             {RANK}=0 and {RANKS}=1",
            self.sign, self.launcher.name
        ))
    }
}

pub(super) fn bare_host(text: &str) -> Option<HostPort> {
    HostPort::parse(text).filter(|host| host.port.is_none())
}

/// The address that the user gave the rendezvous, which overrides a launcher's.
pub(super) fn named_address(lookup: Lookup) -> Result<Option<HostPort>> {
    let with_port = |text: &str| HostPort::parse(text).filter(|address| address.port.is_some());
    let read = |name| text::parse_value(name, lookup(name)?, "host:port or [IPv6]:port", with_port);
    read("NCCL_STUB_RENDEZVOUS")?.map_or_else(|| read("NCCL_COMM_ID"), |address| Ok(Some(address)))
}
