//! New processes that take the place of lost ranks.

use std::time::Duration;

use nccl_stub::ErrorKind::{InvalidArgument, RankLost};
use rustix::process::Signal;

use crate::harness::*;

const REPLACE: Order = Order::Replace(PATIENT, None);

fn join() -> Order {
    Meet::Launcher.join(0, 0, PATIENT)
}

/// A launched job of four, and what starts one of its ranks again.
fn launch(medium: Medium) -> (Job, impl Fn(usize) -> Rank) {
    let name = unique_name();
    let start = move |rank| {
        let mut process = Rank::launched(medium, &name, rank, 4, &[]);
        process.tell(join());
        process
    };
    let mut job = Job((0..4).map(&start).collect());
    job.succeeds();
    (job, start)
}

#[track_caller]
fn is_whole(job: &mut Job, replacements: &[usize]) {
    job.has_shrunk();
    let expected: Vec<_> = (0..4).map(|rank| replacements.contains(&rank).to_string()).collect();
    assert_eq!(job.ask(Order::Act(Act::IsReplacement)), expected);
}

#[test]
fn replacements_take_the_lost_numbers_again_and_again() {
    each(PROCESSES, |medium| {
        let (mut job, start) = launch(medium);
        assert_eq!(job.ask(Order::Act(Act::IsReplacement)), ["false"; 4]);
        for victims in [&[2][..], &[0], &[0, 3]] {
            job.tell(TRAIN);
            for &victim in victims.iter().rev() {
                job.remove(victim);
            }
            for rank in job.iter_mut() {
                rank.fails().is(RankLost, "is lost");
            }
            job.tell(REPLACE);
            for &victim in victims.iter() {
                job.insert(victim, start(victim));
            }
            is_whole(&mut job, victims);
        }
        for rank in job.iter_mut() {
            rank.leaves_nothing();
        }
    });
}

#[test]
fn survivors_go_on_without_a_replacement_and_can_admit_it_later() {
    each(PROCESSES, |medium| {
        each(&[0, 1], |victim| {
            let (mut job, start) = launch(medium);
            drop(job.remove(victim));
            job.tell(Order::Replace(Duration::from_millis(300), None));
            job.has_shrunk();
            let late = start(victim);
            let_them_block();
            job.ask(SUM);
            job.tell(REPLACE);
            job.insert(victim, late);
            is_whole(&mut job, &[victim]);
        });
    });
}

#[test]
fn a_replacement_that_dies_while_it_joins_leaves_the_survivors_able_to_go_on() {
    each(PROCESSES, |medium| {
        let (mut job, start) = launch(medium);
        drop([job.remove(3), job.remove(1)]);
        job.tell(Order::Replace(2 * BRIEF, None));
        // This replacement waits at the rendezvous for the other one.
        let doomed = start(1);
        std::thread::sleep(BRIEF / 2);
        doomed.signal(Signal::KILL);
        job.has_shrunk();
    });
}

#[test]
fn a_survivor_that_dies_meanwhile_ends_the_wait() {
    each(PROCESSES, |medium| {
        let (mut job, _) = launch(medium);
        drop(job.remove(0));
        job.tell(REPLACE);
        std::thread::sleep(BRIEF / 2);
        drop(job.remove(1));
        job.has_shrunk();
    });
}

#[test]
fn a_job_that_joined_by_an_id_needs_a_new_one() {
    let mut job = Job::joined(Medium::Mixed, 4, PATIENT);
    job[0].refuses(REPLACE).is(InvalidArgument, "needs a new id");
    job.ask(SUM);
    let mut replacement = std::mem::replace(&mut job[2], Rank::new(Medium::Mixed, 2));
    replacement.ask(Order::Drop);
    let id = job[2].ask(Order::MakeId);
    job[2].tell(Meet::Id(id.clone()).join(2, 4, PATIENT));
    for rank in [0, 1, 3] {
        job[rank].tell(Order::Replace(PATIENT, Some(id.clone())));
    }
    is_whole(&mut job, &[2]);
    job.ask(Order::Split);
    job[0].refuses(Order::Replace(PATIENT, Some(id))).is(InvalidArgument, "sub-communicator");
}
