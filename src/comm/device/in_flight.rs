//! Keeps track of the work that calls have put on streams, until it has run.
//!
//! A call on device buffers returns before its work has run, so its deadline has to be kept by whoever looks later:
//! a caller that synchronizes, or the [watchdog](super::session). Each call leaves an event behind its work, and the
//! oldest event that has not been reached says which call is being waited for, and since when.
//!
//! Such an event, with what is known of its call, is a *mark*. Work that is captured into a CUDA graph gets no mark,
//! because it runs only when the graph is *replayed*. One event that every replay records stands for all of that work.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::cuda::{self, Capture, Context, Event, poll_until};
use crate::engine::Control;
use crate::memory::Stream;
use crate::operation::{Call, Task};
use crate::os::{self, lock};
use crate::protocol::Deadline;
use crate::{Error, ErrorKind, Result};

/// Calls on one stream within this time share an event, so that a fast loop needs few.
const MARK_PERIOD: Duration = Duration::from_millis(10);
/// With more marks than this, a new call first removes the finished ones, so that they do not pile up if nobody waits.
const MAX_UNCHECKED_MARKS: usize = 16;
/// Added to the timeout. The ranks also compare each call on the CPU engine, whose error can name the rank that has not
/// come, so that comparison must time out first.
const DIAGNOSIS_GRACE: Duration = Duration::from_secs(1);

/// Fails if the communicator has failed. An aborted kernel also reaches its event, so work counts as finished only if
/// this check passes after the event was reached.
type FailureCheck<'a> = &'a dyn Fn() -> Result<()>;

/// One communicator's unfinished work on streams.
#[derive(Default)]
pub(super) struct InFlight {
    state: Mutex<InFlightState>,
}

#[derive(Default)]
struct InFlightState {
    /// A deadline that never passes, and starts at its first reading. Every time in this file is a reading of this
    /// clock. It leaves out long gaps between readings, so that a suspended job does not time out. Whoever waits for
    /// the work, or watches it, reads the clock often enough.
    clock: Option<Deadline>,
    /// Oldest first.
    marks: VecDeque<StreamMark>,
    /// The events of finished marks, for reuse.
    spare_events: Vec<Event>,
    /// When a mark was last seen to finish, which is when the next one's wait began at the earliest.
    last_finished_at: Duration,
    /// Set once a call has been captured.
    graphs: Option<GraphWork>,
    /// Only kept here, for [`InFlight::last_needs_every_rank`].
    last_needs_every_rank: bool,
}

/// The end of the work of one or more calls on a stream.
struct StreamMark {
    end: Event,
    stream: Stream,
    /// When the first of the calls was made.
    began: Duration,
    /// The first of the calls.
    call: Call,
    /// For sends and receives, the ranks at their other ends.
    peers: Vec<usize>,
}

/// The work that replays of graphs put on streams, for which no call is made.
struct GraphWork {
    /// Every replay records this event.
    end: Arc<Event>,
    /// The last call that was made, which stands for the replays in errors.
    call: Call,
    /// `None` if no graph was running at the last look.
    stall: Option<GraphStall>,
}

/// A graph has been running since `since`, and all that time the engine's count of progress has been `progress`.
#[derive(Clone, Copy)]
struct GraphStall {
    progress: u64,
    since: Duration,
}

/// The oldest work that has not finished.
pub(super) struct OldestWork {
    /// When its wait began. This tells one wait from the next.
    pub since: Duration,
    pub waited: Duration,
    pub call: Call,
    /// For sends and receives, the ranks at their other ends.
    pub peers: Vec<usize>,
}

impl InFlight {
    /// Notes that the work of `tasks` is on their streams. Work that is being captured does not run yet, and is left
    /// out.
    pub fn record(&self, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let on_device = tasks.iter().filter(|task| task.on_device());
        // NCCL refuses a group whose streams are only partly captured, so the first stream answers for all.
        if let Some(first) = on_device.clone().next()
            && Capture::of(first.stream)?.is_some()
        {
            return Ok(());
        }
        let mut state = lock(&self.state);
        // The `root` of a send or a receive is the rank at its other end.
        let peers: Vec<_> = on_device.clone().filter(|task| task.is_point_to_point()).map(|task| task.root).collect();
        let mut previous_stream = None;
        for task in on_device {
            if previous_stream != Some(task.stream) {
                state.mark(context, task.call, task.stream, &peers)?;
            }
            previous_stream = Some(task.stream);
        }
        Ok(())
    }

    /// Like [`record`](Self::record), for a one-sided call, which has no task because the peers make no matching call.
    pub fn record_call(&self, context: &Context, call: Call, stream: Stream) -> Result<()> {
        if Capture::of(stream)?.is_some() {
            return Ok(());
        }
        lock(&self.state).mark(context, call, stream, &[])
    }

    /// Whether all the work was seen to finish before any failure, and no graph can add to it.
    pub fn is_empty(&self) -> bool {
        let state = lock(&self.state);
        state.marks.is_empty() && state.graphs.is_none()
    }

    /// Sets what [`last_needs_every_rank`](Self::last_needs_every_rank) answers.
    pub fn set_last_needs_every_rank(&self, needs_every_rank: bool) {
        lock(&self.state).last_needs_every_rank = needs_every_rank;
    }

    /// Whether the last call can end on this rank only after every rank has made it. If it has ended, the ranks'
    /// comparison of the call is then about to end too, and is worth waiting for.
    pub fn last_needs_every_rank(&self) -> bool {
        lock(&self.state).last_needs_every_rank
    }

    /// Notes that graphs may be launched at any time, each of which records `end`. `call` has just been made.
    pub fn watch_graphs(&self, end: &Arc<Event>, call: Call) {
        let mut state = lock(&self.state);
        match &mut state.graphs {
            Some(graphs) => graphs.call = call,
            None => state.graphs = Some(GraphWork { end: end.clone(), call, stall: None }),
        }
    }

    /// Forgets the work that has finished, and gives the oldest that is left.
    pub fn oldest(&self, control: &Control, check: FailureCheck<'_>) -> Result<Option<OldestWork>> {
        let mut state = lock(&self.state);
        state.forget_finished(check)?;
        let now = state.now();
        if let Some(mark) = state.marks.front() {
            let since = state.last_finished_at.max(mark.began);
            return Ok(Some(OldestWork { since, waited: now - since, call: mark.call, peers: mark.peers.clone() }));
        }
        match &mut state.graphs {
            Some(graphs) => graphs.look(control, now),
            None => Ok(None),
        }
    }

    /// Waits for the marks that exist now, and not for those that other threads add meanwhile. Replays have no marks,
    /// and are not waited for. Any error fails the communicator.
    pub fn finish(&self, control: &Control, check: FailureCheck<'_>) -> Result<()> {
        let Some(last_began) = lock(&self.state).marks.back().map(|mark| mark.began) else { return Ok(()) };
        let outcome = poll_until(&|_| self.check_wait(control, check), || {
            let mut state = lock(&self.state);
            state.forget_finished(check)?;
            Ok(state.marks.front().is_none_or(|mark| mark.began > last_began))
        });
        outcome.map_err(|error| {
            let call = lock(&self.state).marks.front().map(|mark| mark.call);
            control.fail_in(error, call.as_ref().map(|call| call as &dyn Display))
        })
    }

    /// Fails if a wait for the work must end: on a failure, on an interrupt, or when the oldest work is overdue.
    fn check_wait(&self, control: &Control, check: FailureCheck<'_>) -> Result<()> {
        check()?;
        control.check_interrupt()?;
        match self.oldest(control, check)? {
            Some(oldest) => check_deadline(control, oldest.waited, &oldest.peers),
            None => Ok(()),
        }
    }
}

impl InFlightState {
    fn now(&mut self) -> Duration {
        let now = os::now();
        self.clock.get_or_insert(Deadline::never(now)).waited(now)
    }

    /// Marks the end of the work of `call` on `stream`, by moving a recent mark there or else with a new one.
    fn mark(&mut self, context: &Context, call: Call, stream: Stream, peers: &[usize]) -> Result<()> {
        let now = self.now();
        debug_assert!(self.marks.back().is_none_or(|last| last.began <= now));
        if self.marks.len() > MAX_UNCHECKED_MARKS {
            // Asking about an event would otherwise spoil a capture that is under way on another stream.
            let _ignoring = cuda::ignore_captures();
            // No failure check is needed. This call leaves a mark behind, so a failure still finds work that is not
            // confirmed.
            self.forget_finished(&|| Ok(()))?;
        }
        let mut recent = self.marks.iter().rev().take_while(|mark| now - mark.began < MARK_PERIOD);
        let alike = recent.find(|mark| mark.stream == stream && mark.peers == peers);
        // The handle `PER_THREAD` means a different stream on each thread, so an equal handle does not show that the
        // earlier call was on this stream.
        if let Some(mark) = alike
            && stream != Stream::PER_THREAD
        {
            return mark.end.record(stream);
        }
        let end = match self.spare_events.pop() {
            Some(event) => event,
            None => Event::new(context)?,
        };
        end.record(stream)?;
        self.marks.push_back(StreamMark { end, stream, began: now, call, peers: peers.to_vec() });
        Ok(())
    }

    /// Removes the oldest marks for as long as they have been reached.
    fn forget_finished(&mut self, check: FailureCheck<'_>) -> Result<()> {
        while let Some(oldest) = self.marks.front()
            && oldest.end.is_reached()?
        {
            check()?;
            if let Some(finished) = self.marks.pop_front() {
                self.spare_events.push(finished.end);
            }
            self.last_finished_at = self.now();
        }
        Ok(())
    }
}

impl GraphWork {
    /// The replay that is running, if one is. Replays may follow each other without a pause, so the wait counts only
    /// from the engine's last progress.
    fn look(&mut self, control: &Control, now: Duration) -> Result<Option<OldestWork>> {
        let is_running = !self.end.is_reached()?;
        let progress = control.progress_count();
        if !is_running {
            self.stall = None;
            return Ok(None);
        }
        let since = match self.stall {
            Some(stall) if stall.progress == progress => stall.since,
            _ => now,
        };
        self.stall = Some(GraphStall { progress, since });
        Ok(Some(OldestWork { since, waited: now - since, call: self.call, peers: Vec::new() }))
    }
}

/// Fails if device work that has `waited` this long is overdue, and names the rank that holds it up if one does.
/// `peers` are the other ends of the work's sends and receives.
pub(super) fn check_deadline(control: &Control, waited: Duration, peers: &[usize]) -> Result<()> {
    let timeout = control.settings().timeout;
    let rank = control.world().rank;
    if waited < timeout + DIAGNOSIS_GRACE {
        return Ok(());
    }
    let awaited_peer = peers.iter().copied().find(|&peer| peer != rank);
    // This probes the other ranks. If the search ends at this rank itself, no peer is late, and the fault lies with
    // NCCL or with the stream.
    if let Some(error) = control.timed_out(awaited_peer)
        && error.rank() != Some(rank)
    {
        return Err(error);
    }
    Err(Error::of_rank(ErrorKind::Timeout, rank, format_args!("waited {timeout:?} for NCCL or its CUDA stream")))
}
