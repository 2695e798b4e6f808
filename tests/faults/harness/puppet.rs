//! A rank that carries out a test's orders.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;
use std::{panic, thread};

use nccl_stub::{Communicator, Config, Op, Result, UniqueId};

use super::orders::{self, Meet, Order, Reply};
use super::recovery::RecoveryState;
use super::{Rank, SUM, habits, work};
use crate::common::process;

pub const ENTRY: &str = "harness::puppet::a_process_with_no_launcher_is_a_world_of_one";
pub const REPLY: &str = "reply ";

/// Every rank that is a process runs as this test.
#[test]
fn a_process_with_no_launcher_is_a_world_of_one() {
    if process::role().is_some() {
        // Copies, so that a rank can close its standard streams.
        let input = BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned().unwrap()));
        let mut output = File::from(io::stdout().as_fd().try_clone_to_owned().unwrap());
        let reply = |reply| output.write_all(format!("{REPLY}{}\n", orders::encode(&reply)).as_bytes()).unwrap();
        return obey(input.lines().map(|line| orders::decode(&line.unwrap())), reply);
    }
    let mut rank = Rank::with(&[]);
    assert_eq!(rank.ask(Order::Join { meet: Meet::Launcher, rank: 0, ranks: 0, timeout: None }), "0 of 1");
    rank.ask(SUM);
}

pub fn obey(orders: impl Iterator<Item = Order>, mut reply: impl FnMut(Reply)) {
    let puppet = Arc::new(Puppet::default());
    let at_start = habits::holdings();
    for order in orders {
        reply(match order {
            Order::Leftovers => Ok(habits::holdings().difference(&at_start).cloned().collect::<Vec<_>>().join(", ")),
            order => puppet.carry_out(order).map_err(Into::into),
        });
    }
}

#[derive(Default)]
struct Puppet {
    comm: Mutex<Option<Arc<Communicator>>>,
    is_interrupted: Arc<AtomicBool>,
    recovery: Mutex<RecoveryState>,
}

impl Puppet {
    fn carry_out(self: &Arc<Self>, order: Order) -> Result<String> {
        match order {
            Order::MakeId => return Ok(UniqueId::new()?.to_string()),
            Order::Join { meet, rank, ranks, timeout } => return self.join(meet, rank, ranks, timeout),
            Order::Local(ranks) => {
                let world = Communicator::local(ranks, Config::new())?;
                thread::scope(|scope| {
                    for comm in world {
                        scope.spawn(move || work::sum(&comm, 1000, 0).unwrap());
                    }
                });
            }
            Order::Sum { count, times } => {
                let comm = self.comm();
                for step in 0..times {
                    work::sum(&comm, count, step as u64)?;
                }
            }
            Order::Wander { seed, until } => work::wander(&self.comm(), seed, until)?,
            Order::Request => {
                let comm = self.comm();
                let ones = comm.start_all_reduce(vec![1u64], Op::Sum).wait().map_err(|it| it.error().clone())?;
                assert_eq!(ones, [comm.ranks() as u64]);
            }
            Order::Differ(difference, differs) => work::differ(&self.comm(), difference, differs)?,
            Order::Receive(peer) => self.comm().recv(&mut [0u8], peer)?,
            Order::Split => return Ok(self.keep(self.comm().split(Some(0), 0)?.unwrap())),
            Order::Shrink => {
                self.is_interrupted.store(false, Ordering::SeqCst);
                return Ok(self.keep(self.comm().shrink()?));
            }
            Order::Replace(wait, id) => {
                let id = id.map(|id| id.parse()).transpose()?;
                return Ok(self.keep(self.comm().replace(wait, id.as_ref())?));
            }
            Order::Act(act) => return self.recovery.lock().unwrap().act(act, &mut self.comm.lock().unwrap()),
            Order::AbortSoon(delay, threads) => self.abort_soon(delay, threads),
            Order::Panic => {
                let comm = self.take();
                let unwound = panic::catch_unwind(panic::AssertUnwindSafe(move || {
                    let _held = comm;
                    panic::resume_unwind(Box::new("a bug"));
                }));
                assert!(unwound.is_err());
            }
            Order::Drop => drop((self.take(), std::mem::take(&mut *self.recovery.lock().unwrap()))),
            Order::Check => return Ok(self.comm().failure().map(|it| it.to_string()).unwrap_or_default()),
            Order::Exit => std::process::exit(0),
            Order::Transports => {
                let comm = self.comm();
                let letter = |peer| comm.transport(peer).map_or('-', |it| it.to_string().remove(0));
                return Ok((0..comm.ranks()).map(letter).collect());
            }
            Order::OpenStreams => return Ok(habits::open_streams().to_string()),
            Order::Adopt(habit) => habits::adopt(habit),
            Order::Fork(drops) => return Ok(habits::fork_beside(&mut self.comm.lock().unwrap(), drops).to_string()),
            Order::ForkRanks(children) => habits::fork_ranks(children)?,
            Order::Leftovers => unreachable!(),
        }
        Ok(String::new())
    }

    fn join(&self, meet: Meet, rank: usize, ranks: usize, timeout: Option<Duration>) -> Result<String> {
        drop(self.take());
        let flag = self.is_interrupted.clone();
        let mut config = Config::new().interrupt(move || flag.load(Ordering::SeqCst));
        if let Some(timeout) = timeout {
            config = config.timeout(timeout);
        }
        let position = self.keep(match meet {
            Meet::Id(id) => Communicator::join(&id.parse()?, rank, ranks, config),
            Meet::Name(name) => Communicator::join_named(&name, rank, ranks, config),
            Meet::Address => Communicator::join(&UniqueId::new()?, rank, ranks, config),
            Meet::Launcher => Communicator::from_env(config),
        }?);
        if self.is_interrupted.load(Ordering::SeqCst) {
            self.comm().abort("interrupted");
        }
        Ok(position)
    }

    fn abort_soon(self: &Arc<Self>, delay: Duration, threads: usize) {
        let together = Arc::new(Barrier::new(threads));
        for index in 0..threads {
            let puppet = self.clone();
            let together = together.clone();
            thread::spawn(move || {
                thread::sleep(delay);
                let slot = puppet.comm.lock().unwrap();
                puppet.is_interrupted.store(slot.is_none(), Ordering::SeqCst);
                let comm = slot.clone();
                drop(slot);
                together.wait();
                if let Some(comm) = comm {
                    comm.abort(&format!("thread {index} is out of memory"));
                }
            });
        }
    }

    fn comm(&self) -> Arc<Communicator> {
        self.comm.lock().unwrap().clone().expect("the rank has joined")
    }

    fn take(&self) -> Option<Arc<Communicator>> {
        self.comm.lock().unwrap().take()
    }

    /// Makes `comm` the rank's communicator, and returns the rank's position in it, such as "1 of 4".
    fn keep(&self, comm: Communicator) -> String {
        let position = format!("{} of {}", comm.rank(), comm.ranks());
        *self.comm.lock().unwrap() = Some(Arc::new(comm));
        position
    }
}
