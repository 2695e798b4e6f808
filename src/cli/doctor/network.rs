//! `nccl-stub doctor --network`: the hosts of a launched job, and the links between them.

use serde::Serialize;

use crate::config::launcher::Placement;
use crate::engine::{HostFindings, LinkFindings, probe_network};
use crate::{Config, Result, Transport};

/// The fields are those of the JSON.
#[derive(Serialize)]
pub(super) struct Network {
    hosts: Vec<HostFindings>,
}

impl Network {
    pub fn examine(placement: &Placement, config: Config) -> Result<Self> {
        probe_network(placement, &config.transport(Transport::Tcp).resolve()?).map(|hosts| Self { hosts })
    }

    pub fn host_lines(&self) -> impl Iterator<Item = String> {
        self.hosts.iter().map(|host| format!("{}, ranks {:?}: {}", host.name, host.ranks, host.addresses.join(", ")))
    }

    pub fn link_lines(&self) -> impl Iterator<Item = String> {
        self.links().map(|(pair, link)| {
            let ends = link.ends.as_ref().map(|[from, to]| format!("{from} to {to}"));
            let round_trip = link.round_trip_microseconds.map(|time| format!("round trip {time} us"));
            let verdict = if link.large_messages_pass { "large messages pass" } else { "FAILED" };
            format!(
                "{pair}: {}",
                ends.into_iter().chain(round_trip).map(|fact| fact + ", ").collect::<String>() + verdict
            )
        })
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.links().filter_map(|(pair, link)| Some(format!("{pair}: {}", link.failure.as_ref()?)))
    }

    fn links(&self) -> impl Iterator<Item = (String, &LinkFindings)> {
        let label = |host: &HostFindings| format!("{} (rank {})", host.name, host.ranks[0]);
        let links = self.hosts.iter().flat_map(|host| host.links.iter().map(move |link| (host, link)));
        links.map(move |(host, link)| (format!("{} to {}", label(host), label(&self.hosts[link.to])), link))
    }
}
