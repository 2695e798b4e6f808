//! Faults among communicators that were made from one another.

use std::thread::sleep;
use std::time::Duration;

use nccl_stub::ErrorKind::{Aborted, Mismatch, RankLost};
use rustix::process::Signal;

use crate::harness::*;

/// Rows {0, 1} and {2, 3}; columns {0, 2} and {1, 3}.
fn grid(medium: Medium) -> Job {
    let mut job = Job::joined(medium, 4, PATIENT);
    job.ask(Order::Act(Act::MakeGrid));
    job
}

#[test]
fn a_rank_that_shares_no_child_with_a_dead_one_learns_of_it_too() {
    each(PROCESSES, |medium| {
        let mut job = grid(medium);
        job.tell(Order::Act(Act::LoopOverGrid));
        let_them_block();
        let killed = job.remove(3).signal(Signal::KILL);
        let outsider = job[0].fails().is(RankLost, "rank 3 of the parent communicator is lost");
        assert_eq!(outsider.rank, None);
        report(format_args!("{medium:?}, a death in another child"), killed, outsider.at);
        for rank in &mut job[1..] {
            rank.fails().is(RankLost, "is lost").of(1);
        }
        for failure in job.ask(Order::Check) {
            assert!(failure.contains("rank 3 is lost"), "{failure}");
        }
        job.shrinks();
    });
}

#[test]
fn a_child_whose_members_are_alive_finishes_its_work() {
    each(PROCESSES, |medium| {
        let mut job = grid(medium);
        drop(job.remove(3));
        job.tell(SUM);
        job.blames(RankLost, 3, "is lost");
        for rank in &mut job[..2] {
            rank.tell(Order::Act(Act::SumInRow));
        }
        for rank in &mut job[..2] {
            rank.succeeds();
        }
        // Rank 1 has carried on, so it may take its time again. The same goes after a shrink.
        for shrinks in [true, false] {
            job[0].tell(Order::Act(Act::SumInRow));
            sleep(Duration::from_millis(800));
            job[1].ask(Order::Act(Act::SumInRow));
            job[0].succeeds();
            if shrinks {
                job.shrinks();
            }
        }
    });
}

#[test]
fn a_wait_ends_for_a_rank_that_has_left_to_shrink_the_parent() {
    each(MEDIA, |medium| {
        let mut job = grid(medium);
        job[0].tell(Order::Act(Act::SumInRow));
        for rank in &mut job[1..] {
            rank.tell(Order::Shrink);
        }
        job[0].fails().is(Aborted, "has left to shrink the parent").of(1);
        job[0].tell(Order::Shrink);
        job.has_shrunk();
    });
}

#[test]
fn subgroups_of_a_large_world_meet_and_differing_lists_are_shown() {
    each(MEDIA, |medium| {
        let mut job = Job::joined(medium, 12, PATIENT);
        for members in [vec![9, 0, 3], (1..12).rev().collect(), vec![9, 0, 3]] {
            for &rank in members.iter() {
                job[rank].tell(Order::Act(Act::Subgroup(members.clone())));
            }
            for &rank in members.iter() {
                job[rank].succeeds();
            }
        }
        job[0].tell(Order::Act(Act::Subgroup(vec![0, 3])));
        job[3].tell(Order::Act(Act::Subgroup(vec![3, 0])));
        for rank in [0, 3] {
            job[rank].fails().is(Mismatch, "rank 0 called subgroup([0, 3]) but rank 3 called subgroup([3, 0])");
        }
    });
}
