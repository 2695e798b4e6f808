//! Reads settings as people type them: any letter case, stray spaces, IPv6 with or without brackets.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;

use super::{nccl_conf, variables};
use crate::{Error, Result, os};

/// The trimmed value of an environment variable. An empty one is unset. NCCL's own may come from its files too.
pub(crate) fn variable(name: &str) -> Result<Option<String>> {
    let in_file = in_nccl_conf(name).map(|(value, _)| value);
    let value = match os::variable(name) {
        Some(value) => value.into_string().map_err(|_| Error::config(format_args!("{name} is not UTF-8")))?,
        None => in_file.unwrap_or_default().to_owned(),
    };
    Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty()))
}

fn in_nccl_conf(name: &str) -> Option<(&'static str, &'static PathBuf)> {
    let applies = name.starts_with("NCCL_") && !variables::is_ours(name) && os::variable(name).is_none();
    applies.then(|| nccl_conf::get(name))?
}

/// `NAME="value"` for a message, with the file that it came from, if any.
pub(crate) fn assignment(name: &str, value: &str) -> String {
    let source = in_nccl_conf(name).map(|(_, file)| format!(" (from {})", file.display()));
    format!("{name}={value:?}{}", source.unwrap_or_default())
}

/// An environment variable read by `parse`. A value that it refuses is an error that says what `accepts`.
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
    let refuse =
        |value: &str| Error::config(format_args!("{} is not valid: expected {accepts}", assignment(name, value)));
    value.map(|value| parse(&value).ok_or_else(|| refuse(&value))).transpose()
}

/// A host name or IP address, with or without a port.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct HostPort {
    /// Without brackets.
    pub host: String,
    pub port: Option<u16>,
}

impl HostPort {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let (host, port) = if let Some(rest) = text.strip_prefix('[') {
            let (host, rest) = rest.split_once(']')?;
            host.trim().parse::<Ipv6Addr>().ok()?;
            let rest = rest.trim();
            (host, if rest.is_empty() { None } else { Some(rest.strip_prefix(':')?) })
        } else if text.parse::<Ipv6Addr>().is_ok() {
            (text.as_str(), None)
        } else {
            text.split_once(':').map_or((text.as_str(), None), |(host, port)| (host, Some(port)))
        };
        let host = host.trim();
        let is_name = (1..=253).contains(&host.len())
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        let port = match port {
            Some(port) => Some(port.trim().parse().ok().filter(|&port| port != 0)?),
            None => None,
        };
        (is_name || host.parse::<IpAddr>().is_ok()).then(|| Self { host: host.to_owned(), port })
    }

    /// Whether this can only mean the machine that reads it. A name that merely resolves to loopback here
    /// may still be how other machines reach this one.
    pub fn is_loopback(&self) -> bool {
        self.host.parse().map_or(self.host.trim_end_matches('.') == "localhost", |ip: IpAddr| ip.is_loopback())
    }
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
