//! The shared memory in which processes on one GPU choose a call's way, without making a call.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::Result;
use crate::cuda::Job;
use crate::engine::{Engine, HeldWindow};

/// Only the ranks can reach it. It starts as zeros.
pub(super) struct Board(HeldWindow);

/// Each rank's segment of the board.
#[repr(C)]
struct Panel {
    /// Only rank 0's is used.
    tally: AtomicU64,
    notices: Notices,
    /// This rank's sends, by receiver.
    lanes: [Lane; Job::MOST_OPERANDS],
}

#[repr(C)]
pub(super) struct Notices {
    pub gpu: Notice<2>,
    /// With this, the others can ask for the rank's area.
    pub ticket: Notice<4>,
}

/// What one rank tells the others, once.
#[repr(C)]
pub(super) struct Notice<const WORDS: usize> {
    is_posted: AtomicBool,
    words: [AtomicU64; WORDS],
}

/// The long sends from one rank to another, which both number from 0.
#[repr(C)]
pub(super) struct Lane {
    /// Twice the number of sends whose way is chosen, and 1 more while the sender offers to hand the next one over.
    pub offer: AtomicU64,
    /// The number of receives whose way is chosen.
    pub answered: AtomicU64,
    /// Set once the two ends may count differently.
    pub is_closed: AtomicBool,
    /// Set by the receiver when it comes to a meeting of a handover, and cleared by the sender.
    pub has_met: AtomicBool,
}

impl Board {
    /// Every rank calls this. `None` on all if they cannot share memory.
    pub fn new(engine: &Engine) -> Result<Option<Self>> {
        match engine.allocate_window(size_of::<Panel>()) {
            Ok((_, registration)) => Ok(registration.and_then(|registration| registration.hold()).map(Self)),
            Err(_) => engine.check_so_far().map(|()| None),
        }
    }

    fn panel(&self, rank: usize) -> &Panel {
        // SAFETY: the segment is aligned, long enough and used only as the panel, which is made of atomics.
        unsafe { &*self.0.segment(rank).as_mut_ptr().cast() }
    }

    /// The state of the [ballot](super::ballot).
    pub fn tally(&self) -> &AtomicU64 {
        &self.panel(0).tally
    }

    pub fn notices(&self, rank: usize) -> &Notices {
        &self.panel(rank).notices
    }

    pub fn lane(&self, sender: usize, receiver: usize) -> &Lane {
        &self.panel(sender).lanes[receiver]
    }
}

impl<const WORDS: usize> Notice<WORDS> {
    pub fn post(&self, words: [u64; WORDS]) {
        self.words.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        self.is_posted.store(true, Release);
    }

    pub fn read(&self) -> Option<[u64; WORDS]> {
        self.is_posted.load(Acquire).then(|| self.words.each_ref().map(|word| word.load(Relaxed)))
    }
}
