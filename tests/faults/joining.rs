//! Faults during the join, and many joins at once.

use std::time::Duration;

use nccl_stub::ErrorKind::{Aborted, Mismatch, RankLost, System, Timeout, Unavailable};
use rustix::process::Signal;

use crate::harness::*;

/// Ranks that join at a port which rank 0 opens.
pub fn at_address(address: &str, ranks: usize) -> Job {
    Job::of((0..ranks).map(|_| Rank::with(&[("NCCL_COMM_ID", address)])))
}

#[test]
fn all_name_the_rank_that_never_joins() {
    each(MEDIA, |medium| {
        let mut job = Job::new(medium, 3);
        let meet = job.meet();
        for (each, rank) in job.iter_mut().zip([0, 1, 3]) {
            each.tell(meet.join(rank, 4, BRIEF));
        }
        job.blames(Timeout, 2, "did not join");
    });
}

#[test]
fn all_name_rank_0_if_it_never_opens_the_rendezvous() {
    let mut job = at_address(&format!("127.0.0.1:{}", fixed_port()), 2);
    for (each, rank) in job.iter_mut().zip(1..) {
        each.tell(Meet::Address.join(rank, 3, Duration::from_millis(300)));
    }
    job.blames(Timeout, 0, "opened no rendezvous");
}

/// A job of four, of which all but the last rank are waiting in the join.
fn nearly_joined(medium: Medium, timeout: Duration) -> (Job, Meet) {
    let mut job = Job::new(medium, 3);
    let meet = job.meet();
    job.start_joining(&meet, 4, timeout);
    // Nothing shows that a rank has reached the rendezvous, so this allows for a loaded machine.
    std::thread::sleep(BRIEF / 2);
    (job, meet)
}

#[test]
fn a_rank_that_dies_while_joining_is_named_at_once() {
    each(PROCESSES, |medium| {
        each(&[0, 1], |victim| {
            let (mut job, _) = nearly_joined(medium, PATIENT);
            let killed = job.remove(victim).signal(Signal::KILL);
            let noticed = job.blames(RankLost, victim, "joining");
            report(format_args!("{medium:?}, rank {victim} killed while joining"), killed, noticed);
        });
    });
}

#[test]
fn a_rank_that_stops_while_joining_is_named_at_the_deadline() {
    each(PROCESSES, |medium| {
        let mut last = Rank::new(medium, 3);
        let (mut job, meet) = nearly_joined(medium, 2 * BRIEF);
        let stopped = job.remove(1);
        stopped.stop();
        last.tell(meet.join(3, 4, 2 * BRIEF));
        job.push(last);
        job.blames(Timeout, 1, "it is stopped");
    });
}

#[test]
fn an_interrupted_join_tells_the_others() {
    each(MEDIA, |medium| {
        let mut job = Job::new(medium, 3);
        let meet = job.meet();
        job[1].ask(Order::AbortSoon(BRIEF / 2, 1));
        job.start_joining(&meet, 4, PATIENT);
        job.blames(Aborted, 1, "interrupted");
    });
}

#[test]
fn an_id_that_is_used_up_or_orphaned_is_refused_at_once() {
    let mut job = Job::new(Medium::Tcp, 2);
    let meet = job.meet();
    job.start_joining(&meet, 2, PATIENT);
    job.succeeds();
    job[1].refuses(meet.join(1, 2, PATIENT)).is(RankLost, "used already");
    let meet = job.meet();
    drop(job.remove(0));
    job[0].refuses(meet.join(1, 2, PATIENT)).is(RankLost, "its maker has exited");
}

#[test]
fn the_maker_of_the_id_need_not_be_a_rank_or_outlive_the_join() {
    let mut maker = Rank::with(&[]);
    let mut job = Job::new(Medium::Mixed, 3);
    job.start_joining(&Meet::Id(maker.ask(Order::MakeId)), 3, PATIENT);
    job.succeeds();
    drop(maker);
    job.ask(SUM);
}

#[test]
fn ranks_that_require_different_transports_are_told_so() {
    let mut job = Job::of([Rank::new(Medium::Shm, 0), Rank::new(Medium::Tcp, 1)]);
    let meet = job.meet();
    job.start_joining(&meet, 2, PATIENT);
    job.blames(Unavailable, 0, "required");
}

#[test]
fn a_hundred_jobs_in_a_row_share_one_port() {
    let mut job = at_address(&format!("localhost:{}", fixed_port()), 3);
    for _ in 0..100 {
        job.start_joining(&Meet::Address, 3, PATIENT);
        job.tell(SUM);
    }
    for _ in 0..200 {
        job.succeeds();
    }
}

#[test]
fn thirty_two_launched_jobs_run_at_once() {
    let launch = |name: String| {
        ["0", "1"].map(|rank| {
            let launcher = [("NCCL_STUB_JOB", &*name), ("NCCL_STUB_RANK", rank), ("NCCL_STUB_RANKS", "2")];
            Rank::spawn(Rank::command(&[]).envs(launcher).env("NCCL_STUB_TRANSPORT", "tcp"))
        })
    };
    let mut all = Job::of(std::iter::repeat_with(unique_name).take(32).flat_map(launch));
    assert_eq!(all.ask(Meet::Launcher.join(0, 0, PATIENT)), ["0 of 2", "1 of 2"].repeat(32));
    all.ask(SUM);
}

#[test]
fn two_jobs_with_one_identity_both_fail_and_never_mix() {
    let port = fixed_port().to_string();
    let address = format!("127.0.0.1:{}", fixed_port());
    each(&[("MASTER_ADDR", "127.0.0.1"), ("NCCL_STUB_RENDEZVOUS", &*address)], |place| {
        let rank = |rank| Rank::with(&[("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_PORT", &port), place]);
        let mut both = Job::of(["0", "0", "1", "1"].map(rank));
        for rank in both.iter_mut() {
            rank.tell(Meet::Launcher.join(0, 0, PATIENT));
            std::thread::sleep(BRIEF / 2);
        }
        both.blames(Mismatch, 0, "a second rank 0");
    });
}

#[test]
fn two_rank_0s_that_start_together_both_fail() {
    let port = fixed_port().to_string();
    let variables = [("RANK", "0"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "localhost"), ("MASTER_PORT", &port)];
    let mut both = Job::of([Rank::with(&variables), Rank::with(&variables)]);
    both.tell(Meet::Launcher.join(0, 0, BRIEF));
    both.blames(Mismatch, 0, "check that RANK differs");
}

#[test]
fn a_port_that_is_taken_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let failure = at_address(&address.to_string(), 1)[0].refuses(Meet::Address.join(0, 2, PATIENT));
    failure.is(System, &format!("cannot listen on port {}", address.port()));
}
