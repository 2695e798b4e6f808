//! Turns a [`Config`] into [`Settings`]. A choice in code comes first, then the variable, and then the default.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use super::text::{self, HostPort};
use super::{Backend, Config, Hidden, Interrupt, Order, Transport, variables};
use crate::os::Mark;
use crate::{Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const DEFAULT_HOST_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_HOST_TIMEOUT: Duration = Duration::from_secs(2);
const DEFAULT_MAX_BYTES: usize = 1 << 30;
/// Longer timeouts are cut to this, so that adding one to the clock cannot overflow.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

// What an error says that a variable accepts.
const SECONDS: &str = "a positive number of seconds";
const ADDRESS: &str = "host, host:port or [IPv6]:port";
const SWITCH: &str = "1 or 0";
const BYTES: &str = "a number of bytes";

/// Which TCP connections are encrypted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encryption {
    Never,
    BetweenHosts,
    Always,
}

/// A [`Config`] with the environment and the defaults applied.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub backend: Backend,
    pub library: Option<PathBuf>,
    pub search_paths: Vec<PathBuf>,
    pub device: Option<usize>,
    pub transport: Transport,
    pub order: Order,
    pub timeout: Duration,
    pub host_timeout: Duration,
    pub token: Option<Hidden<String>>,
    pub encryption: Encryption,
    /// Whether data between hosts leaves out its zeros.
    pub packs: bool,
    pub ports: Option<RangeInclusive<u16>>,
    pub advertise: Option<HostPort>,
    pub max_bytes: usize,
    /// Whether staged calls hold their thread even where they could be queued.
    pub blocks_to_stage: bool,
    /// The length of the shortest call whose data stays on a GPU that all the ranks share.
    pub on_gpu_from: Option<u64>,
    pub min_survivors: Option<usize>,
    interrupt: Option<Interrupt>,
    /// Shows this process's descendants that its rank is taken.
    pub(super) rank_mark: Option<Arc<Mark>>,
}

impl Settings {
    /// The longest that a wait may sleep between two calls of [`interrupted`](Self::interrupted).
    pub const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

    /// These settings, with one more reason for a wait to end.
    pub fn also_interrupted_by(mut self, check: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let earlier = self.interrupt.take();
        self.interrupt = Some(Hidden(Arc::new(move || check() || is_raised(earlier.as_ref()))));
        self
    }

    /// The token, or no text if there is none.
    pub fn token_or_empty(&self) -> &str {
        match &self.token {
            Some(Hidden(token)) => token,
            None => "",
        }
    }

    /// Whether the host program wants the current wait to end.
    pub fn interrupted(&self) -> bool {
        is_raised(self.interrupt.as_ref())
    }
}

#[inline]
fn is_raised(interrupt: Option<&Interrupt>) -> bool {
    interrupt.is_some_and(|Hidden(check)| check())
}

impl Config {
    /// Fills in the rest from the environment, and checks every value. Of several bad values, the first is reported.
    pub(crate) fn resolve(&self) -> Result<Settings> {
        warnings_switch()?;
        variables::warn_of_unknown();
        if self.timeout.is_some_and(|timeout| timeout.is_zero()) {
            return Err(Error::config("the timeout is zero: expected a positive duration"));
        }
        let host_timeout = self.resolve_host_timeout()?;
        if let Some(ports) = &self.ports
            && !is_usable_range(ports)
        {
            return Err(Error::config(format_args!("the port range {ports:?} is empty or starts at 0")));
        }
        let token = self.resolve_token()?;
        let encryption = match or_variable(&self.encrypt, "NCCL_STUB_ENCRYPT", SWITCH, switch)? {
            Some(false) => Encryption::Never,
            None => Encryption::BetweenHosts,
            Some(true) => Encryption::Always,
        };
        let backend = or_variable(&self.backend, "NCCL_STUB_BACKEND", "auto, nccl or cpu", from_str)?;
        let library = or_variable(&self.library, "NCCL_STUB_LIBRARY", "a path", from_str)?;
        let transport = or_variable(&self.transport, "NCCL_STUB_TRANSPORT", "auto, shm or tcp", from_str)?;
        let order = or_variable(&self.order, "NCCL_STUB_ORDER", "fixed or hosts", from_str)?;
        let timeout = or_variable(&self.timeout, "NCCL_STUB_TIMEOUT", SECONDS, seconds)?;
        let packs = or_variable(&self.pack, "NCCL_STUB_PACK", SWITCH, switch)?;
        let ports = or_variable(&self.ports, "NCCL_STUB_PORTS", "a port, or a range such as 40000-40100", port_range)?;
        let advertise = self.resolve_advertise()?;
        let max_bytes = or_variable(&self.max_bytes, "NCCL_STUB_MAX_BYTES", BYTES, from_str)?;
        let blocks_to_stage = text::parsed("NCCL_STUB_STAGING", "auto or blocking", is_blocking)?;
        let on_gpu_from = text::parsed("NCCL_STUB_ON_GPU_FROM", BYTES, from_str)?;
        let min_survivors = or_variable(&self.min_survivors, "NCCL_STUB_MIN_SURVIVORS", "a number of ranks", from_str)?;
        Ok(Settings {
            backend: backend.unwrap_or_default(),
            library,
            search_paths: self.search_paths.clone(),
            device: self.device,
            transport: transport.unwrap_or_default(),
            order: order.unwrap_or_default(),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT).min(LONGEST_WAIT),
            host_timeout,
            token,
            encryption,
            packs: packs.unwrap_or(true),
            ports,
            advertise,
            max_bytes: max_bytes.unwrap_or(DEFAULT_MAX_BYTES),
            blocks_to_stage: blocks_to_stage.unwrap_or(false),
            on_gpu_from,
            min_survivors,
            interrupt: self.interrupt.clone(),
            rank_mark: None,
        })
    }

    fn resolve_host_timeout(&self) -> Result<Duration> {
        let timeout = or_variable(&self.host_timeout, "NCCL_STUB_HOST_TIMEOUT", SECONDS, seconds)?;
        let timeout = timeout.unwrap_or(DEFAULT_HOST_TIMEOUT);
        if timeout < SHORTEST_HOST_TIMEOUT {
            return Err(Error::config(format_args!(
                "the host timeout (NCCL_STUB_HOST_TIMEOUT) is {timeout:?}: expected at least 2 seconds"
            )));
        }
        Ok(timeout.min(LONGEST_WAIT))
    }

    /// A token that was read from a file may have a byte order mark and a line's end, which are no part of it.
    fn resolve_token(&self) -> Result<Option<Hidden<String>>> {
        let token = or_variable(&self.token, "NCCL_STUB_TOKEN", "text", |token| Some(Hidden(token.into())))?;
        let Some(Hidden(token)) = token else { return Ok(None) };
        let token = token.trim_start_matches('\u{feff}').trim();
        if token.is_empty() {
            return Ok(None);
        }
        Ok(Some(Hidden(token.to_owned())))
    }

    fn resolve_advertise(&self) -> Result<Option<HostPort>> {
        let Some(address) = &self.advertise else {
            return text::parsed("NCCL_STUB_ADVERTISE", ADDRESS, HostPort::parse);
        };
        match HostPort::parse(address) {
            Some(parsed) => Ok(Some(parsed)),
            None => {
                Err(Error::config(format_args!("the advertised address {address:?} is not valid: expected {ADDRESS}")))
            }
        }
    }
}

/// Returns the value that was `chosen` in code. If there is none, it reads the variable `name`, as [`text::parsed`]
/// does.
fn or_variable<T: Clone>(
    chosen: &Option<T>,
    name: &str,
    accepts: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    if chosen.is_some() {
        return Ok(chosen.clone());
    }
    text::parsed(name, accepts, parse)
}

fn warnings_switch() -> Result<Option<bool>> {
    text::parsed("NCCL_STUB_WARNINGS", SWITCH, switch)
}

/// Whether warnings are shown. A bad value of their variable leaves them on, and is refused with the other settings.
pub(crate) fn are_warnings_on() -> bool {
    !matches!(warnings_switch(), Ok(Some(false)))
}

fn from_str<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

fn seconds(text: &str) -> Option<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse().ok()?).ok()?;
    if duration.is_zero() { None } else { Some(duration) }
}

fn switch(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

fn is_blocking(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "auto" => Some(false),
        "blocking" => Some(true),
        _ => None,
    }
}

/// Reads one port, or the first and the last of a range.
fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let ports = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    is_usable_range(&ports).then_some(ports)
}

fn is_usable_range(ports: &RangeInclusive<u16>) -> bool {
    !ports.is_empty() && *ports.start() != 0
}
