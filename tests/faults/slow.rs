//! Ranks that are late, absent or stopped.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use nccl_stub::ErrorKind::{Aborted, Timeout};
use rustix::process::Signal;

use crate::harness::*;

#[test]
fn all_name_the_same_stopped_rank_at_the_deadline() {
    each(PROCESSES, |medium| {
        each(&[(4, 0), (4, 2), (9, 5)], |(ranks, victim)| {
            let mut job = Job::joined(medium, ranks, BRIEF);
            job.tell(TRAIN);
            let mut stopped = job.remove(victim);
            let began = SystemTime::now();
            stopped.stop();
            let noticed = job.blames(Timeout, victim, "it is stopped");
            assert!(report(format_args!("{medium:?}, stopped, timeout {BRIEF:?}"), began, noticed) >= BRIEF);
            stopped.signal(Signal::CONT);
            stopped.fails().is(Timeout, "it is stopped").of(victim);
        });
    });
}

#[test]
fn all_name_the_same_rank_that_never_calls() {
    each(MEDIA, |medium| {
        let cases =
            [(4, &SUM, "has not called"), (9, &SUM, "has not called"), (3, &Order::Receive(2), "matching call")];
        each(&cases, |(ranks, order, words)| {
            let mut job = Job::joined(medium, ranks, BRIEF);
            let _idle = job.remove(2);
            job.tell(order.clone());
            job.blames(Timeout, 2, words);
        });
    });
}

/// Where the other ranks wait for a late one.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Wait {
    Join,
    Collective,
    /// In a collective that is too long for the links' buffers.
    FullBuffers,
}

#[test]
fn a_late_rank_is_no_failure_and_waiting_for_it_is_cheap() {
    const LATE: Duration = Duration::from_secs(5);
    /// Time enough, on a loaded machine, to make the data and to fill the links' buffers with it.
    const FILLING: Duration = Duration::from_secs(2);
    // An emulator spends that much on translating the code.
    let most = if std::env::var_os("NCCL_STUB_TEST_EMULATOR").is_some() { 0.1 } else { 0.02 };
    each(PROCESSES, |medium| {
        each(&[Wait::Join, Wait::Collective, Wait::FullBuffers], |wait| {
            let mut job = Job::new(medium, 3);
            let orders = if wait == Wait::Join {
                let meet = job.meet();
                [0, 1, 2].map(|rank| meet.join(rank, 3, PATIENT))
            } else {
                job.join(PATIENT);
                let sum = if wait == Wait::FullBuffers { Order::Sum { count: 1 << 20, times: 1 } } else { SUM };
                [sum.clone(), sum.clone(), sum]
            };
            let [first_order, second_order, late_order] = orders;

            let at_start = job[0].processor_time();
            job[0].tell(first_order);
            job[1].tell(second_order);
            if wait == Wait::FullBuffers {
                sleep(FILLING);
            }
            let before_waiting = job[0].processor_time();
            sleep(LATE);
            let after_waiting = job[0].processor_time();
            job[2].tell(late_order);
            job.succeeds();

            // Moving and summing megabytes is work, and is left out. The short calls are counted whole.
            let used = match wait {
                Wait::FullBuffers => after_waiting - before_waiting,
                Wait::Join | Wait::Collective => job[0].processor_time() - at_start,
            };
            let share = used.div_duration_f64(LATE);
            println!("{medium:?}, {wait:?}: a waiter used {:.2}% of a core", 100.0 * share);
            assert!(share < most);
        });
    });
}

#[test]
fn a_job_that_is_suspended_past_its_timeout_carries_on() {
    each(PROCESSES, |medium| {
        each(&[None, Some(&SUM), Some(&Order::Request), Some(&Order::Shrink)], |order| {
            let mut job = Job::new(medium, 3);
            let meet = job.meet();
            if order.is_some() {
                job.start_joining(&meet, 3, BRIEF);
                job.succeeds();
            }
            let order = |rank| order.cloned().unwrap_or_else(|| meet.join(rank, 3, BRIEF));
            for rank in 0..2 {
                job[rank].tell(order(rank));
            }
            let_them_block();
            for rank in job.iter() {
                rank.stop();
            }
            sleep(2 * BRIEF);
            for rank in job.iter() {
                rank.signal(Signal::CONT);
            }
            let_them_block();
            job[2].tell(order(2));
            job.succeeds();
            assert!(job.ask(Order::Transports).iter().all(|letters| letters.len() == 3));
            job.ask(SUM);
        });
    });
}

#[test]
fn a_wait_lasts_while_the_rank_that_it_waits_for_moves_data() {
    each(MEDIA, |medium| {
        let mut job = Job::joined(medium, 4, BRIEF);
        for rank in 0..2 {
            job[rank].tell(Order::Act(Act::PingPong(1 - rank)));
        }
        job[2].tell(Order::Receive(0));
        sleep(BRIEF + BRIEF / 2);
        job[3].ask(Order::AbortSoon(Duration::ZERO, 1));
        job[2].fails().is(Aborted, "out of memory").of(3);
    });
}

#[test]
fn data_that_moves_elsewhere_does_not_hide_an_idle_rank() {
    each(MEDIA, |medium| {
        let mut job = Job::joined(medium, 4, BRIEF);
        for rank in 0..2 {
            job[rank].tell(Order::Act(Act::PingPong(1 - rank)));
        }
        job[2].refuses(Order::Receive(3)).is(Timeout, "has not made the matching call").of(3);
    });
}
