//! The library as a guest in its host process.

use nccl_stub::ErrorKind::{RankLost, System};
use rustix::process::{Pid, Signal};

use crate::harness::*;

fn joined_with(medium: Medium, habit: Habit) -> Job {
    let mut job = Job::new(medium, 3);
    job.ask(Order::Adopt(habit));
    job.join(PATIENT);
    job
}

#[test]
fn no_thread_descriptor_or_mapping_outlives_the_communicator() {
    each(PROCESSES, |medium| {
        let mut job = Job::joined(medium, 3, PATIENT);
        for order in [SUM, Order::Request, Order::Split, Order::Request, Order::Shrink, Order::Local(3)] {
            job.ask(order);
        }
        let held = job[1].ask(Order::Leftovers);
        assert!(held.contains("nccl-stub-watch") && held.contains("socket:"), "{held}");
        assert_eq!(held.contains("memfd:nccl-stub"), medium == Medium::Shm, "{held}");
        for rank in job.iter_mut() {
            rank.leaves_nothing();
        }
    });
}

/// A rank's forked child, which is killed when this is dropped.
struct Forked(Pid);

impl Drop for Forked {
    fn drop(&mut self) {
        rustix::process::kill_process(self.0, Signal::KILL).unwrap();
    }
}

#[test]
fn a_forked_child_neither_disturbs_its_parent_nor_hides_its_death() {
    each(PROCESSES, |medium| {
        let mut job = Job::joined(medium, 3, PATIENT);
        job.ask(Order::Request);
        let fork = |drops| Forked(Pid::from_raw(job[1].ask(Order::Fork(drops)).parse().unwrap()).unwrap());
        let _children = [true, false].map(fork);
        job.ask(SUM);
        job.ask(Order::Request);
        job.tell(TRAIN);
        drop(job.remove(1));
        job.blames(RankLost, 1, "is lost");
    });
}

#[test]
fn ranks_may_be_forked_from_the_maker_of_the_id() {
    each(PROCESSES, |medium| {
        let mut job = Job::joined(medium, 2, PATIENT);
        for _ in 0..5 {
            job[0].ask(Order::ForkRanks(7));
        }
        job.ask(SUM);
    });
}

#[test]
fn signal_handlers_may_interrupt_any_call() {
    each(PROCESSES, |medium| {
        let mut job = joined_with(medium, Habit::Signals);
        job.ask(Order::Wander { seed: 1, until: 100 });
        job.ask(Order::Split);
        for rank in &mut job[..2] {
            rank.tell(SUM);
        }
        let_them_block();
        drop(job.remove(2));
        job.blames(RankLost, 2, "is lost");
        job.shrinks();
    });
}

#[test]
fn writing_to_a_dead_peer_raises_no_sigpipe() {
    each(PROCESSES, |medium| {
        let mut job = joined_with(medium, Habit::DefaultSigpipe);
        drop(job.remove(2));
        job.tell(Order::Sum { count: 1 << 20, times: 1 });
        job.blames(RankLost, 2, "is lost");
        job.shrinks();
    });
}

#[test]
fn ranks_need_no_privileges_and_may_belong_to_different_users() {
    each(PROCESSES, |medium| {
        let mut job = Job::new(medium, 3);
        for rank in &mut job[..2] {
            rank.ask(Order::Adopt(Habit::Unprivileged));
        }
        job.join(PATIENT);
        job.ask(SUM);
    });
}

/// A `printf` would otherwise go into a peer's data.
#[test]
fn closed_standard_streams_are_not_taken_over() {
    each(PROCESSES, |medium| {
        let mut job = joined_with(medium, Habit::ClosedStreams);
        job.ask(SUM);
        assert_eq!(job.ask(Order::OpenStreams), ["0"; 3]);
    });
}

#[test]
fn a_file_size_limit_means_tcp_and_no_signal() {
    let mut job = joined_with(Medium::Mixed, Habit::FileSizeLimit(4096));
    assert_eq!(job[0].ask(Order::Transports), "-tt");
    job.ask(SUM);
}

#[test]
fn running_out_of_descriptors_fails_the_join_everywhere_and_says_why() {
    each(PROCESSES, |medium| {
        for short in [0, 4, 7] {
            let mut job = Job::new(medium, 8);
            job[short].ask(Order::Adopt(Habit::DescriptorLimit(18)));
            let meet = job.meet();
            job.start_joining(&meet, 8, PATIENT);
            for rank in job.iter_mut() {
                rank.fails().is(System, "ulimit -n");
            }
        }
    });
    let mut rank = Rank::new(Medium::Tcp, 0);
    rank.ask(Order::Adopt(Habit::DescriptorLimit(64)));
    rank.refuses(Order::Local(16)).is(System, "Too many open files");
}
