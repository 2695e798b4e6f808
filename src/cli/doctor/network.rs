//! `nccl-stub doctor --network`: the hosts of a launched job, and the links between them.

use serde::Serialize;

use crate::config::launcher::Placement;
use crate::engine::{HostFindings, LinkFindings, probe_network};
use crate::{Config, Result, Transport};

/// What the probe of the network found. The fields' names are those of the JSON.
#[derive(Serialize)]
pub(super) struct NetworkFindings {
    hosts: Vec<HostFindings>,
}

/// A link, with the names of the hosts at its ends.
struct NamedLink<'a> {
    hosts: String,
    link: &'a LinkFindings,
}

impl NetworkFindings {
    /// Joins the launched job over TCP, and tests the link between each pair of its hosts.
    pub fn examine(placement: &Placement, config: Config) -> Result<Self> {
        let settings = config.transport(Transport::Tcp).resolve()?;
        Ok(Self { hosts: probe_network(placement, &settings)? })
    }

    pub fn host_lines(&self) -> impl Iterator<Item = String> {
        self.hosts.iter().map(|host| format!("{}, ranks {:?}: {}", host.name, host.ranks, host.addresses.join(", ")))
    }

    pub fn link_lines(&self) -> impl Iterator<Item = String> {
        self.links().map(|named| named.line())
    }

    /// A line for each link that failed.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.links().filter_map(|NamedLink { hosts, link }| {
            let failure = link.failure.as_ref()?;
            Some(format!("{hosts}: {failure}"))
        })
    }

    fn links(&self) -> impl Iterator<Item = NamedLink<'_>> {
        self.hosts.iter().flat_map(move |from| {
            from.links.iter().map(move |link| {
                let hosts = format!("{} to {}", host_label(from), host_label(&self.hosts[link.to]));
                NamedLink { hosts, link }
            })
        })
    }
}

impl NamedLink<'_> {
    fn line(&self) -> String {
        let mut facts = Vec::new();
        if let Some([from, to]) = &self.link.ends {
            facts.push(format!("{from} to {to}"));
        }
        if let Some(time) = self.link.round_trip_microseconds {
            facts.push(format!("round trip {time} us"));
        }
        facts.push(if self.link.large_messages_pass { "large messages pass" } else { "FAILED" }.to_owned());
        format!("{}: {}", self.hosts, facts.join(", "))
    }
}

/// Names a host together with its first rank, since two hosts may have one name.
fn host_label(host: &HostFindings) -> String {
    format!("{} (rank {})", host.name, host.ranks[0])
}
