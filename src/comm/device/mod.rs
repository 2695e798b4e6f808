//! A communicator's device side: the choice of backend, and the route that device buffers take.

mod abilities;
mod backend;
mod checks;
mod chunked;
mod folds;
mod forward;
mod in_flight;
mod launch;
mod poll;
mod route;
mod session;

pub(crate) use backend::{CommOrigin, Parent};
pub(crate) use checks::CallComparison;
pub(crate) use forward::{GroupPart, OnNccl, launch_together};
pub(crate) use route::Device;
pub(crate) use session::LiveNccl;
