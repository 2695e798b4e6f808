//! Drives both ends from one thread, for runs long enough that every mark wraps.

use super::*;

/// An end, and how many messages it has sent and received.
struct Rank(End, u64, u64);

impl Rank {
    fn send(&mut self) -> bool {
        // SAFETY: the ring has given us the body.
        let is_sent = self.0.push(8, |body, _| unsafe { (*body).call.count = self.1 });
        self.1 += u64::from(is_sent);
        is_sent
    }

    fn receive(&mut self) -> bool {
        let Some(arrival) = self.0.front() else { return false };
        // SAFETY: the body is ours until it is popped.
        assert_eq!(unsafe { (*arrival.body).call.count }, self.2);
        self.0.heed(&arrival);
        self.0.pop(None);
        self.2 += 1;
        true
    }
}

fn with_pair(test: impl FnOnce(&mut [Rank; 2])) {
    // SAFETY: all zeros is the starting state.
    let shared: Box<Shared> = Box::new(unsafe { std::mem::zeroed() });
    // SAFETY: the memory is fresh and outlives the ends, and each side is taken once.
    test(&mut [0, 1].map(|side| Rank(unsafe { End::new(&*shared, side, 2) }, 0, 0)));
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
                let [outgoing, incoming] = [side, 1 - side].map(|from| ranks[from].1 - ranks[1 - from].2);
                match sends {
                    true => assert!(ranks[side].send() || outgoing >= CELLS as u64),
                    false => assert_eq!(ranks[side].receive(), incoming > 0),
                }
            }
        }
        assert!(ranks.iter().all(|Rank(end, ..)| end.received.min(end.roved_in) > 4 * MARK as u32));
    });
}

#[test]
fn an_even_exchange_leaves_the_rings_idle_whatever_came_before() {
    for one_way in 0..5 {
        with_pair(|ranks| {
            (0..one_way).for_each(|_| assert!(ranks[0].send() && ranks[1].receive()));
            let mut exchange = || {
                assert!(ranks.iter_mut().all(Rank::send) && ranks.iter_mut().all(Rank::receive));
                ranks.each_ref().map(|rank| rank.0.sent)
            };
            let in_rings = exchange();
            (0..1000).for_each(|_| assert_eq!(exchange(), in_rings));
        });
    }
}
