//! The *overlay*: which ranks keep control connections to each other, and so are *neighbours*.

use super::rank_set::RankSet;
use crate::operation::World;

/// In a world up to this size, every pair has its control connection and its data link from the start.
pub const FULLY_CONNECTED: usize = 8;

/// How a control message reaches all the ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ControlDelivery {
    /// Each rank passes on to its neighbours whatever is new to it. Ranks that are connected by sockets do this.
    Relayed,
    /// The sender tells every rank itself, so no rank passes anything on. Threads of one process do this.
    Direct,
}

/// The peers to which a rank connects at the start. In a small world those are all its peers, and otherwise the peers
/// that are a power of two away, either way round the ring.
///
/// That is fewer than 2 log n peers, and a message reaches every rank in about half of log n hops.
pub fn neighbours(World { rank, ranks }: World) -> RankSet {
    let mut neighbours = RankSet::default();
    for distance in 1..=ranks / 2 {
        if ranks <= FULLY_CONNECTED || distance.is_power_of_two() {
            neighbours.insert((rank + distance) % ranks);
            neighbours.insert((rank + ranks - distance) % ranks);
        }
    }
    neighbours
}

/// The `candidates` in their order round the ring from this rank. While each rank keeps connections to its first
/// few, however many have gone, the rest stay connected and each has a rank that would see it go.
pub fn successors(world: World, candidates: RankSet) -> impl Iterator<Item = usize> {
    (1..world.ranks).map(move |step| (world.rank + step) % world.ranks).filter(move |&rank| candidates.contains(rank))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MAX_RANKS;

    #[test]
    fn neighbours_are_mutual_and_few() {
        for ranks in (1..70).chain([255, 256, 257, MAX_RANKS]) {
            let all: Vec<_> = (0..ranks).map(|rank| neighbours(World { rank, ranks })).collect();
            for (rank, own) in all.iter().enumerate() {
                assert!(own.iter().all(|peer| peer != rank && all[peer].contains(rank)));
                let count = own.len();
                if ranks <= FULLY_CONNECTED {
                    assert_eq!(count, ranks - 1);
                } else {
                    assert!(count <= 2 * ranks.ilog2() as usize, "{count} of {ranks}");
                }
            }
        }
    }
}
