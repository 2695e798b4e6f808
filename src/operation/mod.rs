//! What a call is: its kind, the shape of its buffers, its fingerprint and the checks on its arguments.

mod call;
mod checks;
mod task;
mod world;

pub(crate) use call::{Call, Operation, Operator, Unit};
pub(crate) use checks::{Displaced, check_one_each, equal_block, packed};
pub(crate) use task::{Blocks, Reduction, Task, sends_to_self};
pub use world::MAX_RANKS;
pub(crate) use world::World;
