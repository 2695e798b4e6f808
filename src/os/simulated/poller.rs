//! Waiting for sockets, on the pretend kernel.

use std::io;
use std::time::Duration;

use super::simulated::descriptors::Fd;
use super::simulated::kernel::{self, with_kernel};

#[derive(Clone, Debug)]
pub(crate) struct Interest {
    pub(super) fd: Fd,
    pub(super) is_writing: bool,
}

impl Interest {
    pub fn key(&self) -> usize {
        self.fd
    }

    pub fn is_armed(&self) -> bool {
        with_kernel(|kernel| kernel.is_armed(self.fd, self.is_writing))
    }

    fn is_ready(&self) -> bool {
        with_kernel(|kernel| kernel.is_ready(self.fd, self.is_writing))
    }
}

pub(crate) struct Poller {
    queue: usize,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self { queue: with_kernel(|kernel| kernel.add_queue()) })
    }

    pub fn arm(&mut self, interest: &Interest) -> io::Result<()> {
        with_kernel(|kernel| kernel.arm(self.queue, interest.fd, interest.is_writing));
        Ok(())
    }

    pub fn wait(&mut self, timeout: Duration) -> io::Result<Vec<usize>> {
        let has_events = with_kernel(|kernel| kernel.watch_queue(self.queue));
        kernel::block(if has_events { Duration::ZERO } else { timeout });
        kernel::preempt();
        Ok(with_kernel(|kernel| kernel.take_events(self.queue)))
    }
}

#[derive(Debug, Default)]
pub(crate) struct PollList(Vec<Interest>);

impl PollList {
    pub fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity))
    }

    /// Waits for any of `interests`, and returns whether the first of them is ready.
    pub fn wait(&mut self, interests: impl Iterator<Item = Interest>, timeout: Duration) -> bool {
        self.0.clear();
        self.0.extend(interests);
        kernel::preempt();
        if self.0.iter().any(Interest::is_ready) {
            kernel::block(Duration::ZERO);
        } else {
            for interest in &self.0 {
                with_kernel(|kernel| kernel.watch_descriptor(interest.fd));
            }
            kernel::block(timeout);
        }
        self.0.first().is_some_and(Interest::is_ready)
    }
}
