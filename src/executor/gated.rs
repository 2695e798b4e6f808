//! Staged calls that are queued in stream order, and return at once.
//!
//! The caller puts a call's copies and [gates](Gates) on its stream. A job on the queue's thread waits for the stream
//! to reach each gate, runs that round on the engine, and opens the gate. After a failure the rounds give all-ones bytes.
//!
//! An event keeps a communicator's calls in order across streams. Until a call is captured into a graph, that is the
//! order in which they were made, so the caller pushes the job. From then on the stream pushes it, by a host function.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use once_cell::sync::OnceCell;

use super::card::{Card, Passage};
use super::queue::{Order, Queue};
use super::schedule::{Draft, Obstacle, Schedule};
use super::staging_area::{SharedRoom, StagingArea};
use super::stream_wait::await_stream;
use crate::cuda::{self, Capture, Context, Event};
use crate::engine::Engine;
use crate::memory::{Span, Stream};
use crate::operation::{self, Call, Task};
use crate::os::{self, lock};
use crate::protocol::Deadline;
use crate::{ErrorKind, Result};

pub(super) struct Gated {
    queue: Queue,
    engine: Arc<Engine>,
    shared_room: OnceCell<Option<SharedRoom>>,
    /// Made at the first call that could use it. `None` if the driver has no gates.
    area: OnceCell<Option<Arc<StagingArea>>>,
    /// Held while a call goes on its stream.
    last_capture: Mutex<Option<Capture>>,
    has_graphs: AtomicBool,
    has_failed: AtomicBool,
}

/// A group that can be queued.
pub(crate) struct Plan {
    call: Call,
    draft: Draft,
    area: Arc<StagingArea>,
    /// The first carries the work, and the others wait for it.
    streams: Vec<Stream>,
    capture: Option<Capture>,
}

impl Plan {
    /// Whether one of the two would wait for the other, though a thread could advance them together.
    pub fn shares_a_stream_with(&self, other: &Self) -> bool {
        self.capture.is_none() && self.streams.iter().any(|stream| other.streams.contains(stream))
    }
}

impl Gated {
    pub fn new(queue: Queue, engine: Arc<Engine>) -> Arc<Self> {
        let (shared_room, area, last_capture, has_graphs, has_failed) = Default::default();
        Arc::new(Self { queue, engine, shared_room, area, last_capture, has_graphs, has_failed })
    }

    /// Every rank calls this, before any call is planned.
    pub fn share_room(&self) -> Result<()> {
        self.shared_room.get_or_try_init(|| SharedRoom::allocate(&self.engine)).map(drop)
    }

    /// Whether a call has been captured, so that calls may come that no thread is seen to make.
    #[inline]
    pub fn has_graphs(&self) -> bool {
        self.has_graphs.load(Ordering::Relaxed)
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Acquire)
    }

    /// Marks the end of the last call that was queued or replayed, once there has been one.
    pub fn last_call(&self) -> Option<&Arc<Event>> {
        Some(self.area.get()?.as_ref()?.last_call())
    }

    pub fn plan(
        &self,
        tasks: &[Task<'_>],
        factors: &[Span<'_>],
        card: Option<&Card>,
    ) -> Result<Result<Plan, Obstacle>> {
        operation::sends_to_self(tasks)?;
        let has_buffers = tasks.iter().any(Task::on_device);
        let (mut streams, mut place) = (Vec::new(), None);
        for task in tasks.iter().filter(|task| task.on_device() || !has_buffers) {
            if streams.contains(&task.stream) {
                continue;
            }
            let known = self.area.get().and_then(Option::as_ref).map(|area| area.context());
            let context = Context::of_stream(task.stream, task.device_buffer(), known)?;
            let _entered = context.enter()?;
            let here = (context, Capture::of(task.stream)?);
            if *place.get_or_insert_with(|| here.clone()) != here {
                return Ok(Err("its streams are of different contexts or captures"));
            }
            streams.push(task.stream);
        }
        let Some((context, capture)) = place.filter(|(context, _)| context.is_primary()) else {
            return Ok(Err("its stream is not of a primary context"));
        };
        if card.is_some_and(|card| card.is_elsewhere_than(&context)) {
            return Ok(Err("its stream is of another device than the one that the ranks share"));
        }
        let draft = match Draft::new(tasks, factors, capture.is_some()) {
            Ok(draft) => draft,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        Ok(match self.area.get_or_try_init(|| self.make_area(&context))? {
            Some(area) if *area.context() == context => {
                Ok(Plan { call: tasks[0].call, draft, area: area.clone(), streams, capture })
            }
            Some(_) => Err("its stream is of another device than that of the communicator's first call"),
            None => Err("the CUDA driver cannot make a stream wait for the host"),
        })
    }

    fn make_area(&self, context: &Context) -> Result<Option<Arc<StagingArea>>> {
        self.queue.start()?;
        match StagingArea::new(context, self.shared_room.get().and_then(Option::as_ref)) {
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(None),
            area => area.map(|area| Some(Arc::new(area))),
        }
    }

    /// Queues a call. What `then` puts on its streams counts as a part of it. An error fails the communicator.
    pub fn enqueue(self: &Arc<Self>, plan: Plan, card: Option<&Card>, then: impl FnOnce() -> Result<()>) -> Result<()> {
        let Plan { call, draft, area, streams, capture } = plan;
        let on_card = |task: &Task<'static>| -> Option<Passage<'static>> {
            card?.passage(task, Some(area.context()), capture.is_some())
        };
        // Sends choose their ways in the order in which they are queued.
        let mut last_capture = lock(&self.last_capture);
        let (handover, _turn) =
            card.and_then(|card| card.handover(&draft.transfers, &self.engine, capture.is_some())).unzip();
        let schedule = Arc::new(draft.schedule(on_card, handover));
        let attempt = || {
            let _entered = area.context().enter()?;
            let is_same_capture = capture.is_some() && *last_capture == capture;
            *last_capture = capture.or(*last_capture);
            self.has_graphs.store(last_capture.is_some(), Ordering::Relaxed);
            area.begin(&streams, capture.is_some(), is_same_capture)?;
            // The job comes first, because a stream with much work queued makes its caller wait.
            self.announce(call, &schedule, &area, streams[0], capture)?;
            let enqueued = area.enqueue(&schedule, &streams, capture.is_some());
            let enqueued = enqueued.inspect_err(|_| self.abandon(&schedule, &area)).and_then(|()| then());
            enqueued.and(area.end(streams[0], capture.is_some()))
        };
        attempt().map_err(|error| self.engine.fail_in(error, Some(&call)))
    }

    /// Frees a stream that has only a part of a call's work, once the earlier jobs have ended.
    fn abandon(&self, schedule: &Arc<Schedule>, area: &Arc<StagingArea>) {
        let schedule = schedule.clone();
        let area = area.clone();
        self.queue.push(Order::Overtakable, move || {
            area.open_for_good(&schedule);
            None
        });
    }

    fn announce(
        self: &Arc<Self>,
        call: Call,
        schedule: &Arc<Schedule>,
        area: &Arc<StagingArea>,
        stream: Stream,
        capture: Option<Capture>,
    ) -> Result<()> {
        // A graph may outlive the communicator, and must then neither keep it open nor wait for it.
        let (gated, schedule, area) = (Arc::downgrade(self), schedule.clone(), area.clone());
        let push = move || {
            let Some(gated) = gated.upgrade() else { return area.spoil(schedule.clone(), 0) };
            let (queue, schedule, area) = (gated.queue.clone(), schedule.clone(), area.clone());
            queue.push(Order::Overtakable, move || {
                gated.serve(call, &schedule, &area);
                None
            });
        };
        if self.has_graphs() {
            return cuda::call_from_stream(stream, capture, push);
        }
        push();
        Ok(())
    }

    fn serve(&self, call: Call, schedule: &Arc<Schedule>, area: &Arc<StagingArea>) {
        let engine = &*self.engine;
        let mut served = 0;
        let attempt = || engine.check().and_then(|()| area.serve(schedule, engine, &mut served));
        let outcome = catch_unwind(AssertUnwindSafe(attempt));
        if let Err(error) = outcome.unwrap_or_else(|_| Err(engine.aborted("it panicked inside a call"))) {
            // Whoever sees the stream go on must find the failure.
            engine.fail_in(error, Some(&call));
            self.has_failed.store(true, Ordering::Release);
            area.spoil(schedule.clone(), served);
        }
    }

    /// Waits for the calls whose jobs their streams have yet to push.
    pub fn await_graphs(&self) -> Result<()> {
        let Some(last_call) = self.last_call().filter(|_| self.has_graphs() && !self.queue.is_current()) else {
            return Ok(());
        };
        self.engine.check_so_far()?;
        let engine = &*self.engine;
        let _ignoring = cuda::ignore_captures();
        let quiet = Cell::new((engine.headway(), Deadline::never(os::now())));
        // A job has a deadline of its own, and can name the rank that holds it up.
        let patience = |_| {
            let (headway, mut clock) = quiet.get();
            let waited = clock.waited(os::now());
            let is_quiet = headway == engine.headway() && self.queue.pending() == 0;
            quiet.set((engine.headway(), if is_quiet { clock } else { Deadline::never(os::now()) }));
            engine.check_interrupt().and_then(|()| await_stream(engine, waited))
        };
        self.engine.fail_on_panic(|| last_call.wait(&patience)).map_err(|error| engine.fail(error))
    }
}
