//! How far a rank's calls have come in one communicator. The calls write these counters and the machines read them,
//! so a call that meets no trouble never enters a machine.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// Collectives are numbered from 1, in the order that all ranks make them. Any other call has this number.
pub const UNNUMBERED: u64 = u64::MAX;

/// The counters are written on every call and seldom read elsewhere, so they share their cache lines with nothing. They
/// guard no data, so every access is relaxed.
#[derive(Default)]
#[repr(align(128))]
pub struct CallProgress {
    /// The number of the last collective that this rank has started.
    entered: AtomicU64,
    /// The number of the last collective that this rank has finished.
    completed: AtomicU64,
    /// Collectives count their steps apart, because with only one writer a step needs no atomic addition.
    collective_steps: AtomicU64,
    other_steps: AtomicU64,
    is_absent: AtomicBool,
}

impl CallProgress {
    /// Starts the next collective and returns its number. Only the thread that holds the endpoint calls this.
    #[inline]
    pub fn enter(&self) -> u64 {
        let number = self.entered() + 1;
        self.entered.store(number, Relaxed);
        number
    }

    #[inline]
    pub fn entered(&self) -> u64 {
        self.entered.load(Relaxed)
    }

    /// Notes that the collective with this `number` has finished on this rank.
    #[inline]
    pub fn complete(&self, number: u64) {
        self.completed.store(number, Relaxed);
    }

    #[inline]
    pub fn completed(&self) -> u64 {
        self.completed.load(Relaxed)
    }

    /// Notes that a collective has moved data. Only the thread that holds the endpoint calls this.
    #[inline]
    pub fn step_collective(&self) {
        self.collective_steps.store(self.collective_steps.load(Relaxed) + 1, Relaxed);
    }

    /// Notes that a send or a receive has moved data, or that a wait has ended in some other way.
    #[inline]
    pub fn step(&self) {
        self.other_steps.fetch_add(1, Relaxed);
    }

    /// A number that grows whenever a call makes progress.
    pub fn steps(&self) -> u64 {
        self.completed() + self.collective_steps.load(Relaxed) + self.other_steps.load(Relaxed)
    }

    /// Whether the peers have been told not to expect this rank.
    #[inline]
    pub fn is_absent(&self) -> bool {
        self.is_absent.load(Relaxed)
    }

    pub(super) fn set_absent(&self, is_absent: bool) {
        self.is_absent.store(is_absent, Relaxed);
    }
}
