//! The life of one rank: it joins, runs the program, and after a failure recovers and runs it again.

use std::rc::Rc;
use std::time::Duration;

use nccl_stub::simulated::{self, Process};
use nccl_stub::{Communicator, Op, Result, UniqueId};

use crate::faults::Moment;
use crate::history::{Activity, Event, Failure};
use crate::job::Job;
use crate::program::{Action, Step};
use crate::scenario::{Joining, Recovery};
use crate::{calls, memory};

/// What `docs/configuration.md` allows one communicator, of shared memory and of scratch.
const MEMORY_BOUND: usize = 8 << 20;
/// A job that needs more recoveries than this for its few faults is going round in circles.
const MOST_RECOVERIES: usize = 16;
/// How often the survivors call `replace` for one loss before they go on alone.
const REPLACE_TRIES: usize = 3;

/// A communicator, and its members' numbers in the first join.
struct Group {
    comm: Rc<Communicator>,
    members: Vec<usize>,
}

/// An error that has been recorded.
struct Recorded;

pub struct Rank {
    job: Rc<Job>,
    rank: usize,
    process: Process,
    /// Counts the recoveries. A replacement learns it from the survivors.
    generation: usize,
    /// The whole job's communicator, and then the children in the order of their making.
    groups: Vec<Option<Group>>,
    old_groups: Vec<Group>,
}

impl Rank {
    pub fn new(job: Rc<Job>, rank: usize, process: Process) -> Self {
        Self { job, rank, process, generation: 0, groups: Vec::new(), old_groups: Vec::new() }
    }

    pub fn live(mut self) {
        let has_finished = self.join().and_then(|()| self.work()).is_ok();
        self.job.record(Event::Leaving { rank: self.rank });
        // A program may exit with its communicators open.
        let is_process = self.job.scenario.joining != Joining::Threads;
        let exits_at_once = is_process && has_finished && self.job.scenario.schedule.seed.is_multiple_of(5);
        if !exits_at_once {
            self.groups.clear();
            self.old_groups.clear();
            // One of them may hold the communicator still.
            let aborters = std::mem::take(&mut self.job.slots.borrow_mut()[self.rank].aborters);
            aborters.into_iter().for_each(|thread| thread.join().unwrap());
        }
        if self.job.is_over() {
            return;
        }
        if is_process && has_finished && !exits_at_once && self.job.scenario.joining != Joining::Id {
            assert_eq!(self.process.open_sockets(), 0, "rank {} has left sockets open", self.rank);
            assert_eq!(self.process.mapped_bytes(), 0, "rank {} has left memory mapped", self.rank);
        }
        if exits_at_once {
            self.job.record(Event::ExitedWithoutClosing { rank: self.rank });
        }
        self.job.record(Event::Ended { rank: self.rank, has_finished });
        self.job.settle(self.rank);
        if is_process {
            self.process.kill();
        }
    }

    /// Runs `call`, and records its error.
    fn attempt<T>(
        &self,
        activity: Activity,
        members: &[usize],
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T, Recorded> {
        let began = simulated::now();
        call().map_err(|error| {
            let members = members.to_vec();
            self.job.record(Event::Failed(Failure { rank: self.rank, activity, began, members, error }));
            Recorded
        })
    }

    fn whole(&self) -> &Group {
        self.groups[0].as_ref().unwrap()
    }

    fn adopt(&mut self, comm: Communicator) {
        let members = comm.original_ranks().to_vec();
        let comm = Rc::new(comm);
        self.job.slots.borrow_mut()[self.rank].comm = Rc::downgrade(&comm);
        let old = std::mem::replace(&mut self.groups, vec![Some(Group { comm, members })]);
        self.job.record(Event::Withdrew { rank: self.rank });
        self.old_groups.clear();
        // The ranks differ in what they keep, so that one may call a communicator that another has closed.
        if self.job.scenario.keeps_old && self.rank.is_multiple_of(2) {
            self.old_groups.extend(old.into_iter().flatten());
        }
    }

    fn join(&mut self) -> Result<(), Recorded> {
        let job = self.job.clone();
        let ranks = job.scenario.ranks;
        if job.scenario.joining == Joining::Id && self.rank == 0 {
            job.id.set(UniqueId::with_config(&job.config()).unwrap()).unwrap();
        }
        while job.scenario.joining == Joining::Id && job.id.get().is_none() {
            simulated::sleep(Duration::from_millis(1));
        }
        job.reach(self.rank, Moment::Join);
        let name = job.scenario.schedule.seed.to_string();
        let comm = self.attempt(Activity::Join, &Vec::from_iter(0..ranks), || match job.scenario.joining {
            Joining::Threads => Communicator::join_named(&name, self.rank, ranks, job.config()),
            Joining::Id => Communicator::join(job.id.get().unwrap(), self.rank, ranks, job.config()),
            Joining::Launcher => Communicator::from_env(job.config()),
        })?;
        self.adopt(comm);
        Ok(())
    }

    fn work(&mut self) -> Result<(), Recorded> {
        let mut needs_resuming = self.whole().comm.is_replacement();
        let mut tries = 0;
        let mut bystanders = self.form_bystanders()?;
        for _ in 0..MOST_RECOVERIES {
            let resumed = if needs_resuming { self.resume() } else { Ok(()) };
            let is_short = self.whole().members.len() < self.job.scenario.ranks;
            let tries_again = is_short && self.job.scenario.recovery == Recovery::Replace && tries < REPLACE_TRIES;
            tries = if resumed.is_ok() { tries + 1 } else { 1 };
            if resumed.is_ok() && !tries_again {
                if self.run_program().is_ok() {
                    return Ok(());
                }
                tries = 1;
            }
            if self.job.is_over() {
                return Err(Recorded);
            }
            if let Some(Group { comm, members }) = bystanders.take() {
                _ = self.attempt(Activity::BystandersCall, &members, || comm.all_reduce_value(1u32, Op::Sum));
            }
            self.recover()?;
            needs_resuming = true;
        }
        panic!("rank {} has recovered {MOST_RECOVERIES} times", self.rank)
    }

    /// All have formed the child before any can begin the program, in which the fault strikes.
    fn form_bystanders(&self) -> Result<Option<Group>, Recorded> {
        let Some(bystanders) = &self.job.scenario.bystanders else { return Ok(None) };
        let Group { comm, members } = self.whole();
        let subgroup = || bystanders.contains(&self.rank).then(|| comm.subgroup(bystanders)).transpose();
        let child = self.attempt(Activity::Call, members, subgroup)?;
        // If this fails, so does the program's first call.
        _ = self.attempt(Activity::Call, members, || comm.barrier());
        Ok(child.map(|comm| Group { comm: Rc::new(comm), members: bystanders.clone() }))
    }

    fn recover(&mut self) -> Result<(), Recorded> {
        self.idle_if_told()?;
        self.job.reach(self.rank, Moment::Recovery);
        self.job.record(Event::Withdrew { rank: self.rank });
        let Group { comm, members } = self.whole();
        let new = self.attempt(Activity::Recovery, members, || match self.job.scenario.recovery {
            Recovery::Shrink => comm.shrink(),
            Recovery::Replace => comm.replace(self.job.replacement_wait(), None),
        })?;
        self.generation += 1;
        let members = new.original_ranks().to_vec();
        self.job.record(Event::Recovered { rank: self.rank, generation: self.generation, members });
        self.adopt(new);
        Ok(())
    }

    /// The first call after a recovery.
    fn resume(&mut self) -> Result<(), Recorded> {
        if let Some((slow, by)) = self.job.scenario.slow_to_resume
            && slow == self.rank
        {
            simulated::sleep(by);
        }
        let Group { comm, members } = self.whole();
        let generation = self.attempt(Activity::Call, members, || comm.all_reduce_value(self.generation, Op::Max))?;
        self.job.record(Event::Resumed { rank: self.rank, generation, members: members.clone() });
        self.generation = generation;
        if let Some(Group { comm, members }) = self.old_groups.first() {
            simulated::sleep(Duration::from_millis(5));
            let outcome = self.attempt(Activity::StrayCall, members, || comm.barrier());
            assert!(outcome.is_err(), "a call succeeded on a communicator that has shrunk");
        }
        Ok(())
    }

    fn idle_if_told(&self) -> Result<(), Recorded> {
        if !self.job.slots.borrow()[self.rank].must_idle {
            return Ok(());
        }
        self.job.settle(self.rank);
        while !self.job.is_over() {
            simulated::sleep(Duration::from_secs(1));
        }
        Err(Recorded)
    }

    fn run_program(&mut self) -> Result<(), Recorded> {
        let job = self.job.clone();
        for (index, step) in job.scenario.program.iter().enumerate() {
            job.reach(self.rank, Moment::Step(index));
            if let Some((late, by)) = step.late
                && late == self.rank
            {
                simulated::sleep(by);
            }
            self.idle_if_told()?;
            self.take(step)?;
            job.record(Event::Progressed { rank: self.rank });
            self.check_memory();
        }
        job.reach(self.rank, Moment::Step(job.scenario.program.len()));
        // Ranks that end together leave no doubt about who should have finished.
        let Group { comm, members } = self.whole();
        self.attempt(Activity::Call, members, || comm.barrier())
    }

    fn take(&mut self, step: &Step) -> Result<(), Recorded> {
        let Some(Group { comm, members }) = &self.groups[step.communicator] else {
            if matches!(step.action, Action::Split { .. } | Action::Subgroup { .. }) {
                self.groups.push(None);
            }
            return Ok(());
        };
        let child = match step.action {
            Action::Call(ref call) => return self.attempt(Activity::Call, members, || calls::make(comm, call)),
            Action::Drop => {
                self.job.record(Event::Withdrew { rank: self.rank });
                self.groups[step.communicator] = None;
                return Ok(());
            }
            Action::Split { divisor, by_remainder } => {
                let color = if by_remainder { comm.rank() % divisor } else { comm.rank() / divisor };
                self.attempt(Activity::Call, members, || comm.split(Some(color as u32), 0))?
            }
            Action::Subgroup { members: bits } => {
                let listed: Vec<_> = (0..comm.ranks()).rev().filter(|rank| bits >> rank & 1 == 1).collect();
                let subgroup = || listed.contains(&comm.rank()).then(|| comm.subgroup(&listed)).transpose();
                self.attempt(Activity::Call, members, subgroup)?
            }
        };
        self.groups.push(child.map(|comm| Group { members: comm.original_ranks().to_vec(), comm: Rc::new(comm) }));
        Ok(())
    }

    /// A process is allowed the bound for each communicator that it holds. Those that it has just dropped may take a
    /// moment to go, so only the program's first run is held to it.
    fn check_memory(&self) {
        if self.generation > 0 || self.job.is_over() {
            return;
        }
        let ranks_here = if self.job.scenario.joining == Joining::Threads { self.job.scenario.ranks } else { 1 };
        let held = self.groups.len() + usize::from(self.job.scenario.bystanders.is_some());
        let communicators = if ranks_here == 1 { held } else { 4 * ranks_here };
        let bound = MEMORY_BOUND * communicators;
        let mapped = self.process.mapped_bytes();
        assert!(mapped <= bound, "rank {} maps {mapped} bytes of shared memory", self.rank);
        // Threads keep their links on the heap.
        let bound = if ranks_here == 1 { bound } else { 2 * bound };
        let allocated = memory::allocated_by(self.process);
        assert!(allocated <= bound, "rank {} has allocated {allocated} bytes", self.rank);
    }
}
