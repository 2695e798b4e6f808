//! Makes a communicator from some of another's ranks.

use super::bootstrap::{self, Connected, Network, Origin, Secret};
use super::control::{ControlMessage, Knowledge, RankSet, SubgroupCalls};
use super::rank::Engine;
use super::wire;
use crate::config::Settings;
use crate::operation::{Call, Operation, World};
use crate::os::{Stopwatch, lock};
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// The listed ranks call this with the same list, and get a communicator in its order. If it is not
    /// `strict`, this communicator may have failed already, as when the caller knows whom to leave out.
    pub fn regroup(&self, members: &[usize], strict: bool) -> Result<Self> {
        let world = self.world();
        members.iter().try_for_each(|&member| world.check("member", member))?;
        if let Some(twice) = (0..members.len()).find(|&index| members[..index].contains(&members[index])) {
            return Err(Error::argument(format_args!("rank {} is listed twice", members[twice])));
        }
        if !members.contains(&world.rank) {
            return Err(Error::argument(format_args!(
                "rank {} is not listed: only the listed ranks make this call",
                world.rank
            )));
        }
        if strict || self.is_inherited() {
            self.check()?;
        }
        let number = *lock(&self.subgroup_calls).entry(members.to_vec()).and_modify(|calls| *calls += 1).or_insert(1);
        let name = self.name.derive(&wire::encode(&("subgroup", members, number)));
        self.make_child(members, strict, |watch| self.await_members(members, number, watch).map(|()| name))
    }

    /// Like [`regroup`](Self::regroup), for ranks that have just agreed on `members` in a collective.
    pub(super) fn regroup_as_agreed(&self, members: &[usize], key: u64) -> Result<Self> {
        self.make_child(members, true, |_| Ok(self.name.derive(&wire::encode(&("split", members, key)))))
    }

    fn make_child(
        &self,
        members: &[usize],
        strict: bool,
        agree_on_name: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<Secret>,
    ) -> Result<Self> {
        let listed: RankSet = members.iter().copied().collect();
        let trouble = |knowledge: &Knowledge| {
            let gone = (listed - knowledge.present() - RankSet::of(self.world().rank)).iter();
            let departures = gone.filter_map(|member| knowledge.departure(member));
            let departure = || departures.min_by_key(|error| error.kind() != ErrorKind::RankLost);
            strict.then(|| self.control.failure()).flatten().or_else(departure)
        };
        let watch = || trouble(&self.control.knowledge()).map_or(Ok(()), Err);
        // The child's errors count in its own ranks, and a member that gives up looks lost to it. This communicator
        // usually knows better.
        let explain = |error: Error| {
            let patience = self.control.patience() * u32::from(error.kind() != ErrorKind::Timeout);
            let is_own = error.rank().is_none_or(|rank| members.get(rank) == Some(&self.world().rank));
            let known = self.control.await_knowledge(patience, |known| is_own || trouble(known).is_some());
            trouble(&known).unwrap_or_else(|| renumbered(error, members))
        };
        // The least number of survivors speaks of the whole job.
        let mut settings = self.settings().clone();
        settings.min_survivors = Some(1);
        let attempt = || {
            let name = agree_on_name(&watch)?;
            let connected = match self.start_child(name, members, &settings) {
                Ok(Some(network)) => network.connect(settings.timeout, &mut &watch),
                Ok(None) => self.meet_as_child(name, members, &settings, &mut &watch),
                Err(error) => Err(error),
            };
            let child = connected.map(|connected| self.start_as_child(connected, members, None)).map_err(explain)?;
            child.agree(Call::bare(Operation::Join)).map_err(explain).map(|()| child)
        };
        // Members may be waiting for us, and have only this communicator to hear from.
        self.fail_on_panic(attempt).map_err(|error| {
            let error = self.control.second_opinion(error, members);
            match self.control.fail_in(error.clone(), Some(&"making a sub-communicator")) {
                first if strict => first,
                _ => error,
            }
        })
    }

    /// Waits until all `members` have listed themselves for the time with this `number`.
    fn await_members(&self, members: &[usize], number: u64, watch: &dyn Fn() -> Result<()>) -> Result<()> {
        let (control, rank, mut waited) = (&self.control, self.world().rank, Stopwatch::start());
        let calls = SubgroupCalls { number, callers: RankSet::of(rank) };
        control.publish(ControlMessage::Subgroup { members: members.to_vec(), calls });
        let listed: RankSet = members.iter().copied().collect();
        let absent = |knowledge: &Knowledge| {
            let calls = knowledge.subgroups()[members];
            (listed - calls.callers).first().filter(|_| calls.number == number)
        };
        // A member that waits for this rank in a call with another list will never make this one.
        let differs = |knowledge: &Knowledge| {
            let mut others = knowledge
                .subgroups()
                .iter()
                .filter(|(list, calls)| list.contains(&rank) && !calls.callers.contains(rank));
            let (peer, theirs) = others.find_map(|(list, calls)| {
                let waiting = calls.callers - knowledge.subgroups()[members].callers;
                Some((waiting.iter().find(|&caller| listed.contains(caller))?, list))
            })?;
            let call = |members: &[usize]| format!("subgroup({members:?})");
            Some(Error::mismatch((rank, call(members)), (peer, call(theirs))))
        };
        loop {
            let knowledge =
                control.await_knowledge(Settings::INTERRUPT_PERIOD, |knowledge| absent(knowledge).is_none());
            let Some(absent) = absent(&knowledge) else { return Ok(()) };
            differs(&knowledge).map_or(Ok(()), Err)?;
            drop(knowledge);
            watch().and_then(|()| control.check_interrupt())?;
            if waited.read() >= self.settings().timeout {
                let predicate =
                    format_args!("has not made the matching call (timed out after {:?})", self.settings().timeout);
                return Err(Error::of_rank(ErrorKind::Timeout, absent, predicate));
            }
        }
    }

    fn world_among(&self, members: &[usize]) -> Result<World> {
        World::new(
            members.iter().position(|&member| member == self.world().rank).unwrap_or(members.len()),
            members.len(),
        )
    }

    /// Starts to connect `members`, unless they are threads.
    pub(super) fn start_child(&self, name: Secret, members: &[usize], settings: &Settings) -> Result<Option<Network>> {
        let world = self.world_among(members)?;
        self.network.as_ref().map(|network| network.child(name, world, members, settings)).transpose()
    }

    pub(super) fn meet_as_child(
        &self,
        name: Secret,
        members: &[usize],
        settings: &Settings,
        watch: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Connected> {
        bootstrap::meet(&hex::encode(name.prefix::<16>()), self.world_among(members)?, settings, watch)
    }

    pub(super) fn start_as_child(&self, connected: Connected, members: &[usize], origin: Option<Origin>) -> Self {
        self.control.add_child(&connected.control, members);
        Self::start(Connected { origin, ..connected })
    }
}

/// Makes an error of a new communicator of `members` name the rank as its parent counts.
pub(super) fn renumbered(error: Error, members: &[usize]) -> Error {
    match error.rank().and_then(|new| Some((new, *members.get(new)?))) {
        Some((new, old)) if new != old => error
            .context(format_args!("rank {old} could not become number {new} of the new communicator, which says"))
            .blaming(old),
        _ => error,
    }
}
