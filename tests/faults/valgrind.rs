//! Ranks under valgrind's memcheck.

use nccl_stub::ErrorKind::RankLeft;

use crate::harness::*;

#[test]
#[ignore = "needs valgrind"]
fn finds_nothing_as_ranks_work_fail_and_shrink() {
    let valgrind =
        ["valgrind", "--quiet", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=definite"];
    let rank = |transport| Rank::spawn(Rank::command(&valgrind).env("NCCL_STUB_TRANSPORT", transport));
    let mut job = Job::of(["auto", "auto", "tcp"].map(rank));
    job.join(PATIENT);
    for order in [Order::Wander { seed: 1, until: 30 }, Order::Request, Order::Split, Order::Local(2)] {
        job.ask(order);
    }
    let mut leaver = job.remove(1);
    job.tell(SUM);
    leaver.ask(Order::Drop);
    job.blames(RankLeft, 1, "left");
    job.shrinks();
    for rank in job.0.into_iter().chain([leaver]) {
        let Rank::Process(child) = rank else { unreachable!() };
        child.succeed();
    }
}
