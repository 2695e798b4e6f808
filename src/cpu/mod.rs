//! The CPU engine: a collective library of its own, over shared memory and TCP.

mod algorithm;
mod bootstrap;
mod control;
mod engine;
mod lane;
mod plan;
mod regroup;
mod scratch;
mod shrink;
mod streaming;
pub(crate) mod table;
mod transport;
mod wire;

pub use bootstrap::UniqueId;
#[cfg(feature = "cli")]
pub(crate) use bootstrap::interfaces;
pub(crate) use control::{Control, News, UNNUMBERED};
pub(crate) use engine::Engine;
