//! Large worlds within ordinary limits.

use std::time::Instant;

use nccl_stub::ErrorKind::{InvalidArgument, RankLost};
use nccl_stub::MAX_RANKS;

use crate::harness::*;

#[test]
#[ignore = "keeps two cores busy for half a minute, which would starve the other tests"]
fn two_hundred_and_fifty_six_processes_fit_the_usual_descriptor_limit() {
    for &medium in PROCESSES {
        let mut job = Job::new(medium, 256);
        // Root is exempt from the limit on descriptors in flight.
        job.ask(Order::Adopt(Habit::DescriptorLimit(1024)));
        job.ask(Order::Adopt(Habit::Unprivileged));
        let began = Instant::now();
        job.join(PATIENT);
        println!("{medium:?}: 256 processes joined in {:.1?}", began.elapsed());
        job.ask(SUM);
        drop(job.remove(100));
        job.tell(SUM);
        job.blames(RankLost, 100, "is lost");
    }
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
    let (by_id, by_name) = (job.meet(), Meet::Name(unique_name()));
    for ranks in [0, MAX_RANKS + 1, usize::MAX] {
        for order in [by_id.join(0, ranks, PATIENT), by_name.join(0, ranks, PATIENT), Order::Local(ranks)] {
            job[0].refuses(order).is(InvalidArgument, &format!("expected 1 to {MAX_RANKS}"));
        }
    }
}
