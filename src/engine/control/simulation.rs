//! Runs the real [`Knowledge`] and its membership rules over a pretend network, under seeded schedules of deaths,
//! resets, cuts and timeouts. `SIMULATION_SEEDS` sets how many of each kind.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;

use super::knowledge::Knowledge;
use super::membership::Stage;
use super::message::{ControlMessage, Departure, PathFault};
use super::overlay;
use super::rank_set::RankSet;
use crate::Error;
use crate::operation::World;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Faults {
    /// Ranks die, and connections are reset.
    Deaths,
    /// Also, a few pairs are cut apart, while the network stays in one piece.
    Cuts,
    /// Also, the network splits and heals, and any timeout may come at any moment.
    Anything,
}

enum Packet {
    Messages(Vec<ControlMessage>),
    /// The sender's process has ended.
    End,
    /// The sender has closed its communicator.
    Close,
}

struct Rank {
    knowledge: Knowledge,
    has_called: bool,
    is_dead: bool,
    /// What `shrink` returned: the list, or `None` for an error.
    outcome: Option<Option<RankSet>>,
    has_left: bool,
    /// The peers that it has found it cannot reach.
    unreachable: RankSet,
}

struct Simulation {
    random: Rng,
    faults: Faults,
    ranks: Vec<Rank>,
    /// What is on its way along each direction of each control connection.
    connections: BTreeMap<(usize, usize), VecDeque<Packet>>,
    cuts: BTreeSet<(usize, usize)>,
    /// The ranks at an end of any cut so far.
    ever_cut: RankSet,
}

impl Simulation {
    fn new(seed: u64, faults: Faults) -> Self {
        let mut random = Rng::with_seed(seed);
        let ranks = random.choice([2, 3, 4, 5, 5, 6, 8, 9, 12]).unwrap();
        let rank = |rank| Rank {
            knowledge: Knowledge::new(World { rank, ranks }, true),
            has_called: false,
            is_dead: false,
            outcome: None,
            has_left: false,
            unreachable: RankSet::default(),
        };
        let pairs =
            (0..ranks).flat_map(|rank| overlay::neighbours(World { rank, ranks }).iter().map(move |to| (rank, to)));
        let connections = pairs.map(|pair| (pair, VecDeque::new())).collect();
        let (cuts, ever_cut) = Default::default();
        Self { random, faults, ranks: (0..ranks).map(rank).collect(), connections, cuts, ever_cut }
    }

    fn run(&mut self) {
        let (ranks, mut faults_left) = (self.ranks.len(), self.random.usize(1..=4));
        // Faults come at the start, in the middle, and just as the first ranks decide.
        let odds = self.random.choice([3, 10, 30].map(|odds| odds * ranks)).unwrap();
        for _ in 0..self.random.usize(..60 * ranks) {
            let (rank, is_deciding) =
                (self.random.usize(..ranks), self.ranks.iter().any(|rank| rank.outcome.is_some()));
            if faults_left > 0 && self.random.usize(..if is_deciding { 4 } else { odds }) == 0 {
                faults_left -= 1;
                self.strike(rank);
            }
            self.advance(rank, 0.6);
        }
        for _ in 0..1000 {
            let is_busy = (0..ranks).fold(false, |is_busy, rank| self.advance(rank, 1.0) | is_busy);
            if !is_busy && !(0..ranks).any(|rank| self.give_up_on_unreachable(rank)) {
                return;
            }
        }
        panic!("the protocol does not come to rest");
    }

    fn strike(&mut self, rank: usize) {
        let (ranks, kinds) = (self.ranks.len(), [2, 3, 7][self.faults as usize]);
        let other = (rank + self.random.usize(1..ranks)) % ranks;
        match self.random.usize(..kinds) {
            0 => self.kill(rank),
            1 => self.reset(rank, other),
            // With four deaths and cuts at most, every two ranks then still have a path.
            2 if self.faults == Faults::Anything || (6..=8).contains(&ranks) => self.cut(rank, other),
            2 => self.kill(rank),
            3 => {
                let (near, far): (Vec<_>, Vec<_>) = (0..ranks).partition(|_| self.random.bool());
                near.iter().for_each(|&near| far.iter().for_each(|&far| self.cut(near, far)));
            }
            4 => self.cuts.clear(),
            5 => _ = self.give_up_on_unreachable(rank),
            _ => self.ranks[rank].knowledge.membership.exclude(RankSet::of(other)),
        }
    }

    /// Each neighbour gets only some of what the rank last sent.
    fn kill(&mut self, rank: usize) {
        self.ranks[rank].is_dead = true;
        for (_, packets) in self.connections.iter_mut().filter(|((from, _), _)| *from == rank) {
            packets.truncate(self.random.usize(..=packets.len()));
            packets.push_back(Packet::End);
        }
    }

    fn disconnect(&mut self, first: usize, second: usize) -> bool {
        self.connections.remove(&(first, second)).is_some() | self.connections.remove(&(second, first)).is_some()
    }

    fn reset(&mut self, first: usize, second: usize) {
        if self.disconnect(first, second) {
            self.dial(first, second);
            self.dial(second, first);
        }
    }

    fn cut(&mut self, first: usize, second: usize) {
        self.cuts.extend([(first, second), (second, first)]);
        self.ever_cut |= RankSet::from_iter([first, second]);
        self.reset(first, second);
    }

    fn is_running(&self, rank: usize) -> bool {
        !self.ranks[rank].is_dead && !self.ranks[rank].has_left
    }

    /// Says whether anything came of it.
    fn dial(&mut self, from: usize, to: usize) -> bool {
        if !self.is_running(from)
            || self.ranks[from].unreachable.contains(to)
            || self.connections.contains_key(&(to, from))
        {
            return false;
        }
        if self.ranks[to].is_dead || self.cuts.contains(&(from, to)) {
            self.report_unreachable(from, to);
            return true;
        }
        for (from, to) in [(from, to), (to, from)] {
            let sender = &self.ranks[from];
            let packets = [Packet::Messages(sender.knowledge.everything())].into_iter();
            self.connections.insert((from, to), packets.chain(sender.has_left.then_some(Packet::Close)).collect());
        }
        true
    }

    fn report_unreachable(&mut self, by: usize, to: usize) {
        let (path, error) = (PathFault { by, to, is_lasting: true }, (&Error::argument("unreachable")).into());
        self.ranks[by].unreachable |= RankSet::of(to);
        self.ranks[by].knowledge.publish(ControlMessage::PathFault { path, error });
    }

    /// The timer that runs when a peer does not speak up.
    fn give_up_on_unreachable(&mut self, rank: usize) -> bool {
        let (is_running, Rank { knowledge, unreachable, .. }) = (self.is_running(rank), &mut self.ranks[rank]);
        let before = knowledge.membership.excluded();
        knowledge.membership.exclude(if is_running { *unreachable } else { before });
        knowledge.membership.excluded() != before
    }

    /// Does each thing that `rank` can do with this `chance`, and says whether it did any.
    fn advance(&mut self, rank: usize, chance: f64) -> bool {
        if !self.is_running(rank) {
            return false;
        }
        let mut is_busy = false;
        for from in 0..self.ranks.len() {
            while self.random.f64() < chance && self.receive(from, rank) {
                is_busy = true;
            }
        }
        let Rank { knowledge, unreachable, .. } = &self.ranks[rank];
        let (world, candidates) =
            (World { rank, ranks: self.ranks.len() }, knowledge.membership.members() - *unreachable);
        for successor in overlay::successors(world, candidates).take(2) {
            is_busy |= self.random.f64() < chance && self.dial(rank, successor);
        }
        is_busy |= self.random.f64() < chance && self.shrink(rank);
        is_busy | (self.random.f64() < chance && self.send(rank))
    }

    fn receive(&mut self, from: usize, to: usize) -> bool {
        let Some(packet) = self.connections.get_mut(&(from, to)).and_then(VecDeque::pop_front) else { return false };
        let knowledge = &mut self.ranks[to].knowledge;
        match packet {
            Packet::Messages(messages) => messages.into_iter().for_each(|message| knowledge.hear(from, message)),
            Packet::End => {
                let (departure, ranks) = (Departure::Died { entered: 0 }, RankSet::of(from));
                knowledge.publish(ControlMessage::Departed { departure, ranks });
                self.disconnect(from, to);
            }
            Packet::Close => _ = self.disconnect(from, to),
        }
        true
    }

    fn send(&mut self, rank: usize) -> bool {
        let messages = self.ranks[rank].knowledge.take_unsent();
        for (_, packets) in self.connections.range_mut((rank, 0)..(rank + 1, 0)).filter(|_| !messages.is_empty()) {
            packets.push_back(Packet::Messages(messages.clone()));
        }
        !messages.is_empty()
    }

    /// The next step of the thread that calls `shrink`, and then drops the old communicator.
    fn shrink(&mut self, rank: usize) -> bool {
        let everyone = RankSet::below(self.ranks.len());
        let own = &mut self.ranks[rank];
        match own.knowledge.membership.stage() {
            _ if !own.has_called => {
                own.has_called = true;
                own.knowledge.membership.call();
            }
            _ if own.outcome.is_some() => {
                own.has_left = true;
                let (departure, ranks) = (Departure::Left { completed: 0 }, RankSet::of(rank));
                own.knowledge.publish(ControlMessage::Departed { departure, ranks });
                self.send(rank);
                let outgoing = self.connections.range_mut((rank, 0)..(rank + 1, 0));
                outgoing.for_each(|(_, packets)| packets.push_back(Packet::Close));
            }
            Stage::Gathering { .. } | Stage::Voting => return false,
            Stage::Connecting { excluded } => return self.connect(rank, excluded),
            Stage::Decided { excluded } => own.outcome = Some(Some(everyone - excluded)),
            Stage::Excluded => own.outcome = Some(None),
        }
        true
    }

    /// Votes if the rank can reach its neighbours in the new communicator, and otherwise reports those that it cannot.
    fn connect(&mut self, rank: usize, excluded: RankSet) -> bool {
        let members: Vec<_> = (RankSet::below(self.ranks.len()) - excluded).iter().collect();
        let world = World { rank: members.binary_search(&rank).unwrap(), ranks: members.len() };
        let peers = overlay::neighbours(world).iter().map(|peer| members[peer]);
        let blocked: RankSet = peers.filter(|&peer| self.cuts.contains(&(rank, peer))).collect();
        let unreported = blocked - self.ranks[rank].unreachable;
        unreported.iter().for_each(|peer| self.report_unreachable(rank, peer));
        !unreported.is_empty() || blocked.is_empty() && self.ranks[rank].knowledge.membership.vote(excluded)
    }

    /// Returns how many ranks went on with a list that holds a rank which is not with them.
    fn check(&self) -> usize {
        let list = |rank: usize| self.ranks[rank].outcome.flatten();
        let everyone = 0..self.ranks.len();
        let alive: RankSet = everyone.clone().filter(|&rank| !self.ranks[rank].is_dead).collect();
        for (rank, own) in everyone.clone().filter_map(|rank| Some((rank, list(rank)?))) {
            assert!(own.contains(rank));
            for theirs in own.iter().filter_map(list).filter(|theirs| theirs.contains(rank)) {
                assert_eq!(own, theirs, "two ranks count each other as members, and hold different lists");
            }
        }
        // Only a list that all its members hold can finish a collective, so two majorities never both work.
        let working: BTreeSet<_> =
            everyone.filter_map(list).filter(|own| own.iter().all(|each| list(each) == Some(*own))).collect();
        assert!(working.iter().filter(|list| 2 * list.iter().count() > self.ranks.len()).count() <= 1);

        // A rank that others have excluded unbeknown to it is left to its timeout, which is not simulated.
        if self.faults != Faults::Anything {
            assert!(alive.iter().all(|rank| self.ranks[rank].outcome.is_some()), "a rank hangs");
            let going_on: RankSet = alive.iter().filter(|&rank| list(rank).is_some()).collect();
            assert!(going_on.includes(&(alive - self.ever_cut)), "a healthy rank was left out");
            let lists: BTreeSet<_> = going_on.iter().filter_map(list).collect();
            assert!(lists.len() <= 1, "the survivors parted ways: {lists:?}");
            let lowest_cut = self.ever_cut.first().filter(|&rank| alive.contains(rank));
            assert!(lowest_cut.is_none_or(|rank| going_on.contains(rank)), "both ends of a cut were left out");
        }
        alive.iter().filter_map(list).filter(|own| !working.contains(own)).count()
    }
}

fn simulate(faults: Faults) {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(1000, |count| count.parse().unwrap());
    let mut late_faults = 0;
    for seed in 0..seeds {
        let run = || {
            let mut simulation = Simulation::new(seed, faults);
            simulation.run();
            simulation.check()
        };
        late_faults += std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("{faults:?} with seed {seed}")).min(1);
    }
    assert!(late_faults as u64 > seeds / 50, "only {late_faults} schedules had a fault just as ranks decided");
}

#[test]
fn survivors_of_deaths_and_resets_all_go_on_with_one_list() {
    simulate(Faults::Deaths);
}

#[test]
fn a_cut_costs_at_most_one_of_its_ends() {
    simulate(Faults::Cuts);
}

#[test]
fn ranks_that_count_each_other_as_members_hold_one_list_whatever_happens() {
    simulate(Faults::Anything);
}
