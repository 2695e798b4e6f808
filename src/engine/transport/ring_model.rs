//! Checks the ring under every interleaving. Run with `RUSTFLAGS="--cfg loom" cargo test --lib model`.
//!
//! Each run is preempted at most twice, unless `LOOM_MAX_PREEMPTIONS` asks for a longer search.

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use super::*;

/// The fewest that a real link has.
const SLOTS: usize = 4;
const IN_SLOT: usize = INLINE + 1;

#[derive(Default)]
struct Pair {
    shared: Shared,
    /// loom reports any access to these that the protocol has not ordered.
    slots: [UnsafeCell<u64>; SLOTS],
    bells: [(Mutex<bool>, Condvar); 2],
}

struct Rank {
    pair: Arc<Pair>,
    side: usize,
    end: End,
}

impl Rank {
    /// Waits as an endpoint does, but with no timeout, so that a lost wake is a deadlock.
    fn until<T>(&mut self, mut attempt: impl FnMut(&mut End, &Pair) -> Option<T>) -> T {
        let outcome = loop {
            if let Some(outcome) = attempt(&mut self.end, &self.pair) {
                break outcome;
            }
            self.end.set_sleeping(true);
            sleep_fence();
            if let Some(outcome) = attempt(&mut self.end, &self.pair) {
                break outcome;
            }
            let (rung, ringing) = &self.pair.bells[self.side];
            let mut rung = rung.lock().unwrap();
            while !std::mem::take(&mut *rung) {
                rung = ringing.wait(rung).unwrap();
            }
        };
        sleep_fence();
        if self.end.must_wake_peer() {
            let (rung, ringing) = &self.pair.bells[1 - self.side];
            *rung.lock().unwrap() = true;
            ringing.notify_one();
        }
        outcome
    }

    fn send(&mut self, len: usize, value: u64) {
        self.until(|end, pair| {
            // SAFETY: the ring has given us the body and the slot, which is what loom checks.
            let fill = |body: *mut Body, slot: usize| unsafe {
                (*body).call.count = value;
                if len > INLINE {
                    pair.slots[slot].with_mut(|data| *data = value);
                }
            };
            end.push(len, fill).then_some(())
        });
    }

    fn receive_and_send_back(&mut self, expected: u64, value: u64) {
        self.until(|end, pair| {
            let arrival = end.front()?;
            end.heed(&arrival);
            end.has_room().then_some(())?;
            assert!(end.may_keep(arrival.slot));
            // SAFETY: as in `send`.
            unsafe {
                assert_eq!((*arrival.body).call.count, expected);
                assert_eq!(pair.slots[arrival.slot].with_mut(|data| data.replace(value)), expected);
                end.pop_and_push(arrival.slot, IN_SLOT, |body, _| (*body).call.count = value);
            }
            Some(())
        });
    }

    fn receive(&mut self, value: u64) {
        self.until(|end, pair| {
            let arrival = end.front()?;
            let slot = (arrival.len > INLINE).then_some(arrival.slot);
            // SAFETY: as in `send`.
            unsafe {
                assert_eq!((*arrival.body).call.count, value);
                assert!(slot.is_none_or(|slot| pair.slots[slot].with(|data| *data) == value));
            }
            end.heed(&arrival);
            end.pop(slot);
            Some(())
        });
    }
}

/// With one slot for each side, the shortest traffic runs out of them.
fn model(first: fn(&mut Rank), second: fn(&mut Rank)) {
    model_with_slots(2, first, second);
}

fn model_with_slots(slots: usize, first: fn(&mut Rank), second: fn(&mut Rank)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let pair = Arc::new(Pair::default());
        // SAFETY: the memory is fresh, each rank keeps it alive, and each side is taken once.
        let rank = |side| Rank { end: unsafe { End::new(&pair.shared, side, slots) }, pair: pair.clone(), side };
        let (mut here, mut there) = (rank(0), rank(1));
        let thread = thread::spawn(move || second(&mut there));
        first(&mut here);
        thread.join().unwrap();
    });
}

#[test]
fn a_full_ring_makes_the_sender_wait_and_loses_nothing() {
    model(|rank| (1..=4).for_each(|value| rank.send(8, value)), |rank| (1..=4).for_each(|value| rank.receive(value)));
}

#[test]
fn messages_keep_their_order_as_they_switch_between_the_ring_and_the_roving_cells() {
    model(
        |rank| {
            (1..=2).for_each(|value| rank.send(8, value));
            rank.receive(9);
            (3..=4).for_each(|value| rank.send(8, value));
        },
        |rank| {
            rank.send(8, 9);
            (1..=4).for_each(|value| rank.receive(value));
        },
    );
}

#[test]
fn slots_come_back_under_one_way_traffic() {
    model(
        |rank| (1..=3).for_each(|value| rank.send(IN_SLOT, value)),
        |rank| (1..=3).for_each(|value| rank.receive(value)),
    );
}

#[test]
fn slots_are_not_stranded_when_the_traffic_turns_round() {
    model(
        |rank| {
            rank.send(IN_SLOT, 1);
            (2..=3).for_each(|value| rank.receive(value));
        },
        |rank| {
            rank.receive(1);
            (2..=3).for_each(|value| rank.send(IN_SLOT, value));
        },
    );
}

#[test]
fn a_slot_that_is_sent_straight_back_is_never_in_use_on_both_sides() {
    let trade = |rank: &mut Rank| {
        let (own, theirs) = (rank.side as u64, 1 - rank.side as u64);
        rank.send(IN_SLOT, 10 + own);
        rank.receive_and_send_back(10 + theirs, 20 + own);
        rank.receive(20 + theirs);
    };
    // A rank may keep a slot only while that leaves its peer one.
    model_with_slots(SLOTS, trade, trade);
}

#[test]
fn slots_change_hands_in_an_exchange() {
    let exchange = |rank: &mut Rank| {
        for round in [10, 20] {
            rank.send(IN_SLOT, round + rank.side as u64);
            rank.receive(round + 1 - rank.side as u64);
        }
    };
    model(exchange, exchange);
}
