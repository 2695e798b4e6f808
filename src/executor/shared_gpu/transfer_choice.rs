//! How the two ends of a long send choose alike between the [scratch](super::scratch_transfer) and staging.
//!
//! A queued call's work is fixed when it is made, and either end may be unable to use the scratch. So the sender makes
//! an offer in [shared memory](super::flags), which the receiver accepts or the sender withdraws. One atomic word
//! decides which comes first.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::flags::{SendFlags, SharedFlags};
use crate::cuda;
use crate::operation::{Operation, Task};
use crate::os::{self, lock};

/// How long an end waits for the other, for each MiB. Staging takes about as long.
const TIMEOUT_PER_MIB: Duration = Duration::from_micros(100);

/// After this many staged transfers in a row, the ends wait for each other only once in as many.
const MAX_MISSES: u64 = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TransferWay {
    Scratch,
    Staged,
}

pub(super) struct TransferChooser {
    flags: Arc<SharedFlags>,
    /// By peer.
    histories: Vec<PeerHistories>,
}

#[derive(Default)]
struct PeerHistories {
    sends: Mutex<TransferHistory>,
    receives: Mutex<TransferHistory>,
}

/// The long transfers so far from one rank to another. Both ends count alike.
#[derive(Default)]
struct TransferHistory {
    transfers: u64,
    staged_in_a_row: u64,
}

impl TransferChooser {
    pub fn new(flags: Arc<SharedFlags>, ranks: usize) -> Self {
        Self { flags, histories: (0..ranks).map(|_| PeerHistories::default()).collect() }
    }

    /// The way that `transfer` takes, which is the scratch only if both ends want that, and come at about the same
    /// time. Each end asks once for every long transfer.
    pub fn choose(&self, transfer: &Task<'_>, wanted: TransferWay) -> TransferWay {
        let is_send = transfer.operation == Operation::Send;
        let flags = self.flags.of_transfer(transfer);
        let histories = &self.histories[transfer.root];
        let mut history = lock(if is_send { &histories.sends } else { &histories.receives });
        let misses = history.staged_in_a_row;
        let may_wait = misses < MAX_MISSES || misses.is_multiple_of(MAX_MISSES);
        let negotiation = TransferNegotiation {
            flags,
            number: history.transfers,
            is_willing: wanted == TransferWay::Scratch && may_wait && !flags.is_closed.load(SeqCst),
            timeout: TIMEOUT_PER_MIB.saturating_mul((transfer.bytes() >> 20) as u32),
        };
        let chosen = if is_send { negotiation.offer() } else { negotiation.answer() };
        debug_assert!(chosen == wanted || chosen == TransferWay::Staged);
        history.transfers += 1;
        history.staged_in_a_row = match chosen {
            TransferWay::Scratch => 0,
            TransferWay::Staged => misses + 1,
        };
        chosen
    }

    /// Has `transfer` staged, and all later ones from its sender to its receiver. A capture needs this, since neither
    /// end counts a replay.
    pub fn stage_from_now_on(&self, transfer: &Task<'_>) {
        self.flags.of_transfer(transfer).is_closed.store(true, SeqCst);
    }
}

/// One end's part in choosing the way of one transfer.
struct TransferNegotiation<'a> {
    flags: &'a SendFlags,
    /// How many long transfers the pair has had in this direction before.
    number: u64,
    /// Whether this end would use the scratch, and wait for the other end to come.
    is_willing: bool,
    timeout: Duration,
}

impl TransferNegotiation<'_> {
    /// The sender's part.
    fn offer(&self) -> TransferWay {
        if self.is_willing {
            self.flags.offer.store(self.offered(), SeqCst);
            self.await_other_end(|| self.flags.answered.load(SeqCst) > self.number);
        }
        // This withdraws the offer, unless the receiver has accepted it first.
        let earlier = self.flags.offer.swap(self.decided(), SeqCst);
        if earlier == self.decided() { TransferWay::Scratch } else { TransferWay::Staged }
    }

    /// The receiver's part.
    fn answer(&self) -> TransferWay {
        let mut way = TransferWay::Staged;
        if self.is_willing {
            self.await_other_end(|| self.flags.offer.load(SeqCst) >= self.offered());
            let accepted = self.flags.offer.compare_exchange(self.offered(), self.decided(), SeqCst, SeqCst);
            if accepted.is_ok() {
                way = TransferWay::Scratch;
            }
        }
        self.flags.answered.store(self.number + 1, SeqCst);
        way
    }

    /// The value of the [word](SendFlags::offer) while this transfer is on offer.
    fn offered(&self) -> u64 {
        2 * self.number + 1
    }

    /// The value of the word once the receiver has accepted the offer, or the sender has moved on.
    fn decided(&self) -> u64 {
        2 * self.number + 2
    }

    fn await_other_end(&self, has_come: impl Fn() -> bool) {
        let began = os::now();
        // Neither closure fails.
        let _ = cuda::poll_until(&|_| Ok(()), || {
            Ok(has_come() || self.flags.is_closed.load(SeqCst) || os::now() - began > self.timeout)
        });
    }
}
