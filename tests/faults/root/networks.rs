//! Misleading names and interfaces, firewalls, and hosts that vanish.

use std::time::{Duration, SystemTime};

use nccl_stub::ErrorKind::RankLost;
use rustix::process::Signal;

use super::host::{Host, job_on};
use crate::harness::*;

const TCP: (&str, &str) = ("NCCL_STUB_TRANSPORT", "tcp");

#[track_caller]
pub fn works(mut job: Job, meet: Option<Meet>) {
    let meet = meet.unwrap_or_else(|| job.meet());
    let ranks = job.len();
    job.start_joining(&meet, ranks, PATIENT);
    job.succeeds();
    job.ask(Order::Split);
    job.ask(Order::Wander { seed: 1, until: 10 });
}

#[test]
#[ignore = "needs root"]
fn decoy_interfaces_and_wrong_host_names_need_no_settings() {
    let [first, second] = Host::pair();
    let elsewhere = Host::new();
    // Both decoys rank above the real interface. One has the same address on both hosts, and one loses packets.
    for (host, decoy) in [(&first, "10.8.0.1"), (&second, "10.9.0.1")] {
        host.run("ip link add ib0 type veth peer name ib1; ip address add 172.17.0.1/16 dev ib0; ip link set ib0 up");
        host.run(&format!("ip address add {decoy}/24 dev ib1; ip link set ib1 up"));
    }
    second.link(&elsewhere, "uplink", ["10.7.0.2/24", "10.7.0.1/24"]);
    second.run("ip route add default via 10.7.0.1");
    second.overlay("/etc/hosts", "10.0.0.1 node");

    first.overlay("/etc/hosts", "");
    works(job_on([&first, &second, &first, &second], &[TCP]), None);
    works(job_on([&first, &second, &second], &[TCP, ("NCCL_COMM_ID", "node:5000")]), Some(Meet::Address));
    first.run("echo 127.0.1.1 node > /etc/hosts");
    works(job_on([&first, &second, &first, &second], &[TCP, ("NCCL_COMM_ID", "node:5000")]), Some(Meet::Address));
    works(job_on([&first, &first, &second], &[TCP, ("NCCL_COMM_ID", "node:5000")]), Some(Meet::Address));
}

#[test]
#[ignore = "needs root"]
fn the_interface_that_is_named_is_the_one_used() {
    let [first, second] = Host::pair();
    first.link(&second, "fast0", ["10.1.0.1/24", "10.1.0.2/24"]);
    first.firewall("filter hook input", "iifname eth0 tcp dport != 5000 drop");
    let variables = [("NCCL_SOCKET_IFNAME", "fast"), ("NCCL_COMM_ID", "10.0.0.1:5000")];
    works(job_on([&first, &second], &variables[..1]), None);
    works(job_on([&first, &second, &first], &variables), Some(Meet::Address));
}

#[test]
#[ignore = "needs root"]
fn ipv6_alone_is_enough() {
    let first = Host::new();
    let second = Host::new();
    first.link(&second, "eth0", ["fd00::1/64", "fd00::2/64"]);
    for host in [&first, &second] {
        host.run("ip address del 127.0.0.1/8 dev lo");
    }
    works(job_on([&first, &second, &first], &[TCP]), None);
    works(job_on([&first, &second, &first], &[TCP, ("NCCL_COMM_ID", "[FD00::1]:5000")]), Some(Meet::Address));
}

#[test]
#[ignore = "needs root"]
fn localhost_works_with_either_family_alone() {
    for lacking in ["127.0.0.1/8", "::1/128"] {
        let host = Host::new();
        host.run(&format!("ip address del {lacking} dev lo"));
        works(job_on([&host; 3], &[TCP]), None);
        works(job_on([&host; 3], &[TCP, ("NCCL_COMM_ID", "localhost:5000")]), Some(Meet::Address));
    }
    let host = Host::new();
    let rank = |address| host.rank(&[TCP, ("NCCL_COMM_ID", address)]);
    works(Job::of(["[::1]:5000", "localhost:5000"].map(rank)), Some(Meet::Address));
}

const ONLY_REPLIES: &str = "policy drop; iifname lo accept; tcp flags & (syn|ack) != syn accept";

#[test]
#[ignore = "needs root"]
fn a_firewall_needs_only_the_port_range_open() {
    let [first, second] = Host::pair();
    for host in [&first, &second] {
        host.firewall("filter hook input", &format!("{ONLY_REPLIES}; tcp dport 5000-5002 accept"));
    }
    works(job_on([&first, &second, &first, &second], &[("NCCL_STUB_PORTS", "5000-5002")]), None);
}

#[test]
#[ignore = "needs root"]
fn a_rank_behind_a_forwarder_advertises_it() {
    let [outside, inside] = Host::pair();
    inside.firewall("nat hook prerouting", "tcp dport 7000 redirect to :6000");
    inside.firewall("filter hook input", "ct status dnat accept; tcp flags & (syn|ack) == syn reject with tcp reset");
    let job = |variables: &[_]| Job::of([outside.rank(&[]), inside.rank(variables), outside.rank(&[])]);

    let mut unconfigured = job(&[]);
    let meet = unconfigured.meet();
    unconfigured.start_joining(&meet, 3, PATIENT);
    unconfigured.blames(RankLost, 1, "cannot be reached by rank 2 at [10.0.0.2:");
    works(job(&[("NCCL_STUB_PORTS", "6000"), ("NCCL_STUB_ADVERTISE", "10.0.0.2:7000")]), None);
}

#[test]
#[ignore = "needs root"]
fn behind_a_forwarder_ranks_tell_each_other_that_they_run() {
    let [outside, inside] = Host::pair();
    inside.firewall("nat hook prerouting", "tcp dport 7000 redirect to :6000");
    let quick = ("NCCL_STUB_HOST_TIMEOUT", "6");
    let advertised = [quick, ("NCCL_STUB_PORTS", "6000"), ("NCCL_STUB_ADVERTISE", "10.0.0.2:7000")];
    let mut job = Job::of([outside.rank(&[quick]), inside.rank(&advertised), outside.rank(&[quick])]);
    job.join(PATIENT);
    std::thread::sleep(Duration::from_secs(7));
    job.ask(SUM);
    // A stopped rank's kernel still answers, as a proxy would for a host that has gone.
    let stopped = job.remove(1);
    stopped.stop();
    job.tell(SUM);
    job.blames(RankLost, 1, "went silent");
}

#[test]
#[ignore = "needs root"]
fn a_firewall_that_forgets_idle_connections_forgets_none_of_ours() {
    let [first, second] = Host::pair();
    second.firewall("filter hook input", "ct state invalid drop");
    second.run(
        "cd /proc/sys/net/netfilter; echo 0 > nf_conntrack_tcp_loose; echo 3 > nf_conntrack_tcp_timeout_established",
    );
    let mut job = job_on([&first, &second], &[]);
    job.join(PATIENT);
    for pause in [5, 0] {
        job.ask(Order::Act(Act::SendThenBarrier(1000)));
        std::thread::sleep(Duration::from_secs(pause));
    }
}

#[test]
#[ignore = "needs root"]
fn tiny_socket_buffers_carry_64_megabytes() {
    let [first, second] = Host::pair();
    for host in [&first, &second] {
        host.run("for way in r w; do echo 4096 4096 4096 > /proc/sys/net/ipv4/tcp_${way}mem; done");
    }
    let mut job = job_on([&first, &second], &[]);
    job.join(PATIENT);
    job.ask(Order::Sum { count: 8 << 20, times: 1 });
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_pauses_for_longer_than_the_host_timeout_is_not_lost() {
    let [first, second] = Host::pair();
    let mut job = job_on([&first, &second], &[("NCCL_STUB_HOST_TIMEOUT", "2")]);
    job.join(PATIENT);
    job[1].stop();
    job.tell(Order::Sum { count: 1 << 20, times: 1 });
    std::thread::sleep(Duration::from_secs(4));
    job[1].signal(Signal::CONT);
    job.succeeds();
}

#[test]
#[ignore = "needs root"]
fn a_host_that_vanishes_is_noticed_within_the_host_timeout() {
    each(
        &[("", 30, "sending"), ("10", 10, "sending"), ("10", 10, "waiting"), ("10", 10, "joining")],
        |(typed, limit, state)| {
            let [staying, vanishing] = Host::pair();
            let mut job = job_on([&staying, &staying, &vanishing], &[("NCCL_STUB_HOST_TIMEOUT", typed)]);
            let meet = job.meet();
            job.start_joining(&meet, if state == "joining" { 4 } else { 3 }, PATIENT);
            if state == "joining" {
                std::thread::sleep(BRIEF);
            } else {
                job.succeeds();
                let busy = if state == "sending" { 3 } else { 2 };
                for rank in &mut job[..busy] {
                    rank.tell(TRAIN);
                }
                let_them_block();
            }
            vanishing.firewall("filter hook output", "drop");
            let vanished = SystemTime::now();
            drop(job.remove(2));
            let noticed = job.blames(RankLost, 2, "its host went silent");
            let delay =
                report(format_args!("a host vanished while {state}, host timeout {limit} s"), vanished, noticed);
            assert!(delay < Duration::from_secs(limit));
            if state != "joining" {
                job.shrinks();
            }
        },
    );
}
