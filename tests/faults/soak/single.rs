//! Seeded jobs with one fault at a random moment, in which every survivor must name the right rank.

use std::thread;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use nccl_stub::ErrorKind::{Aborted, Mismatch, RankLost, Timeout};
use rustix::process::Signal;

use crate::harness::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Abort,
    Mismatch,
    Kill,
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Work,
    Join,
    Shrink,
}

#[derive(Debug)]
pub struct Plan {
    seed: u64,
    medium: Medium,
    ranks: usize,
    victim: usize,
    pub fault: Fault,
    /// What the ranks have just been told to do when the delay starts.
    pub phase: Phase,
    delay: Duration,
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let medium = random.choice([MEDIA, &[Medium::Mixed]].concat()).unwrap();
        let faults = [Fault::Abort, Fault::Mismatch, Fault::Kill, Fault::Kill, Fault::Stop];
        let fault = faults[random.usize(..if medium == Medium::Threads { 2 } else { faults.len() })];
        let phases = match fault {
            Fault::Mismatch => 1,
            Fault::Abort => 2,
            Fault::Kill | Fault::Stop => 3,
        };
        let ranks = random.choice([2, 3, 4, 5, 9]).unwrap();
        let phase = random.usize(..phases);
        let delay = Duration::from_millis(5 * ranks as u64).mul_f64(random.f64().powi(2));
        let phase = [Phase::Work, Phase::Join, Phase::Shrink][phase];
        Self { seed, medium, ranks, victim: random.usize(..ranks), fault, phase, delay }
    }

    /// Returns how long the last survivor took to learn of the fault, where that is known.
    pub fn run(&self) -> Option<Duration> {
        // Only a deadline shows a rank that stops, or that goes before anyone has heard of it.
        let needs_deadline = self.fault == Fault::Stop || self.phase == Phase::Join;
        let mut job = Job::new(self.medium, self.ranks);
        let meet = job.meet();
        if self.phase == Phase::Join {
            self.arm(&mut job);
        }
        job.start_joining(&meet, self.ranks, if needs_deadline { 2 * BRIEF } else { PATIENT });
        if self.phase != Phase::Join {
            job.succeeds();
            self.arm(&mut job);
        }
        match (self.fault, self.phase) {
            (Fault::Mismatch, _) => self.disagree(&mut job),
            (_, Phase::Shrink) => job.tell(Order::Shrink),
            (_, Phase::Work) => job.tell(self.wander(u64::MAX)),
            (_, Phase::Join) => {}
        }
        let (_victim, struck) = self.strike(&mut job).unzip();
        let failures = match self.phase {
            Phase::Work => job.iter_mut().map(Rank::fails).collect(),
            Phase::Join => self.finish_joining(&mut job),
            Phase::Shrink => Vec::new(),
        };
        for failure in failures.iter() {
            self.check(failure);
        }
        match self.phase {
            Phase::Work => job.shrinks(),
            Phase::Join => {}
            Phase::Shrink => self.finish_shrinking(&mut job),
        }
        if self.phase != Phase::Join {
            job.ask(self.wander(5));
        }
        if self.medium != Medium::Threads {
            for rank in job.iter_mut() {
                rank.leaves_nothing();
            }
        }
        failures.iter().map(|failure| failure.at).max()?.duration_since(struck?).ok()
    }

    fn wander(&self, until: u64) -> Order {
        Order::Wander { seed: self.seed, until }
    }

    fn arm(&self, job: &mut Job) {
        if self.fault == Fault::Abort {
            job[self.victim].ask(Order::AbortSoon(self.delay, 1));
        }
    }

    fn disagree(&self, job: &mut Job) {
        let difference = Difference::ALL[self.seed as usize % Difference::ALL.len()];
        job.ask(self.wander(self.seed % 10));
        for (rank, each) in job.iter_mut().enumerate() {
            each.tell(Order::Differ(difference, rank == self.victim));
        }
    }

    /// Sends the signal if the fault is one, and takes the victim out of the job.
    fn strike(&self, job: &mut Job) -> Option<(Rank, SystemTime)> {
        let signal = match self.fault {
            Fault::Kill => Signal::KILL,
            Fault::Stop => Signal::STOP,
            Fault::Abort | Fault::Mismatch => return None,
        };
        thread::sleep(self.delay);
        let victim = job.remove(self.victim);
        let struck = victim.signal(signal);
        Some((victim, struck))
    }

    /// The ranks that got through the join work until they fail too.
    fn finish_joining(&self, job: &mut Job) -> Vec<Failure> {
        let start = |rank: &mut Rank| rank.reply().map(|_| rank.tell(self.wander(u64::MAX))).err();
        let early: Vec<_> = job.iter_mut().map(start).collect();
        job.iter_mut().zip(early).map(|(rank, early)| early.unwrap_or_else(|| rank.fails())).collect()
    }

    /// The victim may have made it into the new world, but then it has on all ranks.
    fn finish_shrinking(&self, job: &mut Job) {
        let seats = job.succeeds();
        let sizes: Vec<usize> = seats.iter().map(|seat| seat.split_once(" of ").unwrap().1.parse().unwrap()).collect();
        assert!(sizes == vec![job.len(); job.len()] || sizes == vec![self.ranks; job.len()], "{seats:?}");
        if sizes[0] == self.ranks {
            job.tell(self.wander(u64::MAX));
            for rank in job.iter_mut() {
                self.check(&rank.fails());
            }
            job.shrinks();
        }
    }

    #[track_caller]
    fn check(&self, failure: &Failure) {
        let is_joining = self.phase == Phase::Join;
        let is_right_kind = match self.fault {
            Fault::Abort => failure.has_kind(Aborted) || is_joining && failure.has_kind(Timeout),
            Fault::Mismatch => failure.has_kind(Mismatch),
            Fault::Kill => failure.has_kind(RankLost) || is_joining && failure.has_kind(Timeout),
            Fault::Stop => failure.has_kind(Timeout),
        };
        let is_named = match failure.rank {
            _ if self.fault == Fault::Mismatch => failure.message.contains(&format!("rank {} called", self.victim)),
            // A name is free once its join has failed, so a thread that comes after that finds nobody.
            _ if is_joining && self.medium == Medium::Threads && failure.has_kind(Timeout) => true,
            Some(rank) => rank == self.victim,
            // Until the maker of the id has joined, nobody knows which rank it is.
            None => {
                is_joining && self.victim == 0 && [" id", "rendezvous"].iter().any(|it| failure.message.contains(it))
            }
        };
        assert!(is_right_kind && is_named, "{failure:?}");
    }
}
