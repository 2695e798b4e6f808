//! Takes one task through its [rounds](Round) with no gate: the caller's thread waits for the stream itself.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use super::chunks::Chunk;
use super::round::Round;
use super::stream_wait::await_stream;
use crate::Result;
use crate::cuda::{self, Context, Event, Pinned};
use crate::engine::Engine;
use crate::memory::{Span, SpanMut, Stream};
use crate::operation::Task;

/// The host memory of a communicator's blocking calls. It is pinned unless it is [oversized](Self::is_oversized).
pub(super) struct Room(ManuallyDrop<Resources>);

struct Resources {
    pinned: Pinned,
    /// The ends of the copies that earlier tasks have left on their streams.
    unfinished: RefCell<Vec<Event>>,
}

impl Room {
    /// Enough for two chunks to and from every rank.
    pub const BYTES: usize = 8 << 20;

    pub fn new(len: usize) -> Result<Self> {
        Ok(Self(ManuallyDrop::new(Resources { pinned: Pinned::new(len)?, unfinished: RefCell::default() })))
    }

    pub fn bytes(&self) -> usize {
        self.0.pinned.span().len()
    }

    fn is_oversized(&self) -> bool {
        self.bytes() > Self::BYTES
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        cuda::release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        for end in self.unfinished.get_mut() {
            // After an error the context runs nothing more.
            let _ = end.wait(&|_| Ok(()));
        }
    }
}

/// A task's rounds, before they have a part of the room.
pub(super) struct Cargo<'a> {
    rounds: Vec<Round<'a>>,
    stream: Stream,
    /// `None` if the task has no device span.
    context: Option<Context>,
}

impl<'a> Cargo<'a> {
    pub fn new(task: &Task<'a>, chunks: Vec<Chunk<'a>>) -> Result<Self> {
        let context = task.on_device().then(|| Context::of_stream(task.stream, task.device_buffer(), None));
        let rounds = chunks.into_iter().map(|chunk| Round::of_chunk(chunk, Span::EMPTY)).collect();
        Ok(Self { rounds, stream: task.stream, context: context.transpose()? })
    }

    /// The least room that it can do with.
    pub fn bytes(&self) -> usize {
        self.rounds.iter().map(Round::bytes).max().unwrap_or(0)
    }
}

pub(super) struct Conveyor<'a> {
    cargo: Cargo<'a>,
    room: &'a Room,
    pinned: SpanMut<'a>,
    engine: &'a Engine,
    /// The number of the round that is next to be stored.
    current: usize,
    /// The end of the loads of that round, and of each later one that has been begun.
    loads: VecDeque<Event>,
    has_copies_pending: bool,
}

impl<'a> Conveyor<'a> {
    /// It has `len` bytes of `room` from `offset` to itself, from its first fetch until it is done.
    pub fn new(mut cargo: Cargo<'a>, room: &'a Room, offset: usize, len: usize, engine: &'a Engine) -> Self {
        Round::place(&mut cargo.rounds, len);
        let pinned = room.0.pinned.span().part(offset, len);
        Self { cargo, room, pinned, engine, current: 0, loads: VecDeque::new(), has_copies_pending: false }
    }

    pub fn pinned(&self) -> SpanMut<'a> {
        self.pinned
    }

    /// What the engine is to run in those of the rounds that are not yet stored. None has a pre-multiplier.
    pub fn tasks(&self) -> impl Iterator<Item = Task<'a>> {
        self.rounds().iter().flat_map(|round| round.tasks_on(self.pinned))
    }

    /// The rounds that are not yet stored.
    pub fn rounds(&self) -> &[Round<'a>] {
        &self.cargo.rounds[self.current..]
    }

    /// Waits until the engine may run the first of the rounds. Later ones are loaded meanwhile.
    pub fn fetch(&mut self) -> Result<()> {
        let Cargo { rounds, stream, context: Some(context) } = &self.cargo else { return Ok(()) };
        let patience = |waited| await_stream(self.engine, waited);
        let _entered = context.enter()?;
        if self.room.is_oversized() {
            // A copy with memory that is not pinned would wait for the stream with no deadline.
            Event::at_end_of(*stream, context)?.wait(&patience)?;
        } else {
            self.room.0.pinned.pin(context)?;
        }
        if !std::mem::replace(&mut self.has_copies_pending, true) {
            let mut unfinished = self.room.0.unfinished.borrow_mut();
            unfinished.iter().try_for_each(|end| end.wait(&patience))?;
            unfinished.clear();
        }
        while Round::may_load(rounds, self.current, self.current + self.loads.len()) {
            // SAFETY: the room is freed only after the copies, of which `deliver` or `drop` tells it.
            unsafe { rounds[self.current + self.loads.len()].load(self.pinned, *stream) }?;
            self.loads.push_back(Event::at_end_of(*stream, context)?);
        }
        if self.current == 0 && !rounds[0].has_inputs() {
            return Ok(());
        }
        self.loads[0].wait(&patience)
    }

    /// Puts the stores of that round on the stream.
    pub fn deliver(&mut self) -> Result<()> {
        let round = &self.cargo.rounds[self.current];
        self.current += 1;
        let (Some(context), Some(end)) = (&self.cargo.context, self.loads.pop_front()) else { return Ok(()) };
        let _entered = context.enter()?;
        // SAFETY: as in `fetch`.
        unsafe { round.store(self.pinned, self.cargo.stream) }?;
        if self.rounds().is_empty() {
            end.record(self.cargo.stream)?;
            self.room.0.unfinished.borrow_mut().push(end);
            self.has_copies_pending = false;
        }
        Ok(())
    }
}

impl Drop for Conveyor<'_> {
    fn drop(&mut self) {
        if let (true, Some(context)) = (self.has_copies_pending, &self.cargo.context) {
            self.room.0.unfinished.borrow_mut().extend(Event::at_end_of(self.cargo.stream, context));
        }
    }
}
