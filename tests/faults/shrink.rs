//! Survivors that carry on without the others.

use std::time::Duration;

use nccl_stub::ErrorKind::{Aborted, InvalidArgument, Mismatch, RankLost, System, Timeout};
use rustix::process::Signal;

use crate::harness::*;

#[test]
fn a_job_shrinks_again_and_again_down_to_one() {
    each(&[PROCESSES, &[Medium::Mixed]].concat(), |medium| {
        let mut job = Job::joined(medium, 6, PATIENT);
        for victim in [0, 4, 1, 0, 0] {
            job.tell(TRAIN);
            drop(job.remove(victim));
            job.blames(RankLost, victim, "is lost");
            job.shrinks();
        }
        job[0].leaves_nothing();
    });
}

#[test]
fn a_stopped_rank_is_left_out_and_told_so_when_it_wakes() {
    each(PROCESSES, |medium| {
        each(&[true, false], |was_named| {
            let mut job = Job::joined(medium, 4, BRIEF);
            let mut stopped = job.remove(0);
            stopped.stop();
            if was_named {
                job.tell(SUM);
                job.blames(Timeout, 0, "it is stopped");
            }
            job.shrinks();
            stopped.signal(Signal::CONT);
            stopped.refuses(Order::Shrink).is(Timeout, "go on without it").of(0);
            job.ask(SUM);
        });
    });
}

#[test]
fn ranks_that_panic_or_leave_are_left_out() {
    each(MEDIA, |medium| {
        let mut job = Job::joined(medium, 5, PATIENT);
        let mut panicker = job.remove(0);
        job.tell(SUM);
        panicker.ask(Order::Panic);
        job.blames(Aborted, 0, "panicked");
        job.shrinks();
        job.remove(2).ask(Order::Drop);
        job.shrinks();
    });
}

#[test]
fn a_rank_that_never_calls_is_left_out() {
    each(MEDIA, |medium| {
        let mut job = Job::joined(medium, 3, BRIEF);
        let mut idle = job.remove(1);
        job.shrinks();
        idle.refuses(Order::Shrink).is(Timeout, "go on without it");
        idle.refuses(Order::Shrink).is(InvalidArgument, "already");
    });
}

#[test]
fn all_carry_on_after_a_mismatch_or_an_abort() {
    each(MEDIA, |medium| {
        let mut job = Job::joined(medium, 3, PATIENT);
        for (rank, each) in job.iter_mut().enumerate() {
            each.tell(Order::Differ(Difference::Type, rank == 2));
        }
        job.blames(Mismatch, 2, "f32");
        job.shrinks();
        job[1].ask(Order::AbortSoon(Duration::ZERO, 1));
        job.tell(TRAIN);
        job.blames(Aborted, 1, "out of memory");
        job.shrinks();
    });
}

#[test]
fn ranks_that_timed_out_on_each_other_do_not_part_ways() {
    each(MEDIA, |medium| {
        let mut job = Job::joined(medium, 2, BRIEF);
        for rank in 0..2 {
            job[rank].tell(Order::Receive(1 - rank));
        }
        job.blames(Timeout, 0, "deadlock: ranks [0, 1]");
        job.remove(0).refuses(Order::Shrink).is(Timeout, "go on without it");
        job.shrinks();
    });
}

#[test]
fn sixteen_ranks_that_are_short_of_descriptors_all_go_on() {
    let mut job = Job::new(Medium::Tcp, 16);
    job.ask(Order::Adopt(Habit::DescriptorLimit(60)));
    job.join(PATIENT);
    job.ask(Order::Act(Act::MeetEveryone));
    drop(job.remove(5));
    job.shrinks();
    job.ask(Order::Act(Act::MeetEveryone));
}

#[test]
fn a_rank_that_has_no_descriptor_left_says_so_and_the_others_go_on() {
    each(PROCESSES, |medium| {
        each(&[0, 3], |short| {
            let mut job = Job::joined(medium, 5, PATIENT);
            drop(job.remove(4));
            let mut poor = job.remove(short);
            poor.ask(Order::Adopt(Habit::DescriptorLimit(8)));
            job.tell(Order::Shrink);
            poor.refuses(Order::Shrink).is(System, "ulimit -n").of(short);
            job.has_shrunk();
        });
    });
}

#[test]
fn fewer_than_the_least_number_of_survivors_do_not_go_on() {
    let mut job = Job::of((0..4).map(|_| Rank::with(&[("NCCL_STUB_MIN_SURVIVORS", "3")])));
    job.join(PATIENT);
    drop(job.remove(0));
    job.shrinks();
    drop(job.remove(2));
    job.tell(Order::Shrink);
    for rank in job.iter_mut() {
        rank.fails().is(RankLost, "of 3 ranks are left, and min_survivors is 3");
    }
}

#[test]
fn two_survivors_that_were_not_neighbours_find_each_other() {
    each(PROCESSES, |medium| {
        let mut job = Job::joined(medium, 20, PATIENT);
        let mut survivors = Job(vec![job.remove(3), job.remove(9)]);
        for rank in job.iter() {
            rank.stop();
        }
        drop(job);
        survivors.shrinks();
    });
}
