//! What a launcher says of a process and its job.

use crate::config::text::HostPort;

/// This process's place in its job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Placement {
    /// The launcher's name, as messages give it.
    pub launcher: &'static str,
    pub rank: usize,
    pub ranks: usize,
    /// The rank among those on this host.
    pub local_rank: Option<usize>,
    pub address: JobAddress,
}

/// Where a job's rendezvous is, and who opens it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct JobAddress {
    /// If this names no port, the port follows from `key`.
    pub host: HostPort,
    /// Text that a job's ranks share, and that differs between jobs on that host.
    pub key: String,
    /// A key that the launcher made at random for this job, and gave to its ranks alone.
    pub random_key: Option<String>,
    /// Whether `host` is the name of a Slurm node, which need not be a host name.
    pub is_slurm_node: bool,
    /// Whether ranks may be on other hosts, even if this one is told `localhost`.
    pub may_span_hosts: bool,
    /// Whether this process opens the rendezvous, or `None` if that falls to rank 0.
    pub opens: Option<bool>,
    pub stand_in: StandIn,
    /// The variable that gave this process its rank.
    pub rank_variable: Option<&'static str>,
}

/// Who opens the rendezvous if rank 0 is not on its host, which torchrun does not promise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StandIn {
    Nobody,
    /// The first rank on that host, which this process is not.
    Another,
    /// This process, if it is on that host.
    ThisProcess,
}

impl JobAddress {
    pub fn new(host: HostPort, key: String) -> Self {
        Self {
            host,
            key,
            random_key: None,
            is_slurm_node: false,
            may_span_hosts: false,
            opens: None,
            stand_in: StandIn::Nobody,
            rank_variable: None,
        }
    }

    /// Text that is the same for two processes only if they would meet.
    pub fn identity(&self) -> String {
        format!("{} {} {}", self.host, self.key, self.random_key.as_deref().unwrap_or_default())
    }

    pub(super) fn on_this_host(key: String) -> Self {
        Self::new(HostPort { host: "localhost".into(), port: None }, key)
    }
}
