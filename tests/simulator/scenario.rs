//! What a seed chooses: the ranks and their hosts, the settings, the program and the faults.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use nccl_stub::simulated::{Host, Schedule};

use crate::faults::{self, Fault, Kind, Moment};
use crate::program::{self, Action, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Joining {
    /// The ranks are threads of one process.
    Threads,
    Id,
    Launcher,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    Shrink,
    /// A launcher starts each killed rank again, and the survivors call `replace` until it has come.
    Replace,
}

pub struct Scenario {
    pub schedule: Schedule,
    pub ranks: usize,
    pub joining: Joining,
    pub hosts: Vec<Host>,
    /// Each rank's host, as an index into `hosts`.
    pub placement: Vec<usize>,
    /// Whether ranks on one host use TCP too.
    pub forces_tcp: bool,
    /// The two settings, where the first may be left to its default.
    pub encrypt: Option<bool>,
    pub pack: bool,
    pub timeout: Duration,
    pub host_timeout: Duration,
    pub recovery: Recovery,
    /// Whether a rank still holds its old communicators after a recovery, and makes a stray call on one.
    pub keeps_old: bool,
    /// A rank that takes this long to make its first call after a recovery.
    pub slow_to_resume: Option<(usize, Duration)>,
    /// The members of a child that leaves out the rank that will die. They make a call on it before they recover.
    pub bystanders: Option<Vec<usize>>,
    pub program: Vec<Step>,
    pub faults: Vec<Fault>,
}

/// One of `choices`, each as likely as its weight.
pub fn weighted<T: Clone>(random: &mut Rng, choices: &[(u32, T)]) -> T {
    let mut left = random.u32(..choices.iter().map(|(weight, _)| weight).sum::<u32>());
    for (weight, choice) in choices {
        match left.checked_sub(*weight) {
            Some(rest) => left = rest,
            None => return choice.clone(),
        }
    }
    unreachable!("the draw is below the sum of the weights")
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        // Up to 8 ranks are fully connected, and the algorithms change at 3, 8 and 16.
        let sizes = weighted(random, &[(730, 2..=4), (170, 5..=8), (90, 9..=12), (9, 13..=20), (1, 21..=64)]);
        let ranks = random.usize(sizes);
        let joining = weighted(random, &[(1, Joining::Threads), (2, Joining::Id), (5, Joining::Launcher)]);
        let host_count =
            if joining == Joining::Threads || random.u8(..3) == 0 { 1 } else { random.usize(2..=ranks.min(6)) };
        let in_blocks = random.bool();
        let place = |rank| if in_blocks { rank * host_count / ranks } else { rank % host_count };
        let placement = (0..ranks).map(place).collect();
        let (timeout, host_timeout) = weighted(random, &[(7, (12, 6)), (1, (60, 30))]);
        let mut scenario = Self {
            schedule: Schedule {
                seed: random.u64(..),
                preemption: weighted(random, &[(2, 0.0), (2, 0.02), (1, 0.2)]),
                time_slice: Duration::from_micros(weighted(random, &[(1, 200), (2, 1000), (1, 3000)])),
                most_turns: 50_000_000,
            },
            ranks,
            joining,
            hosts: hosts(random, host_count, Duration::from_secs(host_timeout)),
            placement,
            forces_tcp: joining != Joining::Threads && random.u8(..6) == 0,
            // A key exchange takes longer than the rest of a connection's life, so most seeds have none.
            encrypt: weighted(random, &[(36, Some(false)), (3, None), (1, Some(true))]),
            pack: random.u8(..4) != 0,
            timeout: Duration::from_secs(timeout),
            host_timeout: Duration::from_secs(host_timeout),
            recovery: if joining == Joining::Launcher && random.u8(..4) == 0 {
                Recovery::Replace
            } else {
                Recovery::Shrink
            },
            keeps_old: random.bool(),
            slow_to_resume: (random.u8(..4) == 0).then(|| (random.usize(..ranks), Duration::from_millis(700))),
            bystanders: None,
            program: program::generate(random, ranks),
            faults: Vec::new(),
        };
        scenario.faults = faults::generate(random, &scenario);
        scenario.bystanders = if random.bool() { scenario.possible_bystanders() } else { None };
        scenario
    }

    /// A call that waits in another child would hold them up, and a second fault could strike one of them.
    fn possible_bystanders(&self) -> Option<Vec<usize>> {
        let [Fault { kind: Kind::Kill { rank: victim }, moment: Moment::Step(_), .. }] = self.faults[..] else {
            return None;
        };
        let has_children = self.program.iter().any(|step| !matches!(step.action, Action::Call(_)));
        if has_children || self.recovery != Recovery::Shrink {
            return None;
        }
        Some((0..self.ranks).filter(|&rank| rank != victim).collect())
    }

    /// The ranks on `host`.
    pub fn ranks_on(&self, host: usize) -> impl Iterator<Item = usize> {
        (0..self.ranks).filter(move |&rank| self.placement[rank] == host)
    }

    /// The longest that a packet and its answer take.
    pub fn round_trip(&self) -> Duration {
        let latency = self.hosts.iter().map(|host| host.latency).max().unwrap_or_default();
        if self.hosts.len() == 1 { Duration::ZERO } else { 5 * latency }
    }

    pub fn has_proxy(&self) -> bool {
        self.hosts.len() > 1 && self.hosts.iter().any(|host| host.has_proxy)
    }
}

fn hosts(random: &mut Rng, count: usize, host_timeout: Duration) -> Vec<Host> {
    let first = Host {
        processors: weighted(random, &[(7, 1), (1, 64)]),
        // A small cache makes many pieces of a message, and a large one leaves a link few slots.
        cache_bytes: weighted(random, &[(3, 128 << 10), (1, 512 << 10), (2, 1 << 20)]),
        latency: Duration::from_micros(weighted(random, &[(4, 25), (2, 500), (1, 10_000)])),
        socket_buffer: weighted(random, &[(1, 16 << 10), (2, 128 << 10), (2, 4 << 20)]),
        has_proxy: false,
        forgets_after: None,
    };
    let mut hosts = vec![first; count];
    let odd = &mut hosts[random.usize(..count)];
    match random.u8(..12) {
        0 => odd.has_proxy = true,
        1 => odd.forgets_after = Some(host_timeout / 3),
        _ => {}
    }
    hosts
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} ranks join by {:?} on hosts {:?}", self.ranks, self.joining, self.placement)?;
        writeln!(f, "{:?}, TCP is forced: {}", self.schedule, self.forces_tcp)?;
        writeln!(f, "encrypt {:?}, pack {}", self.encrypt, self.pack)?;
        writeln!(f, "timeout {:?}, host timeout {:?}", self.timeout, self.host_timeout)?;
        writeln!(f, "recovery by {:?}, old communicators are kept: {}", self.recovery, self.keeps_old)?;
        writeln!(f, "slow to resume: {:?}, bystanders: {:?}", self.slow_to_resume, self.bystanders)?;
        self.hosts.iter().try_for_each(|host| writeln!(f, "{host:?}"))?;
        self.program.iter().enumerate().try_for_each(|(index, step)| writeln!(f, "step {index}: {step:?}"))?;
        self.faults.iter().try_for_each(|fault| writeln!(f, "{fault:?}"))
    }
}
