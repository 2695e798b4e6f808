//! What a call is: its kind, the shape of its buffers, its fingerprint and the checks on its arguments.

mod call;
mod checks;
mod construct;
mod data_free;
mod description;
mod digest;
mod label;
mod task;
mod world;

pub(crate) use call::{Call, Note, Operator, Unit};
pub(crate) use checks::{Displaced, check_one_each};
pub(crate) use data_free::DataFreeCall;
pub(crate) use description::{Description, Extent, Operation, Pattern, Primitive};
pub(crate) use digest::{Hasher, digest};
pub(crate) use label::LabelHash;
pub(crate) use task::{Blocks, Reduction, Side, Task, sends_to_self};
pub use world::MAX_RANKS;
pub(crate) use world::World;
