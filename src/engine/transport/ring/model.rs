//! Checks the ring under every interleaving. Run with `RUSTFLAGS="--cfg loom" cargo test --lib model`.
//!
//! Each run is preempted at most twice, unless `LOOM_MAX_PREEMPTIONS` asks for a longer search.

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use super::*;

/// The fewest slots that a real link has.
const SLOTS: usize = 4;
/// A length that does not fit inline.
const IN_SLOT: usize = INLINE + 1;

#[derive(Default)]
struct ModelPair {
    shared: SharedRings,
    /// loom reports any access to these that the protocol has not ordered.
    slots: [UnsafeCell<u64>; SLOTS],
    bells: [ModelBell; 2],
}

/// Stands in for a rank's wakeup.
#[derive(Default)]
struct ModelBell {
    has_rung: Mutex<bool>,
    ringing: Condvar,
}

impl ModelBell {
    fn ring(&self) {
        *self.has_rung.lock().unwrap() = true;
        self.ringing.notify_one();
    }

    fn wait(&self) {
        let mut has_rung = self.has_rung.lock().unwrap();
        while !*has_rung {
            has_rung = self.ringing.wait(has_rung).unwrap();
        }
        *has_rung = false;
    }
}

struct ModelRank {
    pair: Arc<ModelPair>,
    side: usize,
    end: RingEnd,
}

impl ModelRank {
    /// Waits as an endpoint does, but with no timeout, so that a lost wake is a deadlock.
    fn until<T>(&mut self, mut attempt: impl FnMut(&mut RingEnd, &ModelPair) -> Option<T>) -> T {
        let outcome = loop {
            if let Some(outcome) = attempt(&mut self.end, &self.pair) {
                break outcome;
            }
            self.end.set_sleeping(true);
            sleep_fence();
            if let Some(outcome) = attempt(&mut self.end, &self.pair) {
                break outcome;
            }
            self.pair.bells[self.side].wait();
        };
        sleep_fence();
        if self.end.must_wake_peer() {
            self.pair.bells[1 - self.side].ring();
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
            end.learn_consumed(&arrival);
            if !end.has_free_cell() {
                return None;
            }
            assert!(end.may_keep(arrival.slot));
            // SAFETY: the body and the slot are ours until the message is popped, which is what loom checks.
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
            // SAFETY: the body and the slot are ours until the message is popped, which is what loom checks.
            unsafe {
                assert_eq!((*arrival.body).call.count, value);
                assert!(slot.is_none_or(|slot| pair.slots[slot].with(|data| *data) == value));
            }
            end.learn_consumed(&arrival);
            end.pop(slot);
            Some(())
        });
    }
}

/// With one slot for each side, the shortest traffic runs out of them.
fn model(first: fn(&mut ModelRank), second: fn(&mut ModelRank)) {
    model_with_slots(2, first, second);
}

fn model_with_slots(slots: usize, first: fn(&mut ModelRank), second: fn(&mut ModelRank)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let pair = Arc::new(ModelPair::default());
        let [mut here, mut there] = [0, 1].map(|side| {
            // SAFETY: the memory is fresh, each rank keeps it alive, and each side is taken once.
            let end = unsafe { RingEnd::new(&pair.shared, side, slots) };
            ModelRank { end, pair: pair.clone(), side }
        });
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
    fn trade(rank: &mut ModelRank) {
        let own = rank.side as u64;
        let theirs = 1 - own;
        rank.send(IN_SLOT, 10 + own);
        rank.receive_and_send_back(10 + theirs, 20 + own);
        rank.receive(20 + theirs);
    }
    // A rank may keep a slot only while that leaves its peer one.
    model_with_slots(SLOTS, trade, trade);
}

#[test]
fn slots_change_hands_in_an_exchange() {
    fn exchange(rank: &mut ModelRank) {
        for base in [10, 20] {
            rank.send(IN_SLOT, base + rank.side as u64);
            rank.receive(base + 1 - rank.side as u64);
        }
    }
    model(exchange, exchange);
}
