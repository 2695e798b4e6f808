//! What a rank does while its peers have nothing for it: spin briefly, then yield, then sleep.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::exchange::Exchange;
use crate::config::Settings;
use crate::engine::control::{Inquiry, Stalled};
use crate::engine::transport::{self, Progress};
use crate::os::Stopwatch;
use crate::{Result, os};

/// Attempts before the first yield: a few microseconds, which covers a peer that is already on its way.
const SPINS: u32 = 128;
/// What one attempt counts for if it may make system calls.
const SOCKET_SPINS: u32 = 16;
/// Attempts before peers are woken, which covers one trip of a cache line.
const SPINS_BEFORE_WAKING: u32 = 16;
/// Waking a sleeper takes tens of microseconds, which is negligible only after a wait about this long.
const YIELDING: Duration = Duration::from_millis(2);

/// One unbroken wait.
#[derive(Default)]
struct Stall {
    spins: u32,
    long: Option<LongStall>,
}

struct LongStall {
    clock: Stopwatch,
    waited: Duration,
    /// The value of `waited` at the last look for an interrupt.
    polled: Duration,
    /// The value of `waited` at which to look at the deadline again.
    due: Duration,
    alarms: u64,
    inquiry: Inquiry,
    /// Whether peers have been asked to wake this rank.
    is_armed: bool,
}

impl Exchange<'_> {
    /// Runs the listed sends and receives to their end. Receives advance while sends are blocked and the
    /// other way round, so two ranks never wait on each other's buffers.
    #[inline]
    pub async fn complete(&mut self) -> Result<()> {
        #[cfg(test)]
        {
            self.peers.traffic.rounds += 1;
        }
        let mut stall = Stall::default();
        loop {
            self.control.check(self.number)?;
            match self.attempt()? {
                Progress::Done => break self.end_stall(&mut stall),
                Progress::Moved => self.end_stall(&mut stall),
                Progress::Stuck if self.is_cooperative => self.give_way(&mut stall).await?,
                Progress::Stuck => self.idle(&mut stall)?,
            }
        }
        self.peers.notes.end_step(self.number);
        Ok(())
    }

    #[inline]
    fn idle(&mut self, stall: &mut Stall) -> Result<()> {
        if stall.spins < SPINS && self.peers.spins {
            stall.spins += if self.peers.has_sockets { SOCKET_SPINS } else { 1 };
            if stall.spins >= SPINS_BEFORE_WAKING {
                self.wake_peers();
            }
            std::hint::spin_loop();
            return Ok(());
        }
        self.rest(stall)
    }

    #[inline(never)]
    fn rest(&mut self, stall: &mut Stall) -> Result<()> {
        if stall.long.is_none() && !self.plan.is_crowded {
            self.peers.spins = !self.shares_processor();
        }
        let stall = self.review(stall)?;
        if stall.waited < YIELDING {
            os::yield_now();
        } else if !stall.is_armed {
            // The caller makes one more attempt before we sleep, as the protocol needs.
            self.set_sleeping(true);
            transport::sleep_fence();
            stall.is_armed = true;
        } else {
            self.sleep(stall.due.saturating_sub(stall.waited).min(Settings::INTERRUPT_PERIOD));
            stall.is_armed = false;
        }
        Ok(())
    }

    /// Whether a listed peer is on this rank's processor. A scheduler can leave it there for many milliseconds,
    /// even while another is idle.
    fn shares_processor(&self) -> bool {
        let Some(here) = os::current_processor() else { return false };
        let is_here = |&(peer, _): &(usize, _)| self.peers.links[peer].shares_processor(here);
        // Counting asks every peer, so that each learns where this rank is.
        self.listed().filter(is_here).count() > 0
    }

    /// Lets the thread drive its other ranks. A wait that is still young asks to be polled again at once.
    async fn give_way(&mut self, stall: &mut Stall) -> Result<()> {
        let is_young = self.review(stall)?.waited < YIELDING;
        self.control.set_awaited(self.awaited().next().filter(|_| !is_young));
        let mut has_yielded = false;
        poll_fn(|context| {
            if std::mem::replace(&mut has_yielded, true) {
                return Poll::Ready(Ok(()));
            }
            if is_young {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }

    #[inline]
    fn end_stall(&mut self, stall: &mut Stall) {
        self.control.step();
        stall.spins = 0;
        if stall.long.as_ref().is_some_and(|stall| stall.waited >= YIELDING) {
            self.set_sleeping(false);
        }
        if let Some(long) = &mut stall.long {
            self.peers.notes.add_wait(long.clock.read() - long.waited, None);
            stall.long = None;
        }
    }

    fn set_sleeping(&self, sleeping: bool) {
        self.control.set_awaited(self.awaited().next().filter(|_| sleeping));
        // Asking a peer that owes us nothing would only cost a needless wake.
        for (peer, _) in self.listed().filter(|&(_, done)| !(sleeping && done)) {
            self.peers.links[peer].set_sleeping(sleeping);
        }
    }

    fn awaited(&self) -> impl Iterator<Item = usize> {
        self.listed().filter(|(_, done)| !done).map(|(peer, _)| peer)
    }

    /// Advances the stall's clock, and fails if the wait is hopeless, interrupted or overdue.
    fn review<'a>(&mut self, stall: &'a mut Stall) -> Result<&'a mut LongStall> {
        self.wake_peers();
        let waited = stall.long.as_mut().map_or(Duration::ZERO, |long| long.clock.read());
        let stall = (stall.long).get_or_insert_with(|| LongStall {
            clock: Stopwatch::start(),
            waited,
            polled: waited,
            due: self.control.settings.timeout / 2,
            alarms: 0,
            inquiry: Inquiry::default(),
            is_armed: false,
        });
        let (before, awaited) = (std::mem::replace(&mut stall.waited, waited), self.awaited().next());
        self.peers.notes.add_wait(waited - before, awaited);

        let alarms = std::mem::replace(&mut stall.alarms, self.control.alarms());
        if alarms != 0 {
            let (awaited, is_drained) =
                (self.awaited().collect(), &|peer: usize| !self.peers.links[peer].may_deliver_late());
            let call = Stalled { number: self.number, waited: stall.waited, alarms, awaited, is_drained };
            self.control.examine(&call, &mut stall.inquiry)?;
        }
        // An alarm is examined only after one more attempt, which should not have to wait out a sleep.
        stall.is_armed &= alarms == stall.alarms;
        if stall.waited - stall.polled >= Settings::INTERRUPT_PERIOD {
            stall.polled = stall.waited;
            self.control.check_interrupt()?;
            self.check_connections()?;
        }
        if stall.waited >= stall.due {
            stall.due =
                self.control.check_deadline(self.number, self.awaited().next(), stall.waited, &mut stall.inquiry)?;
        }
        Ok(stall)
    }

    fn check_connections(&self) -> Result<()> {
        let ended = self.awaited().find_map(|peer| Some((peer, self.peers.links[peer].ended()?)));
        ended.map_or(Ok(()), |(peer, cause)| Err(self.control.explain_broken_link(peer, cause)))
    }
}

/// Runs an operation on an endpoint that is not cooperative, and so never leaves it pending.
#[inline]
pub fn block_on<T>(operation: impl Future<Output = T>) -> T {
    let mut operation = pin!(operation);
    loop {
        if let Poll::Ready(output) = operation.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Runs operations on several cooperative endpoints to their ends, and returns the first error.
pub fn drive_together(mut operations: Vec<Pin<Box<dyn Future<Output = Result<()>> + '_>>>) -> Result<()> {
    let woken = Arc::new(Woken(AtomicBool::new(false)));
    let waker = Waker::from(woken.clone());
    let (mut outcome, mut nap) = (Ok(()), Duration::ZERO);
    loop {
        operations.retain_mut(|operation| match operation.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => {
                outcome = std::mem::replace(&mut outcome, Ok(())).and(result);
                false
            }
            Poll::Pending => true,
        });
        if operations.is_empty() {
            return outcome;
        }
        // No one wakeup serves all the endpoints, so a long wait naps, for a small part of its length so far.
        if woken.0.swap(false, Ordering::Relaxed) {
            nap = Duration::ZERO;
            os::yield_now();
        } else {
            nap = (nap + nap / 16).clamp(YIELDING / 16, Duration::from_millis(10));
            os::sleep(nap);
        }
    }
}

#[cfg(all(test, target_os = "linux", not(nccl_stub_portable)))]
mod tests {
    use std::thread;

    use rustix::thread::{CpuSet, sched_setaffinity};

    use super::*;
    use crate::Config;
    use crate::engine::Engine;
    use crate::operation::{Call, Operation};

    /// Moves each rank to its processor, makes each wait for the other, and says which of them then spin.
    fn spinners(engines: &[Engine], processors: [usize; 2]) -> [bool; 2] {
        thread::scope(|scope| {
            for (rank, engine) in engines.iter().enumerate() {
                scope.spawn(move || {
                    let mut only = CpuSet::new();
                    only.set(processors[rank]);
                    sched_setaffinity(None, &only).unwrap();
                    for late in [0, 1].repeat(5) {
                        if rank == late {
                            thread::sleep(Duration::from_millis(20));
                        }
                        engine.agree(Call::bare(Operation::Barrier)).unwrap();
                    }
                });
            }
        });
        [0, 1].map(|rank| engines[rank].endpoint().peers.spins)
    }

    #[test]
    fn ranks_spin_only_while_they_are_on_different_processors() {
        let settings = Config::new().timeout(Duration::from_secs(60)).resolve().unwrap();
        let (engines, usable) = (Engine::local(vec![settings; 2]).unwrap(), os::usable_processors());
        let (first, last) = (usable[0], usable[usable.len() - 1]);
        assert_eq!(spinners(&engines, [first, first]), [false; 2]);
        assert_eq!(spinners(&engines, [first, last]), [first != last; 2]);
    }
}
