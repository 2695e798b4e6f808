//! Pretend hosts. Their namespaces have no names, and vanish with the test however it ends.

use std::process::Command;

use crate::common::process::Child;
use crate::harness::{Job, Rank};

/// A network, a mount table and a host name. It has only loopback until it is [linked](Self::link).
pub struct Host(Child);

impl Host {
    pub fn new() -> Self {
        assert!(rustix::process::geteuid().is_root(), "this test makes namespaces: run it as root");
        let unshare = ["--net", "--mount", "--uts", "--propagation", "private", "sh", "-c", "echo ready; exec cat"];
        let mut host = Self(Child::spawn(Command::new("unshare").args(unshare)));
        host.0.expect("ready");
        host.run("ip link set lo up; echo node > /proc/sys/kernel/hostname");
        // No name server is asked.
        host.overlay("/etc/nsswitch.conf", "hosts: files");
        host
    }

    /// Two hosts, at 10.0.0.1 and 10.0.0.2.
    pub fn pair() -> [Self; 2] {
        let hosts = [Self::new(), Self::new()];
        hosts[0].link(&hosts[1], "eth0", ["10.0.0.1/24", "10.0.0.2/24"]);
        hosts
    }

    pub fn link(&self, other: &Self, interface: &str, addresses: [&str; 2]) {
        self.run(&format!("ip link add {interface} type veth peer name {interface} netns {}", other.0.id()));
        for (host, address) in [self, other].into_iter().zip(addresses) {
            let at_once = if address.contains(':') { "nodad" } else { "" };
            host.run(&format!("ip address add {address} dev {interface} {at_once}; ip link set {interface} up"));
        }
    }

    /// Runs a shell script on this host, and returns what it printed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.start(script).succeed()
    }

    pub fn start(&self, script: &str) -> Child {
        let [nsenter, options @ ..] = self.entry();
        Child::spawn(Command::new(nsenter).args(options).args(["sh", "-ec", script]))
    }

    /// Gives this host its own version of a file.
    pub fn overlay(&self, path: &str, text: &str) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{text}\n")).unwrap();
        self.run(&format!("mount --bind '{}' {path}", file.path().display()));
    }

    /// Adds `rules` to a chain at `hook`, such as `filter hook input`.
    pub fn firewall(&self, hook: &str, rules: &str) {
        let name = hook.replace(' ', "_");
        self.run(&format!("nft 'table inet {name} {{ chain rules {{ type {hook} priority 0; {rules}; }}; }}'"));
    }

    /// A rank with no network settings but `variables`.
    pub fn rank(&self, variables: &[(&str, &str)]) -> Rank {
        let mut command = Rank::command(&self.entry().each_ref().map(String::as_str));
        Rank::spawn(command.env_remove("NCCL_SOCKET_IFNAME").envs(variables.iter().copied()))
    }

    pub fn process_id(&self) -> u32 {
        self.0.id()
    }

    fn entry(&self) -> [String; 5] {
        ["nsenter", &format!("--target={}", self.0.id()), "--net", "--mount", "--uts"].map(Into::into)
    }
}

/// A job with one rank on each of `hosts`.
pub fn job_on<const N: usize>(hosts: [&Host; N], variables: &[(&str, &str)]) -> Job {
    Job::of(hosts.map(|host| host.rank(variables)))
}
