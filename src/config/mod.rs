//! Settings: what the caller chose, in a [`Config`], and what the environment fills in to make [`Settings`] of it.

pub(crate) mod credential;
mod hand_off;
mod inheritance;
pub(crate) mod launcher;
mod nccl_conf;
mod settings;
pub(crate) mod text;
pub(crate) mod variables;

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::hand_off::Choices;
pub(crate) use self::settings::{Encryption, LONGEST_WAIT, Settings, are_warnings_on};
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

/// Implements `Display` and `FromStr` for an enum, from the name of each variant.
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

/// The check that [`Config::interrupt`] sets.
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
    /// Makes a configuration with no choices, so that everything comes from the environment or the defaults.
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

    /// Whether to encrypt and authenticate every TCP connection, or none. By default those between hosts are. NCCL's
    /// own traffic is not covered. Overrides `NCCL_STUB_ENCRYPT`.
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
}
