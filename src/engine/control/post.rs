//! Carries the control messages of ranks that are threads of one process, and connects their communicators.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::relatives::{Channel, Failed, Relatives, State};
use super::state::Control;
use crate::engine::transport::LinkRequests;
use crate::os::{self, lock};
use crate::protocol::{CommunicatorId, ControlMessage, Family, UnsentMessages};

/// The ranks of one join, by their numbers in it. Holding the lock makes one rank's message reach all before the next
/// is sent, so all hear of the same first failure. It is taken before any rank's own lock.
#[derive(Default)]
pub struct PostOffice(Mutex<Directory>);

type Directory = BTreeMap<usize, Weak<Relatives>>;

impl PostOffice {
    pub(super) fn register(&self, rank: usize, relatives: &Arc<Relatives>) {
        lock(&self.0).insert(rank, Arc::downgrade(relatives));
    }

    pub(super) fn update<T>(&self, speaker: &Relatives, change: impl FnOnce(&mut Family) -> T) -> T {
        self.in_turn(|directory, failed| {
            let output = speaker.change(failed, |state| change(&mut state.family));
            deliver(directory, speaker, failed);
            output
        })
    }

    /// Connects the new communicator of `control` to each peer that has opened it already. `link` makes a pair's links,
    /// given the peer and where to hand over its ends.
    pub fn connect(&self, control: &Control, link: impl Fn(usize, &LinkRequests)) {
        let Control { id, world, relatives: own, .. } = control;
        self.in_turn(|directory, failed| {
            for peer in world.peers() {
                let Some(theirs) = directory.get(&control.original_rank(peer)).and_then(Weak::upgrade) else {
                    continue;
                };
                let greet = |state: &mut State| {
                    let Channel::Threads(links) = &state.handles.get(id)?.channel else { return None };
                    // The peer may have come here first, after both had opened it.
                    if state.family.replica(*id).is_connected_to(world.rank) {
                        return None;
                    }
                    link(peer, links);
                    state.family.replica_mut(*id).note_connected(world.rank);
                    Some(state.family.replica(*id).last_words())
                };
                let Some(news) = theirs.change(failed, greet) else { continue };
                own.change(failed, |state| {
                    state.family.replica_mut(*id).note_connected(peer);
                    hear(state, *id, peer, news);
                });
            }
            deliver(directory, own, failed);
        });
    }

    fn in_turn<T>(&self, work: impl FnOnce(&Directory, &mut Failed) -> T) -> T {
        let mut failed = Failed::new();
        let output = work(&lock(&self.0), &mut failed);
        failed.iter().for_each(|signals| signals.tell_watchers());
        output
    }
}

fn hear(state: &mut State, id: CommunicatorId, from: usize, messages: Vec<ControlMessage>) {
    if state.handles.contains_key(&id) {
        messages.into_iter().for_each(|message| state.family.hear(os::now(), id, from, message));
    }
}

/// Delivers what `first` has to say, and then what the others have to say to that.
fn deliver(directory: &Directory, first: &Relatives, failed: &mut Failed) {
    let mut speakers = Vec::new();
    speak(directory, first, failed, &mut speakers);
    while let Some(speaker) = speakers.pop() {
        speak(directory, &speaker, failed, &mut speakers);
    }
}

/// Adds each hearer that now has something to say to `speakers`.
fn speak(directory: &Directory, speaker: &Relatives, failed: &mut Failed, speakers: &mut Vec<Arc<Relatives>>) {
    let mut tell = |hearer: &Weak<Relatives>, tell: &dyn Fn(&mut State)| {
        let Some(hearer) = hearer.upgrade().filter(|hearer| !std::ptr::eq(&**hearer, speaker)) else { return };
        let has_begun_to_speak = hearer.change(failed, |state| {
            let was_speaking = state.family.has_unsent();
            tell(state);
            state.family.has_unsent() && !was_speaking
        });
        if has_begun_to_speak {
            speakers.push(hearer);
        }
    };
    let take = |family: &mut Family| {
        let UnsentMessages { id, messages } = family.take_unsent()?;
        let replica = family.replica(id);
        Some((id, replica.rank(), replica.lineage().clone(), messages))
    };
    while let Some((id, from, lineage, messages)) = speaker.locally(take) {
        for hearer in lineage.members().iter().filter_map(|member| directory.get(member)) {
            tell(hearer, &|state| hear(state, id, from, messages.clone()));
        }
    }
    let census = speaker.locally(Family::take_unsent_census);
    if !census.is_empty() {
        let hear_all = |state: &mut State| census.iter().for_each(|it| state.family.hear_census(os::now(), it.clone()));
        directory.values().for_each(|hearer| tell(hearer, &hear_all));
    }
}
