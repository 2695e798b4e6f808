//! A rank's links, and what it remembers about them from one call to the next.

use std::sync::Arc;

use super::notes::{Notes, Waits};
use crate::engine::transport::{Link, PollList};
use crate::operation::World;

/// What a rank has sent, for the tests that bound it.
#[cfg(test)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SentTraffic {
    pub rounds: usize,
    pub messages: usize,
    pub bytes: usize,
}

/// A rank's links to its peers, and the state of waiting on them.
pub struct Peers {
    /// One link for each rank.
    pub(super) links: Vec<Link>,
    pub(super) notes: Notes,
    /// Whether this rank has sent or released a message since it last woke its sleeping peers.
    pub(super) owes_wakes: bool,
    /// Whether a wait starts by spinning. That is futile if the peer needs this processor.
    pub(super) spins: bool,
    /// Whether looking at some link takes a system call.
    pub(super) has_sockets: bool,
    pub(super) poll_list: PollList,
    /// The memory of the last call's list of sends, which the next call reuses so as not to allocate.
    pub(super) spare_sends: SpareList<9>,
    /// The memory of the last call's list of receives.
    pub(super) spare_receives: SpareList<10>,
    #[cfg(test)]
    pub traffic: SentTraffic,
}

impl Peers {
    pub(super) fn new(world: World, links: Vec<Link>, waits: Arc<Waits>, spins: bool) -> Self {
        Self {
            notes: Notes::new(world, waits),
            owes_wakes: false,
            spins,
            has_sockets: links.iter().any(Link::uses_socket),
            poll_list: PollList::with_capacity(2 * links.len()),
            // A note may go ahead of each send.
            spare_sends: SpareList::with_capacity(2 * links.len()),
            spare_receives: SpareList::with_capacity(links.len()),
            links,
            #[cfg(test)]
            traffic: SentTraffic::default(),
        }
    }

    /// Whether a message from `peer` arrives in memory that this rank can [trade](super::Endpoint::trade) back.
    #[inline]
    pub fn trades_with(&self, peer: usize) -> bool {
        self.links[peer].exchanges_slots()
    }
}

/// The memory of an empty list whose items take `WORDS` words, kept without their type and so without their borrows.
pub(super) struct SpareList<const WORDS: usize>(Vec<[u64; WORDS]>);

impl<const WORDS: usize> SpareList<WORDS> {
    fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity))
    }

    /// An empty list in the spare memory.
    #[inline]
    pub fn take<T>(&mut self) -> Vec<T> {
        const { assert!(usize::BITS != 64 || size_of::<T>() == size_of::<[u64; WORDS]>()) };
        emptied(std::mem::take(&mut self.0))
    }

    /// Empties `list`, and keeps its memory for the next [`take`](Self::take).
    #[inline]
    pub fn keep<T>(&mut self, list: &mut Vec<T>) {
        self.0 = emptied(std::mem::take(list));
    }
}

/// Empties `list` and changes the type of its items. Collecting reuses the allocation when the two types have one
/// layout.
#[inline]
fn emptied<A, B>(mut list: Vec<A>) -> Vec<B> {
    list.clear();
    list.into_iter().filter_map(|_| None).collect()
}
