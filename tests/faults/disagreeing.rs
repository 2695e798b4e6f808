//! Ranks that make different calls, or disagree on who is who.

use nccl_stub::ErrorKind::Mismatch;

use crate::harness::*;

#[test]
fn every_rank_is_shown_both_calls() {
    each(MEDIA, |medium| {
        for (ranks, odd) in [(2, 0), (4, 3), (9, 0), (9, 4)] {
            let mut job = Job::new(medium, ranks);
            for difference in Difference::ALL {
                job.join(PATIENT);
                for (rank, each) in job.iter_mut().enumerate() {
                    each.tell(Order::Differ(difference, rank == odd));
                }
                let (usual, theirs) = match difference {
                    Difference::Count => ("(100 x u32", "all_reduce(99 x u32, sum)"),
                    Difference::Size => ("(100 x u32", "all_reduce(300000 x u32, sum)"),
                    Difference::Type => ("x u32", "all_reduce(100 x f32, sum)"),
                    Difference::Operator => ("sum)", "all_reduce(100 x u32, max)"),
                    Difference::Root => ("root 0", "broadcast(100 x u32, root 1)"),
                    Difference::Collective => ("called all_reduce", "barrier"),
                };
                for rank in job.iter_mut() {
                    rank.fails().is(Mismatch, usual).is(Mismatch, &format!("rank {odd} called {theirs}"));
                }
                job[0].refuses(SUM).is(Mismatch, theirs);
            }
        }
    });
}

#[test]
fn a_rank_number_given_twice_fails_the_join() {
    each(MEDIA, |medium| {
        let mut job = Job::new(medium, 3);
        let meet = job.meet();
        for rank in &mut job[1..] {
            rank.tell(meet.join(1, 3, PATIENT));
        }
        let_them_block();
        job[0].tell(meet.join(0, 3, PATIENT));
        job.blames(Mismatch, 1, "joined twice");
    });
}

#[test]
fn world_sizes_that_differ_fail_the_join() {
    each(MEDIA, |medium| {
        let mut job = Job::new(medium, 2);
        let meet = job.meet();
        job[0].tell(meet.join(0, 2, PATIENT));
        job[1].tell(meet.join(1, 3, PATIENT));
        job.blames(Mismatch, 1, "world size of 2 but rank 1 called join with a world size of 3");
    });
}
