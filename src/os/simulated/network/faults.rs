//! What a test does to the network.

use std::io::ErrorKind;

use super::{HostPair, Path};
use crate::os::simulated::descriptors::Object;
use crate::os::simulated::kernel::{Kernel, Process};

impl Kernel {
    pub fn set_path(&mut self, first: usize, second: usize, path: Path) {
        let hosts = HostPair::new(first, second);
        self.network.paths.insert(hosts, path);
        self.follow_probes_between(hosts);
    }

    pub fn bring_link_up(&mut self, first: usize, second: usize) {
        self.network.links_down.remove(&HostPair::new(first, second));
    }

    pub fn take_link_down(&mut self, first: usize, second: usize) {
        let hosts = HostPair::new(first, second);
        self.network.links_down.insert(hosts);
        self.follow_probes_between(hosts);
    }

    /// Lets the idle connections between two hosts notice a fault, which only their keep-alive probes can find.
    fn follow_probes_between(&mut self, hosts: HostPair) {
        for fd in 0..self.descriptors.table.len() {
            if let Object::Stream(stream) = &self.descriptors.table[fd].object
                && stream.hosts() == hosts
            {
                self.follow_probes(fd);
            }
        }
    }

    /// Resets each TCP connection between two processes at `first`'s end, and returns how many there were.
    pub fn reset_connections(&mut self, first: Process, second: Process) -> usize {
        let mut count = 0;
        for fd in Vec::from_iter(self.sockets_of(first)) {
            if let Object::Stream(stream) = &self.descriptors.table[fd].object
                && stream.addresses.is_some()
                && stream.peer.is_some_and(|peer| self.descriptors.table[peer].owner == second)
            {
                self.abort(fd, ErrorKind::ConnectionReset);
                count += 1;
            }
        }
        count
    }
}
