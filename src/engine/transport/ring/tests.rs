//! Drives both ends from one thread, for runs long enough that every mark wraps.

use super::layout::MARK_MASK;
use super::*;

/// An end, and how many messages it has sent and received.
struct CountingEnd {
    end: RingEnd,
    sent: u64,
    received: u64,
}

impl CountingEnd {
    fn send(&mut self) -> bool {
        // SAFETY: the ring has given us the body.
        let is_sent = self.end.push(8, |body, _| unsafe { (*body).call.count = self.sent });
        self.sent += u64::from(is_sent);
        is_sent
    }

    fn receive(&mut self) -> bool {
        let Some(arrival) = self.end.front() else { return false };
        // SAFETY: the body is ours until it is popped.
        assert_eq!(unsafe { (*arrival.body).call.count }, self.received);
        self.end.learn_consumed(&arrival);
        self.end.pop(None);
        self.received += 1;
        true
    }
}

fn with_pair(test: impl FnOnce(&mut [CountingEnd; 2])) {
    // SAFETY: all zeros is the starting state.
    let shared: Box<SharedRings> = Box::new(unsafe { std::mem::zeroed() });
    let mut ranks = [0, 1].map(|side| {
        // SAFETY: the memory is fresh and outlives the ends, and each side is taken once.
        let end = unsafe { RingEnd::new(&*shared, side, 2) };
        CountingEnd { end, sent: 0, received: 0 }
    });
    test(&mut ranks);
}

#[test]
fn each_message_arrives_once_and_in_order_in_any_traffic() {
    with_pair(|ranks| {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..200 {
            // Each spell favours some actions and lacks others, so that traffic is even, lopsided or one-way.
            let actions: Vec<_> = (0..random.usize(2..8)).map(|_| (random.usize(..2), random.bool())).collect();
            for _ in 0..random.usize(..4000) {
                let (side, sends) = actions[random.usize(..actions.len())];
                let other = 1 - side;
                if sends {
                    let unread = ranks[side].sent - ranks[other].received;
                    let is_sent = ranks[side].send();
                    assert!(is_sent || unread >= CELLS as u64);
                } else {
                    let unread = ranks[other].sent - ranks[side].received;
                    assert_eq!(ranks[side].receive(), unread > 0);
                }
            }
        }
        assert!(ranks.iter().all(|rank| rank.end.received.min(rank.end.roved_in) > 4 * MARK_MASK as u32));
    });
}

#[test]
fn an_even_exchange_leaves_the_rings_idle_whatever_came_before() {
    for one_way in 0..5 {
        with_pair(|ranks| {
            for _ in 0..one_way {
                assert!(ranks[0].send());
                assert!(ranks[1].receive());
            }
            let in_rings = exchange(ranks);
            for _ in 0..1000 {
                assert_eq!(exchange(ranks), in_rings);
            }
        });
    }
}

/// Has both ranks send and then receive, and returns how many messages each has put in its ring so far.
fn exchange(ranks: &mut [CountingEnd; 2]) -> [u32; 2] {
    assert!(ranks.iter_mut().all(CountingEnd::send));
    assert!(ranks.iter_mut().all(CountingEnd::receive));
    ranks.each_ref().map(|rank| rank.end.sent)
}
