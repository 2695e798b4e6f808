//! A pretend operating system, on which the whole library runs on one thread with a virtual clock.
//!
//! With `--cfg nccl_stub_simulated`, the files beside this one replace the modules of the same names in `os`. No code
//! above `os` knows the difference. One seed fixes every choice that the system makes, so a run can be replayed.
//! This module is what `tests/simulator` starts processes and injects faults with.
#![allow(unsafe_code)]

pub(super) mod descriptors;
pub(super) mod kernel;
pub(super) mod network;

use std::time::Duration;

pub use self::kernel::{Process, Schedule, run};
use self::kernel::{ProcessState, with_kernel};
pub use self::network::{Host, Path};
pub use super::thread::JoinHandle;

/// The virtual time since the run began.
pub fn now() -> Duration {
    with_kernel(|kernel| kernel.now)
}

/// Lets virtual time pass.
pub fn sleep(duration: Duration) {
    super::thread::sleep(duration);
}

/// Lets other threads take this many turns, so that what the caller does next falls between two of them.
pub fn skip_turns(turns: u32) {
    for _ in 0..turns {
        kernel::give_way(Duration::ZERO);
    }
}

/// Adds a host, and returns its number.
pub fn add_host(host: Host) -> usize {
    with_kernel(|kernel| kernel.network.add_host(host))
}

/// Adds a process with no thread yet.
pub fn add_process(host: usize, variables: &[(&str, &str)]) -> Process {
    with_kernel(|kernel| kernel.add_process(host, variables))
}

/// The process whose thread is running. An allocator may ask.
pub fn current_process() -> Option<Process> {
    kernel::current_process()
}

/// Sets what happens to the packets between two hosts from now on.
pub fn set_path(first: usize, second: usize, path: Path) {
    with_kernel(|kernel| kernel.set_path(first, second, path));
}

/// Takes the link between two hosts down, or brings it up again, whatever its path is set to.
pub fn set_link(first: usize, second: usize, is_up: bool) {
    if is_up {
        with_kernel(|kernel| kernel.bring_link_up(first, second));
    } else {
        with_kernel(|kernel| kernel.take_link_down(first, second));
    }
}

/// Resets each TCP connection between two processes, and returns how many there were.
pub fn reset_connections(first: Process, second: Process) -> usize {
    with_kernel(|kernel| kernel.reset_connections(first, second))
}

/// Lets every stopped or killed process run again, so that it can end and free its memory.
pub fn revive_all() {
    with_kernel(|kernel| {
        for index in 0..kernel.processes.len() {
            kernel.set_state(Process(index), ProcessState::Running);
        }
    });
}

impl Process {
    /// The process's number, from 0.
    pub fn index(self) -> usize {
        self.0
    }

    /// Starts a thread in this process.
    pub fn spawn<T: 'static>(self, work: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
        super::thread::spawn_in(self, work)
    }

    /// Stops the process, as SIGSTOP does. Its host still answers packets for it.
    pub fn stop(self) {
        with_kernel(|kernel| kernel.change_state(self, ProcessState::Running, ProcessState::Stopped));
    }

    /// Lets a stopped process go on, as SIGCONT does.
    pub fn resume(self) {
        with_kernel(|kernel| kernel.change_state(self, ProcessState::Stopped, ProcessState::Running));
    }

    /// Kills the process, as SIGKILL does: its threads stop where they are, and its sockets close. A thread may kill
    /// its own process.
    pub fn kill(self) {
        with_kernel(|kernel| {
            kernel.set_state(self, ProcessState::Dead);
            kernel.close_all_of(self);
        });
        kernel::give_way(Duration::ZERO);
    }

    /// How many sockets the process has open.
    pub fn open_sockets(self) -> usize {
        with_kernel(|kernel| kernel.sockets_of(self).count())
    }

    /// How many bytes of shared memory the process's links map.
    pub fn mapped_bytes(self) -> usize {
        with_kernel(|kernel| kernel.processes[self.0].mapped_bytes)
    }
}
