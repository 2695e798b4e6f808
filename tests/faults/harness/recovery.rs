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
    /// It goes on until there are at least this many ranks.
    pub least_ranks: usize,
    /// With no communicator it joins one with this timeout, as often as it takes.
    pub timeout: Duration,
}

#[derive(Default)]
pub struct Props {
    grid: Vec<Communicator>,
    training: Option<(Arc<AtomicBool>, JoinHandle<Result<String>>)>,
}

impl Props {
    pub fn act(&mut self, act: Act, slot: &mut Option<Arc<Communicator>>) -> Result<String> {
        let comm = || slot.as_deref().expect("the rank has joined");
        match act {
            Act::MakeGrid => self.grid = grid(comm())?,
            Act::LoopOverGrid => {
                (0..).try_for_each(|step| self.grid.iter().try_for_each(|each| work::sum(each, 100, step)))?
            }
            Act::SumInRow => work::sum(&self.grid[0], 100, 0)?,
            Act::Subgroup(ranks) => work::sum(&comm().subgroup(&ranks)?, 100, 0)?,
            Act::MeetEveryone => {
                let (own, mut all) = (vec![comm().rank() as u64; comm().ranks()], vec![0; comm().ranks()]);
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
            // One of them reads the list.
            Act::Descriptors => return Ok((fs::read_dir("/proc/self/fd").unwrap().count() - 1).to_string()),
            Act::Connections => return Ok(connections().iter().map(|(_, own, far)| format!("{own}>{far};")).collect()),
            Act::Reset(theirs) => {
                let is_theirs = |(_, own, far): &(_, SocketAddr, SocketAddr)| theirs.contains(&format!("{far}>{own};"));
                return Ok(connections()
                    .into_iter()
                    .filter(is_theirs)
                    .map(|(socket, ..)| reset(&socket))
                    .count()
                    .to_string());
            }
            Act::StartTraining(training) => {
                let (comm, may_end) =
                    (slot.take().map(|comm| Arc::into_inner(comm).unwrap()), Arc::<AtomicBool>::default());
                self.training = Some((may_end.clone(), thread::spawn(move || training.run(comm, &may_end))));
            }
            Act::FinishTraining => {
                let (may_end, thread) = self.training.take().unwrap();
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

/// A copy of each connected TCP socket, with its own address and its peer's.
fn connections() -> Vec<(TcpStream, SocketAddr, SocketAddr)> {
    let numbers =
        fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(|it| it.file_name().to_str()?.parse().ok());
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let describe = |number: i32| {
        // SAFETY: the copy is this function's own, and a number that has been closed gives none.
        let socket = unsafe { TcpStream::from_raw_fd(Some(libc::dup(number)).filter(|&copy| copy >= 0)?) };
        let (own, far) = (socket.local_addr().ok()?, socket.peer_addr().ok()?);
        Some((socket, plain(own), plain(far)))
    };
    numbers.collect::<Vec<_>>().into_iter().filter_map(describe).collect()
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
            if let Ok(Some(members)) = self.train(&comm, first_number, may_end) {
                return Ok(format!("{members:?}"));
            }
            comm = self.replaces.map_or_else(|| comm.shrink(), |wait| comm.replace(wait, None))?;
        }
    }

    /// Returns `None` if it is time to end, but there are too few ranks.
    fn train(self, comm: &Communicator, first_number: u64, may_end: &AtomicBool) -> Result<Option<Vec<u64>>> {
        let (grid, mut members) = (if self.uses_grid { grid(comm)? } else { Vec::new() }, vec![0; comm.ranks()]);
        let mut shared = self.uses_shared_buffer.then(|| comm.alloc_shared::<u64>(40_000)).transpose()?;
        // The last fault must have shown by the last round, or only some ranks would finish that.
        let (mut round, mut calm_rounds) = (0, 0);
        while calm_rounds < 3 {
            work::wander(comm, self.seed + round, 2)?;
            grid.iter().try_for_each(|child| work::wander(child, round, 1))?;
            if let Some(buffer) = &mut shared {
                buffer.fill(round);
                comm.all_reduce_in_place(&mut buffer[..], Op::Sum)?;
                assert!(buffer.iter().all(|&sum| sum == round * comm.ranks() as u64));
            }
            comm.all_gather(&[first_number], &mut members)?;
            let mut all_may_end = [u8::from(may_end.load(Ordering::Relaxed))];
            comm.all_reduce_in_place(&mut all_may_end, Op::Min)?;
            (round, calm_rounds) = (round + 1, calm_rounds + all_may_end[0]);
            thread::sleep(Duration::from_millis(if round > 10 || calm_rounds > 0 { 20 } else { 0 }));
        }
        Ok((members.len() >= self.least_ranks).then_some(members))
    }
}
