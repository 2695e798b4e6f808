//! Carries the control messages of ranks that are threads of one process, and connects their communicators.
//!
//! There are no sockets and no background thread. The thread that makes a change delivers it to every other rank itself.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::channel::Channel;
use super::shared_family::{FamilyState, SharedFamily};
use super::signals::NewFailures;
use super::state::Control;
use crate::engine::transport::LinkRequests;
use crate::os::{self, lock};
use crate::protocol::{CommunicatorId, ControlMessage, Family, Lineage, UnsentMessages};

/// What the ranks of one join have in common, if they are threads.
#[derive(Default)]
pub struct ThreadHub {
    /// Holding this lock makes one rank's message reach all before the next is sent, so all hear of the same first
    /// failure. It is taken before any rank's own lock.
    ranks: Mutex<RankDirectory>,
}

/// The ranks by their numbers in the join.
type RankDirectory = BTreeMap<usize, Weak<SharedFamily>>;

impl ThreadHub {
    pub(super) fn register(&self, original: usize, rank: &Arc<SharedFamily>) {
        lock(&self.ranks).insert(original, Arc::downgrade(rank));
    }

    /// Makes a change in the family of `speaker`, and delivers what follows from it.
    pub(super) fn update<T>(&self, speaker: &SharedFamily, change: impl FnOnce(&mut Family) -> T) -> T {
        self.with_lock(|hub| {
            let output = speaker.change(hub.failures, |state| change(&mut state.family));
            hub.deliver(speaker);
            output
        })
    }

    /// Connects the new communicator of `control` to each peer that has opened it already. `link` makes a pair's links,
    /// given the peer and where to hand over the peer's ends.
    pub fn connect(&self, control: &Control, link: impl Fn(usize, &LinkRequests)) {
        self.with_lock(|hub| {
            for peer in control.world.peers() {
                hub.connect(control, peer, |requests| link(peer, requests));
            }
            hub.deliver(&control.shared_family);
        });
    }

    /// Runs `work` under the hub's lock, and then tells the watchers of the communicators that have failed in it.
    fn with_lock<T>(&self, work: impl FnOnce(&mut LockedHub<'_>) -> T) -> T {
        let mut failures = NewFailures::default();
        let ranks = lock(&self.ranks);
        let output = work(&mut LockedHub { ranks: &ranks, failures: &mut failures, speakers: Vec::new() });
        drop(ranks);
        failures.tell_watchers();
        output
    }
}

/// The hub, for as long as one thread holds its lock.
struct LockedHub<'a> {
    ranks: &'a RankDirectory,
    failures: &'a mut NewFailures,
    /// The ranks that have something to say in answer to what they have heard.
    speakers: Vec<Arc<SharedFamily>>,
}

/// What a rank has to say in one of its communicators.
struct Announcement {
    id: CommunicatorId,
    /// The rank's number in that communicator.
    from: usize,
    lineage: Lineage,
    messages: Vec<ControlMessage>,
}

impl LockedHub<'_> {
    /// Connects the communicator of `control` to `peer`, if the peer has opened it and the two are not connected yet.
    fn connect(&mut self, control: &Control, peer: usize, link: impl FnOnce(&LinkRequests)) {
        let id = control.id;
        let Some(theirs) = self.ranks.get(&control.original_rank(peer)).and_then(Weak::upgrade) else { return };
        let greeting = theirs.change(self.failures, |state| accept(state, id, control.world.rank, link));
        let Some(greeting) = greeting else { return };
        control.shared_family.change(self.failures, |state| {
            state.family.replica_mut(id).note_connected(peer);
            hear(state, id, peer, &greeting);
        });
    }

    /// Delivers what `first` has to say, and then what the other ranks have to say to that.
    fn deliver(&mut self, first: &SharedFamily) {
        self.speak(first);
        while let Some(speaker) = self.speakers.pop() {
            self.speak(&speaker);
        }
    }

    /// Delivers each message of `speaker` to the members of its communicator, and the census to all the ranks.
    fn speak(&mut self, speaker: &SharedFamily) {
        let ranks = self.ranks;
        while let Some(Announcement { id, from, lineage, messages }) = speaker.locally(take_announcement) {
            for hearer in lineage.members().iter().filter_map(|member| ranks.get(member)) {
                self.tell(speaker, hearer, |state| hear(state, id, from, &messages));
            }
        }
        let census = speaker.locally(Family::take_unsent_census);
        if census.is_empty() {
            return;
        }
        for hearer in ranks.values() {
            self.tell(speaker, hearer, |state| {
                for message in &census {
                    state.family.hear_census(os::now(), message.clone());
                }
            });
        }
    }

    /// Runs `hear` on the state of `hearer`, unless that rank has gone or is the `speaker` itself.
    fn tell(&mut self, speaker: &SharedFamily, hearer: &Weak<SharedFamily>, hear: impl FnOnce(&mut FamilyState)) {
        let Some(hearer) = hearer.upgrade() else { return };
        if std::ptr::eq(&*hearer, speaker) {
            return;
        }
        let has_begun_to_speak = hearer.change(self.failures, |state| {
            let was_speaking = state.family.has_unsent();
            hear(state);
            state.family.has_unsent() && !was_speaking
        });
        if has_begun_to_speak {
            self.speakers.push(hearer);
        }
    }
}

/// Connects the rank whose `state` this is to rank `caller` of the communicator `id`, and returns what the caller must
/// be told. Returns `None` if the rank has not opened that communicator, or the two are connected already.
fn accept(
    state: &mut FamilyState,
    id: CommunicatorId,
    caller: usize,
    link: impl FnOnce(&LinkRequests),
) -> Option<Vec<ControlMessage>> {
    let Channel::Threads(requests) = state.channel(id)? else { return None };
    // This rank may have connected to the caller first, after both had opened the communicator.
    if state.family.replica(id).is_connected_to(caller) {
        return None;
    }
    link(requests);
    state.family.replica_mut(id).note_connected(caller);
    Some(state.family.replica(id).final_messages())
}

fn take_announcement(family: &mut Family) -> Option<Announcement> {
    let UnsentMessages { id, messages } = family.take_unsent()?;
    let replica = family.replica(id);
    Some(Announcement { id, from: replica.rank(), lineage: replica.lineage().clone(), messages })
}

/// Records what rank `from` says in the communicator `id`, if the rank whose `state` this is has that open.
fn hear(state: &mut FamilyState, id: CommunicatorId, from: usize, messages: &[ControlMessage]) {
    if state.channel(id).is_none() {
        return;
    }
    for message in messages {
        state.family.hear(os::now(), id, from, message.clone());
    }
}
