//! Calls that wait for this rank's own threads and requests, and not for a peer.

use std::pin::Pin;
use std::sync::{Arc, OnceLock, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use nccl_stub::{Communicator, Config, Error, ErrorKind, Op, Request};

use crate::common::process::DEADLINE;

fn alone(timeout: Duration) -> Communicator {
    Communicator::local(1, Config::new().timeout(timeout)).unwrap().remove(0)
}

#[test]
fn a_call_that_waited_its_turn_behind_a_failure_fails() {
    let comms = Communicator::local(2, Config::new().timeout(DEADLINE)).unwrap();
    let (entered, is_inside) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| comms[1].all_reduce_in_place(&mut [1u8], |_: &mut [u8], _: &[u8]| {}).unwrap_err());
        scope.spawn(|| {
            let explode = |_: &mut [u8], _: &[u8]| {
                entered.send(()).unwrap();
                thread::sleep(Duration::from_millis(200));
                panic!("bad gradient");
            };
            comms[0].all_reduce_in_place(&mut [1u8], explode).unwrap_err()
        });
        is_inside.recv_timeout(DEADLINE).unwrap();
        // The peer's operand for the first call is still on the link, and looks just like one for this.
        let mut data = [5u8];
        let add = |total: &mut [u8], next: &[u8]| total[0] += next[0];
        assert_eq!(comms[0].all_reduce_in_place(&mut data, add).unwrap_err().kind(), ErrorKind::Aborted);
        assert_eq!(data, [5]);
    });
}

#[test]
fn a_request_cannot_wait_for_a_later_one() {
    let comm = alone(DEADLINE);
    let outer = comm.start((), |comm, ()| comm.start_all_reduce([1u8], Op::Sum).wait().map(drop).map_err(Into::into));
    assert!(outer.wait_timeout(DEADLINE));
    assert_eq!(outer.wait().unwrap_err().error().kind(), ErrorKind::InvalidArgument);
    comm.barrier().unwrap();
}

#[test]
fn a_request_that_was_awaited_does_not_wait_again() {
    let comm = alone(DEADLINE);
    let mut request = comm.start_all_reduce([1u8], Op::Sum);
    assert!(request.wait_timeout(DEADLINE));
    let polled = Pin::new(&mut request).poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(polled, Poll::Ready(Ok([1]))) && request.is_done());
    assert_eq!(request.wait().unwrap_err().into_buffers(), None);
    comm.barrier().unwrap();
}

/// A request that stays in its own code until the sender is dropped.
fn start_stuck(comm: &Communicator) -> (Request<[u8; 1]>, mpsc::Sender<()>) {
    let (release, gate) = mpsc::channel();
    let request = comm.start([1], move |_, _| {
        let _ = gate.recv_timeout(DEADLINE);
        Ok(())
    });
    (request, release)
}

#[test]
fn a_waker_that_a_callback_replaces_is_dropped_after_the_callback() {
    struct Task(mpsc::Sender<&'static str>);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.send("woken").unwrap();
        }
    }
    impl Drop for Task {
        fn drop(&mut self) {
            self.0.send("dropped").unwrap();
        }
    }

    let comm = alone(DEADLINE);
    let (request, release) = start_stuck(&comm);
    let (sender, events) = mpsc::channel();
    request.wake_when_done(Waker::from(Arc::new(Task(sender.clone()))));
    request.on_done(move |_| sender.send("called back").unwrap());
    drop(release);
    // The destructor is the caller's code, so it must wait until the request has given up its place in the order.
    assert_eq!(events.recv_timeout(DEADLINE), Ok("called back"));
    assert_eq!(events.recv_timeout(DEADLINE), Ok("dropped"));
}

#[test]
fn an_abort_frees_a_call_behind_a_stuck_request() {
    let comm = alone(DEADLINE);
    let (request, _release) = start_stuck(&comm);
    thread::scope(|scope| {
        let blocked = scope.spawn(|| comm.barrier());
        thread::sleep(Duration::from_millis(100));
        comm.abort("no more rows");
        assert_eq!(blocked.join().unwrap().unwrap_err().kind(), ErrorKind::Aborted);
    });
    assert!(!request.is_done());
}

#[test]
fn a_wait_for_a_stuck_request_has_a_deadline() {
    let comm = alone(Duration::from_millis(100));
    let (request, release) = start_stuck(&comm);
    let failed = request.wait().unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::Timeout);
    assert_eq!(failed.into_buffers(), None);
    drop(release);
}

#[test]
fn a_long_request_that_keeps_sending_is_not_stuck() {
    let comms = Communicator::local(2, Config::new().timeout(Duration::from_millis(500))).unwrap();
    // Seven seconds in all, which is over the deadline for a stuck request.
    let requests: Vec<_> = (comms.iter())
        .map(|comm| {
            comm.start(0, |comm, total| {
                let peer = 1 - comm.rank();
                let mut inbox = [0u32];
                for _ in 0..140 {
                    thread::sleep(Duration::from_millis(50));
                    comm.send(&[1u32], peer).and_then(|()| comm.recv(&mut inbox, peer))?;
                    *total += inbox[0];
                }
                Ok(())
            })
        })
        .collect();
    for request in requests {
        assert_eq!(request.wait().unwrap(), 140);
    }
}

#[test]
fn a_failure_between_calls_is_named_for_the_next() {
    let comm = alone(DEADLINE);
    comm.abort("no more rows");
    let error = comm.all_reduce_in_place(&mut [1u8], Op::Sum).unwrap_err().to_string();
    assert!(error.starts_with("all_reduce(1 x u8, sum) failed: rank 0 aborted"), "{error}");
    assert_eq!(comm.barrier().unwrap_err().to_string(), error);
}

/// Has rank 0 call `barrier` while another of its threads is held in a reducer, and `meanwhile` runs on a third.
fn barrier_behind_a_stuck_reducer(config: Config, meanwhile: impl FnOnce(&Communicator) + Send) -> Error {
    let comms = Communicator::local(2, config).unwrap();
    let (entered, is_inside) = mpsc::channel();
    let (release, gate) = mpsc::channel::<()>();
    let hold = move |_: &mut [u8], _: &[u8]| {
        entered.send(()).unwrap();
        assert_eq!(gate.recv_timeout(DEADLINE), Err(mpsc::RecvTimeoutError::Disconnected));
    };
    thread::scope(|scope| {
        let stuck = scope.spawn(|| comms[0].all_reduce_in_place(&mut [1u8], hold));
        scope.spawn(|| comms[1].all_reduce_in_place(&mut [1u8], |_: &mut [u8], _: &[u8]| {}));
        is_inside.recv_timeout(DEADLINE).unwrap();
        scope.spawn(|| meanwhile(&comms[0]));
        let error = comms[0].barrier().unwrap_err();
        assert!(!stuck.is_finished());
        drop(release);
        error
    })
}

#[test]
fn an_abort_ends_the_wait_for_a_turn() {
    let error = barrier_behind_a_stuck_reducer(Config::new().timeout(DEADLINE), |comm| {
        thread::sleep(Duration::from_millis(100));
        comm.abort("no more rows");
    });
    assert!(error.to_string().contains("no more rows"), "{error}");
}

#[test]
fn an_interrupt_ends_the_wait_for_a_turn() {
    let waiter = thread::current().id();
    let config = Config::new().timeout(DEADLINE).interrupt(move || thread::current().id() == waiter);
    let error = barrier_behind_a_stuck_reducer(config, |_| ());
    assert!(error.to_string().contains("interrupted"), "{error}");
}

#[test]
fn the_wait_for_a_turn_has_a_deadline() {
    // The turn is held by a call that is stuck in its interrupt check. The peer makes no call, and so has no deadline.
    let (entered, is_inside) = mpsc::channel();
    let (release, gate) = mpsc::channel::<()>();
    let gate = std::sync::Mutex::new(Some(gate));
    let hold_once = move || {
        let gate = gate.lock().unwrap().take();
        let Some(gate) = gate else { return false };
        entered.send(()).unwrap();
        gate.recv_timeout(DEADLINE).is_ok()
    };
    let comms = Communicator::local(2, Config::new().timeout(Duration::from_secs(1)).interrupt(hold_once)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| comms[0].barrier());
        is_inside.recv_timeout(DEADLINE).unwrap();
        let error = comms[0].barrier().unwrap_err();
        drop(release);
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Timeout, Some(0)));
        assert!(error.to_string().contains("stuck in another thread's call"), "{error}");
    });
}

#[test]
fn an_interrupt_check_cannot_wait_for_a_request_that_is_behind_its_own_call() {
    static COMMS: OnceLock<Vec<Communicator>> = OnceLock::new();
    let (sender, errors) = mpsc::channel();
    let caller = thread::current().id();
    let come_back_in = move || {
        if thread::current().id() != caller {
            return false;
        }
        let comm = &COMMS.get().unwrap()[0];
        let request = comm.start((), |comm, ()| comm.barrier());
        sender.send([request.wait_in_place().unwrap_err(), comm.synchronize().unwrap_err()]).unwrap();
        true
    };
    let comms =
        COMMS.get_or_init(|| Communicator::local(2, Config::new().timeout(DEADLINE).interrupt(come_back_in)).unwrap());
    assert_eq!(comms[0].recv(&mut [0u8], 1).unwrap_err().kind(), ErrorKind::Aborted);
    for error in errors.try_recv().unwrap() {
        assert!(error.to_string().contains("from inside one of its own calls"), "{error}");
    }
}

#[test]
fn a_thread_that_has_joined_hears_why_anothers_join_was_given_up() {
    const NAME: &str = "interrupted in the last step";
    static FIRST_HAS_APPLIED: OnceLock<()> = OnceLock::new();
    static SECOND_HAS_FINISHED: OnceLock<()> = OnceLock::new();
    static FIRST_HAS_JOINED: OnceLock<()> = OnceLock::new();

    fn await_step(step: &OnceLock<()>) {
        let began = Instant::now();
        while step.get().is_none() {
            assert!(began.elapsed() < DEADLINE);
            thread::sleep(Duration::from_millis(1));
        }
    }

    // A rank looks for an interrupt only while it waits for the other, so the two checks set the order of the steps.
    let first = Config::new().timeout(DEADLINE).interrupt(|| {
        FIRST_HAS_APPLIED.get_or_init(|| ());
        await_step(&SECOND_HAS_FINISHED);
        false
    });
    let second = Config::new().timeout(DEADLINE).interrupt(|| {
        SECOND_HAS_FINISHED.get_or_init(|| ());
        await_step(&FIRST_HAS_JOINED);
        true
    });
    let interrupted = thread::spawn(move || {
        await_step(&FIRST_HAS_APPLIED);
        Communicator::join_named(NAME, 1, 2, second).unwrap_err()
    });
    let joined = Communicator::join_named(NAME, 0, 2, first).unwrap();
    FIRST_HAS_JOINED.get_or_init(|| ());
    assert_eq!(interrupted.join().unwrap().kind(), ErrorKind::Aborted);

    let error = joined.barrier().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Aborted, "{error}");
    assert_eq!(error.rank(), Some(1));
}
