//! Collectives among ranks that are threads of one process, and so can reach each other's device buffers.
//!
//! Each rank submits its side of the call and passes a barrier. The first rank past it puts the work of all on its own
//! stream. Events order that stream after the others, and them after it. Every event is recorded before it is waited
//! for, so no stream waits for the host, and CUDA sees the whole order.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::direct_send::{DirectSends, peer_gave_up};
use crate::cuda::{self, Context, Event, FoldKernel, KernelJob};
use crate::engine::{Caller, Engine};
use crate::executor::{chunks, schedule};
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::{Operation, Pattern, Task};
use crate::os::{lock, random};
use crate::{DataType, Op, Result};

/// Where the ranks that are still joining find their shared state, by its random name.
static JOINING: Mutex<BTreeMap<[u8; 16], Arc<GpuThreads>>> = Mutex::new(BTreeMap::new());

/// The state that all the ranks of a communicator share.
pub(in crate::executor) struct GpuThreads {
    collective: Mutex<ThreadCollective>,
    direct_sends: DirectSends,
}

/// The collective that the ranks are making.
struct ThreadCollective {
    ranks: Vec<RankCall>,
    /// Made at first need.
    launcher: Option<KernelLauncher>,
    /// Whether the log has been told that the kernel cannot be loaded.
    has_logged: bool,
}

/// One rank's side of the collective.
#[derive(Default)]
struct RankCall {
    /// The rank's task, until some rank takes those of all.
    submitted: Option<SubmittedTask>,
    /// What became of the task, until the rank has looked.
    outcome: Option<Result<GpuOutcome>>,
    /// Marks the end of the work that came before the call on the rank's stream.
    arrived: Option<Event>,
}

enum SubmittedTask {
    OnDevice(Task<'static>),
    /// Some of the rank's buffers are in host memory.
    Elsewhere,
}

// SAFETY: the task holds no closure, and only device spans, which the host never follows.
unsafe impl Send for SubmittedTask {}

struct KernelLauncher {
    kernel: Arc<FoldKernel>,
    /// Marks the end of the last call. It is recorded again only when every rank has made the next.
    done: Event,
}

/// What came of trying to keep a collective on the GPU. It is the same on every rank.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::executor) enum GpuOutcome {
    Enqueued,
    MustBeStaged,
}

impl GpuThreads {
    /// Every rank calls this. All get `None` if any cannot find rank 0's state, as with two copies of the library.
    pub(super) fn join(engine: &Engine) -> Result<Option<Arc<Self>>> {
        let name = random()?;
        let _unlisting = scopeguard::guard((), |()| drop(lock(&JOINING).remove(&name)));
        if engine.world().rank == 0 {
            let ranks = (0..engine.world().ranks).map(|_| RankCall::default()).collect();
            let collective = Mutex::new(ThreadCollective { ranks, launcher: None, has_logged: false });
            lock(&JOINING).insert(name, Arc::new(Self { collective, direct_sends: DirectSends::default() }));
        }
        let first_name = engine.all_gather(Operation::Join, name)?[0];
        let threads = lock(&JOINING).get(&first_name).cloned();
        let found = engine.all_gather(Operation::Join, u8::from(threads.is_some()))?;
        Ok(if found.contains(&0) { None } else { threads })
    }

    pub(super) fn direct_sends(&self) -> &DirectSends {
        &self.direct_sends
    }

    /// Returns when every rank has made the call. Whatever happens, the stream is then behind all work on its buffers.
    pub async fn run(&self, task: &Task<'_>, engine: &Engine, caller: Caller<'_>) -> Result<GpuOutcome> {
        lock(&self.collective).submit(task)?;
        // A panic or an error withdraws the task, and so does dropping this future unfinished.
        let guard = scopeguard::guard((), |()| drop(lock(&self.collective).leave(task)));
        chunks::step(engine, &Task::barrier(task.world, task.call), caller).await?;
        scopeguard::ScopeGuard::into_inner(guard);

        let mut collective = lock(&self.collective);
        // The tasks of the next call cannot all be there before this rank has made it, so these are of this call.
        if collective.ranks.iter().all(|rank| rank.submitted.is_some()) {
            let outcome = collective.launch_all(task);
            for rank in &mut collective.ranks {
                rank.outcome = Some(outcome.clone());
            }
        }
        let outcome = collective.leave(task);
        drop(collective);
        outcome.unwrap_or_else(|| Err(peer_gave_up(engine, "a peer gave up the call")))
    }
}

impl ThreadCollective {
    fn submit(&mut self, task: &Task<'_>) -> Result<()> {
        let own = &mut self.ranks[task.world.rank];
        let Ok(unborrowed) = schedule::without_borrows(task) else {
            own.submitted = Some(SubmittedTask::Elsewhere);
            return Ok(());
        };
        let context = Context::of_stream(task.stream, task.device_buffer(), own.arrived.as_ref().map(Event::context))?;
        match &own.arrived {
            Some(arrived) if *arrived.context() == context => arrived.record(task.stream)?,
            _ => own.arrived = Some(Event::at_end_of(task.stream, &context)?),
        }
        own.submitted = Some(SubmittedTask::OnDevice(unborrowed));
        Ok(())
    }

    /// Ends a rank's part in the call, and has its stream wait for whatever was launched. Gives `None` if the rank's
    /// task was never taken, which it now cannot be.
    fn leave(&mut self, task: &Task<'_>) -> Option<Result<GpuOutcome>> {
        let own = &mut self.ranks[task.world.rank];
        own.submitted = None;
        let outcome = own.outcome.take()?;
        let may_have_launched = !matches!(outcome, Ok(GpuOutcome::MustBeStaged));
        if may_have_launched
            && let Some(launcher) = &self.launcher
            && let Err(error) = launcher.done.hold_back(task.stream)
        {
            return Some(Err(error));
        }
        Some(outcome)
    }

    /// Takes every rank's task, and puts them all on the stream of `own` if their buffers are in one primary context.
    fn launch_all(&mut self, own: &Task<'_>) -> Result<GpuOutcome> {
        let mut tasks = Vec::with_capacity(self.ranks.len());
        for rank in &mut self.ranks {
            if let Some(SubmittedTask::OnDevice(task)) = rank.submitted.take() {
                tasks.push(task);
            }
        }
        if tasks.len() < self.ranks.len() {
            return Ok(GpuOutcome::MustBeStaged);
        }
        debug_assert_eq!(arrivals(&self.ranks).count(), tasks.len());
        let Some(context) = common_primary_context(&self.ranks) else { return Ok(GpuOutcome::MustBeStaged) };
        let KernelLauncher { kernel, done } = match &mut self.launcher {
            Some(launcher) => &*launcher,
            absent => absent.insert(KernelLauncher { done: Event::new(context)?, kernel: FoldKernel::of(context) }),
        };
        let is_loaded = kernel.is_loaded().unwrap_or_else(|reason| {
            if !self.has_logged {
                self.has_logged = true;
                tracing::info!(%reason, "calls are staged, and do not stay on the GPU");
            }
            false
        });
        if !is_loaded || kernel.context() != context {
            return Ok(GpuOutcome::MustBeStaged);
        }

        let _entered = context.enter()?;
        done.hold_back(own.stream)?;
        for (rank, arrived) in arrivals(&self.ranks).enumerate() {
            if rank != own.world.rank {
                arrived.hold_back(own.stream)?;
            }
        }
        let launched = CollectiveLaunch { tasks: &tasks, kernel, stream: own.stream }.run();
        // Even after an error some kernels may have been launched, for which the other ranks' streams must wait.
        done.record(own.stream)?;
        launched?;
        Ok(GpuOutcome::Enqueued)
    }
}

fn arrivals(ranks: &[RankCall]) -> impl Iterator<Item = &Event> {
    ranks.iter().filter_map(|rank| rank.arrived.as_ref())
}

/// The context of every rank's stream, if they have the same one and it is primary.
fn common_primary_context(ranks: &[RankCall]) -> Option<&Context> {
    let context = arrivals(ranks).next()?.context();
    let is_common = arrivals(ranks).all(|arrived| arrived.context() == context);
    if context.is_primary() && is_common { Some(context) } else { None }
}

/// Turns every rank's side of one collective into launches of the kernel.
struct CollectiveLaunch<'a> {
    /// By rank.
    tasks: &'a [Task<'static>],
    kernel: &'a FoldKernel,
    stream: Stream,
}

impl CollectiveLaunch<'_> {
    fn run(&self) -> Result<()> {
        debug_assert!(self.tasks.iter().enumerate().all(|(rank, task)| task.world.rank == rank));
        let first = &self.tasks[0];
        let description = first.operation.describe();
        match (description.pattern, first.arithmetic()) {
            (Pattern::Reduction, Some((data_type, op))) => self.reduce(data_type, op),
            (Pattern::ScatteredReduction, Some((data_type, op))) => self.reduce_scatter(data_type, op),
            (Pattern::Prefix, Some((data_type, op))) => self.scan(data_type, op),
            _ if first.operation == Operation::AllToAll => self.all_to_all(),
            _ if description.send.is_per_rank() => self.scatter(first.root),
            _ => self.replicate(),
        }
    }

    fn reduce(&self, data_type: DataType, op: Op) -> Result<()> {
        let inputs = Vec::from_iter(self.tasks.iter().map(|task| task.send));
        let outputs = Vec::from_iter(self.tasks.iter().map(|task| task.recv).filter(|output| !output.is_empty()));
        self.launch(KernelJob::reduce(data_type, op, &inputs, &outputs))
    }

    fn reduce_scatter(&self, data_type: DataType, op: Op) -> Result<()> {
        for task in self.tasks {
            self.launch(KernelJob::reduce(data_type, op, &self.inputs_for(task.world.rank), &[task.recv]))?;
        }
        Ok(())
    }

    fn scan(&self, data_type: DataType, op: Op) -> Result<()> {
        // From the last rank down, since a result may replace an input that only the later ranks need.
        for task in self.tasks.iter().rev() {
            let inputs = self.inputs_for(task.world.rank);
            self.launch(KernelJob::prefix(data_type, op, &inputs[..task.prefix_len()], task.recv))?;
        }
        Ok(())
    }

    fn all_to_all(&self) -> Result<()> {
        for rank in 0..self.tasks.len() {
            self.copy(self.input(rank, rank), [self.output(rank, rank)])?;
            // A pair's two blocks move in one launch, since in place each overwrites the other.
            for peer in 0..rank {
                let inputs = [self.input(rank, peer), self.input(peer, rank)];
                let outputs = [self.output(rank, peer), self.output(peer, rank)];
                self.launch(KernelJob::swap(inputs, outputs))?;
            }
        }
        Ok(())
    }

    fn scatter(&self, root: usize) -> Result<()> {
        for rank in 0..self.tasks.len() {
            self.copy(self.input(root, rank), [self.output(root, rank)])?;
        }
        Ok(())
    }

    /// Copies each rank's whole input to every rank that receives it, as in a broadcast or a gather.
    fn replicate(&self) -> Result<()> {
        for (sender, task) in self.tasks.iter().enumerate() {
            self.copy(task.send, (0..self.tasks.len()).map(|receiver| self.output(sender, receiver)))?;
        }
        Ok(())
    }

    /// What `sender` has for `receiver`.
    fn input(&self, sender: usize, receiver: usize) -> Span<'static> {
        self.tasks[sender].blocks(receiver).send
    }

    /// Where `receiver` puts what comes from `sender`.
    fn output(&self, sender: usize, receiver: usize) -> SpanMut<'static> {
        self.tasks[receiver].blocks(sender).recv
    }

    /// What each rank has for `receiver`.
    fn inputs_for(&self, receiver: usize) -> Vec<Span<'static>> {
        (0..self.tasks.len()).map(|sender| self.input(sender, receiver)).collect()
    }

    /// Copies `input` to each of `outputs` that is neither empty nor the input itself.
    fn copy(&self, input: Span<'static>, outputs: impl IntoIterator<Item = SpanMut<'static>>) -> Result<()> {
        let outputs = Vec::from_iter(outputs.into_iter().filter(|output| !output.is_empty() && **output != input));
        self.launch(KernelJob::copy(input, &outputs))
    }

    fn launch(&self, job: KernelJob) -> Result<()> {
        self.kernel.launch(&job, self.stream)
    }
}

impl Drop for KernelLauncher {
    fn drop(&mut self) {
        // After an error the context runs nothing more.
        let _ = self.done.wait(&|_| Ok(()));
    }
}

impl Drop for ThreadCollective {
    fn drop(&mut self) {
        if let Some(launcher) = self.launcher.take() {
            cuda::release(launcher);
        }
    }
}
