//! Networks that are cut, slow or misconfigured, and links that are made late.

use std::thread::sleep;
use std::time::Duration;

use nccl_stub::ErrorKind::{RankLost, Timeout};

use super::host::Host;
use super::switch::Switch;
use crate::harness::*;

const QUICK: (&str, &str) = ("NCCL_STUB_HOST_TIMEOUT", "4");

#[test]
#[ignore = "needs root"]
fn a_path_that_is_cut_during_a_shrink_costs_one_of_its_ends() {
    // The late rank comes before the cut is noticed, or after.
    each(&[("drop", 0), ("drop", 4), ("tcp flags != rst reject with tcp reset", 0)], |(verdict, delay)| {
        let network = Switch::new(5);
        let mut job = network.job(&[QUICK]);
        job.join(PATIENT);
        drop(job.remove(4));
        for rank in &mut job[..3] {
            rank.tell(Order::Shrink);
        }
        let_them_block();
        network.obstruct(1, 2, verdict);
        sleep(Duration::from_secs(delay));
        job[3].tell(Order::Shrink);
        let mut left_out = job.remove(2);
        job.has_shrunk();
        left_out.fails().is(RankLost, "rank 2 and rank 1 cannot reach each other");
    });
}

#[test]
#[ignore = "needs root"]
fn a_cut_between_live_ranks_names_the_pair() {
    let network = Switch::new(4);
    let mut job = network.job(&[QUICK]);
    job.join(PATIENT);
    job.tell(TRAIN);
    network.cut(1, 3);
    for rank in job.iter_mut() {
        rank.fails().is(RankLost, "between rank 1 and rank 3 went silent");
    }
    job.tell(Order::Shrink);
    job.remove(3).fails().is(RankLost, "go on without it");
    job.has_shrunk();
}

#[test]
#[ignore = "needs root"]
fn only_the_larger_side_of_a_split_network_goes_on_unless_fewer_may() {
    each(&["", "2", "3"], |least| {
        let network = Switch::new(5);
        let mut job = network.job(&[QUICK, ("NCCL_STUB_MIN_SURVIVORS", least)]);
        job.join(PATIENT);
        network.itself.run("ip link add name far type bridge; ip link set far up; ip link set port0 master far; ip link set port3 master far");
        job.tell(Order::Shrink);
        let mut minority = Job(vec![job.remove(0), job.remove(2)]);
        job.has_shrunk();
        match least {
            "" => {
                for rank in minority.iter_mut() {
                    rank.fails().is(RankLost, "no majority");
                }
            }
            "2" => minority.has_shrunk(),
            _ => {
                for rank in minority.iter_mut() {
                    rank.fails().is(RankLost, "min_survivors is 3");
                }
            }
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_waits_behind_a_slow_transfer_does_not_time_out() {
    let network = Switch::new(3);
    network[0].run("tc qdisc add dev eth0 root tbf rate 10mbit burst 128k limit 16m");
    let mut job = network.job(&[]);
    job.join(2 * BRIEF);
    job.ask(Order::Act(Act::SendThenBarrier(12 << 20)));
}

#[test]
#[ignore = "needs root"]
fn a_record_that_takes_longer_than_the_timeout_to_cross_is_no_failure() {
    each(&[&Order::Sum { count: 16 << 10, times: 1 }, &Order::Act(Act::SendThenBarrier(128 << 10))], |order| {
        let network = Switch::new(2);
        // Little data waits ahead of a probe.
        network[0].run("echo 4096 8192 8192 >/proc/sys/net/ipv4/tcp_wmem; ip link set eth0 gso_max_size 2048");
        let mut job = network.job(&[]);
        job.join(BRIEF);
        network[0].run("tc qdisc add dev eth0 root tbf rate 250kbit burst 4k limit 16m");
        job.ask(order.clone());
    });
}

#[test]
#[ignore = "needs root"]
fn a_link_that_is_down_for_eight_seconds_is_no_failure() {
    // An idle connection is probed now and then, so it matters when the link goes down.
    each(&[(0, true), (900, false), (2900, false), (2900, true)], |(idle, is_busy)| {
        let network = Switch::new(3);
        let mut job = network.job(&[]);
        job.join(PATIENT);
        sleep(Duration::from_millis(idle));
        network.itself.run("ip link set port1 down");
        job.tell(if is_busy { Order::Split } else { Order::Check });
        sleep(Duration::from_secs(8));
        network.itself.run("ip link set port1 up");
        job.succeeds();
        sleep(Duration::from_secs(7));
        job.ask(SUM);
    });
}

#[test]
#[ignore = "needs root"]
fn a_switch_that_loses_large_packets_is_pointed_to() {
    let network = Switch::new(3);
    for host in network.iter() {
        host.run("ip link set eth0 mtu 9000");
    }
    network.itself.run("ip link set port0 mtu 9000; ip link set port1 mtu 9000");
    let mut job = network.job(&[]);
    job.join(2 * BRIEF);
    job.ask(Order::Sum { count: 1, times: 1 });
    job.tell(TRAIN);
    for rank in job.iter_mut() {
        rank.fails().is(Timeout, "can exchange small packets but not large ones").is(Timeout, "MTU").of(2);
    }
}

#[test]
#[ignore = "needs root"]
fn late_links_pass_a_firewall_and_a_forwarder() {
    let [outside, inside] = Host::pair();
    let only_replies =
        "iifname lo accept; ct status dnat accept; tcp dport 5000-5011 accept; tcp flags & (syn|ack) == syn drop";
    for host in [&outside, &inside] {
        host.firewall("filter hook input", only_replies);
    }
    inside.firewall("nat hook prerouting", "tcp dport 7000 redirect to :6000");
    let rank = |rank| match rank {
        4 => inside.rank(&[("NCCL_STUB_PORTS", "6000"), ("NCCL_STUB_ADVERTISE", "10.0.0.2:7000")]),
        _ => outside.rank(&[("NCCL_STUB_PORTS", "5000-5011")]),
    };
    let mut job = Job::of((0..12).map(rank));
    job.join(PATIENT);
    job.ask(Order::Act(Act::MeetEveryone));
    drop(job.remove(7));
    job.shrinks();
    job.ask(Order::Act(Act::MeetEveryone));
    // The one port serves a second job while the first still has it.
    job.ask(Order::Act(Act::MakeGrid));
    job.join(PATIENT);
    job.ask(Order::Act(Act::MeetEveryone));
    job.ask(Order::Act(Act::SumInRow));
}
