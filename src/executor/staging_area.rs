//! A communicator's gates and pinned memory, and the two sides of a call's rounds: the stream's and the host's.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use super::schedule::Round;
use crate::Result;
use crate::cuda::{self, Context, Event, Gates, Signal};
use crate::engine::{Engine, Registration};
use crate::memory::{Patience, Segment, Stream};
use crate::operation::Task;

/// Jobs and graphs share it, and any thread may drop it.
pub(super) struct StagingArea(ManuallyDrop<Resources>);

pub(super) struct Resources {
    gates: Gates,
    last_call: Arc<Event>,
    /// The same within one capture, where it stands for an edge of the graph.
    last_captured: Event,
    /// Joins the streams of a group.
    link: Event,
}

/// Staging memory that the other ranks can reach, so that the engine works on the streams' copies where they are.
pub(super) struct SharedRoom {
    memory: Arc<Segment>,
    _window: Registration,
}

impl SharedRoom {
    /// Every rank calls this. `None` on all if the ranks cannot share memory, or are short of it.
    pub fn allocate(engine: &Engine) -> Result<Option<Self>> {
        match engine.allocate_window(Gates::ROOM_BYTES) {
            Ok((memory, window)) => Ok(window.map(|_window| Self { memory, _window })),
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
        let gates = unsafe { Gates::new(context, room.map(|room| room.memory.clone())) }?;
        Ok(Self(ManuallyDrop::new(Resources { gates, last_call, last_captured, link })))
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

    /// Puts the copies and gates on the first of `streams`, and has the others wait for them. Loads run as far
    /// ahead as they can, so that the engine has its next round when it ends one.
    pub fn enqueue(&self, rounds: &[Round], streams: &[Stream]) -> Result<()> {
        // SAFETY: only the stream's copies use it here.
        let (stream, pinned) = (streams[0], unsafe { self.gates.room() });
        // SAFETY: the pinned memory is freed only after the last call.
        let copy = |to, from| unsafe { cuda::copy_with_host(to, from, stream) };
        let (mut loaded, mut reached) = (0, None);
        for (number, round) in rounds.iter().enumerate() {
            let may_load = |loaded: usize| {
                let next = rounds.get(loaded).filter(|_| loaded < number + Gates::COUNT);
                next.filter(|next| !rounds[number..loaded].iter().any(|earlier| next.depends_on(earlier)))
            };
            while let Some(next) = may_load(loaded) {
                self.gates.enqueue(stream, reached.into_iter())?;
                next.loads.iter().map(|load| next.ends(load, pinned)).try_for_each(|(from, to)| copy(to, *from))?;
                reached = Some(Signal::Reach(loaded));
                loaded += 1;
            }
            self.gates.enqueue(stream, reached.take().into_iter().chain([Signal::Pass(number)]))?;
            round.stores.iter().map(|store| round.ends(store, pinned)).try_for_each(|(to, from)| copy(to, *from))?;
        }
        if streams.len() > 1 {
            self.link.record(stream)?;
        }
        streams[1..].iter().try_for_each(|&other| self.link.hold_back(other))
    }

    pub fn end(&self, stream: Stream, is_captured: bool) -> Result<()> {
        if !is_captured {
            return self.last_call.record(stream);
        }
        self.last_call.record_at_launch(stream)?;
        self.last_captured.record(stream)
    }

    /// Has `run` do each round as the stream reaches it. This never calls the driver.
    pub fn serve(&self, rounds: &[Round], patience: Patience, run: impl Fn(&[Task]) -> Result<()>) -> Result<()> {
        for (number, round) in rounds.iter().enumerate() {
            cuda::poll_until(patience, || Ok(self.gates.is_reached(number)))?;
            // SAFETY: the stream leaves this round's room alone until its gate opens.
            run(&round.tasks(unsafe { self.gates.room() }))?;
            self.gates.open(number);
        }
        Ok(())
    }

    /// Only for when no round is being served, or ever will be.
    pub fn open_for_good(&self) {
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
