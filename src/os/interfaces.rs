//! Lists this host's network interfaces.

use std::cell::LazyCell;
use std::io;
use std::net::IpAddr;

use if_addrs::IfAddr;

/// One address of a network interface.
#[derive(Clone, Debug)]
pub(crate) struct NetworkInterface {
    pub name: String,
    pub address: IpAddr,
    /// How many leading bits of the address name its subnet.
    pub prefix: u32,
    /// Whether it can carry traffic already.
    pub is_up: bool,
}

impl NetworkInterface {
    /// Whether `other` is in this interface's subnet.
    pub fn is_beside(&self, other: IpAddr) -> bool {
        match (self.address, other) {
            (IpAddr::V4(own), IpAddr::V4(other)) => (own.to_bits() ^ other.to_bits()).leading_zeros() >= self.prefix,
            (IpAddr::V6(own), IpAddr::V6(other)) => (own.to_bits() ^ other.to_bits()).leading_zeros() >= self.prefix,
            _ => false,
        }
    }
}

pub(crate) fn network_interfaces() -> io::Result<Vec<NetworkInterface>> {
    let with_carrier = LazyCell::new(interfaces_with_carrier);
    let mut interfaces = Vec::new();
    for found in if_addrs::get_if_addrs()? {
        let prefix = match &found.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let is_up = found.is_oper_up() || with_carrier.contains(&found.name);
        interfaces.push(NetworkInterface { address: found.ip(), name: found.name, prefix: prefix.into(), is_up });
    }
    Ok(interfaces)
}

/// The names of the interfaces whose link is up. Linux may take a second more to mark one as running, and a new
/// container's first process is often quicker than that.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn interfaces_with_carrier() -> Vec<String> {
    let mut names = Vec::new();
    let mut list = std::ptr::null_mut();
    // SAFETY: the list and the names in it are read only between the call that makes them and the one that frees them.
    unsafe {
        if libc::getifaddrs(&mut list) == 0 {
            for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
                if entry.ifa_flags & libc::IFF_LOWER_UP as u32 != 0 {
                    names.push(std::ffi::CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned());
                }
            }
            libc::freeifaddrs(list);
        }
    }
    names
}

#[cfg(not(target_os = "linux"))]
fn interfaces_with_carrier() -> Vec<String> {
    Vec::new()
}
