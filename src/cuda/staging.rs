//! Carries device buffers to the CPU engine and back, through double-buffered pinned memory.

use std::mem;

use super::driver::{Driver, call};
use super::{Context, Event, copy, release};
use crate::Result;
use crate::memory::{Patience, Span, Stager, Stream};

/// A stager for `tracks` sequences of pieces, which pins four pieces for each.
pub(crate) fn stager(tracks: usize, piece_bytes: usize) -> Result<Box<dyn Stager>> {
    Driver::get()?;
    let stride = piece_bytes.next_multiple_of(64);
    let pinned = Pinned::new(4 * tracks * stride);
    let whole = pinned.span;
    let pair = |index: usize| Pair {
        slots: [2 * index, 2 * index + 1].map(|slot| Slot { memory: whole.part(slot * stride, stride), copy: None }),
        current: 0,
    };
    let track = |index| Track { loads: pair(2 * index), ahead: None, stores: pair(2 * index + 1), stored: false };
    Ok(Box::new(Staging { tracks: (0..tracks).map(track).collect(), copier: Copier { context: None, pinned } }))
}

struct Staging {
    tracks: Vec<Track>,
    copier: Copier,
}

struct Track {
    loads: Pair,
    /// The piece whose copy into the spare load slot has been started.
    ahead: Option<(Span, Stream)>,
    stores: Pair,
    /// Whether the current room has been stored, so that the next one is the other slot.
    stored: bool,
}

/// The engine uses one slot while the GPU uses the other.
struct Pair {
    slots: [Slot; 2],
    current: usize,
}

impl Pair {
    fn current(&mut self) -> &mut Slot {
        &mut self.slots[self.current]
    }

    fn spare(&mut self) -> &mut Slot {
        &mut self.slots[1 - self.current]
    }

    fn swap(&mut self) {
        self.current = 1 - self.current;
    }
}

struct Slot {
    memory: Span,
    copy: Option<LastCopy>,
}

/// The end of the last copy to or from a slot.
struct LastCopy {
    end: Event,
    maybe_running: bool,
}

impl Slot {
    fn settle(&mut self, patience: Patience<'_>) -> Result<()> {
        if let Some(copy) = self.copy.as_mut().filter(|copy| copy.maybe_running) {
            copy.end.wait(patience)?;
            copy.maybe_running = false;
        }
        Ok(())
    }
}

impl Stager for Staging {
    fn load(&mut self, track: usize, piece: Span, next: Span, stream: Stream, patience: Patience<'_>) -> Result<Span> {
        let Track { loads, ahead, .. } = &mut self.tracks[track];
        let is_fetched = ahead.take() == Some((piece, stream));
        let mut fetch =
            |slot: &mut Slot, piece| self.copier.start(slot, piece, stream, |host| copy(host, piece, stream));
        loads.swap();
        // In the middle of a sequence, the slots' last copies are on this stream, which keeps them in order.
        if !is_fetched {
            loads.slots.iter_mut().try_for_each(|slot| slot.settle(patience))?;
            fetch(loads.current(), piece)?;
        }
        fetch(loads.spare(), next)?;
        loads.current().settle(patience)?;
        *ahead = Some((next, stream)).filter(|_| !next.is_empty());
        Ok(loads.current().memory.part(0, piece.len()))
    }

    fn room(&mut self, track: usize, len: usize, patience: Patience<'_>) -> Result<Span> {
        let Track { stores, stored, .. } = &mut self.tracks[track];
        if mem::take(stored) {
            stores.swap();
        }
        stores.current().settle(patience)?;
        Ok(stores.current().memory.part(0, len))
    }

    fn store(&mut self, track: usize, piece: Span, stream: Stream) -> Result<()> {
        self.overwrite(piece);
        let Track { stores, stored, .. } = &mut self.tracks[track];
        *stored = true;
        self.copier.start(stores.current(), piece, stream, |host| copy(piece, host, stream))
    }

    fn store_loaded(&mut self, track: usize, piece: Span, stream: Stream) -> Result<()> {
        self.overwrite(piece);
        self.copier.start(self.tracks[track].loads.current(), piece, stream, |host| copy(piece, host, stream))
    }

    fn copy(&mut self, to: Span, from: Span, stream: Stream) -> Result<()> {
        if to.is_empty() || to == from {
            return Ok(());
        }
        self.overwrite(to);
        let _entered = self.copier.context_for(stream, to)?.enter()?;
        copy(to, from, stream)
    }
}

impl Staging {
    /// Forgets what was fetched ahead from memory that is about to change.
    fn overwrite(&mut self, written: Span) {
        for track in &mut self.tracks {
            track.ahead.take_if(|(piece, _)| piece.overlaps(written));
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let slots = self.tracks.drain(..).flat_map(|track| [track.loads.slots, track.stores.slots]).flatten();
        let copies = slots.filter_map(|slot| slot.copy).map(|copy| copy.end).collect();
        release(Retired { copies, _pinned: mem::replace(&mut self.copier.pinned, Pinned::EMPTY) });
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

/// Starts copies in the context of the caller's stream.
struct Copier {
    context: Option<Context>,
    pinned: Pinned,
}

impl Copier {
    fn context_for(&mut self, stream: Stream, buffer: Span) -> Result<&Context> {
        let context = Context::of_stream(stream, buffer, self.context.as_ref())?;
        Ok(self.context.insert(context))
    }

    fn start(&mut self, slot: &mut Slot, piece: Span, stream: Stream, copy: impl Fn(Span) -> Result<()>) -> Result<()> {
        if piece.is_empty() {
            return Ok(());
        }
        let context = self.context_for(stream, piece)?.clone();
        let _entered = context.enter()?;
        self.pinned.pin(&context)?;
        let end = match slot.copy.take() {
            Some(last) if *last.end.context() == context => last.end,
            _ => Event::new(&context)?,
        };
        copy(slot.memory.part(0, piece.len()))?;
        slot.copy.insert(LastCopy { end, maybe_running: true }).end.record(stream)
    }
}

/// Host memory that is page-locked at its first use. It is ours and not the driver's, so that it
/// stays valid whatever becomes of the context that locked it.
struct Pinned {
    span: Span,
    locked_by: Option<Context>,
    _memory: Vec<u8>,
}

impl Pinned {
    const EMPTY: Self = Self { span: Span::EMPTY, locked_by: None, _memory: Vec::new() };

    fn new(len: usize) -> Self {
        // No page is shared with other memory, which its owner might also lock.
        const LARGEST_PAGE: usize = 64 << 10;
        let len = len.next_multiple_of(LARGEST_PAGE);
        let mut memory = vec![0_u8; len + LARGEST_PAGE];
        let start = memory.as_mut_ptr();
        // SAFETY: the aligned part lies inside the vector, which is kept and never touched again.
        let span = unsafe { Span::host(start.add(start.addr().wrapping_neg() % LARGEST_PAGE), len) };
        Self { span, locked_by: None, _memory: memory }
    }

    /// `context` is current.
    fn pin(&mut self, context: &Context) -> Result<()> {
        const FOR_ALL_CONTEXTS: u32 = 1;
        if self.locked_by.is_none() {
            let (start, len) = (self.span.start().cast(), self.span.len());
            // SAFETY: the memory stays allocated until `drop` has unlocked it.
            unsafe { call!(context.driver, cuMemHostRegister_v2(start, len, FOR_ALL_CONTEXTS))? };
            self.locked_by = Some(context.clone());
        }
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(context) = &self.locked_by
            && let Ok(_entered) = context.enter()
        {
            // SAFETY: `pin` locked this memory, and its copies have ended.
            unsafe { (context.driver.cuMemHostUnregister)(self.span.start().cast()) };
        }
    }
}
