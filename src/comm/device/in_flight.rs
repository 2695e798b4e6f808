//! Keeps track of the work that calls have put on streams, until it has run.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::cuda::{self, Capture, Context, Event, poll_until};
use crate::engine::Control;
use crate::memory::Stream;
use crate::operation::Call;
use crate::operation::Task;
use crate::os::lock;
use crate::protocol::Deadline;
use crate::{Error, ErrorKind, Result};

/// Calls on one stream within this time share an event, so that a fast loop needs few.
const BATCH: Duration = Duration::from_millis(10);
/// With more batches than this, finished ones are looked for even if nobody waits.
const TIDY_AT: usize = 16;
/// Added to the timeout, so that a check on the call, which can name the absent rank, reaches its own first.
const DIAGNOSIS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct InFlight(Mutex<Ledger>);

#[derive(Default)]
struct Ledger {
    /// The times here are its readings. Whoever waits for the work, or watches it, reads it often enough.
    clock: Option<Deadline>,
    batches: VecDeque<Batch>,
    spare_events: Vec<Event>,
    /// When a batch last finished, which is when the next one's wait began at the earliest.
    advanced: Duration,
    graphs: Option<Graphs>,
    last_needs_every_rank: bool,
}

/// Work that graphs put on streams, with no call here.
struct Graphs {
    end: Arc<Event>,
    /// The last call that was made, which stands for them.
    call: Call,
    /// The engine's headway, and since when it has been that with a graph running.
    stalled: Option<(u64, Duration)>,
}

struct Batch {
    end: Event,
    stream: Stream,
    began: Duration,
    call: Call,
    /// For sends and receives, the ranks at their other ends.
    peers: Vec<usize>,
}

/// The oldest work that has not finished.
pub(super) struct Oldest {
    pub since: Duration,
    pub waited: Duration,
    pub call: Call,
    pub peers: Vec<usize>,
}

impl InFlight {
    /// Notes that the work of `tasks` is on their streams.
    pub fn record(&self, context: &Context, tasks: &[Task<'_>]) -> Result<()> {
        let on_device = || tasks.iter().filter(|task| task.on_device());
        if on_device().next().map_or(Ok(None), |task| Capture::of(task.stream))?.is_some() {
            return Ok(());
        }
        let mut ledger = lock(&self.0);
        let peers: Vec<_> = on_device().filter(|task| task.is_point_to_point()).map(|task| task.root).collect();
        let mut recorded = None;
        for Task { stream, call, .. } in on_device() {
            if recorded.replace(*stream) != Some(*stream) {
                ledger.record(context, *call, *stream, &peers)?;
            }
        }
        Ok(())
    }

    /// Like [`record`](Self::record), for a call that is no task.
    pub fn record_call(&self, context: &Context, call: Call, stream: Stream) -> Result<()> {
        if Capture::of(stream)?.is_some() {
            return Ok(());
        }
        lock(&self.0).record(context, call, stream, &[])
    }

    /// Whether all the work was seen to finish before any failure, and no graph can add to it.
    pub fn is_empty(&self) -> bool {
        let ledger = lock(&self.0);
        ledger.batches.is_empty() && ledger.graphs.is_none()
    }

    pub fn note_whether_last_needs_every_rank(&self, needs_every_rank: bool) {
        lock(&self.0).last_needs_every_rank = needs_every_rank;
    }

    /// Whether the end of the last call shows that every rank has made it.
    pub fn last_needs_every_rank(&self) -> bool {
        lock(&self.0).last_needs_every_rank
    }

    /// Notes that graphs may be launched at any time, each of which records `end`.
    pub fn watch_graphs(&self, end: &Arc<Event>, call: Call) {
        lock(&self.0).graphs.get_or_insert_with(|| Graphs { end: end.clone(), call, stalled: None }).call = call;
    }

    /// Forgets the work that has finished, provided that `check` still passes afterwards, and gives what is left.
    pub fn oldest(&self, control: &Control, check: &dyn Fn() -> Result<()>) -> Result<Option<Oldest>> {
        let mut ledger = lock(&self.0);
        ledger.advance(check)?;
        let now = ledger.now();
        let oldest = |since, call, peers| Oldest { since, waited: now - since, call, peers };
        if let Some(batch) = ledger.batches.front() {
            return Ok(Some(oldest(ledger.advanced.max(batch.began), batch.call, batch.peers.clone())));
        }
        let Some(Graphs { end, call, stalled }) = &mut ledger.graphs else { return Ok(None) };
        let (is_running, headway) = (!end.is_reached()?, control.headway());
        *stalled = is_running.then(|| stalled.filter(|&(earlier, _)| earlier == headway).unwrap_or((headway, now)));
        Ok(stalled.map(|(_, since)| oldest(since, *call, Vec::new())))
    }

    /// Waits for the work so far. Any error fails the communicator.
    pub fn finish(&self, control: &Control, check: &dyn Fn() -> Result<()>) -> Result<()> {
        let Some(last) = lock(&self.0).batches.back().map(|batch| batch.began) else { return Ok(()) };
        let is_done = || {
            let mut ledger = lock(&self.0);
            ledger.advance(check)?;
            Ok(ledger.batches.front().is_none_or(|batch| batch.began > last))
        };
        let patience = |_| {
            check().and_then(|()| control.check_interrupt())?;
            self.oldest(control, check)?.map_or(Ok(()), |oldest| check_deadline(control, oldest.waited, &oldest.peers))
        };
        poll_until(&patience, is_done).map_err(|error| {
            let call = lock(&self.0).batches.front().map(|batch| batch.call);
            control.fail_in(error, call.as_ref().map(|call| call as _))
        })
    }
}

impl Ledger {
    fn now(&mut self) -> Duration {
        let now = crate::os::now();
        self.clock.get_or_insert(Deadline::never(now)).waited(now)
    }

    fn record(&mut self, context: &Context, call: Call, stream: Stream, peers: &[usize]) -> Result<()> {
        let now = self.now();
        if self.batches.len() > TIDY_AT {
            // Another of the program's streams may be in a capture.
            let _ignoring = cuda::ignore_captures();
            self.advance(&|| Ok(()))?;
        }
        let mut young = self.batches.iter().rev().take_while(|batch| now - batch.began < BATCH);
        match young.find(|batch| batch.stream == stream && batch.peers == peers) {
            Some(batch) if stream != Stream::PER_THREAD => batch.end.record(stream),
            _ => {
                let end = self.spare_events.pop().map_or_else(|| Event::new(context), Ok)?;
                end.record(stream)?;
                self.batches.push_back(Batch { end, stream, began: now, call, peers: peers.to_vec() });
                Ok(())
            }
        }
    }

    fn advance(&mut self, check: &dyn Fn() -> Result<()>) -> Result<()> {
        while self.batches.front().map_or(Ok(false), |batch| batch.end.is_reached())? {
            check()?;
            self.spare_events.extend(self.batches.pop_front().map(|batch| batch.end));
            self.advanced = self.now();
        }
        Ok(())
    }
}

/// Fails if device work that has `waited` this long is overdue, and names the rank that holds it up if one does.
pub(super) fn check_deadline(control: &Control, waited: Duration, peers: &[usize]) -> Result<()> {
    let (timeout, rank) = (control.settings().timeout, control.world().rank);
    if waited < timeout + DIAGNOSIS {
        return Ok(());
    }
    match control.timed_out(peers.iter().copied().find(|&peer| peer != rank)) {
        Some(error) if error.rank() != Some(rank) => Err(error),
        _ => Err(Error::of_rank(
            ErrorKind::Timeout,
            rank,
            format_args!("waited {timeout:?} for NCCL or its CUDA stream"),
        )),
    }
}
