//! How the two ends of a long send choose alike between a [handover](super::handover) and staging.
//!
//! A queued call's work is fixed when it is made, and either end may be unable to use the scratch. So the sender makes
//! an offer on the [board](super::board), which the receiver takes or it withdraws. One atomic word decides which.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::board::{Board, Lane};
use crate::cuda;
use crate::operation::{Operation, Task};
use crate::os::{self, lock};

/// How long an end waits for the other, for each MiB. Staging takes about as long.
const PATIENCE_PER_MIB: Duration = Duration::from_micros(100);

/// After this many staged transfers in a row, the ends wait for each other only once in as many.
const MISSES: u64 = 8;

pub(super) struct Lanes {
    board: Arc<Board>,
    /// By peer, and then by whether this rank sends.
    ends: Vec<[Mutex<End>; 2]>,
}

/// Both ends of a lane count alike.
#[derive(Default)]
struct End {
    transfers: u64,
    staged_in_a_row: u64,
}

impl Lanes {
    pub fn new(board: Arc<Board>, ranks: usize) -> Self {
        Self { board, ends: (0..ranks).map(|_| Default::default()).collect() }
    }

    /// Whether `transfer` is handed over, which takes both ends to be able. Each end asks once for every long transfer.
    pub fn choose(&self, transfer: &Task<'_>, is_able: bool) -> bool {
        let is_send = transfer.operation == Operation::Send;
        let lane = lane_of(&self.board, transfer);
        let mut end = lock(&self.ends[transfer.root][usize::from(is_send)]);
        let number = end.transfers;
        let may_wait = end.staged_in_a_row < MISSES || end.staged_in_a_row.is_multiple_of(MISSES);
        let is_willing = is_able && may_wait && !lane.is_closed.load(SeqCst);
        let patience = PATIENCE_PER_MIB.saturating_mul((transfer.bytes() >> 20) as u32);

        let is_handed_over = if is_send {
            if is_willing {
                lane.offer.store(offered(number), SeqCst);
                wait(lane, patience, || lane.answered.load(SeqCst) > number);
            }
            lane.offer.swap(chosen(number), SeqCst) == chosen(number)
        } else {
            if is_willing {
                wait(lane, patience, || lane.offer.load(SeqCst) >= offered(number));
            }
            let is_taken =
                is_willing && lane.offer.compare_exchange(offered(number), chosen(number), SeqCst, SeqCst).is_ok();
            lane.answered.store(number + 1, SeqCst);
            is_taken
        };
        end.transfers += 1;
        end.staged_in_a_row = if is_handed_over { 0 } else { end.staged_in_a_row + 1 };
        is_handed_over
    }

    /// Has `transfer` and all the later ones of its lane staged. It is for a capture, since no end counts a replay.
    pub fn close(&self, transfer: &Task<'_>) {
        lane_of(&self.board, transfer).is_closed.store(true, SeqCst);
    }
}

pub(super) fn lane_of<'a>(board: &'a Board, transfer: &Task<'_>) -> &'a Lane {
    match transfer.operation {
        Operation::Send => board.lane(transfer.world.rank, transfer.root),
        _ => board.lane(transfer.root, transfer.world.rank),
    }
}

/// The lane's [word](Lane::offer) while the send with this number is on offer.
fn offered(number: u64) -> u64 {
    2 * number + 1
}

/// The same once the receiver has taken that offer, or the sender has moved on.
fn chosen(number: u64) -> u64 {
    2 * number + 2
}

fn wait(lane: &Lane, patience: Duration, has_come: impl Fn() -> bool) {
    let began = os::now();
    let is_over = || Ok(has_come() || lane.is_closed.load(SeqCst) || os::now() - began > patience);
    // Neither closure fails.
    let _ = cuda::poll_until(&|_| Ok(()), is_over);
}
