//! The shared memory in which processes on one GPU choose a call's way, without making a call.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::Result;
use crate::cuda::KernelJob;
use crate::engine::{Engine, HeldWindow};
use crate::operation::{Operation, Task};

/// A window of atomic words, which only the ranks can reach. It starts as zeros.
pub(super) struct SharedFlags(HeldWindow);

/// Each rank's segment of the window.
#[repr(C)]
struct RankFlags {
    /// The state of the [vote](super::agreement). Only rank 0's word is used.
    vote: AtomicU64,
    published: PublishedFacts,
    /// This rank's sends, by receiver.
    sends: [SendFlags; KernelJob::MOST_OPERANDS],
}

/// What a rank's peers need to know before they can share its scratch.
#[repr(C)]
pub(super) struct PublishedFacts {
    /// The UUID of the rank's GPU.
    pub gpu: PublishedOnce<2>,
    /// The ticket with which the peers can ask for the rank's segment of the scratch.
    pub ticket: PublishedOnce<4>,
}

/// Words that one rank tells the others, once.
#[repr(C)]
pub(super) struct PublishedOnce<const WORDS: usize> {
    is_published: AtomicBool,
    words: [AtomicU64; WORDS],
}

/// The flags for the long sends from one rank to another, which both number from 0.
#[repr(C)]
pub(super) struct SendFlags {
    /// Twice the number of sends whose way is chosen, and 1 more while the sender offers the scratch for the next.
    pub offer: AtomicU64,
    /// The number of receives whose way is chosen.
    pub answered: AtomicU64,
    /// Set once the two ends may count differently. All later sends are staged.
    pub is_closed: AtomicBool,
    /// Set by the receiver when it comes to a barrier of a transfer through the scratch, and cleared by the sender.
    pub receiver_has_arrived: AtomicBool,
}

impl SharedFlags {
    /// Every rank calls this. All get `None` if they cannot share memory.
    pub fn new(engine: &Engine) -> Result<Option<Self>> {
        match engine.allocate_window(size_of::<RankFlags>()) {
            Ok((_, registration)) => Ok(registration.and_then(|registration| registration.hold()).map(Self)),
            Err(_) => {
                engine.check_so_far()?;
                Ok(None)
            }
        }
    }

    fn of_rank(&self, rank: usize) -> &RankFlags {
        // SAFETY: every rank reaches the segment only as these flags, which are all atomic.
        let segment = unsafe { self.0.segment(rank) };
        let flags = segment.as_mut_ptr().cast::<RankFlags>();
        debug_assert!(flags.is_aligned() && segment.len() >= size_of::<RankFlags>());
        // SAFETY: the segment is aligned, long enough and used only as these flags, which are all atomic.
        unsafe { &*flags }
    }

    /// The state of the [vote](super::agreement) on whether to use the scratch.
    pub fn vote(&self) -> &AtomicU64 {
        &self.of_rank(0).vote
    }

    pub fn published(&self, rank: usize) -> &PublishedFacts {
        &self.of_rank(rank).published
    }

    /// The flags that the two ends of `transfer` share.
    pub fn of_transfer(&self, transfer: &Task<'_>) -> &SendFlags {
        debug_assert!(transfer.is_point_to_point());
        let own = transfer.world.rank;
        let peer = transfer.root;
        if transfer.operation == Operation::Send {
            &self.of_rank(own).sends[peer]
        } else {
            &self.of_rank(peer).sends[own]
        }
    }
}

impl<const WORDS: usize> PublishedOnce<WORDS> {
    pub fn publish(&self, words: [u64; WORDS]) {
        for (place, word) in self.words.iter().zip(words) {
            place.store(word, Relaxed);
        }
        // Release: whoever sees the flag also sees the words.
        self.is_published.store(true, Release);
    }

    pub fn read(&self) -> Option<[u64; WORDS]> {
        if !self.is_published.load(Acquire) {
            return None;
        }
        Some(self.words.each_ref().map(|word| word.load(Relaxed)))
    }
}
