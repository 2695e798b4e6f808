//! How device memory reaches the CPU engine, which knows nothing of CUDA.

use super::{Span, SpanMut};
use crate::Result;

/// A CUDA stream handle (`CUstream`) as a number. Zero is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stream(pub usize);

/// Given how long a wait has lasted, says whether it may go on.
pub(crate) type Patience<'a> = &'a dyn Fn(std::time::Duration) -> Result<()>;

/// Brings pieces of device buffers to host memory and back.
///
/// A *track* is one sequence of pieces, and there is one for each rank. Each track has its own host
/// memory for loads and for stores, so pieces on different tracks can be in use together. No piece is
/// longer than the size that the stager was made for. Copies run on `stream`, in the order of the calls.
/// A stager that has to wait for the stream calls `patience` as it does, and gives up with its error.
pub(crate) trait Stager: Send {
    /// A host copy of `piece`, which lasts until the next load on `track`. `next` is the piece that this track
    /// loads next (or empty), so that its copy can run during the exchange.
    fn load(&self, track: usize, piece: Span, next: Span, stream: Stream, patience: Patience) -> Result<SpanMut<'_>>;

    /// Host memory for the `len` bytes that `track` stores next. Asking again gives the same memory.
    fn room(&self, track: usize, len: usize, patience: Patience) -> Result<SpanMut<'_>>;

    /// Starts to copy `track`'s room into `piece`. The room stays readable until the next is asked for.
    fn store(&self, track: usize, piece: SpanMut, stream: Stream) -> Result<()>;

    /// Starts to copy what `track` last loaded, as it is now, into `piece`.
    fn store_loaded(&self, track: usize, piece: SpanMut, stream: Stream) -> Result<()>;

    /// Starts a copy from one device span to another.
    fn copy(&self, to: SpanMut, from: Span, stream: Stream) -> Result<()>;
}
