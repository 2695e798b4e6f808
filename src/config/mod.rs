//! Settings: what the caller chose, and what the environment fills in.

pub(crate) mod credential;
mod hand_off;
mod inheritance;
pub(crate) mod launcher;
mod nccl_conf;
pub(crate) mod text;
pub(crate) mod variables;

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::hand_off::Choices;
use self::text::HostPort;
use crate::{Error, Result};

/// What carries device buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// NCCL where it works, and otherwise the CPU engine.
    #[default]
    Auto,
    /// NCCL. As a setting, this forbids falling back.
    Nccl,
    /// The CPU engine. As a setting, this opens no NCCL.
    Cpu,
}

/// How the CPU engine moves bytes between two ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory where it works, and otherwise TCP.
    #[default]
    Auto,
    /// Shared memory. As a setting, this forbids falling back.
    Shm,
    /// TCP.
    Tcp,
}

/// How the CPU engine groups operands where that can change the result: in float sums, averages and products, and
/// in closures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// By rank number alone, so that results have the same bits under any placement.
    #[default]
    Fixed,
    /// Each host's ranks first, and then the hosts, which sends the least between them. Results repeat for as long as
    /// the same ranks share a host.
    Hosts,
}

macro_rules! named_choices {
    ($type:ident, $what:literal, $($variant:ident $name:literal),*) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self> {
                crate::types::choice($what, name, &[$(Self::$variant),*])
            }
        }
    };
}

named_choices!(Backend, "a backend", Auto "auto", Nccl "nccl", Cpu "cpu");
named_choices!(Transport, "a transport", Auto "auto", Shm "shm", Tcp "tcp");
named_choices!(Order, "an order", Fixed "fixed", Hosts "hosts");

/// How to join and run a communicator. Whatever is not set here comes from the environment.
///
/// ```
/// use std::time::Duration;
/// use nccl_stub::Config;
///
/// let config = Config::new().device(0).timeout(Duration::from_secs(60));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    backend: Option<Backend>,
    library: Option<PathBuf>,
    search_paths: Vec<PathBuf>,
    device: Option<usize>,
    transport: Option<Transport>,
    order: Option<Order>,
    timeout: Option<Duration>,
    host_timeout: Option<Duration>,
    token: Option<Hidden<String>>,
    encrypt: Option<bool>,
    pack: Option<bool>,
    ports: Option<RangeInclusive<u16>>,
    advertise: Option<String>,
    max_bytes: Option<usize>,
    min_survivors: Option<usize>,
    interrupt: Option<Interrupt>,
}

type Interrupt = Hidden<Arc<dyn Fn() -> bool + Send + Sync>>;

/// A value that `Debug` does not show.
#[derive(Clone)]
pub(crate) struct Hidden<T>(pub T);

impl<T> fmt::Debug for Hidden<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Config {
    /// No choices made: everything comes from the environment or the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The CUDA device that this rank's device buffers are on. With none, CUDA and NCCL are never touched.
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: Some(ordinal), ..self }
    }

    /// What should carry device buffers. Overrides `NCCL_STUB_BACKEND`.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// The one NCCL library to try. Overrides `NCCL_STUB_LIBRARY`.
    pub fn library(self, path: impl Into<PathBuf>) -> Self {
        Self { library: Some(path.into()), ..self }
    }

    /// Adds a folder in which pip may have put `nvidia/nccl`, such as an entry of Python's `sys.path`.
    pub fn search_path(mut self, folder: impl Into<PathBuf>) -> Self {
        self.search_paths.push(folder.into());
        self
    }

    /// How the CPU engine reaches peers. Overrides `NCCL_STUB_TRANSPORT`.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// How float sums and closures group their operands. All ranks must agree. Overrides `NCCL_STUB_ORDER`.
    pub fn order(self, order: Order) -> Self {
        Self { order: Some(order), ..self }
    }

    /// How long any wait may last; 30 minutes by default. Overrides `NCCL_STUB_TIMEOUT`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How soon a host that vanishes without a reset is noticed; 30 seconds by default, and at least 2.
    /// Overrides `NCCL_STUB_HOST_TIMEOUT`.
    pub fn host_timeout(self, timeout: Duration) -> Self {
        Self { host_timeout: Some(timeout), ..self }
    }

    /// A secret that every rank must hold, however it joins. Hosts that share no home folder need one, unless the
    /// ranks join by id. Overrides `NCCL_STUB_TOKEN`.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(Hidden(token.into())), ..self }
    }

    /// Whether to encrypt and authenticate every TCP connection, or none. By default those between hosts are. NCCL's own
    /// traffic is not covered. Overrides `NCCL_STUB_ENCRYPT`.
    pub fn encrypt(self, encrypt: bool) -> Self {
        Self { encrypt: Some(encrypt), ..self }
    }

    /// Whether data between hosts leaves out its zeros; on by default. The lengths of packed messages show through
    /// encryption. Overrides `NCCL_STUB_PACK`.
    pub fn pack(self, pack: bool) -> Self {
        Self { pack: Some(pack), ..self }
    }

    /// The TCP ports that may be listened on. Overrides `NCCL_STUB_PORTS`.
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// The `host` or `host:port` at which peers reach this rank, for a rank behind a forwarder.
    /// Overrides `NCCL_STUB_ADVERTISE`.
    pub fn advertise(self, address: impl Into<String>) -> Self {
        Self { advertise: Some(address.into()), ..self }
    }

    /// The most that peers can make one call allocate, where the receiver does not know the length;
    /// 1 GiB by default. Overrides `NCCL_STUB_MAX_BYTES`.
    pub fn max_bytes(self, bytes: usize) -> Self {
        Self { max_bytes: Some(bytes), ..self }
    }

    /// The fewest ranks with which `shrink` and `replace` go on. By default they need a majority, so that only one side
    /// of a split network can. Sub-communicators are exempt. Overrides `NCCL_STUB_MIN_SURVIVORS`.
    pub fn min_survivors(self, ranks: usize) -> Self {
        Self { min_survivors: Some(ranks), ..self }
    }

    /// Has a waiting thread call `check` about every 50 ms, and abort the communicator if it returns
    /// `true`. This is how an interpreter's Ctrl-C reaches a blocked call.
    pub fn interrupt(self, check: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { interrupt: Some(Hidden(Arc::new(check))), ..self }
    }

    /// Fills in the rest from the environment, and checks every value.
    pub(crate) fn resolve(&self) -> Result<Settings> {
        fn or_variable<T: Clone>(
            chosen: &Option<T>,
            name: &str,
            accepts: &str,
            parse: impl FnOnce(&str) -> Option<T>,
        ) -> Result<Option<T>> {
            chosen.clone().map_or_else(|| text::parsed(name, accepts, parse), |value| Ok(Some(value)))
        }
        const SECONDS: &str = "a positive number of seconds";
        const ADDRESS: &str = "host, host:port or [IPv6]:port";

        warnings_switch()?;
        variables::warn_of_unknown();
        if self.timeout.is_some_and(|timeout| timeout.is_zero()) {
            return Err(Error::config("the timeout is zero: expected a positive duration"));
        }
        let host_timeout = or_variable(&self.host_timeout, "NCCL_STUB_HOST_TIMEOUT", SECONDS, seconds)?;
        if let Some(short) = host_timeout.filter(|timeout| timeout.as_secs() < 2) {
            return Err(Error::config(format_args!(
                "the host timeout (NCCL_STUB_HOST_TIMEOUT) is {short:?}: expected at least 2 seconds"
            )));
        }
        if let Some(ports) = self.ports.as_ref().filter(|ports| !usable(ports)) {
            return Err(Error::config(format_args!("the port range {ports:?} is empty or starts at 0")));
        }
        let advertise = self.advertise.as_ref().map(|address| {
            HostPort::parse(address).ok_or_else(|| {
                Error::config(format_args!("the advertised address {address:?} is not valid: expected {ADDRESS}"))
            })
        });
        let token = or_variable(&self.token, "NCCL_STUB_TOKEN", "text", |token| Some(Hidden(token.into())))?;
        let encryption = match or_variable(&self.encrypt, "NCCL_STUB_ENCRYPT", "1 or 0", switch)? {
            Some(false) => Encryption::Never,
            None => Encryption::BetweenHosts,
            Some(true) => Encryption::Always,
        };
        Ok(Settings {
            backend: or_variable(&self.backend, "NCCL_STUB_BACKEND", "auto, nccl or cpu", |v| v.parse().ok())?
                .unwrap_or_default(),
            library: or_variable(&self.library, "NCCL_STUB_LIBRARY", "a path", |path| Some(path.into()))?,
            search_paths: self.search_paths.clone(),
            device: self.device,
            transport: or_variable(&self.transport, "NCCL_STUB_TRANSPORT", "auto, shm or tcp", |v| v.parse().ok())?
                .unwrap_or_default(),
            order: or_variable(&self.order, "NCCL_STUB_ORDER", "fixed or hosts", |v| v.parse().ok())?
                .unwrap_or_default(),
            timeout: or_variable(&self.timeout, "NCCL_STUB_TIMEOUT", SECONDS, seconds)?
                .map_or(Duration::from_secs(30 * 60), |timeout| timeout.min(LONGEST_WAIT)),
            host_timeout: host_timeout.map_or(Duration::from_secs(30), |timeout| timeout.min(LONGEST_WAIT)),
            token: token
                .map(|token| Hidden(token.0.trim_start_matches('\u{feff}').trim().to_owned()))
                .filter(|token| !token.0.is_empty()),
            encryption,
            packs: or_variable(&self.pack, "NCCL_STUB_PACK", "1 or 0", switch)?.unwrap_or(true),
            ports: or_variable(&self.ports, "NCCL_STUB_PORTS", "a port, or a range such as 40000-40100", port_range)?,
            advertise: or_variable(&advertise.transpose()?, "NCCL_STUB_ADVERTISE", ADDRESS, HostPort::parse)?,
            max_bytes: or_variable(&self.max_bytes, "NCCL_STUB_MAX_BYTES", "a number of bytes", |v| v.parse().ok())?
                .unwrap_or(1 << 30),
            blocks_to_stage: text::parsed("NCCL_STUB_STAGING", "auto or blocking", is_blocking)?.unwrap_or(false),
            on_gpu_from: text::parsed("NCCL_STUB_ON_GPU_FROM", "a number of bytes", |v| v.parse().ok())?,
            min_survivors: or_variable(&self.min_survivors, "NCCL_STUB_MIN_SURVIVORS", "a number of ranks", |v| {
                v.parse().ok()
            })?,
            interrupt: self.interrupt.clone(),
            seat: None,
        })
    }
}

/// Longer timeouts are cut to this, so that adding one to the clock cannot overflow.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

fn warnings_switch() -> Result<Option<bool>> {
    text::parsed("NCCL_STUB_WARNINGS", "1 or 0", switch)
}

/// A bad value leaves them on, and is refused with the other settings.
pub(crate) fn are_warnings_on() -> bool {
    !matches!(warnings_switch(), Ok(Some(false)))
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok().filter(|duration| !duration.is_zero())
}

fn switch(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

fn is_blocking(text: &str) -> Option<bool> {
    ["auto", "blocking"].iter().position(|choice| choice.eq_ignore_ascii_case(text)).map(|index| index == 1)
}

fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(usable)
}

fn usable(ports: &RangeInclusive<u16>) -> bool {
    !ports.is_empty() && *ports.start() != 0
}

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
    seat: Option<Arc<crate::os::Mark>>,
}

impl Settings {
    /// The longest that a wait may sleep between two calls of [`interrupted`](Self::interrupted).
    pub const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

    /// These settings, with one more reason for a wait to end.
    pub fn also_interrupted_by(mut self, check: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let first = self.interrupt.take();
        self.interrupt = Some(Hidden(Arc::new(move || check() || first.as_ref().is_some_and(|first| (first.0)()))));
        self
    }

    /// Whether the host program wants the current wait to end.
    pub fn interrupted(&self) -> bool {
        self.interrupt.as_ref().is_some_and(|check| (check.0)())
    }
}
