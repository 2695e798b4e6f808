//! What a rank does while its peers have nothing for it: spin briefly, then yield if that pays, then sleep.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::pipes::Pipes;
use crate::config::Settings;
use crate::engine::control::{Control, LongWait};
use crate::engine::transport::{self, Progress, Ticket};
use crate::protocol::{Deadline, Inquiry, Stalled};
use crate::{Result, os};

/// Attempts before the first yield: a few microseconds, which covers a peer that is already on its way.
const SPINS: u32 = 128;
/// What one attempt counts for if it may make system calls.
pub const SOCKET_SPINS: u32 = 16;
/// Attempts before peers are woken, which covers one trip of a cache line.
const SPINS_BEFORE_WAKING: u32 = 16;
/// Waking a sleeper takes tens of microseconds, which is negligible only after a wait about this long.
const YIELDING: Duration = Duration::from_millis(2);
/// A wait that sleeps from the start is shown to the control plane by then. A timer that is due before the kernel's next
/// tick would have to be programmed, which is slow in a virtual machine.
const SHOWN_BY: Duration = Duration::from_millis(10);

/// Sends and receives that run together: one step of a collective, or a group's.
pub trait Step<'a> {
    fn control(&self) -> &'a Control;

    fn pipes(&self) -> &'a Pipes;

    /// The number of the call.
    fn number(&self) -> u64;

    /// Whether a wait hands control back to the caller, who has other ranks to drive.
    fn is_cooperative(&self) -> bool;

    /// Moves each transfer on a little.
    fn attempt(&mut self) -> Result<Progress>;

    /// Counts an attempt that was not stuck as the call's progress.
    fn note_moved(&self);

    /// What an attempt counts for while this rank spins, or `None` if it should not spin.
    fn spin_cost(&self) -> Option<u32>;

    /// Wakes the peers that sleep, for what has been done so far.
    fn wake_peers(&mut self);

    /// Called when spinning has been in vain.
    fn stop_spinning(&mut self);

    /// Called once spinning has been in vain, and now and then once the wait `is_long`.
    fn note_stall(&mut self, _is_long: bool) {}

    /// Asks the awaited peers to wake this rank, or withdraws the request.
    fn set_sleeping(&self, is_sleeping: bool);

    /// Sleeps until a peer wakes this rank, a socket that holds up a transfer is ready, or `timeout` has passed.
    fn sleep(&mut self, ticket: Ticket, timeout: Duration);

    /// The transfers that are not done, the receives first.
    fn unfinished(&self) -> impl Iterator<Item = Unfinished<'_>>;

    /// Counts more of the wait. `peer` is one that the step still waits for, if that is known.
    fn add_wait(&mut self, waited: Duration, peer: Option<usize>);
}

/// A send or a receive that waits.
pub struct Unfinished<'a> {
    pub peer: usize,
    /// Whether something that the peer sent before it went may still be on its way.
    pub may_deliver_late: bool,
    /// Why its connection ended, if it has.
    pub ended: Option<&'a io::Error>,
}

/// One unbroken wait.
#[derive(Default)]
struct Stall<'a> {
    spins: u32,
    long: Option<LongStall<'a>>,
}

struct LongStall<'a> {
    clock: Deadline,
    waited: Duration,
    /// The value of `waited` at the last look for an interrupt.
    polled: Duration,
    /// The value of `waited` at which to inquire again.
    due: Duration,
    alarms: u64,
    inquiry: Inquiry,
    /// Set once the wait has lasted for [`YIELDING`].
    shown: Option<LongWait<'a>>,
    /// Whether peers have been asked to wake this rank.
    has_asked: bool,
    /// Set between that request and the sleep.
    ticket: Option<Ticket>,
}

/// Runs the sends and receives of `step` to their end. Receives advance while sends are blocked and the other way
/// round, so two ranks never wait on each other's buffers.
#[inline]
pub async fn complete<'a>(step: &mut impl Step<'a>) -> Result<()> {
    let mut stall = Stall::default();
    loop {
        step.control().check(step.number())?;
        match step.attempt()? {
            Progress::Done => break stall.end(step),
            Progress::Moved => stall.end(step),
            Progress::Stuck if step.is_cooperative() => stall.give_way(step).await?,
            Progress::Stuck => stall.idle(step)?,
        }
    }
    Ok(())
}

impl<'a> Stall<'a> {
    #[inline]
    fn idle(&mut self, step: &mut impl Step<'a>) -> Result<()> {
        let (true, Some(cost)) = (self.spins < SPINS, step.spin_cost()) else { return self.rest(step) };
        self.spins += cost;
        if self.spins >= SPINS_BEFORE_WAKING {
            step.wake_peers();
        }
        std::hint::spin_loop();
        Ok(())
    }

    #[inline(never)]
    fn rest(&mut self, step: &mut impl Step<'a>) -> Result<()> {
        if self.long.is_none() {
            step.stop_spinning();
            step.note_stall(false);
        }
        let stall = self.review(step)?;
        let is_young = stall.waited < YIELDING;
        if let Some(ticket) = stall.ticket.take() {
            // A wait must wake to show itself as a long one.
            let until = if is_young { stall.due.min(SHOWN_BY) } else { stall.due };
            step.sleep(ticket, until.saturating_sub(stall.waited));
        } else if !(is_young && step.control().yielding.try_yield()) {
            // The caller makes one more attempt before we sleep, as the protocol needs.
            stall.has_asked = true;
            stall.ticket = Some(step.control().wakeup.ticket());
            step.set_sleeping(true);
            transport::sleep_fence();
            step.pipes().read_ahead();
        }
        Ok(())
    }

    /// Lets the thread drive its other ranks. A wait that is still young asks to be polled again at once.
    async fn give_way(&mut self, step: &mut impl Step<'a>) -> Result<()> {
        let is_young = self.review(step)?.waited < YIELDING;
        if !is_young {
            step.pipes().read_ahead();
        }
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
    fn end(&mut self, step: &mut impl Step<'a>) {
        step.note_moved();
        self.spins = 0;
        if self.long.is_some() {
            self.end_long(step);
        }
    }

    #[inline(never)]
    fn end_long(&mut self, step: &mut impl Step<'a>) {
        let Some(mut long) = self.long.take() else { return };
        if long.has_asked {
            step.set_sleeping(false);
        }
        step.add_wait(long.clock.waited(os::now()) - long.waited, None);
    }

    /// Advances the stall's clock, and fails if the wait is hopeless, interrupted or overdue.
    fn review(&mut self, step: &mut impl Step<'a>) -> Result<&mut LongStall<'a>> {
        step.wake_peers();
        let control = step.control();
        let now = os::now();
        let stall = self.long.get_or_insert_with(|| LongStall {
            clock: Deadline::after(now, control.settings.timeout),
            waited: Duration::ZERO,
            polled: Duration::ZERO,
            due: (control.settings.timeout / 2).min(Settings::INTERRUPT_PERIOD),
            alarms: 0,
            inquiry: Inquiry::new(now, control.id, &control.timers),
            shown: None,
            has_asked: false,
            ticket: None,
        });
        let awaited = step.unfinished().next().map(|transfer| transfer.peer);
        let before = std::mem::replace(&mut stall.waited, stall.clock.waited(now));
        step.add_wait(stall.waited - before, awaited);
        if stall.waited >= YIELDING {
            stall.shown.get_or_insert_with(|| control.begin_long_wait(step.number())).set_awaited(awaited);
        }

        // An alarm is examined only after one more attempt, which should not have to wait out a sleep.
        let alarms = std::mem::replace(&mut stall.alarms, control.alarms());
        if alarms != stall.alarms {
            stall.ticket = None;
            stall.due = stall.waited;
        } else if stall.waited >= stall.due {
            let again = control.inquire(&mut stall.inquiry, &stalled(step, alarms))?;
            step.note_stall(true);
            stall.due = stall.waited + again.min(Settings::INTERRUPT_PERIOD);
        }
        if stall.waited - stall.polled >= Settings::INTERRUPT_PERIOD {
            stall.polled = stall.waited;
            control.check_interrupt()?;
        }
        Ok(stall)
    }
}

fn stalled<'a>(step: &impl Step<'a>, alarms: u64) -> Stalled {
    let mut call = Stalled { number: step.number(), alarms, ..Stalled::on_ranks(Default::default()) };
    for Unfinished { peer, may_deliver_late, ended } in step.unfinished() {
        call.awaited.insert(peer);
        call.first_awaited.get_or_insert(peer);
        if may_deliver_late {
            call.undrained.insert(peer);
        }
        if let (None, Some(cause)) = (&call.broken, ended) {
            call.broken = Some((peer, cause.into()));
        }
    }
    call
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
    let mut outcome = Ok(());
    let mut nap = Duration::ZERO;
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
            os::yield_or_nap();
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
