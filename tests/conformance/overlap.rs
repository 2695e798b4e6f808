//! A send or a receive that waits holds up no other call.

use std::thread;
use std::time::Duration;

use nccl_stub::{Communicator, Config, ErrorKind, Op};

use crate::cpu::WORLDS;

/// Longer than any link holds, in elements of four bytes.
const LONG: usize = 3 << 20;

fn in_each_world(ranks: usize, body: impl Fn(&Communicator) + Sync) {
    for world in WORLDS {
        world.run(ranks, Config::new().timeout(Duration::from_secs(60)), &body);
    }
}

#[test]
fn a_sending_and_a_receiving_thread_go_on_beside_a_collective() {
    in_each_world(2, |comm| {
        let peer = 1 - comm.rank();
        let mut inbox = vec![0u32; LONG];
        thread::scope(|scope| {
            scope.spawn(|| comm.recv(&mut inbox, peer).unwrap());
            thread::sleep(Duration::from_millis(20));
            assert_eq!(comm.all_reduce_value(1u32, Op::Sum).unwrap(), 2);
            comm.send(&vec![comm.rank() as u32 + 1; LONG], peer).unwrap();
        });
        assert!(inbox == vec![peer as u32 + 1; LONG]);
    });
}

#[test]
fn started_transfers_keep_their_order_and_let_later_calls_pass() {
    in_each_world(2, |comm| {
        let peer = 1 - comm.rank();
        let receives: Vec<_> = (0..20).map(|_| comm.start_recv([0usize], peer)).collect();
        comm.barrier().unwrap();
        let sends: Vec<_> = (0..19).map(|number| comm.start_send([number], peer)).collect();
        comm.send(&[19usize], peer).unwrap();
        comm.synchronize().unwrap();
        assert!(sends.iter().chain(&receives).all(|request| request.is_done()));
        let received: Vec<_> = receives.into_iter().map(|request| request.wait().unwrap()[0]).collect();
        assert_eq!(received, Vec::from_iter(0..20));
    });
}

#[test]
fn two_threads_start_transfers_at_once() {
    in_each_world(2, |comm| {
        let peer = 1 - comm.rank();
        thread::scope(|scope| {
            scope.spawn(|| {
                for number in 0..200u32 {
                    comm.start_send([number], peer).wait().unwrap();
                }
            });
            for number in 0..200u32 {
                assert_eq!(comm.start_recv([0u32], peer).wait().unwrap(), [number]);
            }
        });
        assert_eq!(comm.start_all_reduce([1u32], Op::Sum).wait().unwrap(), [2]);
    });
}

#[test]
fn any_request_is_passed_where_its_receive_would_deadlock() {
    in_each_world(3, |comm| {
        let next = (comm.rank() + 1) % 3;
        let previous = (comm.rank() + 2) % 3;
        let request = comm.start([0usize; 2], move |comm, inbox| {
            comm.recv(&mut inbox[..1], previous)?;
            comm.recv(&mut inbox[1..], previous)
        });
        comm.barrier().unwrap();
        comm.send(&[comm.rank()], next).unwrap();
        comm.send(&[7usize], next).unwrap();
        assert_eq!(request.wait().unwrap(), [previous, 7]);
    });
}

#[test]
fn a_request_that_only_waits_long_keeps_its_place() {
    in_each_world(2, |comm| {
        let request = comm.start([1u32], |comm, value| {
            if comm.rank() == 0 {
                comm.recv(value, 1)?;
            } else {
                thread::sleep(Duration::from_millis(300));
                comm.send(value, 0)?;
            }
            comm.all_reduce_in_place(value, Op::Sum)
        });
        assert_eq!(comm.all_reduce_value(10u32, Op::Sum).unwrap(), 20);
        assert_eq!(request.wait().unwrap(), [2]);
    });
}

#[test]
fn a_call_whose_place_was_taken_is_an_error() {
    for is_collective in [true, false] {
        in_each_world(2, |comm| {
            if comm.rank() == 1 {
                comm.recv(&mut [0u32], 0).unwrap();
                comm.send(&[1u32], 0).unwrap();
                return assert_eq!(comm.recv(&mut [0u32], 0).unwrap_err().kind(), ErrorKind::Mismatch);
            }
            let request = comm.start([0u32], move |comm, value| {
                comm.recv(value, 1)?;
                if is_collective { comm.all_reduce_in_place(value, Op::Sum) } else { comm.send(value, 1) }
            });
            comm.send(&[2u32], 1).unwrap();
            let error = request.wait().unwrap_err().to_string();
            assert!(error.contains("later calls had passed"), "{error}");
        });
    }
}
