//! Runs a group on the caller's thread, in a world that has a GPU or on buffers that are on one.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use super::Executor;
use super::chunks::{self, Chunk};
use super::conveyor::{Cargo, Conveyor, Room};
use super::stream_wait::await_stream;
use crate::Result;
use crate::cuda::{self, Context};
use crate::engine::{Caller, Supply};
use crate::memory::ALIGNMENT;
use crate::operation::{self, Operation, Task};
use crate::os::Turn;

impl Executor {
    /// Runs the collectives among `tasks` in order, and then all the sends and receives at once.
    pub(super) async fn advance(&self, tasks: &[Task<'_>], caller: Caller<'_>) -> Result<()> {
        let engine = &*self.engine;
        if !self.has_gpu() && !tasks.iter().any(Task::on_device) {
            return engine.advance(tasks, caller, None).await;
        }
        engine.admit_group(tasks)?;
        engine.check().map_err(|error| {
            tasks.iter().take(1).fold(error, |error, first| engine.control.turned_away(error, first))
        })?;
        engine.refuse_reentry()?;
        let (transfers, collectives): (Vec<_>, Vec<_>) = tasks.iter().partition(|task| task.is_point_to_point());
        for (index, task) in collectives.iter().enumerate() {
            let outcome = self.run_collective(task, caller).await;
            outcome.map_err(|error| self.give_up(error, &[&collectives[index..], &transfers].concat()))?;
        }
        if transfers.is_empty() {
            return Ok(());
        }
        self.run_transfers(&transfers, caller).await.map_err(|error| self.give_up(error, &transfers))
    }

    /// Fails the communicator in the first of the `unfinished` tasks, and spoils their results.
    fn give_up(&self, error: crate::Error, unfinished: &[&Task<'_>]) -> crate::Error {
        // A call that a signal handler makes inside another is refused, and changes nothing.
        if error.kind() == crate::ErrorKind::InvalidArgument && self.engine.check().is_ok() {
            return error;
        }
        for task in unfinished.iter().filter(|task| task.on_device()) {
            // If this fails too, the context runs nothing more, and so nothing reads the results.
            let _ = spoil(task);
        }
        self.engine.control.fail_in(error, Some(unfinished[0]))
    }

    fn chunks<'a>(&self, task: &Task<'a>) -> Vec<Chunk<'a>> {
        if self.has_gpu() { chunks::cut(task) } else { vec![Chunk::whole(task)] }
    }

    /// The room, with at least `len` bytes. It needs more than usual only where the ranks have not agreed to cut.
    fn take_room(&self, len: usize) -> Result<Turn<'_, Option<Room>>> {
        let mut turn = self.engine.await_turn(&self.room)?;
        if turn.as_ref().is_none_or(|room| room.bytes() < len) {
            let _ignoring = cuda::ignore_captures();
            *turn = Some(Room::new(len.max(Room::BYTES).next_power_of_two())?);
        }
        Ok(turn)
    }

    async fn run_collective(&self, task: &Task<'_>, caller: Caller<'_>) -> Result<()> {
        let engine = &*self.engine;
        let chunks = self.chunks(task);
        if !task.on_device() {
            for chunk in chunks {
                chunk.run(engine, caller).await?;
            }
            return Ok(());
        }
        let cargo = Cargo::new(task, chunks)?;
        let turn = self.take_room(cargo.bytes())?;
        let Some(room) = &*turn else { return Ok(()) };
        let mut conveyor = Conveyor::new(cargo, room, 0, room.bytes(), &engine.control);
        while !conveyor.rounds().is_empty() {
            conveyor.fetch()?;
            conveyor.rounds()[0].run(engine, conveyor.pinned(), caller).await?;
            conveyor.deliver()?;
        }
        Ok(())
    }

    async fn run_transfers(&self, transfers: &[&Task<'_>], caller: Caller<'_>) -> Result<()> {
        let engine = &*self.engine;
        if !transfers.iter().any(|task| task.on_device()) {
            let chunks = transfers.iter().flat_map(|task| self.chunks(task));
            return engine.advance(&Vec::from_iter(chunks.map(|chunk| chunk.task)), caller, None).await;
        }
        let transfers = Vec::from_iter(transfers.iter().map(|&task| task.clone()));
        for (from, to) in operation::sends_to_self(&transfers)? {
            self.send_to_self(&transfers[from], &transfers[to])?;
        }
        let mut cargoes = BTreeMap::<_, Vec<_>>::new();
        for task in transfers.iter().filter(|task| task.root != task.world.rank) {
            cargoes.entry(Lane::of(task)).or_default().push(Cargo::new(task, self.chunks(task))?);
        }
        let share = Room::BYTES / cargoes.len().max(1) / ALIGNMENT * ALIGNMENT;
        let share_of = |lane: &Vec<Cargo<'_>>| lane.iter().map(Cargo::bytes).fold(share, usize::max);
        let turn = self.take_room(cargoes.values().map(share_of).sum())?;
        let Some(room) = &*turn else { return Ok(()) };

        let mut lanes = BTreeMap::new();
        let mut on_host = Vec::new();
        let mut offset = 0;
        for (lane, cargoes) in cargoes {
            let len = share_of(&cargoes);
            let conveyors = cargoes.into_iter().map(|cargo| Conveyor::new(cargo, room, offset, len, &engine.control));
            let conveyors = VecDeque::from_iter(conveyors);
            for conveyor in &conveyors {
                on_host.extend(conveyor.rounds().iter().flat_map(|round| round.tasks_on(conveyor.pinned())));
            }
            lanes.insert(lane, conveyors);
            offset += len;
        }
        engine.advance(&on_host, caller, Some(&Lanes(RefCell::new(lanes)))).await
    }

    fn send_to_self(&self, send: &Task<'_>, recv: &Task<'_>) -> Result<()> {
        let finish = |task: &&Task<'_>| {
            cuda::finish(task.stream, task.device_buffer(), &|waited| await_stream(&self.engine.control, waited))
        };
        let on_device = Vec::from_iter([send, recv].into_iter().filter(|task| task.on_device()));
        let Some(carrier) = on_device.last() else {
            recv.recv.copy_from(send.send);
            return Ok(());
        };
        // A copy with memory that is not pinned would wait for the stream with no deadline.
        on_device.iter().try_for_each(finish)?;
        let _entered = Context::of_stream(carrier.stream, carrier.device_buffer(), None)?.enter()?;
        #[allow(unsafe_code)]
        // SAFETY: the stream is idle, and the copy is waited for here.
        unsafe { cuda::copy_with_host(recv.recv, send.send, carrier.stream) }?;
        finish(carrier)
    }
}

/// Has the task's stream fill the results that are on its device with all-ones bytes.
fn spoil(task: &Task<'_>) -> Result<()> {
    let _entered = Context::of_stream(task.stream, task.device_buffer(), None)?.enter()?;
    task.results().filter(|result| result.on_device()).try_for_each(|result| cuda::fill(result, u8::MAX, task.stream))
}

/// The sends to one peer, or the receives from one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Lane {
    peer: usize,
    is_send: bool,
}

impl Lane {
    fn of(task: &Task<'_>) -> Self {
        Self { peer: task.root, is_send: task.operation == Operation::Send }
    }
}

/// Each lane's unfinished tasks. The lanes advance apart, in the order that the peers decide.
struct Lanes<'a>(RefCell<BTreeMap<Lane, VecDeque<Conveyor<'a>>>>);

impl Supply for Lanes<'_> {
    fn begin(&self, task: &Task<'_>) -> Result<()> {
        self.0.borrow_mut().entry(Lane::of(task)).or_default()[0].fetch()
    }

    fn end(&self, task: &Task<'_>) -> Result<()> {
        let mut lanes = self.0.borrow_mut();
        let conveyors = lanes.entry(Lane::of(task)).or_default();
        conveyors[0].deliver()?;
        if conveyors[0].rounds().is_empty() {
            conveyors.pop_front();
        }
        Ok(())
    }
}
