//! Counts the sends and receives with one peer that NCCL carries.
//!
//! A collective on NCCL must not overtake a send there. So ahead of such a collective a rank tells each peer how many
//! sends it has made to it, and the peer compares that with its own count of receives.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::operation::{Call, Note};
use crate::os::lock;

/// The counters are `Relaxed`, because calls on NCCL are checked one after another.
#[derive(Default)]
pub struct NcclCounts {
    /// The note about the last send, until the peer has been told.
    untold: Mutex<Option<Note>>,
    sends: AtomicU64,
    receives: AtomicU64,
}

impl NcclCounts {
    pub fn count_send(&self, call: Call) {
        let count = self.sends.fetch_add(1, Ordering::Relaxed) + 1;
        *lock(&self.untold) = Some(Note::Sent { last: call, count });
    }

    pub fn count_receive(&self) {
        self.receives.fetch_add(1, Ordering::Relaxed);
    }

    pub fn receives(&self) -> u64 {
        self.receives.load(Ordering::Relaxed)
    }

    /// The note for the peer, if there has been a send since the last was taken.
    pub fn take_note(&self) -> Option<Note> {
        lock(&self.untold).take()
    }
}
