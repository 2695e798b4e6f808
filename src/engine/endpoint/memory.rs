//! Lets algorithms treat host and device spans alike, a piece at a time. Host spans pass straight through.

use std::sync::Arc;
use std::time::Duration;

use super::Endpoint;
use crate::config::Settings;
use crate::engine::control::{Control, UNNUMBERED};
use crate::memory::Scratch;
use crate::memory::{Patience, Span, Stager, Stream};
use crate::{Error, ErrorKind, Result, cuda};

pub struct Memory {
    /// The stream of the task that is running.
    pub stream: Stream,
    /// A private copy of the data, for the algorithms that need one.
    pub work: Scratch,
    /// Operands that have been multiplied by a factor, one piece for each track.
    pub scaled: Scratch,
    /// The partial results of a fold.
    pub partials: Scratch,
    control: Arc<Control>,
    piece: usize,
    /// The track and the host copy of the last load, if that was from a device.
    last_staged: Option<(usize, Span)>,
    /// Made when the first device span comes.
    stager: Option<Box<dyn Stager>>,
}

impl Memory {
    pub fn new(control: Arc<Control>, piece: usize) -> Self {
        let [work, scaled, partials] = Default::default();
        Self { stream: Stream::default(), work, scaled, partials, control, piece, last_staged: None, stager: None }
    }

    /// `piece` in host memory. `next` is what `track` loads after it. See [`Stager`] for tracks.
    #[inline]
    pub fn load(&mut self, track: usize, piece: Span, next: Span) -> Result<Span> {
        let stream = self.stream;
        let loaded = self.staged(piece, |stager, patience| stager.load(track, piece, next, stream, patience))?;
        self.last_staged = piece.on_device().then_some((track, loaded));
        Ok(loaded)
    }

    /// Host memory in which to make `piece`, before it is [stored](Self::store).
    #[inline]
    pub fn room(&mut self, track: usize, piece: Span) -> Result<Span> {
        self.staged(piece, |stager, patience| stager.room(track, piece.len(), patience))
    }

    #[inline]
    pub fn store(&mut self, track: usize, piece: Span) -> Result<()> {
        let stream = self.stream;
        self.staged(piece, |stager, _| stager.store(track, piece, stream).map(|()| piece)).map(drop)
    }

    /// Copies between spans of any length and kind, on this rank's own track.
    pub fn copy(&mut self, to: Span, from: Span) -> Result<()> {
        self.copy_across(to, from, self.stream)
    }

    /// Like [`copy`](Self::copy), from a span whose use is ordered by the stream `source`.
    pub fn copy_across(&mut self, to: Span, from: Span, source: Stream) -> Result<()> {
        let (track, stream, len) = (self.control.world.rank, self.stream, self.piece);
        match (to.on_device(), from.on_device()) {
            _ if to == from => {}
            (false, false) => to.copy_from(from),
            (true, true) if source == stream => {
                self.staged(to, |stager, _| stager.copy(to, from, stream).map(|()| to))?;
            }
            _ => {
                for offset in (0..to.len()).step_by(len) {
                    let (piece, next) = (from.part(offset, len), from.part(offset + len, len));
                    let data =
                        self.staged(piece, |stager, patience| stager.load(track, piece, next, source, patience))?;
                    self.room(track, to.part(offset, len))?.copy_from(data);
                    self.store(track, to.part(offset, len))?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn staged(
        &mut self,
        span: Span,
        stage: impl FnOnce(&mut dyn Stager, Patience<'_>) -> Result<Span>,
    ) -> Result<Span> {
        if !span.on_device() {
            return Ok(span);
        }
        if span.is_empty() {
            return Ok(Span::EMPTY);
        }
        let control = &*self.control;
        let stager = match &mut self.stager {
            Some(stager) => stager,
            absent => absent.insert(cuda::stager(control.world.ranks, self.piece)?),
        };
        stage(&mut **stager, &|waited| await_stream(control, waited))
    }
}

impl Endpoint {
    /// Has `make` write `piece` in host memory, stores it, and returns that memory. Where `operand` is the
    /// staged copy that was just loaded, `make` is given that to overwrite, since it is already in cache.
    #[inline]
    pub fn produce(
        &mut self,
        piece: Span,
        operand: Span,
        make: impl FnOnce(&mut Self, Span) -> Result<()>,
    ) -> Result<Span> {
        let (track, stream) = (self.world.rank, self.memory.stream);
        if piece.on_device() && piece.len() == operand.len() && self.memory.last_staged == Some((track, operand)) {
            make(self, operand)?;
            return self.memory.staged(piece, |stager, _| stager.store_loaded(track, piece, stream).map(|()| operand));
        }
        let room = self.memory.room(track, piece)?;
        make(self, room)?;
        self.memory.store(track, piece).map(|()| room)
    }
}

/// Whether a wait for this rank's own stream may go on.
pub fn await_stream(control: &Control, waited: Duration) -> Result<()> {
    let timeout = control.settings.timeout;
    if waited > timeout {
        let predicate = format_args!("waited {timeout:?} for earlier work on its CUDA stream");
        return Err(Error::of_rank(ErrorKind::Timeout, control.world.rank, predicate));
    }
    // A copy takes less than this, so a call that others have finished is not failed for their later news.
    if waited > Settings::INTERRUPT_PERIOD {
        control.check(UNNUMBERED)?;
        control.check_interrupt()?;
    }
    Ok(())
}
