//! The bytes that operations read and write.

mod scratch;
mod span;
pub(crate) mod streaming;

pub(crate) use scratch::{ALIGNMENT, Scratch};
pub(crate) use span::{Patience, Span, Stager, Stream};
