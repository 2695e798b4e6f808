//! Makes a communicator from some of another's ranks.

use super::Engine;
use super::bootstrap::{self, Listeners, PeerInfo};
use super::control::{Knowledge, Note, Offer};
use super::wire;
use crate::config::Settings;
use crate::operation::World;
use crate::operation::{Call, Operation};
use crate::os::Stopwatch;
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
        let mut watch = || {
            let knowledge = self.control.knowledge();
            let failure = strict.then(|| self.control.failure()).flatten();
            failure.or_else(|| members.iter().find_map(|&member| knowledge.departure(member))).map_or(Ok(()), Err)
        };
        let mut attempt = || {
            let (card, listeners) = PeerInfo::new(self.site.as_ref(), self.settings())?;
            let cards = self.swap_cards(members, card, &mut watch)?;
            self.connect_members(members, &cards, listeners, &mut watch)
        };
        // Members may be waiting for us, and have only this communicator to hear from.
        let child = attempt().map_err(|error| {
            let error = self.control.second_opinion(error, members);
            match self.control.fail_in(error.clone(), Some(&"making a sub-communicator")) {
                first if strict => first,
                _ => error,
            }
        })?;
        // A member that gave up connecting looks lost to the child, but has told this communicator why.
        child
            .agree(Call::bare(Operation::Join))
            .map_err(|error| self.control.failure().filter(|_| strict).unwrap_or(error))?;
        Ok(child)
    }

    fn swap_cards(
        &self,
        members: &[usize],
        card: PeerInfo,
        watch: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<PeerInfo>> {
        let (control, rank, mut waited) = (&self.control, self.world().rank, Stopwatch::start());
        let own = Offer { members: members.to_vec(), card };
        control.tell(members.iter().copied(), &Note::Offer(own.clone()));
        let absent = |knowledge: &Knowledge| {
            members.iter().copied().find(|&peer| peer != rank && knowledge.peers[peer].offers.is_empty())
        };
        let differs = |knowledge: &Knowledge| {
            let offers = members.iter().filter_map(|&peer| Some((peer, knowledge.peers[peer].offers.front()?)));
            let call = |members: &[usize]| format!("subgroup({members:?})");
            let (peer, theirs) = { offers }.find(|(_, offer)| offer.members != members)?;
            Some(Error::mismatch((rank, call(members)), (peer, call(&theirs.members))))
        };
        loop {
            let mut knowledge =
                control.await_knowledge(Settings::INTERRUPT_PERIOD, |knowledge| absent(knowledge).is_none());
            differs(&knowledge).map_or(Ok(()), Err)?;
            let Some(absent) = absent(&knowledge) else {
                let take = |&peer: &usize| {
                    knowledge.peers[peer].offers.pop_front().map_or(own.card.clone(), |offer| offer.card)
                };
                return Ok(members.iter().map(take).collect());
            };
            drop(knowledge);
            watch().and_then(|()| control.check_interrupt())?;
            if waited.read() >= self.settings().timeout {
                let predicate =
                    format_args!("has not made the matching call (timed out after {:?})", self.settings().timeout);
                return Err(Error::of_rank(ErrorKind::Timeout, absent, predicate));
            }
        }
    }

    /// Connects `members`, whose cards these are. The others may still be connecting when this returns.
    pub(super) fn connect_members(
        &self,
        members: &[usize],
        cards: &[PeerInfo],
        listeners: Listeners,
        watch: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Self> {
        let rank = members.iter().position(|&member| member == self.world().rank).unwrap_or(members.len());
        let (world, settings) = (World::new(rank, members.len())?, self.settings());
        let secret = self.secret.derive(&wire::encode(&cards));
        let connected = match self.site.clone() {
            Some(site) => bootstrap::connect(
                &Default::default(),
                bootstrap::Invitation { world, cards, listeners, secret, site },
                settings,
                watch,
            ),
            None => bootstrap::meet(&hex::encode(secret.prefix::<16>()), world, settings, watch),
        };
        // What `watch` finds lasts, and speaks of this communicator's ranks. Other errors speak of the new one's.
        connected.and_then(Self::start).map_err(|error| {
            match (watch(), error.rank().and_then(|rank| members.get(rank))) {
                (Err(cause), _) => cause,
                (Ok(()), Some(&old)) => {
                    error.context(format_args!("rank {old} could not take its new place")).blaming(old)
                }
                _ => error,
            }
        })
    }
}
