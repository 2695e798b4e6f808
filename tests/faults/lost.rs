//! Ranks that die, abort, panic or leave.

use std::time::Duration;

use nccl_stub::ErrorKind::{Aborted, RankLeft, RankLost};
use rustix::process::Signal;

use crate::harness::*;

#[test]
fn every_survivor_names_a_rank_killed_in_mid_collective() {
    // Nine ranks use the tree, where most never exchange with the victim.
    for (ranks, victim, count) in [(2, 1, 1), (4, 0, 500_000), (4, 2, 1), (9, 0, 1), (9, 8, 50_000)] {
        for &medium in PROCESSES {
            let mut job = Job::joined(medium, ranks, PATIENT);
            job.tell(Order::Sum { count, times: usize::MAX });
            let_them_block();
            let killed = job.remove(victim).signal(Signal::KILL);
            let noticed = job.blames(RankLost, victim, "is lost");
            report(format_args!("{medium:?}, rank {victim} of {ranks} killed"), killed, noticed);
            // Alone, a call can only end by failing at once.
            job[0].refuses(SUM).is(RankLost, "is lost").of(victim);
            for rank in job.iter_mut() {
                rank.leaves_nothing();
            }
        }
    }
}

#[test]
fn a_rank_that_died_between_calls_fails_the_next() {
    each(PROCESSES, |medium| {
        let mut job = Job::joined(medium, 3, PATIENT);
        job.ask(SUM);
        drop(job.remove(0));
        job.tell(SUM);
        job.blames(RankLost, 0, "is lost");
    });
}

#[test]
fn peers_get_the_reason_of_an_abort_or_a_panic() {
    each(MEDIA, |medium| {
        for (order, reason) in [(Order::AbortSoon(Duration::ZERO, 1), "out of memory"), (Order::Panic, "panicked")] {
            let mut job = Job::joined(medium, 4, PATIENT);
            let mut culprit = job.remove(2);
            job.tell(SUM);
            let_them_block();
            culprit.ask(order);
            job.blames(Aborted, 2, reason);
        }
    });
}

#[test]
fn eight_threads_abort_a_blocked_call_and_all_get_one_reason() {
    each(MEDIA, |medium| {
        let mut job = Job::joined(medium, 3, PATIENT);
        let mut late = job.remove(2);
        job[0].ask(Order::AbortSoon(Duration::from_millis(100), 8));
        job.tell(SUM);
        // Until the news reaches it, the late rank could finish the sum with what the others sent.
        eventually(|| late.ask(Order::Check).contains("aborted").then_some(()).ok_or("it was not told".into()));
        let failures = [job[0].fails(), job[1].fails(), late.refuses(SUM)];
        let reasons = failures.map(|it| it.is(Aborted, "out of memory").of(0).message);
        let reasons = reasons.each_ref().map(|message| message.split_once("thread").unwrap().1);
        assert_eq!(reasons, [reasons[0]; 3]);
        job.ask(Order::Drop);
    });
}

#[test]
fn peers_are_told_when_a_rank_left_the_loop_early() {
    each(MEDIA, |medium| {
        let mut job = Job::joined(medium, 4, PATIENT);
        let mut leaver = job.remove(1);
        job.tell(Order::Sum { count: 1000, times: 10 });
        leaver.ask(Order::Sum { count: 1000, times: 7 });
        leaver.ask(Order::Drop);
        job.blames(RankLeft, 1, "after 7 collectives");
    });
}

#[test]
fn exiting_straight_after_the_last_collective_is_no_error() {
    each(PROCESSES, |medium| {
        for (ranks, count) in [(3, 1), (3, 200_000), (9, 1), (9, 50_000)].repeat(2) {
            let mut job = Job::joined(medium, ranks, PATIENT);
            job.tell(Order::Sum { count, times: 1 });
            job.tell(Order::Exit);
            job.succeeds();
        }
    });
}

#[test]
fn a_reset_between_live_ranks_is_named_as_such_and_all_go_on() {
    // In a world of 12, ranks 1 and 4 have a data link and no control connection.
    each(&[(2, 0, 1), (4, 1, 2), (12, 1, 2), (12, 1, 4)], |(ranks, low, high)| {
        let mut job = Job::joined(Medium::Tcp, ranks, PATIENT);
        job.ask(Order::Act(Act::MeetEveryone));
        let [first, second] = job.get_disjoint_mut([low, high]).unwrap();
        assert!(first.reset_connections_to(second) > 0);
        job.tell(Order::Act(Act::MeetEveryone));
        job.tell(SUM);
        for rank in job.iter_mut() {
            _ = rank.reply();
            rank.fails().is(RankLost, &format!("the connection between rank {low} and rank {high} was reset"));
        }
        job.shrinks();
    });
}

#[test]
fn ranks_that_leave_a_large_world_do_not_disturb_those_that_stay() {
    each(PROCESSES, |medium| {
        let mut job = Job::joined(medium, 20, PATIENT);
        let mut pair = Job(vec![job.remove(3), job.remove(9)]);
        job.ask(Order::Drop);
        pair[0].tell(Order::Receive(10));
        std::thread::sleep(BRIEF / 2);
        assert_eq!(pair[1].ask(Order::Check), "");
        pair.remove(1).signal(Signal::KILL);
        pair.blames(RankLost, 10, "is lost");
    });
}
