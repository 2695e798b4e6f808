//! Pretend hosts on one switch, whose paths can be cut.

use std::ops::Deref;

use super::host::Host;
use crate::harness::Job;

/// Host `k` is at 10.0.0.`k + 1`, on `eth0`, whose other end is the switch's `port`*k*.
pub struct Switch {
    pub itself: Host,
    hosts: Vec<Host>,
}

impl Switch {
    pub fn new(hosts: usize) -> Self {
        let switch = Self { itself: Host::new(), hosts: (0..hosts).map(|_| Host::new()).collect() };
        switch.itself.run("ip link add name switch type bridge; ip link set switch up");
        for (k, host) in switch.hosts.iter().enumerate() {
            let cable = format!("ip link add port{k} type veth peer name eth0 netns {}", host.process_id());
            switch.itself.run(&format!("{cable}; ip link set port{k} master switch up"));
            host.run(&format!("ip address add 10.0.0.{}/24 dev eth0; ip link set eth0 up", k + 1));
        }
        switch
    }

    /// One rank on each host.
    pub fn job(&self, variables: &[(&str, &str)]) -> Job {
        Job::of(self.hosts.iter().map(|host| host.rank(variables)))
    }

    /// Has each of two hosts drop what the other sends.
    pub fn cut(&self, first: usize, second: usize) {
        self.obstruct(first, second, "drop");
    }

    /// Has each of two hosts give nftables's `verdict` on the TCP packets that the other sends.
    pub fn obstruct(&self, first: usize, second: usize, verdict: &str) {
        for (host, other) in [(first, second), (second, first)] {
            self.hosts[host]
                .firewall("filter hook input", &format!("ip saddr 10.0.0.{} meta l4proto tcp {verdict}", other + 1));
        }
    }
}

impl Deref for Switch {
    type Target = [Host];

    fn deref(&self) -> &[Host] {
        &self.hosts
    }
}
