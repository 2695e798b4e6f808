//! What ranks do to meet faults and to recover from them.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::FromRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, mem};

use nccl_stub::{Communicator, Config, Op, Result};
use serde::{Deserialize, Serialize};

use super::work;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Act {
    /// Splits into the rows and the columns of a grid two ranks wide, and keeps both.
    MakeGrid,
    /// Sums in the row, and then in the column, until something goes wrong.
    LoopOverGrid,
    SumInRow,
    /// Makes a communicator of these ranks, and sums in it.
    Subgroup(Vec<usize>),
    /// An all-to-all, which needs a link to every peer.
    MeetEveryone,
    /// Rank 0 sends this many bytes to rank 1, and then all meet in a barrier.
    SendThenBarrier(usize),
    /// Passes numbers to and from this peer until something goes wrong.
    PingPong(usize),
    IsReplacement,
    /// Replies with how many descriptors the process holds.
    Descriptors,
    /// Replies with the two ends of each of the process's TCP connections.
    Connections,
    /// Resets this process's connections to the one that gave this reply to `Connections`.
    Reset(String),
    /// Replies at once, and trains in the background, recovering from every failure.
    StartTraining(Training),
    /// Has the training end once all ranks are told so, and replies with its members' first numbers.
    FinishTraining,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Training {
    pub seed: u64,
    pub uses_grid: bool,
    pub uses_shared_buffer: bool,
    /// How long to wait for replacements, if at all.
    pub replaces: Option<Duration>,
    /// The training goes on until there are at least this many ranks.
    pub least_ranks: usize,
    /// A rank that has no communicator joins one with this timeout, as often as it takes.
    pub timeout: Duration,
}

/// What a rank keeps from one [`Act`] to the next.
#[derive(Default)]
pub struct RecoveryState {
    grid: Vec<Communicator>,
    training: Option<TrainingThread>,
}

struct TrainingThread {
    may_end: Arc<AtomicBool>,
    thread: JoinHandle<Result<String>>,
}

impl RecoveryState {
    pub fn act(&mut self, act: Act, slot: &mut Option<Arc<Communicator>>) -> Result<String> {
        let comm = || slot.as_deref().expect("the rank has joined");
        match act {
            Act::MakeGrid => self.grid = grid(comm())?,
            Act::LoopOverGrid => {
                for step in 0.. {
                    for child in &self.grid {
                        work::sum(child, 100, step)?;
                    }
                }
            }
            Act::SumInRow => work::sum(&self.grid[0], 100, 0)?,
            Act::Subgroup(ranks) => work::sum(&comm().subgroup(&ranks)?, 100, 0)?,
            Act::MeetEveryone => {
                let own = vec![comm().rank() as u64; comm().ranks()];
                let mut all = vec![0; comm().ranks()];
                comm().all_to_all(&own, &mut all)?;
                assert!(all.into_iter().eq(0..comm().ranks() as u64));
            }
            Act::SendThenBarrier(bytes) => {
                match comm().rank() {
                    0 => comm().send(&vec![7u8; bytes], 1)?,
                    1 => comm().recv(&mut vec![0u8; bytes], 0)?,
                    _ => {}
                }
                comm().barrier()?;
            }
            Act::PingPong(peer) => loop {
                comm().send(&[1u8], peer)?;
                comm().recv(&mut [0u8], peer)?;
                thread::sleep(Duration::from_millis(5));
            },
            Act::IsReplacement => return Ok(comm().is_replacement().to_string()),
            // One of the descriptors reads the list.
            Act::Descriptors => return Ok((fs::read_dir("/proc/self/fd").unwrap().count() - 1).to_string()),
            Act::Connections => {
                return Ok(connections().iter().map(|Connection { own, far, .. }| format!("{own}>{far};")).collect());
            }
            Act::Reset(theirs) => {
                let mut count = 0;
                for Connection { socket, own, far } in connections() {
                    if theirs.contains(&format!("{far}>{own};")) {
                        reset(&socket);
                        count += 1;
                    }
                }
                return Ok(count.to_string());
            }
            Act::StartTraining(training) => {
                let comm = slot.take().map(|comm| Arc::into_inner(comm).unwrap());
                let may_end = Arc::<AtomicBool>::default();
                let flag = may_end.clone();
                let thread = thread::spawn(move || training.run(comm, &flag));
                self.training = Some(TrainingThread { may_end, thread });
            }
            Act::FinishTraining => {
                let TrainingThread { may_end, thread } = self.training.take().unwrap();
                may_end.store(true, Ordering::Relaxed);
                return thread.join().unwrap();
            }
        }
        Ok(String::new())
    }
}

fn grid(comm: &Communicator) -> Result<Vec<Communicator>> {
    let rank = comm.rank() as u32;
    [rank / 2, rank % 2].into_iter().map(|color| comm.split(Some(color), 0).map(Option::unwrap)).collect()
}

/// A copy of a connected TCP socket, with its own address and its peer's.
struct Connection {
    socket: TcpStream,
    own: SocketAddr,
    far: SocketAddr,
}

impl Connection {
    /// Returns `None` if `descriptor` is closed, or is no connected TCP socket.
    fn copy_of(descriptor: i32) -> Option<Self> {
        // SAFETY: the call takes a plain number, and fails if that has been closed.
        let copy = unsafe { libc::dup(descriptor) };
        if copy < 0 {
            return None;
        }
        // SAFETY: the copy is open, and is this function's own.
        let socket = unsafe { TcpStream::from_raw_fd(copy) };
        let own = canonical(socket.local_addr().ok()?);
        let far = canonical(socket.peer_addr().ok()?);
        Some(Self { socket, own, far })
    }
}

/// Gives an IPv4 address one spelling, whichever family the socket has.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn connections() -> Vec<Connection> {
    let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    // The list is read to its end first, so that it has none of the copies.
    let descriptors: Vec<_> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    descriptors.into_iter().filter_map(Connection::copy_of).collect()
}

/// Connecting a TCP socket to no address makes both its ends see a reset.
fn reset(socket: &TcpStream) {
    // SAFETY: all zeros is the address of family AF_UNSPEC.
    unsafe {
        let nowhere: libc::sockaddr = mem::zeroed();
        libc::connect(std::os::fd::AsRawFd::as_raw_fd(socket), &nowhere, size_of_val(&nowhere) as u32);
    }
}

impl Training {
    fn run(self, comm: Option<Communicator>, may_end: &AtomicBool) -> Result<String> {
        let join = || Communicator::from_env(Config::new().timeout(self.timeout)).ok();
        let mut comm = comm.or_else(|| (0..100).find_map(|_| join())).expect("the replacement is never let in");
        let first_number = comm.rank() as u64;
        loop {
            // A failure calls for a recovery, and so does a run that ended with too few ranks.
            if let Ok(members) = self.train(&comm, first_number, may_end)
                && members.len() >= self.least_ranks
            {
                return Ok(format!("{members:?}"));
            }
            comm = match self.replaces {
                Some(wait) => comm.replace(wait, None)?,
                None => comm.shrink()?,
            };
        }
    }

    /// Makes calls until every rank has been told to end, and returns the members' first numbers.
    fn train(self, comm: &Communicator, first_number: u64, may_end: &AtomicBool) -> Result<Vec<u64>> {
        let grid = if self.uses_grid { grid(comm)? } else { Vec::new() };
        let mut members = vec![0; comm.ranks()];
        let mut shared = if self.uses_shared_buffer { Some(comm.alloc_shared::<u64>(40_000)?) } else { None };
        // The last fault must have shown by the last round, or only some ranks would finish that.
        let mut round = 0;
        let mut calm_rounds = 0;
        while calm_rounds < 3 {
            work::wander(comm, self.seed + round, 2)?;
            for child in &grid {
                work::wander(child, round, 1)?;
            }
            if let Some(buffer) = &mut shared {
                buffer.fill(round);
                comm.all_reduce_in_place(&mut buffer[..], Op::Sum)?;
                assert!(buffer.iter().all(|&sum| sum == round * comm.ranks() as u64));
            }
            comm.all_gather(&[first_number], &mut members)?;
            let mut all_may_end = [u8::from(may_end.load(Ordering::Relaxed))];
            comm.all_reduce_in_place(&mut all_may_end, Op::Min)?;
            round += 1;
            calm_rounds += all_may_end[0];
            thread::sleep(Duration::from_millis(if round > 10 || calm_rounds > 0 { 20 } else { 0 }));
        }
        Ok(members)
    }
}
