//! A panic in any of the caller's closures fails the communicator, and leaves no buffer in the library's hands.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use nccl_stub::{Communicator, Config, ErrorKind, Op};

const DEADLINE: Duration = Duration::from_secs(60);
const UNTOUCHED: [u64; 4] = [7; 4];

/// Unwinds without the panic hook's noise.
fn bug() -> ! {
    resume_unwind(Box::new("a bug"))
}

fn bug_if(condition: bool) {
    if condition {
        bug();
    }
}

/// Runs `work`, and stops its panic. With `nested`, the thread is already unwinding, so no lock is poisoned.
fn survive(nested: bool, work: impl FnOnce()) {
    struct OnDrop<F: FnOnce()>(Option<F>);

    impl<F: FnOnce()> Drop for OnDrop<F> {
        fn drop(&mut self) {
            let _ = catch_unwind(AssertUnwindSafe(self.0.take().unwrap()));
        }
    }

    let outer = catch_unwind(AssertUnwindSafe(|| {
        let _runs_work = OnDrop(Some(work));
        if nested {
            bug();
        }
    }));
    assert_eq!(outer.is_err(), nested);
}

/// Rank 0 runs `culprit`, whose closure panics, beside rank 1's `peer`. With `interrupts`, rank 0's waits panic too.
/// Rank 1 then sends twice, and rank 0 receives into another buffer.
fn check(interrupts: bool, culprit: impl Fn(&Communicator, &mut [u64; 4]), peer: impl Fn(&Communicator) + Sync) {
    for nested in [false, true] {
        let is_armed = Arc::new(AtomicBool::new(interrupts));
        let here = thread::current().id();
        let armed = is_armed.clone();
        let interrupt = move || armed.load(Ordering::Relaxed) && thread::current().id() == here && bug();
        let comms = Communicator::local(2, Config::new().timeout(DEADLINE).interrupt(interrupt)).unwrap();
        let mut first = UNTOUCHED;
        let mut second = UNTOUCHED;
        thread::scope(|scope| {
            scope.spawn(|| peer(&comms[1]));
            survive(nested, || culprit(&comms[0], &mut first));
        });
        is_armed.store(false, Ordering::Relaxed);
        let left_as = first;

        let sends = [1, 2].map(|value| comms[1].send(&[value as u64; 4], 0));
        let errors = sends.into_iter().chain([comms[0].recv(&mut second, 1)]).map(Result::unwrap_err);
        for error in errors.chain(comms.iter().map(|comm| comm.failure().expect("it has failed"))) {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::Aborted, Some(0)), "nested: {nested}: {error}");
            assert!(error.to_string().contains("panicked"), "{error}");
        }
        assert_eq!((first, second), (left_as, UNTOUCHED));
    }
}

#[test]
fn in_the_interrupt_check_of_any_wait() {
    type Wait = fn(&Communicator, &mut [u64; 4]) -> nccl_stub::Result<()>;
    let waits: [Wait; 8] = [
        |comm, buffer| comm.recv(buffer, 1),
        |comm, buffer| comm.all_reduce_in_place(buffer, Op::Sum),
        |comm, buffer| comm.group(|group| group.recv(buffer, 1)),
        |comm, _| comm.all_gather_bytes(b"text").map(drop),
        |comm, _| comm.split(Some(0), 0).map(drop),
        |comm, _| comm.subgroup(&[0, 1]).map(drop),
        |comm, _| Ok(comm.start((), |comm, ()| comm.barrier()).wait()?),
        |comm, _| {
            let _request = comm.start((), |comm, ()| comm.barrier());
            comm.synchronize()
        },
    ];
    for wait in waits {
        let culprit = |comm: &Communicator, buffer: &mut [u64; 4]| {
            survive(false, || drop(wait(comm, buffer)));
            assert_eq!(*buffer, UNTOUCHED);
        };
        check(true, culprit, |_| ());
    }
}

#[test]
fn in_a_reducer() {
    let reduce = |comm: &Communicator, buffer: &mut [u64; 4]| {
        comm.all_reduce_in_place(buffer, |_: &mut [u64], _: &[u64]| bug_if(comm.rank() == 0))
    };
    check(false, |comm, buffer| drop(reduce(comm, buffer)), |comm| assert!(reduce(comm, &mut [0; 4]).is_err()));
    let merge = |comm: &Communicator| comm.all_reduce_bytes(b"text", |_, _| bug());
    check(false, |comm, _| drop(merge(comm)), |comm| assert!(merge(comm).is_err()));
}

#[test]
fn in_all_to_all_each() {
    // The longer blocks arrive on a second thread.
    for len in [1, 1 << 20] {
        let blocks = [vec![0u8; len], vec![0; len]];
        let peer = |comm: &Communicator| drop(comm.all_to_all_each(&blocks, |_, _| ()));
        check(false, |comm, _| drop(comm.all_to_all_each(&blocks, |_, _| bug())), peer);
    }
}

#[test]
fn in_a_group() {
    check(false, |comm, buffer| drop(comm.group(|group| group.recv(buffer, 1).map(|()| bug()))), |_| ());
}

#[test]
fn in_a_request() {
    check(false, |comm, _| drop(comm.start((), |_, ()| bug()).wait()), |_| ());
}

#[test]
fn in_a_callback_on_either_thread() {
    let here = |comm: &Communicator, _: &mut _| {
        let request = comm.start((), |_, ()| Ok(()));
        assert!(request.wait_timeout(DEADLINE));
        request.on_done(|_| bug());
    };
    let in_the_background = |comm: &Communicator, _: &mut _| {
        let (go, gate) = mpsc::channel::<()>();
        comm.start(gate, |_, gate| gate.recv().or(Ok(()))).on_done(|_| bug());
        let next = comm.start((), |_, ()| Ok(()));
        drop(go);
        assert!(next.wait_timeout(DEADLINE));
    };
    check(false, here, |_| ());
    check(false, in_the_background, |_| ());
}
