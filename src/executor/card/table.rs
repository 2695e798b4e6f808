//! Ranks of one process lay their buffers on a table, and one of them puts the work of all on its stream.
//!
//! Events order that stream after the others, and them after it. Every event is recorded before it is waited for, so
//! no stream waits for the host, and CUDA sees the whole order.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::loans::Loans;
use crate::Result;
use crate::cuda::{self, Context, Event, FoldKernel, Job};
use crate::engine::{Caller, Engine};
use crate::executor::{chunks, schedule};
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::{Operation, Pattern, Task};
use crate::os::{lock, random};

/// The tables whose ranks are still joining, by their random names.
static NAMED: Mutex<BTreeMap<[u8; 16], Arc<Table>>> = Mutex::new(BTreeMap::new());

pub(in crate::executor) struct Table {
    state: Mutex<State>,
    pub(super) loans: Loans,
}

struct State {
    seats: Vec<Seat>,
    /// Made at first need.
    equipment: Option<Equipment>,
    has_logged: bool,
}

#[derive(Default)]
struct Seat {
    /// The rank's present call, until some rank takes up all the offers.
    offer: Option<Offer>,
    /// What became of it, until the rank has looked.
    receipt: Option<Result<Outcome>>,
    /// Marks the work before that call on its stream.
    arrived: Option<Event>,
}

enum Offer {
    OnDevice(Task<'static>),
    /// Some of the rank's buffers are in host memory.
    Elsewhere,
}

// SAFETY: the task holds no closure, and only device spans, which the host never follows.
unsafe impl Send for Offer {}

struct Equipment {
    kernel: Arc<FoldKernel>,
    /// Marks the end of the last call. It is recorded again only when every rank has made the next.
    done: Event,
}

/// It is the same on every rank.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::executor) enum Outcome {
    Enqueued,
    MustBeStaged,
}

impl Table {
    /// Every rank calls this. `None` on all if they do not find one table, as when they use two copies of the library.
    pub(super) fn meet(engine: &Engine) -> Result<Option<Arc<Self>>> {
        let name = random()?;
        let _unlisting = scopeguard::guard((), |()| drop(lock(&NAMED).remove(&name)));
        if engine.world().rank == 0 {
            let seats = (0..engine.world().ranks).map(|_| Seat::default()).collect();
            let state = Mutex::new(State { seats, equipment: None, has_logged: false });
            lock(&NAMED).insert(name, Arc::new(Self { state, loans: Loans::default() }));
        }
        let first_name = engine.all_gather(Operation::Join, name)?[0];
        let table = lock(&NAMED).get(&first_name).cloned();
        let found = engine.all_gather(Operation::Join, u8::from(table.is_some()))?;
        Ok(if found.contains(&0) { None } else { table })
    }

    /// Returns when every rank has made the call. Whatever happens, the stream is then behind all work on its buffers.
    pub async fn run(&self, task: &Task<'_>, engine: &Engine, caller: Caller<'_>) -> Result<Outcome> {
        lock(&self.state).lay(task)?;
        // A panic or an error withdraws the offer, and so does dropping this unfinished.
        let guard = scopeguard::guard((), |()| drop(lock(&self.state).leave(task)));
        chunks::step(engine, &Task::barrier(task.world, task.call), caller).await?;
        scopeguard::ScopeGuard::into_inner(guard);

        let mut state = lock(&self.state);
        if state.seats.iter().all(|seat| seat.offer.is_some()) {
            let receipt = state.take_offers(task);
            state.seats.iter_mut().for_each(|seat| seat.receipt = Some(receipt.clone()));
        }
        // The offers of the next call cannot be all there before this rank has made it.
        let receipt = state.leave(task);
        drop(state);
        receipt.unwrap_or_else(|| engine.check().and(Err(engine.aborted("a peer gave up the call"))))
    }
}

impl State {
    fn lay(&mut self, task: &Task<'_>) -> Result<()> {
        let seat = &mut self.seats[task.world.rank];
        let Ok(detached) = schedule::detached(task) else {
            seat.offer = Some(Offer::Elsewhere);
            return Ok(());
        };
        let context = Context::of_stream(task.stream, task.device_buffer(), seat.arrived.as_ref().map(Event::context))?;
        match &seat.arrived {
            Some(arrived) if *arrived.context() == context => arrived.record(task.stream)?,
            _ => seat.arrived = Some(Event::at_end_of(task.stream, &context)?),
        }
        seat.offer = Some(Offer::OnDevice(detached));
        Ok(())
    }

    /// `None` if the rank's offer was never taken up, which it now cannot be.
    fn leave(&mut self, task: &Task<'_>) -> Option<Result<Outcome>> {
        let seat = &mut self.seats[task.world.rank];
        seat.offer = None;
        let receipt = seat.receipt.take()?;
        match &self.equipment {
            Some(Equipment { done, .. }) if !matches!(receipt, Ok(Outcome::MustBeStaged)) => {
                Some(done.hold_back(task.stream).and(receipt))
            }
            _ => Some(receipt),
        }
    }

    /// Puts every rank's call on the stream of `own`, if all their buffers are in one primary context.
    fn take_offers(&mut self, own: &Task<'_>) -> Result<Outcome> {
        let mut tasks = Vec::with_capacity(self.seats.len());
        for seat in &mut self.seats {
            if let Some(Offer::OnDevice(task)) = seat.offer.take() {
                tasks.push(task);
            }
        }
        let arrivals = || self.seats.iter().filter_map(|seat| seat.arrived.as_ref());
        let Some(context) = arrivals().next().map(Event::context) else { return Ok(Outcome::MustBeStaged) };
        if tasks.len() < self.seats.len() || !context.is_primary() || arrivals().any(|each| each.context() != context) {
            return Ok(Outcome::MustBeStaged);
        }
        let Equipment { kernel, done } = match &mut self.equipment {
            Some(equipment) => &*equipment,
            absent => absent.insert(Equipment { done: Event::new(context)?, kernel: FoldKernel::of(context) }),
        };
        let is_loaded = kernel.is_loaded().unwrap_or_else(|reason| {
            if !std::mem::replace(&mut self.has_logged, true) {
                tracing::info!(%reason, "calls are staged, and do not stay on the GPU");
            }
            false
        });
        if !is_loaded || kernel.context() != context {
            return Ok(Outcome::MustBeStaged);
        }

        let _entered = context.enter()?;
        done.hold_back(own.stream)?;
        for (rank, arrived) in arrivals().enumerate() {
            if rank != own.world.rank {
                arrived.hold_back(own.stream)?;
            }
        }
        let launched = launch(&tasks, kernel, own.stream);
        done.record(own.stream).and(launched).map(|()| Outcome::Enqueued)
    }
}

/// Does the call of which `tasks` has each rank's side.
fn launch(tasks: &[Task<'static>], kernel: &FoldKernel, stream: Stream) -> Result<()> {
    let launch = |job: Job| kernel.launch(&job, stream);
    let description = tasks[0].operation.describe();
    let inputs_for = |rank| Vec::from_iter(tasks.iter().map(|task| task.blocks(rank).send));
    let block = |from: usize, to: usize| (tasks[from].blocks(to).send, tasks[to].blocks(from).recv);
    match (description.pattern, tasks[0].arithmetic()) {
        (Pattern::Reduction, Some((data_type, op))) => {
            let inputs = Vec::from_iter(tasks.iter().map(|task| task.send));
            let outputs = Vec::from_iter(tasks.iter().map(|task| task.recv).filter(|output| !output.is_empty()));
            launch(Job::reduce(data_type, op, &inputs, &outputs))
        }
        (Pattern::ScatteredReduction, Some((data_type, op))) => tasks
            .iter()
            .try_for_each(|task| launch(Job::reduce(data_type, op, &inputs_for(task.world.rank), &[task.recv]))),
        // From the last rank down, since a result may replace an input that only the later ranks need.
        (Pattern::Prefix, Some((data_type, op))) => tasks.iter().rev().try_for_each(|task| {
            launch(Job::prefix(data_type, op, &inputs_for(task.world.rank)[..task.prefix_len()], task.recv))
        }),
        _ if tasks[0].operation == Operation::AllToAll => (0..tasks.len()).try_for_each(|rank| {
            let (input, output) = block(rank, rank);
            launch(copy(input, [output]))?;
            (0..rank).try_for_each(|peer| {
                let (sent, there) = block(rank, peer);
                let (received, here) = block(peer, rank);
                launch(Job::swap([sent, received], [there, here]))
            })
        }),
        _ if description.send.is_per_rank() => (0..tasks.len()).try_for_each(|rank| {
            let (input, output) = block(tasks[0].root, rank);
            launch(copy(input, [output]))
        }),
        _ => (0..tasks.len())
            .try_for_each(|from| launch(copy(tasks[from].send, (0..tasks.len()).map(|to| block(from, to).1)))),
    }
}

/// Copies `input` to those of `outputs` that want it and are not it.
fn copy(input: Span<'static>, outputs: impl IntoIterator<Item = SpanMut<'static>>) -> Job {
    Job::copy(input, &Vec::from_iter(outputs.into_iter().filter(|output| !output.is_empty() && **output != input)))
}

impl Drop for Equipment {
    fn drop(&mut self) {
        // After an error the context runs nothing more.
        let _ = self.done.wait(&|_| Ok(()));
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.equipment.take().into_iter().for_each(cuda::release);
    }
}
