//! Reads one launcher's variables, with errors that name them.

use std::fmt::Display;

use crate::config::text::{self, HostPort};
use crate::{Error, Result};

/// Gives a variable's trimmed value, or `None` if it is unset or empty.
pub(super) type Lookup<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

/// The variables of a process that `launcher` started, as the variable `sign` shows.
pub(super) struct Launch<'a> {
    pub launcher: &'static str,
    pub sign: &'static str,
    pub lookup: Lookup<'a>,
}

impl Launch<'_> {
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
        let Self { launcher, sign, .. } = self;
        value.ok_or_else(|| {
            Error::config(format_args!("{sign} is set, as under {launcher}, but {name} is not: set both or neither"))
        })
    }

    pub fn needs_address(&self, cause: impl Display) -> Error {
        Error::config(format_args!(
            "cannot find rank 0 under {}, because {cause}: set NCCL_STUB_RENDEZVOUS (or NCCL_COMM_ID) on every rank to \
             rank 0's host and a free port, such as node1:29400",
            self.launcher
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
