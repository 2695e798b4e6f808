//! Seeded jobs that recover from several faults in a row.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;

use crate::harness::*;
use crate::root::Switch;

/// A job that trains, recovers and trains on, through one to three faults in quick succession.
#[derive(Debug)]
pub struct Plan {
    seed: u64,
    medium: Medium,
    ranks: usize,
    uses_grid: bool,
    replaces: bool,
    pub faults: Vec<PlannedFault>,
}

#[derive(Clone, Copy, Debug)]
pub struct PlannedFault {
    /// How long after the previous fault this one comes.
    delay: Duration,
    pub kind: Fault,
    victim: usize,
    /// The rank at the far end, for a fault that strikes a path.
    other: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Stop,
    Reset,
    Cut,
    /// A kill, after which a replacement is started.
    Restart,
    /// A kill, after which the first replacement is killed too, and a second is started.
    RestartTwice,
}

impl Plan {
    pub fn new(seed: u64, may_cut: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut medium = random.choice([PROCESSES, &[Medium::Mixed]].concat()).unwrap();
        let mut ranks = random.choice([4, 5, 6, 9, 12]).unwrap();
        let uses_grid = random.bool();
        let style = random.usize(..5);
        let kinds = match style {
            0 => vec![Fault::Restart, Fault::Restart, Fault::RestartTwice, Fault::Reset],
            1 => vec![Fault::Kill],
            2 if may_cut => vec![Fault::Cut, Fault::Cut, Fault::Kill, Fault::Reset],
            // A rank that waits in a child for a stopped one comes too late for a shrink that another fault began.
            3 if !uses_grid => vec![Fault::Stop, Fault::Kill, Fault::Reset],
            _ => vec![Fault::Kill, Fault::Kill, Fault::Reset],
        };
        if kinds.contains(&Fault::Cut) {
            // Enough ranks that three faults leave the network in one piece.
            medium = Medium::Tcp;
            ranks = random.usize(5..=6);
        }
        let mut victims: Vec<_> = (0..ranks).collect();
        random.shuffle(&mut victims);
        let fault = |index| {
            let delay = Duration::from_millis(10 * ranks as u64).mul_f64(random.f64().powi(2));
            let kind = kinds[random.usize(..kinds.len())];
            // There are at most three faults, so the far ends, which are taken from the fourth rank on, are no victims.
            PlannedFault { delay, kind, victim: victims[index], other: victims[3 + index % (ranks - 3)] }
        };
        let count = 1 + seed as usize / 2 % 3;
        Self { seed, medium, ranks, uses_grid, replaces: style < 2, faults: (0..count).map(fault).collect() }
    }

    fn has(&self, kind: Fault) -> bool {
        self.faults.iter().any(|fault| fault.kind == kind)
    }

    pub fn run(&self) {
        let name = unique_name();
        let network = if self.has(Fault::Cut) { Some(Switch::new(self.ranks)) } else { None };
        let timeout = if self.has(Fault::Stop) { 2 * BRIEF } else { PATIENT };
        // Between hosts, a stop or a reset proves no death, so the survivors of so many faults may be no majority.
        let may_lose_half = 2 * self.faults.len() >= self.ranks;
        let settings = if may_lose_half { &[("NCCL_STUB_MIN_SURVIVORS", "1")][..] } else { &[] };
        let launch = |rank: usize| match &network {
            Some(network) => network[rank].rank(&[("NCCL_STUB_HOST_TIMEOUT", "4")]),
            None => Rank::launched(self.medium, &name, rank, self.ranks, settings),
        };
        let mut job = Job::of((0..self.ranks).map(launch));
        let meet = if network.is_some() { job.meet() } else { Meet::Launcher };
        job.start_joining(&meet, self.ranks, timeout);
        job.succeeds();
        // Where no rank is started again, the survivors wait in vain for a moment.
        let is_restarted = self.replaces && !self.has(Fault::Kill);
        let train = Order::Act(Act::StartTraining(Training {
            seed: self.seed,
            uses_grid: self.uses_grid,
            uses_shared_buffer: self.seed % 8 == 1,
            replaces: self.replaces.then_some(if is_restarted { BRIEF } else { Duration::from_millis(100) }),
            least_ranks: if is_restarted { self.ranks } else { 0 },
            timeout,
        }));
        job.ask(train.clone());

        let mut gone = Vec::new();
        let mut cuts = Vec::new();
        for &PlannedFault { delay, kind: fault, victim, other } in &self.faults {
            thread::sleep(delay);
            let mut restart = || {
                job[victim].signal(Signal::KILL);
                job[victim] = launch(victim);
                job[victim].ask(train.clone());
                thread::sleep(delay / 2);
            };
            match fault {
                Fault::Restart => restart(),
                Fault::RestartTwice => {
                    restart();
                    restart();
                }
                Fault::Kill | Fault::Stop => {
                    job[victim].signal(if fault == Fault::Kill { Signal::KILL } else { Signal::STOP });
                    gone.push(victim);
                }
                Fault::Reset => {
                    let [first, second] = job.get_disjoint_mut([victim, other]).unwrap();
                    first.reset_connections_to(second);
                }
                Fault::Cut => {
                    network.as_ref().unwrap().cut(victim, other);
                    cuts.push([victim, other]);
                }
            }
        }

        let running: Vec<_> = (0..self.ranks).filter(|rank| !gone.contains(rank)).collect();
        for &rank in running.iter() {
            job[rank].tell(Order::Act(Act::FinishTraining));
        }
        let outcomes: Vec<_> = running.iter().map(|&rank| (rank, job[rank].reply())).collect();
        let members: Vec<_> = outcomes.iter().filter(|(_, outcome)| outcome.is_ok()).map(|&(rank, _)| rank).collect();
        for (rank, outcome) in &outcomes {
            match outcome {
                Ok(list) => assert_eq!(*list, format!("{members:?}"), "{outcomes:?}"),
                Err(_) => assert!(cuts.iter().any(|ends| ends.iter().max() == Some(rank)), "{outcomes:?}"),
            }
        }
        for &rank in running.iter() {
            job[rank].leaves_nothing();
        }
    }
}
