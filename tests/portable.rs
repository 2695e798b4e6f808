//! The faults that need neither signals nor `/proc`, so that they run on every platform. `faults` has Linux's.

mod common;

use std::net::TcpListener;
use std::process::Command;
use std::thread;
use std::time::Duration;

use common::process::{Child, DEADLINE, again, role};
use nccl_stub::ErrorKind::{self, Aborted, Mismatch, RankLeft, RankLost, System, Timeout};
use nccl_stub::{Communicator, Config, Error, Op, Result, Transport, UniqueId};

/// A timeout for tests that wait it out, which a healthy rank meets even under emulation.
const BRIEF: Duration = Duration::from_secs(3);

fn config() -> Config {
    Config::new().transport(Transport::Tcp).timeout(DEADLINE)
}

fn sum(comm: &Communicator) -> Result<()> {
    let mut values = vec![1u64; 50_000];
    comm.all_reduce_in_place(&mut values, Op::Sum)?;
    assert!(values.iter().all(|&value| value == comm.ranks() as u64));
    Ok(())
}

#[track_caller]
fn blames(error: &Error, kind: ErrorKind, rank: usize) {
    assert_eq!((error.kind(), error.rank()), (kind, Some(rank)), "{error}");
}

/// Runs the calling test again for each rank. The children find their communicator with [`join`].
fn spawn(ranks: usize) -> Vec<Child> {
    let id = UniqueId::new().unwrap();
    (0..ranks).map(|rank| Child::spawn(&mut again(format!("{rank} {ranks} {id}")))).collect()
}

fn join(role: &str, config: Config) -> Communicator {
    let [rank, ranks, id] = *role.split(' ').collect::<Vec<_>>() else { panic!("{role}") };
    Communicator::join(&id.parse().unwrap(), rank.parse().unwrap(), ranks.parse().unwrap(), config).unwrap()
}

fn succeed(ranks: Vec<Child>) {
    for rank in ranks {
        rank.succeed();
    }
}

/// The calling test again, as a rank that finds rank 0 at `address`.
fn at_address(address: &str, rank: usize) -> Command {
    let mut command = again(rank);
    command.env("NCCL_COMM_ID", address);
    command
}

fn join_at_address(role: &str, config: Config) -> Result<Communicator> {
    Communicator::join(&UniqueId::new().unwrap(), role.parse().unwrap(), 2, config)
}

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

#[test]
fn survivors_name_a_killed_rank_and_go_on_without_it() {
    if let Some(role) = role() {
        let comm = join(&role, config());
        sum(&comm).unwrap();
        println!("training");
        let error = std::iter::repeat_with(|| sum(&comm)).find_map(Result::err).unwrap();
        blames(&error, RankLost, 0);
        let smaller = comm.shrink().unwrap();
        assert_eq!((smaller.rank(), smaller.ranks()), (comm.rank() - 1, 3));
        return sum(&smaller).unwrap();
    }
    let mut ranks = spawn(4);
    for rank in ranks.iter_mut() {
        rank.expect("training");
    }
    drop(ranks.remove(0));
    succeed(ranks);
}

#[test]
fn peers_are_told_of_an_abort_a_mismatch_and_an_early_end() {
    let Some(role) = role() else { return succeed(spawn(3)) };
    let world = join(&role, config());
    let [aborted, mismatched, left] = [(); 3].map(|()| world.split(Some(0), 0).unwrap().unwrap());
    world.barrier().unwrap();
    if world.rank() == 1 {
        aborted.abort("out of memory");
    }
    blames(&sum(&aborted).unwrap_err(), Aborted, 1);
    let outcome = if world.rank() == 1 { mismatched.barrier() } else { sum(&mismatched) };
    assert_eq!(outcome.unwrap_err().kind(), Mismatch);
    if world.rank() != 1 {
        blames(&sum(&left).unwrap_err(), RankLeft, 1);
    }
    drop(left);
    world.barrier().unwrap();
}

#[test]
fn a_rank_that_never_calls_is_named_at_the_deadline() {
    let id = UniqueId::new().unwrap();
    let join = |rank, timeout| Communicator::join(&id, rank, 2, config().timeout(timeout)).unwrap();
    let (_idle, comm) = thread::scope(|scope| {
        let idle = scope.spawn(|| join(1, DEADLINE));
        let comm = join(0, BRIEF);
        (idle.join().unwrap(), comm)
    });
    blames(&sum(&comm).unwrap_err(), Timeout, 1);
}

/// Windows resets a connection that is closed with unread data, and a reset discards what has yet to be read.
#[test]
fn exiting_straight_after_the_last_collective_is_no_error() {
    let Some(role) = role() else {
        for _ in 0..3 {
            succeed(spawn(3));
        }
        return;
    };
    let comm = join(&role, config());
    sum(&comm).unwrap();
    std::process::exit(0);
}

/// A connection that is pending or refused must not be taken for one that was made and then lost.
#[test]
fn a_rank_may_start_before_rank_0_listens() {
    if let Some(role) = role() {
        println!("joining");
        return sum(&join_at_address(&role, config()).unwrap()).unwrap();
    }
    let address = free_address();
    let mut early = Child::spawn(&mut at_address(&address, 1));
    early.expect("joining");
    thread::sleep(Duration::from_millis(500));
    succeed(vec![Child::spawn(&mut at_address(&address, 0)), early]);
}

#[test]
fn rank_0_is_named_if_it_never_listens() {
    let Some(role) = role() else { return succeed(vec![Child::spawn(&mut at_address(&free_address(), 1))]) };
    blames(&join_at_address(&role, config().timeout(Duration::from_millis(300))).unwrap_err(), Timeout, 0);
}

#[test]
fn a_port_that_is_taken_is_refused() {
    if let Some(role) = role() {
        let error = join_at_address(&role, config()).unwrap_err();
        return assert!(error.kind() == System && error.to_string().contains("cannot listen on port"), "{error}");
    }
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    succeed(vec![Child::spawn(&mut at_address(&taken.local_addr().unwrap().to_string(), 0))]);
}
