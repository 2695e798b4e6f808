//! Plays the launcher and the outside world: starts the ranks, injects the faults, and ends the run.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nccl_stub::simulated::{self, Path, Process};
use nccl_stub::{Communicator, Config, Transport, UniqueId};

use crate::faults::{Fault, Kind, Moment};
use crate::history::{Event, History};
use crate::rank::Rank;
use crate::scenario::{Joining, Recovery, Scenario};

/// No job may take more than this many timeouts.
const MOST_TIMEOUTS: u32 = 25;

const QUIET: (&str, &str) = ("NCCL_STUB_WARNINGS", "0");

/// The launcher's view of one rank.
#[derive(Default)]
pub struct Slot {
    pub process: Option<Process>,
    /// Whether it has ended, or never will.
    pub is_settled: bool,
    pub must_idle: bool,
    /// The whole job's communicator, for another thread to abort.
    pub comm: std::rc::Weak<Communicator>,
    /// The threads that have been started to do so.
    pub aborters: Vec<simulated::JoinHandle<()>>,
}

pub struct Job {
    pub scenario: Scenario,
    pub history: RefCell<History>,
    pub slots: RefCell<Vec<Slot>>,
    pub id: OnceCell<UniqueId>,
    /// Interrupts whatever still runs once the history is complete.
    is_over: Arc<AtomicBool>,
    faults_to_come: RefCell<Vec<Fault>>,
    /// The process that injects faults.
    outside: OnceCell<Process>,
    /// How many faults and restarts are under way.
    busy: Cell<usize>,
    /// The launcher is suspended with the job.
    is_suspended: Cell<bool>,
    tells_all: bool,
}

/// The kernel's number for one of the scenario's hosts. Its first host is the outside world's.
fn machine(host: usize) -> usize {
    host + 1
}

impl Job {
    pub fn new(scenario: Scenario, tells_all: bool) -> Rc<Self> {
        Rc::new(Self {
            history: RefCell::default(),
            slots: RefCell::new((0..scenario.ranks).map(|_| Slot::default()).collect()),
            id: OnceCell::new(),
            is_over: Arc::default(),
            faults_to_come: RefCell::new(scenario.faults.clone()),
            outside: OnceCell::new(),
            busy: Cell::new(0),
            is_suspended: Cell::new(false),
            tells_all,
            scenario,
        })
    }

    pub fn conduct(self: Rc<Self>) {
        let scenario = &self.scenario;
        self.outside.get_or_init(|| simulated::current_process().unwrap());
        for &host in &scenario.hosts {
            simulated::add_host(host);
        }
        let shared = (scenario.joining == Joining::Threads).then(|| simulated::add_process(machine(0), &[QUIET]));
        for rank in 0..scenario.ranks {
            self.start(rank, shared.unwrap_or_else(|| self.new_process(rank)));
        }
        while self.busy.get() > 0 || self.slots.borrow().iter().any(|slot| !slot.is_settled) {
            assert!(simulated::now() < MOST_TIMEOUTS * scenario.timeout, "the job hangs");
            simulated::sleep(Duration::from_millis(20).max(simulated::now() / 8));
        }
        self.is_over.store(true, Ordering::Relaxed);
        simulated::revive_all();
    }

    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    pub fn config(&self) -> Config {
        let is_over = self.is_over.clone();
        let transport = if self.scenario.forces_tcp { Transport::Tcp } else { Transport::Auto };
        let mut config = Config::new().timeout(self.scenario.timeout).host_timeout(self.scenario.host_timeout);
        config = config.pack(self.scenario.pack);
        if let Some(encrypt) = self.scenario.encrypt {
            config = config.encrypt(encrypt);
        }
        config.transport(transport).token("the simulator's token").interrupt(move || is_over.load(Ordering::Relaxed))
    }

    pub fn record(&self, event: Event) {
        if self.is_over() {
            return;
        }
        if self.tells_all {
            println!("{:>12.6} {event:?}", simulated::now().as_secs_f64());
        }
        self.history.borrow_mut().push((simulated::now(), event));
    }

    fn new_process(&self, rank: usize) -> Process {
        let own = rank.to_string();
        let ranks = self.scenario.ranks.to_string();
        let rendezvous = format!("10.0.0.{}:29400", machine(self.scenario.placement[0]) + 1);
        let launched =
            [QUIET, ("NCCL_STUB_RANK", &*own), ("NCCL_STUB_RANKS", &ranks), ("NCCL_STUB_RENDEZVOUS", &rendezvous)];
        let variables = if self.scenario.joining == Joining::Launcher { &launched[..] } else { &[QUIET] };
        simulated::add_process(machine(self.scenario.placement[rank]), variables)
    }

    fn start(self: &Rc<Self>, rank: usize, process: Process) {
        self.slots.borrow_mut()[rank] = Slot { process: Some(process), ..Slot::default() };
        let job = self.clone();
        process.spawn(move || Rank::new(job, rank, process).live());
    }

    /// Sets off the faults that wait for `rank` to come to `moment`.
    pub fn reach(self: &Rc<Self>, rank: usize, moment: Moment) {
        let is_due = |fault: &mut Fault| fault.rank == rank && fault.moment == moment;
        for fault in self.faults_to_come.borrow_mut().extract_if(.., is_due) {
            self.in_background(move |job| {
                simulated::sleep(fault.delay);
                simulated::skip_turns(fault.turns);
                job.strike(fault.kind);
            });
        }
    }

    fn in_background(self: &Rc<Self>, work: impl FnOnce(&Rc<Self>) + 'static) {
        if self.is_over() {
            return;
        }
        let job = self.clone();
        self.busy.set(self.busy.get() + 1);
        self.outside.get().unwrap().spawn(move || {
            work(&job);
            job.busy.set(job.busy.get() - 1);
        });
    }

    fn process(&self, rank: usize) -> Process {
        self.slots.borrow()[rank].process.unwrap()
    }

    fn is_settled(&self, rank: usize) -> bool {
        self.slots.borrow()[rank].is_settled
    }

    pub fn settle(&self, rank: usize) {
        self.slots.borrow_mut()[rank].is_settled = true;
    }

    fn strike(self: &Rc<Self>, kind: Kind) {
        let hosts = 0..self.scenario.hosts.len();
        let broken = |rejects| if rejects { Path::Rejecting } else { Path::Down };
        self.record(Event::Struck(kind));
        match kind {
            Kind::Pause { rank, length } => self.pause(&[rank], length),
            Kind::Suspend => {
                self.is_suspended.set(true);
                self.pause(&Vec::from_iter(0..self.scenario.ranks), 2 * self.scenario.timeout);
                self.is_suspended.set(false);
            }
            Kind::Outage { host, length } => {
                hosts.clone().for_each(|other| simulated::set_link(machine(host), machine(other), false));
                simulated::sleep(length);
                hosts.for_each(|other| simulated::set_link(machine(host), machine(other), true));
            }
            Kind::Kill { rank } if self.is_settled(rank) => {}
            Kind::Kill { rank } => {
                self.settle(rank);
                self.process(rank).kill();
                self.restart(rank);
            }
            Kind::Stop { rank } => {
                self.settle(rank);
                self.process(rank).stop();
            }
            Kind::Idle { rank } => self.slots.borrow_mut()[rank].must_idle = true,
            Kind::Abort { rank } => {
                let comm = self.slots.borrow()[rank].comm.clone();
                let thread = self.process(rank).spawn(move || {
                    if let Some(comm) = comm.upgrade() {
                        comm.abort("it was told to");
                    }
                });
                self.slots.borrow_mut()[rank].aborters.push(thread);
            }
            Kind::Reset { first, second } => {
                _ = simulated::reset_connections(self.process(first), self.process(second))
            }
            Kind::Cut { first, second, rejects } => {
                simulated::set_path(machine(first), machine(second), broken(rejects))
            }
            Kind::Partition { host, rejects } => {
                for above in host..hosts.end {
                    (0..host).for_each(|below| simulated::set_path(machine(below), machine(above), broken(rejects)));
                }
            }
            Kind::Vanish { host } => {
                hosts.for_each(|other| simulated::set_path(machine(host), machine(other), Path::Down));
                let ranks = Vec::from_iter(self.scenario.ranks_on(host));
                // All stop at one moment, so that none sees another go.
                ranks.iter().for_each(|&rank| self.process(rank).stop());
                ranks.iter().for_each(|&rank| self.settle(rank));
            }
        }
    }

    fn pause(&self, ranks: &[usize], length: Duration) {
        let paused: Vec<_> = ranks.iter().map(|&rank| (rank, self.process(rank))).collect();
        for (_, process) in &paused {
            process.stop();
        }
        simulated::sleep(length);
        for (rank, process) in paused {
            if !self.is_stopped_for_good(rank) {
                process.resume();
            }
        }
    }

    fn is_stopped_for_good(&self, rank: usize) -> bool {
        self.history.borrow().iter().any(|(_, event)| match *event {
            Event::Struck(Kind::Stop { rank: stopped }) => stopped == rank,
            Event::Struck(Kind::Vanish { host }) => self.scenario.placement[rank] == host,
            _ => false,
        })
    }

    /// How long the survivors wait for replacements in one call of `replace`.
    pub fn replacement_wait(&self) -> Duration {
        self.scenario.timeout / 4
    }

    /// A replacement comes at once, or only after the survivors' first wait has ended.
    fn restart(self: &Rc<Self>, rank: usize) {
        if self.scenario.recovery != Recovery::Replace {
            return;
        }
        let is_late = (self.scenario.schedule.seed >> (rank % 64)) & 1 == 1;
        simulated::sleep(if is_late { self.replacement_wait().mul_f32(1.4) } else { Duration::from_millis(10) });
        while self.is_suspended.get() {
            simulated::sleep(Duration::from_millis(100));
        }
        self.record(Event::Restarted { rank });
        self.start(rank, self.new_process(rank));
    }
}
