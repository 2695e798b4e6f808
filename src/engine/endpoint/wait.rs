//! What a rank does while its peers have nothing for it: spin briefly, then yield if that pays, then sleep.
//!
//! Going to sleep takes two turns of the loop in [`complete`], so that no wake is lost. In the first, the rank takes a
//! ticket and asks its peers to wake it. It then makes one more attempt, and sleeps only if that is stuck too.

use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::pipes::Pipes;
use crate::config::Settings;
use crate::engine::control::{Control, LongWait};
use crate::engine::transport::{self, Progress, Ticket};
use crate::protocol::{Deadline, Inquiry, Stalled};
use crate::{Result, os};

/// Attempts before the first yield: a few microseconds, which covers a peer that is already on its way.
const SPINS: u32 = 128;
/// How many of those attempts one counts for if it only looks at memory.
pub const MEMORY_SPIN_COST: u32 = 1;
/// How many of those attempts one counts for if it may make system calls.
pub const SOCKET_SPIN_COST: u32 = 16;
/// Attempts before peers are woken, which covers one trip of a cache line.
const SPINS_BEFORE_WAKING: u32 = 16;
/// How long a wait yields before it sleeps. Waking a sleeper takes tens of microseconds, which is negligible only after
/// a wait about this long.
pub const YIELDING: Duration = Duration::from_millis(2);
/// A wait that sleeps from the start wakes after this time, to show itself to the control plane. A shorter timer would
/// be due before the kernel's next tick and so have to be programmed, which is slow in a virtual machine.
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

    /// Decides whether later waits should spin. It is called when spinning has been in vain.
    fn reconsider_spinning(&mut self);

    /// Tells the step that it is stalled: once when spinning has been in vain, and now and then in a long wait.
    fn note_stall(&mut self, _length: StallLength) {}

    /// Asks the awaited peers to wake this rank, or withdraws the request.
    fn set_sleeping(&self, is_sleeping: bool);

    /// Sleeps until a peer wakes this rank, a socket that holds up a transfer is ready, or `timeout` has passed.
    fn sleep(&mut self, ticket: Ticket, timeout: Duration);

    /// The transfers that are not done, the receives first.
    fn unfinished(&self) -> impl Iterator<Item = Unfinished<'_>>;

    /// Counts more of the wait. `peer` is one that the step still waits for, if that is known.
    fn add_wait(&mut self, waited: Duration, peer: Option<usize>);
}

/// How long a step has been stalled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StallLength {
    /// Spinning has only just ended.
    Short,
    /// The wait has lasted long enough for an inquiry into its cause.
    Long,
}

/// A send or a receive that waits.
pub struct Unfinished<'a> {
    pub peer: usize,
    /// Whether something that the peer sent before it went may still be on its way.
    pub may_deliver_late: bool,
    /// Why the connection to the peer ended, if it has.
    pub ended: Option<&'a io::Error>,
}

/// One unbroken wait, which ends whenever a transfer moves.
#[derive(Default)]
struct Stall<'a> {
    /// What the attempts so far have cost, toward [`SPINS`].
    spins: u32,
    /// Set once spinning is over. A wait that ends before then never reads the clock.
    timed: Option<TimedStall<'a>>,
}

/// The state of a wait that has outlasted its spinning.
struct TimedStall<'a> {
    clock: Deadline,
    /// The length of the wait at the last review.
    waited: Duration,
    /// The value of `waited` at the last look for an interrupt.
    interrupt_checked_at: Duration,
    /// The value of `waited` at which to inquire again why the wait goes on.
    inquiry_due_at: Duration,
    /// How many alarms the control plane had raised at the last review.
    alarms: u64,
    inquiry: Inquiry,
    /// Shows the wait to the control plane, once it has lasted for [`YIELDING`].
    shown: Option<LongWait<'a>>,
    /// Whether peers have been asked to wake this rank.
    has_asked_for_wake: bool,
    /// The ticket for the next sleep, from the request for a wake until that sleep.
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
            Progress::Done => {
                stall.end(step);
                return Ok(());
            }
            Progress::Moved => stall.end(step),
            Progress::Stuck if step.is_cooperative() => stall.give_way(step).await?,
            Progress::Stuck => stall.idle(step)?,
        }
    }
}

impl<'a> Stall<'a> {
    /// Passes the time between two attempts, on a thread that has nothing else to do.
    #[inline]
    fn idle(&mut self, step: &mut impl Step<'a>) -> Result<()> {
        let cost = match step.spin_cost() {
            Some(cost) if self.spins < SPINS => cost,
            _ => return self.yield_or_sleep(step),
        };
        self.spins += cost;
        if self.spins >= SPINS_BEFORE_WAKING {
            step.wake_peers();
        }
        std::hint::spin_loop();
        Ok(())
    }

    #[inline(never)]
    fn yield_or_sleep(&mut self, step: &mut impl Step<'a>) -> Result<()> {
        if self.timed.is_none() {
            step.reconsider_spinning();
            step.note_stall(StallLength::Short);
        }
        let stall = self.review(step)?;
        if let Some(ticket) = stall.ticket.take() {
            step.sleep(ticket, stall.longest_sleep());
            return Ok(());
        }
        if stall.is_young() {
            let has_yielded = step.control().yielding.try_yield();
            if has_yielded {
                return Ok(());
            }
        }
        stall.prepare_to_sleep(step);
        Ok(())
    }

    /// Lets the thread drive its other ranks. A wait that is still young asks to be polled again at once.
    async fn give_way(&mut self, step: &mut impl Step<'a>) -> Result<()> {
        let is_young = self.review(step)?.is_young();
        if !is_young {
            step.pipes().read_ahead();
        }
        let mut has_given_way = false;
        poll_fn(|context| {
            if has_given_way {
                return Poll::Ready(Ok(()));
            }
            has_given_way = true;
            if is_young {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }

    /// Ends the wait, since a transfer has moved.
    #[inline]
    fn end(&mut self, step: &mut impl Step<'a>) {
        step.note_moved();
        self.spins = 0;
        if self.timed.is_some() {
            self.end_timed(step);
        }
    }

    #[inline(never)]
    fn end_timed(&mut self, step: &mut impl Step<'a>) {
        let Some(mut stall) = self.timed.take() else { return };
        if stall.has_asked_for_wake {
            step.set_sleeping(false);
        }
        let since_review = stall.clock.waited(os::now()) - stall.waited;
        step.add_wait(since_review, None);
    }

    /// Advances the stall's clock, and fails if the wait is hopeless, interrupted or overdue.
    fn review(&mut self, step: &mut impl Step<'a>) -> Result<&mut TimedStall<'a>> {
        step.wake_peers();
        let control = step.control();
        let now = os::now();
        let stall = self.timed.get_or_insert_with(|| TimedStall::new(now, control));
        stall.count_wait(step, now);
        stall.inquire_if_due(step)?;
        stall.check_interrupt_if_due(control)?;
        Ok(stall)
    }
}

impl<'a> TimedStall<'a> {
    fn new(now: Instant, control: &Control) -> Self {
        Self {
            clock: Deadline::after(now, control.settings.timeout),
            waited: Duration::ZERO,
            interrupt_checked_at: Duration::ZERO,
            inquiry_due_at: (control.settings.timeout / 2).min(Settings::INTERRUPT_PERIOD),
            alarms: 0,
            inquiry: Inquiry::new(now, control.id, &control.timers),
            shown: None,
            has_asked_for_wake: false,
            ticket: None,
        }
    }

    /// Whether the wait is still so short that the cost of being woken from a sleep would matter.
    fn is_young(&self) -> bool {
        self.waited < YIELDING
    }

    /// How long the rank may sleep before it has to inquire, or to show its wait to the control plane.
    fn longest_sleep(&self) -> Duration {
        let until = if self.is_young() { self.inquiry_due_at.min(SHOWN_BY) } else { self.inquiry_due_at };
        until.saturating_sub(self.waited)
    }

    /// Asks the peers to wake this rank. One more attempt must follow before the sleep.
    fn prepare_to_sleep(&mut self, step: &impl Step<'a>) {
        debug_assert!(self.ticket.is_none());
        self.has_asked_for_wake = true;
        self.ticket = Some(step.control().wakeup.ticket());
        step.set_sleeping(true);
        transport::sleep_fence();
        step.pipes().read_ahead();
    }

    /// Puts the time since the last review down to the first awaited peer, and shows a long wait to the control plane.
    fn count_wait(&mut self, step: &mut impl Step<'a>, now: Instant) {
        let awaited = step.unfinished().next().map(|transfer| transfer.peer);
        let waited_before = self.waited;
        self.waited = self.clock.waited(now);
        step.add_wait(self.waited - waited_before, awaited);
        if !self.is_young() {
            let shown = self.shown.get_or_insert_with(|| step.control().begin_long_wait(step.number()));
            shown.set_awaited(awaited);
        }
    }

    /// Asks the control plane whether the wait can still end, after an alarm or when the last answer has run out.
    fn inquire_if_due(&mut self, step: &mut impl Step<'a>) -> Result<()> {
        let control = step.control();
        let alarms = control.alarms();
        if alarms != self.alarms {
            // An alarm is examined only after one more attempt, which should not have to wait out a sleep.
            self.alarms = alarms;
            self.ticket = None;
            self.inquiry_due_at = self.waited;
        } else if self.waited >= self.inquiry_due_at {
            let ask_again_in = control.inquire(&mut self.inquiry, &describe_stall(step, alarms))?;
            step.note_stall(StallLength::Long);
            self.inquiry_due_at = self.waited + ask_again_in.min(Settings::INTERRUPT_PERIOD);
        }
        Ok(())
    }

    fn check_interrupt_if_due(&mut self, control: &Control) -> Result<()> {
        if self.waited - self.interrupt_checked_at >= Settings::INTERRUPT_PERIOD {
            self.interrupt_checked_at = self.waited;
            control.check_interrupt()?;
        }
        Ok(())
    }
}

/// Tells the control plane whom `step` waits for, and what has become of its connections to them.
fn describe_stall<'a>(step: &impl Step<'a>, alarms: u64) -> Stalled {
    let mut call = Stalled { number: step.number(), alarms, ..Stalled::on_ranks(Default::default()) };
    for Unfinished { peer, may_deliver_late, ended } in step.unfinished() {
        call.awaited.insert(peer);
        call.first_awaited.get_or_insert(peer);
        if may_deliver_late {
            call.undrained.insert(peer);
        }
        if call.broken.is_none()
            && let Some(cause) = ended
        {
            call.broken = Some((peer, cause.into()));
        }
    }
    call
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
        let engines = Engine::local(vec![settings; 2]).unwrap();
        let usable = os::usable_processors();
        let first = usable[0];
        let last = usable[usable.len() - 1];
        assert_eq!(spinners(&engines, [first, first]), [false; 2]);
        assert_eq!(spinners(&engines, [first, last]), [first != last; 2]);
    }
}
