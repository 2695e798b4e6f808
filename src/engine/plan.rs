//! Sizes and algorithm choices. Every rank works them out from the same roster, and so agrees.

use std::collections::BTreeSet;

use super::hosts::Hosts;
use super::profile::Profile;
use super::transport::Layout;
use super::tree::RADIX;
use crate::memory::{ALIGNMENT, streaming};
use crate::operation::{Call, Operation};
use crate::protocol::Lane;
use crate::{Error, ErrorKind, Result, os};

/// All the shared memory that one rank maps.
const SHARED_BYTES: usize = 8 << 20;
/// The most that one round moves, over all peers. It also bounds the buffers of a rank's TCP links.
const ROUND_BYTES: usize = 2 << 20;
/// The private memory for the stripes that are in a schedule's pipeline.
pub const PIPELINE_BYTES: usize = 3 << 20;
/// The private memory for the operands that are copied out of the neighbours' buffers.
pub const COPIED_OPERAND_BYTES: usize = 1 << 20;
/// The piece between hosts. It is long enough that the system calls cost little beside the copy.
const TCP_PIECE: usize = 256 << 10;
/// How many pieces a direct reduction may send ahead, over all ranks. Between two ranks that is 32 MiB, the contents
/// of a 5 Gbit/s link with a round trip of 50 ms.
const PIECES_AHEAD: usize = 64;
/// The buffers for encrypted or packed records, over all peers, in one direction of the links. The pipes get half.
const RECORD_BYTES: usize = 512 << 10;
/// The most bytes that a rank reads from its pipes before any receive has asked for them.
pub const READ_AHEAD_BYTES: usize = 1 << 20;
/// Operands are folded a tile at a time, so that partial results never leave the first-level cache.
pub const FOLD_TILE: usize = 8 << 10;

/// How a long broadcast is passed on.
#[derive(Clone, Copy, Debug)]
pub struct BroadcastShape {
    /// The length of the messages.
    pub piece: usize,
    /// To how many other hosts each host passes the data: 1 for a chain, or 2 for a binary tree.
    pub fan_out: usize,
}

/// The sizes of a world's messages and buffers, and the facts about its placement that algorithms are chosen by.
///
/// Only `is_crowded`, `host` and `streamed_from` may differ between ranks.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// The layout of a link's shared memory, small enough that a rank can have a link to every peer.
    layout: Layout,
    pub hosts: Hosts,
    /// Whether reductions that depend on their order follow the placement.
    pub follows_hosts: bool,
    /// The piece that suits shared memory.
    cached_piece: usize,
    /// Whether any rank names a device or requires NCCL.
    pub wants_gpu: bool,
    ranks: usize,
    /// Whether every link is expected to be shared memory, where a message costs next to nothing.
    is_local: bool,
    /// Whether some ranks can work in each other's buffers. With GPUs only a world on one host can, since a GPU goes on
    /// writing the pages that a failed rank has detached, and no other host could be told in time.
    pub shares_buffers: bool,
    /// Whether this rank's host has more ranks than processors, so that spinning keeps a peer off its core.
    pub is_crowded: bool,
    /// This rank's part of its host's processors.
    pub host: os::HostShare,
    /// The shortest output that a pair of ranks writes past the cache, since their four buffers would fill it.
    pub streamed_from: usize,
}

impl Plan {
    /// Fails, on every rank, if the ranks' settings cannot work together.
    pub fn new<'a>(roster: impl Iterator<Item = &'a Profile>, rank: usize) -> Result<Self> {
        let roster = Vec::from_iter(roster);
        check_orders_agree(&roster)?;
        let ranks = roster.len();
        let own = roster[rank];
        let neighbours = roster.iter().copied().filter(|info| info.host == own.host);
        let processors: BTreeSet<_> = neighbours.clone().flat_map(Profile::processors).collect();
        let hosts = Hosts::from_names(roster.iter().map(|info| info.host));
        let allows_shm = roster.iter().all(|info| info.allows_shm);
        let is_local = hosts.count == 1 && allows_shm;
        let wants_gpu = roster.iter().any(|info| info.wants_gpu);
        // In shared memory a piece is read just after it is written, so it and its operands should fit a core's
        // own cache. Over TCP each piece costs a trip, so the fewer the better.
        let cache = roster.iter().map(|info| info.cache).min().unwrap_or_default();
        let cached_piece = (cache / 2).clamp(64 << 10, 512 << 10);
        let wanted_piece = if is_local { cached_piece } else { ROUND_BYTES };
        // Outputs are streamed only on AMD's processors, since some others stream more slowly than they copy.
        let shared_cache = if streaming::is_amd() { os::cache_size(3) } else { None };
        Ok(Self {
            layout: Layout::within(SHARED_BYTES / (ranks - 1).max(1), wanted_piece.min(ROUND_BYTES / ranks)),
            hosts,
            follows_hosts: roster[0].follows_hosts,
            cached_piece,
            wants_gpu,
            ranks,
            is_local,
            shares_buffers: allows_shm && hosts.fullest > 1 && (is_local || !wants_gpu),
            is_crowded: neighbours.clone().count() > processors.len() || own.overdraws_quota(neighbours.clone()),
            host: os::HostShare::new(&own.allowance(), neighbours.map(Profile::allowance)),
            streamed_from: shared_cache.map_or(usize::MAX, |cache| cache / 4),
        })
    }

    /// Whether all the ranks are on one host, and may share memory.
    #[inline]
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// The longest message that every link takes.
    #[inline]
    pub fn piece(&self) -> usize {
        self.layout.piece
    }

    /// How the memory that `rank` shares with `peer` is cut up. Only a host's own ranks divide its budget.
    pub fn layout(&self, rank: usize, peer: usize) -> Layout {
        let host = self.hosts.of(rank);
        if self.hosts.count == 1 || host != self.hosts.of(peer) {
            return self.layout;
        }
        let peers_on_host = self.hosts.members(host).count() - 1;
        Layout::within(SHARED_BYTES / peers_on_host.max(1), self.cached_piece.max(self.piece()))
    }

    /// The longest message between `rank` and `peer`. Within a host it is known before the kind of their link is.
    pub fn link_piece(&self, rank: usize, peer: usize) -> usize {
        if self.hosts.of(rank) == self.hosts.of(peer) {
            self.layout(rank, peer).piece
        } else {
            TCP_PIECE.max(self.piece())
        }
    }

    /// The most data in one record of a connection that is encrypted or packed.
    pub fn record_limit(&self, lane: Lane) -> usize {
        let for_all_peers = match lane {
            Lane::Collectives => RECORD_BYTES,
            Lane::Transfers => RECORD_BYTES / 2,
        };
        for_all_peers / (self.ranks - 1).max(1)
    }

    /// Whether `call` sends messages as long as each link takes. Otherwise a rank may need a piece of scratch for every
    /// peer, to swap blocks in place.
    #[inline]
    pub fn fills_links(&self, call: Call) -> bool {
        !self.is_local && !call.is(Operation::AllToAll)
    }

    /// The most data that any algorithm copies aside.
    pub fn work_bytes(&self) -> usize {
        // A direct reduction keeps one share, and a scaled operand for each rank.
        let direct = (1 + self.ranks) * self.piece();
        let has_schedules = self.ranks > 2 && !(self.is_local && self.is_small());
        let pipeline = if has_schedules { PIPELINE_BYTES } else { 0 };
        direct.max(pipeline).max(COPIED_OPERAND_BYTES)
    }

    /// The scratch for a fold's partial results: a tile for each level of its tree. A tile holds at least
    /// one element, and an element fits a piece.
    pub fn partials_bytes(&self) -> usize {
        let levels = self.ranks.ilog2() as usize + 1;
        (levels * self.piece().next_multiple_of(ALIGNMENT)).max(levels.max(RADIX) * FOLD_TILE)
    }

    /// The length of the fewest, most even messages that carry `total` bytes in whole elements of `size`.
    /// After a short last message, the rest of its slot would be left in the wrong core's cache.
    #[inline(always)]
    pub fn even_piece(&self, total: usize, size: usize) -> usize {
        if total <= self.piece() {
            return total.max(1);
        }
        // Buffers too long for a core's cache would push full slots out of it on their way through.
        let is_long = self.ranks == 2 && self.is_local && total >= 4 * self.piece();
        let longest = if is_long { (self.piece() / 4).max(size) } else { self.piece() };
        even_cut(total, longest, size)
    }

    /// How long the messages are in which `call` sends `total` bytes to a peer that only copies them.
    #[inline]
    pub fn piece_of(&self, call: Call, total: usize) -> usize {
        // A receiver with nothing to send would sit idle while a long piece was written.
        if self.is_local && call.is(Operation::Broadcast) {
            let least = if self.ranks == 2 { 8 << 10 } else { 32 << 10 };
            return (total / 8).next_multiple_of(4096).max(least).min(self.piece());
        }
        self.even_piece(total, 1)
    }

    /// How many pieces of a direct reduction may be on their way to each peer, beyond the one that is being folded.
    #[inline]
    pub fn pieces_ahead(&self) -> usize {
        if self.is_local { 0 } else { PIECES_AHEAD / self.ranks }
    }

    /// Whether a message to every peer costs less than log n rounds.
    #[inline]
    pub fn is_small(&self) -> bool {
        let most_ranks = if self.is_local { 8 } else { 3 };
        self.ranks <= most_ranks
    }

    /// How much of `total` bytes a stripe should hold. Between hosts there must be several, for the wire to be busy
    /// while a host folds.
    pub fn stripe_len(&self, total: usize) -> usize {
        if self.hosts.count == 1 { total } else { (total / 8).max(128 << 10) }
    }

    /// How a broadcast of `len` bytes is passed on.
    pub fn broadcast(&self, len: usize) -> BroadcastShape {
        const SHORTEST_PIECE: usize = 32 << 10;
        let hosts = self.hosts.count;
        // A chain takes a step for each host to fill. With 16 pieces for each host, that is a small part of the time.
        let piece = if hosts == 1 { self.piece() } else { (len / (16 * hosts)).clamp(SHORTEST_PIECE, TCP_PIECE) };
        // A chain sends the least, and is the quickest unless filling it takes longer than a second copy would.
        let fan_out = if hosts <= 4 + len / SHORTEST_PIECE { 1 } else { 2 };
        BroadcastShape { piece, fan_out }
    }
}

/// Refuses a world in which some rank would reduce in another order than rank 0.
fn check_orders_agree(roster: &[&Profile]) -> Result<()> {
    let first = roster[0].order();
    for (rank, profile) in roster.iter().enumerate() {
        let theirs = profile.order();
        if theirs != first {
            let predicate = format_args!("has the order {theirs} (NCCL_STUB_ORDER), but rank 0 has {first}");
            return Err(Error::of_rank(ErrorKind::Mismatch, rank, predicate));
        }
    }
    Ok(())
}

/// The length of the fewest, most even messages of up to `most` bytes that carry `total` in whole elements of `size`.
#[inline(always)]
pub fn even_cut(total: usize, most: usize, size: usize) -> usize {
    if total <= most {
        return total.max(1);
    }
    let most = most - most % size;
    let messages = total.div_ceil(most);
    // Where it can, a message ends with a cache line.
    total.div_ceil(messages).next_multiple_of(64).next_multiple_of(size).min(most)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, MAX_RANKS};

    /// The plan of a world in which every rank has a host of its own, and so the most TCP connections.
    fn plan_across_hosts(ranks: usize) -> Plan {
        let profile = Profile::new(&Config::new().resolve().unwrap());
        let mut roster = vec![profile; ranks];
        for (host, profile) in roster.iter_mut().enumerate() {
            profile.host = host as u64;
        }
        Plan::new(roster.iter(), 0).unwrap()
    }

    #[test]
    fn all_kinds_of_scratch_together_keep_the_documented_bound() {
        for ranks in (2..=66).chain([255, 256, MAX_RANKS]) {
            let plan = plan_across_hosts(ranks);
            let peers = ranks - 1;
            let in_links = peers * plan.piece();
            // A connection has a buffer for each direction.
            let in_records = 2 * peers * (plan.record_limit(Lane::Collectives) + plan.record_limit(Lane::Transfers));
            // A fold touches one tile for each level of its tree, and a tile holds at least one element.
            let longest_tile = if ranks <= 16 { 64 << 10 } else { FOLD_TILE };
            let in_partials = (ranks.ilog2() as usize + 1) * longest_tile;
            let total = plan.work_bytes() + in_links + in_records + in_partials + READ_AHEAD_BYTES;
            assert!(total <= 8 << 20, "{ranks} ranks may use {total} bytes");
        }
    }
}
