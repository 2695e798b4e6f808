//! An endpoint's working memory, which lets algorithms treat host and device spans alike, a piece at a time.

use std::time::Duration;

use once_cell::unsync::OnceCell;

use super::sharing::Location;
use crate::config::Settings;
use crate::engine::control::Control;
use crate::engine::plan::Plan;
use crate::memory::{Patience, Scratch, Span, SpanMut, Stager, Stream};
use crate::operation::{LabelHash, World};
use crate::protocol::UNNUMBERED;
use crate::{Error, ErrorKind, Result};

/// Makes a stager, given its number of tracks and its longest piece.
pub type MakeStager = fn(usize, usize) -> Result<Box<dyn Stager>>;

pub struct Workspace {
    /// A private copy of the data, for the algorithms that need one.
    pub work: Scratch,
    /// Operands that have been copied or multiplied by a factor, one piece for each track.
    pub operands: Scratch,
    /// The partial results of a fold.
    pub partials: Scratch,
    /// The text of a label, on its way to peers.
    pub label: Scratch,
    /// Where the buffers of this host's ranks lie.
    pub locations: Scratch,
    pub make_stager: MakeStager,
    piece: usize,
    /// Made when the first device span comes.
    stager: OnceCell<Box<dyn Stager>>,
}

impl Workspace {
    pub(super) fn new(plan: &Plan, world: World) -> Self {
        Self {
            work: Scratch::new(plan.work_bytes()),
            operands: Scratch::new((world.ranks * plan.piece()).max(1 << 20)),
            partials: Scratch::new(plan.partials_bytes()),
            label: Scratch::new(LabelHash::MAX_TEXT),
            locations: Scratch::new(plan.hosts.fullest * size_of::<[Location; 2]>()),
            make_stager: |_, _| Err(Error::argument("this communicator takes only host buffers")),
            piece: plan.piece(),
            stager: OnceCell::new(),
        }
    }
}

/// One call's use of a workspace. Host spans pass straight through it.
pub struct Staging<'a> {
    pub scratch: &'a Workspace,
    /// The stream of the task that is running.
    pub stream: Stream,
    control: &'a Control,
    /// The host copy of the last load, if that was from a device and on this rank's own track.
    last_staged: SpanMut<'a>,
}

impl<'a> Staging<'a> {
    #[inline]
    pub fn new(scratch: &'a Workspace, control: &'a Control, stream: Stream) -> Self {
        Self { scratch, stream, control, last_staged: SpanMut::EMPTY }
    }

    /// The longest piece that can be staged.
    pub fn piece(&self) -> usize {
        self.scratch.piece
    }

    /// `piece` in host memory. `next` is what `track` loads after it. See [`Stager`] for tracks.
    #[inline]
    pub fn load(&mut self, track: usize, piece: Span<'a>, next: Span) -> Result<Span<'a>> {
        self.last_staged = SpanMut::EMPTY;
        if !piece.on_device() {
            return Ok(piece);
        }
        let loaded = self.staged(piece, |stager, patience| stager.load(track, piece, next, self.stream, patience))?;
        if track == self.control.world.rank {
            self.last_staged = loaded;
        }
        Ok(*loaded)
    }

    /// Host memory in which to make `piece`, before it is [stored](Self::store).
    #[inline]
    pub fn room(&self, track: usize, piece: SpanMut<'a>) -> Result<SpanMut<'a>> {
        if !piece.on_device() {
            return Ok(piece);
        }
        self.staged(*piece, |stager, patience| stager.room(track, piece.len(), patience))
    }

    #[inline]
    pub fn store(&self, track: usize, piece: SpanMut) -> Result<()> {
        self.enqueue(piece, |stager| stager.store(track, piece, self.stream))
    }

    /// Host memory in which to make this rank's `piece` from `operand`, before it is [stored](Self::store_result).
    /// Where the operand is the staged copy that was just loaded, it is that, since it is already in cache.
    #[inline]
    pub fn room_for_result(&self, piece: SpanMut<'a>, operand: Span) -> Result<SpanMut<'a>> {
        if piece.on_device() && piece.len() == operand.len() && *self.last_staged == operand {
            return Ok(self.last_staged);
        }
        self.room(self.control.world.rank, piece)
    }

    #[inline]
    pub fn store_result(&self, piece: SpanMut, result: SpanMut) -> Result<()> {
        let track = self.control.world.rank;
        self.enqueue(piece, |stager| match result == self.last_staged {
            true => stager.store_loaded(track, piece, self.stream),
            false => stager.store(track, piece, self.stream),
        })
    }

    /// Copies between spans of any length and kind, on this rank's own track.
    pub fn copy(&self, to: SpanMut<'a>, from: Span) -> Result<()> {
        self.copy_across(to, from, self.stream)
    }

    /// Like [`copy`](Self::copy), from a span whose use is ordered by the stream `source`.
    pub fn copy_across(&self, to: SpanMut<'a>, from: Span, source: Stream) -> Result<()> {
        let (track, len) = (self.control.world.rank, self.scratch.piece);
        match (to.on_device(), from.on_device()) {
            _ if *to == from => {}
            (false, false) => to.copy_from(from),
            (true, true) if source == self.stream => self.enqueue(to, |stager| stager.copy(to, from, source))?,
            _ => {
                for offset in (0..to.len()).step_by(len) {
                    let (piece, next) = (from.part(offset, len), from.part(offset + len, len));
                    let data = match piece.on_device() {
                        true => *self.staged(piece, |stager, wait| stager.load(track, piece, next, source, wait))?,
                        false => piece,
                    };
                    self.room(track, to.part(offset, len))?.copy_from(data);
                    self.store(track, to.part(offset, len))?;
                }
            }
        }
        Ok(())
    }

    /// Has the stager write `piece`, if that is on a device.
    #[inline]
    fn enqueue(&self, piece: SpanMut, start: impl FnOnce(&dyn Stager) -> Result<()>) -> Result<()> {
        if piece.on_device() && !piece.is_empty() { start(self.stager()?) } else { Ok(()) }
    }

    fn staged(
        &self,
        piece: Span,
        stage: impl FnOnce(&'a dyn Stager, Patience) -> Result<SpanMut<'a>>,
    ) -> Result<SpanMut<'a>> {
        if piece.is_empty() {
            return Ok(SpanMut::EMPTY);
        }
        stage(self.stager()?, &|waited| await_stream(self.control, waited))
    }

    fn stager(&self) -> Result<&'a dyn Stager> {
        let Workspace { stager, make_stager, piece, .. } = self.scratch;
        Ok(&**stager.get_or_try_init(|| make_stager(self.control.world.ranks, *piece))?)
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
