//! What a launcher says of a process and its job.

use crate::config::text::HostPort;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Placement {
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
    /// With no port, the port follows from `key`.
    pub host: HostPort,
    /// Text that a job's ranks share, and that differs between jobs on that host.
    pub key: String,
    /// A key that the launcher made at random for this job, and gave to its ranks alone.
    pub random_key: Option<String>,
    /// Whether `host` is the name of a Slurm node, which need not be a host name.
    pub is_slurm_node: bool,
    /// Whether ranks may be on other hosts, even if this one is told `localhost`.
    pub may_span_hosts: bool,
    /// Whether this process opens the rendezvous, where that need not fall to rank 0.
    pub opens: Option<bool>,
    /// Whether this process may open the rendezvous in place of rank 0, which torchrun can put on another host than `host`.
    #[allow(dead_code)]
    pub may_stand_in: bool,
    /// The variable that gave this process its rank.
    pub rank_variable: Option<&'static str>,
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
            may_stand_in: false,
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
