//! Staged calls that are queued in stream order, and return at once.
//!
//! The caller puts a call's copies and [gates](cuda::Gates) on its stream, and a job on the queue's thread does the
//! host's part. For each chunk of the call:
//!
//! ```text
//! stream:  copy the inputs to the host -> reach the gate . . . . . . . . . . . -> copy the results to the device
//! job:                                    wait for that -> run the engine -> open the gate
//! ```
//!
//! After a failure the gates still open, so that the stream does not hang. The results are then all-ones bytes, which
//! are NaN in floating point and so do not pass for an answer.
//!
//! A *group* is the tasks that are queued together as one call. A *capture* is CUDA's recording of a stream's work into
//! a graph. The work does not run then, but at each *replay* of the graph, for which the program makes no call here.
//!
//! An event keeps a communicator's calls in order across streams. Until a call is captured into a graph, that is the
//! order in which they were made, so the caller pushes the job. From then on only the stream knows when a graph is
//! replayed, so the stream pushes the job, by a callback that CUDA calls a *host function*.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use once_cell::sync::OnceCell;

use super::queue::{JobOrder, Queue};
use super::schedule::{BlockingReason, GatedSchedule, ScheduleDraft};
use super::shared_gpu::SharedGpu;
use super::staging_area::{CaptureState, StagingArea, StagingWindow};
use super::stream_wait::await_stream;
use crate::cuda::{self, Capture, Context, Event};
use crate::engine::Engine;
use crate::memory::{Span, Stream};
use crate::operation::{self, Call, Task};
use crate::os::{self, lock};
use crate::protocol::Deadline;
use crate::{ErrorKind, Result};

/// Plans, queues and serves one communicator's gated calls.
pub(super) struct GatedStaging {
    queue: Queue,
    engine: Arc<Engine>,
    /// Staging memory that the other ranks can reach. It is allocated at the join, and holds `None` if the ranks cannot
    /// share memory.
    window: OnceCell<Option<StagingWindow>>,
    /// The gates, the pinned memory and the events. They need a CUDA context, so they are made at the first call that
    /// could use them. This holds `None` if the driver has no gates.
    area: OnceCell<Option<Arc<StagingArea>>>,
    /// The capture of the last call that was captured. The lock is held while any call goes on its stream.
    last_capture: Mutex<Option<Capture>>,
    /// Whether `last_capture` is set, for readers that do not take its lock. It is never cleared.
    has_graphs: AtomicBool,
    has_failed: AtomicBool,
}

/// A group of tasks that has been found fit to be queued behind gates.
pub(crate) struct GatedPlan {
    call: Call,
    draft: ScheduleDraft,
    area: Arc<StagingArea>,
    /// The group's distinct streams. The first carries the work, and the others wait for it.
    streams: Vec<Stream>,
    capture: Option<Capture>,
}

impl GatedPlan {
    /// Whether the two plans, of different communicators, must not both be queued. A stream that they share would run
    /// one after the other, and would deadlock with a rank that has them in the other order. A captured plan never
    /// counts, because a graph cannot replay the thread that would advance both plans together.
    pub fn shares_a_stream_with(&self, other: &Self) -> bool {
        self.capture.is_none() && self.streams.iter().any(|stream| other.streams.contains(stream))
    }
}

/// How a group is to be staged.
pub(super) enum StagingMethod {
    Gated(GatedPlan),
    /// By a thread that waits for the streams and the peers.
    Blocking(BlockingReason),
}

/// What all the streams of a gated group must have in common.
#[derive(Clone, PartialEq)]
struct StreamScope {
    context: Context,
    capture: Option<Capture>,
}

/// A call that is on a stream, with all that its job needs.
#[derive(Clone)]
struct QueuedCall {
    call: Call,
    schedule: Arc<GatedSchedule>,
    area: Arc<StagingArea>,
}

/// Times how long the engine has made no progress and the queue has had no job.
#[derive(Clone, Copy)]
struct IdleTimer {
    /// The engine's count of progress at the last reading.
    progress: u64,
    /// A deadline that never passes. It serves as a stopwatch that leaves out any suspension of the process.
    clock: Deadline,
}

impl GatedStaging {
    pub fn new(queue: Queue, engine: Arc<Engine>) -> Arc<Self> {
        Arc::new(Self {
            queue,
            engine,
            window: OnceCell::new(),
            area: OnceCell::new(),
            last_capture: Mutex::new(None),
            has_graphs: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
        })
    }

    /// Allocates staging memory that the other ranks can reach. Every rank calls this, before any call is planned.
    pub fn allocate_window(&self) -> Result<()> {
        self.window.get_or_try_init(|| StagingWindow::allocate(&self.engine))?;
        Ok(())
    }

    /// Whether a call has been captured, so that a replay may bring work at any time, with no call being made.
    #[inline]
    pub fn has_graphs(&self) -> bool {
        self.has_graphs.load(Ordering::Relaxed)
    }

    /// Whether the job of a queued call has failed.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Acquire)
    }

    fn area(&self) -> Option<&Arc<StagingArea>> {
        self.area.get()?.as_ref()
    }

    /// The event at the end of the last call that was queued or replayed, once a call has been captured into a graph.
    pub fn last_call_if_captured(&self) -> Option<&Arc<Event>> {
        let area = self.area()?;
        if self.has_graphs() { Some(area.last_call()) } else { None }
    }

    /// Decides whether a group can be queued, and puts nothing on any stream. `factors` is empty, or has a span for
    /// each task. That span holds the factor of a pre-multiplied sum, and is empty if there is none to be read.
    pub fn plan(
        &self,
        tasks: &[Task<'_>],
        factors: &[Span<'_>],
        shared_gpu: Option<&SharedGpu>,
    ) -> Result<StagingMethod> {
        use StagingMethod::Blocking;

        // This refuses a send to self that has no matching receive.
        operation::sends_to_self(tasks)?;

        // Only the streams of the tasks with device buffers count. If no task has any, as in the data-free copy of a
        // call on NCCL, the group must still keep its place on its streams, so all of them count.
        let has_device_buffers = tasks.iter().any(Task::on_device);
        let mut streams = Vec::new();
        let mut common_scope = None;
        for task in tasks.iter().filter(|task| task.on_device() || !has_device_buffers) {
            if streams.contains(&task.stream) {
                continue;
            }
            let known_context = self.area().map(|area| area.context());
            let context = Context::of_stream(task.stream, task.device_buffer(), known_context)?;
            let _entered = context.enter()?;
            let scope = StreamScope { context, capture: Capture::of(task.stream)? };
            let first_scope = common_scope.get_or_insert_with(|| scope.clone());
            if *first_scope != scope {
                return Ok(Blocking("its streams are of different contexts or captures"));
            }
            streams.push(task.stream);
        }
        let Some(StreamScope { context, capture }) = common_scope.filter(|scope| scope.context.is_primary()) else {
            return Ok(Blocking("its stream is not of a primary context"));
        };
        if shared_gpu.is_some_and(|gpu| gpu.has_agreed_on_another_context(&context)) {
            return Ok(Blocking("its stream is of another device than the one that the ranks share"));
        }

        let draft = match ScheduleDraft::new(tasks, factors, capture) {
            Ok(draft) => draft,
            Err(reason) => return Ok(Blocking(reason)),
        };
        let Some(area) = self.area.get_or_try_init(|| self.make_area(&context))? else {
            return Ok(Blocking("the CUDA driver cannot make a stream wait for the host"));
        };
        if *area.context() != context {
            return Ok(Blocking("its stream is of another device than that of the communicator's first call"));
        }
        Ok(StagingMethod::Gated(GatedPlan { call: tasks[0].call, draft, area: area.clone(), streams, capture }))
    }

    /// Gives `None` if the driver has no gates.
    fn make_area(&self, context: &Context) -> Result<Option<Arc<StagingArea>>> {
        self.queue.start()?;
        let window = self.window.get().and_then(Option::as_ref);
        match StagingArea::new(context, window) {
            Ok(area) => Ok(Some(Arc::new(area))),
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Queues a call. What `then` puts on the call's streams counts as a part of the call, so the next call waits for
    /// that too. NCCL's own work is launched in this way, behind the gate at which the ranks compare the call. An error
    /// fails the communicator.
    pub fn enqueue(
        self: &Arc<Self>,
        plan: GatedPlan,
        shared_gpu: Option<&SharedGpu>,
        then: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let GatedPlan { call, draft, area, streams, capture } = plan;
        debug_assert!(!streams.is_empty());
        // The two ends of a long send choose between the shared GPU's scratch and staging, and pair their choices by
        // counting. So the lock comes first, to make the order of the choices that of the queuing.
        let mut last_capture = lock(&self.last_capture);
        let chosen = shared_gpu.and_then(|gpu| gpu.scratch_transfer(draft.transfers(), &self.engine, capture));
        // The turn keeps other threads from the scratch until the transfer is on its stream.
        let (scratch_transfer, _scratch_turn) = chosen.unzip();
        let schedule = draft.into_schedule(
            |task| shared_gpu?.scratch_collective(task, Some(area.context()), capture),
            scratch_transfer,
        );
        let queued = QueuedCall { call, schedule: Arc::new(schedule), area };
        self.put_on_streams(&queued, &streams, capture, &mut last_capture, then)
            .map_err(|error| self.engine.fail_in(error, Some(&call)))
    }

    fn put_on_streams(
        self: &Arc<Self>,
        queued: &QueuedCall,
        streams: &[Stream],
        capture: Option<Capture>,
        last_capture: &mut Option<Capture>,
        then: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let area = &queued.area;
        let _entered = area.context().enter()?;
        let capture_state = match capture {
            None => CaptureState::NotCaptured,
            Some(_) if capture == *last_capture => CaptureState::LaterInCapture,
            Some(_) => CaptureState::FirstInCapture,
        };
        if capture.is_some() {
            *last_capture = capture;
        }
        self.has_graphs.store(last_capture.is_some(), Ordering::Relaxed);

        area.begin_call(streams, capture_state)?;
        // The job comes first. The driver blocks a caller whose stream has much work queued, and only the job can open
        // the gates that let this call's work drain.
        self.arrange_job(queued, streams[0], capture)?;
        let enqueued = match area.enqueue(&queued.schedule, streams, capture_state) {
            Ok(()) => then(),
            Err(error) => {
                self.abandon(queued);
                Err(error)
            }
        };
        // The end is marked even after an error, since the staging memory is freed only once that mark is reached.
        let ended = area.end_call(streams[0], capture_state);
        enqueued?;
        ended
    }

    /// Frees a stream that has only a part of a call's work. The stream's gates no longer match the schedule, so all
    /// gates are opened for good. A job does that, so that the earlier calls are served first.
    fn abandon(&self, queued: &QueuedCall) {
        let schedule = queued.schedule.clone();
        let area = queued.area.clone();
        self.queue.push(JobOrder::Overtakable, move || {
            area.open_for_good(&schedule);
            None
        });
    }

    /// Has the job that serves `queued` pushed: at once, or where there are graphs, whenever `stream` gets here.
    fn arrange_job(self: &Arc<Self>, queued: &QueuedCall, stream: Stream, capture: Option<Capture>) -> Result<()> {
        // A graph may outlive the communicator, and must then neither keep it open nor wait for it. So the reference is
        // weak, and a replay that finds the communicator gone gets all-ones bytes from its first gate on.
        let staging = Arc::downgrade(self);
        let queued = queued.clone();
        let push_job = move || match staging.upgrade() {
            Some(staging) => staging.push_job(queued.clone()),
            None => queued.area.spoil(queued.schedule.clone(), 0),
        };
        if self.has_graphs() {
            return cuda::call_from_stream(stream, capture, push_job);
        }
        push_job();
        Ok(())
    }

    fn push_job(self: Arc<Self>, queued: QueuedCall) {
        let queue = self.queue.clone();
        queue.push(JobOrder::Overtakable, move || {
            self.serve(&queued);
            None
        });
    }

    /// Does the host's part of a call, on the queue's thread.
    fn serve(&self, queued: &QueuedCall) {
        let QueuedCall { call, schedule, area } = queued;
        let engine = &*self.engine;
        let mut gates_opened = 0;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            engine.check()?;
            area.serve(schedule, engine, &mut gates_opened)
        }));
        let outcome = outcome.unwrap_or_else(|_| Err(engine.aborted("it panicked inside a call")));
        if let Err(error) = outcome {
            // The failure is recorded before any gate opens, so that whoever sees the stream go on finds it.
            engine.fail_in(error, Some(call));
            self.has_failed.store(true, Ordering::Release);
            area.spoil(schedule.clone(), gates_opened);
        }
    }

    /// Waits until the streams have run all the calls and replays so far. With graphs a stream pushes a job only when
    /// it gets there, so an empty queue does not show that the earlier calls have ended.
    pub fn await_graphs(&self) -> Result<()> {
        let Some(last_call) = self.last_call_if_captured() else { return Ok(()) };
        if self.queue.is_current() {
            // The caller is on the queue's thread, so it would wait for jobs that cannot run until it returns.
            return Ok(());
        }
        let engine = &*self.engine;
        engine.check_so_far()?;
        // Asking about an event would otherwise spoil a capture that is under way on another stream.
        let _ignoring = cuda::ignore_captures();
        let timer = Cell::new(IdleTimer { progress: engine.progress_count(), clock: Deadline::never(os::now()) });
        // Only idle time counts, since a job has a deadline of its own, and can name the rank that holds it up.
        let check_wait = |_| {
            let idle_time = self.read_idle_timer(&timer);
            engine.check_interrupt()?;
            await_stream(engine, idle_time)
        };
        engine.fail_on_panic(|| last_call.wait(&check_wait)).map_err(|error| engine.fail(error))
    }

    /// Reads `timer`, and then restarts it if there has been any activity since the last reading.
    fn read_idle_timer(&self, timer: &Cell<IdleTimer>) -> Duration {
        let IdleTimer { progress: earlier_progress, mut clock } = timer.get();
        let idle_time = clock.waited(os::now());
        let progress = self.engine.progress_count();
        let is_idle = progress == earlier_progress && self.queue.pending() == 0;
        if !is_idle {
            clock = Deadline::never(os::now());
        }
        timer.set(IdleTimer { progress, clock });
        idle_time
    }
}
