//! The blocking way to stage: the engine itself copies pieces of device buffers, through double-buffered pinned memory.

use std::cell::RefCell;
use std::mem;
use std::ops::Range;

use super::context::Context;
use super::driver::Driver;
use super::memory::{copy, copy_with_host};
use super::pinned::Pinned;
use super::stream::Event;
use super::wait::release;
use crate::Result;
use crate::memory::{Patience, Span, SpanMut, Stager, Stream};

/// A stager for `tracks` sequences of pieces, which pins four pieces for each.
pub(crate) fn stager(tracks: usize, piece_bytes: usize) -> Result<Box<dyn Stager>> {
    Driver::get()?;
    let stride = piece_bytes.next_multiple_of(64);
    let pair = |index: usize| Pair {
        buffers: [2 * index, 2 * index + 1].map(|nth| Bounce { offset: nth * stride, copy: None }),
        current: 0,
    };
    let track = |index| Track { loads: pair(2 * index), ahead: None, stores: pair(2 * index + 1), stored: false };
    let (pinned, tracks) = (Pinned::new(4 * tracks * stride)?, RefCell::new((0..tracks).map(track).collect()));
    Ok(Box::new(CudaStager { tracks, context: RefCell::default(), pinned }))
}

struct CudaStager {
    tracks: RefCell<Vec<Track>>,
    /// That of the last stream.
    context: RefCell<Option<Context>>,
    pinned: Pinned,
}

struct Track {
    loads: Pair,
    /// The addresses of the piece whose copy into the spare load buffer has been started.
    ahead: Option<(Range<usize>, Stream)>,
    stores: Pair,
    /// Whether the current room has been stored, so that the next one is the other buffer.
    stored: bool,
}

/// The engine uses one buffer while the GPU uses the other.
struct Pair {
    buffers: [Bounce; 2],
    current: usize,
}

impl Pair {
    fn current(&mut self) -> &mut Bounce {
        &mut self.buffers[self.current]
    }

    fn spare(&mut self) -> &mut Bounce {
        &mut self.buffers[1 - self.current]
    }

    fn swap(&mut self) {
        self.current = 1 - self.current;
    }
}

/// A bounce buffer: one piece of the pinned memory.
struct Bounce {
    offset: usize,
    copy: Option<LastCopy>,
}

/// The end of the last copy to or from a buffer.
struct LastCopy {
    end: Event,
    maybe_running: bool,
}

impl Bounce {
    fn await_copy(&mut self, patience: Patience<'_>) -> Result<()> {
        if let Some(copy) = self.copy.as_mut().filter(|copy| copy.maybe_running) {
            copy.end.wait(patience)?;
            copy.maybe_running = false;
        }
        Ok(())
    }
}

/// Which way a piece goes.
#[derive(Clone, Copy)]
enum Direction<'a> {
    Load(Span<'a>),
    Store(SpanMut<'a>),
}

impl Stager for CudaStager {
    fn load(&self, track: usize, piece: Span, next: Span, stream: Stream, patience: Patience) -> Result<SpanMut<'_>> {
        let Track { loads, ahead, .. } = &mut self.tracks.borrow_mut()[track];
        let is_fetched = ahead.take() == Some((piece.addresses(), stream));
        loads.swap();
        // In the middle of a sequence, the buffers' last copies are on this stream, which keeps them in order.
        if !is_fetched {
            loads.buffers.iter_mut().try_for_each(|buffer| buffer.await_copy(patience))?;
            self.start(loads.current(), Direction::Load(piece), stream)?;
        }
        self.start(loads.spare(), Direction::Load(next), stream)?;
        loads.current().await_copy(patience)?;
        *ahead = Some((next.addresses(), stream)).filter(|_| !next.is_empty());
        Ok(self.host(loads.current(), piece.len()))
    }

    fn room(&self, track: usize, len: usize, patience: Patience) -> Result<SpanMut<'_>> {
        let Track { stores, stored, .. } = &mut self.tracks.borrow_mut()[track];
        if mem::take(stored) {
            stores.swap();
        }
        stores.current().await_copy(patience)?;
        Ok(self.host(stores.current(), len))
    }

    fn store(&self, track: usize, piece: SpanMut, stream: Stream) -> Result<()> {
        self.overwrite(*piece);
        let Track { stores, stored, .. } = &mut self.tracks.borrow_mut()[track];
        *stored = true;
        self.start(stores.current(), Direction::Store(piece), stream)
    }

    fn store_loaded(&self, track: usize, piece: SpanMut, stream: Stream) -> Result<()> {
        self.overwrite(*piece);
        self.start(self.tracks.borrow_mut()[track].loads.current(), Direction::Store(piece), stream)
    }

    fn copy(&self, to: SpanMut, from: Span, stream: Stream) -> Result<()> {
        self.overwrite(*to);
        let _entered = self.context_for(stream, *to)?.enter()?;
        copy(to, from, stream)
    }
}

impl CudaStager {
    fn host(&self, buffer: &Bounce, len: usize) -> SpanMut<'_> {
        self.pinned.span().part(buffer.offset, len)
    }

    /// Forgets what was fetched ahead from memory that is about to change.
    fn overwrite(&self, written: Span) {
        let written = written.addresses();
        for track in self.tracks.borrow_mut().iter_mut() {
            track.ahead.take_if(|(piece, _)| piece.start < written.end && written.start < piece.end);
        }
    }

    fn context_for(&self, stream: Stream, buffer: Span) -> Result<Context> {
        let mut last = self.context.borrow_mut();
        let context = Context::of_stream(stream, buffer, last.as_ref())?;
        Ok(last.insert(context).clone())
    }

    /// Starts a copy in the context of the caller's stream.
    fn start(&self, buffer: &mut Bounce, direction: Direction, stream: Stream) -> Result<()> {
        let (piece, (to, from)) = match direction {
            Direction::Load(piece) => (piece, (self.host(buffer, piece.len()), piece)),
            Direction::Store(piece) => (*piece, (piece, *self.host(buffer, piece.len()))),
        };
        if piece.is_empty() {
            return Ok(());
        }
        let context = self.context_for(stream, piece)?;
        let _entered = context.enter()?;
        self.pinned.pin(&context)?;
        let end = match buffer.copy.take() {
            Some(last) if *last.end.context() == context => last.end,
            _ => Event::new(&context)?,
        };
        // SAFETY: the pinned memory is freed only after the event that follows.
        unsafe { copy_with_host(to, from, stream) }?;
        buffer.copy.insert(LastCopy { end, maybe_running: true }).end.record(stream)
    }
}

impl Drop for CudaStager {
    fn drop(&mut self) {
        let buffers = self.tracks.take().into_iter().flat_map(|track| [track.loads.buffers, track.stores.buffers]);
        let copies = buffers.flatten().filter_map(|buffer| buffer.copy).map(|copy| copy.end).collect();
        release(Retired { copies, _pinned: mem::take(&mut self.pinned) });
    }
}

/// Pinned memory that the last stores may still be reading.
struct Retired {
    copies: Vec<Event>,
    _pinned: Pinned,
}

impl Drop for Retired {
    fn drop(&mut self) {
        for end in &self.copies {
            // After an error the context runs nothing more.
            let _ = end.wait(&|_| Ok(()));
        }
    }
}
