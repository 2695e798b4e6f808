//! Requests, and every way to get their outcome.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use nccl_stub::{Communicator, DataType, Op};

use crate::common::process::DEADLINE;
use crate::memory::Memory;
use crate::reference::{Reduction, assert_same, noise};

pub fn requests(comm: &Communicator, memory: &impl Memory) {
    let rank = comm.rank();
    let ranks = comm.ranks();
    let sum = |seed| Reduction { seed, data_type: DataType::U8, op: Op::Sum, ranks };
    let start = |seed| comm.start_all_reduce(memory.upload(&sum(seed).input(rank, 5000)), Op::Sum);

    // The first request is held up on every rank, and the rest queue behind it.
    let (release, gate) = mpsc::channel();
    let buffers = (memory.upload(&noise(9, rank, 10)), memory.upload(&vec![0; 10 * ranks]));
    let held = comm.start(buffers, move |comm, (own, all)| {
        gate.recv_timeout(DEADLINE).unwrap();
        comm.all_gather(own, all)
    });
    let waited = start(1);
    let awaited = start(2);
    let called_back = start(3);
    let dropped = start(4);
    assert!(!held.is_done() && !waited.wait_timeout(Duration::from_millis(1)) && !waited.wait_timeout(Duration::ZERO));
    let (sender, outcome) = mpsc::channel();
    called_back.on_done(move |buffer| sender.send(buffer.unwrap()).unwrap());
    drop(dropped);
    release.send(()).unwrap();

    sum(2).check(&memory.download(&block_on(awaited).unwrap()), 0, "an awaited request");
    assert!(held.is_done() && waited.wait_timeout(DEADLINE));
    // A blocking call comes after the requests that are still in flight.
    let mut last = memory.upload(&sum(5).input(rank, 77));
    comm.all_reduce_in_place(&mut last, Op::Sum).unwrap();
    sum(5).check(&memory.result(comm, &last), 0, "a call after requests");
    sum(1).check(&memory.download(&waited.wait().unwrap()), 0, "a request");
    sum(3).check(&memory.download(&outcome.recv_timeout(DEADLINE).unwrap()), 0, "a request with a callback");
    let expected: Vec<_> = (0..ranks).flat_map(|from| noise(9, from, 10)).collect();
    assert_same(&memory.download(&held.wait().unwrap().1), &expected, "an all_gather request");
}

/// The least executor there is. It polls only when woken, so a lost wake fails the test.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Signal(mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (sender, woken) = mpsc::channel();
    let mut future = pin!(future);
    let waker = Waker::from(Arc::new(Signal(sender)));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => woken.recv_timeout(DEADLINE).unwrap(),
        }
    }
}
