//! Threads, and the clock by which they wait.
#![allow(unsafe_code)]

use std::sync::LazyLock;
use std::thread::Builder;
pub(crate) use std::thread::{JoinHandle, sleep, yield_now};
use std::time::Instant;

use crate::{Error, Result};

/// Starts a thread that takes none of the signals sent to the host program.
pub(crate) fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    // A new thread starts with its parent's mask, so there is no moment at which it could take one.
    #[cfg(unix)]
    // SAFETY: the sets are plain data, and are filled in before they are read.
    let mask = unsafe {
        let mut blocked = std::mem::zeroed();
        let mut mask = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        // A thread's own faults must still reach their handlers.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut mask);
        mask
    };
    let thread = Builder::new().name(name.to_owned()).spawn(work);
    #[cfg(unix)]
    // SAFETY: this restores the mask that was read above.
    unsafe {
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut())
    };
    thread.map_err(|cause| Error::system("start a thread", cause))
}

#[inline]
pub(crate) fn now() -> Instant {
    Instant::now()
}

/// A number that tells this process from any other, on any host. A forked child inherits the random part, and differs
/// in its process id.
pub(crate) fn process_token() -> u64 {
    static RANDOM: LazyLock<u64> = LazyLock::new(|| super::random().map_or(0, u64::from_ne_bytes));
    *RANDOM ^ u64::from(std::process::id())
}

/// A number that no other running thread has, and that is never 0.
#[inline]
pub(crate) fn thread_token() -> usize {
    thread_local!(static TOKEN: u8 = const { 0 });
    TOKEN.with(|token| std::ptr::from_ref(token).addr())
}
