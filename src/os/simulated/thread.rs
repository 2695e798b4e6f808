//! Threads and time, on the pretend kernel.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub(crate) use super::simulated::kernel::yield_now;
use super::simulated::kernel::{self, Process, ThreadId, with_kernel};
use crate::Result;

/// A pretend thread.
pub struct JoinHandle<T> {
    thread: ThreadId,
    output: Rc<Cell<Option<T>>>,
}

// SAFETY: all pretend threads are one real thread, and every use of a handle panics on any other.
unsafe impl<T> Send for JoinHandle<T> {}
// SAFETY: a handle is only ever used on the one real thread, as for `Send`.
unsafe impl<T> Sync for JoinHandle<T> {}

impl<T> std::fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "thread {}", self.thread)
    }
}

impl<T> JoinHandle<T> {
    /// Whether the thread has ended.
    pub fn is_finished(&self) -> bool {
        with_kernel(|kernel| kernel.watch_thread(self.thread))
    }

    /// Waits for the thread's end. A panic ends the whole run, so this never fails.
    pub fn join(self) -> std::thread::Result<T> {
        while !self.is_finished() {
            kernel::block(Duration::MAX);
        }
        Ok(self.output.take().expect("a thread that has ended has an output"))
    }
}

pub(super) fn spawn_in<T: 'static>(process: Process, work: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    let output = Rc::new(Cell::new(None));
    let slot = output.clone();
    let thread = with_kernel(|kernel| kernel.spawn(process, Box::new(move || slot.set(Some(work())))));
    JoinHandle { thread, output }
}

pub(crate) fn spawn<T: Send + 'static>(
    _name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    Ok(spawn_in(with_kernel(|kernel| kernel.process()), work))
}

pub(crate) fn thread_token() -> usize {
    // Some users keep the smallest numbers for states of their own, since a real token is an address.
    with_kernel(|kernel| kernel.current) + 4096
}

pub(crate) fn process_token() -> u64 {
    with_kernel(|kernel| kernel.process().0 as u64)
}

pub(crate) fn now() -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + with_kernel(|kernel| kernel.now)
}

pub(crate) fn sleep(duration: Duration) {
    let end = now() + duration;
    while now() < end {
        kernel::block(end - now());
    }
}
