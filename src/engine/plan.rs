//! Sizes and algorithm choices. Every rank works them out from the same roster, and so agrees.

use std::collections::BTreeSet;

use super::bootstrap::PeerInfo;
use super::transport::Layout;
use crate::memory::{ALIGNMENT, streaming};
use crate::operation::{Call, Operation};
use crate::os;

/// All the shared memory that one rank maps.
const SHARED_BYTES: usize = 8 << 20;
/// The most that one round moves, over all peers. Each kind of private scratch is at most this big.
const ROUND_BYTES: usize = 2 << 20;
/// The most that the tree algorithm takes, since it works on a private copy.
const TREE_BYTES: usize = 1 << 20;
/// Operands are folded a block at a time, so that partial results never leave the first-level cache.
pub const FOLD_BLOCK: usize = 8 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub layout: Layout,
    /// Whether any rank names a device or requires NCCL.
    pub wants_gpu: bool,
    ranks: usize,
    /// Whether every link is expected to be shared memory, where a message costs next to nothing.
    is_local: bool,
    /// Whether this rank's host has more ranks than processors, so that spinning keeps a peer off its core.
    /// Only this and the next may differ between ranks.
    pub is_crowded: bool,
    /// The shortest output that a pair of ranks writes past the cache, since their four buffers would fill it.
    pub streamed_from: usize,
}

/// How a reduction to all ranks, or to one, is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Everyone sends everything to everyone: one round, the most bytes.
    Flat,
    /// Partners exchange up a tree: log n rounds and messages.
    Tree,
    /// Each rank reduces a share and hands it out: the fewest bytes.
    Shares,
}

impl Plan {
    pub fn new(cards: &[PeerInfo], rank: usize) -> Self {
        let ranks = cards.len();
        let neighbours = || cards.iter().filter(|card| card.host == cards[rank].host);
        let processors: BTreeSet<_> = neighbours().flat_map(PeerInfo::processors).collect();
        let is_local = neighbours().count() == ranks && cards.iter().all(|card| card.allows_shm);
        // In shared memory a piece is read just after it is written, so it and its operands should fit a core's
        // own cache. Over TCP each piece costs a trip, so the fewer the better.
        let cache = cards.iter().map(|card| card.cache).min().unwrap_or_default();
        let wanted = if is_local { (cache / 2).clamp(64 << 10, 512 << 10) } else { ROUND_BYTES };
        // Some other processors stream more slowly than they copy.
        let shared_cache = if streaming::is_amd() { os::cache_size(3) } else { None };
        Self {
            layout: Layout::within(SHARED_BYTES / (ranks - 1).max(1), wanted.min(ROUND_BYTES / ranks)),
            wants_gpu: cards.iter().any(|card| card.wants_gpu),
            ranks,
            is_local,
            is_crowded: neighbours().count() > processors.len(),
            streamed_from: shared_cache.map_or(usize::MAX, |cache| cache / 4),
        }
    }

    /// Whether all the ranks are on one host, and may share memory.
    #[inline]
    pub fn is_local(&self) -> bool {
        self.is_local
    }

    /// The longest message.
    #[inline]
    pub fn piece(&self) -> usize {
        self.layout.piece
    }

    /// The most of its data that a rank copies aside: a whole buffer for the tree, or one share.
    pub fn work_bytes(&self) -> usize {
        self.tree_bytes().max(self.piece())
    }

    /// A block for each level of a fold. A block holds at least one element, and an element fits a piece.
    pub fn partials_bytes(&self) -> usize {
        (self.ranks.ilog2() as usize + 1) * FOLD_BLOCK.max(self.piece()).next_multiple_of(ALIGNMENT)
    }

    #[inline]
    fn tree_bytes(&self) -> usize {
        (self.ranks * (8 << 10)).min(TREE_BYTES)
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
        let most = if is_long { (self.piece() / 4).max(size) } else { self.piece() };
        let most = most - most % size;
        total.div_ceil(total.div_ceil(most)).next_multiple_of(64).next_multiple_of(size).min(most)
    }

    /// How long the messages are in which `call` sends `total` bytes to a peer that only copies them.
    #[inline]
    pub fn piece_of(&self, call: Call, total: usize) -> usize {
        // A receiver with nothing to send would sit idle while a long piece was written.
        if self.is_local && [Operation::Broadcast, Operation::Send].into_iter().any(|one_way| call.is(one_way)) {
            return (total / 8).next_multiple_of(4096).max(32 << 10).min(self.piece());
        }
        self.even_piece(total, 1)
    }

    /// Whether a message to every peer costs less than log n rounds.
    #[inline]
    pub fn is_small(&self) -> bool {
        self.ranks <= if self.is_local { 8 } else { 3 }
    }

    #[inline]
    pub fn method(&self, bytes: usize) -> Method {
        if self.ranks <= 2 || self.is_small() && bytes <= (32 << 10) / (self.ranks - 1) {
            Method::Flat
        } else if !self.is_small() && bytes <= self.tree_bytes() {
            Method::Tree
        } else {
            Method::Shares
        }
    }
}
