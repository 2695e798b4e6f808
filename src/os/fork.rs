//! Keeps a forked child from holding its parent's connections open.
//!
//! Peers learn of a death when the dead rank's sockets close. A child made by `fork` without `exec`, as
//! Python's multiprocessing makes them, would keep those sockets open, so the child lets go of them at once.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};

/// How many forks lie between this process and the one that loaded the library.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// Marks the process in which a value was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ForkGeneration(usize);

impl ForkGeneration {
    pub fn here() -> Self {
        #[cfg(unix)]
        unix::watch();
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this process is a forked copy, which has the value but none of its threads or sockets.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

#[cfg(unix)]
pub(super) use unix::{close_withheld, open_clear_of_streams, open_withheld};

#[cfg(unix)]
mod unix {
    use std::cell::Cell;
    use std::collections::BTreeSet;
    use std::io;
    use std::os::fd::{AsRawFd, RawFd};
    use std::sync::{Mutex, MutexGuard, Once};

    use super::{FORKS, Ordering};
    use crate::os::lock;

    /// The descriptors that a forked child must not keep.
    static WITHHELD: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

    thread_local! {
        /// Held across `fork`, so that the child sees the set whole.
        static FORKING: Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { Cell::new(None) };
    }

    /// Opens a descriptor that forked children do not get. A fork on another thread waits for `open`.
    pub fn open_withheld<T: AsRawFd>(open: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        watch();
        let mut withheld = lock(&WITHHELD);
        let opened = open()?;
        withheld.insert(opened.as_raw_fd());
        Ok(opened)
    }

    /// Runs `open`, whose descriptors cannot be moved afterwards, while no standard stream's number is free.
    pub fn open_clear_of_streams<T>(open: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _no_other_opens = lock(&WITHHELD);
        // A new descriptor takes the lowest free number, so these sockets fill any of 0, 1 and 2 that are free.
        let blanks = std::iter::from_fn(|| std::os::unix::net::UnixDatagram::unbound().ok());
        let _held: Vec<_> = blanks.take_while(|blank| blank.as_raw_fd() <= 2).collect();
        open()
    }

    /// Closes a descriptor from [`open_withheld`]. A fork on another thread waits until it is both closed and
    /// forgotten.
    pub fn close_withheld(opened: impl AsRawFd) {
        let mut withheld = lock(&WITHHELD);
        withheld.remove(&opened.as_raw_fd());
        drop(opened);
    }

    /// Installs the handlers that run around each fork, once.
    pub fn watch() {
        static WATCHING: Once = Once::new();
        WATCHING.call_once(|| {
            // SAFETY: the handlers are plain functions that do not unwind.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
    }

    extern "C" fn before() {
        let _ = FORKING.try_with(|forking| forking.set(Some(lock(&WITHHELD))));
    }

    extern "C" fn in_parent() {
        let _ = FORKING.try_with(Cell::take);
    }

    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
        let Ok(Some(withheld)) = FORKING.try_with(Cell::take) else { return };
        for &descriptor in withheld.iter() {
            // SAFETY: these calls are async-signal-safe, and only this thread exists. The number still
            // has an owner, so it is pointed at a socket of no use rather than left free for reuse.
            unsafe {
                libc::close(descriptor);
                let blank = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
                if blank != descriptor {
                    libc::dup2(blank, descriptor);
                    libc::close(blank);
                }
                libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
    }
}
