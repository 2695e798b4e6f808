//! Judges a run's history by what `docs/failures.md` and `docs/membership.md` promise.
//!
//! Wrong results, the memory bound and hangs are caught as the job runs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use nccl_stub::ErrorKind;

use crate::faults::Kind;
use crate::history::{Activity, Event, Failure, History};
use crate::scenario::{Recovery, Scenario};

/// How soon a death shows, beside the time that the news spends on the network.
const DEATH_SHOWS: Duration = Duration::from_millis(250);
/// How soon after the deadline a stopped or idle rank is named.
const INQUIRY: Duration = Duration::from_secs(1);

/// What the faults so far have done.
#[derive(Default)]
struct Damage {
    /// The faults that are not harmless, each with its time.
    faults: Vec<(Duration, Kind)>,
    has_harmless_fault: bool,
    /// The ranks that may be named as lost or late, and left out.
    lost: BTreeSet<usize>,
    /// Those of them that were not seen to die, and so count against a majority.
    silent: BTreeSet<usize>,
    /// The ranks that may be named as one end of a broken connection.
    reset: BTreeSet<usize>,
    aborted: BTreeSet<usize>,
    /// The ranks that have closed or shrunk some communicator.
    withdrawn: BTreeSet<usize>,
    /// The ranks that make no more calls, and so are in no later list.
    leaving: BTreeSet<usize>,
    /// When each rank that has ended did so.
    ended_at: BTreeMap<usize, Duration>,
    /// When a host's link was down.
    outage: Option<Range<Duration>>,
    /// When a rank last finished anything.
    progressed_at: Duration,
    /// When the first call failed.
    first_failure: Option<Duration>,
    /// The list with which each rank has last recovered.
    recovered: BTreeMap<usize, Vec<usize>>,
}

pub fn check(scenario: &Scenario, history: &History) -> Result<(), String> {
    let mut damage = Damage::default();
    for (time, event) in history {
        match event {
            Event::Struck(kind) => damage.add(scenario, *time, *kind),
            Event::Failed(failure) => {
                let verdict = damage.judge(scenario, history, *time, failure);
                verdict.map_err(|why| format!("{why}: rank {} got {:?}", failure.rank, failure.error))?;
                damage.first_failure.get_or_insert(*time);
                // A rank that cannot join or recover exits, and is then missed like any other.
                if matches!(failure.activity, Activity::Join | Activity::Recovery) {
                    damage.lost.insert(failure.rank);
                }
            }
            Event::Withdrew { rank } => _ = damage.withdrawn.insert(*rank),
            Event::Leaving { rank } => {
                damage.withdrawn.insert(*rank);
                damage.leaving.insert(*rank);
            }
            Event::ExitedWithoutClosing { rank } => damage.note_death(scenario, *rank),
            Event::Ended { rank, .. } => {
                damage.lost.insert(*rank);
                damage.ended_at.insert(*rank, *time);
            }
            Event::Recovered { rank, members, .. } => {
                damage.recovered.insert(*rank, members.clone());
                damage.progressed_at = *time;
                let is_healthy = |rank: &usize| !damage.lost.contains(rank) && !damage.leaving.contains(rank);
                if let Some(rank) = (0..scenario.ranks).filter(is_healthy).find(|rank| !members.contains(rank)) {
                    return Err(format!("a healthy rank was left out: rank {rank} is not in {members:?}"));
                }
            }
            Event::Progressed { .. } | Event::Resumed { .. } | Event::Restarted { .. } => damage.progressed_at = *time,
        }
    }
    check_lists(history)
}

impl Damage {
    fn add(&mut self, scenario: &Scenario, time: Duration, kind: Kind) {
        match kind {
            Kind::Outage { length, .. } => self.outage = Some(time..time + length),
            // Behind a proxy, the peers of a stopped rank give up its connections as they would in an outage.
            Kind::Pause { length, .. } if scenario.has_proxy() => self.outage = Some(time..time + length),
            _ => {}
        }
        if kind.is_harmless() {
            self.has_harmless_fault = true;
            return;
        }
        self.faults.push((time, kind));
        let silenced: Vec<_> = match kind {
            Kind::Pause { .. } | Kind::Suspend | Kind::Outage { .. } => vec![],
            Kind::Kill { rank } => {
                self.note_death(scenario, rank);
                vec![]
            }
            Kind::Abort { rank } => {
                self.aborted.insert(rank);
                vec![]
            }
            Kind::Reset { first, second } => {
                self.reset.extend([first, second]);
                vec![]
            }
            Kind::Stop { rank } | Kind::Idle { rank } => vec![rank],
            Kind::Cut { first, second, .. } => scenario.ranks_on(first).chain(scenario.ranks_on(second)).collect(),
            Kind::Partition { .. } => (0..scenario.ranks).collect(),
            Kind::Vanish { host } => scenario.ranks_on(host).collect(),
        };
        self.lost.extend(&silenced);
        self.silent.extend(silenced);
    }

    fn note_death(&mut self, scenario: &Scenario, rank: usize) {
        self.lost.insert(rank);
        // Another host sees only a reset if the process had unread data, and only a close through a proxy.
        // A firewall or a proxy can do either by itself.
        if scenario.hosts.len() > 1 {
            self.silent.insert(rank);
        }
    }

    fn judge(&self, scenario: &Scenario, history: &History, time: Duration, failure: &Failure) -> Result<(), String> {
        let message = failure.error.to_string();
        if self.faults.is_empty() {
            return Err("a correct program failed with no fault".into());
        }
        if message.contains("deadlock") {
            return Err("a correct program was told that it deadlocked".into());
        }
        if failure.activity == Activity::StrayCall {
            return Ok(());
        }
        // One of them may have finished the program before the death, and left.
        if failure.activity == Activity::BystandersCall && failure.error.kind() != ErrorKind::RankLeft {
            return Err("a child whose members are alive could not finish its work".into());
        }
        if failure.activity == Activity::Call && self.has_left_faults_behind(scenario, failure.rank) {
            return Err("a call failed after a shrink, with no new fault".into());
        }
        if !self.explains(failure) {
            return Err("a healthy rank was blamed".into());
        }
        match failure.activity {
            Activity::Recovery if !self.silent.contains(&failure.rank) && !self.may_lack_majority(scenario) => {
                Err("a healthy rank could not recover".into())
            }
            Activity::Join => check_replacement(scenario, history, time, failure),
            Activity::Call => self.check_delay(scenario, time, failure),
            _ => Ok(()),
        }
    }

    fn may_lack_majority(&self, scenario: &Scenario) -> bool {
        // The goodbye of a rank that has ended may have been lost with a connection that was reset, or in an outage.
        let mut unseen = &self.silent | &(&self.lost & &self.reset);
        if let Some(outage) = &self.outage {
            // A connection can stay silent for as long again as the outage lasted, until the kernel's next try.
            let recovered_at = outage.end + (outage.end - outage.start);
            let goodbye_is_lost = outage.start.saturating_sub(scenario.round_trip())..recovered_at;
            unseen.extend(self.ended_at.iter().filter(|(_, at)| goodbye_is_lost.contains(at)).map(|(rank, _)| rank));
        }
        // In a large world only a rank's neighbours hear its goodbye, and they may have gone before they passed it on.
        for &rank in self.ended_at.keys() {
            if neighbours(scenario.ranks, rank).all(|neighbour| self.lost.contains(&neighbour)) {
                unseen.insert(rank);
            }
        }
        scenario.hosts.len() > 1 && unseen.len() + self.lost.len() >= scenario.ranks
    }

    /// Whether `rank` has shrunk to healthy members, and every fault came before the failure that it shrank for.
    fn has_left_faults_behind(&self, scenario: &Scenario, rank: usize) -> bool {
        let Some(members) = self.recovered.get(&rank) else { return false };
        let Some(first_failure) = self.first_failure else { return false };
        scenario.recovery == Recovery::Shrink
            && self.faults.iter().all(|&(struck, _)| struck < first_failure)
            && members.iter().all(|member| !self.lost.contains(member) && !self.leaving.contains(member))
    }

    /// Whether what the error says of a rank is true.
    fn explains(&self, failure: &Failure) -> bool {
        let Some(rank) = failure.blamed() else {
            // It speaks of a rank outside the communicator, or of a rendezvous.
            return !self.lost.is_empty() || failure.activity == Activity::Join;
        };
        match failure.error.kind() {
            ErrorKind::RankLost if failure.error.to_string().contains("connection between") => {
                self.lost.contains(&rank) || self.reset.contains(&rank)
            }
            ErrorKind::RankLost | ErrorKind::Timeout => self.lost.contains(&rank),
            ErrorKind::RankLeft => self.withdrawn.contains(&rank),
            ErrorKind::Aborted => self.aborted.contains(&rank) || self.withdrawn.contains(&rank),
            _ => false,
        }
    }

    /// The times are promised for a single fault.
    fn check_delay(&self, scenario: &Scenario, time: Duration, failure: &Failure) -> Result<(), String> {
        let [(struck, kind)] = self.faults[..] else { return Ok(()) };
        if self.has_harmless_fault {
            return Ok(());
        }
        let holds = |rank| failure.members.contains(&rank);
        let holds_host = |host| scenario.ranks_on(host).any(holds);
        let since = struck.max(failure.began);
        let due = match kind {
            Kind::Kill { rank } if holds(rank) => since + DEATH_SHOWS + 4 * scenario.round_trip(),
            Kind::Vanish { host } if holds_host(host) => since + scenario.host_timeout,
            Kind::Partition { .. } | Kind::Cut { .. } => {
                // What a rank sent just before it left may only be delayed, so its peers wait for that anew.
                let has_left = failure.error.kind() == ErrorKind::RankLeft;
                let left_at = failure.blamed().and_then(|rank| self.ended_at.get(&rank));
                let since = match left_at {
                    Some(&left_at) if has_left => since.max(left_at),
                    _ => since,
                };
                since.max(self.progressed_at) + scenario.host_timeout
            }
            // A rank that was still moving data half-way through a wait earns its waiters one more timeout.
            Kind::Stop { .. } | Kind::Idle { .. } => {
                since.max(self.progressed_at + scenario.timeout / 2) + scenario.timeout + INQUIRY
            }
            _ => return Ok(()),
        };
        if time > due { Err(format!("the fault showed {:?} later than promised", time - due)) } else { Ok(()) }
    }
}

/// The ranks to which `rank` has control connections, as `docs/membership.md` gives them.
fn neighbours(ranks: usize, rank: usize) -> impl Iterator<Item = usize> {
    (0..ranks).filter(move |&other| {
        let one_way = rank.abs_diff(other);
        let distance = one_way.min(ranks - one_way);
        distance > 0 && (ranks <= 8 || distance.is_power_of_two())
    })
}

/// A replacement waits in its join until it is admitted or its own timeout has passed.
fn check_replacement(scenario: &Scenario, history: &History, time: Duration, failure: &Failure) -> Result<(), String> {
    let is_restart = |event: &Event| matches!(*event, Event::Restarted { rank } if rank == failure.rank);
    let is_replacement = history.iter().any(|(at, event)| *at <= failure.began && is_restart(event));
    let has_job = history.iter().any(|(at, event)| *at <= failure.began && matches!(event, Event::Progressed { .. }));
    let is_early = time < failure.began + scenario.timeout;
    // With no survivor it is in a first join, which the earliest deadline ends for all.
    let has_gone = |rank| {
        history.iter().any(|(at, event)| match *event {
            Event::Restarted { rank: gone } | Event::Ended { rank: gone, .. } => gone == rank && *at <= time,
            _ => false,
        })
    };
    let has_survivor = !(0..scenario.ranks).all(has_gone);
    if scenario.recovery == Recovery::Replace && is_replacement && has_job && has_survivor && is_early {
        return Err("a replacement was failed before its timeout".into());
    }
    Ok(())
}

/// Ranks that hold each other as members hold one list, and only one list of a generation does any work.
fn check_lists(history: &History) -> Result<(), String> {
    let mut held = Vec::new();
    let mut working: Vec<&Vec<usize>> = Vec::new();
    let mut restarted = BTreeSet::new();
    for (_, event) in history {
        match event {
            Event::Recovered { rank, generation, members } if !restarted.contains(rank) => {
                held.push((rank, generation, members));
            }
            Event::Restarted { rank } => _ = restarted.insert(rank),
            Event::Resumed { members, .. } => working.push(members),
            _ => {}
        }
    }
    for &(rank, generation, members) in &held {
        let differs = |&&(other, its_generation, theirs): &&(&usize, &usize, &Vec<usize>)| {
            its_generation == generation && members.contains(other) && theirs.contains(rank) && theirs != members
        };
        if let Some((other, _, theirs)) = held.iter().find(differs) {
            return Err(format!("two lists: rank {rank} holds {members:?}, and rank {other} holds {theirs:?}"));
        }
    }
    working.dedup();
    for first in &working {
        if let Some(second) = working.iter().find(|second| first.iter().all(|rank| !second.contains(rank))) {
            // One job's lists can be disjoint only if replacements came between them.
            if restarted.is_empty() {
                return Err(format!("the job went on as two: {first:?} and {second:?}"));
            }
        }
    }
    Ok(())
}
