//! Clusters as operators and sites set them up: late names, `localhost` for rank 0, cables, and dead interfaces.

use std::time::Duration;

use nccl_stub::ErrorKind::{InvalidConfig, Timeout};

use super::host::{Host, job_on};
use super::networks::works;
use crate::harness::*;

/// One of the two ranks of a job that a script or an operator started.
fn pod(host: &Host, rank: &str, master: &str, more: &[(&str, &str)]) -> Rank {
    let variables = [("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", master), ("MASTER_PORT", "23456")];
    host.rank(&[&variables, more].concat())
}

#[test]
#[ignore = "needs root"]
fn a_name_that_is_published_late_or_moves_is_waited_for() {
    each(&["", "10.0.0.77 master"], |at_first| {
        let [first, second] = Host::pair();
        second.overlay("/etc/hosts", at_first);
        let mut job = Job::of([pod(&first, "0", "master", &[]), pod(&second, "1", "master", &[])]);
        job.tell(Meet::Launcher.join(0, 0, Duration::from_secs(12)));
        std::thread::sleep(Duration::from_secs(4));
        second.run("echo 10.0.0.1 master > /etc/hosts");
        job.succeeds();
        job.ask(SUM);
    });
}

#[test]
#[ignore = "needs root"]
fn a_name_that_is_never_published_is_in_the_error() {
    let failure = pod(&Host::new(), "1", "master", &[]).refuses(Meet::Launcher.join(0, 0, BRIEF));
    failure.is(Timeout, "cannot resolve the host name \"master\"").of(0);
}

#[test]
#[ignore = "needs root"]
fn rank_0_may_be_told_localhost() {
    let [first, second] = Host::pair();
    for sign in [("LOCAL_WORLD_SIZE", "1"), ("KUBERNETES_SERVICE_HOST", "10.0.0.1")] {
        let job = Job::of([pod(&first, "0", "localhost", &[sign]), pod(&second, "1", "10.0.0.1", &[sign])]);
        works(job, Some(Meet::Launcher));
    }
    // With no sign of other hosts, the job keeps to loopback.
    let mut job = Job::of([pod(&first, "0", "localhost", &[]), pod(&second, "1", "10.0.0.1", &[])]);
    job.tell(Meet::Launcher.join(0, 0, BRIEF));
    job[1].fails().is(Timeout, "Connection refused");
}

#[test]
#[ignore = "needs root"]
fn rank_0_need_not_be_on_the_master_host() {
    let torchrun = [("LOCAL_WORLD_SIZE", "1"), ("LOCAL_RANK", "0")];
    // Rank 0 comes before the stand-in opens or after, on the other host or on that one after all.
    each(&[(1, 0), (1, 3), (0, 3)], |(host, delay)| {
        let hosts = Host::pair();
        let mut job =
            Job::of([pod(&hosts[host], "0", "10.0.0.1", &torchrun), pod(&hosts[0], "1", "10.0.0.1", &torchrun)]);
        job[1].tell(Meet::Launcher.join(0, 0, PATIENT));
        std::thread::sleep(Duration::from_secs(delay));
        job[0].tell(Meet::Launcher.join(0, 0, PATIENT));
        job.succeeds();
        job.ask(SUM);
    });
}

/// Three hosts, of which each pair has a cable with its own subnet.
fn triangle() -> [Host; 3] {
    let hosts = [Host::new(), Host::new(), Host::new()];
    for (low, high) in [(0, 1), (0, 2), (1, 2)] {
        let addresses = [low, high].map(|end| format!("10.{low}.{high}.{}/24", end + 1));
        hosts[low].link(&hosts[high], &format!("cable{low}{high}"), addresses.each_ref().map(String::as_str));
    }
    hosts
}

#[test]
#[ignore = "needs root"]
fn each_pair_finds_its_own_cable() {
    let hosts = triangle();
    let switch = Host::new();
    // With no switch, the ranks reach the rendezvous by different cables.
    works(job_on(hosts.each_ref(), &[]), None);

    switch.run("ip link add name switch type bridge; ip link set switch up");
    for (index, host) in hosts.iter().enumerate() {
        let port = format!("eth{index}");
        let address = format!("10.9.0.{}/24", index + 1);
        host.link(&switch, &port, [&address, "10.8.0.1/32"]);
        switch.run(&format!("ip link set {port} master switch"));
        host.run("ip route add default via 10.9.0.254");
        host.firewall(
            "filter hook input",
            &format!("tcp dport 5000 accept; tcp sport 5000 accept; iifname {port} drop"),
        );
    }
    let [first, second, third] = hosts.each_ref();
    let variables = [("NCCL_STUB_RENDEZVOUS", "10.9.0.1:5000"), ("NCCL_SOCKET_IFNAME", "cable")];
    works(job_on([first, second, third, second], &variables), Some(Meet::Address));
}

#[test]
#[ignore = "needs root"]
#[cfg(feature = "cli")]
fn doctor_tells_a_good_link_from_a_blocked_one_and_one_that_loses_large_packets() {
    let hosts = triangle();
    hosts[0].firewall("filter hook input", "iifname cable02 meta length > 1000 drop");
    hosts[1].firewall("filter hook input", "iifname cable12 tcp flags syn drop");
    let doctor = |rank: usize| {
        let program = env!("CARGO_BIN_EXE_nccl-stub");
        let address = format!("10.0.{}.1:5000", rank.max(1));
        let variables = format!("NCCL_STUB_RANK={rank} NCCL_STUB_RANKS=3 NCCL_STUB_RENDEZVOUS={address}");
        hosts[rank].start(&format!("{variables} NCCL_SOCKET_IFNAME=cable '{program}' doctor --network"))
    };
    let [(status, report), others @ ..] = [0, 1, 2].map(doctor).map(|doctor| doctor.wait());
    assert!(
        !status.success() && others.iter().all(|(status, output)| status.success() && output.is_empty()),
        "{others:?}"
    );
    for words in [
        "node, ranks [1]: cable01 10.0.1.2, cable12 10.1.2.2",
        "node (rank 1) to node (rank 0): 10.0.1.2 to 10.0.1.1, round trip",
        "us, large messages pass",
        "node (rank 2) to node (rank 0): small messages pass and large ones do not: check the MTU",
        "node (rank 2) to node (rank 1): cannot connect at [10.0.1.2:",
    ] {
        assert!(report.contains(words), "{words}:\n{report}");
    }
}

#[test]
#[ignore = "needs root"]
fn interfaces_that_are_down_are_skipped() {
    let [first, second] = Host::pair();
    for (host, last) in [(&first, 1), (&second, 2)] {
        // One is switched off, and one has no carrier.
        host.run("ip link add eib0 type veth peer name eib1; ip link set eib0 up");
        host.run(&format!("ip address add 10.1.0.{last}/24 dev eib0; ip address add 10.2.0.{last}/24 dev eib1"));
    }
    works(job_on([&first, &second], &[("NCCL_SOCKET_IFNAME", "e")]), None);
    first.rank(&[("NCCL_SOCKET_IFNAME", "eib")]).refuses(Order::MakeId).is(InvalidConfig, "eib0 (down), eib1 (down)");
}
