//! A communicator's gates and pinned memory, and the two sides of a call's rounds: the stream's and the host's.
#![allow(unsafe_code)]

use std::fs::File;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use super::card::{Handover, Passage, Scratch};
use super::queue::{Order, Queue};
use super::round::Round;
use super::schedule::{Leg, Schedule};
use super::stream_wait::await_stream;
use crate::Result;
use crate::cuda::{self, Context, Event, FoldKernel, Gates, Pinned, Signals};
use crate::engine::{Caller, Engine, Registration, block_on};
use crate::memory::{Segment, SpanMut, Stream};

/// Jobs and graphs share it, and any thread may drop it.
pub(super) struct StagingArea(ManuallyDrop<Resources>);

pub(super) struct Resources {
    gates: Gates,
    last_call: Arc<Event>,
    /// The same within one capture, where it stands for an edge of the graph.
    last_captured: Event,
    /// Joins the streams of a group.
    link: Event,
    /// The room as the engine knows it, if it is shared. A failure detaches that mapping, and never the gates' own.
    shared_room: Option<Arc<Segment>>,
    /// Lets streams through the gates of calls that have failed.
    aftermath: Queue,
    /// Keeps the kernel loaded, so that no communicator has to load it while a stream waits at these gates.
    _kernel: Arc<FoldKernel>,
}

/// Staging memory that the other ranks can reach, so that the engine works on the streams' copies where they are.
pub(super) struct SharedRoom {
    memory: Arc<Segment>,
    file: Arc<File>,
    _window: Registration,
}

impl SharedRoom {
    /// Every rank calls this. `None` on all if the ranks cannot share memory, or are short of it.
    pub fn allocate(engine: &Engine) -> Result<Option<Self>> {
        match engine.allocate_window_with_file(Gates::ROOM_BYTES) {
            Ok((memory, window)) => Ok(window.map(|(_window, file)| Self { memory, file, _window })),
            Err(_) => engine.check_so_far().map(|()| None),
        }
    }
}

impl StagingArea {
    /// The error is `Unavailable` if the driver has no gates.
    pub fn new(context: &Context, room: Option<&SharedRoom>) -> Result<Self> {
        let (_ignoring, event) = (cuda::ignore_captures(), || Event::new(context));
        let (last_call, last_captured, link) = (Arc::new(event()?), event()?, event()?);
        // SAFETY: a shared room is made for this, and a communicator has one staging area.
        let pinned =
            room.map_or_else(|| Pinned::new(Gates::ROOM_BYTES), |room| unsafe { Pinned::of_file(&room.file) })?;
        let gates = Gates::new(context, pinned)?;
        let shared_room = room.map(|room| room.memory.clone());
        let aftermath = Queue::new();
        Ok(Self(ManuallyDrop::new(Resources {
            gates,
            last_call,
            last_captured,
            link,
            shared_room,
            aftermath,
            _kernel: FoldKernel::of(context),
        })))
    }

    pub fn context(&self) -> &Context {
        self.gates.context()
    }

    pub fn last_call(&self) -> &Arc<Event> {
        &self.last_call
    }

    /// Has the first of `streams` wait for the others, and for the call before.
    pub fn begin(&self, streams: &[Stream], is_captured: bool, was_last_call_too: bool) -> Result<()> {
        for &other in &streams[1..] {
            self.link.record(other)?;
            self.link.hold_back(streams[0])?;
        }
        match is_captured {
            true if was_last_call_too => self.last_captured.hold_back(streams[0]),
            true => self.last_call.hold_back_at_launch(streams[0]),
            false => self.last_call.hold_back(streams[0]),
        }
    }

    /// Puts the work and the gates on the first of `streams`, and has the others wait for them.
    pub fn enqueue(&self, schedule: &Schedule, streams: &[Stream], is_captured: bool) -> Result<()> {
        let stream = streams[0];
        for leg in &schedule.legs {
            match leg {
                Leg::Staged(rounds) => self.enqueue_rounds(rounds, stream)?,
                Leg::OnCard(passage) => self.enqueue_passage(passage, stream)?,
                Leg::HandedOver(handover) => self.enqueue_handover(handover, stream)?,
            }
            if let (Some(scratch), false) = (leg.scratch(), is_captured) {
                scratch.last_use().record(stream)?;
            }
        }
        if streams.len() > 1 {
            self.link.record(stream)?;
        }
        streams[1..].iter().try_for_each(|&other| self.link.hold_back(other))
    }

    fn enqueue_passage(&self, passage: &Passage<'_>, stream: Stream) -> Result<()> {
        for number in 0..passage.pieces() {
            passage.fill(number, stream)?;
            self.gates.enqueue(stream, Signals { reached: Some(number), pass: Some(number) })?;
            passage.read(number, stream)?;
        }
        Ok(())
    }

    fn enqueue_handover(&self, handover: &Handover, stream: Stream) -> Result<()> {
        for number in 0..handover.meetings() {
            handover.prepare(number, stream)?;
            self.gates.enqueue(stream, Signals { reached: Some(number), pass: Some(number) })?;
        }
        Ok(())
    }

    /// Loads run as far ahead as they can, so that the engine has its next round when it ends one.
    fn enqueue_rounds(&self, rounds: &[Round<'_>], stream: Stream) -> Result<()> {
        // SAFETY: only the stream's copies use it here.
        let pinned = unsafe { self.gates.room() };
        let mut loaded = 0;
        let mut reached = None;
        for (number, round) in rounds.iter().enumerate() {
            while Round::may_load(rounds, number, loaded) {
                self.gates.enqueue(stream, Signals { reached, pass: None })?;
                // SAFETY: the pinned memory is freed only after the last call.
                unsafe { rounds[loaded].load(pinned, stream) }?;
                reached = Some(loaded);
                loaded += 1;
            }
            self.gates.enqueue(stream, Signals { reached: reached.take(), pass: Some(number) })?;
            // SAFETY: as above.
            unsafe { round.store(pinned, stream) }?;
        }
        Ok(())
    }

    pub fn end(&self, stream: Stream, is_captured: bool) -> Result<()> {
        if !is_captured {
            return self.last_call.record(stream);
        }
        self.last_call.record_at_launch(stream)?;
        self.last_captured.record(stream)
    }

    /// Runs each round as the stream reaches it, and counts them in `served`. This never calls the driver.
    pub fn serve(&self, schedule: &Schedule, engine: &Engine, served: &mut usize) -> Result<()> {
        // SAFETY: the stream leaves a round's part of the room alone until its gate opens.
        let room = unsafe {
            let whole = |room: &Arc<Segment>| SpanMut::host(room.start(), room.addresses().len());
            self.shared_room.as_ref().map_or(self.gates.room(), whole)
        };
        for (leg, number) in schedule.gates() {
            cuda::poll_until(&|waited| await_stream(engine, waited), || Ok(self.gates.is_reached(number)))?;
            let caller = Caller::Alone(None);
            match leg {
                Leg::Staged(rounds) => block_on(rounds[number].run(engine, room, caller))?,
                Leg::OnCard(passage) => {
                    if number == 0 {
                        block_on(passage.is_taken(engine, caller))?;
                    }
                    block_on(passage.meet(engine, caller))?;
                }
                Leg::HandedOver(handover) => handover.meet(engine)?,
            }
            self.gates.open(number);
            *served += 1;
        }
        Ok(())
    }

    /// Has the stream store all-ones bytes in the rounds after the `served` ones. It returns at once, though the stream
    /// may have other work to do first. No round may be served after this.
    pub fn spoil(self: &Arc<Self>, schedule: Arc<Schedule>, served: usize) {
        if self.aftermath.start().is_err() {
            return self.open_for_good(&schedule);
        }
        let area = self.clone();
        self.aftermath.push(Order::Strict, move || {
            area.spoil_rounds(&schedule, served).unwrap_or_else(|_| area.open_for_good(&schedule));
            None
        });
    }

    /// It has no deadline, since no caller waits for it, and a stream that came after one would store plausible numbers.
    fn spoil_rounds(&self, schedule: &Schedule, served: usize) -> Result<()> {
        for (leg, number) in schedule.gates().skip(served) {
            cuda::poll_until(&|_| Ok(()), || Ok(self.gates.is_open_for_good() || self.gates.is_reached(number)))?;
            // SAFETY: as in `serve`. A peer that still reads the room fails, since this rank never ends the call.
            let room = unsafe { self.gates.room() };
            match leg {
                Leg::Staged(rounds) => rounds[number].spoil(room),
                Leg::OnCard(passage) => passage.scratch().fail(),
                Leg::HandedOver(handover) => handover.scratch().fail(),
            }
            self.gates.open(number);
        }
        Ok(())
    }

    /// For when the stream's work may not be what the rounds say.
    pub fn open_for_good(&self, schedule: &Schedule) {
        schedule.legs.iter().filter_map(Leg::scratch).for_each(Scratch::fail);
        self.gates.open_for_good();
    }
}

impl Deref for StagingArea {
    type Target = Resources;

    fn deref(&self) -> &Resources {
        &self.0
    }
}

impl Drop for StagingArea {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        cuda::release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        // After an error the context runs nothing more.
        let _ = self.last_call.wait(&|_| Ok(()));
    }
}
