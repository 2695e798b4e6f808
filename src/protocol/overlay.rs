//! Which ranks keep control connections to each other.

use super::rank_set::RankSet;
use crate::operation::World;

/// In a world up to this size, every pair has its control connection and its data link from the start.
pub const FULLY_CONNECTED: usize = 8;

/// The peers to which a rank connects at the start: those a power of two away, either way round the ring.
/// That is fewer than 2 log n, and a message reaches every rank in about half of log n hops.
pub fn neighbours(World { rank, ranks }: World) -> RankSet {
    let distances = (1..ranks).filter(|&distance| ranks <= FULLY_CONNECTED || distance.is_power_of_two());
    let near = distances.filter(|&distance| 2 * distance <= ranks);
    near.flat_map(|distance| [(rank + distance) % ranks, (rank + ranks - distance) % ranks]).collect()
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
                match own.len() {
                    count if ranks <= FULLY_CONNECTED => assert_eq!(count, ranks - 1),
                    count => assert!(count <= 2 * ranks.ilog2() as usize, "{count} of {ranks}"),
                }
            }
        }
    }
}
