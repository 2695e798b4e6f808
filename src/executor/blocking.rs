//! Runs a group on the caller's thread, in a world that has a GPU or on buffers that are on one.

use super::Executor;
use super::card::Outcome;
use super::chunks::{self, Chunk};
use super::conveyor::{Cargo, Conveyor, Room};
use crate::cuda::{self, Context};
use crate::engine::Caller;
use crate::operation::Task;
use crate::os::Turn;
use crate::{Error, ErrorKind, Result};

impl Executor {
    /// Runs the collectives among `tasks` in order, and then all the sends and receives at once.
    pub(super) async fn advance(&self, tasks: &[Task<'_>], caller: Caller<'_>) -> Result<()> {
        let engine = &*self.engine;
        if !self.has_gpu() && !tasks.iter().any(Task::on_device) {
            return engine.advance(tasks, caller, None).await;
        }
        engine.admit_group(tasks)?;
        engine
            .check()
            .map_err(|error| tasks.iter().take(1).fold(error, |error, first| engine.turned_away(error, first)))?;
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
    fn give_up(&self, error: Error, unfinished: &[&Task<'_>]) -> Error {
        // A call that a signal handler makes inside another is refused, and changes nothing.
        if error.kind() == ErrorKind::InvalidArgument && self.engine.check().is_ok() {
            return error;
        }
        for task in unfinished.iter().filter(|task| task.on_device()) {
            // If this fails too, the context runs nothing more, and so nothing reads the results.
            let _ = spoil(task);
        }
        self.engine.fail_in(error, Some(unfinished[0]))
    }

    pub(super) fn chunks<'a>(&self, task: &Task<'a>) -> Vec<Chunk<'a>> {
        if self.has_gpu() { chunks::cut(task) } else { vec![Chunk::whole(task)] }
    }

    /// A room with at least `len` bytes.
    pub(super) fn take_room(&self, len: usize) -> Result<Turn<'_, Option<Room>>> {
        let room = if len > Room::BYTES { &self.oversized_room } else { &self.room };
        let mut turn = self.engine.await_turn(room)?;
        if turn.as_ref().is_none_or(|room| room.bytes() < len) {
            let _ignoring = cuda::ignore_captures();
            *turn = Some(Room::new(len.max(Room::BYTES).next_power_of_two())?);
        }
        Ok(turn)
    }

    async fn run_collective(&self, task: &Task<'_>, caller: Caller<'_>) -> Result<()> {
        let engine = &*self.engine;
        if self.try_on_card(task, caller).await? == Outcome::Enqueued {
            return Ok(());
        }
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
        let mut conveyor = Conveyor::new(cargo, room, 0, room.bytes(), engine);
        while !conveyor.rounds().is_empty() {
            conveyor.fetch()?;
            conveyor.rounds()[0].run(engine, conveyor.pinned(), caller).await?;
            conveyor.deliver()?;
        }
        Ok(())
    }

    async fn try_on_card(&self, task: &Task<'_>, caller: Caller<'_>) -> Result<Outcome> {
        let engine = &*self.engine;
        let Some(card) = self.card.get().filter(|card| card.takes(task)) else { return Ok(Outcome::MustBeStaged) };
        if let Some(table) = card.table(task) {
            return table.run(task, engine, caller).await;
        }
        let context = task.is_wholly_on_device().then(|| Context::of_stream(task.stream, task.device_buffer(), None));
        let context = context.transpose()?.filter(Context::is_primary);
        match card.passage(task, context.as_ref(), false) {
            Some(passage) if passage.is_taken(engine, caller).await? => {
                passage.run(engine, caller).await.map(|()| Outcome::Enqueued)
            }
            _ => Ok(Outcome::MustBeStaged),
        }
    }
}

/// Has the task's stream fill the results that are on its device with all-ones bytes.
fn spoil(task: &Task<'_>) -> Result<()> {
    let _entered = Context::of_stream(task.stream, task.device_buffer(), None)?.enter()?;
    task.results().filter(|result| result.on_device()).try_for_each(|result| cuda::fill(result, u8::MAX, task.stream))
}
