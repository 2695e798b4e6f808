//! A rank's place in its world.

use crate::{Error, Result};

/// The largest world size.
pub const MAX_RANKS: usize = 1024;

/// One rank of a world.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct World {
    pub rank: usize,
    pub ranks: usize,
}

impl World {
    pub fn new(rank: usize, ranks: usize) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(Error::argument(format_args!("the world size is {ranks}: expected 1 to {MAX_RANKS}")));
        }
        let world = Self { rank, ranks };
        world.check("rank", rank)?;
        Ok(world)
    }

    /// Refuses a `rank` outside this world. `role` is what the caller called it.
    #[inline(always)]
    pub fn check(self, role: &str, rank: usize) -> Result<()> {
        if rank < self.ranks {
            return Ok(());
        }
        // The braces make copies, so that a call that passes need not store the originals.
        Err(Error::argument(format_args!(
            "{} {} is out of range: expected 0 to {}",
            { role },
            { rank },
            self.ranks - 1
        )))
    }

    /// The other ranks, starting with the next one, so that ranks do not all turn to the same peer first.
    #[inline]
    pub fn peers(self) -> impl Iterator<Item = usize> {
        (1..self.ranks).map(move |step| self.after(step))
    }

    /// The rank `step` places on, round the ring. `step` is at most the world size.
    #[inline]
    pub fn after(self, step: usize) -> usize {
        debug_assert!(step <= self.ranks);
        let rank = self.rank + step;
        if rank >= self.ranks { rank - self.ranks } else { rank }
    }
}
