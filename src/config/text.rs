//! Reads settings as people type them: any letter case, stray spaces, IPv6 with or without brackets.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU16;

use super::nccl_conf::{self, ConfValue};
use super::variables;
use crate::{Error, Result, os};

/// The trimmed value of an environment variable. An empty value counts as unset. NCCL's own variables may come from its
/// configuration files too.
pub(crate) fn variable(name: &str) -> Result<Option<String>> {
    let in_file = in_nccl_conf(name).map(|found| found.value);
    let value = match os::variable(name) {
        Some(value) => value.into_string().map_err(|_| Error::config(format_args!("{name} is not UTF-8")))?,
        None => in_file.unwrap_or_default().to_owned(),
    };
    let value = value.trim();
    Ok(if value.is_empty() { None } else { Some(value.to_owned()) })
}

/// Looks in NCCL's files for one of NCCL's own variables that the environment does not set.
fn in_nccl_conf(name: &str) -> Option<ConfValue> {
    let is_nccls = name.starts_with("NCCL_") && !variables::is_ours(name);
    if !is_nccls || os::variable(name).is_some() {
        return None;
    }
    nccl_conf::get(name)
}

/// `NAME="value"` for a message, with the file that it came from, if any.
pub(crate) fn assignment(name: &str, value: &str) -> String {
    let source = in_nccl_conf(name).map(|found| format!(" (from {})", found.file.display()));
    format!("{name}={value:?}{}", source.unwrap_or_default())
}

/// Reads an environment variable with `parse`. A value that `parse` refuses is an error, which says that the variable
/// `accepts` something else.
pub(crate) fn parsed<T>(name: &str, accepts: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    parse_value(name, variable(name)?, accepts, parse)
}

/// Like [`parsed`], for a value that was already looked up.
pub(crate) fn parse_value<T>(
    name: &str,
    value: Option<String>,
    accepts: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    let Some(value) = value else { return Ok(None) };
    match parse(&value) {
        Some(parsed) => Ok(Some(parsed)),
        None => Err(Error::config(format_args!("{} is not valid: expected {accepts}", assignment(name, &value)))),
    }
}

/// A host name or IP address, with or without a port.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct HostPort {
    /// An IPv6 address is held without its brackets.
    pub host: String,
    pub port: Option<u16>,
}

impl HostPort {
    /// Reads `host`, `host:port`, `IPv6`, `[IPv6]` or `[IPv6]:port`.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        if let Some(after_bracket) = text.strip_prefix('[') {
            return Self::parse_bracketed(after_bracket);
        }
        // The colons in a bare IPv6 address do not set a port apart.
        if text.parse::<Ipv6Addr>().is_ok() {
            return Self::from_parts(&text, None);
        }
        match text.split_once(':') {
            Some((host, port)) => Self::from_parts(host, Some(port)),
            None => Self::from_parts(&text, None),
        }
    }

    fn parse_bracketed(after_bracket: &str) -> Option<Self> {
        let (host, rest) = after_bracket.split_once(']')?;
        host.trim().parse::<Ipv6Addr>().ok()?;
        match rest.trim() {
            "" => Self::from_parts(host, None),
            rest => Self::from_parts(host, Some(rest.strip_prefix(':')?)),
        }
    }

    fn from_parts(host: &str, port: Option<&str>) -> Option<Self> {
        let host = host.trim();
        if !is_host_name(host) && host.parse::<IpAddr>().is_err() {
            return None;
        }
        let port = match port {
            Some(port) => Some(port.trim().parse::<NonZeroU16>().ok()?.get()),
            None => None,
        };
        Some(Self { host: host.to_owned(), port })
    }

    /// Whether this can only mean the machine that reads it. A name that merely resolves to loopback here
    /// may still be how other machines reach this one.
    pub fn is_loopback(&self) -> bool {
        match self.host.parse::<IpAddr>() {
            Ok(ip) => ip.is_loopback(),
            Err(_) => self.host.trim_end_matches('.') == "localhost",
        }
    }
}

fn is_host_name(text: &str) -> bool {
    /// The limit that DNS sets.
    const LONGEST: usize = 253;
    (1..=LONGEST).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

impl Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            Some(port) => write!(f, "{}:{port}", self.host),
            None => f.write_str(&self.host),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_typed() {
        for (typed, clean) in [
            (" Node-1.Example : 29500 ", "node-1.example:29500"),
            ("[::1]:80", "[::1]:80"),
            ("[ FD00::2 ]", "fd00::2"),
            ("fd00::2", "fd00::2"),
            ("10.0.0.1", "10.0.0.1"),
        ] {
            assert_eq!(HostPort::parse(typed).unwrap().to_string(), clean);
        }
        for bad in ["", ":80", "host:", "host:0", "host:70000", "[::1", "[host]:1", "a b:1", "tcp://host:1"] {
            assert_eq!(HostPort::parse(bad), None, "{bad}");
        }
    }
}
