//! Which of this host's network interfaces may be used, as `NCCL_SOCKET_IFNAME` and `NCCL_SOCKET_FAMILY` say.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::config::text;
pub(crate) use crate::os::NetworkInterface as Interface;
use crate::{Error, Result, os};

const IFNAME: &str = "NCCL_SOCKET_IFNAME";

/// The addresses that `NCCL_SOCKET_FAMILY` allows.
#[derive(Clone, Copy, Default)]
pub enum FamilyFilter {
    #[default]
    Any,
    Ipv4,
    Ipv6,
}

impl FamilyFilter {
    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_uppercase().as_str() {
            "AF_INET" => Some(Self::Ipv4),
            "AF_INET6" => Some(Self::Ipv6),
            _ => None,
        }
    }

    fn allows(self, address: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::Ipv4 => address.is_ipv4(),
            Self::Ipv6 => address.is_ipv6(),
        }
    }
}

/// Reads `NCCL_SOCKET_FAMILY`.
pub fn family_filter() -> Result<FamilyFilter> {
    Ok(text::parsed("NCCL_SOCKET_FAMILY", "AF_INET or AF_INET6", FamilyFilter::parse)?.unwrap_or_default())
}

/// Keeps the `addresses` that `NCCL_SOCKET_FAMILY` allows. A bad value allows all, and is refused where a join begins.
pub fn of_allowed_family(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<IpAddr> {
    let family = family_filter().unwrap_or_default();
    addresses.into_iter().filter(|&address| family.allows(address)).collect()
}

/// The interfaces that `NCCL_SOCKET_IFNAME` picks, or `None` if it is not set.
pub fn chosen_interfaces() -> Result<Option<Vec<Interface>>> {
    if text::variable(IFNAME)?.is_none() {
        return Ok(None);
    }
    Ok(Some(interfaces()?))
}

/// The usable interfaces, best first. There is at least one.
pub fn interfaces() -> Result<Vec<Interface>> {
    let all = os::network_interfaces().map_err(|cause| Error::system("list the network interfaces", cause))?;
    let filter = text::variable(IFNAME)?;
    let family = family_filter()?;
    let mut usable = Vec::new();
    for interface in &all {
        // A link-local IPv6 address means nothing without its interface, which peers cannot know.
        let is_link_local = matches!(interface.address, IpAddr::V6(address) if address.is_unicast_link_local());
        let is_named = filter.as_ref().is_none_or(|filter| matches(filter, &interface.name));
        if interface.is_up && !is_link_local && is_named && family.allows(interface.address) {
            usable.push(interface.clone());
        }
    }
    if usable.is_empty() {
        return Err(no_usable_interface(&all, &filter.unwrap_or_default()));
    }
    usable.sort_by_key(InterfaceDrawbacks::of);
    Ok(usable)
}

/// What speaks against an interface, gravest first. The best interface sorts lowest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct InterfaceDrawbacks {
    is_loopback: bool,
    /// A bridge for containers or virtual machines seldom leads to other hosts.
    is_bridge: bool,
    is_not_infiniband: bool,
    is_ipv6: bool,
}

impl InterfaceDrawbacks {
    fn of(Interface { name, address, .. }: &Interface) -> Self {
        Self {
            is_loopback: address.is_loopback(),
            is_bridge: name.starts_with("docker") || name.starts_with("virbr"),
            is_not_infiniband: !name.starts_with("ib"),
            is_ipv6: address.is_ipv6(),
        }
    }
}

fn no_usable_interface(all: &[Interface], filter: &str) -> Error {
    // An interface is listed once for each of its addresses, and should be named once.
    let mut names = BTreeSet::new();
    for interface in all {
        let state = if interface.is_up { "" } else { " (down)" };
        names.insert(format!("{}{state}", interface.name));
    }
    Error::config(format_args!(
        "no address fits {} and NCCL_SOCKET_FAMILY; the interfaces here are: {}",
        text::assignment(IFNAME, filter),
        Vec::from_iter(names).join(", ")
    ))
}

/// Whether `filter` picks the interface `name`. The syntax is NCCL's: prefixes with commas between. A leading `^`
/// excludes them, and then a leading `=` asks for whole names.
fn matches(filter: &str, name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let filter = filter.to_ascii_lowercase();
    let mut list = filter.as_str();
    let excludes = list.starts_with('^');
    if excludes {
        list = list[1..].trim_start();
    }
    let is_exact = list.starts_with('=');
    if is_exact {
        list = &list[1..];
    }
    let mut patterns = list.split(',').map(str::trim).filter(|pattern| !pattern.is_empty());
    let is_listed = patterns.any(|pattern| if is_exact { name == pattern } else { name.starts_with(pattern) });
    if excludes { !is_listed } else { is_listed }
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn interface_filters_mean_what_they_mean_to_nccl() {
        for (filter, expected) in [
            ("eth", ["eth0", "eth10"].as_slice()),
            ("=eth1, LO", &["lo"]),
            ("^eth1,docker", &["eth0", "lo"]),
            ("^=eth1,lo,", &["eth0", "eth10", "docker0"]),
        ] {
            let chosen: Vec<_> =
                ["eth0", "eth10", "lo", "docker0"].into_iter().filter(|name| matches(filter, name)).collect();
            assert_eq!(chosen, expected, "{filter}");
        }
    }
}
