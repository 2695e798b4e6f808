//! Two threads' collectives on one communicator are an error, where the ranks could pair them wrongly.

use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use nccl_stub::{Communicator, Config, ErrorKind, Op, Result};

const DEADLINE: Duration = Duration::from_secs(60);

type Call = fn(&Communicator) -> Result<()>;

const SUM: Call = |comm| comm.all_reduce_in_place(&mut [1u64], Op::Sum);
const STARTED_SUM: Call = |comm| Ok(comm.start((), |comm, ()| SUM(comm)).wait()?);
const WITH_DATA: [Call; 6] = [
    SUM,
    |comm| comm.broadcast_in_place(&mut [1u8], 0),
    |comm| comm.all_gather_bytes(b"text").map(drop),
    |comm| comm.split(None, 0).map(drop),
    |comm| {
        let mut total = [1u64];
        comm.group(|group| group.all_reduce_in_place(&mut total, Op::Sum))
    },
    STARTED_SUM,
];

/// Has rank 0 make `second` while another of its threads waits in `first`. Rank 1 runs `peer` once `second`
/// has ended, or after that many `waits` of 50 ms.
fn overlap(first: Call, second: Call, peer: Call, waits: usize) -> [Result<()>; 3] {
    // The interrupt check is how a waiting thread shows that it is inside its call.
    let (waiting, is_waiting) = mpsc::channel();
    let config = Config::new().timeout(DEADLINE).interrupt(move || waiting.send(()).is_err());
    let comms = Communicator::local(2, config).unwrap();
    thread::scope(|scope| {
        let first = scope.spawn(|| first(&comms[0]));
        is_waiting.recv_timeout(DEADLINE).unwrap();
        let second = scope.spawn(|| second(&comms[0]));
        for _ in 0..waits {
            if !second.is_finished() {
                let _ = is_waiting.recv_timeout(Duration::from_millis(100));
            }
        }
        let peer = peer(&comms[1]);
        [first.join().unwrap(), second.join().unwrap(), peer]
    })
}

#[test]
fn overlapping_collectives_fail_every_rank_and_say_what_to_do() {
    let with_sum = WITH_DATA.into_iter().flat_map(|call| [(call, SUM), (SUM, call)]);
    for (first, second) in with_sum.chain([(STARTED_SUM, STARTED_SUM)]) {
        let until_it_fails: Call = |comm| comm.recv(&mut [0u8], 0);
        let first = overlap(first, second, until_it_fails, 1000);
        for error in first.into_iter().map(Result::unwrap_err) {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::Mismatch, Some(0)), "{error}");
            assert!(
                ["two threads at once", "A lock is no cure", "batch"]
                    .iter()
                    .all(|words| error.to_string().contains(words)),
                "{error}"
            );
        }
    }
}

#[test]
fn barriers_sends_and_receives_may_overlap_a_collective() {
    let cases: [(Call, Call); 3] = [
        (Communicator::barrier, |comm| SUM(comm).and_then(|()| comm.barrier())),
        (|comm| comm.send(&[1u8], 1), |comm| SUM(comm).and_then(|()| comm.recv(&mut [0u8], 0))),
        (|comm| comm.recv(&mut [0u8], 1), |comm| SUM(comm).and_then(|()| comm.send(&[1u8], 0))),
    ];
    for (second, peer) in cases {
        for outcome in overlap(SUM, second, peer, 3) {
            outcome.unwrap();
        }
    }
}

#[test]
fn threads_that_the_program_orders_or_that_are_alone_in_their_world_keep_working() {
    for (ranks, is_ordered) in [(2, true), (1, false)] {
        thread::scope(|scope| {
            for comm in Communicator::local(ranks, Config::new().timeout(DEADLINE)).unwrap() {
                let shared = Arc::new((comm, Mutex::new(()), Barrier::new(4)));
                for shared in vec![shared; 4] {
                    scope.spawn(move || {
                        let (comm, order, start) = &*shared;
                        start.wait();
                        for _ in 0..200 {
                            let _turn = is_ordered.then(|| order.lock().unwrap());
                            let mut total = [1];
                            comm.all_reduce_in_place(&mut total, Op::Sum).unwrap();
                            assert_eq!(total, [ranks as u64]);
                        }
                    });
                }
            }
        });
    }
}

#[test]
fn requests_that_the_program_orders_may_come_from_several_threads() {
    let comms = Communicator::local(2, Config::new().timeout(DEADLINE)).unwrap();
    let start = |comm: &Communicator, value: u32| {
        thread::scope(|scope| scope.spawn(|| comm.start_all_reduce([value], Op::Sum)).join().unwrap())
    };
    let first = comms[0].start_all_reduce([1], Op::Sum);
    let requests = [first, start(&comms[0], 10), start(&comms[1], 1), start(&comms[1], 10)];
    assert_eq!(requests.map(|request| request.wait().unwrap()), [[2], [20], [2], [20]]);
}

#[test]
fn a_callbacks_collective_cannot_overtake_a_request() {
    let comms = Communicator::local(2, Config::new().timeout(DEADLINE)).unwrap();
    let comm = Arc::new(comms.into_iter().collect::<Vec<_>>());
    let (release, gate) = mpsc::channel();
    let (sender, outcome) = mpsc::channel();
    let same = comm.clone();
    let held = comm[0].start(gate, |_, gate| {
        let () = gate.recv_timeout(DEADLINE).unwrap();
        Ok(())
    });
    held.on_done(move |_| sender.send(SUM(&same[0])).unwrap());
    let later = comm[0].start_all_reduce([1u64], Op::Sum);
    let peers = comm[1].start_all_reduce([1u64], Op::Sum);
    release.send(()).unwrap();
    assert_eq!(outcome.recv_timeout(DEADLINE).unwrap().unwrap_err().kind(), ErrorKind::Mismatch);
    assert!(later.wait().is_err() && peers.wait().is_err());
}

#[test]
fn a_collective_from_inside_another_is_refused() {
    crate::pairing::on_ranks(2, |comm| {
        let blocks = [vec![1u8], vec![2]];
        let come_back_in = |_, _| {
            for call in [SUM, STARTED_SUM] {
                assert!(call(comm).unwrap_err().to_string().contains("from inside one of its own calls"));
            }
        };
        comm.all_to_all_each(&blocks, come_back_in).unwrap();
        SUM(comm).unwrap();
    });
}
