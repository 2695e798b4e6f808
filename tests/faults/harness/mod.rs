//! Jobs whose ranks do as a test tells them, whether they are processes or threads.

mod habits;
mod orders;
mod puppet;
mod recovery;
mod work;

use std::net::TcpListener;
use std::ops::{Deref, DerefMut};
use std::process::Command;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use nccl_stub::ErrorKind;
pub use orders::{Difference, Failure, Habit, Meet, Order, Reply};
pub use recovery::{Act, Training};
use rustix::process::{Pid, Resource, Rlimit, Signal};

use crate::common::placement::on_host;
use crate::common::process::{self, Child, DEADLINE};

/// A timeout that no test reaches, so that a failure which shows sooner was not found by waiting.
pub const PATIENT: Duration = Duration::from_secs(600);
/// A timeout for tests that wait it out, which a healthy rank meets even on a loaded machine.
pub const BRIEF: Duration = Duration::from_secs(2);
pub const SUM: Order = Order::Sum { count: 1000, times: 1 };
/// Sums until something goes wrong.
pub const TRAIN: Order = Order::Sum { count: 50_000, times: usize::MAX };

/// What a job's ranks are, and how they reach each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Medium {
    Shm,
    Tcp,
    /// Odd ranks use only TCP.
    Mixed,
    Threads,
}

pub const HAS_SHM: bool = cfg!(not(nccl_stub_portable));
pub const PROCESSES: &[Medium] = if HAS_SHM { &[Medium::Shm, Medium::Tcp] } else { &[Medium::Tcp] };
pub const MEDIA: &[Medium] =
    if HAS_SHM { &[Medium::Shm, Medium::Tcp, Medium::Threads] } else { &[Medium::Tcp, Medium::Threads] };

/// Runs `test` on all `cases` at once, since most of a test's time is spent waiting.
pub fn each<T: Copy + Send + std::fmt::Debug>(cases: &[T], test: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        for &case in cases {
            let test = &test;
            thread::Builder::new().name(format!("{case:?}")).spawn_scoped(scope, move || test(case)).unwrap();
        }
    });
}

/// Waits until `check` passes.
#[track_caller]
pub fn eventually(mut check: impl FnMut() -> Result<(), String>) {
    let began = Instant::now();
    while let Err(complaint) = check() {
        assert!(began.elapsed() < DEADLINE, "{complaint}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Gives ranks time to get into a call. Tests pass either way, but cover more if they do.
pub fn let_them_block() {
    thread::sleep(Duration::from_millis(100));
}

/// A free loopback port that neither the kernel nor another test will hand out.
pub fn fixed_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let next = || 10_000 + (std::process::id() % 90) as u16 * 100 + TAKEN.fetch_add(1, Ordering::Relaxed);
    std::iter::repeat_with(next).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

pub fn unique_name() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("job {} {}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

pub enum Rank {
    Process(Child),
    Thread(Sender<Order>, Receiver<Reply>),
}

impl Rank {
    /// The command that starts a rank behind `wrapper`.
    pub fn command(wrapper: &[&str]) -> Command {
        process::test_under(puppet::ENTRY, wrapper, "rank")
    }

    pub fn spawn(command: &mut Command) -> Self {
        // Each child takes three of this process's descriptors.
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        Self::Process(Child::spawn(command))
    }

    pub fn with(variables: &[(&str, &str)]) -> Self {
        Self::spawn(Self::command(&[]).envs(variables.iter().copied()))
    }

    pub fn new(medium: Medium, rank: usize) -> Self {
        let transport = match medium {
            Medium::Shm => "shm",
            Medium::Mixed if rank.is_multiple_of(2) => "auto",
            Medium::Tcp | Medium::Mixed => "tcp",
            Medium::Threads => {
                let (order, orders) = mpsc::channel();
                let (reply, replies) = mpsc::channel();
                thread::spawn(move || puppet::obey(orders.into_iter(), |each| drop(reply.send(each))));
                return Self::Thread(order, replies);
            }
        };
        Self::placed(rank, transport, &[])
    }

    /// `SOAK_HOSTS` spreads the ranks over hosts. It has a letter for each rank's host, and repeats.
    fn placed(rank: usize, transport: &str, variables: &[(&str, &str)]) -> Self {
        let hosts = std::env::var("SOAK_HOSTS").unwrap_or_default();
        let (mut command, transport) = match hosts.chars().cycle().nth(rank) {
            Some(host) => (Self::command(&on_host(&host.to_string())), transport.replace("shm", "auto")),
            None => (Self::command(&[]), transport.to_owned()),
        };
        Self::spawn(command.env("NCCL_STUB_TRANSPORT", transport).envs(variables.iter().copied()))
    }

    /// A rank as `nccl-stub run` starts it, or starts it again.
    pub fn launched(medium: Medium, job: &str, rank: usize, ranks: usize, settings: &[(&str, &str)]) -> Self {
        let transport =
            if medium == Medium::Shm || medium == Medium::Mixed && rank.is_multiple_of(2) { "auto" } else { "tcp" };
        let own = &*rank.to_string();
        let ranks = &*ranks.to_string();
        let place = [("NCCL_STUB_JOB", job), ("NCCL_STUB_RANK", own), ("NCCL_STUB_RANKS", ranks)];
        Self::placed(rank, transport, &[&place, settings].concat())
    }

    /// Gives an order without waiting. Orders are carried out in turn, and each has one reply.
    pub fn tell(&mut self, order: Order) {
        match self {
            Self::Process(child) => child.tell(&orders::encode(&order)),
            Self::Thread(orders, _) => orders.send(order).unwrap(),
        }
    }

    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        match self {
            Self::Process(child) => orders::decode(&child.expect(puppet::REPLY)),
            Self::Thread(_, replies) => replies.recv_timeout(DEADLINE).expect("the rank hangs or has panicked"),
        }
    }

    #[track_caller]
    pub fn succeeds(&mut self) -> String {
        self.reply().unwrap()
    }

    #[track_caller]
    pub fn fails(&mut self) -> Failure {
        self.reply().expect_err("the call should have failed")
    }

    #[track_caller]
    pub fn ask(&mut self, order: Order) -> String {
        self.tell(order);
        self.succeeds()
    }

    #[track_caller]
    pub fn refuses(&mut self, order: Order) -> Failure {
        self.tell(order);
        self.fails()
    }

    /// Sends `signal`, and returns when that was.
    pub fn signal(&self, signal: Signal) -> SystemTime {
        let now = SystemTime::now();
        rustix::process::kill_process(Pid::from_raw(self.process_id().cast_signed()).unwrap(), signal).unwrap();
        now
    }

    /// Returns when every thread of the process has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        eventually(|| {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.process_id())).unwrap().flatten();
            let runs = |status: String| !status.contains("State:\tT");
            let any_runs = threads.any(|thread| fs::read_to_string(thread.path().join("status")).is_ok_and(runs));
            if any_runs { Err("the process does not stop".into()) } else { Ok(()) }
        });
    }

    /// Resets every TCP connection between this rank and `other`, and returns how many there were.
    pub fn reset_connections_to(&mut self, other: &mut Self) -> usize {
        let theirs = other.ask(Order::Act(Act::Connections));
        self.ask(Order::Act(Act::Reset(theirs))).parse().unwrap()
    }

    /// Drops the communicator, and waits until the process holds no more than it did at the start.
    #[track_caller]
    pub fn leaves_nothing(&mut self) {
        self.ask(Order::Drop);
        eventually(|| match self.ask(Order::Leftovers) {
            leftovers if leftovers.is_empty() => Ok(()),
            leftovers => Err(format!("left behind: {leftovers}")),
        });
    }

    /// The processor time that the rank's process has used so far. The rank may be busy with an order.
    pub fn processor_time(&self) -> Duration {
        let mut clock = 0;
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: both pointers are to live values.
        unsafe {
            assert_eq!(libc::clock_getcpuclockid(self.process_id().cast_signed(), &mut clock), 0);
            assert_eq!(libc::clock_gettime(clock, &mut time), 0);
        }
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    fn process_id(&self) -> u32 {
        let Self::Process(child) = self else { panic!("a thread takes no signals") };
        child.id()
    }
}

pub struct Job(pub Vec<Rank>);

impl Job {
    /// Ranks that are running and have yet to join.
    pub fn new(medium: Medium, ranks: usize) -> Self {
        Self::of((0..ranks).map(|rank| Rank::new(medium, rank)))
    }

    pub fn of(ranks: impl IntoIterator<Item = Rank>) -> Self {
        let mut job = Self(ranks.into_iter().collect());
        job.ask(Order::Drop);
        job
    }

    #[track_caller]
    pub fn joined(medium: Medium, ranks: usize, timeout: Duration) -> Self {
        let mut job = Self::new(medium, ranks);
        job.join(timeout);
        job
    }

    /// Where these ranks can meet. Rank 0 makes the id.
    pub fn meet(&mut self) -> Meet {
        match &mut self[0] {
            Rank::Thread(..) => Meet::Name(unique_name()),
            maker => Meet::Id(maker.ask(Order::MakeId)),
        }
    }

    #[track_caller]
    pub fn join(&mut self, timeout: Duration) {
        let meet = self.meet();
        let ranks = self.len();
        self.start_joining(&meet, ranks, timeout);
        self.succeeds();
    }

    /// Has these ranks join as the first of a world of `ranks`.
    pub fn start_joining(&mut self, meet: &Meet, ranks: usize, timeout: Duration) {
        for (rank, each) in self.iter_mut().enumerate() {
            each.tell(meet.join(rank, ranks, timeout));
        }
    }

    pub fn tell(&mut self, order: Order) {
        for rank in self.iter_mut() {
            rank.tell(order.clone());
        }
    }

    #[track_caller]
    pub fn succeeds(&mut self) -> Vec<String> {
        let replies: Result<_, _> = self.iter_mut().map(Rank::reply).collect();
        replies.unwrap()
    }

    #[track_caller]
    pub fn ask(&mut self, order: Order) -> Vec<String> {
        self.tell(order);
        self.succeeds()
    }

    /// Checks that every rank's pending order fails in this way, and returns when the last one did.
    #[track_caller]
    pub fn blames(&mut self, kind: ErrorKind, rank: usize, words: &str) -> SystemTime {
        let mut last = SystemTime::UNIX_EPOCH;
        for each in self.iter_mut() {
            last = last.max(each.fails().is(kind, words).of(rank).at);
        }
        last
    }

    /// Shrinks, and checks that just these ranks make a working communicator, in their old order.
    #[track_caller]
    pub fn shrinks(&mut self) {
        self.tell(Order::Shrink);
        self.has_shrunk();
    }

    #[track_caller]
    pub fn has_shrunk(&mut self) {
        let positions: Vec<_> = (0..self.len()).map(|rank| format!("{rank} of {}", self.len())).collect();
        assert_eq!(self.succeeds(), positions);
        self.ask(SUM);
    }

    /// Has every rank close its communicator and end, and checks that none had failed and that each exits with success.
    #[track_caller]
    pub fn ends_cleanly(mut self) {
        for failure in self.ask(Order::Check) {
            assert_eq!(failure, "");
        }
        self.ask(Order::Drop);
        for rank in self.0 {
            let Rank::Process(child) = rank else { panic!("a thread has no exit status") };
            child.succeed();
        }
    }
}

impl Deref for Job {
    type Target = Vec<Rank>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Job {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// Prints how soon a fault showed.
pub fn report(fault: impl std::fmt::Display, began: SystemTime, noticed: SystemTime) -> Duration {
    let delay = noticed.duration_since(began).unwrap_or_default();
    println!("{fault}: the last survivor knew after {delay:.1?}");
    delay
}
