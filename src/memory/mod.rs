//! The bytes that operations read and write.
//!
//! Raw pointers stop here. The rest of the crate holds spans, which carry their borrow, and turns one back into a
//! pointer only for a kernel or a foreign library.
#![allow(unsafe_code)]

mod access_lock;
pub(crate) mod apply;
mod demand;
mod region;
mod scratch;
mod segment;
mod span;
mod stream;
pub(crate) mod streaming;

pub(crate) use access_lock::{AccessGuard, AccessLock, AccessLockName};
pub(crate) use demand::Demand;
pub(crate) use region::Region;
pub(crate) use scratch::{ALIGNMENT, Scratch};
pub(crate) use segment::{Attachment, PeerSegment, Segment};
pub use span::{Span, SpanMut};
pub(crate) use stream::{Stream, WaitCheck};
