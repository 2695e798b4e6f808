//! The faults that a seed may choose, and when each strikes.

use std::time::Duration;

use fastrand::Rng;

use crate::scenario::{Joining, Recovery, Scenario, weighted};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The process is stopped for a while, well within the timeout. That is no failure.
    Pause {
        rank: usize,
        length: Duration,
    },
    /// So are all processes, for longer than the timeout. That is no failure either.
    Suspend,
    /// The host's link is down for up to a third of the host timeout, which is no failure.
    Outage {
        host: usize,
        length: Duration,
    },
    Kill {
        rank: usize,
    },
    /// The process is stopped for good.
    Stop {
        rank: usize,
    },
    /// The rank computes for ever, and never makes its next call.
    Idle {
        rank: usize,
    },
    Abort {
        rank: usize,
    },
    /// The TCP connections between two ranks are reset.
    Reset {
        first: usize,
        second: usize,
    },
    /// The path between two hosts drops every packet from now on, or answers each with a reset.
    Cut {
        first: usize,
        second: usize,
        rejects: bool,
    },
    /// The hosts from this one up lose all contact with those below, and go on running.
    Partition {
        host: usize,
        rejects: bool,
    },
    /// The host loses power.
    Vanish {
        host: usize,
    },
}

/// A point in a rank's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    Join,
    /// The start of this step of the program, in its first run. The closing barrier is the last step.
    Step(usize),
    /// The start of its first recovery.
    Recovery,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: Kind,
    /// It strikes once `rank` has come to `moment`, and then `delay` has passed and the threads have had `turns`.
    pub rank: usize,
    pub moment: Moment,
    pub delay: Duration,
    pub turns: u32,
}

impl Kind {
    /// Whether a job must go on as if nothing had happened.
    pub fn is_harmless(self) -> bool {
        matches!(self, Self::Pause { .. } | Self::Suspend | Self::Outage { .. })
    }
}

pub fn generate(random: &mut Rng, scenario: &Scenario) -> Vec<Fault> {
    let count = weighted(random, &[(8, 0), (7, 1), (4, 2), (1, 3)]);
    let mut faults: Vec<Fault> = Vec::new();
    while faults.len() < count {
        let Some(kind) = kind(random, scenario) else { continue };
        // Two pauses or outages could add up to a long one.
        if kind.is_harmless() && faults.iter().any(|fault| fault.kind.is_harmless()) {
            continue;
        }
        let has_harm = faults.iter().any(|fault| !fault.kind.is_harmless());
        let step = Moment::Step(random.usize(..=scenario.program.len()));
        let moment =
            weighted(random, &[(1, Moment::Join), (6, step), (if has_harm { 12 } else { 0 }, Moment::Recovery)]);
        let rank = match kind {
            Kind::Pause { rank, .. } | Kind::Kill { rank } | Kind::Stop { rank } if random.bool() => rank,
            Kind::Reset { first, .. } => first,
            _ => random.usize(..scenario.ranks),
        };
        let longest = scenario.round_trip() * 4 + scenario.schedule.time_slice * 4;
        let delay = if random.bool() { Duration::ZERO } else { longest.mul_f32(random.f32()) };
        let most_turns = 1 << random.u32(..7);
        faults.push(Fault { kind, rank, moment, delay, turns: random.u32(..most_turns) });
    }
    faults
}

/// `None` if the fault that was drawn cannot strike this job.
fn kind(random: &mut Rng, scenario: &Scenario) -> Option<Kind> {
    let Scenario { ranks, host_timeout, .. } = *scenario;
    let hosts = scenario.hosts.len();
    let rank = random.usize(..ranks);
    let other = (rank + random.usize(1..ranks)) % ranks;
    let host = scenario.placement[rank];
    let other_host = scenario.placement[other];
    let is_process = scenario.joining != Joining::Threads;
    let rejects = random.u8(..4) == 0;
    // Behind a proxy, a stop cannot be told from an outage.
    let longest_pause = if scenario.has_proxy() { host_timeout / 3 } else { scenario.timeout / 3 };
    let pause = longest_pause.mul_f32(random.f32());
    let outage = (host_timeout / 3).mul_f32(1.0 - random.f32().powi(3));
    let replaces = scenario.recovery == Recovery::Replace;
    let (kind, is_possible) = weighted(
        random,
        &[
            (4, (Kind::Pause { rank, length: pause }, is_process)),
            (1, (Kind::Suspend, true)),
            (3, (Kind::Outage { host, length: outage }, hosts > 1)),
            (if replaces { 30 } else { 8 }, (Kind::Kill { rank }, is_process)),
            (1, (Kind::Stop { rank }, is_process && !replaces)),
            (2, (Kind::Idle { rank }, !replaces)),
            (2, (Kind::Abort { rank }, true)),
            (5, (Kind::Reset { first: rank, second: other }, host != other_host || scenario.forces_tcp)),
            (3, (Kind::Cut { first: host, second: other_host, rejects }, host != other_host && !replaces)),
            (1, (Kind::Partition { host, rejects }, host > 0 && !replaces)),
            (2, (Kind::Vanish { host }, hosts > 1 && !replaces)),
        ],
    );
    is_possible.then_some(kind)
}
