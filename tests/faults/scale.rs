//! Large worlds within ordinary limits.

use std::time::{Duration, Instant};

use nccl_stub::ErrorKind::{InvalidArgument, RankLost};
use nccl_stub::MAX_RANKS;
use rustix::process::Signal;

use crate::harness::*;

/// Joins, all-reduces up to 512 KiB, loses a rank, names it, shrinks and closes, with few descriptors.
fn survives_with_few_descriptors(ranks: usize, most_descriptors: usize) {
    for &medium in PROCESSES {
        let mut job = Job::new(medium, ranks);
        job.ask(Order::Adopt(Habit::DescriptorLimit(128)));
        // Root is exempt from the limit on descriptors in flight.
        job.ask(Order::Adopt(Habit::Unprivileged));
        let began = Instant::now();
        job.join(PATIENT);
        let joined = began.elapsed();
        job.ask(Order::Sum { count: 256 * ranks.min(256), times: 1 });
        let held = job.ask(Order::Act(Act::Descriptors)).iter().map(|count| count.parse().unwrap()).max().unwrap_or(0);
        assert!(held <= most_descriptors, "a rank holds {held} descriptors");

        let victim = job.remove(ranks * 2 / 5);
        job.tell(SUM);
        std::thread::sleep(Duration::from_millis(4 * ranks as u64));
        let killed = victim.signal(Signal::KILL);
        report(
            format_args!("{medium:?}, one of {ranks} killed"),
            killed,
            job.blames(RankLost, ranks * 2 / 5, "is lost"),
        );
        let began = Instant::now();
        job.shrinks();
        println!(
            "{medium:?}, {ranks} ranks: joined in {joined:.1?}, held {held} descriptors, shrank in {:.1?}",
            began.elapsed()
        );
        job.ends_cleanly();
    }
}

#[test]
fn thirty_two_processes_hold_few_descriptors() {
    survives_with_few_descriptors(32, 40);
}

#[test]
#[ignore = "keeps two cores busy for over a minute"]
fn two_hundred_and_fifty_six_processes_hold_few_descriptors() {
    survives_with_few_descriptors(256, 64);
}

#[test]
#[ignore = "keeps two cores busy for minutes"]
fn a_thousand_and_twenty_four_processes_hold_few_descriptors() {
    survives_with_few_descriptors(MAX_RANKS, 64);
}

#[test]
fn two_hundred_and_fifty_six_threads_need_no_descriptors() {
    let mut rank = Rank::with(&[]);
    rank.ask(Order::Adopt(Habit::DescriptorLimit(16)));
    rank.ask(Order::Local(256));
}

#[test]
fn a_world_that_is_too_large_is_refused_at_once() {
    let mut job = Job::new(Medium::Tcp, 1);
    let by_id = job.meet();
    let by_name = Meet::Name(unique_name());
    for ranks in [0, MAX_RANKS + 1, usize::MAX] {
        for order in [by_id.join(0, ranks, PATIENT), by_name.join(0, ranks, PATIENT), Order::Local(ranks)] {
            job[0].refuses(order).is(InvalidArgument, &format!("expected 1 to {MAX_RANKS}"));
        }
    }
}
